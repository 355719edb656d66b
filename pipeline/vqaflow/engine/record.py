"""The record that is stored with each result: its identity, its files and its provenance."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vqaflow.engine.stage import ResultDirectory
from vqaflow.engine.version_lock import DigestsByUnit
from vqaflow.errors import build_corruption_error
from vqaflow.io.archives import list_files_recursively
from vqaflow.io.files import read_json, write_json
from vqaflow.io.fingerprints import hash_file, hash_json

RECORD_FORMAT_VERSION = 2


@dataclass(frozen=True)
class LineageEntry:
    """One build of a result. Builds with the same config digest may differ in code, hardware and content."""

    address: str
    recipe: str
    content: str
    code: DigestsByUnit
    hardware: list[str]
    versions: dict[str, str]
    kept: list[str]


@dataclass(frozen=True, kw_only=True)
class Record:
    address: str
    files: list[str]
    commit: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    finished: str
    seconds: float | None = None
    peak_memory_mb: int | None = None
    settings: dict[str, Any]
    inputs: dict[str, Any]
    code: DigestsByUnit
    # A stored record may lack the following fields.
    recipe: str = ""  # the config digest of the identity
    content: str = ""  # a digest of all files except the directory's `metadata_paths`
    sizes: dict[str, int] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    hardware: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)  # one note for each time that `vqaflow keep` reused the result
    lineage: list[LineageEntry] = field(default_factory=list)  # the transitive inputs

    @classmethod
    def read(cls, path: Path) -> "Record":
        content = read_json(path, RECORD_FORMAT_VERSION)
        try:
            return cls(**content | {"lineage": [LineageEntry(**entry) for entry in content.get("lineage", [])]})
        except (KeyError, TypeError):
            raise build_corruption_error(path) from None

    def write(self, directory: ResultDirectory) -> None:
        write_json(directory.record_path, asdict(self), RECORD_FORMAT_VERSION)

    @property
    def lineage_entry(self) -> LineageEntry:
        return LineageEntry(self.address, self.recipe, self.content, self.code, self.hardware, self.versions, self.kept)

    @property
    def full_lineage(self) -> list[LineageEntry]:
        return [*self.lineage, self.lineage_entry]

    def is_derived_from(self, other: "Record") -> bool:
        return any((entry.recipe, entry.content) == (other.recipe, other.content) for entry in self.lineage)


def compute_file_manifest(directory: ResultDirectory, file_names: list[str] | None = None) -> dict[str, Any]:
    """Return the `Record` fields that describe `file_names` (default: all files) in `directory`."""
    file_names = list_files_recursively(directory.path) if file_names is None else file_names
    checksums = {name: hash_file(directory.path / name) for name in file_names}
    content = {name: checksums[name] for name in file_names if directory.path / name not in directory.metadata_paths}
    sizes = {name: (directory.path / name).stat().st_size for name in file_names}
    return {"files": file_names, "sizes": sizes, "checksums": checksums, "content": hash_json(content)[:16]}


def deduplicate_lineage(entries: Iterable[LineageEntry]) -> list[LineageEntry]:
    """Return one of `entries` per pair of address and content digest, so an address may still repeat."""
    return list({(entry.address, entry.content): entry for entry in entries}.values())


def get_utc_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
