"""The controls table, which shows how much of each method's gain needs the image."""

from vqaflow.evaluation.measures import SHUFFLED, Measure, list_measure_notes
from vqaflow.report import cells, names, provenance
from vqaflow.report.cells import EMPTY_CELL, CellValue, average_over_seeds
from vqaflow.report.result_set import ResultSet, RunScores, list_default_measures
from vqaflow.report.tables import accuracy
from vqaflow.report.tables.accuracy import TableColumn, make_text_column
from vqaflow.report.tables.rendering import RenderedTable
from vqaflow.stages.products import ControlRow, ControlsLayout, SeedScores

COLUMN_TITLES = {
    "test": "Test",
    "holdout": "Hold-out",
    SHUFFLED.key: SHUFFLED.title,
    "blind": "Blind twin",
    "baseline": "Baseline",
    **cells.GAIN_COLUMN_TITLES,
    "gain beyond blind": "Beyond blind",
}
COLUMNS_NOTE = (
    "Hold-out: the same weights on unseen questions from the training distribution. "
    f"{SHUFFLED.title}: {SHUFFLED.note} Blind twin: the same method trained with no image."
)
PRIOR_NAMES = ["Prior", "Inverted prior", "Test prior (uses test labels)"]
PRIORS_NOTE = (
    "Prior: the best-scoring training answer of each question type. Inverted prior: an answer sampled with a "
    "probability inverse to its frequency. Test prior: the best-scoring test answer, which no method may use. It is "
    "the upper bound for priors alone. These three rows use the split of the methods above them."
)


def format_control_row_name(row: ControlRow, result_set: ResultSet) -> str:
    return names.format_cell_method_name(result_set.get_runs(row.runs)[0].settings, row.heading, row.column)


def build_controls_table(layout: ControlsLayout, result_set: ResultSet) -> RenderedTable:
    """Return a table with a row for each method or prior baseline and each default measure, grouped by data split."""
    runs = [run for row in layout.rows for run in result_set.get_runs(row.runs)]
    run_scores = [run.scores for run in runs]
    measures = list_default_measures(run_scores)
    blind_runs = {tuple(row.runs): row.twin for row in layout.rows}
    pairs = [(row.runs, row.baseline) for row in layout.rows if row.baseline]
    has_baseline_column = any(baseline.label or tuple(baseline.runs) not in blind_runs for _, baseline in pairs)

    rows: list[tuple[str, Measure, dict[str, CellValue]]] = []
    for priors in layout.priors:
        for row in [row for row in layout.rows if result_set.get_runs(row.runs)[0].examples == priors.examples]:
            for measure in measures:
                values = _build_method_cells(row, blind_runs, measure, result_set)
                if has_baseline_column:
                    values["baseline"] = accuracy.make_baseline_cell(row.baseline, "test", measure, result_set)
                rows.append((format_control_row_name(row, result_set), measure, values))
        prior_scores = result_set.get_scores([priors.usual, priors.inverted, priors.of_test])
        for name, scores in zip(PRIOR_NAMES, prior_scores, strict=True):
            rows += [(name, measure, _build_split_cells([scores], measure)) for measure in measures]

    labels = [
        make_text_column("Method", "method", [name for name, _, _ in rows]),
        make_text_column("Answers", "answer_type", [measure.title for _, measure, _ in rows]),
    ]
    columns = [
        TableColumn(title, key, [values.get(key, EMPTY_CELL) for _, _, values in rows])
        for key, title in COLUMN_TITLES.items()
    ]
    columns = [column for column in columns if not column.is_empty]
    titles, all_scores = {column.title for column in columns}, [run.scores for run in result_set.all_runs]
    notes = [f"{accuracy.describe_accuracy(run_scores)} after the last epoch.", *list_measure_notes(measures)]
    notes += accuracy.build_status_notes(all_scores, any(len(row.runs) > 1 for row in layout.rows))
    notes += [COLUMNS_NOTE, *accuracy.build_gain_notes(pairs, titles, measures, result_set)]
    if cells.has_transductive_run(runs):
        notes.append(cells.TRANSDUCTIVE_NOTE)
    if COLUMN_TITLES["gain beyond blind"] in titles:
        notes.append("Beyond blind: the gain minus that of the blind twins.")
    notes += [PRIORS_NOTE, *provenance.build_ceiling_notes(run_scores, "test"), *provenance.build_data_notes(runs)]
    notes += provenance.build_mismatch_notes(result_set.all_runs)
    return accuracy.render_table(layout.caption, labels, columns, notes)


def _build_split_cells(seed_scores: list[RunScores], measure: Measure) -> dict[str, CellValue]:
    """Return the mean of `measure` over `seed_scores` on test, on the hold-out, and on test with shuffled images."""
    return {
        "test": average_over_seeds(seed_scores, "test", measure),
        "holdout": average_over_seeds(seed_scores, "holdout", measure),
        SHUFFLED.key: average_over_seeds(seed_scores, "test", measure.with_shuffled_images()),
    }


def _build_method_cells(
    row: ControlRow, blind_runs: dict[tuple, SeedScores], measure: Measure, result_set: ResultSet
) -> dict[str, CellValue]:
    """Return the cells of `row` by key of `COLUMN_TITLES`. `blind_runs` maps each row's runs to their blind twins."""
    method, blind_method = result_set.get_scores(row.runs), result_set.get_scores(row.twin)
    values = _build_split_cells(method, measure) | {"blind": average_over_seeds(blind_method, "test", measure)}
    if row.baseline:
        baseline = result_set.get_scores(row.baseline.runs)
        blind_baseline = result_set.get_scores(blind_runs.get(tuple(row.baseline.runs), []))
        values |= cells.compute_gains(method, baseline, "test", measure)
        # This contrast involves four training runs. With one seed, their noise would look like an effect of the image.
        if len(blind_method) > 1 and blind_baseline:
            terms = [(1, method), (-1, baseline), (-1, blind_method), (1, blind_baseline)]
            values["gain beyond blind"] = cells.compute_contrast([(*term, measure) for term in terms], "test")
    return values
