"""Progress bars, written to the terminal or to a file that the main process polls."""

import contextlib
import io
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

__identity__ = False


@dataclass
class LoopDuration:
    """The time spent in loops that have a progress bar."""

    elapsed_seconds: float = 0
    extrapolated_seconds: float = 0  # includes the work of previous attempts, at the current speed


_loop_duration = LoopDuration()
_progress_file: Path | None = None


def start_timing_loops() -> LoopDuration:
    """Return a new `LoopDuration`, to which every subsequent progress bar adds its time."""
    global _loop_duration
    _loop_duration = LoopDuration()
    return _loop_duration


def set_progress_file(path: Path | None) -> None:
    """Write subsequent progress bars to `path`, or to the terminal if `path` is None."""
    global _progress_file
    _progress_file = path


def create_progress_bar(label: str, total: int, unit: str, initial_count: int = 0, delay_seconds: float = 0) -> tqdm:
    """Return a bar that writes to the progress file if set, or else to the terminal. `with` adds to `LoopDuration`."""
    options = {"desc": label, "total": total, "initial": initial_count, "unit": unit, "unit_scale": unit == "B"}
    if _progress_file:
        template = "{n_fmt}B of {total_fmt}B" if unit == "B" else "{percentage:.0f}% of its {unit}s, {remaining} left"
        return _FileProgressBar(**options, file=io.StringIO(), leave=False, delay=1, mininterval=1, bar_format=template)
    return _TimedProgressBar(**options, disable=None, leave=False, delay=delay_seconds, dynamic_ncols=True)


class _TimedProgressBar(tqdm):
    def __enter__(self) -> Self:
        self._entered_at, self._initial_count = time.monotonic(), self.n
        return self

    def __exit__(self, *exception: Any) -> None:
        seconds, item_count = time.monotonic() - self._entered_at, (self.total or 0) - self._initial_count
        _loop_duration.elapsed_seconds += seconds
        _loop_duration.extrapolated_seconds += seconds * self.total / item_count if item_count > 0 else seconds
        super().__exit__(*exception)


class _FileProgressBar(_TimedProgressBar):
    def display(self, msg: str | None = None, pos: Any = None) -> bool:
        """Overwrite the progress file with the current status, or delete it when tqdm closes with an empty `msg`."""
        assert _progress_file
        with contextlib.suppress(OSError):  # writing the result reports a full disk
            if msg == "":
                _progress_file.unlink()
            else:
                _progress_file.write_text(str(self), "utf-8")
        return False
