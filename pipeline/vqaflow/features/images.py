"""Loading images by id from directories and zip files."""

import io
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from vqaflow.data.ids import make_id_sort_key
from vqaflow.errors import UserError, mark_as_message
from vqaflow.features.image_signatures import assign_image_ids, compute_image_signature
from vqaflow.io.archives import CORRUPT_ARCHIVE_ERRORS, list_files_recursively, list_zip_members, translate_read_errors

IMAGE_DECODE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError, *CORRUPT_ARCHIVE_ERRORS)


class ImageCollection:
    def __init__(self, source_paths: list[Path]) -> None:
        self.path_by_id: dict[str, str] = {}
        self.reader_by_id: dict[str, Callable[[], bytes]] = {}
        for source_path in source_paths:
            readers = _create_readers_by_file_name(source_path)
            if not (id_by_file_name := assign_image_ids(readers)):
                raise UserError(f"{source_path} holds no image. Name a directory or a zip of images.")
            for file_name, image_id in id_by_file_name.items():
                path = str(source_path / file_name)
                if image_id in self.path_by_id:
                    raise UserError(f"{self.path_by_id[image_id]} and {path} are both image {image_id}. Keep one.")
                self.path_by_id[image_id], self.reader_by_id[image_id] = path, readers[file_name]
        self.image_ids = sorted(self.path_by_id, key=make_id_sort_key)

    def load_image(self, image_id: str, expected_signature: str | None = None) -> Image.Image:
        """Return image `image_id` as RGB. Raise `UserError` if its file does not match `expected_signature`."""
        path = self.path_by_id[image_id]

        def read_verified_bytes() -> bytes:
            content = self.reader_by_id[image_id]()
            # The features of a modified file would be stored under its outdated signature.
            if expected_signature and compute_image_signature(image_id, content) != expected_signature:
                raise UserError(f"{path} changed after this job was planned. Run the workflow again.")
            return content

        return _decode_image(read_verified_bytes, mark_as_message(f"Image {image_id} ({path})"))


def load_image_file(path: Path) -> Image.Image:
    return _decode_image(path.read_bytes, str(path))


def convert_to_oriented_rgb(image: Image.Image) -> Image.Image:
    """Return `image` as 8-bit RGB, with its EXIF orientation applied and its transparent areas white."""
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8 instead of scaling them
        image = Image.fromarray(np.round(np.clip(np.asarray(image) / 257, 0, 255)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _decode_image(read_bytes: Callable[[], bytes], description: str) -> Image.Image:
    try:
        return convert_to_oriented_rgb(Image.open(io.BytesIO(read_bytes())))
    except IMAGE_DECODE_ERRORS as error:
        cause = mark_as_message("it is not an image") if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"{description} cannot be read: {cause}. Replace or remove it.") from None


def _create_readers_by_file_name(source_path: Path) -> dict[str, Callable[[], bytes]]:
    if source_path.is_dir():
        return {name: (source_path / name).read_bytes for name in list_files_recursively(source_path)}
    with translate_read_errors(source_path):
        archive = zipfile.ZipFile(source_path)
    return {name: partial(archive.read, name) for name in list_zip_members(archive)}
