"""The detectron2 extractors, run in their conda environment on real images, with weights that the tests generate."""

import pickle
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from vqaflow.features import hub
from vqaflow.features.store import FeatureStore

from tests.support import studies, visual_genome_reference
from tests.test_architecture import list_detector_modules

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("conda"), reason="detectron2 needs conda")]
SMALL_DETECTOR = {"proposals": 40, "short_side": 300, "long_side": 500, "min_regions": 10, "max_regions": 30}
TOLERANCE = {"rtol": 1e-3, "atol": 1e-4}  # the store rounds to float16, by up to 5e-4


@pytest.fixture(scope="module")
def conda_options(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("conda")
    yield ["--sdm", "conda", "--conda-prefix", prefix]
    shutil.rmtree(prefix)  # the environment takes gigabytes


@pytest.fixture
def image_paths(real_data, tmp_path):
    """Write three COCO images and questions about them to `tmp_path`, and return the images' paths by id."""
    (tmp_path / "images").mkdir()
    with zipfile.ZipFile(real_data / "vqa2-sample/test2015.zip") as archive:
        names = [name.rpartition("/")[2] for name in archive.namelist()[:3]]
        for name in names:
            (tmp_path / "images" / name).write_bytes(archive.read(f"test2015/{name}"))
    rows = [f"{name},Is it?,{answer}\n" for name in names for answer in ("yes", "no")]
    (tmp_path / "q.csv").write_text("image,question,answer\n" + "".join(rows))
    return {str(int(path.stem[-12:])): path for path in (tmp_path / "images").iterdir()}


def run_study(directory, extractor, extractor_settings, *options, check=True):
    settings = {"data": {"source": "table", "questions": "q.csv", "photos": "images"}, "features": extractor}
    settings |= {f"extractors.{extractor}": extractor_settings, "tables": {"main": {"set": {"objective": "bce"}}}}
    shutil.rmtree(directory / "results", ignore_errors=True)
    studies.write_config(directory, studies.create_config(".", "results", settings | {"shards": 1}))
    return studies.run_command("vqaflow", "run", "-c2", *options, cwd=directory, check=check).output


def open_store(directory):
    return FeatureStore(next(directory.glob("results/store/features/*/features.h5")))


def test_visual_genome_regions_equal_independent_implementation(image_paths, conda_options, tmp_path):
    def extract_features(weights_name, check=True, **overrides):
        settings = SMALL_DETECTOR | {"weights": weights_name, "precision": "float32"} | overrides
        return run_study(tmp_path, "visual_genome", settings, "--until", "features", *conda_options, check=check)

    def assert_store_matches(detector):
        store = open_store(tmp_path)
        assert len(store.image_ids) == len(image_paths)
        for index, image_id in enumerate(store.image_ids):
            features, boxes, classes = detector.detect_regions(image_paths[image_id])
            rows = store.get_region_slice(index)
            np.testing.assert_allclose(store.boxes[rows], boxes, atol=1e-5)
            np.testing.assert_allclose(store.features[rows], features, **TOLERANCE)
            np.testing.assert_array_equal(store.classes[rows], classes)
        return store

    weights = visual_genome_reference.create_weights()
    reference = visual_genome_reference.ReferenceDetector(weights, **SMALL_DETECTOR)
    reference.centre_classifier(min(image_paths.values()))
    # The checkpoint format of py-bottom-up-attention, whose loader accepts both arrays and tensors.
    mixed_weights = {name: value.numpy() if "norm" in name else value for name, value in weights.items()}
    (tmp_path / "from_caffe_attr.pkl").write_bytes(pickle.dumps({"model": mixed_weights, "__author__": "a test"}))
    extract_features("from_caffe_attr.pkl")
    assert len(set(assert_store_matches(reference).classes)) > 5
    for without_override in (replace(reference, has_caffe_pooling=False), replace(reference, has_dilation=False)):
        with pytest.raises(AssertionError):
            assert_store_matches(without_override)

    # The checkpoint format of unc-nlp/frcnn-vg-finetuned, whose normalisation layers are torch's BatchNorm2d.
    counters = {name.replace("running_var", "num_batches_tracked"): torch.tensor(0) for name in weights}
    (tmp_path / "repository").mkdir()
    torch.save(counters | weights, tmp_path / "repository/pytorch_model.bin")
    extract_features("repository", min_regions=36, max_regions=36)
    store = assert_store_matches(replace(reference, min_regions=36, max_regions=36))
    assert np.diff(store.offsets).tolist() == [36] * len(image_paths)

    weights["backbone.res4.23.conv1.weight"] = weights.pop("backbone.res4.22.conv1.weight")
    torch.save(weights, tmp_path / "mismatched.pth")
    expected_error = "missing: backbone.res4.22.conv1.weight; unexpected: backbone.res4.23.conv1.weight"
    assert expected_error in extract_features("mismatched.pth", check=False)


@pytest.mark.usefixtures("image_paths")
def test_detectron2_regions_equal_reference_implementation(conda_options, tmp_path):
    settings = SMALL_DETECTOR | {"config": "detector.yaml", "weights": "weights.pkl"}
    settings |= {"proposals": 60, "max_regions": 50}

    def run_workflow(*options, check=True, **overrides):
        return run_study(tmp_path, "detectron2", settings | overrides, *options, check=check)

    def extract_features(**overrides):
        run_workflow(*conda_options, **overrides)
        return open_store(tmp_path)

    for name in ("detector.yaml", "weights.pkl"):
        (tmp_path / name).touch()
    assert "needs detectron2" in run_workflow(check=False)
    assert not (tmp_path / "results/store/read").exists()
    run_workflow(*conda_options, "--conda-create-envs-only")
    python = next(conda_options[-1].glob("*/bin/python"))
    module_names = ", ".join(module.name for module in list_detector_modules())
    studies.run_command(python, "-B", "-c", f"import {module_names}", cwd=studies.REPOSITORY_ROOT / "pipeline")
    reference_script = studies.REPOSITORY_ROOT / "tests/support/detectron2_reference.py"
    resnet_path = hub.download_hub_snapshot("timm/resnet50.a1_in1k") / "model.safetensors"
    studies.run_command(python, reference_script, tmp_path, resnet_path, cwd=tmp_path)

    float32_store, auto_store = extract_features(precision="float32"), extract_features()
    assert len(float32_store.image_ids) == 3
    for index, image_id in enumerate(float32_store.image_ids):
        features, boxes = np.load(tmp_path / f"{image_id}.npz").values()
        rows = float32_store.get_region_slice(index)
        np.testing.assert_allclose(float32_store.boxes[rows], boxes, atol=1e-5)
        np.testing.assert_allclose(float32_store.features[rows], features, rtol=2e-3, atol=2e-3)
        # In bfloat16, boxes of nearly equal confidence may change order, so regions are matched by their boxes.
        rows = auto_store.get_region_slice(index)
        actual_indices, expected_indices = np.nonzero(np.abs(auto_store.boxes[rows, None] - boxes).max(2) < 1e-5)
        assert len(actual_indices) > 0.8 * len(boxes)
        difference = auto_store.features[rows][actual_indices] - features[expected_indices]
        assert np.linalg.norm(difference) < 0.03 * np.linalg.norm(features)
    assert "do not fit" in run_workflow(*conda_options, check=False, weights="mismatched.pkl")
