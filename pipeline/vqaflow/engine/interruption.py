"""How a worker saves its progress and exits on Ctrl-C, on TERM at Slurm's time limit, or on HUP from its terminal."""

import os
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from vqaflow.engine.stage import ScratchDirectory
from vqaflow.errors import UserError
from vqaflow.io.files import flush_to_disk, replace_atomically

__identity__ = False

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP so that the job continues
    STOP_SIGNALS.append(signal.SIGHUP)

_is_exit_suppressed = False


def enable_exit_on_signal() -> None:
    """Make a stop signal terminate this process. A resumable stage catches the signal instead, and saves first."""
    global _is_exit_suppressed
    _is_exit_suppressed = False
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, _exit_unless_suppressed)


def suppress_exit_on_signal() -> None:
    """Ignore stop signals while a computed result is written. The runner receives them too, and exits afterwards."""
    global _is_exit_suppressed
    _is_exit_suppressed = True


class CheckpointSchedule:
    """Decides when a resumable stage saves: every `interval_seconds`, and after a stop signal."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds, self._saved_at = interval_seconds, time.monotonic()
        self.is_stopping = False

    def is_save_due(self) -> bool:
        return self.is_stopping or time.monotonic() - self._saved_at >= self._interval_seconds

    def record_save(self) -> None:
        self._saved_at = time.monotonic()

    @contextmanager
    def catch_stop_signals(self) -> Iterator[None]:
        """Make a stop signal within the block only set `is_stopping`, so that the current step can finish."""
        handlers = [signal.signal(number, lambda *_: setattr(self, "is_stopping", True)) for number in STOP_SIGNALS]
        try:
            yield
            suppress_exit_on_signal()
        finally:
            for number, handler in zip(STOP_SIGNALS, handlers, strict=True):
                signal.signal(number, handler)


def divide_into_resumable_parts[Item](
    items: Iterable[Item], scratch: ScratchDirectory, interval_seconds: float
) -> Iterator[tuple[Path, Iterator[Item]]]:
    """Yield a path in `scratch` and the next part of `items`, whose output the caller must write to that path.

    A part ends after `interval_seconds` or on a stop signal. The next attempt computes only the unsaved items.
    """
    schedule, remaining = CheckpointSchedule(interval_seconds), iter(items)
    with schedule.catch_stop_signals():
        for first_item in remaining:
            with replace_atomically(scratch.parts_directory / f"{len(scratch.list_parts())}.part") as temporary:
                yield temporary, _take_until_save_due(chain([first_item], remaining), schedule)
                flush_to_disk(temporary)  # a node crash could otherwise leave a zero-filled file that still loads
            schedule.record_save()
            if schedule.is_stopping:
                raise UserError("Stopped, and saved. The next attempt resumes from here.")


def _take_until_save_due[Item](items: Iterator[Item], schedule: CheckpointSchedule) -> Iterator[Item]:
    for item in items:
        yield item
        if schedule.is_save_due():
            return


def _exit_unless_suppressed(signal_number: int, _: object) -> None:
    if not _is_exit_suppressed:
        signal.signal(signal_number, signal.SIG_DFL)
        os.kill(os.getpid(), signal_number)
