"""Queries of Slurm's commands, and the outcome of each job's latest allocation."""

import contextlib
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from vqaflow.engine.launch import Job, Launch
from vqaflow.io.files import get_file_version

COMMAND_TIMEOUT_SECONDS = 60
SQUEUE_TIMEOUT_SECONDS = 30
TERMINAL_JOB_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",  # a job that Slurm requeues is PENDING instead
    "TIMEOUT",
}
# Without EnforcePartLimits and DenyOnLimit, Slurm accepts a job that exceeds a limit and leaves it pending forever.
PERMANENT_PENDING_PATTERN = re.compile(
    r"PartitionTimeLimit|(QOS|Assoc)Max\w*Per(Job|Node)\w*|QOSMin\w+|(QOS|Account)NotAllowed|launch failed .*held"
)
NORMAL_PENDING_PATTERN = re.compile(r"|None|Priority|Resources|BeginTime|Prolog|Cleaning|Nodes required for job are .*")


@dataclass(frozen=True)
class SlurmJobStatus:
    state: str
    partition: str = ""
    nodes: str = ""
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL_JOB_STATES or self == PURGED_JOB_STATUS

    @property
    def is_blocked(self) -> bool:
        """Whether the job is pending because of a limit or a hold, which may be temporary, and not just queued."""
        return self.state == "PENDING" and not NORMAL_PENDING_PATTERN.fullmatch(self.reason)

    @property
    def can_never_start(self) -> bool:
        has_one_partition = "," not in self.partition  # with several, `reason` may apply to only one of them
        return self.state == "PENDING" and has_one_partition and bool(PERMANENT_PENDING_PATTERN.fullmatch(self.reason))


# squeue drops a job MinJobAge seconds after its end, and the cluster may have no accounting.
PURGED_JOB_STATUS = SlurmJobStatus("no longer listed")


def run_slurm_command(*arguments: str, timeout: float = COMMAND_TIMEOUT_SECONDS) -> list[str] | None:
    """Run the command `arguments` and return its output lines, or None if it is not installed, fails or times out."""
    try:
        # In its own session, so that a second Ctrl-C does not kill scancel.
        process = subprocess.run(arguments, capture_output=True, text=True, timeout=timeout, start_new_session=True)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return process.stdout.splitlines() if process.returncode == 0 else None


def format_cluster_option(clusters: Collection[str]) -> list[str]:
    return [f"--clusters={','.join(sorted(clusters))}"] if clusters else []


def query_job_statuses(
    job_ids: Sequence[str], job_name: str, clusters: Collection[str], prefers_sacct: bool
) -> dict[str, SlurmJobStatus]:
    """Return the status of each of `job_ids`, omitting the jobs that Slurm does not report at the moment."""
    # squeue takes precedence, because sacct lags and shows a requeued job as ended.
    accounted = _query_sacct(job_ids, job_name, clusters) if prefers_sacct else {}
    if all(job_id in accounted and not accounted[job_id].has_ended for job_id in job_ids):
        return accounted
    queued = _query_squeue(job_name, clusters)
    unlisted_ids = [job_id for job_id in job_ids if job_id not in (queued or {})]
    if unlisted_ids and not prefers_sacct:
        accounted = _query_sacct(unlisted_ids, job_name, clusters)
    if queued is None:
        return accounted
    ended = {job_id: status for job_id, status in accounted.items() if status.has_ended}
    return dict.fromkeys(unlisted_ids, PURGED_JOB_STATUS) | ended | queued


def has_queued_jobs(clusters: Collection[str]) -> bool:
    """Return whether this user has a pending or running job. Return True if squeue does not respond."""
    lines = run_slurm_command("squeue", "--all", "--me", "--noheader", "--format=%i|", *format_cluster_option(clusters))
    return lines is None or any("|" in line for line in lines)


def _query_squeue(job_name: str, clusters: Collection[str]) -> dict[str, SlurmJobStatus] | None:
    options = ["--all", "--array", "--states=all", "--noheader", "--format=%i|%T|%P|%N|%r", "--name", job_name]
    lines = run_slurm_command("squeue", *options, *format_cluster_option(clusters))
    return None if lines is None else _parse_statuses(lines)


def _query_sacct(job_ids: Sequence[str], job_name: str, clusters: Collection[str]) -> dict[str, SlurmJobStatus]:
    options = ["--allocations", "--parsable2", "--noheader", "--format=JobID,State,Partition,NodeList,Reason"]
    selection = [f"--jobs={','.join(job_ids)}", "--name", job_name]
    return _parse_statuses(run_slurm_command("sacct", *options, *selection, *format_cluster_option(clusters)) or [])


def _parse_statuses(lines: list[str]) -> dict[str, SlurmJobStatus]:
    rows = (line.strip().split("|", 4) for line in lines if "|" in line)  # with --clusters, squeue prints headings
    # sacct appends to a state, as in "CANCELLED by 1000".
    return {job_id: SlurmJobStatus(state.partition(" ")[0], *details) for job_id, state, *details in rows}


def query_slurm_seconds_left() -> float | None:
    """Return the seconds until the current Slurm job's time limit, or None outside Slurm or without a limit."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    command = ["squeue", "--all", "--noheader", "--format=%L", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    if (lines := run_slurm_command(*command, timeout=SQUEUE_TIMEOUT_SECONDS)) is None:
        # Slurm 23.02 and later set this variable, but do not update it when a limit is extended.
        seconds_left = int(os.environ.get("SLURM_JOB_END_TIME", 0)) - time.time()
        return seconds_left if seconds_left > 0 else None
    return parse_slurm_duration("".join(lines).strip())


def parse_slurm_duration(text: str) -> int | None:
    """Convert `text` in the format [[days-]hours:]minutes:seconds to seconds. Return None for UNLIMITED and others."""
    if not (match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


@dataclass(frozen=True)
class AllocationOutcome:
    has_succeeded: bool
    has_saved_progress: bool
    has_timed_out: bool


class AllocationTracker:
    """Detects from the store whether a job's latest Slurm allocation succeeded, saved progress or timed out."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._store = launch, launch.store
        self._job_by_name: dict[str, Job] = {}
        self._addresses_by_job: dict[str, list[str]] = {}
        self._saved_files_by_job: dict[str, set[object]] = {}
        self.timeout_counts: Counter[str] = Counter()

    def add_job(self, job: Job, addresses: list[str]) -> None:
        self._job_by_name[job.name], self._addresses_by_job[job.name] = job, addresses
        self._saved_files_by_job[job.name] = self._list_saved_files(job.name)

    def find_job_name(self, outputs: Iterable[str]) -> str | None:
        """Return the name of the job whose done marker is among `outputs`, or None for a user-defined rule."""
        paths = map(Path, outputs)
        return next((path.stem for path in paths if path.stem in self._job_by_name and path.suffix == ".done"), None)

    def record_outcome(self, job_name: str, is_timeout_state: bool) -> AllocationOutcome:
        """Record and return how the latest allocation ended. `is_timeout_state` is whether Slurm reports TIMEOUT."""
        rule, addresses = self._job_by_name[job_name].rule, self._addresses_by_job[job_name]
        done_marker = self._launch.get_done_marker_path(rule, job_name)
        result_paths = (self._store.get_result_directory(address).path for address in addresses)
        part_paths = (self._store.get_scratch_directory(address).parts_directory / "any" for address in addresses)
        self._store.refresh_nfs_cache([done_marker, *result_paths, *part_paths])

        has_timed_out = is_timeout_state
        with contextlib.suppress(FileNotFoundError):
            self._launch.get_timeout_marker_path(rule, job_name).unlink()
            has_timed_out = True
        self.timeout_counts[job_name] += has_timed_out
        saved_files = self._list_saved_files(job_name)
        has_saved_progress = bool(saved_files - self._saved_files_by_job[job_name])
        self._saved_files_by_job[job_name] = saved_files
        return AllocationOutcome(done_marker.exists(), has_saved_progress, has_timed_out)

    def _list_saved_files(self, job_name: str) -> set[object]:
        """Return the path and version of each record, checkpoint and part file of the job's results."""
        store, paths = self._store, []
        for address in self._addresses_by_job[job_name]:
            scratch = store.get_scratch_directory(address)
            paths += [store.get_result_directory(address).record_path, scratch.checkpoint_path, *scratch.list_parts()]
        return {(path, version) for path in paths if (version := get_file_version(path))}
