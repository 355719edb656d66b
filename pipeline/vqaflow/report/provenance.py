"""Notes on the data, split, features, hardware and library versions behind a table or a figure."""

from collections import defaultdict
from typing import Any

import pyarrow.compute as pc

from vqaflow.errors import format_list
from vqaflow.evaluation.measures import CEILING
from vqaflow.io.parquet import read_table
from vqaflow.report.names import shorten_paths
from vqaflow.report.result_set import ReportRun, ResultSet, RunScores
from vqaflow.stages.directories import QuestionDirectory

DATA_SOURCE_DESCRIPTIONS = {
    "scenes": "generated scenes, not real VQA data",
    "vqa2": "VQA v2",
    "table": "the study's own questions",
}
SPLIT_DESCRIPTIONS = {
    "plain": "the data's own train and val",
    "changing_priors": "a changing-priors re-split made by vqaflow, not the official VQA-CP",
    "vqa_cp_v2": "the official VQA-CP v2",
    "train_val": "train + val, with only the hold-out left to score",
    "listed": "by a list of test ids",
}
USER_SPLIT_DESCRIPTIONS = {
    frozenset([""]): "made by vqaflow, which sent a fifth of the images to test",
    frozenset(["train", "val"]): "the data's own train, with its val as test",
    frozenset(["train", "test"]): "the data's own train and test",
    frozenset(["train", "holdout", "test"]): "the data's own train and test, with its val as the hold-out",
}
ANSWER_LIST_DESCRIPTIONS = {
    "counted": "those with a count of {min_count} or more in train",
    "customary": "the customary list (a count of {min_count} or more), counted with the test labels too",
    "top": "the {top:,} most frequent in train; only questions with one of them as main answer are covered",
    "yes_no": "yes and no; only questions with one of them as main answer are covered",
}
VERB_BY_RULE = {
    "features": "extracted",
    "embed": "embedded",
    "branch": "trained",
    "train": "trained",
    "predict": "evaluated",
}


def describe_data_source(settings: dict[str, Any]) -> str:
    source, image_count = settings["data.source"], settings["data.images"]
    limit = f", limited to {image_count:,} images" if image_count and source != "scenes" else ""
    return DATA_SOURCE_DESCRIPTIONS[source] + limit


def describe_split(settings: dict[str, Any], result_set: ResultSet, questions: QuestionDirectory) -> str:
    description = SPLIT_DESCRIPTIONS[split_type := settings["split.kind"]]
    if settings["data.source"] != "table" or split_type == "listed":
        return description
    if questions not in result_set:
        return "not known until the questions are read"
    if split_type == "changing_priors":
        overlap = ", with each pair of question type and answer on both sides"
        return description if result_set.has_ten_answers(questions) else description + overlap
    parts = frozenset(result_set.read_part_column(questions).unique().to_pylist())
    if split_type == "train_val":
        return "the data's own test, after training on all the rest" if "test" in parts else description
    return USER_SPLIT_DESCRIPTIONS.get(parts, "the data's own parts")


def describe_run_data(runs: list[ReportRun], split: str = "test", only_named_test_sets: bool = False) -> dict[str, str]:
    """Return descriptions of the data, split, questions, answer list and features of `runs`, by title.

    With `only_named_test_sets`, no run is scored on `split`, so only the training questions are counted.
    """
    max_fraction = max((run.settings["fraction"] for run in runs), default=1)
    full_runs = [run for run in runs if run.is_complete and run.settings["fraction"] == max_fraction]
    # The last run wins, so that one on the study's test split is preferred to one on a named test set.
    run_by_examples = {run.examples: run for run in sorted(full_runs, key=lambda run: not run.entry.tested_on)}
    descriptions = {
        "Data": [describe_data_source(run.settings) for run in runs],
        "Split": [describe_split(run.settings, run.result_set, run.questions) for run in runs],
        "Questions": [
            _describe_counts_and_image_overlap(run, split, only_named_test_sets) for run in run_by_examples.values()
        ],
        "Answers": [_describe_answer_list(run.settings) for run in runs],
        "Features": [_describe_image_features(run.settings) for run in runs],
        "User-defined": [
            f"{name} is the code in {file_name}, not the built-in component of that name"
            for run in runs
            for name, file_name in run.entry.shadowing_files.items()
        ],
    }
    return {title: "; ".join(dict.fromkeys(texts)) for title, texts in descriptions.items() if texts}


def build_data_notes(runs: list[ReportRun], split: str = "test", only_named_test_sets: bool = False) -> list[str]:
    return [f"{title}: {text}." for title, text in describe_run_data(runs, split, only_named_test_sets).items()]


def build_ceiling_notes(run_scores: list[RunScores], split: str, accuracy_type: str = "official") -> list[str]:
    """Return a note with the highest accuracy on `split` that the answer lists of `run_scores` allow, if known."""
    values = (scores.get_value(split, CEILING.with_accuracy_type(accuracy_type)) for scores in run_scores)
    texts = dict.fromkeys(f"{value:.2f}" for value in values if value is not None)
    order = ", in the order of the cells" if len(texts) > 1 else ""
    return [f"{CEILING.title}: the answer list allows at most {' or '.join(texts)} overall{order}."] if texts else []


def build_mismatch_notes(runs: list[ReportRun]) -> list[str]:
    """Return notes on any differences between `runs` in hardware, library versions or builds of the same input."""
    lineage = [entry for run in runs for entry in run.scores.lineage]
    hardware: dict[str, set[str]] = defaultdict(set)
    versions: dict[str, set[str]] = defaultdict(set)
    content_digests: dict[str, set[str]] = defaultdict(set)
    for entry in lineage:
        content_digests[entry.recipe].add(entry.content)
        if verb := VERB_BY_RULE.get(entry.address.partition("/")[0]):
            hardware[f"{verb} on"].update(f"[{name}]" for name in entry.hardware)
            for library, version in entry.versions.items():
                versions[f"{verb} with {library}"].update(version.split(" and "))
    groups = (hardware | versions).items()
    mismatches = [f"{prefix} {' and '.join(sorted(values))}" for prefix, values in groups if len(values) > 1]
    notes = [f"These runs were not made alike: {'; '.join(mismatches)}."] if mismatches else []
    if rebuilt := sorted({entry.address for entry in lineage if len(content_digests[entry.recipe]) > 1}):
        notes.append(f"These runs come from different builds of {format_list(rebuilt)}, whose outputs differ.")
    return notes


def _describe_counts_and_image_overlap(run: ReportRun, split: str, only_named_test_sets: bool) -> str:
    examples = read_table(run.examples.table, ["split", "image_id"])
    train_images, images = (examples["image_id"].filter(pc.equal(examples["split"], name)) for name in ("train", split))
    if only_named_test_sets or run.entry.tested_on:
        return f"{len(train_images):,} trained on"
    image_ids = set(images.unique().to_pylist())
    shared_ids = image_ids.intersection(train_images.unique().to_pylist())
    scored_count = run.scores.get_split_summary(split).get("questions", 0)
    overlap = f"{len(shared_ids):,} of {len(image_ids):,} {split} images occur in train too"
    return f"{len(train_images):,} trained on and {scored_count:,} scored ({overlap})"


def _describe_answer_list(settings: dict[str, Any]) -> str:
    template = ANSWER_LIST_DESCRIPTIONS[settings["answers.kind"]]
    return template.format(min_count=settings["answers.min_count"], top=settings["answers.top"])


def _describe_image_features(settings: dict[str, Any]) -> str:
    if settings["blind"]:
        return "none in a blind run"
    name = settings["features"]
    options = {key.removeprefix(f"extractors.{name}."): value for key, value in shorten_paths(settings).items()}
    if name == "imported" and options["visual_genome"]:
        text = f"the published {options['visual_genome']} bottom-up features (Visual Genome)"
    elif name == "imported":
        text = f"imported from {', '.join(options['sources'])}"
    elif name in ("grid", "pooled"):
        weights = "" if options["pretrained"] else " with random weights"
        text = f"{'a grid' if name == 'grid' else 'one vector'} from {options['backbone']}{weights}"
    elif name == "visual_genome":
        text = f"regions from the Visual Genome detector ({options['weights']})"
    else:
        text = f"regions from {options.get('weights') or options.get('config') or options.get('checkpoint') or name}"
    return text + (", scaled to length 1" if settings["normalise_features"] else "")
