"""Atomic file writes, format versions, and the escaping of CSV cells that a spreadsheet would run as formulas."""

import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vqaflow.errors import CorruptFileError, UserError, build_corruption_error

FORMAT_VERSION_KEY = "vqaflow_format"
FORMAT_VERSION = 1
FORMULA_PATTERN = re.compile(r"'*\s*[=+\-@]")  # includes leading apostrophes, so that escaping is reversible
NEGATIVE_NUMBER_PATTERN = re.compile(r"-\d+(\.\d+)?")


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def check_format_version(path: Path, version: int | str | bytes | None, max_version: int = FORMAT_VERSION) -> None:
    if version is None:
        raise CorruptFileError(f"{path} was not written by vqaflow: it has no format version.")
    if int(version) > max_version:
        raise UserError(f"{path} has format {int(version)}, which is newer than this vqaflow. Upgrade it.")


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Mapping[str, Any], version: int = FORMAT_VERSION) -> None:
    write_text(path, json.dumps({FORMAT_VERSION_KEY: version, **content}, indent=1) + "\n")


def read_json(path: Path, max_version: int = FORMAT_VERSION) -> Any:
    """Return the JSON object in `path` without its format version, which must not exceed `max_version`."""
    try:
        content = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise build_corruption_error(path) from None
    check_format_version(path, content.pop(FORMAT_VERSION_KEY, None), max_version)
    return content


def get_file_version(path: Path) -> tuple[int, int] | None:
    """Return a value that changes whenever `path` is replaced, or None if `path` does not exist."""
    try:
        stat = path.stat()
    except FileNotFoundError:
        return None
    return stat.st_ino, stat.st_mtime_ns


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula in a CSV cell."""
    return f"'{text}" if FORMULA_PATTERN.match(text) and not NEGATIVE_NUMBER_PATTERN.fullmatch(text) else text


def unescape_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and FORMULA_PATTERN.match(text) else text
