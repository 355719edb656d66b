"""The terminal output of `--logger vqaflow`: only messages that need action. Snakemake's log file still gets all."""

import logging
import re
import shutil
import sys
import threading
from typing import Any

from snakemake.logging import DefaultFormatter, get_event
from snakemake_interface_logger_plugins.common import LogEvent

LOGGER_NAME = "vqaflow"  # for --logger
CLEAR_LINE = "\r\033[K"
PRINTED_INFO_PREFIXES = ("Nothing to be done", "Creating conda environment", "Trying to restart")
# Snakemake logs these after a job failure that has already been reported.
REDUNDANT_ERROR_PREFIXES = (
    "RuleException",
    "Exiting because a job execution failed",
    "Shutting down, this might take some time",
    "WorkflowError:\nAt least one job did not complete",
)
# Errors from bridge.convert_user_errors and WorkflowHooks.handle_start state their cause, and need no traceback.
USER_ERROR_PATTERN = re.compile(
    r"WorkflowError in file [^\n]*\n(.*?)(\n  File [^\n]*)+, in (convert_user_errors|handle_start)\s*", re.DOTALL
)

interrupt_event = threading.Event()  # set on Ctrl-C, after which terminated jobs are not reported as errors
_stderr_lock = threading.Lock()


class LogPrinter:
    def __init__(self) -> None:
        self.reported_failures: set[tuple[int, str | None]] = set()  # Snakemake logs each failure again at the end

    def print_record(self, record: logging.LogRecord) -> None:
        if not interrupt_event.is_set() and (text := self._format_record(record)):
            print_message(text)

    def _format_record(self, record: Any) -> str | None:
        """Return the text to print for `record`, or None to suppress it."""
        message = str(record.msg)
        if get_event(record) == LogEvent.JOB_ERROR:
            is_new = (record.jobid, record.rule_msg) not in self.reported_failures
            self.reported_failures.add((record.jobid, record.rule_msg))
            return _format_job_failure(record) if is_new else None
        if message.startswith(REDUNDANT_ERROR_PREFIXES) and (self.reported_failures or ".pyz" in message):
            return None
        if match := USER_ERROR_PATTERN.fullmatch(message):
            return match[1]
        return message if record.levelno >= logging.WARNING or message.startswith(PRINTED_INFO_PREFIXES) else None


def print_message(text: str) -> None:
    """Print `text` to stderr as a permanent line, in place of the status line."""
    with _stderr_lock:
        print(CLEAR_LINE + text if sys.stderr.isatty() else text, file=sys.stderr, flush=True)


def show_status_line(text: str) -> None:
    """Show `text` on stderr, which must be a terminal, until the next status line or message overwrites it."""
    with _stderr_lock:
        print(CLEAR_LINE + text[: shutil.get_terminal_size().columns - 1], end="", file=sys.stderr, flush=True)


def _format_job_failure(record: Any) -> str:
    if ".pyz" not in (record.shellcmd or ""):  # a user-defined rule, because vqaflow's jobs run a code snapshot
        return DefaultFormatter().format(record)
    return f"A {record.rule_name} job has failed. {record.rule_msg or ''}".strip()
