"""`vqaflow evaluate`: print the accuracy of a prediction file."""

import argparse
import json
from typing import Any

from vqaflow.data.sources.records import COLUMN_ALIASES, parse_column_assignments
from vqaflow.evaluation.external import evaluate_files, list_additional_measures
from vqaflow.evaluation.measures import list_measure_notes


def evaluate_predictions(arguments: argparse.Namespace) -> None:
    """Run `vqaflow evaluate`: print the accuracies of a prediction file, or its gains over `arguments.against`."""
    columns = parse_column_assignments(arguments.columns, ["prediction", *COLUMN_ALIASES])
    report = evaluate_files(arguments.predictions, arguments.annotations, columns, arguments.against)
    if arguments.json:
        print(json.dumps(report, indent=1))
        return
    measures = [measure for measure in list_additional_measures() if report[measure.key] is not None]
    titles = {"overall": "overall"} | {measure.key: measure.title for measure in measures}
    (_print_gains if arguments.against else _print_accuracies)(report, titles)
    if notes := list_measure_notes(measures):
        print("", *notes, sep="\n")


def _print_gains(report: dict[str, Any], titles: dict[str, str]) -> None:
    print("Both sides normalised, with a paired 95% interval over images.\n\n   first  second  difference")
    summaries = report["normalised"], report["against"]["normalised"]
    for key, gain in report["gain"].items():
        first, second = ((summary | summary["per_answer_type"])[key] for summary in summaries)
        interval = "" if gain["low"] is None else f" [{gain['low']:.2f}, {gain['high']:.2f}]"
        print(f"{first:8.2f}{second:8.2f}  {gain['mean']:+.2f}{interval}  {titles.get(key, key)}")


def _print_accuracies(report: dict[str, Any], titles: dict[str, str]) -> None:
    summaries = [report]
    if any(report[key] != value for key, value in report["normalised"].items()):
        summaries.append(report["normalised"])
        print('Left: the official rule, under which "Yes" can miss "yes". Right: both sides always normalised,')
        print("as large models are scored.\n\nofficial  normalised")

    def print_row(title: str, values: list[float | None]) -> None:
        texts = ("–" if value is None else f"{value:.2f}" for value in values)
        print("    ".join(text.rjust(4 + 2 * len(values)) for text in texts) + f"  {title}")

    for key, title in titles.items():
        print_row(title, [summary[key] for summary in summaries])
    for group in ("answer", "question"):
        print(f"\nBy {group} type")
        for name in report[f"per_{group}_type"]:
            print_row(name, [summary[f"per_{group}_type"][name] for summary in summaries])
