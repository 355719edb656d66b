"""Assign results to jobs. Runs share jobs, so that a study queues less often and loads its features fewer times."""

import math
import sys
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Protocol

from vqaflow.engine.graph import ResourceRequest, Result
from vqaflow.engine.launch import Job, compute_stop_margin_seconds
from vqaflow.engine.packing import JobGroup, JobPacker, collect_with_dependencies
from vqaflow.engine.timings import TimingHistory
from vqaflow.errors import format_count
from vqaflow.planning.feature_stages import assign_reusable_features
from vqaflow.planning.plan import Plan

SHARED_JOB_RULES = ("train", "predict", "score")  # a job has the first of these rules that any of its results has
EXTRACTION_RULES = ("extract", "detect")
DOWNLOAD_RULES = ("download", "photos", "weights", "zoo")
GPU_RULES = (*EXTRACTION_RULES, "embed", "train", "predict")
LOGIN_NODE_RULES = (*DOWNLOAD_RULES, "freeze", "choose", "tabulate", "draw", "publish", "page")
PRELOADED_INPUT_NAMES = ("features", "sentences", "hints")
DISPLAY_NOUN_BY_RULE = {"branch": "question-only branch", "train": "phase", "predict": "prediction", "score": "scoring"}
MAX_LOGIN_NODE_SECONDS = 60  # shorter work takes less time than waiting in the Slurm queue
MAX_SHARED_EXTRACTION_SECONDS = 600  # longer shards run in parallel jobs
CLUSTER_STARTUP_SECONDS = 10  # Snakemake starts twice in each allocation, before the job's own process


@dataclass(frozen=True)
class TimeLimit:
    max_minutes: int | None = None  # the lowest limit of the Slurm partition, QOS and association
    fixed_minutes: int | None = None  # the `runtime` that the profile sets, which replaces vqaflow's request


class TimeLimitSource(Protocol):
    def get_limit(self, rule: str) -> TimeLimit: ...


class JobPlanner:
    """Groups the pending results that `targets` depend on into jobs. Any other result gets a separate job."""

    def __init__(
        self, plan: Plan, targets: Iterable[Result], core_count: int, time_limits: TimeLimitSource | None = None
    ) -> None:
        """`core_count` is 0 on a cluster. Pass `time_limits` if the jobs are submitted to Slurm."""
        self._plan, self._core_count, self._time_limits = plan, core_count, time_limits
        self._time_limit_by_rule: dict[str, TimeLimit] = {}
        timings, pending_results = TimingHistory(plan.store), plan.list_pending_results()
        assign_reusable_features(plan.graph, plan.store_state, pending_results)
        for result in pending_results:
            result.estimate = timings.estimate_resources(result.resource_request, is_for_slurm=bool(time_limits))
        required_results = plan.store_state.list_pending_results(targets)
        self._run_results = [result for result in required_results if result.rule in SHARED_JOB_RULES]
        self._run_groups = self._group_run_results()
        groups = self._run_groups + self._group_shards(required_results)
        self._group_by_result = {result: group for group in groups for result in group.results}
        self._result_by_name = {result.directory.path.name: result for result in plan.graph.results}
        self._job_by_group: dict[JobGroup, Job] = {}

    def get_result_group(self, result: Result) -> JobGroup:
        return self._group_by_result.setdefault(result, JobGroup([result]))

    def get_group_by_job_name(self, job_name: str) -> JobGroup:
        first_result_name = job_name.rpartition("-and-")[0] if job_name.endswith("-more") else job_name
        return self.get_result_group(self._result_by_name[first_result_name])

    def get_job(self, group: JobGroup) -> Job:
        if group not in self._job_by_group:
            self._job_by_group[group] = self._build_job(group)
        return self._job_by_group[group]

    def list_job_results(self, group: JobGroup) -> list[Result]:
        """Return the results of `group`, and its inputs from preparatory jobs, which it retries if they failed."""
        if group not in self._run_groups:
            return group.results
        job_results = collect_with_dependencies(group.results, set(self._run_results))
        return [result for result in self._run_results if result in job_results]

    def format_summary(self) -> str:
        """Return a sentence that counts the pending phases, predictions and scorings, or "" if there are none."""
        counts = Counter(result.stage.rule for result in self._run_results)
        parts = [format_count(counts[rule], noun) for rule, noun in DISPLAY_NOUN_BY_RULE.items() if counts[rule]]
        return f"To do, in {format_count(len(self._run_groups), 'job')}: {', '.join(parts)}." if parts else ""

    def get_requested_minutes(self, job: Job) -> int:
        """Return the time limit of the first Slurm allocation of `job`."""
        return self._get_time_limit(job.rule).fixed_minutes or job.compute_time_limit_minutes()

    def count_allocations(self, job: Job) -> int:
        """Return the estimated number of consecutive Slurm allocations that `job` needs."""
        return max(1, math.ceil(job.resource_request.working_seconds / self._compute_working_seconds(job)))

    def list_unresumable_overruns(self, group: JobGroup) -> list[Result]:
        """Return the results of `group` that save no checkpoint, and are estimated to outlast one allocation."""
        available_seconds = self._compute_working_seconds(self.get_job(group))
        overruns = (result for result in group.results if result.estimate.working_seconds > available_seconds)
        return [result for result in overruns if not result.stage.is_resumable]

    def list_runtime_limit_warnings(self) -> list[str]:
        """Return a warning for each rule queried so far whose `runtime` in the profile exceeds Slurm's limit."""
        return [
            f"The profile sets runtime: {limit.fixed_minutes} for {rule}, but Slurm allows {limit.max_minutes} minutes."
            for rule, limit in self._time_limit_by_rule.items()
            if limit.fixed_minutes and limit.max_minutes and limit.fixed_minutes > limit.max_minutes
        ]

    def _compute_working_seconds(self, job: Job) -> float:
        """Return the seconds of one allocation of `job` that remain after startup, loading and the stop margin."""
        seconds = 60 * self.get_requested_minutes(job)
        usable_seconds = seconds - compute_stop_margin_seconds(seconds) - CLUSTER_STARTUP_SECONDS
        # The default loading time is pessimistic, and could leave no time at all.
        return max(usable_seconds - job.resource_request.loading_seconds, usable_seconds / 4)

    def _group_run_results(self) -> list[JobGroup]:
        """Group the results of runs. Scores of finished predictions are grouped separately, since they need no GPU."""
        pending_results = set(self._run_results)
        scores = [result for result in self._run_results if result.rule == "score"]
        cpu_results = [result for result in scores if pending_results.isdisjoint(result.dependencies)]
        gpu_results = [result for result in self._run_results if result not in cpu_results]
        return self._pack_into_jobs("score", cpu_results) + self._pack_into_jobs("train", gpu_results)

    def _group_shards(self, pending_results: list[Result]) -> list[JobGroup]:
        groups = []
        for rule in EXTRACTION_RULES:
            shards = [result for result in pending_results if result.rule == rule]
            groups += self._pack_into_jobs(rule, shards, MAX_SHARED_EXTRACTION_SECONDS)
        return groups

    def _pack_into_jobs(self, rule: str, results: list[Result], max_seconds: float = math.inf) -> list[JobGroup]:
        if not results:
            return []
        minutes = min(60 * self._plan.study.job_hours, self._get_study_or_slurm_max_minutes(rule) or sys.maxsize)
        minutes = min(minutes, self._get_time_limit(rule).fixed_minutes or sys.maxsize)
        seconds = 60 * (minutes - min(ResourceRequest.STARTUP_MINUTES, minutes / 3)) if minutes else -1
        return JobPacker(min(seconds, max_seconds), self._core_count, _collect_preloaded_inputs).pack_results(results)

    def _build_job(self, group: JobGroup) -> Job:
        first_result, *other_results = group.results
        job, rules = self._plan.build_single_result_job(first_result), {result.rule for result in group.results}
        rule = next((rule for rule in SHARED_JOB_RULES if rule in rules), first_result.rule)
        return replace(
            job,
            name=f"{job.name}-and-{len(other_results)}-more" if other_results else job.name,
            rule=rule,
            result_names=[result.directory.path.name for result in self.list_job_results(group)],
            resource_request=ResourceRequest.combine_sequential(result.estimate for result in group.results),
            max_minutes=self._get_study_or_slurm_max_minutes(rule),
            is_preparatory=group.is_preparatory,
        )

    def _get_study_or_slurm_max_minutes(self, rule: str) -> int | None:
        job_hours = self._plan.study.job_hours
        study_minutes = max(1, int(60 * job_hours + 1e-9)) if job_hours else None
        return min(filter(None, [study_minutes, self._get_time_limit(rule).max_minutes]), default=None)

    def _get_time_limit(self, rule: str) -> TimeLimit:
        if self._time_limits and rule not in self._time_limit_by_rule:
            self._time_limit_by_rule[rule] = self._time_limits.get_limit(rule)
        return self._time_limit_by_rule.get(rule, TimeLimit())


def should_run_on_login_node(rule: str, pending_results: Iterable[Result]) -> bool:
    """Return whether `rule` is a login node rule, or a CPU rule whose `pending_results` are all too short to queue."""
    if rule in LOGIN_NODE_RULES or rule in GPU_RULES:
        return rule in LOGIN_NODE_RULES
    requests = (result.resource_request for result in pending_results if result.rule == rule)
    return all(request.total_seconds <= MAX_LOGIN_NODE_SECONDS for request in requests)


def _collect_preloaded_inputs(results: Iterable[Result]) -> frozenset[Hashable]:
    """Return the inputs that `results` must have in common with other results to share a job with them.

    Hints and all inputs of a shard are included, so that an error in one blocks only the results that use it.
    """
    preloaded_inputs: set[Hashable] = set()
    for result in results:
        for name, inputs in result.stage.get_inputs_by_name().items():
            if name in PRELOADED_INPUT_NAMES or result.rule in EXTRACTION_RULES:
                preloaded_inputs.update(inputs)
    return frozenset(preloaded_inputs)
