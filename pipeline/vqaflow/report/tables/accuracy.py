"""The accuracy table, whose columns and notes the other tables reuse."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from vqaflow.errors import format_list
from vqaflow.evaluation.measures import Measure, list_measure_notes
from vqaflow.report import cells as table_cells
from vqaflow.report import names, provenance
from vqaflow.report.cells import EMPTY_CELL, GAIN_COLUMN_TITLES, CellValue, average_over_seeds, make_number_cell
from vqaflow.report.result_set import ResultSet, RunScores, list_cells
from vqaflow.report.tables.findings import build_findings
from vqaflow.report.tables.rendering import DIFFERENCE_COLUMN_TITLE, PUBLISHED_COLUMN_TITLE, RenderedTable
from vqaflow.stages.products import BaselineRuns, GridCell, GridLayout, SeedScores

GAIN_COLUMN_NOTES = {
    GAIN_COLUMN_TITLES["gain beyond shuffled"]: "the gain minus the gain of the same weights with shuffled images.",
    GAIN_COLUMN_TITLES["gain in-domain"]: "the gain on the hold-out, which is a cost where it is negative.",
}


@dataclass(frozen=True)
class TableColumn:
    title: str
    csv_name: str
    values: list[CellValue]
    group: str = ""  # a heading that spans adjacent columns

    @property
    def is_empty(self) -> bool:
        return all(value == EMPTY_CELL for value in self.values)


def render_table(
    caption: str, label_columns: list[TableColumn], value_columns: list[TableColumn], notes: list[str]
) -> RenderedTable:
    """Return a RenderedTable, the format-independent cell texts and CSV values of the columns. No file is written."""
    columns = label_columns + value_columns
    rows = list(zip(*(column.values for column in columns), strict=True))
    csv_columns = {
        (index, suffix): " ".join(filter(None, [column.group, column.csv_name, suffix]))
        for index, column in enumerate(columns)
        for value in column.values
        for suffix in value.csv_values
    }
    return RenderedTable(
        caption=caption,
        header=[(column.group, column.title) for column in columns],
        rows=[[value.text for value in row] for row in rows],
        bold_flags=[[value.is_best for value in row] for row in rows],
        label_column_count=len(label_columns),
        notes=notes,
        csv_header=list(csv_columns.values()),
        csv_rows=[[row[index].csv_values.get(suffix) for index, suffix in csv_columns] for row in rows],
    )


def make_text_column(title: str, csv_name: str, texts: list[str]) -> TableColumn:
    return TableColumn(title, csv_name, [CellValue(text, {"": text}) for text in texts])


def build_accuracy_table(layout: GridLayout, result_set: ResultSet) -> RenderedTable:
    """Return a table with, for each column of `layout`, its measures, published numbers and gains."""
    columns, all_measures = [], []
    for grid_column, cells in zip(layout.columns, zip(*layout.cells, strict=True), strict=True):
        measures = result_set.list_column_measures(layout, grid_column)
        group = []
        if any(cell.candidates for cell in cells):
            group.append(TableColumn("Chosen", "chosen", [_make_selection_cell(cell, result_set) for cell in cells]))
        for measure in measures:
            values = build_measure_cells(cells, measure.with_accuracy_type(layout.accuracy), result_set)
            group.append(TableColumn(measure.title, measure.key, values))
            group += _build_published_columns(layout, cells, measure, result_set)
        if any(cell.baseline for cell in cells):
            group += _build_gain_columns(layout, cells, measures[0].with_accuracy_type(layout.accuracy), result_set)
        columns += [replace(column, group=names.format_heading(grid_column.heading)) for column in group]
        all_measures += measures
    notes = build_table_notes(layout, columns, all_measures, result_set)
    table = render_table(layout.caption, _build_label_columns(layout), columns, notes)
    measure_keys = [measure.key for measure in all_measures]
    return replace(table, findings=build_findings(layout, result_set), measure_keys=measure_keys)


def build_measure_cells(cells: Sequence[GridCell], measure: Measure, result_set: ResultSet) -> list[CellValue]:
    """Return `measure` for each of `cells`. Once all have finished, the best on each question set is marked."""
    values = [_make_measure_cell(cell, measure, result_set) for cell in cells]
    if any(value.text in (table_cells.PENDING_TEXT, table_cells.FAILED_TEXT) for value in values):
        return values
    means = {index: round(value.mean, 2) for index, value in enumerate(values) if value.mean is not None}  # as shown
    for index, mean in means.items():
        compared = {means[other] for other in means if cells[other].questions == cells[index].questions}
        if len(compared) > 1 and mean == (max if measure.is_higher_better else min)(compared):
            values[index] = replace(values[index], is_best=True)
    return values


def make_baseline_cell(baseline: BaselineRuns | None, split: str, measure: Measure, result_set: ResultSet) -> CellValue:
    """Return a cell with the row label of `baseline`, or else with its objective and its `measure` on `split`."""
    if baseline is None:
        return EMPTY_CELL
    runs = result_set.get_runs(baseline.runs)
    if baseline.label:
        marker = table_cells.TRANSDUCTIVE_MARKER if table_cells.has_transductive_run(runs) else ""
        return CellValue(baseline.label + marker, {"": baseline.label})
    name = names.format_setting_value("objective", runs[0].settings["objective"])
    value = average_over_seeds(result_set.get_scores(baseline.runs), split, measure)
    return CellValue(f"{name}: {value.text}", {"": name, measure.key: value.mean})


def describe_accuracy(run_scores: list[RunScores], accuracy_type: str = "official", split: str = "test") -> str:
    """Return the start of a sentence that names the accuracy formula of `run_scores` on `split`."""
    if not any(scores.is_finished for scores in run_scores):  # the formula depends on the annotations
        return "Accuracy in percent"
    if not all(scores.get_split_summary(split).get("official", True) for scores in run_scores):
        return "Accuracy in percent, min(1, matches / needed) with 3 in 10 answers needed and at least one,"
    if accuracy_type == "official":
        return "Official VQA accuracy in percent"
    return "Simple accuracy in percent, min(1, matches / 3), not the official one,"


def build_status_notes(run_scores: list[RunScores], has_multiple_seeds: bool) -> list[str]:
    """Return a note on the mean ± deviation format if `has_multiple_seeds`, and one on unfinished `run_scores`."""
    notes = []
    if has_multiple_seeds:
        notes.append("Cells show the mean ± standard deviation over seeds, and the number of seeds.")
    if pending := {scores for scores in run_scores if not scores.is_finished}:
        failed = f", and {count} of those failed" if (count := sum(scores.has_failed for scores in pending)) else ""
        notes.append(f"Incomplete: {len(pending)} of its runs have not finished{failed}.")
    return notes


def build_gain_notes(
    pairs: list[tuple[SeedScores, BaselineRuns]], titles: set[str], measures: list[Measure], result_set: ResultSet
) -> list[str]:
    """Return the notes on the gains of the (method, baseline) `pairs` in a table with these column `titles`."""
    if not pairs:
        return []
    labels, baselines = [baseline.label for _, baseline in pairs], []
    if any(labels):
        baselines.append("the row that is named, whose training may differ")
    if not all(labels):
        baselines.append("the same training with the plain loss")
    notes = [f"Gain: over {', or else '.join(baselines)}."]
    notes += [f"{title}: {note}" for title, note in GAIN_COLUMN_NOTES.items() if title in titles]
    seed_counts = [  # 0 between two external models
        max(sum(not scores.is_external for scores in result_set.get_scores(seeds)) for seeds in (method, baseline.runs))
        for method, baseline in pairs
    ]
    if max(seed_counts) > 1:
        notes.append("In brackets, a paired 95% interval over seeds and images.")
    if 0 in seed_counts:
        notes.append("Between two models that were not trained here, the 95% interval is over images alone.")
    if 1 in seed_counts:
        notes.append("With one seed there is no interval: a gain may be noise between two training runs. Add seeds.")
    if not all(measure.is_mean_score for measure in measures):
        notes.append("Only a gain in accuracy has an interval.")
    return notes


def build_table_notes(
    layout: GridLayout, columns: list[TableColumn], measures: list[Measure], result_set: ResultSet
) -> list[str]:
    cells, titles = list_cells(layout), {column.title for column in columns}
    runs = [run for cell in cells for run in result_set.get_runs(cell.runs + cell.candidates)]
    cell_scores = result_set.get_cell_scores(cells)
    test_sets_by_formula = defaultdict(list)
    for name, split in {cell.scored_on: cell.split for cell in cells}.items():
        scores = result_set.get_cell_scores(cell for cell in cells if cell.scored_on == name)
        formula = describe_accuracy(scores, layout.accuracy, split)
        test_sets_by_formula[formula].append(f"the {name} split" if name == split else name)
    epoch = ", after the last epoch" if runs else ""
    notes = [f"{formula} on {', '.join(test_sets)}{epoch}." for formula, test_sets in test_sets_by_formula.items()]
    notes += list_measure_notes(measures)
    all_scores = cell_scores + [run.scores for run in result_set.all_runs]
    notes += build_status_notes(all_scores, any(len(cell.runs) > 1 for cell in cells))
    notes += table_cells.build_cell_notes(layout, result_set)
    pairs = [(cell.runs, cell.baseline) for cell in cells if cell.baseline]
    notes += build_gain_notes(pairs, titles, measures, result_set)
    notes += _build_published_notes(layout, titles, result_set)
    if not all(cell.runs for cell in cells):
        notes.append("A row with only quoted numbers was not run: its method is not implemented, or it needs hints.")
    notes += provenance.build_ceiling_notes(cell_scores, cells[0].split, layout.accuracy)
    notes += provenance.build_data_notes(runs, cells[0].split, all(cell.scored_on != cell.split for cell in cells))
    return notes + provenance.build_mismatch_notes(result_set.all_runs)


def _build_label_columns(layout: GridLayout) -> list[TableColumn]:
    rows = [{key: value if key == "label" else names.shorten_paths(value) for key, value in row} for row in layout.rows]
    columns = []
    for key in dict.fromkeys(key for row in rows for key in row):
        texts = [names.format_setting_value(key, row[key]) if key in row else "" for row in rows]
        values = [CellValue(text, {"": row.get(key)}) for text, row in zip(texts, rows, strict=True)]
        columns.append(TableColumn(names.format_key_title(key), key, values))
    return columns


def _make_measure_cell(cell: GridCell, measure: Measure, result_set: ResultSet) -> CellValue:
    value = average_over_seeds(result_set.get_scores(cell.runs), cell.split, measure)
    if value.mean is None:
        return value
    marker = table_cells.get_footnote_marker(cell, result_set)
    csv_flags = {"transductive": "yes"} if marker == table_cells.TRANSDUCTIVE_MARKER else {}
    return CellValue(value.text + marker, value.csv_values | csv_flags)


def _make_selection_cell(cell: GridCell, result_set: ResultSet) -> CellValue:
    """Return a cell with the settings of the candidate that the sweep of `cell` selected."""
    settings = result_set.get_scores(cell.runs)[0].summary.get("chosen") if cell.candidates else None
    return CellValue(text := names.format_heading(settings), {"": text}) if settings else EMPTY_CELL


def _build_gain_columns(
    layout: GridLayout, cells: Sequence[GridCell], measure: Measure, result_set: ResultSet
) -> list[TableColumn]:
    """Return the gain columns for `cells`. A labelled baseline, or one without a row, adds Epochs and Baseline."""
    gains = {key: [EMPTY_CELL] * len(cells) for key in GAIN_COLUMN_TITLES}
    for index, cell in enumerate(cells):
        if cell.baseline:
            method, baseline = map(result_set.get_scores, (cell.runs, cell.baseline.runs))
            for key, value in table_cells.compute_gains(method, baseline, cell.split, measure).items():
                gains[key][index] = value
    columns = [TableColumn(title, f"{measure.key} {key}", gains[key]) for key, title in GAIN_COLUMN_TITLES.items()]
    columns[1:] = [column for column in columns[1:] if not column.is_empty]
    shown_runs = [cell.runs for cell in list_cells(layout)]
    if all(cell.baseline.runs in shown_runs and not cell.baseline.label for cell in cells if cell.baseline):
        return columns
    baselines = [make_baseline_cell(cell.baseline, cell.split, measure, result_set) for cell in cells]
    columns.insert(0, TableColumn("Baseline", "baseline", baselines))
    epochs = ({run.settings["epochs"] for run in result_set.get_runs(cell.runs + cell.candidates)} for cell in cells)
    values = [make_number_cell(counts.pop(), "{:.0f}") if len(counts) == 1 else EMPTY_CELL for counts in epochs]
    epoch_column = TableColumn("Epochs", "epochs", values)
    return columns if epoch_column.is_empty else [epoch_column, *columns]


def _build_published_columns(
    layout: GridLayout, cells: Sequence[GridCell], measure: Measure, result_set: ResultSet
) -> list[TableColumn]:
    """Return the non-empty ones of two columns: the paper's value of `measure`, and the measured value minus it."""
    published, differences = [EMPTY_CELL] * len(cells), [EMPTY_CELL] * len(cells)
    for index, cell in enumerate(cells):
        if cell.quote and (value := cell.quote.values.get(measure.key)) is not None:
            published[index] = make_number_cell(value, "{:.2f}‡" if cell.quote.accuracy == "simple" else "{:.2f}")
            paper_measure = measure.with_accuracy_type(cell.quote.accuracy)
            measured = average_over_seeds(result_set.get_scores(cell.runs), "test", paper_measure).mean
            if measured is not None and not _list_deviations_from_paper(layout, cell, result_set):
                differences[index] = make_number_cell(measured - value, "{:+.2f}")
    columns = [
        TableColumn(PUBLISHED_COLUMN_TITLE, f"{measure.key} quoted", published),
        TableColumn(DIFFERENCE_COLUMN_TITLE, f"{measure.key} difference", differences),
    ]
    return [column for column in columns if not column.is_empty]


def _build_published_notes(layout: GridLayout, titles: set[str], result_set: ResultSet) -> list[str]:
    if not (layout.paper and PUBLISHED_COLUMN_TITLE in titles):
        return []
    cells = list_cells(layout)
    notes = [f"† Quoted from {layout.paper.source}, not measured here."]
    if method_notes := dict.fromkeys(cell.quote.note for cell in cells if cell.quote and cell.quote.note):
        notes.append(f"How the quoted numbers differ in method. {'. '.join(method_notes)}.")
    if any(cell.quote and cell.quote.accuracy == "simple" for cell in cells):
        notes.append("‡ By min(1, matches / 3), which is about a point above the official accuracy.")
    if DIFFERENCE_COLUMN_TITLE in titles:
        notes.append("Δ: ours minus the paper's, both by the paper's measure.")
    if deviations := sorted({name for cell in cells for name in _list_deviations_from_paper(layout, cell, result_set)}):
        notes.append(f"Runs without a Δ do not compare with the paper's. They differ in {format_list(deviations, 8)}.")
    return notes


def _list_deviations_from_paper(layout: GridLayout, cell: GridCell, result_set: ResultSet) -> list[str]:
    """Return the names of the settings and conditions in which the runs of `cell` differ from the paper's."""
    if not (layout.paper and cell.quote and cell.runs):
        return []
    run, deviations = result_set.get_runs(cell.runs)[0], list(cell.quote.departures)
    if run.is_complete and len(result_set.read_part_column(run.questions)) != layout.paper.questions:
        deviations.append("the number of questions")
    return deviations if cell.split == "test" else [*deviations, "scored_on"]
