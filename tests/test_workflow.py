"""End-to-end tests through Snakemake, in a copy of the checkout whose path has a space and a quote."""

import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from collections import Counter

import pytest
import yaml
from vqaflow.engine.launch import Launch

from tests.support import studies

SLOW_LOSS = """
import pathlib, time
from vqaflow.objectives import bce
from vqaflow.options import ObjectiveSettings

class Settings(ObjectiveSettings):
    pass

class Objective(bce.Objective):
    def forward(self, model, batch):
        self.steps = getattr(self, "steps", 0) + 1
        while self.steps > 1 and not pathlib.Path("go").exists():
            time.sleep(0.05)
        if pathlib.Path("fail").exists():
            raise ValueError("an error in user code")
        return super().forward(model, batch)
"""


def test_run_prints_table_and_rerun_computes_nothing(finished_checkout, checkout):
    assert finished_checkout.read_main_table() in finished_checkout.output
    assert "generated scenes" in finished_checkout.read_main_table()
    assert "The results are in results/tiny" in finished_checkout.output
    assert "Nothing to be done" in finished_checkout.rerun_output
    shutil.rmtree(checkout.directory / ".snakemake")
    for path in checkout.directory.rglob("*"):
        os.utime(path)
    assert set(checkout.run_snakemake("-c1", "--set-resources", "train:mem_mb=1")) <= {"all", "page"}


@pytest.mark.parametrize("delete_metadata", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_config_edit_recomputes_and_reverting_it_reuses_results(checkout, delete_metadata):
    def run_with_overrides(overrides):
        if delete_metadata:
            shutil.rmtree(checkout.directory / ".snakemake")
        checkout.write_config(overrides)
        return checkout.run_snakemake()

    original_table, original_hashes = checkout.read_main_table(), checkout.hash_outputs()
    executed_rules = run_with_overrides({"tables": {"main": {"rows": {"gamma": [0, 5]}}}})
    assert executed_rules == ["all", "page", "predict", "score", "tabulate", "train"]
    assert set(studies.read_scores(checkout.study_directory).gamma) == {0, 5}
    assert run_with_overrides({}) == ["all", "page", "tabulate"]
    assert checkout.read_main_table() == original_table
    assert original_hashes.items() < checkout.hash_outputs().items()

    prune_output = checkout.run_command("vqaflow", "prune", input="n\n").output
    assert "train/updn-lp_focal-g5" in prune_output
    assert "g2" not in prune_output
    assert checkout.hash_outputs() != original_hashes
    checkout.run_command("vqaflow", "prune", input="y\n")
    assert checkout.hash_outputs() == original_hashes
    assert checkout.run_snakemake() == []


def configure_slow_loss(checkout, *other_rows):
    (checkout.directory / "slow.py").write_text(SLOW_LOSS)
    rows = [{"objective": "slow"}, *other_rows]
    checkout.write_config({"objectives.slow.file": "slow.py", "tables": {"main": {"rows": rows}}})


@pytest.mark.slow
def test_running_jobs_ignore_later_edits_to_code_and_config(checkout):
    configure_slow_loss(checkout, {"objective": "focal"}, {"objective": "slow", "seed": 1})
    with checkout.start_snakemake(core_count=1) as process:
        try:
            while not list(checkout.directory.glob("results/store/_work/train/*slow*/progress.json")):
                assert process.poll() is None
                time.sleep(0.1)
            status = checkout.run_command("vqaflow", "status").output
            assert re.search(r"slow.*in progress\s+epoch 1 of 2, \d+:\d\d:\d\d left", status)
            assert "pending" in checkout.run_command("vqaflow", "tables").output
            for name in ("slow.py", "pipeline/vqaflow/objectives/focal.py", "pipeline/vqaflow/models/updn.py"):
                (checkout.directory / name).write_text("raise SystemExit('the edited code ran')")
            checkout.write_config({"training.epochs": 7})
        finally:
            (checkout.directory / "go").touch()
        output = process.communicate()[0]
    assert process.returncode == 0, output
    runs = studies.read_scores(checkout.study_directory).drop_duplicates("run")
    histories = [json.loads((checkout.directory / run / "run.json").read_text())["history"] for run in runs.run]
    assert list(map(len, histories)) == [2, 4, 2]


def test_failed_run_is_marked_in_table_and_other_runs_finish(checkout):
    configure_slow_loss(checkout, {"objective": "focal"})
    (checkout.directory / "fail").touch()
    assert checkout.run_command("snakemake", "-c1", check=False).returncode == 1
    assert re.search(r"\| slow +\| +failed.*\n\| Focal +\| +\d+\.\d\d", checkout.read_main_table())
    status = checkout.run_command("vqaflow", "status").output
    assert re.search(r"Focal.* +done", status)
    assert "an error in user code" in (checkout.directory / re.search(r"failed +see (.*)", status)[1]).read_text()


def test_config_error_has_no_traceback(checkout):
    process = checkout.run_command("snakemake", "-c1", "--config", "gama=3", check=False)
    assert "Did you mean gamma?" in process.output
    assert "Traceback" not in process.output


@pytest.mark.slow
@pytest.mark.parametrize("kilobytes", [700, 1500, 2600])
def test_full_disk_is_reported_and_corrupts_no_result(scene_files, tmp_path, kilobytes):
    disk, config = tmp_path / "disk", studies.create_config(scene_files, tmp_path / "disk", {"models.updn.hidden": 96})
    disk.mkdir()
    mount_command = f"mount -t tmpfs -o size={kilobytes}k none disk"
    if studies.run_command("sh", "-c", mount_command, cwd=tmp_path, check=False).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        plan = studies.Plan(config)
        results, launch = plan.list_pending_results(), Launch(plan.store)
        plan.prepare_launch(launch, map(plan.build_single_result_job, results), map(plan.build_spec, results))
        for result in results:
            try:
                studies.compute_results(plan, [result])
            except Exception:
                break
        arguments = launch.build_job_arguments(plan.build_single_result_job(result))
        process = studies.run_command(sys.executable, *arguments, cwd=tmp_path, check=False)
        assert "is full. Free some space" in process.output
        assert "Traceback" not in process.output
        studies.run_command("mount", "-o", "remount,size=50m", disk, cwd=tmp_path)
        assert len(studies.read_scores(studies.run_study(config).study_directory.path)) == 4
    finally:
        studies.run_command("umount", "--lazy", disk, cwd=tmp_path)


def test_snakemake_report_contains_products(checkout):
    checkout.run_snakemake("--report", "out.html")
    assert all(name in (checkout.directory / "out.html").read_text() for name in ("main.md", "scores.csv", "Tables"))


@pytest.mark.slow
def test_wheel_runs_outside_checkout(finished_checkout, tmp_path):
    studies.run_command(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, cwd=studies.REPOSITORY_ROOT)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    env = studies.build_environment(PYTHONPATH=str(tmp_path / "site"))
    studies.run_command("vqaflow", "init", "x", cwd=tmp_path, env=env)
    assert yaml.safe_load((tmp_path / "x/slurm/profile.yaml").read_text())["executor"] == "slurm"
    second_init = studies.run_command("vqaflow", "init", "x", cwd=tmp_path, env=env, check=False)
    assert "would be overwritten" in second_init.output
    shutil.copy(finished_checkout.directory / "config/config.yaml", tmp_path / "x/config")
    studies.run_command("snakemake", "-c2", cwd=tmp_path / "x", env=env)
    (tmp_path / "x/Snakefile").unlink()  # as in a project directory of vqaflow 0.1
    assert (tmp_path / "site/snakemake_logger_plugin_vqaflow").is_dir()
    output = studies.run_command("vqaflow", "run", "-c2", "--snakemake-output", cwd=tmp_path / "x", env=env).output
    assert "site/vqaflow/_workflow" in output
    assert (tmp_path / "x/results/tiny/tables/main.md").read_text() == finished_checkout.read_main_table()


def iter_started_rules(checkout, process):
    """Yield the rule of each result when its attempt starts. This reads the logs, since a job has several results."""

    def count_attempts():
        logs = checkout.directory.glob("results/store/_logs/*/*.log")
        return Counter({log: log.read_text().count("--- Attempt") for log in logs})

    threading.Thread(target=process.stdout.read, daemon=True).start()
    previous_counts = count_attempts()
    while process.poll() is None:
        time.sleep(0.005)
        counts = count_attempts()
        yield from (log.parent.name for log in counts - previous_counts)
        previous_counts = counts


@pytest.mark.slow
def test_outputs_are_bit_identical_after_twenty_kills(checkout):
    """Each SIGKILL comes at a random time during the first, second or third result of an invocation."""
    checkout.write_config({"training.epochs": 30, "checkpoint_minutes": 0.002})
    shutil.rmtree(checkout.directory / "results")
    checkout.run_snakemake()
    expected_hashes = checkout.hash_outputs()
    records = checkout.directory.glob("results/store/*/*/result.json")
    seconds_by_rule = {path.parents[1].name: json.loads(path.read_text())["seconds"] for path in records}
    rng, killed_rules = random.Random(0), []
    while len(killed_rules) < 20 or not {"branch", "train", "predict"} < set(killed_rules):
        assert len(killed_rules) < 60
        shutil.rmtree(checkout.directory / "results")
        while True:
            with checkout.start_snakemake(core_count=1) as process:
                rules = iter_started_rules(checkout, process)
                for _ in range(rng.randint(1, 3)):
                    if (rule := next(rules, None)) not in killed_rules:  # prefer a rule that has not been killed yet
                        break
                if rule is None:
                    assert process.wait() == 0
                    break
                time.sleep(rng.uniform(0, seconds_by_rule.get(rule, 1)))  # a shard leaves no record
                os.killpg(process.pid, signal.SIGKILL)
            killed_rules.append(rule)
            checkout.run_snakemake("--unlock")
        assert checkout.hash_outputs() == expected_hashes
    print("Killed during:", *killed_rules)
