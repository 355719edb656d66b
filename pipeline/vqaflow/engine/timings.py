"""Resource estimates from measurements: each sample pairs a finished result's default estimate with its actual cost."""

import contextlib
import math
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from vqaflow.engine.graph import ResourceRequest
from vqaflow.engine.store import ResultStore
from vqaflow.errors import CorruptFileError
from vqaflow.io.files import read_json, write_json
from vqaflow.io.fingerprints import hash_json

MAX_SAMPLE_COUNT = 20


@dataclass(frozen=True, kw_only=True)
class TimingSample:
    """The default time and disk estimates for one finished result, and its measured time and disk usage."""

    default_working_seconds: float  # proportional to the size of the work
    default_loading_seconds: float
    default_disk_mb: float
    threads: int
    loop_seconds: float  # the time that grows with the work, extrapolated to all of the work if the job resumed
    setup_seconds: float
    disk_mb: float
    hardware: str  # empty for a stage that selects no device
    is_from_slurm: bool


class TimingHistory:
    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self._read_cached_samples = cache(self._read_samples)

    def record_sample(self, request: ResourceRequest, sample: TimingSample) -> None:
        with contextlib.suppress(OSError), self._store.get_file_lock("timings"):  # a lost sample must not fail the job
            for key in request.timing_keys:
                samples = [*self._read_samples(key), sample][-MAX_SAMPLE_COUNT:]
                write_json(self._get_samples_path(key), {"key": key, "samples": list(map(asdict, samples))})

    def estimate_resources(self, request: ResourceRequest, is_for_slurm: bool) -> ResourceRequest:
        """Return `request` scaled to measured speeds, or unchanged if no comparable result has finished."""
        for key in request.timing_keys:
            samples = self._read_cached_samples(key)
            if is_for_slurm:  # the login node's CPU does not predict the speed of a compute node's GPU
                samples = [sample for sample in samples if sample.is_from_slurm or not sample.hardware]
            if samples := [sample for sample in samples if sample.hardware == samples[-1].hardware]:
                return _scale_time_and_disk_estimates(request, samples)
        return request

    def _get_samples_path(self, key: str) -> Path:
        return self._store.timings_directory / f"{hash_json(key)[:16]}.json"

    def _read_samples(self, key: str) -> list[TimingSample]:
        try:
            return [TimingSample(**sample) for sample in read_json(self._get_samples_path(key))["samples"]]
        except (OSError, CorruptFileError, KeyError, TypeError):
            return []


def _scale_time_and_disk_estimates(request: ResourceRequest, samples: list[TimingSample]) -> ResourceRequest:
    loop_seconds = sum(sample.loop_seconds * _compute_thread_factor(sample, request) for sample in samples)
    default_seconds = sum(sample.default_working_seconds for sample in samples)
    time_factor = loop_seconds / default_seconds if default_seconds else 1
    default_disk_mb = sum(sample.default_disk_mb for sample in samples)
    disk_factor = sum(sample.disk_mb for sample in samples) / default_disk_mb if default_disk_mb else 1
    # The first result of a job also imports the libraries and loads the feature store.
    slowest = max(samples, key=lambda sample: sample.setup_seconds)
    setup_seconds = min(sample.setup_seconds for sample in samples) if len(samples) > 1 else 0
    extra_loading_seconds = max(0, request.loading_seconds - slowest.default_loading_seconds)
    return replace(
        request,
        working_seconds=request.working_seconds * time_factor + setup_seconds,
        loading_seconds=slowest.setup_seconds - setup_seconds + extra_loading_seconds,
        disk_mb=request.disk_mb * disk_factor,
        measured_hardware=samples[-1].hardware or "CPU",
    )


def _compute_thread_factor(sample: TimingSample, request: ResourceRequest) -> float:
    """Return the factor that converts the time of `sample` to the thread count of `request`."""
    # The geometric mean of no speed-up and a linear speed-up is within a factor of 2 of both for 4 threads.
    return math.sqrt(sample.threads / request.thread_count) if sample.hardware.startswith("CPU") else 1
