"""Results of vqaflow 0.2.0 keep their addresses, scores and checkpoints. test_keep.py covers vqaflow 0.1."""

import json
import os
import signal
import time

import pytest

from tests.support import checkouts, studies

RELEASE_0_2_COMMIT = "1eed6f9"
# The addresses that vqaflow 0.2.0 planned under Python 3.11.
ADDRESSES_PATH = studies.REPOSITORY_ROOT / "tests/samples/addresses-0.2.0.json"
# Python 3.13 changed the syntax tree that replaces this `print` in a digest, and Python 3.15 that of every import.
USER_LOSS = """
from vqaflow.objectives import base
from vqaflow.options import ObjectiveSettings

class Settings(ObjectiveSettings):
    verbose: bool = False

class Objective(base.BaseObjective):
    def forward(self, model, batch):
        logits = model(batch).logits
        if self.settings.verbose:
            print(f"{logits.max():.2f}")
        return {"answer": base.binary_cross_entropy(logits, batch.targets)}
"""


def list_training_addresses(directory):
    """Return the phase addresses of each model and of a user-defined loss. These depend on all upstream addresses."""
    (directory / "loss.py").write_text(USER_LOSS)
    rows = [{"objective": "mine"}, *({"model": model} for model in studies.TINY_CONFIG["models"])]
    overrides = {"data": {"source": "scenes"}, "objectives.mine.file": "loss.py", "tables": {"main": {"rows": rows}}}
    plan = studies.Plan(studies.create_config(directory, directory, overrides), [directory])
    return sorted(result.address for result in plan.graph.results if result.stage.rule in ("branch", "train"))


def test_phase_addresses_match_previous_release(tmp_path):
    assert list_training_addresses(tmp_path) == json.loads(ADDRESSES_PATH.read_text())


@pytest.mark.slow
def test_upgrade_retrains_nothing_and_resumes_interrupted_phase(tmp_path):
    checkout = checkouts.extract_release(RELEASE_0_2_COMMIT, tmp_path / "study")
    checkout.write_config()
    checkout.run_snakemake()
    table_path = checkout.study_directory / "tables/main.csv"  # without the notes, whose wording may change
    table, digests = table_path.read_text(), checkout.hash_outputs()
    long_run = {"objectives.lp_focal.training.epochs": 150, "name": "longer", "tables": {"main": {"baseline": None}}}
    checkout.write_config(long_run)
    with checkout.start_snakemake(1) as process:
        while not list(checkout.directory.glob("results/store/_work/train/*/progress.json")):
            assert process.poll() is None
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGINT)
        process.communicate()

    checkout.upgrade()
    checkout.write_config()
    assert set(checkout.run_snakemake()) <= {"all", "tabulate", "page"}
    assert (table_path.read_text(), checkout.hash_outputs()) == (table, digests)
    checkout.write_config(long_run)
    assert "Resuming at epoch" in checkout.run_command("snakemake", "-c1").output
