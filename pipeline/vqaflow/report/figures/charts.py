"""The charts of a study, and the style and helpers that all figures share."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from vqaflow.evaluation.measures import list_measure_notes
from vqaflow.io.parquet import read_table
from vqaflow.report import names
from vqaflow.report.cells import average_over_seeds, build_cell_notes, get_footnote_marker
from vqaflow.report.provenance import build_data_notes, build_mismatch_notes, describe_data_source
from vqaflow.report.result_set import ResultSet, list_cells, list_default_measures
from vqaflow.report.tables.controls import format_control_row_name
from vqaflow.stages import products

# The palette of Okabe and Ito, whose colours colour-blind readers can distinguish.
PALETTE_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]
LABEL_OFFSETS = [(7, 7), (-7, 7), (7, -8), (-7, -8), (10, 0), (-10, 0), (0, 10), (0, -11)]  # in points
POINT_LABEL_STYLE = {"textcoords": "offset points", "fontsize": 7, "ha": "center", "va": "center"}
MATPLOTLIB_STYLE: Any = {
    "axes.prop_cycle": f"cycler(color={PALETTE_COLOURS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a $ in user-provided text is literal
}
EXAMPLE_PRIORS = (0.1, 0.5)  # from the LP-Focal paper: a rare answer and a frequent one
TOP_ANSWER_COUNT = 20

GammaSeries = list[tuple[float | None, products.SeedScores]]  # each point's γ, if it has one, and its runs


def create_subplots(row_count: int, column_count: int, width: float = 3.1, height: float = 2.9) -> tuple[Figure, Any]:
    """Return a figure and its 2-D array of axes, each of `width` by `height` inches."""
    figure = Figure((column_count * width, row_count * height + 0.5), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def create_placeholder(text: str = "The results for this figure have not finished.") -> Figure:
    figure = Figure((6, 1.5))
    figure.text(0.5, 0.5, textwrap.fill(text, 80), ha="center", va="center")
    return figure


def truncate_label(text: str, max_length: int = 18) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"


def add_footnote(figure: Figure, notes: list[str]) -> None:
    figure.supxlabel(textwrap.fill(" ".join(notes), int(figure.get_figwidth() * 18)), fontsize=7, color="0.35")


def plot_measure_lines(layout: products.GridLayout, result_set: ResultSet) -> Figure:
    """Plot a panel for each measure, with the rows of `layout` along the x axis and a line for each column."""
    declared_measures = result_set.list_column_measures(layout, layout.columns[0])
    measures = [measure.with_accuracy_type(layout.accuracy) for measure in declared_measures]
    figure, (axes,) = create_subplots(1, len(measures), width=max(2.8, 5 / len(measures)))
    keys = {key for row in layout.rows for key, _ in row}
    tick_labels = []
    for row, row_cells in zip(layout.rows, layout.cells, strict=True):
        name = names.format_setting_value(*row[0]) if len(keys) == 1 else names.format_heading(row)
        tick_labels.append(truncate_label(name) + _get_shared_marker(row_cells, result_set))
    for axis, measure in zip(axes, measures, strict=True):
        for column, cells in zip(layout.columns, zip(*layout.cells, strict=True), strict=True):
            values = [average_over_seeds(result_set.get_scores(cell.runs), cell.split, measure) for cell in cells]
            means, deviations = (np.array([value.csv_values.get(key) for value in values], float) for key in ("", "sd"))
            label = truncate_label(names.format_heading(column.heading), 40) + _get_shared_marker(cells, result_set)
            axis.errorbar(range(len(values)), means, np.nan_to_num(deviations), marker="o", label=label)
        axis.set_xticks(range(len(tick_labels)), tick_labels)
        axis.set(title=measure.title, xlabel=names.format_key_title(*keys) if len(keys) == 1 else "")
    axes[0].set_ylabel("Accuracy (%)" if measures[0].is_mean_score else "%")
    if len(layout.columns) > 1:
        axes[0].legend()
    runs = [run for cell in list_cells(layout) for run in result_set.get_runs(cell.runs)]
    notes = ["Bars, where there are several seeds, span one standard deviation.", *list_measure_notes(measures)]
    notes += build_cell_notes(layout, result_set) + build_data_notes(runs) + build_mismatch_notes(runs)
    add_footnote(figure, notes)
    return figure


def plot_accuracy_trade_off(layout: products.ControlsLayout, result_set: ResultSet) -> Figure:
    """Plot test against hold-out accuracy: a line for each objective with a γ, and a point for each other method."""
    split_types = [result_set.get_runs(row.runs)[0].settings["split.kind"] for row in layout.rows]
    # Test accuracies are comparable only within one type of split.
    rows = [row for row, split_type in zip(layout.rows, split_types, strict=True) if split_type == split_types[0]]
    series = _group_into_series(rows, result_set)
    runs = [run for row in rows for run in result_set.get_runs(row.runs)]
    measures = [measure for measure in list_default_measures([run.scores for run in runs]) if measure.is_accuracy][:4]
    height = 3.1 + 0.2 * math.ceil(len(series) / 4)
    figure, (axes,) = create_subplots(1, len(measures), width=max(2.9, 7 / len(measures)), height=height)
    for axis, measure in zip(axes, measures, strict=True):
        for index, (name, points) in enumerate(series.items()):
            point_scores = [result_set.get_scores(directories) for _, directories in points]
            x, y = (
                np.array([average_over_seeds(seeds, split, measure).mean for seeds in point_scores], float)
                for split in ("holdout", "test")
            )
            (line,) = axis.plot(x, y, marker="os^Dv"[index // len(PALETTE_COLOURS) % 5], label=truncate_label(name, 45))
            for (gamma, _), *position in zip(points, x, y, strict=True):
                if gamma is not None and np.isfinite(position).all():
                    axis.annotate(f"{gamma:g}", position, (0, 0), color=line.get_color(), **POINT_LABEL_STYLE)
        axis.set(title=measure.title, xlabel="In-domain: hold-out accuracy (%)")
        axis.margins(0.12)
    axes[0].set_ylabel("Shifted: test accuracy (%)")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    add_footnote(figure, ["The numbers beside points are γ, where there is room.", *build_data_notes(runs)[:2]])
    _position_point_labels(figure)
    return figure


def plot_lp_focal_weight_by_gamma() -> Figure:
    figure, ((axis,),) = create_subplots(1, 1, width=4.6)
    gamma = np.linspace(0, 5, 101)
    curves = [(1 - prior) ** gamma for prior in EXAMPLE_PRIORS]
    for prior, curve, colour in zip(EXAMPLE_PRIORS, curves, PALETTE_COLOURS[1::-1], strict=True):
        axis.plot(gamma, curve, color=colour, label=f"prior {prior}")
    axis.fill_between(gamma, *curves, color=PALETTE_COLOURS[5], alpha=0.2, linewidth=0)
    axis.set(xlabel="γ", ylabel="Weight, (1 − prior) to the power γ", xlim=(0, 5), ylim=(0, 1))
    axis.legend()
    return figure


def plot_training_question_lengths(layout: products.QuestionLengthsLayout, result_set: ResultSet) -> Figure:
    if layout.tokens not in result_set or layout.examples not in result_set:
        return create_placeholder()
    tokens, examples = read_table(layout.tokens.table), read_table(layout.examples.table, ["question_id", "split"])
    train_ids = examples.filter(pc.field("split") == "train")["question_id"].combine_chunks()
    lengths = pc.list_value_length(tokens["tokens"].filter(pc.is_in(tokens["question_id"], train_ids))).to_numpy()
    max_tokens = layout.settings["text.max_tokens"]
    figure, ((axis,),) = create_subplots(1, 1, width=5.5)
    axis.bar(*np.unique(lengths, return_counts=True))
    label = f"cut at {max_tokens}: {np.mean(lengths > max_tokens):.2%} are longer"
    axis.axvline(max_tokens + 0.5, color=PALETTE_COLOURS[1], linestyle="--", label=label)
    axis.set(xlabel="Words", ylabel="Training questions")
    axis.xaxis.get_major_locator().set_params(integer=True)
    axis.legend()
    add_footnote(figure, [f"Data: {describe_data_source(layout.settings)}."])
    return figure


def plot_top_training_answers(layout: products.TopAnswersLayout, result_set: ResultSet) -> Figure:
    if layout.examples not in result_set:
        return create_placeholder()
    answers = read_table(layout.examples.answers, ["spelling", "count"]).sort_by([("count", "descending")])
    labels = list(map(truncate_label, answers["spelling"][:TOP_ANSWER_COUNT].to_pylist()))
    figure, ((axis,),) = create_subplots(1, 1, width=6.5)
    axis.bar(range(len(labels)), answers["count"][:TOP_ANSWER_COUNT].to_numpy())
    axis.set_xticks(range(len(labels)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axis.set_ylabel("Training questions")
    add_footnote(figure, [f"Data: {describe_data_source(layout.settings)}."])
    return figure


def _get_shared_marker(cells: Sequence[products.GridCell], result_set: ResultSet) -> str:
    """Return the footnote marker that all `cells` have, or "" if they differ."""
    marker, *other_markers = {get_footnote_marker(cell, result_set) for cell in cells}
    return "" if other_markers else marker


def _group_into_series(rows: list[products.ControlRow], result_set: ResultSet) -> dict[str, GammaSeries]:
    """Return by name a series for each group of `rows` that differ only in γ. Their baseline is the point at γ = 0."""
    gammas = [result_set.get_runs(row.runs)[0].settings["gamma"] for row in rows]
    baselines = [row.baseline.runs for row, gamma in zip(rows, gammas, strict=True) if row.baseline and gamma]
    series: dict[str, GammaSeries] = {}
    for row, gamma in zip(rows, gammas, strict=True):
        name = format_control_row_name(row, result_set).replace(f", γ = {gamma or 0:g}", "")
        if gamma and row.baseline and not row.baseline.label:
            series.setdefault(name, [(0, row.baseline.runs)]).append((gamma, row.runs))
        elif row.runs not in baselines:
            series[name] = [(gamma or None, row.runs)]
    return {name: sorted(points, key=lambda point: point[0] or 0) for name, points in series.items()}


def _position_point_labels(figure: Figure) -> None:
    """Move each annotation to the first of `LABEL_OFFSETS` where it overlaps no point or label, or else remove it."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")  # freezes the pixel positions of the points
    for axis in figure.axes:
        points = [axis.transData.transform(point) for line in axis.lines for point in np.array(line.get_xydata())]
        occupied = [Bbox([point, point]).padded(figure.dpi / 20) for point in points if np.isfinite(point).all()]
        for label in list(axis.texts):
            for offset in LABEL_OFFSETS:
                label.set_position(offset)
                if not (box := label.get_window_extent()).count_overlaps(occupied):
                    occupied.append(box)
                    break
            else:
                label.remove()
