"""Safely reading a user's files: plain, gzipped or zipped, and pickles without executing their code."""

import gzip
import io
import os
import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import IO, Any, cast

from vqaflow.errors import UserError, format_list

CORRUPT_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
GZIP_SUFFIXES = (".gz", ".gzip")
OS_METADATA_NAMES = {"__MACOSX", "Thumbs.db", "desktop.ini"}
ALLOWED_PICKLE_GLOBALS = {
    "_codecs.encode",
    "collections.OrderedDict",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy._core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.numeric._frombuffer",
}
PickleGlobalOverrides = Mapping[str, Callable[..., Any]]  # safe replacements for other globals, by qualified name


def is_hidden_or_os_metadata(name: str) -> bool:
    return any(part.startswith(".") or part in OS_METADATA_NAMES for part in name.split("/"))


def list_zip_members(archive: zipfile.ZipFile) -> list[str]:
    names = (entry.filename for entry in archive.infolist() if not entry.is_dir())
    return [name for name in names if not is_hidden_or_os_metadata(name)]


def list_files_recursively(directory: Path) -> list[str]:
    """Return the sorted relative paths of the files below `directory`, except hidden files and OS metadata."""
    names: list[str] = []
    for parent, subdirectories, files in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if not is_hidden_or_os_metadata(name)]
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(directory).parts)
        names += (prefix + name for name in files if not is_hidden_or_os_metadata(name))
    return sorted(names)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except CORRUPT_ARCHIVE_ERRORS as error:
        raise UserError(f"{path} is corrupt or truncated ({error}). Copy or download it again.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def open_binary(path: Path, member_pattern: str = "*") -> Iterator[IO[bytes]]:
    """Open a plain or gzipped file, or the zip member matching `member_pattern`. A wildcard accepts a sole member."""
    with translate_read_errors(path):
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive, archive.open(_select_member(path, archive, member_pattern)) as file:
                yield file
        else:
            with gzip.open(path) if path.suffix.lower() in GZIP_SUFFIXES else path.open("rb") as file:
                yield cast(IO[bytes], file)


@contextmanager
def open_text(path: Path, member_pattern: str = "*") -> Iterator[IO[str]]:
    with open_binary(path, member_pattern) as file:
        yield io.TextIOWrapper(file, encoding="utf-8-sig", newline="")


def load_restricted_pickle(file: IO[bytes], name: object, overrides: PickleGlobalOverrides | None = None) -> Any:
    """Unpickle `file`, allowing only plain values, NumPy arrays and `overrides`. Error messages call it `name`."""
    try:
        return _RestrictedUnpickler(file, overrides or {}).load()
    except (pickle.UnpicklingError, ValueError, TypeError, IndexError) as error:
        raise UserError(f"{name} was not read: {error}. Only numbers, text and arrays are allowed.") from None


def load_pickled_dict(path: Path, overrides: PickleGlobalOverrides | None = None) -> dict[Any, Any]:
    with open_binary(path) as file:
        content = load_restricted_pickle(file, path, overrides)
    if not isinstance(content, dict):
        raise UserError(f"{path} should contain a dictionary, not a {type(content).__name__}.")
    return content


def _select_member(path: Path, archive: zipfile.ZipFile, pattern: str) -> str:
    names = list_zip_members(archive)
    matches = [name for name in names if fnmatch(name.rpartition("/")[2].lower(), pattern.lower())]
    if not matches and len(names) == 1 and "*" in pattern:
        matches = names
    if len(matches) != 1:
        raise UserError(
            f"{path} should contain one file matching {pattern}, but it contains {format_list(names) or 'none'}. "
            "Extract the correct file and use its path instead."
        )
    return matches[0]


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], overrides: PickleGlobalOverrides) -> None:
        super().__init__(file, encoding="latin1")  # latin1 keeps Python 2's arrays intact
        self._overrides = overrides

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if override := self._overrides.get(f"{module}.{name}"):
            return override
        if f"{module}.{name}" not in ALLOWED_PICKLE_GLOBALS:
            raise pickle.UnpicklingError(f"it would run {module}.{name}")
        return super().find_class(module, name)
