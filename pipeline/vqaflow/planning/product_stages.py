"""Plan a study's products: one stage for each table, figure and submission, and one for the report page."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from vqaflow.engine.graph import Result
from vqaflow.engine.stage import ExternalSource, InputFile, ResultDirectory, iter_stage_inputs, list_input_directories
from vqaflow.engine.status import StoreState, has_result_failed
from vqaflow.planning import resources
from vqaflow.planning.data_stages import DatasetPlanner
from vqaflow.planning.layouts import LayoutPlanner
from vqaflow.planning.run_stages import PlannedRun
from vqaflow.planning.runs import IMPORTED_EXTRACTOR
from vqaflow.stages import products
from vqaflow.stages.directories import TableDirectory


@dataclass(frozen=True)
class ProductOutput:
    """A product, and the files of it that are copied to the study directory."""

    name: str
    result: Result
    files: dict[str, Path]  # the path in the store, by the name in the study directory


class ProductPlanner:
    """Plans all products of `layouts`. With `store_state`, they show only the results that are finished."""

    def __init__(self, layouts: LayoutPlanner, store_state: StoreState | None = None) -> None:
        self.planner, self.graph, self._store_state = layouts.planner, layouts.planner.graph, store_state
        self.outputs: list[ProductOutput] = []
        self._get_run_entry, self._get_display_images = cache(self._build_run_entry), cache(self._list_display_images)
        tables, figures = [], []
        for name, layout in layouts.tables.items():
            table = self._add_stage(products.TableStage(name=name, layout=layout, runs=self._list_run_entries(layout)))
            files = table.markdown, table.csv, table.latex
            self._add_output(name, table, {f"tables/{name}{file.suffix}": file for file in files})
            tables.append((name, table))
        for name, figure_layout in layouts.figures.items():
            runs = self._list_run_entries(figure_layout)
            figure = self._add_stage(products.FigureStage(name=name, layout=figure_layout, runs=runs))
            self._add_output(name, figure, {f"figures/{name}{file.suffix}": file for file in (figure.png, figure.pdf)})
            figures.append(products.PageFigure(name=name, caption=figure_layout.caption, folder=figure))
        for name, submission in layouts.submissions.items():
            if not store_state or self.graph[submission] in store_state.finished:
                directory = self._add_stage(products.PublishStage(name=name, submission=submission))
                self._add_output(name, directory, {f"submissions/{name}.json": directory.answers})
        self._add_page(tables, figures)

    @property
    def page_output(self) -> ProductOutput:
        """The report page, together with the score files that are written beside it."""
        return self.outputs[-1]

    @property
    def output_file_names(self) -> list[str]:
        return [name for output in self.outputs for name in output.files]

    def _add_page(self, tables: list[tuple[str, TableDirectory]], figures: list[products.PageFigure]) -> None:
        planner, title, names = self.planner, self.planner.context.study.title, self.planner.format_display_names()
        runs = []
        for run in planner.run_by_scores.values():
            runs.append(replace(self._get_run_entry(run, True), name=names[run.scores]))
        for run in planner.test_set_runs.values():
            if run.in_domain_scores:
                runs.append(replace(self._get_run_entry(run, False), name=names[run.in_domain_scores]))
        external, selected = list(planner.external_entries.values()), list(planner.sweep_selections.values())
        question_sets = [run.tested_on or run.questions for run in runs]
        question_sets += [entry.questions for entry in external] + [entry.questions for entry in selected]
        ids = {questions.address: planner.find_zero_padded_ids(questions) for questions in dict.fromkeys(question_sets)}
        stage = products.PageStage(
            name=title, runs=runs, outside=external, chosen=selected, tables=tables, figures=figures, original_ids=ids
        )
        page = self._add_stage(stage)
        self._add_output(title, page, {file.name: file for file in (page.scores, page.page, page.scores_index)})

    def _add_stage[Out: ResultDirectory](self, stage: products.ProductStage[Out]) -> Out:
        """Add `stage` to the graph. For a partial product, first mark which of its inputs are pending or failed."""
        inputs = [self.graph[directory] for directory in list_input_directories(stage)]
        inputs = [result for result in inputs if not isinstance(result.stage, products.ProductStage)]
        if store_state := self._store_state:
            pending = [result for result in inputs if result not in store_state.finished]
            failed = [result.address for result in pending if has_result_failed(self.graph.store, store_state, result)]
            pending_directories = [ResultDirectory(result.directory.path) for result in pending]
            stage = replace(stage, pending=pending_directories, failed=failed)
        return self.graph.add_stage(stage, stage.name, resources.estimate_copy_resources(len(inputs)))

    def _add_output(self, name: str, directory: ResultDirectory, files: dict[str, Path]) -> None:
        self.outputs.append(ProductOutput(name, self.graph[directory], files))

    def _list_run_entries(self, layout: products.TableLayout | products.FigureLayout) -> list[products.RunEntry]:
        shows_cases = isinstance(layout, products.GridLayout) and layout.kind in ("cases", "grad_cam")
        inputs, runs = set(iter_stage_inputs(layout)), self.planner.run_by_scores | self.planner.test_set_runs
        return [self._get_run_entry(run, shows_cases) for scores, run in runs.items() if scores in inputs]

    def _build_run_entry(self, run: PlannedRun, include_cases: bool) -> products.RunEntry:
        """Describe `run` for a product. `include_cases` adds the predictions and images for single questions."""
        settings, registry = run.config.flatten_settings(), self.planner.registry
        shadowing = run.config.list_shadowing_components(registry)
        if ("Extractor", settings.get("features")) in shadowing:
            settings["features"] += " (user-defined)"  # reports would otherwise describe the built-in extractor
        return products.RunEntry(
            folder=str(self.graph.store.to_display_path(run.inference_directory.path)),
            settings=settings,
            sources=self.graph[run.training_directory].source_digests,
            scores=run.scores,
            predictions=run.predictions if include_cases else None,
            examples=run.examples,
            questions=run.dataset.questions,
            photos=self._get_display_images(run.dataset) if include_cases and run.features else [],
            test=run.test_set_name if run.test_set_questions or run.scores in self.planner.reportable_scores else None,
            tested_on=run.test_set_questions,
            in_domain=run.in_domain_scores,
            shadowing_files={name: registry.get_module(type_, name).path.name for type_, name in shadowing},
        )

    def _list_display_images(self, dataset: DatasetPlanner) -> list[InputFile]:
        """Return the images of `dataset` as optional inputs, so that no archive is downloaded only to be displayed."""
        runs = (run for run in self.planner.run_by_scores.values() if run.dataset is dataset and run.features)
        has_extraction = any(run.config.settings.features != IMPORTED_EXTRACTOR for run in runs)
        return [
            replace(file, download=None, optional=True) if isinstance(file, ExternalSource) else file
            for file in (dataset.images if has_extraction else dataset.local_images)
        ]
