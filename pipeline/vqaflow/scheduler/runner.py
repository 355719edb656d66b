"""The entry point of every job. It computes the job's results in order, from a snapshot of the planned code.

A worker process computes them, and keeps loaded data between results. If a result fails, even by a crash, a new
worker continues with the results that do not depend on it. Each result has one log, to which every attempt appends.
"""

import contextlib
import errno
import gc
import logging
import multiprocessing
import os
import platform
import signal
import sys
import time
import traceback
from pathlib import Path

from filelock import Timeout

from vqaflow.engine import job
from vqaflow.engine.interruption import STOP_SIGNALS, enable_exit_on_signal
from vqaflow.engine.launch import Job, Launch, ResultSpec, compute_stop_margin_seconds
from vqaflow.engine.record import get_utc_timestamp
from vqaflow.engine.stage import list_input_directories
from vqaflow.engine.store import ResultStore
from vqaflow.engine.user_code import has_imported_user_code
from vqaflow.errors import UserError
from vqaflow.io import progress
from vqaflow.io.files import replace_atomically
from vqaflow.scheduler.slurm import query_slurm_seconds_left

log = logging.getLogger("vqaflow")

FAILURE_EXIT_CODE = 1  # a worker exits with this code after it has logged the error
NFS_CACHE_SECONDS = 60  # the default of acdirmax
FORK_CONTEXT = multiprocessing.get_context("fork")


def main() -> None:
    results_directory, launch_name, job_name = sys.argv[1:]
    launch = Launch(ResultStore(Path(results_directory)), launch_name)
    try:
        succeeded = JobRunner(launch, launch.read_job(job_name)).run()
    except (OSError, UserError) as error:
        sys.exit(str(_translate_disk_error(error, launch.store)))
    sys.exit(not succeeded)


class JobRunner:
    def __init__(self, launch: Launch, job: Job) -> None:
        self.launch, self.job, self.store = launch, job, launch.store
        self.is_progress_monitored = launch.progress_directory.exists()
        self.worker_pid: int | None = None
        # These values are in memory that is shared with the worker.
        self.completed_count = FORK_CONTEXT.RawValue("i")  # results that the current worker has finished
        self.is_building_result = FORK_CONTEXT.RawValue("b")
        self.is_stopping = FORK_CONTEXT.RawValue("b")

    def run(self) -> bool:
        """Compute the job's results. If the job succeeds, write its done marker and return True."""
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._forward_stop_signal)
        if (seconds_left := query_slurm_seconds_left()) is not None:
            signal.signal(signal.SIGALRM, self._stop_before_time_limit)
            signal.alarm(max(1, int(seconds_left - compute_stop_margin_seconds(seconds_left))))
        pending, failed = [self.launch.read_spec(name) for name in self.job.result_names], []
        while pending and not self.is_stopping.value:
            exit_code = self._run_worker_process(pending)
            pending = pending[self.completed_count.value :]
            if self.is_building_result.value:
                self._record_worker_exit(pending[0], exit_code)
                failed.append(pending[0])
                pending = _drop_dependent_specs(pending[0], pending[1:])
        if failed:
            self._link_job_log(failed[0])
        if pending or (failed and (self.is_stopping.value or not self.job.is_preparatory)):
            return False
        self.launch.get_done_marker_path(self.job.rule, self.job.name).touch()
        return True

    def _run_worker_process(self, specs: list[ResultSpec]) -> int:
        """Compute `specs` in a forked process until it exits, and return its exit code."""
        self.completed_count.value = 0
        self.is_building_result.value = True  # so that a crash at startup counts as a failure of the first result
        worker = FORK_CONTEXT.Process(target=self._build_results_in_worker, args=[specs])
        worker.start()
        self.worker_pid = worker.pid
        worker.join()
        self.worker_pid = None
        return worker.exitcode or 0

    def _build_results_in_worker(self, specs: list[ResultSpec]) -> None:
        gc.set_threshold(*gc.get_threshold()[:2], 1000)  # full collections would take a fifth of the import time
        for spec in specs:
            enable_exit_on_signal()
            self.is_building_result.value = True
            try:
                self._build_result(spec)
            except _ResultLockedError:
                self.is_building_result.value = False
                return
            except (Exception, SystemExit) as error:
                reported_error = _translate_disk_error(error, self.store)
                log.error("%s", reported_error, exc_info=not isinstance(reported_error, UserError))
                sys.exit(FAILURE_EXIT_CODE)
            self.is_building_result.value = False
            self.completed_count.value += 1
            # User code may change global state, which must not affect the next result.
            if self.is_stopping.value or has_imported_user_code():
                return

    def _build_result(self, spec: ResultSpec) -> None:
        # Only a new worker blocks on another job's lock, as one that has built a result may hold that job's GPU.
        try:
            lock = self.store.get_file_lock(spec.address).acquire(blocking=not self.completed_count.value)
        except Timeout:
            raise _ResultLockedError from None
        with lock:
            self._wait_for_inputs(spec)
            if not job.is_result_complete(self.store, spec):
                self._start_attempt_log(spec)
                bar_path = self.launch.get_progress_bar_path(spec.address)
                progress.set_progress_file(bar_path if self.is_progress_monitored else None)
            job.build_result_under_lock(self.store, spec)
        if spec.stage.is_expensive:
            gc.collect()  # frees the result's tensors on the device
            gc.freeze()  # the remaining objects belong to libraries, so later collections can skip them

    def _wait_for_inputs(self, spec: ResultSpec) -> None:
        """Wait until NFS shows the inputs of `spec` that other jobs wrote. Snakemake waits only for their markers."""
        deadline = time.monotonic() + NFS_CACHE_SECONDS
        inputs, output = list_input_directories(spec.stage), self.store.get_result_directory(spec.address)
        scratch = self.store.get_scratch_directory(spec.address)
        launch_inputs = [directory for directory in inputs if self.launch.has_spec(directory.address)]
        records = [source.record_path for source in launch_inputs if source.path.name not in self.job.result_names]
        while True:
            self.store.refresh_nfs_cache([output.path, *(directory.path for directory in inputs), scratch.output_path])
            if output.record_path.exists() or all(path.exists() for path in records) or time.monotonic() > deadline:
                return
            time.sleep(1)

    def _stop_before_time_limit(self, *_: object) -> None:
        self._forward_stop_signal(signal.SIGTERM, None)
        self.launch.get_timeout_marker_path(self.job.rule, self.job.name).touch()

    def _forward_stop_signal(self, signal_number: int, _: object) -> None:
        self.is_stopping.value = True
        if self.worker_pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.worker_pid, signal_number)

    def _record_worker_exit(self, spec: ResultSpec, exit_code: int) -> None:
        """Mark the unfinished result `spec` as stopped, or log a crash that the worker could not log itself."""
        scratch = self.store.get_scratch_directory(spec.address)
        if self.is_stopping.value and scratch.path.exists():
            scratch.stopped_marker.touch()
        elif exit_code != FAILURE_EXIT_CODE and not self.is_stopping.value:
            self._configure_logging(spec)
            if exit_code < 0:
                hint = " It may have run out of memory." if exit_code == -signal.SIGKILL else ""
                log.error("The worker process was ended by %s.%s", signal.Signals(-exit_code).name, hint)
            else:
                log.error("The worker process exited with code %s.", exit_code)

    def _start_attempt_log(self, spec: ResultSpec) -> None:
        self._configure_logging(spec)
        with self.store.get_log_path(spec.address).open("a", encoding="utf-8") as file:
            slurm_job = f", Slurm job {job_id}" if (job_id := os.environ.get("SLURM_JOB_ID")) else ""
            print(f"--- Attempt at {get_utc_timestamp()} on {platform.node()}{slurm_job}", file=file)
        self._link_job_log(spec)

    def _link_job_log(self, spec: ResultSpec) -> None:
        """Point the log path that Snakemake reports for this job at the log of `spec`."""
        with replace_atomically(self.launch.get_log_link_path(self.job.rule, self.job.name)) as temporary_path:
            temporary_path.symlink_to(self.store.get_log_path(spec.address))

    def _configure_logging(self, spec: ResultSpec) -> None:
        """Send log records to the log of `spec`, and to the terminal or (warnings only) to the progress monitor."""
        for handler in log.handlers:
            handler.close()
        if self.is_progress_monitored:
            handler = logging.FileHandler(self.launch.get_warnings_path(spec.address), encoding="utf-8", delay=True)
            handler.setLevel(logging.WARNING)
            handler.setFormatter(_ShortTracebackFormatter())
        else:
            clear_line = "\r\033[K" if os.isatty(2) else ""  # erases a progress bar
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter(f"{clear_line}{spec.address}: %(message)s"))
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
        logging.raiseExceptions = False  # on a full disk the log cannot be written either
        log_path = self.store.get_log_path(spec.address)
        log_path.parent.mkdir(parents=True, exist_ok=True)
        log.addHandler(logging.FileHandler(log_path, encoding="utf-8"))
        logging.captureWarnings(True)
        warnings_log = logging.getLogger("py.warnings")
        warnings_log.handlers, warnings_log.propagate = log.handlers, False


class _ResultLockedError(Exception):
    """Another job holds the result's lock."""


class _ShortTracebackFormatter(logging.Formatter):
    """Reduces a traceback to its last frame in the code snapshot, which holds vqaflow's and the user's code."""

    def format(self, record: logging.LogRecord) -> str:
        if not record.exc_info:
            return record.getMessage()
        _, error, trace = record.exc_info
        frames = traceback.extract_tb(trace)
        frame = next((frame for frame in reversed(frames) if ".pyz" in frame.filename), frames[-1])
        return f"{type(error).__name__}: {error}\n  In {frame.name}, line {frame.lineno}: {frame.line}"


def _drop_dependent_specs(failed_spec: ResultSpec, specs: list[ResultSpec]) -> list[ResultSpec]:
    """Return the `specs` that do not depend on `failed_spec`, even indirectly. `specs` is in topological order."""
    dropped_addresses, remaining_specs = {failed_spec.address}, []
    for spec in specs:
        if dropped_addresses.isdisjoint(directory.address for directory in list_input_directories(spec.stage)):
            remaining_specs.append(spec)
        else:
            dropped_addresses.add(spec.address)
    return remaining_specs


def _translate_disk_error(error: BaseException, store: ResultStore) -> BaseException:
    """Return a `UserError` if `error` is due to a full disk or to permissions. Otherwise return `error`."""
    # Match the text, because HDF5 and safetensors wrap these errors in their own exception types.
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return UserError(f"The disk of {store.display_root} is full. Free some space (vqaflow prune) and run again.")
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
        return UserError(f"{error.filename}: {error.strerror}. Change its permissions, or use another directory.")
    return error
