"""The display names of settings and runs, shared by tables, figures, the page and the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

from vqaflow.stages.products import HeadingPairs

FlatSettings = Mapping[str, Any]  # a run's settings by dotted key

DISPLAY_NAMES = {
    "label": "",
    "scored_on": "Test set",
    "gamma": "γ",
    "objectives.lp_focal.question_loss": "L_q",
    "updn": "UpDn",
    "updn_wide": "Wide UpDn",
    "ban": "BAN",
    "mcan": "MCAN",
    "guided_attention": "Guided attention",
    "lstm_vgg": "LSTM + VGG",
    "cross_entropy": "Cross-entropy",
    "lp_focal": "LP-Focal",
    "focal": "Focal",
    "bce": "BCE",
    "advreg": "AdvReg",
    "rubi": "RUBi",
    "lm": "LM",
    "ssl": "SSL",
    "hint": "HINT",
    "att_align": "AttAlign",
    "scr": "SCR",
    "cf_vqa": "CF-VQA",
    "gge": "GGE",
    "adavqa": "AdaVQA",
    "rmlvqa": "RMLVQA",
    "d_vqa": "D-VQA",
    "genb": "GenB",
    "css": "CSS",
    "lang_att": "LangAtt",
    "logit_adjustment": "Logit adjustment",
    "prior_adaptation": "Prior adaptation",
}
SPLIT_DISPLAY_NAMES = {"test": "the test split", "holdout": "the hold-out", "validation": "the validation split"}
# A heading shows the values of these keys without a title.
UNTITLED_KEYS = ("label", "scored_on", "predictions", "pretrained", "model", "objective", "inference", "fraction")
PREFERRED_DISTINGUISHING_KEYS = ("split.kind", "split.seed", "features", "epochs")


def format_key_title(key: str) -> str:
    name = key.removeprefix("objectives.").removeprefix("inferences.").removeprefix("models.")
    return DISPLAY_NAMES.get(key, name.replace(".", " ").replace("_", " ").capitalize())


def format_setting_value(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if key == "label":
        return str(value)
    if key in ("model", "objective", "inference"):
        return DISPLAY_NAMES.get(str(value), str(value))
    if key == "fraction":
        return f"{100 * float(str(value)):g}%"
    return f"{value:g}" if isinstance(value, float) else str(shorten_paths(value))


def shorten_paths(value: Any) -> Any:
    """Replace each absolute path in a setting's `value` by its file name, since products are shared with others."""
    if isinstance(value, list | tuple):
        return list(map(shorten_paths, value))
    if isinstance(value, dict):
        return {key: shorten_paths(item) for key, item in value.items()}
    return PurePosixPath(value).name if isinstance(value, str) and value.startswith(("/", "~")) else value


def format_heading(settings: Iterable[tuple[str, object]]) -> str:
    """Return the (key, value) pairs of `settings` as text, such as "UpDn, γ = 2"."""
    texts = ((key, format_setting_value(key, value)) for key, value in settings)
    return ", ".join(text if key in UNTITLED_KEYS else f"{format_key_title(key)} = {text}" for key, text in texts)


def format_method_name(settings: FlatSettings, *extra_settings: tuple[str, object]) -> str:
    """Return a short name for the run with `settings`, including those `extra_settings` that add information."""
    pairs = [(key, settings[key]) for key in ("model", "objective", "gamma") if settings[key]]
    if settings["inference"] != "argmax":
        pairs.append(("inference", settings["inference"]))
    omitted_keys = ("model", "objective", "gamma", "inference", "blind", "scored_on", "fraction")
    name = format_heading(pairs + [(key, value) for key, value in extra_settings if key not in omitted_keys])
    if settings["fraction"] < 1:
        name += f", {format_setting_value('fraction', settings['fraction'])} of train"
    return ", ".join([name, *(key for key in ("blind", "transductive") if settings[key])])


def format_cell_method_name(settings: FlatSettings, row: HeadingPairs, column: HeadingPairs) -> str:
    """Return the name of the run in a table cell: from the headings if `row` has a label, or else from `settings`."""
    if "label" in dict(row):
        return format_heading(row + column) + (", transductive" if settings["transductive"] else "")
    return format_method_name(settings, *row, *column)


def disambiguate_names(names: Sequence[str], run_settings: Sequence[FlatSettings]) -> list[str]:
    """Return `names`, with duplicates extended by the few `run_settings` that distinguish them.

    Runs that differ only in their seed all get the name of the first.
    """
    method_keys = [repr(sorted(item for item in settings.items() if item[0] != "seed")) for settings in run_settings]
    first_names: dict[str, str] = {}
    names = [first_names.setdefault(method, name) for method, name in zip(method_keys, names, strict=True)]
    settings_by_name = defaultdict(list)
    for name, settings in zip(names, run_settings, strict=True):
        settings_by_name[name].append(settings)
    keys_by_name = {name: _find_distinguishing_keys(group) for name, group in settings_by_name.items()}
    numbers_by_name: dict[str, dict[str, int]] = defaultdict(dict)
    unique_names = []
    for name, settings, method in zip(names, run_settings, method_keys, strict=True):
        suffixes = (format_heading([(key, settings[key])]) for key in keys_by_name[name] if key in settings)
        full_name = ", ".join([name, *suffixes])
        # Methods that differ only in the directory of a file still share a name, since directories are not shown.
        number = numbers_by_name[full_name].setdefault(method, len(numbers_by_name[full_name]) + 1)
        unique_names.append(full_name if number == 1 else f"{full_name} ({number})")
    return unique_names


def join_with_and(names: Iterable[str]) -> str:
    """Return the distinct `names` as "a, b and c"."""
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def _find_distinguishing_keys(run_settings: list[FlatSettings]) -> list[str]:
    """Greedily select enough keys to distinguish `run_settings`, skipping the seed and each redundant key."""

    def count_distinct_runs(keys: list[str]) -> int:
        return len({repr([settings.get(key) for key in keys]) for settings in run_settings})

    all_keys = (key for settings in run_settings for key in settings if key != "seed")
    selected_keys: list[str] = []
    for key in dict.fromkeys([*PREFERRED_DISTINGUISHING_KEYS, *all_keys]):
        if count_distinct_runs([*selected_keys, key]) > count_distinct_runs(selected_keys):
            selected_keys.append(key)
    return selected_keys
