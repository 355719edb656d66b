"""Readers for the file formats in which region features are published. No reader executes code from a file."""

import codecs
import io
import json
import operator
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import h5py
import numpy as np
import pybase64

from vqaflow.data.file_names import get_gqa_info_path, list_id_file_candidates
from vqaflow.data.ids import parse_image_id
from vqaflow.errors import UserError, mark_as_message
from vqaflow.features.store import FeatureStore
from vqaflow.io.archives import CORRUPT_ARCHIVE_ERRORS, load_pickled_dict, load_restricted_pickle
from vqaflow.io.files import FORMAT_VERSION_KEY

MAX_LINE_BYTES = 2**26  # a TSV line with 100 regions has 1.1 MB
VQA_NPZ_KEYS = ("x", "bbox", "image_w", "image_h")
GQA_NPZ_KEYS = ("x", "bbox", "width", "height")
INFO_FILE_SUFFIX = "_info"


@dataclass(frozen=True)
class FeatureRecord:
    image_id: str
    features: np.ndarray  # regions × width
    boxes: np.ndarray  # regions × 4, in 0..1
    location: str  # the file and row, for error messages


@dataclass(frozen=True)
class CorruptRecord:
    """A truncated or unreadable record. It is an error only if no other source has a valid record of the image."""

    image_id: str
    location: str


type RecordIterator = Iterator[FeatureRecord | CorruptRecord]


def read_tsv_features(file: IO[bytes], file_name: str) -> RecordIterator:
    """Yield the records of a bottom-up TSV (6 columns) or an LXMERT TSV (10 columns, with height before width)."""
    reader = io.BufferedReader(cast(io.RawIOBase, file), 2**22)
    first_record: FeatureRecord | None = None  # defines the feature width that all records must have
    column_counts: set[int] = set()
    for line_number, line in enumerate(iter(lambda: reader.readline(MAX_LINE_BYTES), b""), 1):
        location = mark_as_message(f"{file_name}, line {line_number}")
        if len(line) == MAX_LINE_BYTES:
            raise UserError(f"{location} is longer than {MAX_LINE_BYTES >> 20} MB. Check that this is a feature TSV.")
        fields = _split_tsv_line(line)
        id_field = bytes(fields[0][:200]).removeprefix(codecs.BOM_UTF8).decode(errors="replace").strip()
        if not id_field or id_field.lower() in ("image_id", "img_id"):
            continue
        image_id = parse_image_id(id_field)
        # With more than 6 fields, the fourth is a number only if a second row starts within the line.
        if len(fields) > 10 or (len(fields) > 6 and bytes(fields[3][:20]).isdigit()):
            raise UserError(
                f"{location} (image {image_id}) is truncated, and another row follows on the same line, as after "
                "a resumed extraction. Delete that line, and extract both images again."
            )
        column_counts.add(len(fields))
        try:
            record = _parse_tsv_record(image_id, fields, location)
        except ValueError:
            yield CorruptRecord(image_id, location)
            continue
        first_record = first_record or record
        width, expected_width = record.features.shape[1], first_record.features.shape[1]
        if width > expected_width:
            raise UserError(
                f"{first_record.location} (image {first_record.image_id}) is truncated. "
                "Delete that line, or copy the file again."
            )
        yield record if width == expected_width else CorruptRecord(image_id, location)
    if len(column_counts) == 1 and not column_counts & {6, 10} and line_number > 1:
        raise UserError(f"{file_name} has {min(column_counts)} columns. Bottom-up features have 6, and LXMERT's 10.")


def read_npz_features(file: IO[bytes], file_name: str) -> RecordIterator:
    """Yield the record in an npz file from MCAN or OpenVQA, which transpose features, or from MILVLG's extractor."""
    image_id = parse_image_id(PurePosixPath(file_name).stem)
    try:
        # Arrays load lazily, so the pickled `info` entry of MILVLG's files is never read.
        with np.load(io.BytesIO(file.read()), allow_pickle=False) as arrays:
            keys = GQA_NPZ_KEYS if "width" in arrays else VQA_NPZ_KEYS
            if missing := [key for key in keys if key not in arrays]:
                raise UserError(f"{file_name} lacks {', '.join(missing)}. Each npz needs {', '.join(keys)}.")
            features, boxes, width, height = (arrays[key] for key in keys)
    except (ValueError, *CORRUPT_ARCHIVE_ERRORS):
        yield CorruptRecord(image_id, file_name)
    else:
        features = features if len(features) == len(boxes) else features.T
        yield FeatureRecord(image_id, features, _normalise_boxes(boxes, width.item(), height.item()), file_name)


def read_pth_features(file: IO[bytes], file_name: str) -> RecordIterator:
    """Yield the record in a .pth file from CSS-VQA, or nothing for another .pth file, such as a model checkpoint."""
    import torch  # slow to import, and only this format needs it

    image_id = parse_image_id(PurePosixPath(file_name).stem)
    reconstruct_array = np.zeros(0).__reduce__()[0]
    allowlist: list[Any] = [np.ndarray, np.dtype, *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i4", "i8"))]
    allowlist += [(reconstruct_array, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    try:
        with torch.serialization.safe_globals(allowlist):
            content = torch.load(io.BytesIO(file.read()), "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{file_name} was not read: it holds more than tensors and arrays, or is corrupt.") from None
    except RuntimeError, OSError, EOFError, ValueError:
        yield CorruptRecord(image_id, file_name)
        return
    if isinstance(content, dict) and "image_feature" in content:
        if "spatial_feature" not in content:
            raise UserError(f"{file_name} has image_feature, but no spatial_feature with the boxes.")
        features = torch.as_tensor(content["image_feature"]).detach().float().numpy()
        spatial = torch.as_tensor(content["spatial_feature"]).detach().float().numpy()
        yield FeatureRecord(image_id, features, spatial[..., :4], file_name)


class NpyPairReader:
    """Reads MMF's file pairs in either order: NAME.npy with the features, and NAME_info.npy with the boxes."""

    def __init__(self) -> None:
        self.unpaired_by_stem: dict[str, Any] = {}

    def read_file(self, file: IO[bytes], file_name: str) -> RecordIterator:
        """Yield a record if `file` completes a pair. Otherwise keep its content until the other file is read."""
        stem = file_name[: -len(".npy")].removesuffix(INFO_FILE_SUFFIX)
        image_id = parse_image_id(PurePosixPath(stem).name)
        try:
            content = _load_npy_safely(io.BytesIO(file.read()), file_name)
        except ValueError, EOFError:
            yield CorruptRecord(image_id, file_name)
            return
        if stem not in self.unpaired_by_stem:
            self.unpaired_by_stem[stem] = content
            return
        other = self.unpaired_by_stem.pop(stem)
        info, features = (content, other) if file_name.endswith(f"{INFO_FILE_SUFFIX}.npy") else (other, content)
        if not (isinstance(info, dict) and {"bbox", "image_width", "image_height"} <= info.keys()):
            raise UserError(f"{stem}{INFO_FILE_SUFFIX}.npy should hold bbox, image_width and image_height.")
        boxes = _normalise_boxes(np.asarray(info["bbox"]), info["image_width"], info["image_height"])
        yield FeatureRecord(image_id, features, boxes, file_name)

    def iter_unpaired_records(self) -> Iterator[CorruptRecord]:
        """Yield a corrupt record per unpaired file, except those with no digit in the name, which are not images."""
        for stem in self.unpaired_by_stem:
            image_id = parse_image_id(PurePosixPath(stem).name)
            if any(map(str.isdecimal, image_id)):
                yield CorruptRecord(image_id, mark_as_message(f"{stem}.npy, which needs {stem}{INFO_FILE_SUFFIX}.npy"))


def read_hdf5_features(path: Path) -> Iterator[FeatureRecord]:
    """Yield the records of an HDF5 file in the layout of vqaflow, GQA, BAN or Hengyuan Hu's UpDn."""
    try:
        file = h5py.File(path, "r", locking=False)
    except OSError:
        raise UserError(f"{path} is not a complete HDF5 file. Copy it again.") from None
    with file:
        if FORMAT_VERSION_KEY in file.attrs:
            store = FeatureStore(path)
            for index, image_id in enumerate(store.image_ids):
                rows = store.get_region_slice(index)
                yield FeatureRecord(image_id, store.features[rows], store.boxes[rows], str(path))
        elif {"features", "bboxes"} <= file.keys():
            yield from _read_gqa_features(file, path)
        else:
            yield from _read_updn_or_ban_features(file, path)


def _read_gqa_features(file: h5py.File, path: Path) -> Iterator[FeatureRecord]:
    """Yield the records of GQA's HDF5 `file`, without the rows that pad each image to 100 regions."""
    info_path = get_gqa_info_path(path)
    try:
        file_number = int(path.stem.rpartition("_")[2])
        info_by_id = json.loads(info_path.read_bytes())
        entries = sorted((info["idx"], key, info) for key, info in info_by_id.items() if info["file"] == file_number)
        for row, image_id, info in entries:
            features, pixel_boxes = (file[name][row, : info["objectsNum"]] for name in ("features", "bboxes"))
            boxes = _normalise_boxes(pixel_boxes, info["width"], info["height"])
            yield FeatureRecord(parse_image_id(image_id), features, boxes, mark_as_message(f"{path}, row {row}"))
    except FileNotFoundError, ValueError, KeyError, IndexError, TypeError, AttributeError:
        raise UserError(
            f"{path} needs {info_path} with each image's file, idx, objectsNum, width and height."
        ) from None


def _read_updn_or_ban_features(file: h5py.File, path: Path) -> Iterator[FeatureRecord]:
    """Yield the records of an HDF5 `file` whose row for each image id is in a separate file next to `path`."""
    id_path = next(filter(Path.exists, list_id_file_candidates(path)), None)
    if not ({"image_features", "spatial_features"} <= file.keys() and id_path):
        names = mark_as_message(" or ".join(candidate.name for candidate in list_id_file_candidates(path)))
        raise UserError(f"{path} needs image_features, spatial_features and, in the same directory, {names}.")
    try:
        content = json.loads(id_path.read_bytes()) if id_path.suffix == ".json" else load_pickled_dict(id_path)
        index_by_id = {image_id: operator.index(index) for image_id, index in content.items()}
    except ValueError, TypeError, AttributeError:
        raise UserError(f"{id_path} should map each image id to a row number. Copy it again.") from None
    features, spatial = file["image_features"], file["spatial_features"]
    row_ranges = file["pos_boxes"][:] if "pos_boxes" in file else None  # only BAN's region counts vary
    for image_id, index in sorted(index_by_id.items(), key=lambda item: item[1]):
        if not 0 <= index < len(features if row_ranges is None else row_ranges):
            raise UserError(f"{id_path} maps image {image_id} to row {index}, which {path} lacks.")
        rows = index if row_ranges is None else slice(*row_ranges[index])
        location = mark_as_message(f"{path}, row {index}")
        yield FeatureRecord(parse_image_id(image_id), features[rows], np.asarray(spatial[rows])[:, :4], location)


def _normalise_boxes(pixel_boxes: np.ndarray, image_width: float, image_height: float) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):  # the store's writer rejects non-finite values
        return pixel_boxes.astype(np.float32) / np.array([image_width, image_height] * 2, np.float32)


def _split_tsv_line(line: bytes) -> list[memoryview]:
    """Split `line` into at most 11 fields. `bytes.split` is slower: it scans byte by byte and copies each field."""
    view = memoryview(line)
    start, end = 0, len(line) - len(line[-4:]) + len(line[-4:].rstrip())
    fields: list[memoryview] = []
    while len(fields) < 10 and (tab_index := line.find(b"\t", start, end)) >= 0:
        fields.append(view[start:tab_index])
        start = tab_index + 1
    return [*fields, view[start:end]]


def _parse_tsv_record(image_id: str, fields: list[memoryview], location: str) -> FeatureRecord:
    if len(fields) not in (6, 10):
        raise ValueError
    size = [float(field) for field in fields[1:3]]
    region_count = int(fields[-3])
    boxes, features = (np.frombuffer(_decode_base64_field(field), "<f4") for field in fields[-2:])
    boxes = _normalise_boxes(boxes.reshape(region_count, 4), *(size if len(fields) == 6 else size[::-1]))
    return FeatureRecord(image_id, features.reshape(region_count, -1), boxes, location)


def _decode_base64_field(field: memoryview) -> bytes:
    """Decode `field`, which the bottom-up extraction script wraps in b'...' if it runs under Python 3."""
    return pybase64.b64decode(field[2:-1] if field[:2] == b"b'" and field[-1:] == b"'" else field, validate=True)


def _load_npy_safely(file: IO[bytes], file_name: str) -> Any:
    """Return the array in the .npy `file`, or its pickled object, which is loaded by a restricted unpickler."""
    version = np.lib.format.read_magic(file)
    read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    if read_header(file)[2].hasobject:
        return load_restricted_pickle(file, file_name).item()
    file.seek(0)
    return np.load(file, allow_pickle=False)
