"""The progress output of `vqaflow run`. It is read from the results directory, for local and cluster jobs alike."""

import contextlib
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

from vqaflow.engine.graph import Result
from vqaflow.engine.launch import Launch
from vqaflow.errors import format_count
from vqaflow.io.files import get_file_version
from vqaflow.planning.jobs import SHARED_JOB_RULES
from vqaflow.planning.plan import Plan
from vqaflow.scheduler.log_handler import print_message, show_status_line

POLL_INTERVAL_SECONDS = 1
PROGRESS_LOG_INTERVAL_SECONDS = 300  # between progress lines if stderr is not a terminal


def format_run_names(plan: Plan) -> dict[Result, str]:
    """Return each run's display name and seed, keyed by the result that holds the run's scores."""
    runs, names = plan.run_planner.run_by_scores, plan.run_planner.format_display_names()
    return {plan.graph[scores]: f"{name}, seed {runs[scores].config.seed}" for scores, name in names.items()}


def format_study_overview(plan: Plan) -> str:
    runs = f"{format_count(len(plan.run_planner.run_by_scores), 'run')} ({plan.count_finished_runs()} done)"
    tables, figures = format_count(len(plan.layouts.tables), "table"), format_count(len(plan.layouts.figures), "figure")
    return f"{plan.study.title}: {runs}, for {tables} and {figures} in {plan.study_directory.display_path}."


def create_progress_monitor(plan: Plan, launch: Launch, scheduled_results: list[Result]) -> ProgressMonitor:
    feature_stores = (result for result in scheduled_results if result.stage.rule == "features")
    done_messages = {result: f"Features are ready: {result.label}" for result in feature_stores}
    run_names: dict[Result, str] = {}
    for scores, name in format_run_names(plan).items():
        done_messages[scores] = f"Done: {name}"
        for result in plan.store_state.list_pending_results([scores]):
            if result.rule in SHARED_JOB_RULES:
                run_names.setdefault(result, name)
    pending_results = [result for result in scheduled_results if result not in plan.store_state.finished]
    return ProgressMonitor(launch, pending_results, run_names, done_messages)


class ProgressMonitor:
    """Polls `results` in a thread, and prints their progress, their warnings and their entries in `done_messages`.

    A result is labelled with its entry in `run_names`, or else with its rule and label.
    """

    def __init__(
        self, launch: Launch, results: list[Result], run_names: dict[Result, str], done_messages: dict[Result, str]
    ) -> None:
        self.launch, self.run_names, self.done_messages = launch, run_names, done_messages
        self.pending_results, self.result_count = results, len(results)
        # An outdated result already has a record, and is finished only when that record has been replaced.
        self._initial_versions = {result: get_file_version(result.directory.record_path) for result in results}
        self._printed_lines_by_path: dict[Path, set[str]] = defaultdict(set)  # a retry may repeat its warnings
        self._last_print_time = time.monotonic()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._poll_until_stopped, daemon=True)

    def start(self) -> None:
        self.launch.progress_directory.mkdir()
        self._thread.start()

    def stop(self) -> None:
        if not self._stop_event.is_set():
            self._stop_event.set()
            self._thread.join()
            self.launch.store.refresh_nfs_cache(result.directory.path for result in self.pending_results)
            self._report_warnings_and_completions()
            if sys.stderr.isatty():
                show_status_line("")

    def _poll_until_stopped(self) -> None:
        while not self._stop_event.wait(POLL_INTERVAL_SECONDS):
            self._report_warnings_and_completions()
            if sys.stderr.isatty():
                show_status_line(self._format_done_count_and_bar())
            elif time.monotonic() > self._last_print_time + PROGRESS_LOG_INTERVAL_SECONDS:
                self._print_message(self._format_done_count_and_bar())

    def _report_warnings_and_completions(self) -> None:
        finished = set(filter(self._has_new_record, self.pending_results))
        # List the files after reading the records, so that no warning of a finished result is missed.
        progress_files = set(self.launch.progress_directory.glob("*"))
        for result in self.pending_results:
            if (warnings_path := self.launch.get_warnings_path(result.address)) in progress_files:
                self._print_new_warnings(result, warnings_path)
            if result in finished and result in self.done_messages:
                self._print_message(self.done_messages[result])
        # Shards are deleted when they are merged, possibly before a poll has seen them finished.
        done_paths = {shard.path for result in finished for shard in result.stage.list_consumed_inputs()}
        done_paths |= {result.directory.path for result in finished}
        self.pending_results = [result for result in self.pending_results if result.directory.path not in done_paths]

    def _has_new_record(self, result: Result) -> bool:
        return get_file_version(result.directory.record_path) not in (None, self._initial_versions[result])

    def _print_new_warnings(self, result: Result, warnings_path: Path) -> None:
        lines = dict.fromkeys(warnings_path.read_text("utf-8", "replace").splitlines())
        if text := "\n".join(line for line in lines if line not in self._printed_lines_by_path[warnings_path]):
            log_path = self.launch.store.to_display_path(self.launch.store.get_log_path(result.address))
            self._print_message(f"{self._get_display_name(result)}: {text}\n  Its log is {log_path}")
        self._printed_lines_by_path[warnings_path].update(lines)

    def _format_done_count_and_bar(self) -> str:
        progress_files, bars = set(self.launch.progress_directory.glob("*")), []
        for result in self.pending_results:
            if (bar_path := self.launch.get_progress_bar_path(result.address)) in progress_files:
                with contextlib.suppress(FileNotFoundError):  # the loop has just ended
                    bars.append(f"{bar_path.read_text('utf-8')}  {self._get_display_name(result)}")
        done_count = self.result_count - len(self.pending_results)
        running = f", {len(bars)} running" if len(bars) > 1 else ""
        return "  ".join([f"{done_count} of {self.result_count} steps done{running}.", *bars[:1]])

    def _get_display_name(self, result: Result) -> str:
        return self.run_names.get(result, f"{result.rule} {result.label}")

    def _print_message(self, text: str) -> None:
        self._last_print_time = time.monotonic()
        print_message(text)
