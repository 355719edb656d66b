"""Content digests of files and directories, cached by each file's size and timestamps."""

import contextlib
import gzip
import hashlib
import json
import posixpath
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from vqaflow.errors import CorruptFileError
from vqaflow.io import archives
from vqaflow.io.files import read_json, write_json
from vqaflow.io.progress import create_progress_bar

MAX_MEMBER_DIGEST_COUNT = 20  # an archive with more members is only ever read as a whole

FileListing = dict[str, tuple[int, int]]  # each file's size and CRC-32, which a zip provides without decompression


def hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Fingerprint:
    path: Path
    digest: str  # of the bytes on disk
    file_count: int  # within the directory or the archive
    unpacked_bytes: int
    unpacked_digest: str  # equal for an archive and for its extracted content
    digest_by_member: dict[str, str]  # the `unpacked_digest` of each member of a small archive, by base name


def compute_fingerprint(path: Path, cache_directory: Path) -> Fingerprint:
    """Return the digests and size of the file, archive or directory `path`, rehashing only files that changed."""
    path = path.resolve()
    entries = _load_cache_entries(path, cache_directory)
    if entry := entries.get(""):
        return Fingerprint(path, entry["sha256"], entry["files"], entry["size"], entry["unpacked"], entry["members"])
    file_count, size = (sum(entry[key] for entry in entries.values()) for key in ("files", "size"))
    digest = hash_json({name: entry["sha256"] for name, entry in entries.items()})
    unpacked_digest = _hash_listing({name: entry["own"] for name, entry in entries.items()})
    return Fingerprint(path, digest, file_count, size, unpacked_digest, {})


def list_sizes_and_checksums(path: Path, cache_directory: Path) -> FileListing:
    """Return the size and CRC-32 of each file in `path`, which is a directory or a zip."""
    if path.is_dir():
        return {name: entry["own"] for name, entry in _load_cache_entries(path.resolve(), cache_directory).items()}
    with archives.translate_read_errors(path):
        return _list_zip_contents(path)


def _load_cache_entries(path: Path, cache_directory: Path) -> dict[str, dict[str, Any]]:
    """Return an up-to-date cache entry for each file in `path`, by relative path. The key of `path` itself is ""."""
    cache_path = cache_directory / f"{hash_json(str(path))[:16]}.json"
    cached, entries = {}, {}
    with contextlib.suppress(FileNotFoundError, CorruptFileError):
        cached = read_json(cache_path)["files"]
    names = archives.list_files_recursively(path) if path.is_dir() else [""]
    with create_progress_bar(f"Hashing {path.name}", len(names), "file", delay_seconds=2) as progress_bar:
        for name in names:
            entries[name] = _refresh_cache_entry(path / name, cached.get(name))
            progress_bar.update()
    if entries != cached:
        with contextlib.suppress(OSError):  # read-only results only cost the time to hash again
            write_json(cache_path, {"files": entries})
    return entries


def _refresh_cache_entry(path: Path, cached_entry: dict[str, Any] | None) -> dict[str, Any]:
    stat = path.stat()
    signature = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"  # with ctime, since a copy can preserve mtime
    if cached_entry and cached_entry["seen"] == signature and "own" in cached_entry:
        return cached_entry
    hasher = hashlib.sha256()
    with path.open("rb") as file:
        size_and_crc = _compute_size_and_crc(file, hasher)
    with archives.translate_read_errors(path):
        contents = _list_archive_contents(path)
    listing = {path.name: size_and_crc} if contents is None else contents
    members = contents if contents and len(contents) <= MAX_MEMBER_DIGEST_COUNT else {}
    return {
        "seen": signature,
        "sha256": hasher.hexdigest(),
        "own": list(size_and_crc),
        "files": len(listing),
        "size": sum(size for size, _ in listing.values()),
        "unpacked": _hash_listing(listing),
        "members": {posixpath.basename(name): _hash_listing({name: members[name]}) for name in members},
    }


def _list_archive_contents(path: Path) -> FileListing | None:
    """Return the size and CRC-32 of each member of `path`, or None if `path` is not an archive."""
    file_name = path.name.lower()
    if file_name.endswith(".zip"):
        return _list_zip_contents(path)
    if file_name.endswith((".tar", ".tar.gz")):
        with tarfile.open(path, "r|*") as tar:
            files = ((str(PurePosixPath(member.name)), tar.extractfile(member)) for member in tar if member.isfile())
            visible_files = ((name, file) for name, file in files if not archives.is_hidden_or_os_metadata(name))
            return {name: _compute_size_and_crc(file) for name, file in visible_files if file}
    if file_name.endswith(".gz"):
        with gzip.open(path) as content:
            return {path.stem: _compute_size_and_crc(content)}
    return None


def _list_zip_contents(path: Path) -> FileListing:
    with zipfile.ZipFile(path) as archive:
        entries = map(archive.getinfo, archives.list_zip_members(archive))
        return {entry.filename: (entry.file_size, entry.CRC) for entry in entries}


def _compute_size_and_crc(file: IO[bytes] | gzip.GzipFile, hasher: Any = None) -> tuple[int, int]:
    size = checksum = 0
    while block := file.read(2**20):
        size, checksum = size + len(block), zlib.crc32(block, checksum)
        if hasher:
            hasher.update(block)
    return size, checksum


def _hash_listing(listing: FileListing) -> str:
    """Return a digest of `listing` that ignores the common parent directory of its files, as image ids do."""
    parent = posixpath.commonpath([posixpath.dirname(name) for name in listing]) if listing else ""
    return hash_json({name.removeprefix(parent).lstrip("/"): value for name, value in listing.items()})[:32]
