"""Reject each setting of a row or a column that has no effect on any of its cells.

A cell is resolved with and without the setting, and the two are compared by the settings that their results read.
Planning those results instead would look up files and hub revisions that the study never uses.
"""

import re
from collections import defaultdict
from typing import Any

from vqaflow.config.settings import RunSettings, SettingsLayer, expand_dotted_keys, to_dotted_keys
from vqaflow.config.study import GridSettings
from vqaflow.errors import UserError
from vqaflow.planning.context import PlanningContext
from vqaflow.planning.grids import Cell, build_resolver
from vqaflow.planning.runs import COMPONENT_SECTIONS, IMPORTED_EXTRACTOR, RunConfig

LAYER_INDEX_BY_NAME = {"table": 1, "row": 2, "column": 3}  # in `Cell.settings_layers`
SCHEMA_DEFAULTS = to_dotted_keys(RunSettings().model_dump(mode="json")) | {"seed": 0}


def check_setting_effects(context: PlanningContext, grid: GridSettings, rows: list[list[Cell]]) -> None:
    """Reject a non-default setting of `grid` that affects none of the cells in `rows` to which it applies."""
    cells = [cell for row in rows for cell in row]
    if any("metrics" in cell.row.explicit_keys for cell in cells):
        raise UserError("A row's `metrics` has no effect. Set it on a column, or on the table.")
    if any("baseline" in cell.column.explicit_keys for cell in cells):
        raise UserError("A column's `baseline` has no effect. Set it on a row, or on the table.")

    # In a list of rows or columns, each entry is checked separately. In a dict, each value of each setting is.
    is_list = {"table": False, "row": isinstance(grid.rows, list), "column": isinstance(grid.columns, list)}
    layer_names = ["table", "row", "column"] if all(cell.is_external for cell in cells) else ["row", "column"]
    cells_by_setting: dict[tuple[str, int, str, str], list[Cell]] = defaultdict(list)
    for cell in cells:
        for layer_name in layer_names:
            layer = cell.settings_layers[LAYER_INDEX_BY_NAME[layer_name]]
            for key, value in to_dotted_keys(layer).items():
                cells_by_setting[layer_name, id(layer) if is_list[layer_name] else 0, key, repr(value)].append(cell)

    for (layer_name, _, key, _), group in cells_by_setting.items():
        index = LAYER_INDEX_BY_NAME[layer_name]
        value = to_dotted_keys(group[0].settings_layers[index])[key]
        if _is_default_value(context, key, value) or any(_has_effect(context, cell, index, key) for cell in group):
            continue
        reason = _explain_unused_setting(group[0], index, key)
        raise UserError(f"`{key}: {value}` has no effect on any cell of its {layer_name}. {reason} Remove it.")


def _has_effect(context: PlanningContext, cell: Cell, layer_index: int, key: str) -> bool:
    """Return whether the results of `cell` read or depend on `key`, as set in the layer at `layer_index`."""
    if cell.is_published_only:  # its settings select the published scores
        return True
    if cell.sweep_candidates:
        return any(_has_effect(context, candidate, layer_index, key) for _, candidate in cell.sweep_candidates)
    if _is_overridden_by_other_value(cell, layer_index, key):
        return False
    if key == "seed":
        return not cell.is_external
    used_settings = _collect_used_settings(context, cell, cell.settings_layers)
    # Remove `key` from every layer, since a row may repeat the study's value.
    layers = [_remove_key(layer, key) for layer in cell.settings_layers]
    try:
        return used_settings != _collect_used_settings(context, cell, layers) or _is_setting_read(key, used_settings)
    except UserError:  # the other settings are invalid without `key`
        return True


def _is_overridden_by_other_value(cell: Cell, layer_index: int, key: str) -> bool:
    value = to_dotted_keys(cell.settings_layers[layer_index])[key]
    return any(to_dotted_keys(layer).get(key, value) != value for layer in cell.settings_layers[layer_index + 1 :])


def _is_setting_read(key: str, used_settings: dict[str, Any]) -> bool:
    """Return whether a run with `used_settings` reads `key`, even if its value equals the component's default."""
    # `flatten_settings` lists a component's `training` and `gamma` under other keys.
    if match := re.match(r"(models|objectives)\.(\w+)\.(training\.|gamma$)", key):
        return used_settings.get("model") == match[2] or f"objectives.{match[2]}.after" in used_settings
    if key == "branch_hidden":
        return any(used_key.endswith(".branch_hidden") for used_key in used_settings)
    return used_settings.get(key) is not None or (key.startswith("training.") and key in used_settings)


def _is_default_value(context: PlanningContext, key: str, value: object) -> bool:
    for component_type, section in COMPONENT_SECTIONS.items():
        if key.startswith(f"{section}.") and key.count(".") == 2:
            _, name, field_name = key.split(".")
            field = context.registry.get_settings_class(component_type, name).model_fields.get(field_name)
            return field is not None and field.default == (tuple(value) if isinstance(value, list) else value)
    return key in SCHEMA_DEFAULTS and SCHEMA_DEFAULTS[key] == value


def _collect_used_settings(context: PlanningContext, cell: Cell, layers: list[SettingsLayer]) -> dict[str, Any]:
    """Return the settings that the results of `cell` would read with `layers`, before any shrinking."""
    run = build_resolver(context, layers)[0].resolve_run()
    unread_keys = _list_unread_settings(run)
    has_extraction = not cell.prediction_file and run.extractor and run.extractor.name != IMPORTED_EXTRACTOR
    if not (cell.pretrained_model or has_extraction):
        unread_keys.add("data.photos")
    settings = {key: value for key, value in run.flatten_settings().items() if key not in unread_keys}
    if not cell.is_external:
        return settings
    test_set = context.study.tests.get(cell.scored_on)
    prefixes = ["max_predictions"]
    if not (test_set and test_set.questions):
        prefixes += ["data.", "split.kind", "split.test_ids"]
        prefixes += ["split.seed"] if run.settings.split.kind != "vqa_cp_v2" else []
        prefixes += ["answers.kind", "answers.top"] if run.settings.answers.kind in ("top", "yes_no") else []
    elif cell.pretrained_model and not test_set.photos:
        prefixes += ["data."]
    return {key: value for key, value in settings.items() if key.startswith(tuple(prefixes))}


def _list_unread_settings(run: RunConfig) -> set[str]:
    """Return the keys that `run.flatten_settings()` lists although no stage of `run` reads them."""
    settings, keys = run.settings, set()
    if not any(phase.needs_hints for phase in run.phases):
        keys.add("hints")
    if not run.extractor:
        keys.add("normalise_features")
    if settings.answers.kind != "top":
        keys.add("answers.top")
    if settings.answers.kind not in ("counted", "customary"):
        keys.add("answers.min_count")
    if settings.data.source != "scenes" and not settings.data.images:
        keys.add("data.seed")
    if settings.data.source != "table":
        keys.update(f"data.columns.{role}" for role in settings.data.columns)
    return keys


def _remove_key(layer: SettingsLayer, key: str) -> SettingsLayer:
    return expand_dotted_keys({other: value for other, value in to_dotted_keys(layer).items() if other != key})


def _explain_unused_setting(cell: Cell, layer_index: int, key: str) -> str:
    if _is_overridden_by_other_value(cell, layer_index, key):
        return "A row or a column overrides it in each cell."
    if cell.is_external:
        return "Their answers come from a model that the study does not train."
    return "None of their runs uses that setting."
