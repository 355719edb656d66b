"""The ids of the images in a source, and their signatures, which identify images with reusable features."""

import posixpath
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from vqaflow.data.ids import IMAGE_SUFFIXES, parse_image_id
from vqaflow.io import fingerprints


def assign_image_ids(file_names: Iterable[str]) -> dict[str, str]:
    """Return the id of each image in `file_names`, ignoring their common directory so that zipping changes no id."""
    image_names = [name for name in file_names if _is_image_file(name)]
    root = posixpath.commonpath([posixpath.dirname(name) for name in image_names]) if image_names else ""
    return {name: parse_image_id(name.removeprefix(root).lstrip("/")) for name in image_names}


def read_image_signatures(source_paths: Iterable[Path], fingerprint_directory: Path) -> dict[str, str]:
    """Return the signature (id, size and CRC-32) of each image in `source_paths`, by image id."""
    signatures: dict[str, str] = {}
    for path in source_paths:
        listing = fingerprints.list_sizes_and_checksums(path, fingerprint_directory)
        for file_name, image_id in assign_image_ids(listing).items():
            signatures[image_id] = _format_signature(image_id, *listing[file_name])
    return signatures


def compute_image_signature(image_id: str, content: bytes) -> str:
    return _format_signature(image_id, len(content), zlib.crc32(content))


def _format_signature(image_id: str, size_bytes: int, checksum: int) -> str:
    return f"{image_id}:{size_bytes}:{checksum:08x}"


def _is_image_file(file_name: str) -> bool:
    """Return whether `file_name` has an image extension, or has no extension and is not README or LICENSE."""
    path = PurePosixPath(file_name)
    return path.suffix.lower() in IMAGE_SUFFIXES or not (path.suffix or path.name.upper() in {"README", "LICENSE"})
