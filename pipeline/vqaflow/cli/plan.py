"""`vqaflow plan`: estimate a study's cost, from the same estimates that set the time limits of its Slurm jobs."""

import argparse
import json
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass

from vqaflow.engine.graph import ResourceRequest, Result
from vqaflow.engine.packing import JobGroup
from vqaflow.errors import format_count, format_list
from vqaflow.io.filesystem import find_existing_ancestor
from vqaflow.planning import jobs
from vqaflow.planning.plan import Plan
from vqaflow.scheduler import preflight
from vqaflow.scheduler.study_loading import StudySelection
from vqaflow.scheduler.time_limits import TimeLimitResolver, load_profiles

LOCAL_STARTUP_SECONDS = 0.5
MAX_LISTED_JOBS = 40


def print_cost_estimate(arguments: argparse.Namespace) -> None:
    """Run `vqaflow plan`: print the jobs, compute hours and disk space that the selected study still needs."""
    configfiles, assignments, limits = arguments.configfile, arguments.config, None
    if arguments.profile:
        profile = load_profiles(arguments.profile)
        configfiles = configfiles or profile.configfiles
        assignments = assignments or profile.assignments
        limits = profile.time_limits
    cost = estimate_cost(StudySelection(configfiles, assignments).plan_requested_study().plan, limits)
    print(json.dumps(asdict(cost), indent=1) if arguments.json else "\n".join(format_cost(cost)))


# The fields of the next three classes are the keys of `--json`.
@dataclass(frozen=True, kw_only=True)
class StepEstimate:
    """The estimate for one allocation of a job, or for one step on the login node."""

    name: str
    rule: str
    estimated_minutes: float
    estimate: str  # "measured", "mixed" or "default": whether all, some or none of `results` have measured timings
    measured_on: list[str]  # the hardware of those timings
    results: list[str]  # addresses


@dataclass(frozen=True, kw_only=True)
class AllocationEstimate(StepEstimate):
    minutes: int  # the requested time limit
    allocation: int  # the number of this allocation, from 1 to `allocations`
    allocations: int
    gpu: bool
    threads: int
    memory_mb: int


@dataclass(frozen=True, kw_only=True)
class CostEstimate:
    study: str
    hours: float  # the total of all jobs and steps except downloads
    gpu_hours: float
    measured_share: float  # the fraction of `hours` that is estimated from measured timings
    gigabytes: float  # the peak disk usage, including downloads
    download_gigabytes: float
    free_gigabytes: float
    jobs: list[AllocationEstimate]
    login_node_steps: list[StepEstimate]
    reused: list[str]  # the addresses of the finished results
    reused_hours: float
    notices: list[str]


def estimate_cost(plan: Plan, limits: TimeLimitResolver | None) -> CostEstimate:
    """Estimate the cost of the pending results of `plan`. `limits` has the cluster's time limits, or is None."""
    pending = plan.list_pending_results()
    planner = jobs.JobPlanner(plan, pending, core_count=0, time_limits=limits)
    local_rules = {rule for rule in {result.rule for result in pending} if jobs.should_run_on_login_node(rule, pending)}
    startup_seconds = jobs.CLUSTER_STARTUP_SECONDS if limits else LOCAL_STARTUP_SECONDS
    allocations: list[AllocationEstimate] = []
    steps: list[StepEstimate] = []
    overruns: list[Result] = []
    for group in dict.fromkeys(map(planner.get_result_group, pending)):
        job = planner.get_job(group)
        if job.rule in local_rules:
            steps.append(_estimate_step(planner, group, job.resource_request.total_seconds + LOCAL_STARTUP_SECONDS))
        else:
            allocations += _estimate_allocations(planner, group, startup_seconds, has_gpu=plan.study.device != "cpu")
            overruns += planner.list_unresumable_overruns(group)

    estimates = [result.estimate for result in pending if result.rule not in jobs.DOWNLOAD_RULES]
    measured_seconds = sum(estimate.total_seconds for estimate in estimates if estimate.measured_hardware)
    finished = plan.store_state.finished
    return CostEstimate(
        study=plan.study.title,
        hours=_sum_hours(step for step in [*allocations, *steps] if step.rule not in jobs.DOWNLOAD_RULES),
        gpu_hours=_sum_hours(allocation for allocation in allocations if allocation.gpu),
        measured_share=round(measured_seconds / (sum(estimate.total_seconds for estimate in estimates) or 1), 3),
        gigabytes=_sum_disk_gigabytes(pending),
        download_gigabytes=_sum_disk_gigabytes(result for result in pending if result.rule in jobs.DOWNLOAD_RULES),
        free_gigabytes=round(shutil.disk_usage(find_existing_ancestor(plan.store.directory)).free / 1e9, 1),
        jobs=allocations,
        login_node_steps=steps,
        reused=[result.address for result in finished],
        reused_hours=round(sum(record.seconds or 0 for record in finished.values()) / 3600, 5),
        notices=[
            *dict.fromkeys(preflight.list_startup_notices(plan)),
            *preflight.describe_overruns(overruns),
            *planner.list_runtime_limit_warnings(),
        ],
    )


def format_cost(cost: CostEstimate) -> Iterator[str]:
    yield from cost.notices
    reused_results = format_count(len(cost.reused), "finished result")
    if not (cost.jobs or cost.login_node_steps):
        yield f"{cost.study}: nothing to compute, with {reused_results} reused."
        return
    if first_allocations := [job for job in cost.jobs if job.allocation == 1]:
        yield from _format_job_table(first_allocations)
    in_allocations = f" in {len(cost.jobs):,} allocations" if len(cost.jobs) > len(first_allocations) else ""
    steps = format_count(len(cost.login_node_steps), "step")
    yield f"{cost.study}: {format_count(len(first_allocations), 'job')}{in_allocations}, and {steps} on the login node."
    on_gpu = f", of which {_format_hours(cost.gpu_hours)} in GPU jobs" if cost.gpu_hours else ""
    yield f"  Compute    {_format_hours(cost.hours)}{on_gpu}"
    downloads = f", of which {cost.download_gigabytes:,.2f} GB downloads" if cost.download_gigabytes else ""
    only = "only " if cost.gigabytes - cost.download_gigabytes > cost.free_gigabytes else ""
    yield f"  Disk       {cost.gigabytes:,.2f} GB{downloads}; results_dir has {only}{cost.free_gigabytes:,.0f} GB free"
    reused_time = f", which took {_format_hours(cost.reused_hours)}" if cost.reused else ""
    yield f"  Reused     {reused_results}{reused_time}"
    yield f"  Estimates  {_describe_estimate_sources(cost)}"


def _estimate_step(planner: jobs.JobPlanner, group: JobGroup, seconds: float) -> StepEstimate:
    job = planner.get_job(group)
    hardware = [result.estimate.measured_hardware for result in group.results]
    return StepEstimate(
        name=job.name,
        rule=job.rule,
        estimated_minutes=round(seconds / 60, 3),
        estimate="measured" if all(hardware) else "mixed" if any(hardware) else "default",
        measured_on=sorted(set(filter(None, hardware))),
        results=[result.address for result in group.results],
    )


def _estimate_allocations(
    planner: jobs.JobPlanner, group: JobGroup, startup_seconds: float, has_gpu: bool
) -> Iterator[AllocationEstimate]:
    """Yield an estimate for each allocation that the job of `group` needs, with the work divided equally."""
    job = planner.get_job(group)
    request, allocation_count = job.resource_request, planner.count_allocations(job)
    limit_minutes = planner.get_requested_minutes(job)
    seconds = startup_seconds + request.loading_seconds + request.working_seconds / allocation_count
    step = _estimate_step(planner, group, min(seconds, 60 * limit_minutes))
    for index in range(allocation_count):
        yield AllocationEstimate(
            **asdict(step),
            minutes=limit_minutes,
            allocation=index + 1,
            allocations=allocation_count,
            gpu=has_gpu and job.rule in jobs.GPU_RULES,
            threads=request.thread_count,
            memory_mb=request.memory_mb,
        )


def _sum_hours(steps: Iterable[StepEstimate]) -> float:
    return round(sum(step.estimated_minutes for step in steps) / 60, 5)


def _sum_disk_gigabytes(results: Iterable[Result]) -> float:
    return round(ResourceRequest.combine_sequential(result.estimate for result in results).disk_mb / 1000, 4)


def _format_job_table(first_allocations: list[AllocationEstimate]) -> Iterator[str]:
    """Yield a line for each of the first `MAX_LISTED_JOBS` jobs, and then a line per rule for the remaining jobs."""
    yield f"{'rule':9}{'minutes':>9}{'limit':>7}{'allocations':>13}  {'estimate':10}job"
    for job in first_allocations[:MAX_LISTED_JOBS]:
        minutes = job.estimated_minutes * job.allocations
        yield f"{job.rule:9}{minutes:9,.1f}{job.minutes:7}{job.allocations:13}  {job.estimate:10}{job.name}"
    omitted_minutes_by_rule: dict[str, list[float]] = defaultdict(list)
    for job in first_allocations[MAX_LISTED_JOBS:]:
        omitted_minutes_by_rule[job.rule].append(job.estimated_minutes * job.allocations)
    for rule, job_minutes in omitted_minutes_by_rule.items():
        yield f"{rule:9}{sum(job_minutes):9,.1f}{'':32}{format_count(len(job_minutes), 'more job')}, which --json lists"
    yield ""


def _describe_estimate_sources(cost: CostEstimate) -> str:
    hardware = {name for step in [*cost.jobs, *cost.login_node_steps] for name in step.measured_on}
    if not hardware:
        return "defaults for slow hardware, since no comparable job has finished in this results_dir"
    devices = sorted({name.partition(",")[0] for name in hardware})  # each name is "device, precision"
    remainder = "; the rest from defaults for slow hardware" if cost.measured_share < 0.995 else ""
    return f"{cost.measured_share:.0%} of the time from finished jobs on {format_list(devices)}{remainder}"


def _format_hours(hours: float) -> str:
    return f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.1f} minutes"
