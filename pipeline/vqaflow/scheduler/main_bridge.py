"""The rules' callbacks in the main Snakemake process. Only unfinished results have jobs, so no finished one reruns."""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from vqaflow.engine.graph import Result
from vqaflow.engine.launch import Job, Launch
from vqaflow.engine.stage import get_input_directory, iter_stage_types
from vqaflow.engine.status import StoreState
from vqaflow.maintenance.invocations import Invocation, read_invocation_records
from vqaflow.planning.feature_stages import CONDA_RULE_BY_RULE
from vqaflow.planning.jobs import JobPlanner, should_run_on_login_node
from vqaflow.scheduler.bridge import InputFunction, SnakemakeBridge, Wildcards, find_dag_settings
from vqaflow.scheduler.log_handler import LOGGER_NAME
from vqaflow.scheduler.preflight import ExecutionEnvironment, list_startup_notices
from vqaflow.scheduler.progress import format_study_overview
from vqaflow.scheduler.slurm import AllocationTracker
from vqaflow.scheduler.study_loading import build_plan
from vqaflow.scheduler.time_limits import TimeLimitResolver

AGGREGATE_RULE_SUFFIX = "_all"  # rule train_all collects the results of rule train


class MainProcessBridge(SnakemakeBridge):
    """Plans the study, and presents the plan to Snakemake as the inputs, outputs and resources of the rules."""

    stage_rule_names = sorted({stage_type.rule for stage_type in iter_stage_types()} | {*CONDA_RULE_BY_RULE.values()})

    def __init__(self, workflow: Any) -> None:
        self.workflow, self.dag_settings = workflow, find_dag_settings()
        self.invocation = Invocation.from_working_directory(workflow.configfiles, workflow.config_settings.config)
        self.plan = plan = build_plan(self.invocation, workflow.config)
        super().__init__(plan.store)
        self.launch = Launch(plan.store)
        self.allocations = AllocationTracker(self.launch)
        self.uses_vqaflow_logger = LOGGER_NAME in workflow.output_settings.log_handler_settings
        self.output_by_result = {output.result: output for output in plan.products.outputs}

        plan.store_state = StoreState(plan.graph, self._is_forced)
        for result in plan.store_state.finished:
            plan.store.pins.pin_sources(result.stage)
        plan.study_directory.remove_dangling_links()
        self._pending_results = plan.list_pending_results()
        self._outdated_outputs = plan.list_outdated_outputs()
        page = plan.products.page_output
        # Snakemake calls no hook if it has no job, so the page's job runs whenever the onsuccess hook has work to do.
        if page not in self._outdated_outputs and not self._is_study_finalized():
            self._outdated_outputs.append(page)

        self.study_directory = plan.study_directory.display_path
        self.product_files = [str(self.study_directory / name) for name in plan.products.output_file_names]
        self.study_page_files = [str(self.study_directory / name) for name in page.files]
        self.page_output_patterns = [str(self.store.display_root / "{name}" / name) for name in page.files]
        self.up_to_date_targets: list[str] = []
        self._redirect_targets()
        # These rules match only files with outdated content, which modification times do not reveal.
        product_rules = {result.rule for result in self.output_by_result}
        self.dag_settings.forcerun = {*self.dag_settings.forcerun, *product_rules, "link"}

        if self.uses_vqaflow_logger:
            print(format_study_overview(plan), file=sys.stderr)
        environment = ExecutionEnvironment(workflow, plan, self._pending_results)
        environment.select_conda_build()
        for notice in dict.fromkeys(list_startup_notices(plan) + environment.list_errors()):
            print(notice, file=sys.stderr)

    @cached_property
    def job_planner(self) -> JobPlanner:
        """Created when Snakemake first evaluates an input, because only then are all rules and the executor known."""
        workflow, resources = self.workflow, self.workflow.resource_settings
        # --until and --omit-from filter jobs by rule, so results of different rules must not share a job.
        targets = [] if self.dag_settings.until or self.dag_settings.omit_from else self._list_target_results()
        if workflow.non_local_exec or (workflow.dryrun and resources.nodes):
            qos = getattr(workflow.executor_settings, "qos", None)
            time_limits = TimeLimitResolver(resources.default_resources, resources.overwrite_resources, qos)
            planner = JobPlanner(self.plan, targets, core_count=0, time_limits=time_limits)
        else:
            planner = JobPlanner(self.plan, targets, core_count=resources.cores or 1)
        if summary := planner.format_summary():
            print(summary, file=sys.stderr)
        return planner

    def get_job(self, wildcards: Wildcards) -> Job:
        return self.job_planner.get_job(self.job_planner.get_group_by_job_name(wildcards.job))

    def get_result_job(self, result: Result) -> Job:
        return self.job_planner.get_job(self.job_planner.get_result_group(result))

    def get_target_file(self, result: Result) -> str:
        """Return the file that represents `result` in Snakemake's DAG: a product, a record or a job's done marker."""
        if output := self.output_by_result.get(result):
            return str(self.study_directory / next(iter(output.files)))
        if result in self.plan.store_state.finished:
            return str(self.store.to_display_path(result.directory.record_path))
        job = self.get_result_job(result)
        return str(self.store.to_display_path(self.launch.get_done_marker_path(job.rule, job.name)))

    def get_runtime_minutes(self, wildcards: Wildcards, attempt: int) -> int:
        timeout_count = self.allocations.timeout_counts[wildcards.job]
        return self.get_job(wildcards).compute_time_limit_minutes(attempt, timeout_count)

    def should_run_on_login_node(self, rule: str) -> bool:
        return should_run_on_login_node(rule, self._pending_results)

    def select_inputs(self, *input_names: str) -> InputFunction:
        """Return a Snakemake input function that lists a job's dependencies in the stage fields `input_names`."""

        def list_inputs(wildcards: Wildcards) -> list[str]:
            return self._list_input_files(self.job_planner.get_group_by_job_name(wildcards.job).results, input_names)

        return list_inputs

    def list_repair_targets(self, _: Wildcards) -> list[str]:
        """Return the target files of only those corrupt results that can be rebuilt without an expensive stage."""
        return [self.get_target_file(result) for result in self.plan.store_state.list_repairable_results()]

    def select_rule_results(self, rule: str) -> InputFunction:
        """Return a Snakemake input function that lists the target files of the final results of `rule`."""
        return lambda _: self._list_target_files(self._list_final_results(rule))

    def list_until_inputs(self, _: Wildcards) -> list[str]:
        """Return the inputs of the rule `until`: the target files of the results that --until selects."""
        return self._list_target_files(self._list_target_results())

    def build_outdated_product_regex(self, rule: str) -> str:
        return _build_wildcard_regex(output.name for output in self._outdated_outputs if output.result.rule == rule)

    def select_product_inputs(self, rule: str, *input_names: str) -> InputFunction:
        """Return a Snakemake input function: the dependencies of a product of `rule` in its fields `input_names`."""
        return lambda wildcards: self._list_input_files([self._get_product_result(rule, wildcards.name)], input_names)

    def create_product_command_function(self, rule: str) -> InputFunction:
        def build_job_argv(wildcards: Wildcards) -> list[str]:
            job = self.get_result_job(self._get_product_result(rule, wildcards.name))
            return [sys.executable, *self.launch.build_job_arguments(job)]

        return build_job_argv

    def get_product_log_pattern(self, rule: str) -> str:
        return str(self.store.to_display_path(self.launch.get_log_link_path(rule, "{name}")))

    def build_unlinked_run_regex(self) -> str:
        directory, state = self.plan.study_directory, self.plan.store_state
        return _build_wildcard_regex(name for name in directory.run_links if not directory.is_run_linked(name, state))

    def list_link_inputs(self, wildcards: Wildcards) -> list[str]:
        return [self.get_target_file(self.plan.graph[self.plan.study_directory.run_links[wildcards.name]])]

    def get_link_target(self, wildcards: Wildcards) -> str:
        return self.plan.study_directory.get_link_target(wildcards.name)

    def _get_product_result(self, rule: str, name: str) -> Result:
        return next(out.result for out in self._outdated_outputs if out.result.rule == rule and out.name == name)

    def _list_target_files(self, results: Iterable[Result]) -> list[str]:
        return list(dict.fromkeys(map(self.get_target_file, results)))

    def _list_input_files(self, job_results: list[Result], input_names: tuple[str, ...]) -> list[str]:
        """Return the target files of the inputs `input_names` of `job_results`, except those that the job computes."""
        dependencies = []
        for result in job_results:
            if result not in self.plan.store_state.finished:  # a finished product is only copied, and needs no input
                inputs = result.stage.get_inputs_by_name()
                directories = (get_input_directory(value) for name in input_names for value in inputs.get(name, []))
                dependencies += [self.plan.graph[directory] for directory in directories if directory]
        return self._list_target_files(result for result in dependencies if result not in job_results)

    def _list_final_results(self, rule: str) -> list[Result]:
        """Return the results of `rule`, except intermediate ones (warm-up phases, shards) that are no longer needed."""
        graph = self.plan.graph
        results = [result for result in graph.results if rule in (result.rule, result.stage.rule)]
        intermediates = {dependency for result in results for dependency in result.dependencies}
        intermediates |= {graph[shard] for result in graph.results for shard in result.stage.list_consumed_inputs()}
        pending = set(self.plan.list_pending_results())
        return [result for result in results if result in pending or result not in intermediates]

    def _list_target_results(self) -> list[Result]:
        """Return the results that the command line requests through its targets and --until."""
        targets = self._targets or [self.workflow.default_target]
        results = [result for target in targets for result in self._resolve_target(target)]
        if not self._until_rules:
            return results
        pending = self.plan.store_state.list_pending_results(results) if results else self.plan.list_pending_results()
        return [result for result in pending if self._until_rules & {result.rule, result.stage.rule}]

    def _resolve_target(self, target: str) -> Iterator[Result]:
        """Yield the results that the rule or file `target` requires, as far as they are known without a DAG."""
        directory, path = self.plan.study_directory, Path(target).absolute()
        if (rule := target.removesuffix(AGGREGATE_RULE_SUFFIX)) in self.stage_rule_names:
            yield from self._list_final_results(rule)
        elif path.parent == directory.runs_directory and path.name in directory.run_links:
            yield self.plan.graph[directory.run_links[path.name]]
        elif self.workflow.is_rule(target):
            for rule_input in self.workflow.get_rule(target).input:
                if isinstance(rule_input, str):
                    yield from self._resolve_target(rule_input)
        else:
            for output in self._outdated_outputs:
                if path in directory.map_copy_destinations(output).values():
                    yield output.result

    def _is_forced(self, result: Result) -> bool:
        """Return whether --forceall, --forcerun or --force selects `result`, by rule, product file or run link."""
        settings, directory = self.dag_settings, self.plan.study_directory
        targets = {*settings.forcerun, *(settings.targets if settings.forcetargets else ())}
        rules = {target.removesuffix(AGGREGATE_RULE_SUFFIX) for target in targets}
        if settings.forceall or rules & {result.rule, result.stage.rule}:
            return True
        paths = {Path(target).absolute() for target in targets}
        if output := self.output_by_result.get(result):
            return not paths.isdisjoint(directory.map_copy_destinations(output).values())
        link_names = (path.name for path in paths if path.parent == directory.runs_directory)
        return any(directory.run_links.get(name) == result.directory for name in link_names)

    def _is_study_finalized(self) -> bool:
        """Return whether this plan is recorded as completed, and the study directory's links and checksums match it."""
        plan = self.plan
        is_recorded = any(
            record.matches_current_invocation(plan.store, self.invocation) and record.completed == plan.result_addresses
            for record in read_invocation_records(plan.store, plan.study.title)
        )
        return is_recorded and plan.study_directory.is_synchronized(plan.products.output_file_names, plan.store_state)

    def _redirect_targets(self) -> None:
        """Replace the targets that Snakemake rejects: rules with wildcards, and files for which no rule has a job."""
        plan, settings = self.plan, self.dag_settings
        outdated_names = {name for output in self._outdated_outputs for name in output.files}
        is_current_by_name = {name: name not in outdated_names for name in plan.products.output_file_names}
        for link_name in plan.study_directory.run_links:
            is_current_by_name[f"runs/{link_name}"] = plan.study_directory.is_run_linked(link_name, plan.store_state)
        name_by_path = {(self.study_directory / name).absolute(): name for name in is_current_by_name}
        targets = []
        for target in settings.targets:
            if name := name_by_path.get(Path(target).absolute()):
                target = str(self.study_directory / name)
                if is_current_by_name[name]:
                    self.up_to_date_targets.append(target)
                    target = "up_to_date"
            targets.append(target + AGGREGATE_RULE_SUFFIX if target in self.stage_rule_names else target)
        self._targets = settings.targets = list(dict.fromkeys(targets))
        # Snakemake's --until skips a job that depends on another job of that rule, such as a phase after its warm-up.
        self._until_rules = set(settings.until) if set(settings.until) <= set(self.stage_rule_names) else set()
        if self._until_rules:
            settings.targets, settings.until = ["until"], set()


def _build_wildcard_regex(values: Iterable[str]) -> str:
    """Return a wildcard constraint that matches exactly `values`. If there are none, it matches nothing."""
    return "|".join(map(re.escape, values)) or "(?!)"
