"""The figure stage, and the figures that show single questions with their images."""

import textwrap
import warnings
from collections import Counter

import matplotlib
import pyarrow.compute as pc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from vqaflow.io.parquet import read_table
from vqaflow.report.figures import charts
from vqaflow.report.heatmap import draw_region_heatmap
from vqaflow.report.names import format_method_name
from vqaflow.report.provenance import build_data_notes
from vqaflow.report.result_set import ReportRun, ResultSet
from vqaflow.seeds import derive_seed
from vqaflow.stages import products
from vqaflow.stages.directories import FigureDirectory

EXAMPLE_QUESTION_COUNT = 4
MISSING_IMAGE_TEXT = "The image is not in data_dir"


def draw_figure(stage: products.FigureStage, output: FigureDirectory) -> None:
    with matplotlib.rc_context(charts.MATPLOTLIB_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # raised for each character that the font lacks
        figure = _build_figure(stage.layout, ResultSet(stage.runs, stage))
        figure.savefig(output.png, dpi=130)
        figure.savefig(output.pdf, dpi=130, metadata={"CreationDate": None})


def _build_figure(layout: products.FigureLayout, result_set: ResultSet) -> Figure:
    match layout:
        case products.GridLayout(kind="cases"):
            return _plot_improved_examples(layout, result_set)
        case products.GridLayout(kind="grad_cam"):
            return _plot_grad_cam(layout, result_set)
        case products.GridLayout():
            return charts.plot_measure_lines(layout, result_set)
        case products.ControlsLayout():
            return charts.plot_accuracy_trade_off(layout, result_set)
        case products.QuestionLengthsLayout():
            return charts.plot_training_question_lengths(layout, result_set)
        case products.TopAnswersLayout():
            return charts.plot_top_training_answers(layout, result_set)
        case products.FocalWeightsLayout():
            return charts.plot_lp_focal_weight_by_gamma()


def _plot_improved_examples(layout: products.GridLayout, result_set: ResultSet) -> Figure:
    """Plot sample questions that score 0 with the run in the first row of `layout` and 1 with that in the last."""
    runs = [run for row in layout.cells for run in result_set.get_runs(row[0].runs[:1])]
    if not (runs and all(run.is_complete for run in runs)):
        return charts.create_placeholder()
    if not (question_ids := _select_improved_question_ids(runs[0], runs[-1])):
        return charts.create_placeholder("No test question has a score of 0 in the first run and of 1 in the last.")
    details_by_run = [run.read_prediction_details(question_ids) for run in runs]
    train_counts = runs[0].count_answers("train")
    figure, axes = charts.create_subplots(len(question_ids), 2 + len(runs), width=2.7, height=2.2)
    for (image_axis, prior_axis, *run_axes), *predictions in zip(axes, *details_by_run, strict=True):
        question, truth = predictions[0], predictions[0]["answer"]
        _show_image(image_axis, runs[-1].load_image(question["image_id"]), f"{question['question']} ({truth})")
        counts = train_counts.get(question["question_type"], Counter())
        prior = [(answer, count / counts.total()) for answer, count in counts.most_common(5)]
        _plot_answer_bars(prior_axis, prior, truth, f"Training prior of “{question['question_type']}”")
        for axis, run, prediction in zip(run_axes, runs, predictions, strict=True):
            top_answers = list(zip(prediction["top_answers"], prediction["top_probabilities"], strict=True))
            _plot_answer_bars(axis, top_answers, truth, format_method_name(run.settings))
    caveat = "Not representative: sampled from the questions on which the first run scores 0 and the last 1."
    charts.add_footnote(figure, [caveat, "The correct answer is green, and has a ✓.", *build_data_notes(runs)])
    return figure


def _plot_grad_cam(layout: products.GridLayout, result_set: ResultSet) -> Figure:
    """Plot Grad-CAM and attention for the first correct and the first incorrect answer in a run's explained sample."""
    run = result_set.get_runs(layout.cells[0][0].runs)[0]
    if not run.is_complete:
        return charts.create_placeholder()
    if not (explanations := run.read_explanations()):
        return charts.create_placeholder("A blind run has no image to look at.")
    details = run.read_prediction_details([explanation["question_id"] for explanation in explanations])
    sample = [explanation | detail for explanation, detail in zip(explanations, details, strict=True)]
    figure, axes = charts.create_subplots(2, 3, height=3.0)
    for row, outcome, accuracy in zip(axes, ("Right", "Wrong"), (1, 0), strict=True):
        if not (example := next((example for example in sample if example["accuracy"] == accuracy), None)):
            for axis in row:
                _show_image(axis, None, "", f"No {outcome.lower()} answer among {len(sample)}")
            continue
        image = run.load_image(example["image_id"])
        title = f"{example['question']} {outcome}: {example['top_answers'][0]} (annotators: {example['answer']})"
        _show_image(row[0], image, title)
        for axis, title, key in zip(row[1:], ("Grad-CAM", "Attention"), ("grad_cam", "attention"), strict=True):
            heatmap = draw_region_heatmap(image, example["boxes"], example[key]) if image and example[key] else None
            _show_image(axis, heatmap, title, "This model has none" if image else MISSING_IMAGE_TEXT)
    legend = "Brighter regions have larger weights, and the one with the largest is outlined."
    charts.add_footnote(figure, [f"{format_method_name(run.settings)}.", legend, *build_data_notes([run])])
    return figure


def _select_improved_question_ids(baseline: ReportRun, method: ReportRun) -> list[str]:
    """Return a seeded sample, round-robin over answer types, of test ids where `baseline` scores 0 and `method` 1."""
    is_test = pc.field("split") == "test"
    before, after = (read_table(run.scores.directory.table).filter(is_test) for run in (baseline, method))
    failed_ids = before.filter(pc.field("accuracy") == 0)["question_id"].combine_chunks()
    improved = after.filter((pc.field("accuracy") == 1) & pc.field("question_id").isin(failed_ids)).to_pandas()
    improved = improved.sort_values("question_id", key=lambda ids: ids.map(lambda key: derive_seed("cases", key)))
    improved["rank_in_type"] = improved.groupby("answer_type").cumcount()
    improved = improved.sort_values(["rank_in_type", "answer_type"], ascending=[True, False])
    return improved.question_id[:EXAMPLE_QUESTION_COUNT].tolist()


def _show_image(axis: Axes, image: Image.Image | None, title: str, fallback_text: str = MISSING_IMAGE_TEXT) -> None:
    axis.set_axis_off()
    axis.set_title(textwrap.fill(title, 28), fontsize=9)
    if image:
        axis.imshow(image)
    else:
        axis.text(0.5, 0.5, fallback_text, ha="center", color="0.4", transform=axis.transAxes)


def _plot_answer_bars(axis: Axes, probabilities: list[tuple[str, float]], correct_answer: str, title: str) -> None:
    colours = [charts.PALETTE_COLOURS[2] if answer == correct_answer else "0.7" for answer, _ in probabilities]
    labels = [("✓ " if answer == correct_answer else "") + charts.truncate_label(answer) for answer, _ in probabilities]
    axis.barh(range(len(labels)), [probability for _, probability in probabilities], color=colours)
    axis.set_yticks(range(len(labels)), labels)
    axis.set(xlim=(0, 1), ylim=(4.6, -0.6))
    axis.set_title(textwrap.fill(title, 32), fontsize=9)
