"""Grouping results into jobs of about equal duration."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass

from vqaflow.engine.graph import ResourceRequest, Result

# A shorter job is not worth the wait in a queue, or the start of a process.
MIN_QUEUED_JOB_SECONDS, MIN_LOCAL_JOB_SECONDS = 60, 10
MAX_IMBALANCE_FACTOR = 1.25  # a connected component is split if it exceeds an even share of the work by this factor


@dataclass(frozen=True, eq=False)
class JobGroup:
    """The results that a single job builds sequentially."""

    results: list[Result]  # in topological order
    is_preparatory: bool = False  # whether other groups depend on each of its results


@dataclass(frozen=True)
class JobPacker:
    max_job_seconds: float  # exceeded only if one expensive result and its dependents take longer
    core_count: int  # the local cores that the jobs share and should keep busy; 0 on a cluster
    get_setup_keys: Callable[[Iterable[Result]], frozenset[Hashable]]  # what a job must load to build the results

    def pack_results(self, results: list[Result], is_preparatory: bool = False) -> list[JobGroup]:
        """Group `results` into jobs. The roots of a connected component that must be split go to preparatory jobs."""
        if not results:
            return []
        get_index = {result: index for index, result in enumerate(results)}.__getitem__
        share_seconds = MAX_IMBALANCE_FACTOR * _estimate_seconds(results) / self._get_max_concurrency(results)
        shared_inputs: list[Result] = []
        components_by_setup: dict[Hashable, list[list[Result]]] = defaultdict(list)
        pending = _find_connected_components(results)
        while pending:
            component = pending.pop()
            if self._can_share_job(component, max(self._min_job_seconds, share_seconds)):
                thread_count = max(result.estimate.thread_count for result in component)
                components_by_setup[self.get_setup_keys(component), thread_count].append(component)
            else:
                roots = {result for result in component if set(result.dependencies).isdisjoint(component)}
                shared_inputs += roots
                pending += _find_connected_components([result for result in component if result not in roots])
        groups = self.pack_results(sorted(shared_inputs, key=get_index), is_preparatory=True)
        for components in components_by_setup.values():
            groups += (JobGroup(sorted(job, key=get_index), is_preparatory) for job in self._fill_jobs(components))
        return groups

    def _can_share_job(self, component: list[Result], share_seconds: float) -> bool:
        """Return whether `component` can be one job: it has at most one setup, and is short enough or indivisible."""
        sinks = set(component) - {dependency for result in component for dependency in result.dependencies}
        setups = {self.get_setup_keys(collect_with_dependencies([sink], component)) for sink in sinks}
        if len(setups - {frozenset()}) > 1:
            return False
        if sum(result.stage.is_expensive for result in component) <= 1:
            return True
        # Splitting a single chain gains no parallelism, so only the time limit applies to it.
        max_seconds = self.max_job_seconds if len(sinks) == 1 else min(share_seconds, self.max_job_seconds)
        return _estimate_seconds(component) <= max_seconds

    def _fill_jobs(self, components: list[list[Result]]) -> list[list[Result]]:
        """Add each of `components`, longest first, to the shortest job, or to a new job if that one is full."""
        results = [result for component in components for result in component]
        total_seconds = _estimate_seconds(results)
        useful_count = min(self._get_max_concurrency(results), int(total_seconds / self._min_job_seconds))
        required_count = math.ceil(total_seconds / max(self.max_job_seconds, MIN_QUEUED_JOB_SECONDS))
        jobs: list[list[Result]] = [[] for _ in range(min(len(components), max(1, useful_count, required_count)))]
        for component in sorted(components, key=_estimate_seconds, reverse=True):
            shortest_job = min(jobs, key=_estimate_seconds)
            if shortest_job and _estimate_seconds(shortest_job + component) > self.max_job_seconds:
                jobs.append(component)
            else:
                shortest_job += component
        return jobs

    @property
    def _min_job_seconds(self) -> int:
        return MIN_LOCAL_JOB_SECONDS if self.core_count else MIN_QUEUED_JOB_SECONDS

    def _get_max_concurrency(self, results: list[Result]) -> int:
        return max(1, self.core_count // max(result.estimate.thread_count for result in results))


def collect_with_dependencies(targets: Iterable[Result], candidates: Collection[Result]) -> set[Result]:
    """Return `targets` and their transitive dependencies within `candidates`."""
    collected, pending = set(), list(targets)
    while pending:
        if (result := pending.pop()) not in collected:
            collected.add(result)
            pending += (dependency for dependency in result.dependencies if dependency in candidates)
    return collected


def _find_connected_components(results: list[Result]) -> list[list[Result]]:
    """Return the connected components of the dependency graph of `results`, which must be in topological order."""
    component_of: dict[Result, list[Result]] = {}
    for result in results:
        adjacent = {id(component): component for component in map(component_of.get, result.dependencies) if component}
        merged = [*(member for component in adjacent.values() for member in component), result]
        component_of |= dict.fromkeys(merged, merged)
    return list({id(component): component for component in component_of.values()}.values())


def _estimate_seconds(results: list[Result]) -> float:
    return ResourceRequest.combine_sequential(result.estimate for result in results).total_seconds
