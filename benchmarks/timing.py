"""Times implementations in interleaved rounds, so that a drift in the machine's speed affects all of them equally."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class BenchmarkRow:
    case: str
    baseline: str
    seconds: float
    baseline_seconds: float | None
    item_count: int
    note: str = ""

    @property
    def speedup(self) -> float | None:
        return None if self.baseline_seconds is None else self.baseline_seconds / self.seconds


def time_implementations(
    case: str, item_count: int, implementations: dict[str, Callable[[], object]], round_count: int
) -> list[BenchmarkRow]:
    """Return rows that compare the median time of `implementations["vqaflow"]` with that of each other entry."""
    durations: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(round_count):
        for name, function in implementations.items():
            start_time = time.perf_counter()
            function()
            durations[name].append(time.perf_counter() - start_time)
    medians = {name: statistics.median(values) for name, values in durations.items()}
    seconds = medians.pop("vqaflow")
    rows = [BenchmarkRow(case, name, seconds, median, item_count) for name, median in medians.items()]
    return rows or [BenchmarkRow(case, "", seconds, None, item_count)]
