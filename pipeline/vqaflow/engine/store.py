"""The layout of a results directory, and the integrity of each result in it."""

import contextlib
import os
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from vqaflow.engine.record import Record
from vqaflow.engine.stage import ExternalSource, ResultDirectory, ScratchDirectory, Stage, iter_stage_inputs
from vqaflow.errors import CorruptFileError, UserError
from vqaflow.io.archives import list_files_recursively
from vqaflow.io.files import read_json, write_json
from vqaflow.io.filesystem import find_file_locking_error
from vqaflow.io.fingerprints import hash_file, hash_json

STORE_DIRECTORY_NAME = "store"
UNREADABLE_MESSAGE = "cannot be read"
MAX_CHECKSUM_BYTES = 2**30  # a larger file is verified only by its size


@dataclass(frozen=True)
class Corruption:
    path: Path
    message: str

    def __str__(self) -> str:
        return f"{self.path} {self.message}"


@dataclass(frozen=True)
class PinStore:
    """A key-value store for the external facts that keep identities stable. Pins are never pruned."""

    directory: Path

    def get(self, key: str) -> dict[str, Any] | None:
        path = self.directory / f"{key}.json"
        return read_json(path) if path.exists() else None

    def set(self, key: str, value: dict[str, Any]) -> None:
        if self.get(key) != value:
            with contextlib.suppress(OSError):  # another user's read-only results must remain viewable
                write_json(self.directory / f"{key}.json", value)

    def pin_sources(self, finished_stage: Stage) -> None:
        """Record the identities of the external sources of `finished_stage`, so that the user may delete them."""
        for source in iter_stage_inputs(finished_stage):
            if isinstance(source, ExternalSource) and source.digest and not source.optional:
                for key in self._get_source_keys(source.configured_path):
                    self.set(key, {"identity": source.identity, "size": source.size, "files": source.files})
                    self.set(f"{key}-{finished_stage.unit}", {"read": True})

    def find_pinned_source(self, configured_path: Path) -> ExternalSource | None:
        pin = next(filter(None, map(self.get, self._get_source_keys(configured_path))), None)
        return ExternalSource(path=configured_path, configured_path=configured_path, **pin) if pin else None

    def has_unit_read_source(self, unit: str | None, configured_path: Path) -> bool:
        """Return whether a finished stage of `unit` pinned the external source at `configured_path`."""
        return any(self.get(f"{key}-{unit}") for key in self._get_source_keys(configured_path))

    def _get_source_keys(self, path: Path) -> list[str]:
        """Return two keys for `path`: relative, for data that moves with the store, and absolute, for other data."""
        return [f"sources/{hash_json(text)[:16]}" for text in (os.path.relpath(path, self.directory), str(path))]


class ResultStore:
    def __init__(self, results_directory: Path) -> None:
        self.display_root = results_directory  # possibly relative; used in messages and by Snakemake
        self.directory = results_directory.absolute() / STORE_DIRECTORY_NAME
        self.fingerprint_directory = self.directory / "_fingerprints"
        self.pins = PinStore(self.directory / "_pins")
        self.snapshot_directory = self.directory / "_code"
        self.studies_directory = self.directory / "_studies"
        self.launches_directory = self.directory / "_jobs"
        self.scratch_root = self.directory / "_work"
        self.superseded_directory = self.directory / "_earlier"
        self.timings_directory = self.directory / "_timings"
        self.tensorboard_directory = self.directory / "_tensorboard"

    def get_result_directory(self, address: str) -> ResultDirectory:
        return ResultDirectory(self.directory / address)

    def get_scratch_directory(self, address: str) -> ScratchDirectory:
        return ScratchDirectory(self.scratch_root / address)

    def get_log_path(self, address: str) -> Path:
        return self.directory / "_logs" / f"{address}.log"

    def to_display_path(self, path: Path) -> Path:
        """Return the absolute `path` rebased onto `display_root`, the results directory as configured."""
        return self.display_root / path.relative_to(self.directory.parent)

    def refresh_nfs_cache(self, paths: Iterable[Path]) -> None:
        """Make the files that other nodes have created at `paths` visible on this node."""
        # NFS caches a failed lookup for up to a minute (lookupcache, acdirmax), until the directory is read again.
        directories = {parent for path in paths for parent in path.parents if parent.is_relative_to(self.directory)}
        for directory in sorted(directories):  # parents first
            with contextlib.suppress(OSError):
                list(directory.iterdir())

    def list_result_directories(self) -> list[ResultDirectory]:
        """Return every directory whose path has the form of an address, whether or not it contains a result."""
        return [ResultDirectory(path) for path in sorted(self.directory.glob("[!_]*/*")) if path.is_dir()]

    def list_superseded_directories(self) -> list[ResultDirectory]:
        return [ResultDirectory(path) for path in sorted(self.superseded_directory.glob("*/*/*")) if path.is_dir()]

    def move_to_superseded(self, directory: ResultDirectory) -> None:
        """Free the address of `directory` for a rebuild. The superseded result is retained until it is pruned."""
        if directory.path.exists():
            destination = self.superseded_directory / generate_unique_name() / directory.address
            destination.parent.mkdir(parents=True)
            directory.path.rename(destination)

    def commit_result(self, output: ResultDirectory, destination: ResultDirectory) -> None:
        """Rename the finished `output` to `destination`, superseding a corrupt or outdated result there."""
        self.move_to_superseded(destination)
        destination.path.parent.mkdir(exist_ok=True)
        output.path.rename(destination.path)

    def get_file_lock(self, name: str) -> BaseFileLock:
        """Return the lock called `name`. A job locks its result's address, so that no other job builds it too."""
        if message := find_file_locking_error(self.directory):
            raise UserError(message)
        return FileLock(self.directory / "_locks" / f"{name}.lock")

    def is_running(self, address: str) -> bool:
        return self.get_scratch_directory(address).path.exists() and is_lock_held(self.get_file_lock(address))


def inspect_result(directory: ResultDirectory) -> Record | Corruption | None:
    """Return the record of a complete result, the first defect of a corrupt one, or None if it has no files."""
    if not directory.record_path.exists():
        return Corruption(directory.record_path, "is missing") if list_files_recursively(directory.path) else None
    try:
        record = Record.read(directory.record_path)
    except CorruptFileError:
        return Corruption(directory.record_path, UNREADABLE_MESSAGE)
    sizes = {}
    for name in record.files:
        with contextlib.suppress(FileNotFoundError):
            sizes[name] = (directory.path / name).stat().st_size
    if not sizes:
        return None
    for name in record.files:
        if name not in sizes:
            return Corruption(directory.path / name, "is missing")
        if name in record.sizes and sizes[name] != record.sizes[name]:
            return Corruption(directory.path / name, f"has {sizes[name]:,} bytes, not {record.sizes[name]:,}")
        if not record.sizes and not sizes[name]:  # the only check that a record without sizes allows
            return Corruption(directory.path / name, "is empty")
    return record


def require_complete_result(directory: ResultDirectory) -> Record:
    if not isinstance(state := inspect_result(directory), Record):
        raise UserError(f"{state or Corruption(directory.path, 'is missing')}. Run the workflow again.")
    return state


def is_file_unchanged(directory: ResultDirectory, record: Record, name: str) -> bool:
    """Return whether the file `name` has its checksum in `record`. Above `MAX_CHECKSUM_BYTES`, always return True."""
    return record.sizes[name] > MAX_CHECKSUM_BYTES or hash_file(directory.path / name) == record.checksums[name]


def is_lock_held(lock: BaseFileLock) -> bool:
    try:
        with lock.acquire(blocking=False):
            return False
    except Timeout:
        return True


def generate_unique_name() -> str:
    """Return the local date and time with a random suffix, so that names sort chronologically."""
    return f"{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:6]}"
