"""scores.csv, and scores.json, which locates the stored answers of each of its rows."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any

from vqaflow.evaluation.measures import MEASURES
from vqaflow.io.files import write_json
from vqaflow.report.cells import has_transductive_run, round_for_csv
from vqaflow.report.names import shorten_paths
from vqaflow.report.result_set import ReportRun, ResultSet, RunScores, list_default_measures
from vqaflow.report.tables.rendering import write_csv
from vqaflow.stages.directories import PageDirectory, QuestionDirectory
from vqaflow.stages.products import PageStage

FIXED_SETTING_COLUMNS = ["model", "objective", "gamma", "fraction", "seed", "blind"]


@dataclass(frozen=True)
class ScoreEntry:
    """The scores of a run or an external model, which get one row of scores.csv per split."""

    run_path: str
    name: str
    settings: dict[str, Any]  # empty for an external model
    scores: RunScores
    questions: QuestionDirectory
    test_name: str | None  # the name of its test set. None for a sweep candidate, whose test scores are hidden
    is_test_only: bool = False  # another entry lists its other splits

    @classmethod
    def from_run(cls, run: ReportRun) -> ScoreEntry:
        entry = run.entry
        return cls(entry.folder, entry.name, run.settings, run.scores, entry.tested_on or run.questions, entry.test)

    @property
    def split_names(self) -> dict[str, str]:
        """The name in scores.csv of each listed split, by its name in the score directory."""
        names = {split: self.test_name if split == "test" else split for split in self.scores.summary["splits"]}
        return {split: name for split, name in names.items() if name and (split == "test" or not self.is_test_only)}


def list_score_entries(stage: PageStage, result_set: ResultSet) -> list[ScoreEntry]:
    """Return an entry for each run, each selected sweep candidate and each external model of `stage`."""
    entries = list(map(ScoreEntry.from_run, result_set.all_runs))
    for sweep in stage.chosen:
        (scores,) = result_set.get_scores([sweep.scores])
        if scores.is_finished and sweep.test not in ("holdout", "validation"):
            (run,) = result_set.get_runs([sweep.candidates[scores.summary["place"]]])
            if all((entry.run_path, entry.test_name) != (run.entry.folder, sweep.test) for entry in entries):
                entry = replace(ScoreEntry.from_run(run), scores=scores, questions=sweep.questions)
                entries.append(replace(entry, test_name=sweep.test, is_test_only=True))
    for model in stage.outside:
        (scores,) = result_set.get_scores([model.scores])
        name = f"{model.label} ({shorten_paths(model.origin)})" if model.label else shorten_paths(model.origin)
        entries.append(ScoreEntry(model.origin, f"{name}, not trained here", {}, scores, model.questions, model.test))
    return entries


def write_scores_csv(
    output: PageDirectory, entries: list[ScoreEntry], varied_keys: list[str], measure_keys: Container[str]
) -> None:
    """Write `entries` with the settings in `varied_keys`, the default measures and those in `measure_keys`."""
    required_keys = [measure.key for measure in MEASURES if measure.is_default or measure.key in measure_keys]
    measures = list_default_measures([entry.scores for entry in entries], required_keys)
    rows = []
    for entry in entries:
        fixed, varied = ([entry.settings.get(key) for key in keys] for keys in (FIXED_SETTING_COLUMNS, varied_keys))
        for split, split_name in entry.split_names.items():
            values = (round_for_csv(entry.scores.get_value(split, measure)) for measure in measures)
            rows.append([entry.run_path, *fixed, split_name, *values, *varied])
    header = ["run", *FIXED_SETTING_COLUMNS, "split", *(measure.key for measure in measures), *varied_keys]
    write_csv(output.scores, header, rows)


def write_scores_json(
    output: PageDirectory, entries: list[ScoreEntry], varied_keys: list[str], stage: PageStage
) -> None:
    keys = FIXED_SETTING_COLUMNS + [key for key in varied_keys if key.startswith(("inference", "transductive"))]
    index = [
        {
            "settings": {"run": entry.run_path} | {key: entry.settings.get(key) for key in keys},
            "splits": entry.split_names,
            "scores": entry.scores.directory.address,
            "questions": entry.questions.address,
            "original_ids": ids.address if (ids := stage.original_ids[entry.questions.address]) else None,
        }
        for entry in entries
        if entry.split_names
    ]
    write_json(output.scores_index, {"runs": index})


def list_varied_keys(runs: list[ReportRun]) -> list[str]:
    """Return the non-fixed keys that differ between `runs`, plus the inference keys if a run is transductive."""
    values_by_key: dict[str, set[str]] = {}
    for run in runs:
        for key, value in run.settings.items():
            values_by_key.setdefault(key, set()).add(repr(value))
    keys = [key for key, values in values_by_key.items() if len(values) > 1 and key not in FIXED_SETTING_COLUMNS]
    return list(dict.fromkeys([*keys, "inference", "transductive"])) if has_transductive_run(runs) else keys
