"""`vqaflow prune` deletes only results that vqaflow wrote and that no study references."""

import shutil
import subprocess

import pytest

from tests.support import checkouts, studies

ONLY_BASELINE = {"tables": {"main": {"rows": {"gamma": [0]}}}}


def run_prune(checkout):
    """Run `vqaflow prune`, and return the labels of the training phases that it deleted."""
    previous_addresses = checkout.list_stored_addresses("train/*")
    checkout.run_command("vqaflow", "prune", "--yes")
    deleted_addresses = previous_addresses - checkout.list_stored_addresses("train/*")
    return sorted(address.removeprefix("train/").rpartition("-")[0] for address in deleted_addresses)


@pytest.mark.slow
def test_invocation_with_overrides_makes_no_result_prunable(checkout):
    checkout.run_snakemake("--config", "tables={main: {rows: {gamma: [0]}}}")
    (checkout.directory / "overlay.yaml").write_text("tables: {main: {rows: {gamma: [0]}}}")
    checkout.run_snakemake("--configfile", "config/config.yaml", "overlay.yaml")
    assert run_prune(checkout) == []
    assert not {"train", "predict", "score"} & set(checkout.run_snakemake())


@pytest.mark.slow
def test_second_study_with_same_name_makes_no_result_prunable(checkout, tmp_path):
    second = checkouts.copy_checkout(tmp_path / "second")
    second.write_config(ONLY_BASELINE | {"results_dir": str(checkout.directory / "results")})
    second.run_snakemake()
    assert run_prune(checkout) == []
    shutil.rmtree(checkout.directory / "config")  # a study that cannot be planned keeps its recorded results
    second.run_command("vqaflow", "prune", "--yes")
    assert len(checkout.list_stored_addresses("train/*")) == 3


@pytest.mark.slow
def test_prune_skips_result_that_becomes_referenced_during_prompt(checkout):
    checkout.write_config(ONLY_BASELINE)
    checkout.run_snakemake()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["vqaflow", "prune"], cwd=checkout.directory, env=checkout.env, **pipes) as prune:
        assert any("train/updn-lp_focal-g2" in line for line in prune.stdout)
        checkout.write_config()
        prune.communicate("y\n")
    assert prune.returncode == 0
    assert len(checkout.list_stored_addresses("train/*")) == 3


def test_prune_preserves_user_files_in_store(checkout):
    store = checkout.directory / "results/store"
    (run,) = store.glob("train/*lp_focal*")
    copies = [shutil.copytree(run, store / "train" / name) for name in ("best-model-for-paper", f"copy-of-{run.name}")]
    notes = next(store.glob("predict/*lp_focal*")) / "notes.txt"
    notes.write_text("mine")
    checkout.write_config(ONLY_BASELINE)
    checkout.run_snakemake()
    assert run_prune(checkout) == ["updn-lp_focal-g2-s0"]
    assert all((copy / "model.safetensors").exists() for copy in copies)
    assert notes.exists()


def test_prune_preserves_directory_that_vqaflow_did_not_write(tmp_path):
    drafts = [tmp_path / "scratch/store" / name / "draft.tex" for name in ("thesis/chapter1", "_work/thesis/chapter2")]
    for draft in drafts:
        draft.parent.mkdir(parents=True)
        draft.write_text("years of work")
    studies.run_command("vqaflow", "prune", "--yes", "--config", "results_dir=scratch", cwd=tmp_path)
    assert all(draft.exists() for draft in drafts)


@pytest.mark.slow
def test_failed_plan_makes_no_result_prunable(checkout):
    checkout.write_config({"training.learning_rate": 1e30})
    assert checkout.run_command("snakemake", "-c2", check=False).returncode == 1
    assert run_prune(checkout) == []
