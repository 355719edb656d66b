"""Plan the layouts of a study's tables and figures: which runs each cell shows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Literal

from vqaflow.config.files import find_config_file
from vqaflow.config.settings import read_settings_file
from vqaflow.config.study import EVALUATION_SPLITS, FigureSettings, GridSettings, SubmissionSettings, TableSettings
from vqaflow.errors import UserError, suggest_choice
from vqaflow.planning import checks, comparisons
from vqaflow.planning.comparisons import MethodWithBaseline, PlannedMethod, PublishedResults
from vqaflow.planning.grids import MATCHED_BASELINE, Cell, expand_grid
from vqaflow.planning.run_stages import RunPlanner
from vqaflow.planning.setting_effects import check_setting_effects
from vqaflow.planning.source_catalog import find_missing_test_features
from vqaflow.planning.test_sets import TestSetPlanner
from vqaflow.report.names import shorten_paths
from vqaflow.stages import products
from vqaflow.stages.directories import SubmissionDirectory
from vqaflow.stages.runs import SelectCandidateStage, SweepCandidate

MAX_QUESTION_TOKENS = 100  # for the figure of question lengths

GridType = Literal["accuracy", "question_types", "lines", "cases", "grad_cam"]


class LayoutPlanner:
    """Plans all tables, figures and submissions of a study on construction, and with them all of its runs."""

    def __init__(self, planner: RunPlanner) -> None:
        self.planner, self.context, study = planner, planner.context, planner.context.study
        self.test_set_planner = TestSetPlanner(planner)
        published_path = find_config_file(study.published) if study.published else None
        self.published_results = read_settings_file(PublishedResults, published_path) if published_path else None
        self.methods_by_table: dict[str, list[MethodWithBaseline]] = {}
        self.tables: dict[str, products.TableLayout] = {}
        self.figures: dict[str, products.FigureLayout] = {}
        self.submissions: dict[str, SubmissionDirectory] = {}
        for name, table in study.tables.items():
            with _prefix_user_errors(f"tables.{name}"):
                if table:
                    self.tables[name] = self._plan_table(name, table)
        for name, figure in study.figures.items():
            with _prefix_user_errors(f"figures.{name}"):
                if figure:
                    self.figures[name] = self._plan_figure(figure)
        for name, submission in study.submissions.items():
            with _prefix_user_errors(f"submissions.{name}"):
                if submission:
                    self._add_submission(name, submission)
        if not (self.tables or self.figures or self.submissions):
            raise UserError(f"The study {study.name} has no tables, and so no runs. Add one under `tables`.")
        self._add_controls()
        self.test_set_planner.check_images_are_used()

    def _plan_table(self, name: str, table: TableSettings) -> products.TableLayout:
        cells = expand_grid(self.context, table)
        if table.kind != "counts":
            layout, self.methods_by_table[name] = self._plan_grid(table.kind, table, cells)
            return layout
        if cells[1:] or cells[0][1:]:
            raise UserError("A counts table has no rows or columns. Give each split a table of its own, with `set`.")
        run = cells[0][0].runs[0]
        dataset, source = self.planner.get_run_dataset(run), run.settings.data.source
        split = dataset.plan_split(run.settings) if source == "table" or run.settings.split.kind != "plain" else None
        questions = [dataset.questions]
        if source == "vqa2" and not split:
            questions.append(self.planner.get_run_dataset(run, "test").questions)
        counts = self.published_results.counts if self.published_results and not split else {}
        return products.DatasetCountsLayout(
            caption=table.caption, settings=run.flatten_settings(), questions=questions, split=split, quoted=counts
        )

    def _plan_figure(self, figure: FigureSettings) -> products.FigureLayout:
        cells, caption = expand_grid(self.context, figure), figure.caption
        if figure.kind == "lines" or figure.kind == "cases" or figure.kind == "grad_cam":
            return self._plan_grid(figure.kind, figure, cells)[0]
        if figure.rows or figure.columns or figure.metrics or figure.baseline or figure.scored_on != "test":
            raise UserError(f"A figure of kind {figure.kind} shows no runs. Give it only `caption` and `set`.")
        if figure.kind == "weights":
            return products.FocalWeightsLayout(caption=caption)
        run = cells[0][0].runs[0]
        dataset, settings = self.planner.get_run_dataset(run), run.flatten_settings()
        examples = dataset.plan_examples(run.settings)
        if figure.kind == "top_answers":
            return products.TopAnswersLayout(caption=caption, settings=settings, examples=examples)
        tokens = dataset.plan_tokens(MAX_QUESTION_TOKENS)
        return products.QuestionLengthsLayout(caption=caption, settings=settings, examples=examples, tokens=tokens)

    def _add_submission(self, name: str, submission: SubmissionSettings) -> None:
        ((cell,),) = expand_grid(self.context, GridSettings(set=submission.set))
        missing_file = find_missing_test_features(cell.runs[0].extractor)
        if missing_file and (self.tables or self.figures):
            notice = f"The submission {name} is skipped. For it, put {missing_file} in {self.context.study.data_dir}."
            self.context.notices[notice] = None
        else:
            self.submissions[name] = self.planner.plan_submission(cell, submission.part)

    def _plan_grid(
        self, grid_type: GridType, grid: GridSettings, cells: list[list[Cell]]
    ) -> tuple[products.GridLayout, list[MethodWithBaseline]]:
        """Plan the runs of `cells`. Return their layout, and the trained methods for the controls table."""
        checks.check_varied_settings(cells)
        check_setting_effects(self.context, grid, cells)
        if grid_type in ("cases", "grad_cam"):
            checks.check_image_figure_cells(cells)
        methods = [[self._plan_method(cell) for cell in row] for row in cells]
        if grid_type == "question_types" and len({repr(cell.question_set_key) for row in cells for cell in row}) > 1:
            raise UserError("Its methods must answer the same questions. Give each split or test set its own table.")
        grid_cells = self._build_grid_cells(methods, has_gains=grid_type == "accuracy")
        paper = self.published_results
        layout = products.GridLayout(
            kind=grid_type,
            caption=grid.caption,
            accuracy=grid.accuracy,
            rows=[list(row[0].row.heading.items()) for row in cells],
            columns=[
                products.GridColumn(heading=list(cell.column.heading.items()), metrics=cell.column.metrics)
                for cell in cells[0]
            ],
            cells=grid_cells,
            paper=products.PaperReference(source=paper.source, questions=paper.questions) if paper else None,
        )
        # The controls are scored on the study's own splits, so a baseline on a named test set does not apply.
        return layout, [
            (method.to_default_test_split(), cell.baseline if cell.scored_on in EVALUATION_SPLITS else None)
            for method, cell in zip(chain(*methods), chain(*grid_cells), strict=True)
            if method.runs
        ]

    def _plan_method(self, cell: Cell) -> PlannedMethod:
        """Plan the scores of `cell` from its runs, sweep or external model. A published-only cell gets none."""
        run, scored_on, label = cell.runs[0], cell.scored_on, str(cell.row.heading.get("label", ""))
        if cell.is_published_only:
            return PlannedMethod(cell, [], [])
        if cell.prediction_file:
            scores = self.test_set_planner.plan_prediction_file_scores(cell.prediction_file, run, scored_on, label)
            return PlannedMethod(cell, [], [scores])
        if cell.pretrained_model:
            scores = self.test_set_planner.plan_pretrained_scores(cell.pretrained_model, run, scored_on, label)
            return PlannedMethod(cell, [], [scores])
        if self.published_results and self.planner.is_missing_hints(run):
            return PlannedMethod(cell, [], [])
        test_set = self.context.study.tests.get(scored_on)
        if not (test_set and test_set.questions):
            checks.check_scoring_split(run, scored_on, self.planner.get_run_dataset(run))
            checks.check_metric_names(cell.column.metrics, self.planner.get_run_dataset(run))
        if cell.sweep_candidates:
            return self._plan_sweep_selection(cell)
        runs = [self.planner.plan_run(run, cell) for run in cell.runs]
        return PlannedMethod(cell, runs, [self.test_set_planner.plan_run_scores(run, scored_on) for run in runs])

    def _plan_sweep_selection(self, cell: Cell) -> PlannedMethod:
        """Plan every candidate of the `select` of `cell`, and for each seed a stage that selects the best one."""
        checks.check_sweep_candidates(cell)
        sweep, selected_scores = [], []
        for heading, candidate in cell.sweep_candidates:
            runs = [self.planner.plan_run(run, candidate, is_sweep_candidate=True) for run in candidate.runs]
            sweep.append((list(heading.items()), runs))
        for index, run in enumerate(cell.sweep_candidates[0][1].runs):
            candidates = []
            for settings, runs in sweep:
                scores = self.test_set_planner.plan_run_scores(runs[index], cell.scored_on, is_sweep_candidate=True)
                candidates.append(SweepCandidate(settings=settings, seeds=[run.scores for run in runs], shown=scores))
            stage = SelectCandidateStage(candidates=candidates)
            scores = self.planner.get_run_dataset(run).add_text_stage(stage, f"{run.model.name}-s{run.seed}")
            selected_scores.append(scores)
            self.planner.sweep_selections[scores] = products.SelectedRunEntry(
                test=cell.scored_on,
                scores=scores,
                questions=self.test_set_planner.get_scored_questions(run, cell.scored_on),
                candidates=[runs[index].scores for _, runs in sweep],
            )
        return PlannedMethod(cell, [], selected_scores, [run.scores for _, runs in sweep for run in runs])

    def _build_grid_cells(self, methods: list[list[PlannedMethod]], has_gains: bool) -> list[list[products.GridCell]]:
        """Return the scores of each of `methods` with its published scores and, if `has_gains`, its baseline."""
        trained_methods = [method for method in chain(*methods) if method.runs]
        question_set_indices: dict[str, int] = {}

        def build_cell(method: PlannedMethod, column_index: int) -> products.GridCell:
            cell, label = method.cell, method.cell.row.baseline_label
            baseline = published_scores = None
            if has_gains and method.runs and label == MATCHED_BASELINE:
                baseline = comparisons.plan_matched_baseline(self.planner, method, trained_methods)
            elif has_gains and method.scores_per_seed and label:
                baseline = comparisons.find_baseline_by_label(method, label, [row[column_index] for row in methods])
            if self.published_results and not (cell.is_external or method.candidate_scores):
                published_scores = self.published_results.find_published_scores(cell, self.context.registry)
            return products.GridCell(
                runs=method.scores_per_seed,
                baseline=baseline,
                quote=published_scores,
                scored_on=cell.scored_on,
                predictions=shorten_paths(cell.prediction_file.file) if cell.prediction_file else None,
                pretrained=shorten_paths(cell.pretrained_model),
                candidates=method.candidate_scores,
                questions=question_set_indices.setdefault(repr(cell.question_set_key), len(question_set_indices)),
            )

        return [[build_cell(method, column_index) for column_index, method in enumerate(row)] for row in methods]

    def _add_controls(self) -> None:
        """Add the table `controls` and the figure `trade-off`, if the study has a debiasing method."""
        study = self.context.study
        for name in set(study.controls.tables or ()) - study.tables.keys():
            raise UserError(f"controls.tables: there is no table {name}. {suggest_choice(name, study.tables)}")
        methods = [
            (method, baseline)
            for name in study.controls.tables or self.methods_by_table
            for method, baseline in self.methods_by_table.get(name, [])
            if method.runs[0].config.settings.split.kind != "train_val"
        ]
        has_debiasing_method = any(comparisons.is_debiasing_method(self.planner, method) for method, _ in methods)
        if not (study.controls.enabled and has_debiasing_method):
            return
        if "controls" in self.tables or "trade-off" in self.figures:
            raise UserError("`controls` and `trade-off` are reserved. Rename yours, or set controls.enabled: false.")
        controls = comparisons.plan_controls(self.planner, methods, "Controls: what each gain owes to the image.")
        self.tables["controls"] = controls
        self.figures["trade-off"] = replace(controls, caption="In-domain against shifted accuracy of the same weights.")


@contextmanager
def _prefix_user_errors(config_key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In {config_key}: {error}") from None
