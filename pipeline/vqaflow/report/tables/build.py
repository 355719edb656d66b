"""The table stage, and the two small table types: dataset counts, and accuracy by question type."""

from collections import Counter
from dataclasses import replace

import pyarrow.compute as pc

from vqaflow.evaluation.measures import OVERALL
from vqaflow.io.parquet import read_table
from vqaflow.report import names, provenance
from vqaflow.report.cells import PENDING_TEXT, make_number_cell
from vqaflow.report.result_set import ResultSet
from vqaflow.report.tables import accuracy
from vqaflow.report.tables.accuracy import TableColumn, make_text_column, render_table
from vqaflow.report.tables.controls import build_controls_table
from vqaflow.report.tables.rendering import PUBLISHED_COLUMN_TITLE, RenderedTable
from vqaflow.stages.directories import TableDirectory
from vqaflow.stages.products import ControlsLayout, DatasetCountsLayout, GridCell, GridLayout, TableStage

SPLIT_TITLES = {"train": "Train", "holdout": "Hold-out", "validation": "Validation", "val": "Val", "test": "Test"}
COUNT_TITLES = {"images": "Images", "questions": "Questions", "answered": "Answered questions"}


def write_report_table(stage: TableStage, output: TableDirectory) -> None:
    result_set = ResultSet(stage.runs, stage)
    match stage.layout:
        case GridLayout(kind="question_types"):
            _build_question_type_table(stage.layout, result_set).write(output)
        case GridLayout():
            accuracy.build_accuracy_table(stage.layout, result_set).write(output)
        case ControlsLayout():
            build_controls_table(stage.layout, result_set).write(output)
        case DatasetCountsLayout():
            _build_counts_table(stage.layout, result_set).write(output)


def _build_counts_table(layout: DatasetCountsLayout, result_set: ResultSet) -> RenderedTable:
    labels = [make_text_column("", "count", list(COUNT_TITLES.values()))]
    if not all(directory in result_set for directory in filter(None, [*layout.questions, layout.split])):
        return render_table(layout.caption, labels, [make_text_column("", "", [PENDING_TEXT] * len(COUNT_TITLES))], [])
    columns = []
    for directory in layout.questions:
        table = read_table(directory.table)
        splits = read_table(layout.split.table)["split"] if layout.split else table["part"]
        for split in sorted(splits.unique().to_pylist(), key=list(SPLIT_TITLES).index):
            image_ids = table["image_id"].filter(pc.equal(splits, split))
            answered_count = len(image_ids) if "answers" in table.column_names else None
            counts = [len(image_ids.unique()), len(image_ids), answered_count]
            values = [make_number_cell(count, "{:,}") for count in counts]
            columns.append(TableColumn(SPLIT_TITLES[split], split, values))
            if published := layout.quoted.get(split):
                values = [make_number_cell(published.get(key), "{:,}") for key in COUNT_TITLES]
                columns.append(TableColumn(PUBLISHED_COLUMN_TITLE, f"{split} quoted", values))
    notes = ["† Quoted from the paper, not counted here."] if layout.quoted else []
    if layout.settings["fraction"] < 1 or layout.settings["answers.kind"] in ("top", "yes_no"):
        notes.append("All questions are counted, even those that the fraction or the answer list excludes from a run.")
    notes.append(f"Data: {provenance.describe_data_source(layout.settings)}.")
    notes.append(f"Split: {provenance.describe_split(layout.settings, result_set, layout.questions[0])}.")
    return render_table(layout.caption, labels, columns, notes)


def _build_question_type_table(layout: GridLayout, result_set: ResultSet) -> RenderedTable:
    """Return a table with a row per question type, and a column per method for the accuracy and each other measure."""
    cells, method_names = [], []
    for row, row_cells in zip(layout.rows, layout.cells, strict=True):
        for column, cell in zip(layout.columns, row_cells, strict=True):
            if cell.runs:
                cells.append(cell)
                method_names.append(names.format_heading(row + column.heading) or "Accuracy")
    counts = _count_question_types(cells, result_set)
    types = sorted(counts, key=lambda name: (-counts[name], name))
    count_cells = [make_number_cell(count or None, "{:,}") for count in (counts.total(), *map(counts.get, types))]
    columns = [TableColumn("Questions", "questions", count_cells)]
    requested = (measure for column in layout.columns for measure in result_set.list_column_measures(layout, column))
    other_measures = (measure for measure in requested if not measure.is_accuracy and measure.question_type is None)
    measures = [OVERALL, *dict.fromkeys(other_measures)]
    for measure in measures:
        rows = []
        for question_type in [None, *types]:
            row_measure = replace(measure.with_accuracy_type(layout.accuracy), question_type=question_type)
            rows.append(accuracy.build_measure_cells(cells, row_measure, result_set))
        group = "" if measure is OVERALL else measure.title
        for name, *values in zip(method_names, *rows, strict=True):
            columns.append(TableColumn(name, name, values, group))
    labels = [make_text_column("Question type", "question_type", ["All", *types])]
    notes = accuracy.build_table_notes(layout, columns, measures, result_set)
    table = render_table(layout.caption, labels, columns, notes)
    return replace(table, measure_keys=[measure.key for measure in measures])


def _count_question_types(cells: list[GridCell], result_set: ResultSet) -> Counter[str]:
    """Return the number of questions of each type, from the first of `cells` that has finished scores."""
    for cell in cells:
        if result_set.get_scores(cell.runs)[0].get_split_summary(cell.split):
            table = read_table(cell.runs[0].table, ["split", "question_type"])
            return Counter(table.filter(pc.field("split") == cell.split)["question_type"].to_pylist())
    return Counter()
