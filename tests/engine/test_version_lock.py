"""The stored outputs, and `make lock`."""

import json
import shutil
import sys

import pytest
from vqaflow.planning.registry import ComponentRegistry

from tests.stored import lock
from tests.support import studies

HALVED_GAMMA_PATCH = """
_compute_focal_weights = compute_focal_weights
def compute_focal_weights(log_p, gamma):
    return _compute_focal_weights(log_p, gamma / 2)
"""
REVERSED_BATCHES_PATCH = """
_sample_epoch_batches = TrainingData.sample_epoch_batches
TrainingData.sample_epoch_batches = lambda *args, **kwargs: _sample_epoch_batches(*args, **kwargs)[::-1]
"""
PUNCTUATION_TOKEN_PATCH = """
_tokenize_texts = tokenize_texts
def tokenize_texts(texts, max_tokens):
    return [[*tokens, "?"][:max_tokens] for tokens in _tokenize_texts(texts, max_tokens)]
"""
DOUBLED_LOSS_PATCH = """
class Objective(Objective):
    def forward(self, model, batch):
        return {name: 2 * loss for name, loss in super().forward(model, batch).items()}
"""


def test_every_unit_reproduces_its_stored_outputs():
    registry = ComponentRegistry()
    expected, actual = json.loads(lock.OUTPUTS_PATH.read_text()), lock.compute_unit_outputs(registry)
    assert lock.find_lock_errors(expected, actual, registry.lock) == []
    expected_versions = {key: entry["versions"] for key, entry in expected.items()}
    assert {key: entry["versions"] for key, entry in actual.items()} == expected_versions, "run `make lock`"


@pytest.fixture
def make_lock(checkout):
    """A function that runs `make lock` in `checkout` with the given options, and returns the completed process."""
    shutil.copytree(studies.REPOSITORY_ROOT / "tests", checkout.directory / "tests")
    shutil.copy(studies.REPOSITORY_ROOT / "CHANGELOG.md", checkout.directory)
    return lambda *options: checkout.run_command(sys.executable, "-m", "tests.stored.lock", *options, check=False)


@pytest.mark.slow
def test_moving_code_to_another_module_retrains_nothing_after_make_lock(checkout, make_lock):
    for package, name in [("models", "batch"), ("training", "loop")]:
        path = checkout.directory / f"pipeline/vqaflow/{package}/{name}.py"
        path.rename(path.with_stem(f"moved_{name}"))
        path.write_text(f"from vqaflow.{package}.moved_{name} import *\n")
    assert "train" in checkout.run_snakemake("--dry-run")
    assert "The lock is outdated" in make_lock("--check").output
    assert make_lock().returncode == make_lock("--check").returncode == 0
    assert checkout.run_snakemake() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module_name", "patch", "changed_result"),
    [
        ("objectives.base", HALVED_GAMMA_PATCH, "train/updn-lp_focal"),
        ("training.training_data", REVERSED_BATCHES_PATCH, "train/updn-warm_up"),
        ("data.vocabularies", PUNCTUATION_TOKEN_PATCH, "tokenize/"),
    ],
    ids=["loss", "order", "tokenizer"],
)
def test_make_lock_rejects_a_change_of_behaviour(checkout, make_lock, module_name, patch, changed_result):
    lock_path = checkout.directory / "pipeline/vqaflow/lock.json"
    original_lock = lock_path.read_text()
    checkout.append_to_module(module_name, patch)
    process = make_lock()
    assert process.returncode == 1
    assert f"usual: {changed_result}" in process.output
    assert lock_path.read_text() == original_lock


@pytest.mark.slow
def test_make_lock_requires_a_changelog_entry_for_a_new_version(checkout, make_lock):
    checkout.append_to_module("objectives.rubi", DOUBLED_LOSS_PATCH)
    checkout.raise_unit_version("objective rubi")
    assert "CHANGELOG.md should say" in make_lock().output
    with (checkout.directory / "CHANGELOG.md").open("a") as file:
        file.write("`objective rubi` 2 trains RUBi again.")
    assert make_lock().returncode == 0
