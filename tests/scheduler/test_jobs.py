"""Runs share jobs, without any effect on their results or on which of them fail."""

import os
import re
import shutil
import signal
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vqaflow.batches.regions import RegionSource
from vqaflow.engine.graph import ResourceRequest, Result
from vqaflow.engine.packing import JobPacker
from vqaflow.io.files import read_json
from vqaflow.maintenance.invocations import Invocation
from vqaflow.planning.jobs import JobPlanner, should_run_on_login_node
from vqaflow.scheduler.study_loading import build_plan

from tests.support import studies

# Corrupts torch's global state, and then exits as its `exit_mode` setting says.
FAULTY_LOSS = """
import os, signal, sys
import torch
from vqaflow.objectives import bce
from vqaflow.options import ObjectiveSettings

class Settings(ObjectiveSettings):
    exit_mode: str = "none"

class Objective(bce.Objective):
    def forward(self, model, batch):
        losses = super().forward(model, batch)
        torch.Tensor.log_softmax = torch.nn.functional.log_softmax = None
        if self.settings.exit_mode == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.settings.exit_mode == "exited":
            sys.exit()
        return losses
"""
# Appended to engine/job.py: sends SIGINT to the process group as soon as a stage's function has returned.
INTERRUPT_AFTER_STAGE = """
import os, pkgutil, signal, types

def resolve_interrupting_function(name, resolve_name=pkgutil.resolve_name):
    def run_and_interrupt(stage, output):
        resolve_name(name)(stage, output)
        os.killpg(0, signal.SIGINT)
    return run_and_interrupt

pkgutil = types.SimpleNamespace(resolve_name=resolve_interrupting_function)
"""


def plan_paper_study(tmp_path, **settings):
    """Return the plan of config/lp-focal.yaml, and its jobs on a cluster."""
    overrides = {"data_dir": tmp_path, "results_dir": tmp_path} | settings
    plan = build_plan(Invocation([studies.REPOSITORY_ROOT / "config/lp-focal.yaml"], overrides))
    planner = JobPlanner(plan, plan.list_pending_results(), core_count=0)
    jobs = (planner.get_job(planner.get_result_group(result)) for result in plan.list_pending_results())
    return plan, {job.name: job for job in jobs}.values()


def test_paper_study_submits_few_jobs_and_no_short_ones(tmp_path):
    plan, jobs = plan_paper_study(tmp_path)
    login_node_rules = {job.rule for job in jobs if should_run_on_login_node(job.rule, plan.list_pending_results())}
    submitted = [job for job in jobs if job.rule not in login_node_rules]
    assert {job.rule for job in submitted} == {"train", "detect", "features"}
    assert len(submitted) <= 60
    assert all(
        job.resource_request.total_seconds > 600 and job.resource_request.time_limit_minutes <= 16 * 60
        for job in submitted
    )
    assert len(plan_paper_study(tmp_path, job_hours=4)[1]) > 2 * len(jobs)


def test_resource_request_grows_with_feature_store_size(tmp_path):
    def get_training_request(**settings):
        plan = studies.Plan(studies.create_config(tmp_path, tmp_path, {"tables": {"main": {}}} | settings))
        return plan.graph[studies.get_only_run(plan).training_directory].resource_request

    blind = get_training_request(blind=True)
    grid = get_training_request(**{"extractors.grid.image_size": 224})
    stored_mb = 123_287 * 49 * 2048 * 2 / 1e6
    assert stored_mb < grid.memory_mb - blind.memory_mb < 1.1 * stored_mb
    assert grid.total_seconds - blind.total_seconds > stored_mb / 100


@st.composite
def generate_graphs(draw):
    results = []
    for index in range(draw(st.integers(1, 25))):
        dependencies = draw(st.lists(st.sampled_from(results), max_size=2, unique=True)) if results else []
        request = ResourceRequest(1, draw(st.integers(1, 500)))
        stage = SimpleNamespace(store=draw(st.sampled_from([None, "a", "b"])), is_expensive=draw(st.booleans()))
        results.append(Result(stage, str(index), None, None, request, "", dependencies, []))
    return results


@given(generate_graphs(), st.sampled_from([0, 400, 10**6]), st.integers(0, 4))
def test_job_groups_partition_results_and_depend_only_on_earlier_preparatory_groups(results, max_seconds, core_count):
    def collect_stores(group_results):
        return frozenset(result.stage.store for result in group_results) - {None}

    groups = JobPacker(max_seconds, core_count, collect_stores).pack_results(results)
    assert Counter(result for group in groups for result in group.results) == Counter(results)
    prepared = set()
    for group in groups:
        for index, result in enumerate(group.results):
            assert set(result.dependencies) <= prepared | set(group.results[:index])
        expensive_count = sum(result.stage.is_expensive for result in group.results)
        total_seconds = sum(result.resource_request.total_seconds for result in group.results)
        assert expensive_count <= 1 or total_seconds <= max_seconds
        if group.is_preparatory:  # it succeeds despite failed results, so each needs a dependent that reports it
            assert all(any(result in other.dependencies for other in results) for result in group.results)
            prepared |= set(group.results)


@pytest.mark.slow
def test_crash_exit_and_global_state_do_not_affect_other_runs_of_job(checkout):
    (checkout.directory / "faulty.py").write_text(FAULTY_LOSS)
    rows = [{"objective": "faulty", "objectives.faulty.exit_mode": mode} for mode in ("killed", "exited", "none")]
    table = {"rows": [*rows, {"objective": "focal"}], "baseline": None}
    checkout.write_config({"objectives.faulty.file": "faulty.py", "tables": {"main": table}})
    process = checkout.run_command("snakemake", "-c1", check=False)
    assert (process.returncode, len(re.findall("^(?:local)?rule train:", process.output, re.M))) == (1, 1)
    assert re.findall(r"\| +(failed|\d+\.\d\d) +\|.*\n", checkout.read_main_table())[:2] == ["failed", "failed"]
    assert checkout.read_main_table().count("\n|") - 1 == 4
    scores = studies.read_scores(checkout.study_directory)
    assert len(scores.query("objective in ['faulty', 'focal']").run.unique()) == 2
    log_paths = re.findall(r"failed +see (.*)", checkout.run_command("vqaflow", "status").output)
    killed_log, exited_log = ((checkout.directory / log).read_text() for log in log_paths)
    assert "ended by SIGKILL. It may have run out of memory." in killed_log
    assert "SystemExit" in exited_log


@pytest.mark.slow
def test_failed_warm_up_in_preparatory_job_fails_only_its_dependent_runs(scene_files, tmp_path):
    rows = {"objectives.warm_up.training.learning_rate": [1e30, 1e-3], "gamma": [1, 2]}
    overrides = {"blind": True, "objective": "focal", "tables": {"main": {"rows": rows, "baseline": None}}}
    plan = studies.Plan(config := studies.create_config(scene_files, "results", overrides))
    phases = [result for result in plan.graph.results if result.rule == "train"]
    phase_seconds = max(phase.resource_request.total_seconds for phase in phases)
    studies.run_command("vqaflow", "init", ".", cwd=tmp_path)
    studies.write_config(tmp_path, config | {"job_hours": 1.5 * 3.2 * phase_seconds / 3600})  # two phases fit in a job
    process = studies.run_command("snakemake", "-c2", cwd=tmp_path, check=False)
    assert process.returncode == 1
    assert "loss became" in process.output
    statuses = re.findall(r"Focal.* seed \d +(\w+)", studies.run_command("vqaflow", "status", cwd=tmp_path).output)
    assert statuses == ["failed", "failed", "done", "done"]


@pytest.mark.slow
def test_ctrl_c_saves_checkpoint_and_prints_resume_message(checkout):
    checkout.write_config({"objectives.lp_focal.training.epochs": 150, "tables": {"main": {"baseline": None}}})
    with checkout.start_snakemake(1) as process:
        while not (progress_files := list(checkout.directory.glob("results/store/_work/train/*/progress.json"))):
            assert process.poll() is None
            time.sleep(0.02)
        for _ in range(2):  # the second Ctrl-C falls in the grace period
            os.killpg(process.pid, signal.SIGINT)
            time.sleep(0.02)
        output = process.communicate()[0]
    assert "Run the same command to continue" in output.splitlines()[-1]
    assert "Traceback" not in output
    assert progress_files[0].with_name("checkpoint.safetensors").exists()
    assert re.search(r"LP-Focal, γ = 2, seed 0 +pending +interrupted", checkout.run_command("vqaflow", "status").output)
    assert "Resuming at epoch" in checkout.run_command("snakemake", "-c1", "train").output
    (run_file,) = checkout.directory.glob(f"results/store/train/{progress_files[0].parent.name}/run.json")
    assert len(read_json(run_file)["history"]) == 152


def test_feature_store_is_opened_once_per_job(scene_files, tmp_path, monkeypatch):
    open_calls, open_store = [], RegionSource.open
    monkeypatch.setattr(RegionSource, "open", lambda *args: open_calls.append(args) or open_store(*args))
    studies.run_study(studies.create_config(scene_files, tmp_path))
    assert len(open_calls) == 1


@pytest.mark.slow
def test_until_trains_every_phase_and_forcerun_supersedes_scores(checkout):
    expected_hashes = checkout.hash_outputs()
    assert checkout.run_snakemake("--until", "train", "--forcerun", "train") == ["train"] * 3 + ["until"]
    assert "0 of 2 runs done" in checkout.run_command("vqaflow", "status").output
    assert checkout.run_snakemake().count("predict") == 2
    assert checkout.hash_outputs() == expected_hashes


@pytest.mark.slow
def test_interrupt_after_last_step_still_stores_phase(checkout):
    checkout.append_to_module("engine.job", INTERRUPT_AFTER_STAGE)
    checkout.write_config({"tables": {"main": {"rows": {"gamma": [3]}, "baseline": None}}})
    with checkout.start_snakemake(1, "train") as process:
        assert "Run the same command" in process.communicate()[0]
    assert len(checkout.list_stored_addresses("train/*g3*")) == 1


@pytest.mark.slow
def test_job_grouping_respects_runtime_set_in_profile(tmp_path):
    options = ["--configfile", "config/lp-focal.yaml", "--config", f"data_dir={tmp_path}", f"results_dir={tmp_path}"]
    options += ["--set-resources", "train:runtime=4h", "--quiet", "all"]
    studies.run_command("vqaflow", "init", ".", cwd=tmp_path)
    for name in ("scontrol", "sacct"):  # stubs, so that no real cluster is queried
        (tmp_path / name).symlink_to(shutil.which("false"))
    env = studies.build_environment()
    env["PATH"] = f"{tmp_path}:{env['PATH']}"
    output = studies.run_command("snakemake", "-n", "--profile", "slurm", *options, cwd=tmp_path, env=env).output
    plan, _ = plan_paper_study(tmp_path, job_hours=4)
    assert JobPlanner(plan, plan.list_pending_results(), core_count=0).format_summary() in output
