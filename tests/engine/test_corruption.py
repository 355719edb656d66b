"""A result with an empty, truncated or modified file is rebuilt if it is inexpensive, and reported otherwise."""

import json
import shutil
from dataclasses import replace

import pytest
from vqaflow.engine.record import Record
from vqaflow.engine.stage import ResultDirectory

NEW_GAMMA = {"tables": {"main": {"rows": {"gamma": [0, 2, 3]}}}}


def find_store_path(checkout, pattern):
    """Return the first path in the store of `checkout` that matches `pattern`."""
    return sorted(checkout.directory.glob(f"results/store/{pattern}"))[0]


@pytest.mark.slow
def test_corrupt_inexpensive_results_and_products_are_rebuilt(checkout):
    examples = find_store_path(checkout, "encode/*/examples.parquet")
    tex = checkout.study_directory / "tables/main.tex"
    original_bytes = {path: path.read_bytes() for path in (examples, tex, checkout.study_directory / "scores.csv")}
    examples.write_bytes(original_bytes[examples][:500])
    find_store_path(checkout, "score/*/result.json").write_text("")
    tex.write_text("")
    (checkout.study_directory / "scores.csv").write_text("my own notes")
    assert "examples.parquet has 500 bytes" in checkout.run_command("vqaflow", "status").output
    assert checkout.run_snakemake() == ["all", "encode", "page", "score", "tabulate"]
    assert {path: path.read_bytes() for path in original_bytes} == original_bytes
    assert checkout.run_snakemake() == []

    for path in (tex, checkout.study_directory / "scores.csv"):
        path.write_text("more notes")
    checkout.write_config({"tables": {"renamed": {"rows": {"gamma": [0]}}}})
    checkout.run_snakemake()
    backups = {path.name: path.read_text() for path in checkout.study_directory.rglob("*.edited*")}
    assert backups == {
        "scores.csv.edited": "my own notes",
        "scores.csv.edited2": "more notes",
        "main.tex.edited": "more notes",
    }
    assert not list(checkout.study_directory.glob("tables/main.[mc]*"))


@pytest.mark.slow
def test_corrupt_expensive_result_is_reported_and_not_rebuilt(checkout):
    optimizer = find_store_path(checkout, "train/*warm_up*/optimizer.safetensors")
    optimizer.write_bytes(b"cut")
    assert f"{optimizer.relative_to(checkout.directory)} has 3 bytes" in checkout.run_command("snakemake", "-c2").output
    checkout.write_config(NEW_GAMMA)
    process = checkout.run_command("snakemake", "-c2", check=False)
    assert process.returncode == 1
    assert f"or delete {optimizer.parent.relative_to(checkout.directory)}" in process.output
    assert "Traceback" not in process.output
    assert optimizer.read_bytes() == b"cut"
    shutil.rmtree(optimizer.parent)
    assert checkout.run_snakemake().count("train") == 2


def test_keep_restores_an_unreadable_record_without_training(checkout):
    find_store_path(checkout, "train/*warm_up*/result.json").write_text("")
    assert "`vqaflow keep` writes it anew" in checkout.run_command("vqaflow", "status").output
    checkout.run_command("vqaflow", "keep", "--yes")
    checkout.write_config(NEW_GAMMA)
    assert checkout.run_snakemake("--dry-run").count("train") == 1


def test_checksum_mismatch_fails_the_reading_job_and_every_attempt_is_logged(checkout):
    weights = find_store_path(checkout, "train/*warm_up*/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    checkout.write_config(NEW_GAMMA)
    checkout.run_command("snakemake", "-c2", "--retries", "1", check=False)
    log = find_store_path(checkout, "_logs/train/*g3*").read_text()
    assert log.count("--- Attempt") == log.count("model.safetensors has changed since it was made") == 2


@pytest.mark.slow
def test_table_notes_differences_in_hardware_libraries_and_input_builds(checkout):
    """Simulate a warm-up that was rebuilt on another machine before a new γ is trained from it."""
    assert "made alike" not in checkout.read_main_table()
    warm_up = ResultDirectory(find_store_path(checkout, "train/*warm_up*"))
    record = Record.read(warm_up.record_path)
    other_machine = {"hardware": ["NVIDIA H100, bfloat16"], "versions": record.versions | {"torch": "9.9"}}
    replace(record, content="other bytes", **other_machine).write(warm_up)
    checkout.write_config(NEW_GAMMA)
    assert checkout.run_snakemake().count("train") == 1
    assert f"trained on [{record.hardware[0]}] and [NVIDIA H100, bfloat16]" in checkout.read_main_table()
    assert f"trained with torch {record.versions['torch']} and 9.9" in checkout.read_main_table()
    assert f"different builds of {warm_up.address}" in checkout.read_main_table()


def test_scores_are_rebuilt_when_the_content_of_the_weights_changes(checkout):
    record = find_store_path(checkout, "train/*lp_focal*/result.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"content": "other bytes"}))
    assert checkout.run_snakemake("--dry-run") == ["all", "page", "predict", "score", "tabulate"]
