"""A study's complete plan: its results, which of them are finished, and the specs of the pending ones."""

import json
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from vqaflow.config import files
from vqaflow.config.study import parse_study
from vqaflow.engine.graph import Result
from vqaflow.engine.keep import CodeHistory, build_planned_code_state
from vqaflow.engine.launch import Job, Launch, ResultSpec
from vqaflow.engine.status import StoreState
from vqaflow.errors import UserError
from vqaflow.implementations import get_implementation
from vqaflow.planning.checks import check_user_component_name
from vqaflow.planning.context import PlanningContext
from vqaflow.planning.layouts import LayoutPlanner
from vqaflow.planning.product_stages import ProductOutput, ProductPlanner
from vqaflow.planning.run_stages import RunPlanner
from vqaflow.planning.runs import COMPONENT_SECTIONS
from vqaflow.planning.study_directory import StudyDirectory
from vqaflow.report.tables.rendering import RenderedTable
from vqaflow.stages.directories import TableDirectory


class Plan:
    def __init__(self, config: dict[str, Any], config_directories: Sequence[Path] = ()) -> None:
        """Plan the study `config`. User code is searched for in the working directory, then `config_directories`."""
        self.study = parse_study(config)
        self.context = PlanningContext(self.study)
        self._register_user_components([Path(), *config_directories])
        # Resolved now, because the process may later change its working directory.
        self.working_directory, self.user_files = Path.cwd(), self.context.registry.get_user_files()
        self.graph, self.store, self.code = self.context.graph, self.context.graph.store, self.context.registry.code
        self.run_planner = RunPlanner(self.context)
        self.layouts = LayoutPlanner(self.run_planner)
        self.products = ProductPlanner(self.layouts)
        self.study_directory = StudyDirectory(self.graph, self.study.title, self.run_planner.run_links)
        self.result_addresses = [result.address for result in self.graph.results]

    @cached_property
    def store_state(self) -> StoreState:
        return StoreState(self.graph)

    def read_code_history(self) -> CodeHistory:
        planned_code = build_planned_code_state(self.graph)
        return CodeHistory(self.store, planned_code, files.PACKAGE_DIRECTORY.resolve(), self.user_files)

    def refresh_store_state(self) -> None:
        self.store.refresh_nfs_cache(result.directory.path for result in self.graph.results)
        self.store_state = StoreState(self.graph)

    def list_pending_results(self) -> list[Result]:
        """Return the results to compute for the study's products, and to repair its corrupt results."""
        targets = [output.result for output in self.products.outputs]
        return self.store_state.list_pending_results(self.store_state.list_repairable_results() + targets)

    def count_finished_runs(self) -> int:
        """Return the number of planned runs whose scoring has finished."""
        return sum(self.graph[scores] in self.store_state.finished for scores in self.run_planner.run_by_scores)

    def list_outdated_outputs(self) -> list[ProductOutput]:
        """Return the products whose copies in the study directory are missing or differ from the store's."""
        outputs = self.products.outputs
        return [output for output in outputs if self.study_directory.list_outdated_files(output, self.store_state)]

    def build_spec(self, result: Result, product_output: ProductOutput | None = None) -> ResultSpec:
        """Return the spec from which a job computes `result`, and copies `product_output` to the study directory."""
        destinations = self.study_directory.map_copy_destinations(product_output) if product_output else {}
        return ResultSpec.from_result(result, get_implementation(type(result.stage)), _get_git_commit(), destinations)

    def build_single_result_job(self, result: Result) -> Job:
        return Job(
            name=result.directory.path.name,
            rule=result.rule,
            result_names=[result.directory.path.name],
            snapshot_path=self.store.snapshot_directory / self.code.snapshot_name,
            resource_request=result.resource_request,
        )

    def prepare_launch(self, launch: Launch, jobs: Iterable[Job], specs: Iterable[ResultSpec]) -> None:
        """Write `specs` and a code snapshot for `jobs` to read, so that later edits do not affect queued jobs."""
        self.code.write_snapshot(self.store.snapshot_directory)
        launch.start(jobs, specs, self.result_addresses)

    def execute_spec(self, spec: ResultSpec) -> None:
        """Compute the result of `spec` in a subprocess, as its Snakemake rule would, and wait for it."""
        launch = Launch(self.store)
        job = self.build_single_result_job(self.graph[self.store.get_result_directory(spec.address)])
        self.prepare_launch(launch, [job], [spec])
        process = subprocess.run([sys.executable, *launch.build_job_arguments(job)])
        launch.clean_up()
        if process.returncode:
            log_path = self.store.to_display_path(self.store.get_log_path(spec.address))
            raise UserError(f"{spec.address} failed. See {log_path}.")

    def write_partial_products(self) -> ProductPlanner:
        """Write the products from the finished runs only, leaving the cells of the other runs empty."""
        self.refresh_store_state()
        products = ProductPlanner(self.layouts, self.store_state)
        self.refresh_store_state()
        for output in products.outputs:
            if outdated_files := self.study_directory.list_outdated_files(output, self.store_state):
                self.study_directory.back_up_edited_files(outdated_files)
                self.execute_spec(self.build_spec(output.result, output))
        self.refresh_store_state()
        self.study_directory.record_checksums(products.outputs, self.store_state, delete_obsolete=True)
        self.study_directory.link_finished_runs(self.store_state)
        return products

    def format_summary(self, products: ProductPlanner | None = None) -> str:
        """Return the first table of `products` (default: the plan's), its findings, and the study directory's path."""
        lines = [""]
        directories = (output.result.directory for output in (products or self.products).outputs)
        if table_directories := [directory for directory in directories if isinstance(directory, TableDirectory)]:
            table = RenderedTable.read(table_directories[0])
            lines.append(table.to_markdown())
            lines += [textwrap.fill(" ".join(finding["sentences"]), 110) + "\n" for finding in table.findings]
        return "\n".join([*lines, f"The results are in {self.study_directory.display_path}. Start with report.html."])

    def _register_user_components(self, search_directories: list[Path]) -> None:
        for component_type, section in COMPONENT_SECTIONS.items():
            for name, settings in getattr(self.study, section).items():
                if file := settings.get("file"):
                    paths = [path for directory in search_directories if (path := directory / str(file)).is_file()]
                    if not paths:
                        raise UserError(f"{section}.{name}.file: there is no {file} here or beside the study.")
                    if others := [path for path in paths if path.read_bytes() != paths[0].read_bytes()]:
                        raise UserError(f"{section}.{name}.file could be {paths[0]} or {others[0]}. Rename one.")
                    check_user_component_name(component_type, name)
                    self.context.registry.register_user_component(component_type, name, paths[0])


@cache
def _get_git_commit() -> str | None:
    """Return the commit of vqaflow's checkout, or of the git URL that the package was installed from."""
    if (files.WORKFLOW_DIRECTORY / ".git").exists() and shutil.which("git"):
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        process = subprocess.run(command, cwd=files.WORKFLOW_DIRECTORY, capture_output=True, text=True)
        return process.stdout.strip() or None
    origin = json.loads(metadata.distribution("vqaflow").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")
