"""`vqaflow prune`: deleting the results that no study requires. Files that a user added are never deleted."""

import contextlib
import re
import shutil
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vqaflow.engine.identity import DIGEST_LENGTH
from vqaflow.engine.launch import Launch
from vqaflow.engine.record import Record
from vqaflow.engine.stage import ResultDirectory
from vqaflow.engine.store import ResultStore, inspect_result, is_lock_held
from vqaflow.errors import CorruptFileError
from vqaflow.io.archives import list_files_recursively

ADDRESS_PATTERN = re.compile(rf"[a-z]+/.+-[0-9a-f]{{{DIGEST_LENGTH}}}")


@dataclass(frozen=True)
class PruneCandidate:
    directory: ResultDirectory  # a current or superseded result, or the scratch directory of an unfinished one
    record: Record | None


def find_prune_candidates(
    store: ResultStore, required_addresses: Collection[str], protected_paths: Collection[Path]
) -> tuple[list[PruneCandidate], list[str]]:
    """Return the directories that can be deleted, and a warning for each one that a user's file protects."""
    candidates, warnings, required = [], [], set(required_addresses)
    for launch in Launch.list_in_store(store):
        required.update(launch.read_required_addresses())
    unused = [directory for directory in store.list_result_directories() if directory.address not in required]
    for directory in unused + store.list_superseded_directories():
        record, address, path = _read_original_record(directory), directory.address, directory.path
        if record is None or path in protected_paths or store.is_running(address):
            continue
        if address in required and not isinstance(inspect_result(store.get_result_directory(address)), Record):
            continue  # it is superseded, but its replacement has not finished
        if user_files := set(list_files_recursively(path)) - {directory.record_path.name, *record.files}:
            warnings.append(f"Leaving {store.to_display_path(path)}, which contains your file {min(user_files)}.")
        else:
            candidates.append(PruneCandidate(directory, record))
    for scratch in map(ResultDirectory, sorted(store.scratch_root.glob("*/*"))):
        lock = store.get_file_lock(scratch.address)  # its file exists only if a job created the directory
        if scratch.address not in required and Path(lock.lock_file).exists() and not is_lock_held(lock):
            candidates.append(PruneCandidate(scratch, None))
    return candidates, warnings


def compute_freed_bytes(candidates: list[PruneCandidate]) -> dict[Path, int]:
    """Return the bytes that deleting `candidates` frees, by path. A file with a hard link elsewhere frees none."""
    paths = (candidate.directory.path for candidate in candidates)
    stats_by_path = {path: [file.lstat() for file in path.rglob("*") if file.is_file()] for path in paths}
    link_counts = Counter(stat.st_ino for stats in stats_by_path.values() for stat in stats)
    return {
        path: sum(stat.st_size // stat.st_nlink for stat in stats if link_counts[stat.st_ino] == stat.st_nlink)
        for path, stats in stats_by_path.items()
    }


def delete_result(store: ResultStore, directory: ResultDirectory) -> None:
    """Delete `directory`, and its logs unless it is superseded or a result or scratch directory remains."""
    address = directory.address
    result, scratch = store.get_result_directory(address), store.get_scratch_directory(address)
    with store.get_file_lock(address):
        shutil.rmtree(directory.path)
        if directory.path.is_relative_to(store.superseded_directory):
            with contextlib.suppress(OSError):
                directory.path.parent.rmdir()
                directory.path.parents[1].rmdir()
        elif not (result.path.exists() or scratch.path.exists()):
            shutil.rmtree(store.tensorboard_directory / address, ignore_errors=True)
            store.get_log_path(address).unlink(missing_ok=True)


def delete_stale_launches(store: ResultStore) -> None:
    """Delete the specs and markers that failed workflows have left in `store`."""
    for launch in Launch.list_in_store(store):
        if not launch.is_running():
            launch.clean_up()


def _read_original_record(directory: ResultDirectory) -> Record | None:
    """Return the record in `directory` if a job wrote it at this address, and None for a user's copy or link."""
    if not ADDRESS_PATTERN.fullmatch(directory.address) or directory.path.is_symlink():
        return None
    with contextlib.suppress(FileNotFoundError, CorruptFileError):
        record = Record.read(directory.record_path)
        return record if record.address == directory.address else None
    return None
