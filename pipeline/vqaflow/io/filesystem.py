"""File system helpers: missing directories, hard links and support for file locks."""

import errno
import fcntl
import os
import shutil
import tempfile
from functools import cache
from pathlib import Path

__identity__ = False

LOCK_UNSUPPORTED_ERRNOS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
FILE_LOCKING_FIX = "Set results_dir to a path on another file system, or mount this one with locks (Lustre: -o flock)."


def find_existing_ancestor(directory: Path) -> Path:
    """Return `directory` if it exists, or else its nearest existing ancestor."""
    directory = directory.absolute()
    return next(path for path in (directory, *directory.parents) if path.exists())


def link_or_copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links, or the file is another user's
        shutil.copyfile(source, target)


@cache
def find_file_locking_error(directory: Path) -> str | None:
    """Return an error message if the file system of `directory` does not support `flock`, or else None."""
    # filelock would fall back to a marker file, which no other machine removes if a job is killed: a retry would hang.
    try:
        with tempfile.TemporaryFile(dir=find_existing_ancestor(directory), prefix=".") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in LOCK_UNSUPPORTED_ERRNOS:  # any other error is reported by the code that writes there
            return f"The file system of {directory} cannot lock files ({error.strerror}). {FILE_LOCKING_FIX}"
    return None
