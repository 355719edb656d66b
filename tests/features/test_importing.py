"""Importing published region features from each supported file format."""

import base64
import json
import pickle
import shutil
import tarfile
import zipfile
from itertools import chain
from typing import NamedTuple

import h5py
import numpy as np
import pytest
import torch
from vqaflow import api, cli
from vqaflow.errors import UserError
from vqaflow.features.importing import import_features
from vqaflow.features.store import FeatureStore
from vqaflow.scheduler.preflight import list_blocking_errors, list_startup_notices

from tests.support import studies


class ImageRegions(NamedTuple):
    image_id: int
    width: int
    height: int
    boxes: np.ndarray  # in pixels
    features: np.ndarray

    @property
    def normalised_boxes(self):
        return self.boxes / np.float32([self.width, self.height] * 2)


def create_random_images(image_ids, region_counts):
    rng, images = np.random.default_rng(0), []
    for image_id, count in zip(image_ids, region_counts, strict=True):
        boxes = np.sort(rng.random((count, 2, 2), "f") * 400, 1).reshape(-1, 4)
        images.append(ImageRegions(image_id, 640, 480, boxes, rng.random((count, 64), "f")))
    return images


def format_tsv_line(*fields):
    texts = (base64.b64encode(field.tobytes()).decode() if isinstance(field, np.ndarray) else field for field in fields)
    return "\t".join(map(str, texts)) + "\r\n"


def write_tsv(path, images):
    """Write `images` to `path` as a bottom-up TSV, and return `path`."""
    path.write_text("".join(format_tsv_line(*head, len(boxes), boxes, features) for *head, boxes, features in images))
    return path


def write_tsv_sources(directory, images):
    lxmert_lines, quoted_lines, labels = [], [], [np.zeros(2)] * 4
    for image_id, width, height, boxes, features in images:
        name = f"COCO_val2014_{image_id:012}"
        lxmert_lines.append(format_tsv_line(name, height, width, *labels, len(boxes), boxes, features))
        quoted_fields = (base64.b64encode(array.tobytes()) for array in (boxes, features))  # formatted as b'...'
        quoted_lines.append(format_tsv_line(image_id, width, height, len(boxes), *quoted_fields))
    (directory / "lxmert.tsv").write_text("".join(lxmert_lines))
    yield [directory / "lxmert.tsv"]
    (directory / "quoted.tsv").write_text("".join(quoted_lines).replace("\r", "\t"))  # with a trailing tab
    yield [directory / "quoted.tsv"]
    yield [write_tsv(directory / "part.tsv.1", images[2:]), write_tsv(directory / "part.tsv.0", images[:2])]


def write_per_image_sources(directory, images):
    directories = [directory / name for name in ("mcan", "milvlg", "openvqa", "css", "mmf")]
    for path in directories:
        path.mkdir()
    mcan, milvlg, openvqa, css, mmf = directories
    for image in images:
        image_id, width, height, boxes, features = image
        arrays = {"bbox": boxes, "image_w": width, "image_h": height, "info": {"a": 1}}
        np.savez_compressed(mcan / f"COCO_train2014_{image_id:012}.jpg.npz", x=features.T, **arrays)
        np.savez_compressed(milvlg / f"COCO_train2014_{image_id:012}.npz", x=features, **arrays)
        np.savez(openvqa / f"{image_id}.npz", x=features, bbox=boxes, width=width, height=height)
        spatial = torch.tensor(image.normalised_boxes)
        content = {"image_id": image_id, "image_feature": features, "spatial_feature": spatial}
        torch.save(content, css / f"{image_id}.pth")
        np.save(mmf / f"{image_id}.npy", features)
        np.save(mmf / f"{image_id}_info.npy", {"bbox": boxes, "image_width": width, "image_height": height})
    yield from ([path] for path in directories)
    yield [directory / shutil.make_archive(mcan, "zip", mcan)]
    with tarfile.open(directory / "mcan.tar.gz", "w:gz") as tar:
        tar.add(mcan, "./train2014")
    yield [directory / "mcan.tar.gz"]


def write_gqa_sources(directory, images):
    (directory / "gqa").mkdir()
    info, padded = {}, np.zeros((len(images), 100, 4 + images[0].features.shape[1]), "f")
    for index, (image_id, width, height, boxes, features) in enumerate(images):
        padded[index, : len(boxes)] = np.hstack([boxes, features])
        info[image_id] = {"file": 0, "idx": index, "objectsNum": len(boxes), "width": width, "height": height}
    with h5py.File(directory / "gqa/gqa_objects_0.h5", "w") as file:
        file["bboxes"], file["features"] = padded[..., :4], padded[..., 4:]
    (directory / "gqa/gqa_objects_info.json").write_text(json.dumps(info))
    yield [directory / "gqa"]


def write_ban_and_updn_sources(directory, images):
    counts = [len(image.boxes) for image in images]
    spatial = [np.hstack([image.normalised_boxes, image.boxes[:, :2]]) for image in images]
    row_by_id = {image.image_id: index for index, image in enumerate(images)}
    pickled = pickle.dumps(row_by_id, 0)
    id_files = {"imgid2idx.pkl": pickled, "imgid2img.pkl": pickled, "imgid2idx.json": json.dumps(row_by_id).encode()}
    join_by_layout = {"ban": np.concatenate}
    if len(set(counts)) == 1:  # UpDn's layout needs a fixed region count
        join_by_layout["updn"] = np.stack
    for layout, join_arrays in join_by_layout.items():
        with h5py.File(directory / f"{layout}.hdf5", "w") as file:
            file["image_features"] = join_arrays([image.features for image in images])
            file["spatial_features"] = join_arrays(spatial)
            if layout == "ban":
                file["pos_boxes"] = np.stack([np.cumsum(counts) - counts, np.cumsum(counts)], 1)
        for suffix, content in id_files.items():
            (directory / f"{layout}_{suffix}").write_bytes(content)
            yield [directory / f"{layout}.hdf5"]
            (directory / f"{layout}_{suffix}").unlink()


def write_sources_in_all_formats(directory, images):
    """Write `images` to `directory` in each format, and yield the list of source paths after writing each."""
    for write_sources in (write_tsv_sources, write_per_image_sources, write_gqa_sources, write_ban_and_updn_sources):
        yield from write_sources(directory, images)


def assert_all_formats_give_same_store(directory, source, images):
    expected_path, actual_path = directory / "expected.h5", directory / "actual.h5"
    cli.main(["features", "import", str(source), "--out", str(expected_path)])
    store = FeatureStore(expected_path)
    assert len(store.image_ids) == len(images)
    for image_id, width, height, boxes, features in images:
        rows = store.get_region_slice(store.image_ids.index(str(image_id)))
        assert np.array_equal(store.features[rows], features.astype(np.float16))
        np.testing.assert_allclose(store.boxes[rows], (boxes / [width, height, width, height]).clip(0, 1), rtol=1e-6)
    for sources in chain(write_sources_in_all_formats(directory, images), [[expected_path]]):
        import_features(sources, actual_path)
        assert actual_path.read_bytes() == expected_path.read_bytes(), sources


def copy_data_without_images(scene_files, directory):
    return shutil.copytree(scene_files, directory, ignore=shutil.ignore_patterns("*2014.zip"))


def test_all_formats_give_same_store(tmp_path):
    images = create_random_images([30, 4, 100], [10, 23, 64 - 1])
    assert_all_formats_give_same_store(tmp_path, write_tsv(tmp_path / "adaptive.tsv", images), images)


def test_published_rows_keep_their_values_in_all_formats(real_data, tmp_path):
    source, images = real_data / "formats/trainval_36.zip", []
    with zipfile.ZipFile(source) as archive:
        for line in archive.read(archive.namelist()[-1]).splitlines():
            image_id, width, height, _, *array_fields = line.split(b"\t")
            arrays = (np.frombuffer(base64.b64decode(field), "f").reshape(36, -1) for field in array_fields)
            images.append(ImageRegions(int(image_id), int(width), int(height), *arrays))
    assert images[0].features.shape == (36, 2048)
    assert_all_formats_give_same_store(tmp_path, source, images)


@pytest.mark.parametrize("removed_byte_count", [3, 103, 3500])
def test_truncated_row_is_error_unless_another_source_has_the_image(tmp_path, removed_byte_count):
    images = create_random_images([1, 2], [10, 10])
    truncated = write_tsv(tmp_path / "truncated.tsv", images)
    truncated.write_bytes(truncated.read_bytes()[:-removed_byte_count])
    with pytest.raises(UserError, match=r"truncated\.tsv, line 2 \(image 2\)"):
        import_features([truncated], tmp_path / "out.h5")
    assert list(tmp_path.iterdir()) == [truncated]
    assert import_features([truncated, write_tsv(tmp_path / "rest.tsv", images[1:])], tmp_path / "out.h5") == 2


@pytest.mark.parametrize("truncated_length", [60, 300])
def test_truncated_row_with_next_row_on_same_line_is_rejected(tmp_path, truncated_length):
    path = write_tsv(tmp_path / "f.tsv", create_random_images([1, 2, 3], [10] * 3))
    first, second, third = path.read_text().splitlines(keepends=True)
    path.write_text(first + second[:truncated_length] + third)
    with pytest.raises(UserError, match=r"f\.tsv, line 2 \(image 2\).*same line"):
        import_features([path], tmp_path / "out.h5")


def test_first_row_with_too_few_values_is_reported_as_truncated(tmp_path):
    first, second = create_random_images([1, 2], [10, 10])
    path = write_tsv(tmp_path / "f.tsv", [first._replace(features=first.features[:5]), second])
    with pytest.raises(UserError, match=r"line 1 \(image 1\) is truncated"):
        import_features([path], tmp_path / "out.h5")


@pytest.mark.parametrize("file_name", ["1.pth", "1_info.npy"])
def test_pickled_code_in_feature_file_is_not_executed(tmp_path, file_name):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    torch.save({"image_feature": FileCreator()}, tmp_path / "1.pth")
    np.save(tmp_path / "1_info.npy", {"bbox": FileCreator()})
    with pytest.raises(UserError, match="was not read"):
        import_features([tmp_path / file_name], tmp_path / "out.h5")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("parent", ["coco_extract", "."])
def test_study_finds_features_in_mcan_directory_layout(tmp_path, parent):
    for split in ("train2014", "val2014"):
        (tmp_path / parent / split).mkdir(parents=True)
        np.savez(tmp_path / parent / split / "1.jpg.npz")
    plan = studies.Plan(studies.create_config(tmp_path, tmp_path / "results", {"features": "bottom_up"}))
    assert "published adaptive" in list_startup_notices(plan)[0]


def test_same_image_from_two_releases_is_rejected(tmp_path):
    sources = [write_tsv(tmp_path / f"{count}.tsv", create_random_images([1], [count])) for count in (10, 36)]
    with pytest.raises(UserError, match="image 1 was already imported with other boxes"):
        import_features(sources, tmp_path / "out.h5")


def test_same_image_id_with_different_features_is_rejected(tmp_path):
    (image,) = create_random_images([1], [10])
    path = write_tsv(tmp_path / "f.tsv", [image, image._replace(features=2 * image.features)])
    with pytest.raises(UserError, match="line 2: image 1 was already imported with other boxes or features"):
        import_features([path], tmp_path / "out.h5")


def test_study_uses_published_features_and_its_run_accepts_only_image_ids(scene_files, tmp_path):
    data_directory = copy_data_without_images(scene_files, tmp_path / "data")
    (data_directory / "trainval").mkdir()
    write_tsv(
        data_directory / "trainval/all.tsv",
        create_random_images(range(1, 91), [10 + index % 30 for index in range(90)]),
    )
    outputs = {"tables": {"main": {}}, "figures": {"heatmaps": {"kind": "grad_cam"}}}
    config = studies.create_config(data_directory, tmp_path, {"features": "bottom_up", "model": "ban"} | outputs)
    study_directory = studies.run_study(config).study_directory.path
    assert "published adaptive bottom-up features" in (study_directory / "tables/main.md").read_text()
    run = api.Run(studies.read_scores(study_directory).run[0])
    assert len(run.ask("5", "What color is the box?").regions["boxes"]) == 14
    with pytest.raises(UserError, match=r"imported features.*cannot take a new image"):
        run.ask("holiday.jpg", "What color is the box?")
    with pytest.raises(SystemExit, match="--picture needs an image file"):
        cli.main(["ask", str(run.directory.path), "5", "What color is the box?", "--picture", str(tmp_path / "p.png")])


def test_imported_archive_may_be_deleted_or_unpacked(scene_files, tmp_path):
    data_directory = copy_data_without_images(scene_files, tmp_path / "data")
    with zipfile.ZipFile(data_directory / "trainval.zip", "w") as archive:
        archive.write(
            write_tsv(tmp_path / "all.tsv", create_random_images(range(1, 91), [10] * 90)), "trainval/all.tsv"
        )
    config = studies.create_config(data_directory, tmp_path, {"features": "bottom_up", "tables": {"main": {}}})
    studies.run_study(config)
    (data_directory / "trainval.zip").rename(tmp_path / "trainval.zip")
    assert studies.list_pending_rules(config) == []

    shutil.rmtree(tmp_path / "store/features")
    config |= {"gamma": 3}
    plan = studies.Plan(config)
    errors = list_blocking_errors(plan, plan.list_pending_results(), is_conda_enabled=False)
    assert "trainval.zip must be read again" in errors[0]
    shutil.unpack_archive(tmp_path / "trainval.zip", data_directory)
    assert studies.list_pending_phases(config) == ["updn-lp_focal-g3-s0"]
    assert len(studies.read_scores(studies.run_study(config).study_directory.path)) == 2
