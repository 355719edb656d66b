"""Feature stores, image loading, extractors, hint scores, sentence vectors and Hugging Face Hub downloads."""

import io
import json
import shutil
import zipfile
from fnmatch import fnmatch
from unittest.mock import Mock

import h5py
import numpy as np
import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError
from PIL import ExifTags, Image
from torchvision.ops import nms
from vqaflow.config.components import ComponentConfig
from vqaflow.errors import UserError
from vqaflow.features import hub
from vqaflow.features.extractors import grid
from vqaflow.features.extractors.detector_settings import DetectorSettings
from vqaflow.features.extractors.region_selection import select_regions
from vqaflow.features.hints import HintBoxes, score_regions_by_hint
from vqaflow.features.images import ImageCollection
from vqaflow.features.sentence_embeddings import BertSentenceEncoder
from vqaflow.features.store import FeatureStore, open_feature_writer
from vqaflow.stages.directories import ExtractionDirectory, FeatureDirectory, ShardDirectory
from vqaflow.stages.features import ExtractShardStage, JoinShardsStage, NormaliseFeaturesStage

from tests.support import studies

CPU = torch.device("cpu")
GRID_CONFIG = ComponentConfig("grid", studies.TINY_CONFIG["extractors"]["grid"])
WEIGHT_SHARD = "model.safetensors-00001-of-00001.safetensors"


def extract_shards(directory, image_source, shard_count=1, extractor=GRID_CONFIG, files=()):
    """Extract the shards of `image_source` into `directory`, and return the stage that merges them."""
    inputs = {
        "extractor": extractor,
        "images": [studies.create_source(image_source)],
        "files": list(map(studies.create_source, files)),
    }
    shards = [ShardDirectory(directory / str(index) / "out") for index in range(shard_count)]
    options = {"device": "cpu", "checkpoint_seconds": 300, "fingerprint_directory": directory / "fingerprints"}
    for index, shard in enumerate(shards):
        studies.run_stage(ExtractShardStage(**inputs, index=index, count=shard_count, **options), shard)
    return JoinShardsStage(**inputs, shards=shards)


def extract_features(directory, image_source, **options):
    output = ExtractionDirectory(directory)
    studies.run_stage(extract_shards(directory, image_source, **options), output)
    return FeatureStore(output.store)


def test_merge_rejects_shards_with_missing_images(scene_files, tmp_path):
    merge_stage = extract_shards(tmp_path, scene_files / "val2014.zip", shard_count=2)
    merge_stage.shards[1].store.unlink()
    with pytest.raises(UserError, match="hold 15 images, which is not all"):
        studies.run_stage(merge_stage, ExtractionDirectory(tmp_path))


def test_store_is_contiguous_hdf5_sorted_by_image_id(tmp_path):
    with open_feature_writer(tmp_path / "s.h5") as writer:
        writer.add_image("10", np.full((2, 3), 10.0), np.full((2, 4), 1.5))
        writer.add_image("9", np.full((1, 3), 9.0), np.zeros((1, 4)))
    with h5py.File(tmp_path / "s.h5") as file:
        assert (file["features"].dtype, file["features"].chunks) == (np.float16, None)
        assert file["features"][:, 0].tolist() == [9, 10, 10]
        assert (file["image_ids"][:].tolist(), file["offsets"][:].tolist()) == ([9, 10], [0, 1, 3])
        assert file["boxes"][:].max() == 1


def test_normalised_store_has_unit_norm_features(tmp_path):
    source, output = FeatureDirectory(tmp_path / "source"), FeatureDirectory(tmp_path / "normalised")
    with open_feature_writer(source.store) as writer:
        writer.add_image("10", np.full((2, 3), 10.0), np.zeros((2, 4)))
        writer.add_image("9", np.full((1, 3), 9.0), np.zeros((1, 4)))
    studies.run_stage(NormaliseFeaturesStage(features=source), output)
    assert np.linalg.norm(FeatureStore(output.store).features, axis=1) == pytest.approx([1, 1, 1], abs=1e-3)


@pytest.mark.parametrize("value", [np.nan, 1e6])
def test_writer_rejects_values_that_are_not_finite_in_float16(tmp_path, value):
    with pytest.raises(UserError, match="Image a has values"), open_feature_writer(tmp_path / "s.h5") as writer:
        writer.add_image("a", np.full((1, 3), value), np.zeros((1, 4)))
    assert not list(tmp_path.iterdir())


def test_store_with_newer_format_version_is_rejected(tmp_path):
    with h5py.File(tmp_path / "s.h5", "w") as file:
        file.attrs["vqaflow_format"] = 2
    with pytest.raises(UserError, match="newer than this vqaflow"):
        FeatureStore(tmp_path / "s.h5")


def test_store_is_independent_of_shard_count_and_zipping(scene_files, tmp_path):
    shutil.unpack_archive(scene_files / "val2014.zip", tmp_path / "unpacked")
    (tmp_path / "unpacked/.DS_Store").write_text("metadata")
    unsharded = extract_features(tmp_path / "a", scene_files / "val2014.zip")
    sharded = extract_features(tmp_path / "b", tmp_path / "unpacked", shard_count=4)
    assert unsharded.image_ids == sharded.image_ids == [str(image_id) for image_id in range(61, 91)]
    np.testing.assert_allclose(unsharded.features, sharded.features, atol=0.01)
    expected_boxes = [[x / 4, y / 4, (x + 1) / 4, (y + 1) / 4] for y in range(2) for x in range(4)]
    assert unsharded.boxes[:6].tolist() == expected_boxes[:6]


def test_non_rgb_and_rotated_images_give_features_of_their_rgb_equivalents(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(24, 32, 3), dtype=np.uint8)
    colour, grey = Image.fromarray(pixels), Image.fromarray(pixels[..., 0])
    alpha = np.where(np.arange(32) < 16, 255, 0)[None].repeat(24, 0).astype(np.uint8)
    on_white = Image.fromarray(np.where(alpha[..., None], pixels, 255).astype(np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    cases = {
        "grey.png": (grey, grey.convert("RGB"), {}),
        "16-bit.png": (Image.fromarray(pixels[..., 0].astype(np.uint16) * 257), grey.convert("RGB"), {}),
        "cmyk.tiff": (colour.convert("CMYK"), colour, {}),
        "transparent.png": (Image.fromarray(np.dstack([pixels, alpha])), on_white, {}),
        "rotated.png": (colour.rotate(90, expand=True), colour, {"exif": exif}),
    }
    for name in ("original", "rgb"):
        (tmp_path / name).mkdir()
    for name, (original, rgb, save_options) in cases.items():
        original.save(tmp_path / "original" / name, **save_options)
        rgb.save(tmp_path / "rgb" / name)
    actual, expected = (extract_features(tmp_path / f"{name}-out", tmp_path / name) for name in ("original", "rgb"))
    assert np.array_equal(actual.features, expected.features)
    assert not np.array_equal(actual.features[:16], actual.features[16:32])


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"not an image", r"Image 3 .*cannot be read.*\n.*Image 40 "), (None, "no features: 3, 40")],
)
def test_unreadable_and_missing_images_are_reported_before_training(scene_files, tmp_path, content, message):
    data_directory = shutil.copytree(scene_files, tmp_path / "data")
    shutil.unpack_archive(data_directory / "train2014.zip", data_directory)
    (data_directory / "train2014.zip").unlink()
    for image_id in (3, 40):
        path = data_directory / f"train2014/COCO_train2014_{image_id:012}.jpg"
        path.unlink()
        if content:
            path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        studies.run_study(studies.create_config(data_directory, tmp_path))
    assert not list(tmp_path.rglob("progress.json"))


def test_duplicate_image_ids_are_rejected(tmp_path):
    encoded = io.BytesIO()
    Image.new("RGB", (4, 4)).save(encoded, "PNG")
    with zipfile.ZipFile(tmp_path / "i.zip", "w") as archive:
        for name in ("7.png", "007.jpg"):
            archive.writestr(name, encoded.getvalue())
    with pytest.raises(UserError, match="both image 7"):
        ImageCollection([tmp_path / "i.zip"])


@pytest.mark.parametrize(("image_size", "grid_size"), [(160, 10), (64, 4), (77, 5)])
def test_vision_transformer_gives_one_region_per_patch_at_any_image_size(image_size, grid_size):
    extractor = grid.Extractor(
        grid.Settings(backbone="timm/test_vit", pretrained=False, image_size=image_size), [], CPU
    )
    image = Image.new("RGB", (50, 30))
    marked_image = image.copy()
    marked_image.paste("white", (46, 0, 50, 2))
    with torch.inference_mode():
        (features, boxes), (marked_features, _) = extractor([extractor.prepare(image), extractor.prepare(marked_image)])
    assert len(features) == len(boxes) == grid_size**2
    most_changed_index = (marked_features - features).float().norm(dim=1).argmax()
    assert boxes[most_changed_index].tolist() == pytest.approx([1 - 1 / grid_size, 0, 1, 1 / grid_size])


def test_batch_norm_folding_preserves_backbone_output():
    torch.manual_seed(0)
    reference = timm.create_model("resnet18", features_only=True, out_indices=[-1]).eval()
    pixels = torch.randint(256, (224, 224, 3), dtype=torch.uint8)
    mean, std = (torch.tensor(reference.pretrained_cfg[key]) for key in ("mean", "std"))
    with torch.no_grad():
        expected = reference(((pixels / 255 - mean) / std).permute(2, 0, 1)[None])[0][0].flatten(1).T
        extractor = grid.Extractor(grid.Settings(backbone="resnet18", pretrained=False), [], CPU)
        ((features, _),) = extractor([pixels])
    assert (features - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("min_regions", "max_regions", "threshold"), [(36, 36, 0.2), (10, 100, 0.5), (10, 100, 0.9999), (10, 20, 0.1)]
)
def test_region_selection_equals_per_class_nms(min_regions, max_regions, threshold):
    torch.manual_seed(0)
    boxes, scores = torch.rand(120, 2, 2).sort(1).values.flatten(1), (3 * torch.randn(120, 9)).softmax(1)
    confidences = torch.zeros(120)
    for class_scores in scores.T:
        indices = nms(boxes, class_scores, 0.3)
        confidences[indices] = torch.maximum(confidences[indices], class_scores[indices])
    region_count = np.clip(int((confidences >= threshold).sum()), min_regions, max_regions)
    expected = confidences.argsort(descending=True)[:region_count]
    settings = DetectorSettings(min_regions=min_regions, max_regions=max_regions, confidence=threshold)
    assert select_regions(boxes, scores, settings).tolist() == expected.tolist()


def test_hint_score_compares_importance_inside_and_outside_region():
    hint = HintBoxes(np.float32([[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1]]), np.float32([3, 1]))
    regions = np.float32([[0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0, 1, 0.5], [0, 0, 1, 1]])
    assert score_regions_by_hint(hint, regions) == pytest.approx([3 / (3 + 1 / 3), 0, 1.5 / (1.5 + 0.5), 0.5])


def test_detr_detects_object_in_real_image(real_data, tmp_path):
    with zipfile.ZipFile(real_data / "vqa2-sample/train2014.zip") as archive:
        archive.extract("train2014/COCO_train2014_000000000025.jpg", tmp_path / "images")  # a giraffe on the right
    config, weights = ComponentConfig("detr", {"short_side": 384}), hub.download_hub_snapshot("facebook/detr-resnet-50")
    store = extract_features(tmp_path, tmp_path / "images", extractor=config, files=[weights])
    assert store.features.shape == (36, 2048)
    assert np.abs(store.boxes[:2] - [0.6, 0.14, 0.94, 0.84]).max(1).min() < 0.06


@pytest.mark.usefixtures("real_data")
def test_bert_vector_averages_first_token_of_each_word():
    encoder = BertSentenceEncoder(hub.download_hub_snapshot("google-bert/bert-base-uncased"), CPU)
    tokens = encoder.tokenizer("Is it snowboarding?", return_tensors="pt")
    assert " ".join(tokens.tokens()) == "[CLS] is it snow ##boarding ? [SEP]"
    with torch.no_grad():
        states = encoder.model(**tokens, output_hidden_states=True).hidden_states
    expected = torch.cat([state[0, 1:4].mean(0) for state in states[:-5:-1]]).numpy()
    actual = encoder(["Is it snowboarding?", "A much longer question that pads the first one, does it not?"])[0]
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_hub_revision_is_pinned_at_first_use(scene_files, tmp_path, monkeypatch):
    def plan_address_and_revision(results_name, latest_revision):
        monkeypatch.setattr(hub, "resolve_hub_revision", lambda _: latest_revision)
        overrides = {"extractors.grid.pretrained": True, "tables": {"main": {}}}
        plan = studies.Plan(studies.create_config(scene_files, tmp_path / results_name, overrides))
        phase = plan.graph[studies.get_only_run(plan).training_directory]
        return phase.address, phase.stage.usage.revisions["timm/test_convnext"]

    address, revision = plan_address_and_revision("one", "aaa")
    assert revision == "aaa"
    assert plan_address_and_revision("one", "bbb") == (address, revision)
    assert plan_address_and_revision("other", "bbb")[0] != address


@pytest.mark.parametrize(
    ("remote_files", "expected"),
    [
        (["model.safetensors", "pytorch_model.bin"], ["model.safetensors"]),
        (["pytorch_model.bin", "config.yaml"], ["pytorch_model.bin"]),
        (
            ["model.safetensors.index.json", WEIGHT_SHARD, "pytorch_model.bin"],
            [WEIGHT_SHARD, "model.safetensors.index.json"],
        ),
        (["model.safetensors.index.json"], f"nor {WEIGHT_SHARD}"),
        (None, "gated model.*hf auth login"),
    ],
)
def test_hub_download_has_one_complete_set_of_weights(tmp_path, monkeypatch, remote_files, expected):
    def download_snapshot(repository_id, allow_patterns, **_):
        if remote_files is None:
            raise GatedRepoError("401", response=Mock())
        for file_name in remote_files:
            if any(fnmatch(file_name, pattern) for pattern in allow_patterns):
                (tmp_path / file_name).write_text(json.dumps({"weight_map": {"weight": WEIGHT_SHARD}}))
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            hub.download_hub_snapshot("lab/model")
    else:
        assert sorted(path.name for path in hub.download_hub_snapshot("lab/model").iterdir()) == expected
