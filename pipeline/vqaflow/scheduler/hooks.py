"""What the main Snakemake process does when the workflow starts, succeeds, fails or is interrupted."""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time

from snakemake_interface_common.exceptions import WorkflowError

from vqaflow.engine.graph import Result
from vqaflow.engine.interruption import STOP_SIGNALS
from vqaflow.errors import UserError
from vqaflow.maintenance.invocations import record_invocation
from vqaflow.scheduler.bridge import verify_dag_settings
from vqaflow.scheduler.log_handler import interrupt_event
from vqaflow.scheduler.main_bridge import MainProcessBridge
from vqaflow.scheduler.preflight import ExecutionEnvironment, describe_overruns
from vqaflow.scheduler.progress import ProgressMonitor, create_progress_monitor
from vqaflow.scheduler.study_loading import build_plan
from vqaflow.stages.data import DownloadStage

RESUME_MESSAGE = "Stopped. Run the same command to continue: results are kept, and a phase resumes at its last step."
INTERRUPT_GRACE_SECONDS = 5  # a second Ctrl-C is ignored for this long, so that Snakemake can cancel jobs and unlock


class WorkflowHooks:
    """The Snakefile's onstart, onsuccess and onerror handlers, and the signal handlers that onstart installs."""

    def __init__(self, bridge: MainProcessBridge) -> None:
        self.bridge, self.plan, self.workflow = bridge, bridge.plan, bridge.workflow
        self._progress_monitor: ProgressMonitor | None = None
        self._first_interrupt_time: float | None = None

    def handle_start(self) -> None:
        """Validate the environment and prepare the launch. log_handler.USER_ERROR_PATTERN names this method."""
        verify_dag_settings(self.workflow, self.bridge.dag_settings)
        if self.workflow.touch:
            raise WorkflowError("--touch is not supported. To reuse results after a code edit, run `vqaflow keep`.")
        job_outputs = {str(file) for job in self.workflow.dag.needrun_jobs() for file in job.output}
        scheduled = [result for result in self.plan.graph.results if self.bridge.get_target_file(result) in job_outputs]
        self._install_signal_handlers()
        # The bridge only prints these errors, so that a dry run still shows the plan.
        environment = ExecutionEnvironment(self.workflow, self.plan, scheduled)
        if errors := environment.list_errors():
            raise WorkflowError("\n".join(errors))
        try:
            self._prepare_launch(scheduled)
            if self.workflow.non_local_exec:
                self._register_cluster_jobs(scheduled)
                environment.install_executor(self.bridge.allocations)
            if self.bridge.uses_vqaflow_logger:
                self._progress_monitor = create_progress_monitor(self.plan, self.bridge.launch, scheduled)
                self._progress_monitor.start()
        except OSError as error:
            raise WorkflowError(f"Cannot write to {self.plan.store.display_root}: {error.strerror}.") from None
        except UserError as error:
            raise WorkflowError(str(error)) from None

    def handle_success(self) -> None:
        """Link the finished runs and record the products' checksums. If the study is complete, print its summary."""
        plan = self.plan
        self._stop_progress_monitor()
        self.bridge.launch.clean_up()
        self._fingerprint_downloads()
        plan.refresh_store_state()
        plan.study_directory.link_finished_runs(plan.store_state)
        is_complete = not plan.list_outdated_outputs()
        plan.study_directory.record_checksums(plan.products.outputs, plan.store_state, delete_obsolete=is_complete)
        if is_complete:
            record_invocation(plan, self.bridge.invocation)
            print(plan.format_summary())

    def handle_error(self) -> None:
        """Write the products of the finished runs, so that no table of a previous plan appears to be current."""
        self._stop_progress_monitor()
        self._fingerprint_downloads()
        directory = self.bridge.study_directory
        try:
            self.plan.write_partial_products()
            print(f"The tables in {directory} show the finished runs. `vqaflow status` lists the others.")
        except (UserError, OSError, KeyboardInterrupt) as error:
            print(f"The tables in {directory} do not match the current plan. {error}")

    def _prepare_launch(self, scheduled_results: list[Result]) -> None:
        """Write the job specs of `scheduled_results`, and back up the files that their jobs would overwrite."""
        plan, bridge, directory = self.plan, self.bridge, self.plan.study_directory
        for output in filter(None, map(bridge.output_by_result.get, scheduled_results)):
            directory.back_up_edited_files(directory.list_outdated_files(output, plan.store_state))
        record_invocation(plan, bridge.invocation)
        job_by_name = {job.name: job for job in map(bridge.get_result_job, scheduled_results)}
        specs = (plan.build_spec(result, bridge.output_by_result.get(result)) for result in scheduled_results)
        plan.prepare_launch(bridge.launch, job_by_name.values(), specs)
        self._supersede_results([result for result in scheduled_results if result in plan.store_state.forced_results])
        directory.remove_stale_links(plan.store_state)

    def _supersede_results(self, forced_results: list[Result]) -> None:
        """Move all `forced_results` to the superseded directory first, so an interruption cannot mix old and new."""
        store, results = self.plan.store, list(forced_results)
        # A run's predictions and scores are superseded with its weights, even if the target does not include them.
        paths = {result.directory.path for result in results}
        for result in self.plan.graph.results:
            input_paths = (directory.path for directory in result.stage.list_content_dependencies())
            if result.directory.path not in paths and not paths.isdisjoint(input_paths):
                results.append(result)
                paths.add(result.directory.path)
        existing_results = [result for result in results if result.directory.path.exists()]
        for result in results:
            with store.get_file_lock(result.address):
                store.move_to_superseded(result.directory)
                store.get_scratch_directory(result.address).discard_progress()
        if any(result.stage.is_expensive for result in existing_results):
            print(
                f"{len(existing_results)} results will be recomputed. The previous ones stay in "
                f"{store.to_display_path(store.superseded_directory)} until you prune, "
                "and `vqaflow keep` restores any that has not been replaced yet.",
                file=sys.stderr,
            )

    def _register_cluster_jobs(self, scheduled_results: list[Result]) -> None:
        """Register the jobs that will be submitted, and warn of results that may exceed their time limit."""
        planner, overruns = self.bridge.job_planner, []
        for group in dict.fromkeys(map(planner.get_result_group, scheduled_results)):
            job = planner.get_job(group)
            if not self.workflow.is_local(self.workflow.get_rule(job.rule)):
                self.bridge.allocations.add_job(job, [result.address for result in planner.list_job_results(group)])
                overruns += planner.list_unresumable_overruns(group)
        for notice in describe_overruns(overruns):
            print(notice, file=sys.stderr)

    def _fingerprint_downloads(self) -> None:
        """Plan again, which records the contents of each downloaded archive before the user can delete the archive."""
        if any(isinstance(result.stage, DownloadStage) for result in self.plan.graph.results):
            with contextlib.suppress(UserError, OSError):
                build_plan(self.bridge.invocation, self.workflow.config)

    def _stop_progress_monitor(self) -> None:
        if self._progress_monitor:
            self._progress_monitor.stop()

    def _install_signal_handlers(self) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGINT, self._handle_sigint)
            # Cluster jobs outlive the terminal, so SIGHUP must not cancel them.
            if signal.SIGHUP in STOP_SIGNALS and not self.workflow.non_local_exec:
                signal.signal(signal.SIGHUP, self._handle_sighup)

    def _handle_sigint(self, *_: object) -> None:
        """Raise `KeyboardInterrupt`, except within `INTERRUPT_GRACE_SECONDS` of the first SIGINT."""
        interrupt_event.set()
        if self._first_interrupt_time is None:
            self._first_interrupt_time = time.monotonic()
            atexit.register(print, RESUME_MESSAGE, file=sys.stderr)  # at exit, to follow Snakemake's own messages
            atexit.register(self._stop_progress_monitor)  # atexit calls this one first
        elif time.monotonic() < self._first_interrupt_time + INTERRUPT_GRACE_SECONDS:
            return
        raise KeyboardInterrupt

    def _handle_sighup(self, *_: object) -> None:
        """Exit as on Ctrl-C, so that Snakemake unlocks the working directory."""
        for stream in (sys.stdout, sys.stderr):  # a write to the closed terminal would raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        self._handle_sigint()
