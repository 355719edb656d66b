"""One invocation of the workflow. Its jobs read specs that no edit and no other invocation can change."""

import importlib
import shutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter

from vqaflow.engine.graph import ResourceRequest, Result
from vqaflow.engine.identity import Identity
from vqaflow.engine.stage import Stage
from vqaflow.engine.store import ResultStore, generate_unique_name, is_lock_held
from vqaflow.io.files import read_json, write_json

MIN_MARGIN_SECONDS, MAX_MARGIN_SECONDS = 10, 180

_get_type_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


@dataclass(frozen=True)
class ResultSpec:
    address: str
    identity: Identity
    stage_type: tuple[str, str]  # module name and class name
    stage_fields: dict[str, Any]
    implementation: str  # the function that computes the stage, as `module:function`
    commit: str | None
    copy_destinations: dict[Path, Path]  # by file of the result
    resource_request: ResourceRequest

    @classmethod
    def from_result(cls, result: Result, function: str, commit: str | None, copies: dict[Path, Path]) -> "ResultSpec":
        stage_type = type(result.stage).__module__, type(result.stage).__name__
        address, fields = result.address, _serialize(result.stage)
        return cls(address, result.identity, stage_type, fields, function, commit, copies, result.resource_request)

    @cached_property
    def stage(self) -> Stage:
        module, name = self.stage_type
        return _get_type_adapter(getattr(importlib.import_module(module), name)).validate_python(self.stage_fields)


@dataclass(frozen=True, kw_only=True)
class Job:
    """A group of results that Snakemake runs or submits as one job."""

    name: str
    rule: str
    result_names: list[str]  # addresses without the rule, in topological order
    snapshot_path: Path
    resource_request: ResourceRequest
    max_minutes: int | None = None  # the longest time limit that an allocation may request
    # A preparatory job succeeds even if a result fails: its dependent jobs contain other runs, and retry that result.
    is_preparatory: bool = False

    def compute_time_limit_minutes(self, attempt: int = 1, timeout_count: int = 0) -> int:
        """Return the time limit to request, which grows linearly with `attempt` and doubles after each timeout."""
        minutes = self.resource_request.time_limit_minutes * max(attempt, 2**timeout_count)
        return min(minutes, self.max_minutes or sys.maxsize)


class Launch:
    """The directory of one workflow invocation, which holds its job specs, marker files and lock."""

    def __init__(self, store: ResultStore, name: str | None = None) -> None:
        self.store, self.name = store, name or generate_unique_name()
        self.directory = store.launches_directory / self.name
        self.progress_directory = self.directory / "watched"  # if it exists, jobs report there and not to the terminal
        self._plan_file = self.directory / "plan"
        self._lock = FileLock(self.directory / "lock", thread_local=False)

    @classmethod
    def list_in_store(cls, store: ResultStore) -> list["Launch"]:
        return [cls(store, lock.parent.name) for lock in store.launches_directory.glob("*/lock")]

    def start(self, jobs: Iterable[Job], specs: Iterable[ResultSpec], required_addresses: list[str]) -> None:
        """Acquire the launch's lock, and write `jobs`, `specs` and `required_addresses` to disk. Run no job."""
        self._lock.acquire()
        write_json(self._plan_file, {"named": required_addresses})
        for job in jobs:
            (self.directory / job.rule).mkdir(exist_ok=True)
            write_json(self._get_json_path("jobs", job.name), _serialize(job))
        for spec in specs:
            write_json(self._get_json_path("results", Path(spec.address).name), _serialize(spec))

    def is_running(self) -> bool:
        return is_lock_held(self._lock)

    def clean_up(self) -> None:
        self._lock.release()
        shutil.rmtree(self.directory, ignore_errors=True)

    def read_spec(self, result_name: str) -> ResultSpec:
        return _get_type_adapter(ResultSpec).validate_python(read_json(self._get_json_path("results", result_name)))

    def has_spec(self, address: str) -> bool:
        return self._get_json_path("results", Path(address).name).exists()

    def read_job(self, name: str) -> Job:
        return _get_type_adapter(Job).validate_python(read_json(self._get_json_path("jobs", name)))

    def read_required_addresses(self) -> list[str]:
        """Return the addresses that this launch needs while it is running, even if its study has been edited."""
        return read_json(self._plan_file)["named"] if self._plan_file.exists() and self.is_running() else []

    def get_done_marker_path(self, rule: str, job_name: str) -> Path:
        """Return the job's only declared output, an empty file, because Snakemake deletes a failed job's outputs."""
        return self.directory / rule / f"{job_name}.done"

    def get_timeout_marker_path(self, rule: str, job_name: str) -> Path:
        """Return the file that a job creates if it stops ahead of its time limit, which Slurm reports as FAILED."""
        return self.directory / rule / f"{job_name}.timeout"

    def get_log_link_path(self, rule: str, job_name: str) -> Path:
        """Return the job's declared log, a symlink to the real one, because Snakemake clears it before each attempt."""
        return self.directory / rule / f"{job_name}.log"

    def get_warnings_path(self, address: str) -> Path:
        return self.progress_directory / f"{Path(address).name}.txt"

    def get_progress_bar_path(self, address: str) -> Path:
        return self.progress_directory / f"{Path(address).name}.bar"

    def build_job_arguments(self, job: Job) -> list[str]:
        return [str(job.snapshot_path), str(self.store.directory.parent), self.name, job.name]

    def _get_json_path(self, subdirectory: str, name: str) -> Path:
        return self.directory / subdirectory / f"{name}.json"


def compute_stop_margin_seconds(limit_seconds: float) -> float:
    """Return how long before `limit_seconds` a job stops, to leave time for one step and a checkpoint."""
    return min(max(limit_seconds / 10, MIN_MARGIN_SECONDS), MAX_MARGIN_SECONDS)


def _serialize(instance: object) -> Any:
    return _get_type_adapter(type(instance)).dump_python(instance, mode="json")
