"""HDF5 stores for region features and question vectors. Their datasets are contiguous, to be memory-mapped."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import h5py
import numpy as np

from vqaflow.data.ids import are_integer_ids, make_id_sort_key
from vqaflow.errors import UserError
from vqaflow.io.files import FORMAT_VERSION, FORMAT_VERSION_KEY, check_format_version, replace_atomically
from vqaflow.stages.directories import FeatureDirectory
from vqaflow.stages.features import NormaliseFeaturesStage

FLOAT16 = np.dtype("<f2")


class FeatureStore:
    """Reads a store. Image `i` has rows `offsets[i]:offsets[i + 1]` of `features`, `boxes` and optional `classes`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _open_hdf5_store(path) as file:
            ids = file["image_ids"]
            self.image_ids: list[str] = (ids[:].astype(str) if ids.dtype.kind == "i" else ids.asstr()[:]).tolist()
            self.offsets: np.ndarray = file["offsets"][:]
            self.features, self.boxes = _create_memmap(file["features"]), _create_memmap(file["boxes"])
            self.classes = _create_memmap(file["classes"]) if "classes" in file else None

    def get_region_slice(self, image_index: int) -> slice:
        return slice(*self.offsets[image_index : image_index + 2].tolist())


@dataclass(frozen=True)
class ImageFeatureBlock:
    """The regions of one image, whose float16 features are at `byte_offset` in `file` until a store copies them."""

    file: IO[bytes]
    byte_offset: int
    boxes: np.ndarray
    classes: np.ndarray | None
    feature_width: int


class FeatureStoreWriter:
    """Collects images in any order. It spools features to disk, since a contiguous dataset needs its size first."""

    def __init__(self, spool_file: IO[bytes]) -> None:
        self.spool_file = spool_file
        self.blocks: dict[str, ImageFeatureBlock] = {}  # by image id
        self.feature_width = 0

    def add_image(
        self, image_id: str, features: np.ndarray, boxes: np.ndarray, classes: np.ndarray | None = None
    ) -> None:
        """Add an image with `features` (regions × width) and `boxes` (x1, y1, x2, y2 in 0..1 for each region)."""
        self.feature_width = width = self.feature_width or features.shape[-1]
        if features.shape != (len(boxes), width) or not len(boxes) or boxes.shape[1:] != (4,):
            raise UserError(
                f"Image {image_id} has features of shape {features.shape} for {len(boxes)} boxes. "
                f"Each image needs at least one box, and {width} values per box."
            )
        with np.errstate(over="ignore"):
            features = np.ascontiguousarray(features, FLOAT16)
        # An all-ones exponent means infinity or NaN. Testing the bits is much faster than isfinite on float16.
        if (features.view("<u2") & 0x7FFF).max() >= 0x7C00 or not np.isfinite(boxes).all():
            raise UserError(f"Image {image_id} has values that are NaN or beyond ±65,504. Extract it again.")
        boxes = np.clip(boxes, 0, 1).astype(np.float32)
        self.blocks[image_id] = ImageFeatureBlock(self.spool_file, self.spool_file.tell(), boxes, classes, width)
        self.spool_file.write(features.data)


@contextmanager
def open_feature_writer(path: Path) -> Iterator[FeatureStoreWriter]:
    """Yield a writer, and write its images to a store at `path` if the block exits without an exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path.parent) as spool_file:
        writer = FeatureStoreWriter(spool_file)
        yield writer
        write_feature_store(path, writer.blocks)


def open_feature_blocks(path: Path, exit_stack: ExitStack) -> dict[str, ImageFeatureBlock]:
    """Return the blocks of the store at `path` by image id. They are readable until `exit_stack` closes."""
    store, file = FeatureStore(path), exit_stack.enter_context(path.open("rb"))
    all_boxes, all_classes = np.array(store.boxes), None if store.classes is None else np.array(store.classes)
    blocks = {}
    for index, image_id in enumerate(store.image_ids):
        rows = store.get_region_slice(index)
        byte_offset = store.features.offset + rows.start * store.features.strides[0]
        classes = None if all_classes is None else all_classes[rows]
        blocks[image_id] = ImageFeatureBlock(file, byte_offset, all_boxes[rows], classes, store.features.shape[1])
    return blocks


def write_feature_store(path: Path, block_by_image_id: dict[str, ImageFeatureBlock]) -> None:
    """Write the blocks to `path` sorted by image id, so that the file does not depend on their insertion order."""
    if not block_by_image_id:
        raise UserError(f"There is no image to write to {path}. Check the sources.")
    image_ids = sorted(block_by_image_id, key=make_id_sort_key)
    blocks = [block_by_image_id[image_id] for image_id in image_ids]
    width, *other_widths = sorted({block.feature_width for block in blocks})
    if other_widths:
        raise UserError(f"Some images have {width} values per region and others {other_widths[0]}. Use one width.")
    offsets = np.cumsum([0, *(len(block.boxes) for block in blocks)])
    with _create_hdf5_store(path, offsets[-1] * (width * FLOAT16.itemsize + 16)) as file:
        file["image_ids"] = np.array(image_ids, np.int64 if are_integer_ids(image_ids) else h5py.string_dtype())
        file["offsets"] = offsets
        file["boxes"] = np.concatenate([block.boxes for block in blocks])
        if classes := [block.classes for block in blocks if block.classes is not None]:
            file["classes"] = np.concatenate(classes).astype(np.int32)
        features = file.create_dataset("features", (offsets[-1], width), FLOAT16, fill_time="never")
        for block, start, end in zip(blocks, offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
            block.file.seek(block.byte_offset)
            content = block.file.read((end - start) * width * FLOAT16.itemsize)
            features[start:end] = np.frombuffer(content, FLOAT16).reshape(-1, width)


def write_l2_normalised_store(stage: NormaliseFeaturesStage, output: FeatureDirectory) -> None:
    source = FeatureStore(stage.features.store)
    with open_feature_writer(output.store) as writer:
        for index, image_id in enumerate(source.image_ids):
            rows = source.get_region_slice(index)
            classes = None if source.classes is None else source.classes[rows]
            writer.add_image(image_id, scale_to_unit_norm(source.features[rows]), source.boxes[rows], classes)


def scale_to_unit_norm(features: np.ndarray) -> np.ndarray:
    features = features.astype(np.float32)
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


@contextmanager
def create_sentence_store(path: Path, question_ids: list[str], rows: np.ndarray, width: int) -> Iterator[h5py.Dataset]:
    """Yield a new store's `vectors` dataset, in which the caller writes `question_ids[i]`'s vector to row `rows[i]`."""
    vector_count = rows.max() + 1
    with _create_hdf5_store(path, vector_count * width * FLOAT16.itemsize + 64 * len(rows)) as file:
        file["question_ids"] = np.array(question_ids, h5py.string_dtype())
        file["rows"] = rows
        yield file.create_dataset("vectors", (vector_count, width), FLOAT16)


def read_sentence_vectors(path: Path, question_ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the memory-mapped vectors of the store at `path`, and the row index of each of `question_ids`."""
    with _open_hdf5_store(path) as file:
        row_by_id = dict(zip(file["question_ids"].asstr()[:], file["rows"][:].tolist(), strict=True))
        return _create_memmap(file["vectors"]), np.array([row_by_id[question_id] for question_id in question_ids])


@contextmanager
def _open_hdf5_store(path: Path) -> Iterator[h5py.File]:
    # A finished file never changes, and HDF5's file locks fail on NFS under many readers.
    with h5py.File(path, "r", locking=False) as file:
        check_format_version(path, file.attrs.get(FORMAT_VERSION_KEY))
        yield file


@contextmanager
def _create_hdf5_store(path: Path, estimated_bytes: int) -> Iterator[h5py.File]:
    # HDF5 can crash the process on a full disk, so check the free space first.
    if shutil.disk_usage(path.parent).free < 1.01 * estimated_bytes + 2**16:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))
    alignment = {"alignment_threshold": 1, "alignment_interval": 4096}
    with replace_atomically(path) as temporary_path, h5py.File(temporary_path, "w", locking=False, **alignment) as file:
        file.attrs[FORMAT_VERSION_KEY] = FORMAT_VERSION
        yield file


def _create_memmap(dataset: h5py.Dataset) -> np.memmap:
    return np.memmap(dataset.file.filename, dataset.dtype, "r", dataset.id.get_offset(), dataset.shape)
