"""A summary of an accuracy table in sentences: the best and the worst method, and the largest gain."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from vqaflow.evaluation.measures import OVERALL, Measure, get_measure
from vqaflow.report import cells, names
from vqaflow.report.cells import GAIN_COLUMN_TITLES, CellValue, average_over_seeds, get_footnote_marker
from vqaflow.report.result_set import ResultSet, list_cells
from vqaflow.report.tables.rendering import TableFinding
from vqaflow.stages.products import GridCell, GridLayout, HeadingPairs, SeedScores

SUFFIX_BY_MARKER = {cells.EXTERNAL_MARKER: ", not trained here", cells.TRANSDUCTIVE_MARKER: ", transductive"}


@dataclass(frozen=True)
class ScoredMethod:
    name: str
    cell: GridCell
    score: float
    baseline_runs: SeedScores  # empty until every seed of the method and of its baseline has finished
    gain: float


def build_findings(layout: GridLayout, result_set: ResultSet) -> list[TableFinding]:
    """Return summary sentences (best and worst method, largest gain) for each question set and measure in `layout`."""
    # The measure is the overall accuracy, or else a column's first accuracy.
    groups: dict[tuple[int, Measure], list[ScoredMethod]] = defaultdict(list)
    for row, row_cells in zip(layout.rows, layout.cells, strict=True):
        for column, cell in zip(layout.columns, row_cells, strict=True):
            measures = map(get_measure, column.metrics or [OVERALL.key])
            if not (accuracies := [measure for measure in measures if measure.is_accuracy]):
                continue
            measure = (OVERALL if OVERALL in accuracies else accuracies[0]).with_accuracy_type(layout.accuracy)
            if method := _build_scored_method(cell, row, column.heading, measure, result_set):
                groups[cell.questions, measure].append(method)
    return [_build_finding(methods, measure, layout, result_set) for (_, measure), methods in groups.items()]


def _build_scored_method(
    cell: GridCell, row: HeadingPairs, column: HeadingPairs, measure: Measure, result_set: ResultSet
) -> ScoredMethod | None:
    baseline_runs = cell.baseline.runs if cell.baseline else []
    method, baseline = result_set.get_scores(cell.runs), result_set.get_scores(baseline_runs)
    score, baseline_score = (average_over_seeds(seeds, cell.split, measure).mean for seeds in (method, baseline))
    if score is None:
        return None
    if runs := result_set.get_runs(cell.runs):
        name = names.format_cell_method_name(runs[0].settings, row, column)
    else:
        name = names.format_heading(row + column) + SUFFIX_BY_MARKER.get(get_footnote_marker(cell, result_set), "")
    if baseline_score is not None and all(scores.is_finished for scores in method + baseline):
        return ScoredMethod(name, cell, score, baseline_runs, score - baseline_score)
    return ScoredMethod(name, cell, score, baseline_runs=[], gain=0)


def _build_finding(
    methods: list[ScoredMethod], measure: Measure, layout: GridLayout, result_set: ResultSet
) -> TableFinding:
    first_cell = methods[0].cell
    comparable_cells = [cell for cell in list_cells(layout) if cell.questions == first_cell.questions]
    scope = (
        "On " if all(scores.is_finished for scores in result_set.get_cell_scores(comparable_cells)) else "So far, on "
    )
    if measure.key != OVERALL.key:
        scope += f"the {measure.title} questions of "
    scope += names.SPLIT_DISPLAY_NAMES.get(first_cell.scored_on, first_cell.scored_on)
    if layout.accuracy == "simple":
        scope += ", by the simple accuracy"
    finding = TableFinding(sentences=[f"{scope}, {_describe_best_and_worst(methods)}."], key_numbers={})
    sentences, mentioned = finding["sentences"], [max(methods, key=lambda method: method.score)]
    if compared := [method for method in methods if method.baseline_runs]:
        top = max(compared, key=lambda method: method.gain)
        gains = cells.compute_gains(
            result_set.get_scores(top.cell.runs), result_set.get_scores(top.baseline_runs), top.cell.split, measure
        )
        sentences.append(_describe_largest_gain(top, gains["gain"], methods, result_set))
        sentences += _describe_gain_controls(top.gain, gains)
        for key, value in gains.items():
            if value.mean is not None:
                finding["key_numbers"][GAIN_COLUMN_TITLES[key]] = _format_signed(value.mean)
        mentioned.append(top)
    elif len(methods) > 1:
        sentences.append("That ranks the scores, and does not say whether they differ by more than noise.")
    if any(get_footnote_marker(method.cell, result_set) == cells.TRANSDUCTIVE_MARKER for method in mentioned):
        sentences.append("A transductive method sees all the questions, without their answers, before it answers any.")
    return finding


def _describe_best_and_worst(methods: list[ScoredMethod]) -> str:
    best, worst = max(methods, key=lambda method: method.score), min(methods, key=lambda method: method.score)
    if len(methods) == 1:
        return f"“{best.name}” scores {best.score:.1f}%"
    if f"{best.score:.1f}" == f"{worst.score:.1f}":
        others = "the others" if len(methods) > 2 else f"“{methods[1].name}”"
        return f"“{methods[0].name}” and {others} score {best.score:.1f}% alike"
    if len(methods) == 2:
        return f"“{best.name}” scores {best.score:.1f}% and “{worst.name}” {worst.score:.1f}%"
    return f"“{best.name}” scores highest, with {best.score:.1f}%, and “{worst.name}” lowest, with {worst.score:.1f}%"


def _describe_largest_gain(
    top: ScoredMethod, gain: CellValue, methods: list[ScoredMethod], result_set: ResultSet
) -> str:
    baseline_names = [method.name for method in methods if method.cell.runs == top.baseline_runs]
    sentence = f"“{top.name}” {_describe_gain_or_loss(gain)}"
    if not (baseline_names and len(methods) == 2):
        baseline_names += [names.format_method_name(run.settings) for run in result_set.get_runs(top.baseline_runs)]
        sentence += f" against “{next(iter(baseline_names), 'its baseline')}” ({top.score - top.gain:.1f}%)"
    if (count := sum(bool(method.baseline_runs) for method in methods)) > 1:
        sentence += f", the largest of {count} gains" if top.gain > 0 else f", the best of {count} such comparisons"
    return sentence + (". That is within the noise." if _has_zero_in_interval(gain) else ".")


def _describe_gain_controls(gain_points: float, gains: dict[str, CellValue]) -> Iterator[str]:
    """Yield sentences on the image-dependent part of `gain_points`, the in-domain gain and a missing interval."""
    gain, image_gain, in_domain_gain = (gains.get(key, cells.EMPTY_CELL) for key in GAIN_COLUMN_TITLES)
    if image_gain.mean is not None and round(gain_points, 1) > 0:
        yield _describe_image_contribution(gain_points, image_gain)
    if in_domain_gain.mean is not None:
        yield f"In-domain, on new questions like those of its training, it {_describe_gain_or_loss(in_domain_gain)}."
    if not gain.confidence_interval:
        yield "With one seed there is no interval, and a small difference may be noise."


def _describe_image_contribution(gain_points: float, image_gain: CellValue) -> str:
    assert image_gain.mean is not None
    premise = f"With shuffled images the difference is {_format_signed(gain_points - image_gain.mean)}"
    if round(image_gain.mean, 1) <= 0:
        return f"{premise}, so no part of the gain is shown to need the image{_format_interval(image_gain)}."
    if round(image_gain.mean, 1) >= round(gain_points, 1):
        amount = "all of the gain needs"
    else:
        amount = f"{image_gain.mean:.1f} of those {gain_points:.1f} points need"
    caveat = ", which is within the noise" if _has_zero_in_interval(image_gain) else ""
    return f"{premise}, so {amount} the image{_format_interval(image_gain)}{caveat}."


def _describe_gain_or_loss(value: CellValue) -> str:
    assert value.mean is not None
    if round(value.mean, 1) == 0:
        return f"gains nothing{_format_interval(value)}"
    return f"{'gains' if value.mean > 0 else 'loses'} {abs(value.mean):.1f} points{_format_interval(value)}"


def _format_interval(value: CellValue) -> str:
    interval = value.confidence_interval
    return f" (95% interval {' to '.join(map(_format_signed, interval))})" if interval else ""


def _has_zero_in_interval(value: CellValue) -> bool:
    return value.confidence_interval is not None and value.confidence_interval[0] <= 0 <= value.confidence_interval[1]


def _format_signed(number: float) -> str:
    return f"{number:+z.1f}".replace("-", "−")
