"""Only new and changed images are extracted, and a stopped extraction resumes."""

import os
import signal
import zipfile

import numpy as np
import pytest
from PIL import Image
from vqaflow import cli
from vqaflow.engine import interruption
from vqaflow.engine.status import StoreState
from vqaflow.errors import UserError
from vqaflow.features.extractors import grid
from vqaflow.features.store import FeatureStore
from vqaflow.planning.jobs import JobPlanner

from tests.support import studies

IMAGE_COUNT = 40
# Appends one line to a file for each image that it extracts.
USER_EXTRACTOR = """
from vqaflow.features.extractors import grid

class Settings(grid.Settings):
    pass

class Extractor(grid.Extractor):
    def prepare(self, image):
        with open("extracted", "a") as file:
            print(image.size, file=file)
        return super().prepare(image)
"""


def write_images(directory, image_ids, seed=0):
    directory.mkdir(exist_ok=True)
    for image_id in image_ids:
        pixels = np.random.default_rng([seed, image_id]).integers(0, 256, (32, 32, 3), np.uint8)
        Image.fromarray(pixels).save(directory / f"{image_id}.png")


def create_config(directory, results="results", image_source="images", **overrides):
    rows = [f"{image_id},Is it?,yes\n" for image_id in range(1, 9)]
    (directory / "q.csv").write_text("image,question,answer\n" + "".join(rows))
    data = {"source": "table", "questions": "q.csv", "photos": image_source}
    defaults = {"data": data, "shards": 2, "tables": {"main": {}}}
    return studies.create_config(directory, directory / results, defaults | overrides)


@pytest.fixture
def extract_features(tmp_path, monkeypatch):
    """Return a function that builds the feature store, and returns the extracted image count and the store's bytes."""
    calls, prepare = [], grid.Extractor.prepare
    monkeypatch.setattr(grid.Extractor, "prepare", lambda self, image: calls.append(1) or prepare(self, image))
    write_images(tmp_path / "images", range(1, IMAGE_COUNT + 1))

    def build_store(forced_rule=None, **overrides):
        calls.clear()
        plan = studies.Plan(create_config(tmp_path, **overrides))
        plan.store_state = StoreState(plan.graph, lambda result: result.rule == forced_rule)
        features = studies.get_only_run(plan).features
        JobPlanner(plan, plan.list_pending_results(), core_count=1)  # assigns the reusable features to the shards
        studies.compute_results(plan, plan.store_state.list_pending_results([plan.graph[features]]))
        return len(calls), features.store.read_bytes()

    return build_store


def test_store_after_adding_changing_and_removing_images_equals_full_extraction(extract_features, tmp_path):
    assert extract_features()[0] == IMAGE_COUNT
    write_images(tmp_path / "images", [0, 100, 101])
    write_images(tmp_path / "images", [5], seed=1)
    (tmp_path / "images/20.png").unlink()
    count, content = extract_features()
    assert (count, content) == (4, extract_features(results="fresh")[1])

    write_images(tmp_path / "images", [5])  # restores the image that the first store has
    assert extract_features()[0] == 0


def test_image_features_do_not_depend_on_batch_size(extract_features, tmp_path):
    overrides = {"extractors.grid": {"backbone": "timm/convnext_atto", "image_size": 64}, "shards": 1}
    extract_features(**overrides)
    write_images(tmp_path / "images", [0])
    assert extract_features(**overrides) == (1, extract_features(results="fresh", **overrides)[1])


def test_prune_keeps_old_store_until_new_store_exists(extract_features, tmp_path, monkeypatch):
    def prune_and_count_stores():
        cli.main(["prune", "--yes", "--configfile", "config/config.yaml"])
        return len(list(tmp_path.glob("results/store/features/*")))

    extract_features()
    write_images(tmp_path / "images", [100])
    studies.write_config(tmp_path, create_config(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert (prune_and_count_stores(), extract_features()[0], prune_and_count_stores()) == (1, 1, 1)


def test_zip_reuses_features_extracted_from_directory(extract_features, tmp_path):
    extract_features()
    write_images(tmp_path / "images", [100])
    with zipfile.ZipFile(tmp_path / "images.zip", "w") as archive:
        for path in (tmp_path / "images").iterdir():
            archive.write(path, f"top/{path.name}")
    assert extract_features(image_source="images.zip")[0] == 1


@pytest.mark.parametrize("overrides", [{"extractors.grid.image_size": 64}, {"forced_rule": "extract"}], ids=str)
def test_changed_settings_and_forced_run_reuse_no_features(extract_features, tmp_path, overrides):
    extract_features()
    write_images(tmp_path / "images", [100])
    assert extract_features(**overrides)[0] == IMAGE_COUNT + 1


def test_corrupt_store_is_not_reused(extract_features, tmp_path):
    _, content = extract_features()
    (path,) = tmp_path.glob("results/store/features/*/features.h5")
    path.write_bytes(content[:-8] + b"\1" * 8)
    write_images(tmp_path / "images", [100])
    assert extract_features()[0] == IMAGE_COUNT + 1


def test_finished_shards_are_reused_after_unreadable_image_is_replaced(extract_features, tmp_path):
    (tmp_path / f"images/{IMAGE_COUNT}.png").write_text("not an image")
    with pytest.raises(UserError, match="cannot be read"):
        extract_features()
    write_images(tmp_path / "images", [IMAGE_COUNT])
    assert extract_features()[0] == IMAGE_COUNT // 2


def test_stop_signal_saves_progress_and_next_attempt_extracts_remaining_images(extract_features, monkeypatch):
    extract_batch = grid.Extractor.__call__

    def signal_and_extract(extractor, prepared):
        os.kill(os.getpid(), signal.SIGUSR1)
        return extract_batch(extractor, prepared)

    monkeypatch.setattr(interruption, "STOP_SIGNALS", [signal.SIGUSR1])
    with monkeypatch.context() as patch:
        patch.setattr(grid.Extractor, "__call__", signal_and_extract)
        with pytest.raises(UserError, match="Stopped, and saved"):
            extract_features()
    assert extract_features() == (IMAGE_COUNT - grid.Extractor.batch_size, extract_features(results="fresh")[1])


@pytest.mark.slow
def test_adding_10_images_to_3000_extracts_10(tmp_path):
    def run_workflow(results):
        (tmp_path / "extracted").write_text("")
        settings = {"file": "counting.py", **studies.TINY_CONFIG["extractors"]["grid"]}
        overrides = {"features": "counting", "extractors.counting": settings, "shards": 8}
        studies.write_config(tmp_path, create_config(tmp_path, results, **overrides))
        studies.run_command("vqaflow", "run", "-c2", "features", cwd=tmp_path)
        paths = tmp_path.glob(f"{results}/store/features/*/features.h5")
        store = max(map(FeatureStore, paths), key=lambda store: len(store.image_ids))
        return len((tmp_path / "extracted").read_text().splitlines()), store

    (tmp_path / "counting.py").write_text(USER_EXTRACTOR)
    write_images(tmp_path / "images", range(3000))
    assert run_workflow("results")[0] == 3000
    write_images(tmp_path / "images", range(3000, 3010))
    (count, store), (fresh_count, fresh_store) = run_workflow("results"), run_workflow("fresh")
    assert (count, fresh_count) == (10, 3010)
    assert store.path.read_bytes() == fresh_store.path.read_bytes()
