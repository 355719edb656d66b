"""Two concurrent workflows that share one results directory."""

import time

import pytest
from vqaflow.features.store import FeatureStore

from tests.support import checkouts

# Every job except the first blocks until a file named "go" exists.
GATED_EXTRACTOR = """
import pathlib, time
import torch
from vqaflow.options import ExtractorSettings

class Settings(ExtractorSettings):
    pass

class Extractor:
    batch_size = 4

    def __init__(self, settings, files, device):
        while pathlib.Path("first").exists() and not pathlib.Path("go").exists():
            pathlib.Path("blocked").touch()
            time.sleep(0.05)
        pathlib.Path("first").touch()

    def prepare(self, image):
        return torch.tensor([image.getpixel((12, 12))]) / 255

    def __call__(self, prepared):
        return [(colour, torch.tensor([[0.0, 0, 1, 1]])) for colour in prepared]
"""


def start_until_second_shard(directory, results_directory, shard_count):
    """Start a workflow in `directory`, and return its process once its second shard is blocked."""
    checkout = checkouts.copy_checkout(directory)
    (directory / "gated.py").write_text(GATED_EXTRACTOR)
    overrides = {"name": directory.name, "results_dir": str(results_directory), "shards": shard_count}
    checkout.write_config(overrides | {"features": "gated", "extractors.gated.file": "gated.py"})
    process = checkout.start_snakemake(1, "--until", "features")
    while not (directory / "blocked").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.1)
    return process


@pytest.mark.slow
def test_concurrent_plans_with_different_shard_counts_build_one_complete_store(tmp_path):
    processes = {
        name: start_until_second_shard(tmp_path / name, tmp_path / "results", shard_count)
        for name, shard_count in {"two": 2, "four": 4}.items()
    }
    for name, process in processes.items():
        (tmp_path / name / "go").touch()
        output = process.communicate()[0]
        assert process.returncode == 0, output
    (path,) = tmp_path.glob("results/store/features/*/features.h5")
    assert len(FeatureStore(path).image_ids) == 90
