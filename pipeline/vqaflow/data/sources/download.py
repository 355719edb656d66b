"""The stages that download or copy an input file. A download gets its final name only after verification."""

import hashlib
import logging
import shutil
import time
import zipfile
from pathlib import Path, PurePosixPath

import requests

from vqaflow.engine.stage import ResultDirectory
from vqaflow.errors import UserError, mark_as_message
from vqaflow.io.archives import CORRUPT_ARCHIVE_ERRORS
from vqaflow.io.files import write_text
from vqaflow.io.fingerprints import hash_file
from vqaflow.io.progress import create_progress_bar
from vqaflow.stages.data import DownloadStage, FreezeFileStage

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (1, 2, 4, 8)  # between consecutive attempts that receive no new bytes
DOWNLOAD_TIMEOUT_SECONDS = 60


class DownloadError(Exception):
    """The download from one URL failed permanently."""


class RemoteFileNotFoundError(DownloadError):
    """The server responded with a client error, such as HTTP 404."""


def download_from_mirrors(stage: DownloadStage, output: ResultDirectory) -> None:
    """Download `stage.path` from the first of `stage.hosts` that serves a valid copy, and link it from `output`."""
    target = stage.path
    target.parent.mkdir(parents=True, exist_ok=True)
    log.info("Downloading %.0f MB to %s", stage.size / 1e6, target)
    errors = []
    for index, host in enumerate(stage.hosts):
        # Each host has its own partial file, because mirrors may serve different bytes.
        partial_path = target.with_name(f".{target.name}.{index}.part")
        try:
            download_with_retries(host + target.name, partial_path)
            digest = _verify_download(partial_path, stage)
        except DownloadError as error:
            errors.append(mark_as_message(f"  {host}{target.name}: {error}"))
            continue
        if not stage.sha256:
            write_text(stage.checksum_path, digest)
        partial_path.replace(target)
        for stale_path in target.parent.glob(f".{target.name}.*.part"):
            stale_path.unlink()
        # With a symlink, deleting the file also invalidates this result.
        (output.path / target.name).symlink_to(target)
        return
    fix = stage.advice or mark_as_message(f"Run again to resume, or put the file in {target.parent} yourself.")
    raise UserError("\n".join([f"{target.name} could not be downloaded:", *errors, fix]))


def copy_user_file(stage: FreezeFileStage, output: ResultDirectory) -> None:
    """Copy `stage.file`, a data file that user-defined code reads, to `output`, where later edits do not affect it."""
    shutil.copyfile(stage.file.path, output.path / stage.name)


def download_with_retries(url: str, path: Path) -> None:
    """Download `url` to `path`, resuming at the end of the existing file, also after each dropped connection."""
    delays, max_size = list(RETRY_DELAYS_SECONDS), _get_file_size(path)
    while True:
        try:
            return _resume_download(url, path)
        except requests.RequestException as error:
            if (size := _get_file_size(path)) > max_size:
                delays, max_size = list(RETRY_DELAYS_SECONDS), size
            elif delays:
                time.sleep(delays.pop(0))
            else:
                raise DownloadError(f"no response, or the connection keeps dropping ({type(error).__name__})") from None
            log.info("Retrying %s from byte %d", url, size)


def _resume_download(url: str, path: Path) -> None:
    headers = {"Range": f"bytes={_get_file_size(path)}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
        if response.status_code == 416:  # Range Not Satisfiable: the file is already complete
            return
        if 400 <= response.status_code < 500 and response.status_code != 429:
            raise RemoteFileNotFoundError(f"HTTP {response.status_code}")
        response.raise_for_status()
        if "html" in response.headers.get("Content-Type", ""):
            raise DownloadError("the response is a web page")
        offset = _get_file_size(path) if response.status_code == 206 else 0
        name, total = url.rpartition("/")[2], offset + int(response.headers.get("Content-Length", 0))
        with path.open("ab" if offset else "wb") as file, create_progress_bar(name, total, "B", offset) as progress_bar:
            for chunk in response.iter_content(2**16):
                progress_bar.update(file.write(chunk))


def _verify_download(path: Path, stage: DownloadStage) -> str:
    """Return the SHA-256 of `path`. If the file fails the checks of `stage`, delete it and raise a DownloadError."""
    digest, error = hash_file(path), None
    if stage.sha256 and digest not in stage.sha256:
        error = mark_as_message(f"its SHA-256 is {digest}, not {stage.sha256[0]}")
    elif stage.git_blob and _hash_git_blob(path.read_bytes()) != stage.git_blob:
        error = mark_as_message(f"it is not git blob {stage.git_blob}")
    elif stage.path.suffix == ".zip":
        error = _find_zip_error(path, check_crc=not stage.sha256)
    if error:
        path.unlink()
        raise DownloadError(error)
    return digest


def _hash_git_blob(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def _find_zip_error(path: Path, check_crc: bool) -> str | None:
    """Return why the zip archive at `path` is corrupt or unsafe, or None. `check_crc` also reads every member."""
    try:
        with zipfile.ZipFile(path) as archive:
            # vqaflow never extracts an archive, but the user might.
            for name in archive.namelist():
                member = PurePosixPath(name.replace("\\", "/"))
                if member.is_absolute() or ".." in member.parts:
                    return mark_as_message(f"its member {name} points outside the extraction directory")
            return mark_as_message("a member is corrupt") if check_crc and archive.testzip() else None
    except CORRUPT_ARCHIVE_ERRORS:
        return mark_as_message("it is not a complete zip archive")


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
