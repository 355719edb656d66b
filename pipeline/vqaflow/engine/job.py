"""Building one result from its spec."""

import contextlib
import os
import pkgutil
import platform
import shutil
import sys
import time
from pathlib import Path

from vqaflow.engine.graph import ResourceRequest
from vqaflow.engine.launch import ResultSpec
from vqaflow.engine.record import Record, compute_file_manifest, deduplicate_lineage, get_utc_timestamp
from vqaflow.engine.stage import ResultDirectory, Stage, list_external_sources, list_input_directories
from vqaflow.engine.store import ResultStore, inspect_result, is_file_unchanged, require_complete_result
from vqaflow.engine.timings import TimingHistory, TimingSample
from vqaflow.errors import UserError
from vqaflow.io.files import flush_to_disk, replace_atomically
from vqaflow.io.fingerprints import compute_fingerprint
from vqaflow.io.progress import LoopDuration, start_timing_loops

LIBRARIES = ["torch", "torchvision", "timm", "transformers", "detectron2", "spacy", "numpy", "pyarrow", "h5py", "PIL"]


def build_result(store: ResultStore, spec: ResultSpec) -> None:
    with store.get_file_lock(spec.address):
        build_result_under_lock(store, spec)


def build_result_under_lock(store: ResultStore, spec: ResultSpec) -> None:
    """Build the result of `spec` unless it is complete, and write its copies. The caller must hold its lock."""
    if not is_result_complete(store, spec):
        store.commit_result(_run_stage(store, spec), store.get_result_directory(spec.address))
        store.pins.pin_sources(spec.stage)
    for directory in (store.get_scratch_directory(spec.address), *spec.stage.list_consumed_inputs()):
        shutil.rmtree(directory.path, ignore_errors=True)
    for source, destination in spec.copy_destinations.items():
        with replace_atomically(destination) as temporary:
            shutil.copyfile(source, temporary)


def is_result_complete(store: ResultStore, spec: ResultSpec) -> bool:
    """Return whether the result of `spec` is stored, intact, and built from the current content of its inputs."""
    if not isinstance(record := inspect_result(store.get_result_directory(spec.address)), Record):
        return False
    input_records = map(inspect_result, spec.stage.list_content_dependencies())
    return all(record.is_derived_from(other) for other in input_records if isinstance(other, Record))


def _run_stage(store: ResultStore, spec: ResultSpec) -> ResultDirectory:
    """Compute the stage of `spec` in its scratch directory, write its record, and return the output directory."""
    stage, scratch, started_at = spec.stage, store.get_scratch_directory(spec.address), time.monotonic()
    output = stage.to_output_directory(scratch.output_path)
    shutil.rmtree(output.path, ignore_errors=True)
    output.path.mkdir(parents=True)
    scratch.stopped_marker.unlink(missing_ok=True)
    _reset_peak_memory()
    inputs = {directory.address: _read_verified_record(directory) for directory in list_input_directories(stage)}
    _verify_sources_unchanged(store, stage)
    loops = start_timing_loops()
    pkgutil.resolve_name(spec.implementation)(stage, output)
    _verify_sources_unchanged(store, stage)

    parts = [inputs.pop(part.address) for part in stage.list_consumed_inputs()]
    lineage = [entry for record in inputs.values() for entry in record.full_lineage]
    lineage += [entry for part in parts for entry in part.lineage]
    hardware = scratch.hardware_path.read_text("utf-8").splitlines() if scratch.hardware_path.exists() else []
    record = Record(
        address=spec.address,
        **compute_file_manifest(output),
        commit=spec.commit,
        versions=_collect_library_versions(parts),
        hardware=sorted({*hardware, *(name for part in parts for name in part.hardware)}),
        finished=get_utc_timestamp(),
        seconds=round(time.monotonic() - started_at, 2),
        peak_memory_mb=_read_peak_memory_mb(),
        **spec.identity.to_record_fields(),
        lineage=deduplicate_lineage(lineage),
    )
    record.write(output)
    for path in (output.record_path, *(output.path / name for name in record.files)):
        flush_to_disk(path)  # a node crash could otherwise leave an empty file under the final name
    sample = _create_sample(spec.resource_request, record, loops, hardware)
    TimingHistory(store).record_sample(spec.resource_request, sample)
    return output


def _create_sample(request: ResourceRequest, record: Record, loops: LoopDuration, hardware: list[str]) -> TimingSample:
    seconds = record.seconds or 0
    if not (hardware and loops.elapsed_seconds):
        # Without a timed loop, count at most the default estimate as loop time, and the rest as import time.
        working_seconds = min(seconds, request.working_seconds)
        loops = LoopDuration(working_seconds, working_seconds)
    return TimingSample(
        default_working_seconds=request.working_seconds,
        default_loading_seconds=request.loading_seconds,
        default_disk_mb=request.disk_mb,
        threads=request.thread_count,
        loop_seconds=loops.extrapolated_seconds,
        setup_seconds=max(0, seconds - loops.elapsed_seconds),
        disk_mb=sum(record.sizes.values()) / 1e6,
        hardware=hardware[-1] if hardware else "",
        is_from_slurm="SLURM_JOB_ID" in os.environ,
    )


def _read_verified_record(directory: ResultDirectory) -> Record:
    record = require_complete_result(directory)
    for name in record.checksums:
        if not is_file_unchanged(directory, record, name):
            path = directory.path / name
            raise UserError(f"{path} has changed since it was made. Restore it, or delete its directory and run again.")
    return record


def _verify_sources_unchanged(store: ResultStore, stage: Stage) -> None:
    for path, digest in ((source.path, source.digest) for source in list_external_sources(stage)):
        if digest and not (path.exists() and compute_fingerprint(path, store.fingerprint_directory).digest == digest):
            raise UserError(f"{path} changed after this job was planned. Run the workflow again.")


def _collect_library_versions(part_records: list[Record]) -> dict[str, str]:
    """Return the library versions in `part_records` or, if there are none, those that this process has imported."""
    imported = {name: str(sys.modules[name].__version__) for name in LIBRARIES if name in sys.modules}
    used = [part.versions for part in part_records] or [{"python": platform.python_version(), **imported}]
    names = dict.fromkeys(name for versions in used for name in versions)
    return {name: " and ".join(sorted({versions[name] for versions in used if name in versions})) for name in names}


def _read_peak_memory_mb() -> int | None:
    status = Path("/proc/self/status")  # getrusage would report the peak of the parent process
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) >> 10 if status.exists() else None


def _reset_peak_memory() -> None:
    with contextlib.suppress(OSError):  # only Linux has this file
        Path("/proc/self/clear_refs").write_text("5")
