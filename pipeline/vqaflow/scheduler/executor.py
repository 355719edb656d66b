"""Snakemake's Slurm executor, with the job tracking that a production cluster needs.

The plugin's own tracking waits forever for a job that was preempted, cancelled or sent to a hidden partition, and
it uses a retry for each timeout and each rejected submission.
"""

import asyncio
import re
import shlex
import sys
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import Any

from snakemake_executor_plugin_slurm import Executor
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from vqaflow.scheduler import slurm
from vqaflow.scheduler.bridge import require_attributes
from vqaflow.scheduler.slurm import AllocationTracker

MAX_POLL_SECONDS = 30
NO_RESPONSE_WARNING_SECONDS = 600
MAX_IDLE_REJECTIONS = 6
SBATCH_ERROR_PATTERN = re.compile(r"The error message was '(.*?)'\.\n", re.DOTALL)
TRANSIENT_ERROR_PATTERN = re.compile(r"(Max|Grp)Submit|Socket timed out|Unable to contact slurm controller|temporarily")
PER_USER_LIMIT_PATTERN = re.compile(r"QOSMaxSubmitJobPerUser|AssocMaxSubmit")


def install_slurm_executor(workflow: Any, allocations: AllocationTracker | None = None) -> None:
    """Replace the methods of the executor that Snakemake has built, so that a profile keeps `executor: slurm`."""
    require_attributes(workflow.scheduler, "_executor", "keepgoing")
    executor = workflow.scheduler._executor
    require_attributes(executor, "run_uuid", "_failed_nodes", "_submitted_job_clusters", "get_status_command")
    TrackingSlurmExecutor.initialize(executor, allocations)
    executor.__class__ = TrackingSlurmExecutor


class TrackingSlurmExecutor(Executor):
    def initialize(self, allocations: AllocationTracker | None) -> None:
        """Set the subclass's attributes, in place of `__init__`: Snakemake has already constructed the instance."""
        self._allocations = allocations
        self._unsubmitted_jobs: deque[Any] = deque()  # Snakemake counts them as running, but Slurm does not have them
        self._is_stopping = False
        self._warned_causes: set[str] = set()
        self._rejection_count = self._idle_rejection_count = self._unchanged_poll_count = 0
        self._last_response_time = time.monotonic()

    def run_job(self, job: Any) -> None:
        """Submit `job`, or fail it without a retry if the study is stopping."""
        if self._is_stopping:
            self._fail_without_retry(SubmittedJobInfo(job), "It was not submitted, because the study is stopping. ")
        else:
            super().run_job(job)

    def get_account_arg(self, job: Any) -> Iterator[str]:
        """Yield sbatch's -A option for the job's account, or "" for the default. The plugin would guess an account."""
        accounts = str(job.resources.get("slurm_account") or "").replace(",", " ").split()
        yield f" -A {shlex.quote(accounts[0])}" if accounts else ""

    def report_job_error(self, job_info: SubmittedJobInfo, msg: str | None = None, **details: Any) -> None:
        """Report the job as failed, unless `msg` is a transient sbatch rejection, which queues it for resubmission."""
        if match := SBATCH_ERROR_PATTERN.search(msg or ""):
            self._handle_sbatch_rejection(job_info, match[1].replace("sbatch: error: ", ""))
        else:
            super().report_job_error(job_info, msg, **details)

    async def check_active_jobs(self, active_jobs: list[SubmittedJobInfo]) -> AsyncIterator[SubmittedJobInfo]:
        # In a thread, because Snakemake starts an event loop of its own to evaluate a job's resources.
        for job_info in await asyncio.to_thread(self._poll_jobs, active_jobs):
            yield job_info

    def cancel(self) -> None:
        """Cancel all jobs by job name, because the plugin's list of ids omits jobs being polled or submitted."""
        self._is_stopping = True
        selection = ["--me", f"--name={self.run_uuid}"]
        self._run_scancel(*selection)
        self.shutdown()
        if not self._run_scancel(*selection):
            print(f"Jobs may still be in the queue. Run: scancel {' '.join(selection)}", file=sys.stderr)

    def _handle_sbatch_rejection(self, job_info: SubmittedJobInfo, message: str) -> None:
        """Queue the job for a later submission if sbatch's error `message` is transient. Otherwise fail the job."""
        # A per-user limit that applies although the user has no queued job is permanent.
        is_idle = PER_USER_LIMIT_PATTERN.search(message) and not slurm.has_queued_jobs(self._submitted_job_clusters)
        self._idle_rejection_count = self._idle_rejection_count + 1 if is_idle else 0
        if self._idle_rejection_count > MAX_IDLE_REJECTIONS or not TRANSIENT_ERROR_PATTERN.search(message):
            fix = "Check the account, partition, QOS and requests in the profile."
            self._fail_without_retry(job_info, f"sbatch refused it: {'; '.join(message.splitlines())}.\n{fix} ")
            return
        self._unsubmitted_jobs.appendleft(job_info.job)
        self._rejection_count += 1
        self._warn_once(
            message,
            f"Slurm accepts no more jobs for now ({message.splitlines()[0]}). The rest wait until it does. "
            "Set `jobs` in the profile to the site's limit to avoid refused submissions.",
        )

    def _poll_jobs(self, active_jobs: list[SubmittedJobInfo]) -> list[SubmittedJobInfo]:
        """Handle the `active_jobs` that have ended, submit the unsubmitted jobs, and return those still active."""
        statuses, still_active = self._query_statuses(active_jobs), []
        for job_info in active_jobs:
            status = statuses.get(str(job_info.external_jobid))
            if status and (status.has_ended or status.can_never_start):
                self._handle_job_end(job_info, status)
                continue
            still_active.append(job_info)
            if status and status.is_blocked:
                self._warn_once(status.reason, f"Slurm job {job_info.external_jobid} is pending: {status.reason}.")
        self._submit_jobs_until_rejected()
        is_unchanged = bool(active_jobs) and len(still_active) == len(active_jobs)
        self._unchanged_poll_count = self._unchanged_poll_count + 1 if is_unchanged else 0
        minimum = self.workflow.executor_settings.init_seconds_before_status_checks
        self.next_seconds_between_status_checks = max(minimum, min(2 * self._unchanged_poll_count, MAX_POLL_SECONDS))
        return still_active

    def _warn_once(self, cause: str, warning: str) -> None:
        if cause not in self._warned_causes:
            self._warned_causes.add(cause)
            self.logger.warning(warning)

    def _query_statuses(self, active_jobs: list[SubmittedJobInfo]) -> dict[str, slurm.SlurmJobStatus]:
        job_ids = [str(job_info.external_jobid) for job_info in active_jobs]
        prefers_sacct = self.get_status_command() == "sacct"
        clusters = self._submitted_job_clusters
        statuses = slurm.query_job_statuses(job_ids, self.run_uuid, clusters, prefers_sacct) if job_ids else {}
        if statuses or not job_ids:
            self._last_response_time = time.monotonic()
        elif time.monotonic() > self._last_response_time + NO_RESPONSE_WARNING_SECONDS:
            self._last_response_time = time.monotonic()
            self.logger.warning("Neither squeue nor sacct answers. The study continues when Slurm is available again.")
        return statuses

    def _handle_job_end(self, job_info: SubmittedJobInfo, status: slurm.SlurmJobStatus) -> None:
        """Report the job as successful or failed, or resubmit it, depending on `status` and its saved progress."""
        job, log_file, tracker = job_info.job, (job_info.aux or {})["slurm_logfile"], self._allocations
        name = tracker.find_job_name(job.output) if tracker else None
        subject = f"Slurm job {job_info.external_jobid} ({job.name}{f' {name}' if name else ''})"
        outcome = tracker.record_outcome(name, status.state == "TIMEOUT") if tracker and name else None
        if status.state == "NODE_FAIL" and status.nodes:
            self._failed_nodes.add(status.nodes)

        if status.state == "COMPLETED" or (outcome and outcome.has_succeeded):
            if not self.workflow.executor_settings.keep_successful_logs:
                log_file.unlink(missing_ok=True)
            self.report_job_success(job_info)
        elif status.can_never_start:
            self._run_scancel(str(job_info.external_jobid))
            fix = "Change the request in the profile, or job_hours."
            self._fail_without_retry(job_info, f"{subject} can never start: {status.reason}. {fix} ")
        elif status.state == "CANCELLED":
            self._is_stopping, self.workflow.scheduler.keepgoing = True, False
            fix = "No more jobs are submitted. Run the same command to continue."
            self._fail_without_retry(job_info, f"{subject} was cancelled with scancel. {fix} ")
        elif status.state == "PREEMPTED":
            self._queue_job_for_resubmission(job, f"{subject} was preempted")
        elif outcome and outcome.has_saved_progress and status.state != "OUT_OF_MEMORY":  # only retries get more memory
            event = "reached its time limit" if outcome.has_timed_out else f"ended as {status.state}"
            self._queue_job_for_resubmission(job, f"{subject} {event} after saving progress")
        else:
            state = "TIMEOUT" if outcome and outcome.has_timed_out else status.state
            self.report_job_error(job_info, f"{subject} ended as {state}. ", aux_logs=[str(log_file)])

    def _queue_job_for_resubmission(self, job: Any, cause: str) -> None:
        if not self._is_stopping:
            self.logger.warning(f"{cause}. It is submitted again, without using a retry.")
        job.attempt = job.attempt  # the setter discards the cached resources, so the time limit is computed again
        self._unsubmitted_jobs.append(job)

    def _submit_jobs_until_rejected(self) -> None:
        rejection_count = self._rejection_count
        while self._unsubmitted_jobs and self._rejection_count == rejection_count:
            self.run_job(self._unsubmitted_jobs.popleft())

    def _fail_without_retry(self, job_info: SubmittedJobInfo, message: str) -> None:
        job: Any = job_info.job
        job.attempt = job.restart_times + 1
        Executor.report_job_error(self, job_info, message)

    def _run_scancel(self, *arguments: str) -> bool:
        clusters = slurm.format_cluster_option(self._submitted_job_clusters)
        return slurm.run_slurm_command("scancel", *arguments, *clusters) is not None
