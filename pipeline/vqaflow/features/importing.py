"""The stage that imports published region features into a feature store, one image at a time."""

import tarfile
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from vqaflow.errors import UserError, format_list, mark_as_message
from vqaflow.features import formats
from vqaflow.features.store import FeatureStoreWriter, open_feature_writer
from vqaflow.io import archives
from vqaflow.io.progress import create_progress_bar
from vqaflow.stages.directories import FeatureDirectory
from vqaflow.stages.features import ImportFeaturesStage

HDF5_SUFFIXES = {".h5", ".hdf5"}

type ReaderBySuffix = dict[str, Callable[[IO[bytes], str], formats.RecordIterator]]


def import_stage_sources(stage: ImportFeaturesStage, output: FeatureDirectory) -> None:
    """Import the precomputed region features in the files of `stage.sources` into the feature store of `output`."""
    import_features([source.path for source in stage.sources], output.store)


def import_features(source_paths: list[Path], store_path: Path) -> int:
    """Write the features in `source_paths` to a feature store at `store_path`, and return the number of images."""
    corrupt_records: list[formats.CorruptRecord] = []
    fingerprints: dict[str, np.ndarray] = {}
    npy_reader = formats.NpyPairReader()
    readers: ReaderBySuffix = {
        ".tsv": formats.read_tsv_features,
        ".npz": formats.read_npz_features,
        ".pth": formats.read_pth_features,
        ".npy": npy_reader.read_file,
    }
    with open_feature_writer(store_path) as writer, create_progress_bar("import", 0, "image") as progress_bar:
        for path in source_paths:
            has_records = False
            for record in _read_feature_records(path, readers):
                has_records = True
                progress_bar.update()
                if isinstance(record, formats.CorruptRecord):
                    corrupt_records.append(record)
                else:
                    _add_or_verify_record(writer, record, fingerprints)
            if not (has_records or npy_reader.unpaired_by_stem):
                raise UserError(
                    f"{path} holds no features. Name TSV, npz, npy, pth or HDF5 files, or a directory or zip of them."
                )
        corrupt_records += npy_reader.iter_unpaired_records()
        if missing := [record for record in corrupt_records if record.image_id not in writer.blocks]:
            locations = (mark_as_message(f"{record.location} (image {record.image_id})") for record in missing)
            raise UserError(
                f"Truncated or corrupt, with no valid copy in another source: {format_list(locations)}. "
                "Copy the file again, or add a file that has a complete record of the image."
            )
    return len(writer.blocks)


def _add_or_verify_record(
    writer: FeatureStoreWriter, record: formats.FeatureRecord, fingerprints: dict[str, np.ndarray]
) -> None:
    """Add `record` to `writer` and `fingerprints`. If its image id is there, raise `UserError` unless it matches."""
    if (previous := writer.blocks.get(record.image_id)) is None:
        try:
            writer.add_image(record.image_id, record.features, record.boxes)
        except UserError as error:
            raise UserError(f"{record.location}: {error}") from None
        fingerprints[record.image_id] = _compute_fingerprint(record.features)
    elif not (
        previous.boxes.shape == record.boxes.shape
        and np.allclose(previous.boxes, record.boxes.clip(0, 1), atol=0.01)
        and np.allclose(fingerprints[record.image_id], _compute_fingerprint(record.features), rtol=0.01)
    ):
        raise UserError(
            f"{record.location}: image {record.image_id} was already imported with other boxes or features. "
            "Import one release at a time, and give each image a unique name."
        )


def _compute_fingerprint(features: np.ndarray) -> np.ndarray:
    """Return the mean absolute value of each of the first 4 rows of `features`, to compare copies of an image."""
    return np.abs(features[:4]).mean(-1, dtype=np.float32)


def _read_feature_records(path: Path, readers: ReaderBySuffix) -> formats.RecordIterator:
    """Yield the records in the file, directory or archive at `path`, skipping the files of unknown formats."""
    with archives.translate_read_errors(path):
        if path.is_dir():
            for name in archives.list_files_recursively(path):
                yield from _read_feature_records(path / name, readers)
        elif path.suffix.lower() in HDF5_SUFFIXES:
            yield from formats.read_hdf5_features(path)
        elif path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                for name in archives.list_zip_members(archive):
                    if _get_format_suffix(name) in HDF5_SUFFIXES:
                        raise UserError(f"{path} holds {name}, and HDF5 cannot be read within a zip. Unpack it.")
                    if read_records := readers.get(_get_format_suffix(name)):
                        with archive.open(name) as file:
                            yield from read_records(file, f"{path}/{name}")
        elif _get_format_suffix(path.name) == ".tar":
            with tarfile.open(path, "r|*") as tar:
                for member in tar:
                    if not member.isfile() or archives.is_hidden_or_os_metadata(PurePosixPath(member.name).name):
                        continue
                    read_records = readers.get(_get_format_suffix(member.name))
                    if read_records and (member_file := tar.extractfile(member)):
                        yield from read_records(member_file, f"{path}/{member.name}")
        elif read_records := readers.get(_get_format_suffix(path.name)):
            with archives.open_binary(path) as file:
                yield from read_records(file, str(path))
        elif not path.exists():
            raise UserError(f"{path} does not exist. Check the path.")


def _get_format_suffix(file_name: str) -> str:
    """Return the last extension of `file_name` other than `.gz` and part numbers, as in the published `.tsv.0`."""
    suffixes = reversed(PurePosixPath(file_name.lower()).suffixes)
    return next((suffix for suffix in suffixes if suffix != ".gz" and not suffix[1:].isdigit()), "")
