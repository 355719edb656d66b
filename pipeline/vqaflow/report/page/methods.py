"""The finished runs grouped by method, for the page's Runs and Curves sections."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from vqaflow.engine.record import Record
from vqaflow.io.files import read_json
from vqaflow.report import names
from vqaflow.report.result_set import ReportRun


@dataclass
class SeedRun:
    """The training metadata and provenance of `run`, which is one seed of a method."""

    run: ReportRun

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return read_json(self.run.predictions.run_metadata)

    @cached_property
    def training_record(self) -> Record:
        """The result store's record of the training stage."""
        return Record.read(self.run.predictions.training_record)

    @property
    def training_seconds(self) -> float:
        """The sum of the epochs' durations, which excludes the job's start-up."""
        return sum(epoch["seconds"] for epoch in self.metadata["history"])

    @property
    def reuse_notes(self) -> list[str]:
        """A note for each time that `vqaflow keep` reused a result in this run's lineage."""
        return [f"{entry.address} on {note}" for entry in self.run.scores.lineage for note in entry.kept]


@dataclass(frozen=True)
class TrainedMethod:
    name: str
    seed_runs: list[SeedRun]

    @cached_property
    def settings(self) -> dict[str, str]:
        """The settings other than the seed, with each value written as in a config file."""
        settings = names.shorten_paths(self.seed_runs[0].run.settings)
        return {key: _format_config_value(value) for key, value in settings.items() if key != "seed"}

    def find_differing_settings(self, other_settings: dict[str, str]) -> dict[str, str]:
        return {key: value for key, value in self.settings.items() if other_settings.get(key) != value}


def group_finished_runs_by_method(runs: list[ReportRun]) -> list[TrainedMethod]:
    runs_by_name = defaultdict(list)
    for run in runs:
        if run.is_complete:
            runs_by_name[run.entry.name].append(SeedRun(run))
    return [TrainedMethod(name, seed_runs) for name, seed_runs in runs_by_name.items()]


def find_majority_settings(methods: list[TrainedMethod]) -> dict[str, str]:
    """Return each setting's value on which more than half of the `methods` that have that setting agree."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for method in methods:
        for key, value in method.settings.items():
            counts[key][value] += 1
    return {key: value for key in counts for value, count in counts[key].items() if count > counts[key].total() / 2}


def build_training_curves(method: TrainedMethod) -> dict[str, Any]:
    """Return the objective, hold-out accuracy and loss terms of `method` by epoch, as means over its seeds."""
    epochs = [(epoch["epoch"], epoch) for seed_run in method.seed_runs for epoch in seed_run.metadata["history"]]
    accuracy = _average_by_epoch((number, epoch.get("holdout")) for number, epoch in epochs)
    terms = dict.fromkeys(term for _, epoch in epochs for term in epoch["losses"])
    return {
        "name": method.name,
        "objectives": {number: names.format_setting_value("objective", epoch["objective"]) for number, epoch in epochs},
        "accuracy": accuracy if method.settings["inference"] == "argmax" else {},  # training applies no inference rule
        "losses": {
            term: _average_by_epoch((number, epoch["losses"].get(term)) for number, epoch in epochs) for term in terms
        },
    }


def _average_by_epoch(points: Iterable[tuple[int, float | None]]) -> dict[int, float]:
    values_by_epoch = defaultdict(list)
    for epoch, value in points:
        if value is not None:
            values_by_epoch[epoch].append(value)
    return {epoch: float(f"{fmean(values):.4g}") for epoch, values in values_by_epoch.items()}


def _format_config_value(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
