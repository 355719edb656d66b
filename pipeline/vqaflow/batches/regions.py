"""Gathering the regions of a batch from a feature store, which is kept in GPU memory if it fits."""

import itertools
import warnings
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from vqaflow.data.ids import ImageIdIndex
from vqaflow.errors import build_corruption_error, mark_as_message
from vqaflow.features.store import FeatureStore
from vqaflow.io.parquet import factorize_column
from vqaflow.models.batch import RaggedLayout, Regions, concatenate_ranges, to_device
from vqaflow.stages.directories import FeatureDirectory

MAX_GPU_MEMORY_FRACTION = 0.6  # the largest fraction of free GPU memory that a store's features may occupy
CONVERSION_ROW_COUNT = 128  # rows per dtype conversion, few enough to stay in the CPU cache
READ_BUFFER_BYTES = 2**26


class RegionSource:
    """Provides regions on `device`. Image `i` has rows `offsets[i]:offsets[i + 1]` of `features` and `boxes`."""

    def __init__(
        self, features: Tensor, boxes: Tensor, offsets: np.ndarray, image_ids: list[str] | None, device: torch.device
    ) -> None:
        self.features, self.boxes = features, boxes
        self.offsets, self.image_ids, self.device = offsets, image_ids, device

    @classmethod
    def from_directory(cls, directory: FeatureDirectory | None, device: torch.device) -> RegionSource:
        """Load the whole store in `directory`, cached. If it is None, give all images one constant dummy region."""
        if directory is None:
            features, boxes = torch.ones(1, 1), torch.tensor([[0.0, 0, 1, 1]])
            return cls(features.to(device), boxes.to(device), np.arange(2), None, device)
        status = directory.store.stat()
        return _load_region_source(directory.store, (status.st_ino, status.st_mtime_ns), device)

    @classmethod
    def open(cls, path: Path, device: torch.device) -> RegionSource:
        """Memory-map the store at `path`, to read a few images on demand."""
        store = FeatureStore(path)
        with warnings.catch_warnings(action="ignore"):  # torch warns about every read-only array
            features, boxes = torch.from_numpy(store.features), torch.from_numpy(store.boxes)
        return cls(features, boxes, store.offsets, store.image_ids, device)

    @cached_property
    def image_index(self) -> ImageIdIndex:
        return ImageIdIndex(self.image_ids or [])

    def find_image_indices(self, image_ids: pa.ChunkedArray) -> np.ndarray:
        """Return the index of each of `image_ids` in this source. Raise `UserError` if an image is missing."""
        codes, unique_ids = factorize_column(image_ids)
        if self.image_ids is None:
            return np.zeros_like(codes)
        suggested_fix = mark_as_message(" If they are there, use --forcerun extract.")
        return np.array(self.image_index.require_indices(unique_ids, "features", suggested_fix))[codes]

    def gather_regions(self, image_indices: np.ndarray, dtype: torch.dtype, deduplicate: bool = False) -> Regions:
        """Return the regions of `image_indices`. With `deduplicate`, a repeated image is copied and projected once."""
        images, inverse = np.unique(image_indices, return_inverse=True) if deduplicate else (image_indices, None)
        starts = self.offsets[images]
        counts = self.offsets[images + 1] - starts
        store_rows = to_device(concatenate_ranges(starts, counts), self.features.device)
        features, boxes = self._gather_features(store_rows, dtype), self._gather_to_device(self.boxes, store_rows)
        if inverse is None:
            return Regions(features, boxes, RaggedLayout(counts, self.device))
        batch_rows = concatenate_ranges((np.cumsum(counts) - counts)[inverse], counts[inverse])
        return Regions(features, boxes, RaggedLayout(counts[inverse], self.device), to_device(batch_rows, self.device))

    def _gather_features(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        if self.device.type == "cuda":
            return self._gather_to_device(self.features, rows).to(dtype)
        # On a CPU, conversions to and from float32 are vectorised, but float16 to bfloat16 is not.
        features = torch.empty((len(rows), self.features.shape[1]), dtype=dtype)
        for chunk, indices in zip(features.split(CONVERSION_ROW_COUNT), rows.split(CONVERSION_ROW_COUNT), strict=True):
            chunk.copy_(self.features.index_select(0, indices).float())
        return features

    def _gather_to_device(self, source: Tensor, rows: Tensor) -> Tensor:
        if source.device == self.device:
            return source.index_select(0, rows)
        # The copy is asynchronous, so the host gathers the next batch while the GPU computes the current step.
        pinned = torch.empty((len(rows), source.shape[1]), dtype=source.dtype, pin_memory=True)
        return torch.index_select(source, 0, rows, out=pinned).to(self.device, non_blocking=True)


@lru_cache(maxsize=1)
def _load_region_source(path: Path, cache_key: object, device: torch.device) -> RegionSource:
    """Load the store at `path` once for all results of a job. `cache_key` must change if the file is replaced."""
    source = RegionSource.open(path, device)
    if device.type == "cuda":
        store = FeatureStore(path)
        torch.cuda.empty_cache()  # otherwise the memory that a preceding blind run freed would count as used
        if store.features.nbytes < MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
            source.features, source.boxes = _upload_memmap(store.features, device), _upload_memmap(store.boxes, device)
        else:
            _fill_page_cache(store.features)
    return source


def _upload_memmap(memmap: np.memmap, device: torch.device) -> Tensor:
    """Copy `memmap` to the GPU `device`, reading its file into one pinned buffer while another is being transferred."""
    # Access through the memory map would load page by page: several times slower, and worse on a network file system.
    dtype = getattr(torch, memmap.dtype.name)
    tensor = torch.empty(memmap.shape, dtype=dtype, device=device)
    buffer_row_count = min(len(memmap), max(1, READ_BUFFER_BYTES // memmap.strides[0]))
    buffers = [torch.empty((buffer_row_count, *memmap.shape[1:]), dtype=dtype, pin_memory=True) for _ in range(2)]
    slots = itertools.cycle([(buffer, torch.cuda.Event()) for buffer in buffers])
    with Path(str(memmap.filename)).open("rb") as file:
        file.seek(memmap.offset)
        for chunk, (buffer, copy_event) in zip(tensor.split(buffer_row_count), slots, strict=False):
            copy_event.synchronize()
            if file.readinto(buffer[: len(chunk)].numpy().data) != chunk.nbytes:
                raise build_corruption_error(Path(file.name))
            chunk.copy_(buffer[: len(chunk)], non_blocking=True)
            copy_event.record()
    return tensor


def _fill_page_cache(memmap: np.memmap) -> None:
    """Read `memmap`'s file sequentially into the page cache, so that random access by batches needs no disk seeks."""
    buffer = bytearray(min(READ_BUFFER_BYTES, memmap.nbytes))
    with Path(str(memmap.filename)).open("rb") as file:
        file.seek(memmap.offset)
        for _ in range(0, memmap.nbytes, len(buffer)):
            file.readinto(buffer)
