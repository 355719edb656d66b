"""The values of table cells (means over seeds, and paired gains), and the markers and notes that qualify them."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from vqaflow.evaluation.accuracy import PairedDifference, estimate_paired_difference
from vqaflow.evaluation.measures import SHUFFLED, Measure
from vqaflow.report.result_set import ReportRun, ResultSet, RunScores, list_cells
from vqaflow.stages.products import GridCell, GridLayout

PENDING_TEXT, FAILED_TEXT = "pending", "failed"
EXTERNAL_MARKER, TRANSDUCTIVE_MARKER = "§", "¶"
TRANSDUCTIVE_NOTE = (
    "Transductive: its inference rule saw all the questions and images that it is scored on, without their answers, "
    "before it answered any. It is not comparable with a method that answers one question at a time."
)
GAIN_COLUMN_TITLES = {"gain": "Gain", "gain beyond shuffled": "Needs the image", "gain in-domain": "In-domain"}

SignedTerm = tuple[int, list[RunScores], Measure]  # +1 or -1, the scores of each seed, and the measure to take of them


@dataclass(frozen=True)
class CellValue:
    """The displayed text of one table cell, and the values that the CSV stores for it."""

    text: str
    csv_values: dict[str, object]  # by the suffix of the CSV column, such as "sd". The main value has the suffix ""
    is_best: bool = False

    @property
    def mean(self) -> float | None:
        mean = self.csv_values.get("")
        return mean if isinstance(mean, float) else None

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        """The 95% interval of a paired gain, or None if the cell has none."""
        low, high = self.csv_values.get("low"), self.csv_values.get("high")
        return (low, high) if isinstance(low, float) and isinstance(high, float) else None


EMPTY_CELL = CellValue("–", {"": None})


def round_for_csv(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


def make_number_cell(value: float | None, template: str = "{:.2f}") -> CellValue:
    if value is None:
        return EMPTY_CELL
    return CellValue(template.format(value).replace("-", "−"), {"": round_for_csv(value)})


def average_over_seeds(seed_scores: list[RunScores], split: str, measure: Measure) -> CellValue:
    """Return a cell with the mean of `measure` on `split` over `seed_scores`, its standard deviation and the count."""
    values = [value for scores in seed_scores if (value := scores.get_value(split, measure)) is not None]
    is_pending = not all(scores.is_finished for scores in seed_scores)
    if not values:
        return _make_unfinished_cell(seed_scores) if is_pending else EMPTY_CELL
    mean = statistics.fmean(values)
    if len(seed_scores) == 1:
        return make_number_cell(mean)
    deviation = statistics.stdev(values) if len(values) > 1 else None
    spread = "" if deviation is None else f" ± {deviation:.2f}"
    count = f"{len(values)} of {len(seed_scores)}" if is_pending else len(values)
    csv_values: dict[str, object] = {"": round_for_csv(mean), "sd": round_for_csv(deviation), "n": len(values)}
    return CellValue(f"{mean:.2f}{spread} ({count})", csv_values)


def compute_gains(
    method: list[RunScores], baseline: list[RunScores], split: str, measure: Measure
) -> dict[str, CellValue]:
    """Return the gains of `method` over `baseline` in `measure`, under the keys of `GAIN_COLUMN_TITLES`."""
    terms = [(1, method, measure), (-1, baseline, measure)]
    shuffled_terms = [(-sign, seeds, measure.with_shuffled_images()) for sign, seeds, _ in terms]
    gains = {"gain": compute_contrast(terms, split)}
    gains["gain beyond shuffled"] = compute_contrast(terms + shuffled_terms, split)
    if split != "holdout":
        holdout_terms = [(sign, [scores.holdout_scores for scores in seeds], measure) for sign, seeds, _ in terms]
        gains["gain in-domain"] = compute_contrast(holdout_terms, "holdout")
    return gains


def compute_contrast(terms: list[SignedTerm], split: str) -> CellValue:
    """Return a cell with the signed sum of `terms` on `split`, and its paired 95% interval if it has one."""
    all_scores = [scores for _, seeds, _ in terms for scores in seeds]
    if not all(scores.is_finished for scores in all_scores):
        return _make_unfinished_cell(all_scores)
    signed_means = []
    for sign, seeds, measure in terms:
        values = [value for scores in seeds if (value := scores.get_value(split, measure)) is not None]
        if len(values) < len(seeds):
            return EMPTY_CELL
        signed_means.append(sign * statistics.fmean(values))
    if all(measure.is_mean_score for _, _, measure in terms):
        difference = _estimate_mean_score_contrast(terms, split)
    else:  # an interval would need resampling
        difference = PairedDifference(sum(signed_means), None)
    low, high = difference.confidence_interval
    text = f"{difference.mean:+.2f}" + ("" if low is None else f" [{low:.2f}, {high:.2f}]")
    numbers = {"": difference.mean, "low": low, "high": high}
    return CellValue(text.replace("-", "−"), {suffix: round_for_csv(value) for suffix, value in numbers.items()})


def has_transductive_run(runs: Iterable[ReportRun]) -> bool:
    return any(run.settings["transductive"] for run in runs)


def get_footnote_marker(cell: GridCell, result_set: ResultSet) -> str:
    """Return "§" if `cell` shows an external model, "¶" if it has a transductive run, or else ""."""
    if cell.predictions or cell.pretrained:
        return EXTERNAL_MARKER
    return TRANSDUCTIVE_MARKER if has_transductive_run(result_set.get_runs(cell.runs + cell.candidates)) else ""


def build_cell_notes(layout: GridLayout, result_set: ResultSet) -> list[str]:
    """Return the notes on the external models, transductive runs, sweeps and named test sets in `layout`."""
    cells = [cell for cell in list_cells(layout) if cell.runs]
    notes, question_counts = [], {}
    if external_names := dict.fromkeys(name for cell in cells if (name := cell.predictions or cell.pretrained)):
        notes.append(
            f"{EXTERNAL_MARKER} Not trained here ({', '.join(external_names)}), and scored with predictions and "
            "references always normalised. Such a model may have seen these questions in its training."
        )
    if any(get_footnote_marker(cell, result_set) == TRANSDUCTIVE_MARKER for cell in cells):
        notes.append(f"{TRANSDUCTIVE_MARKER} {TRANSDUCTIVE_NOTE}")
    for cell in cells:
        scores = result_set.get_scores(cell.runs)[0]
        if cell.pretrained and (value := scores.get_value("test", SHUFFLED)) is not None:
            notes.append(f"With shuffled images, {cell.pretrained} scores {value:.2f} overall on {cell.scored_on}.")
        if count := scores.get_split_summary(cell.split).get("questions"):
            question_counts[cell.scored_on] = count
    if any(cell.candidates for cell in cells):
        notes.append(
            "Chosen: the best of a sweep by its mean accuracy on a validation split with changed priors, which is "
            "taken from train. The test scores of the other candidates are not shown."
        )
    if question_counts and (external_names or question_counts.keys() - {"test", "holdout"}):
        sizes = (f"{name} has {count:,} questions" for name, count in question_counts.items())
        notes.append(f"Test sets: {', '.join(sizes)}.")
    return notes


def _estimate_mean_score_contrast(terms: list[SignedTerm], split: str) -> PairedDifference:
    """Return the signed sum of `terms` on `split` and its 95% margin of error, paired by seed and question."""
    # One seed gives no interval: an interval over images alone would ignore the variance between training runs.
    differences = sum(
        # An external model has a single row, which is broadcast to every seed.
        sign * np.stack([scores.question_cache.get_scores(scores.directory, split, measure) for scores in seeds])
        for sign, seeds, measure in terms
    )
    _, (first_scores, *_), measure = terms[0]  # all terms have the same questions
    has_seeds = not all(scores.is_external for _, seeds, _ in terms for scores in seeds)
    image_codes = first_scores.question_cache.get_image_codes(split, measure)
    return estimate_paired_difference(np.asarray(differences), image_codes, has_seeds)


def _make_unfinished_cell(run_scores: list[RunScores]) -> CellValue:
    return CellValue(FAILED_TEXT if any(scores.has_failed for scores in run_scores) else PENDING_TEXT, {"": None})
