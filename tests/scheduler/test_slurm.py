"""On a real one-node Slurm with a production site's restrictions, as a user who is not root."""

import json
import re
import signal
from collections import Counter

from tests.support import clusters, studies
from tests.support.clusters import list_submitted_jobs, wait_until

pytestmark = clusters.CLUSTER_TEST_MARKS
TWELVE_RUNS = {"seeds": [0, 1], "tables": {"main": {"rows": {"gamma": [0, 1, 2, 3, 4, 5]}}}}
STEP_COUNT = 160
# Under Slurm, each step takes a second and records its job id. It also edits the config and this file, as a user
# might while the next allocation is queued.
SLOW_LOSS = """
import os, pathlib, time
from vqaflow.objectives import bce
from vqaflow.options import ObjectiveSettings

class Settings(ObjectiveSettings):
    pass

class Objective(bce.Objective):
    def forward(self, model, batch):
        if "SLURM_JOB_ID" in os.environ:
            time.sleep(1)
            config = pathlib.Path("config/config.yaml")
            config.write_text(config.read_text().replace("epochs: 80", "epochs: 7"))
            pathlib.Path("slow.py").write_text("raise SystemExit('the edited code ran')")
            with open("steps", "a") as file:
                print(os.environ["SLURM_JOB_ID"], file=file)
        return super().forward(model, batch)
"""
SLOW_ROW = {"objective": "slow", "training": {"epochs": 80, "batch_size": 81}}


def write_slow_study(directory, scene_files, other_rows=()):
    (directory / "slow.py").write_text(SLOW_LOSS)
    table = {"rows": [SLOW_ROW, *other_rows], "baseline": None}
    overrides = {"blind": True, "objectives.slow.file": "slow.py", "job_hours": 0, "tables": {"main": table}}
    studies.write_config(directory, studies.create_config(scene_files, "results", overrides))


def read_steps(directory):
    """Return the Slurm job id of each step that has run."""
    return (directory / "steps").read_text().split() if (directory / "steps").exists() else []


def list_active_jobs(on_cluster):
    return on_cluster.run_as_root("squeue", "--all", "--noheader", "--user=nobody", "--format=%i").split()


def test_twelve_runs_need_two_submissions_and_score_like_separate_jobs(on_cluster, scene_files, tmp_path):
    studies.write_config(tmp_path, studies.create_config(scene_files, "results", TWELVE_RUNS))
    on_cluster("snakemake", "--profile", "slurm")
    jobs = list_submitted_jobs(on_cluster)
    requests = {
        (re.match(r"rule_([a-z]+)", job["Comment"])[1], "gpu" in job.get("TresPerJob", ""), job["Partition"])
        for job in jobs
    }
    assert requests == {("extract", True, "gpu"), ("train", True, "gpu")}
    assert len(jobs) == 2
    assert all(job["TimeLimit"] != "UNLIMITED" and "MinMemoryNode" in job for job in jobs)

    studies.run_command("snakemake", "-c2", "--config", "results_dir=local", "job_hours=0", cwd=tmp_path)
    cluster_scores = studies.read_scores(tmp_path / "results/tiny").drop(columns="run")
    assert cluster_scores.equals(studies.read_scores(tmp_path / "local/tiny").drop(columns="run"))


def test_study_survives_preemption_a_submission_limit_and_five_allocations(on_cluster, scene_files, tmp_path):
    write_slow_study(tmp_path, scene_files, [{"objective": "bce", "seed": seed} for seed in range(4)])
    studies.run_command("snakemake", "-c2", "--config", "results_dir=local", cwd=tmp_path)
    on_cluster.run_as_root("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxWall=1")

    with on_cluster.start_command("vqaflow", "run", "--profile", "slurm", "--retries", "0") as process:
        wait_until(lambda: len(read_steps(tmp_path)) >= 3, process)
        on_cluster.run_as_root("srun", "--partition=urgent", "--exclusive", "--time=1", "true")
        exit_code = process.wait(clusters.TIMEOUT_SECONDS)
    output = (tmp_path / "output.txt").read_text()
    assert exit_code == 0, output

    steps, jobs = read_steps(tmp_path), {job["JobId"]: job for job in list_submitted_jobs(on_cluster)}
    assert jobs[steps[0]]["JobState"] == "PREEMPTED"
    assert "QOSMaxSubmitJobPerUserLimit" in output
    assert {job["TimeLimit"] for job in jobs.values()} == {"00:01:00"}
    # Each allocation resumed from the step at which the previous one had stopped, so none ran twice.
    steps_by_job = Counter(steps)
    assert (len(steps), len(steps_by_job) >= 5) == (STEP_COUNT, True)
    (log,) = tmp_path.glob("results/store/_logs/train/*slow*.log")
    positions = re.findall(r"Resuming at epoch (\d+), step (\d+)", log.read_text())
    resumed_steps = [2 * (int(epoch) - 1) + int(step) for epoch, step in positions]
    assert resumed_steps == [steps.index(job_id) for job_id in list(steps_by_job)[1:]]

    def read_products(name):
        weights = sorted((tmp_path / name).glob("store/train/*/model.safetensors"))
        return [path.read_bytes() for path in (tmp_path / name / "tiny/tables/main.csv", *weights)]

    assert len(read_products("local")) > 5
    assert read_products("results") == read_products("local")


def test_scancel_stops_study_and_ctrl_c_cancels_queued_jobs(on_cluster, scene_files, tmp_path):
    write_slow_study(tmp_path, scene_files)
    with on_cluster.start_command("vqaflow", "run", "--profile", "slurm") as process:
        wait_until(lambda: len(read_steps(tmp_path)) >= 2, process)
        (job_id,) = list_active_jobs(on_cluster)
        on_cluster("scancel", job_id)
        assert process.wait(120) == 1
    assert re.search(rf"Slurm job {job_id} \(train .*slow.*\) was cancelled", (tmp_path / "output.txt").read_text())
    assert len(list_submitted_jobs(on_cluster)) == 1

    write_slow_study(tmp_path, scene_files)
    assert re.search("pending +interrupted", on_cluster("vqaflow", "status"))
    with on_cluster.start_command("vqaflow", "run", "--profile", "slurm") as process:
        wait_until(lambda: len(set(read_steps(tmp_path))) == 2, process)
        process.send_signal(signal.SIGINT)
        process.wait(120)
    assert [job["JobState"] in ("CANCELLED", "COMPLETING") for job in list_submitted_jobs(on_cluster)] == [True, True]
    assert "Resuming at epoch" in next(tmp_path.glob("results/store/_logs/train/*slow*.log")).read_text()


def run_and_list_submitted_rules(on_cluster, checkout):
    """Run the study on the cluster, and return the rules that Snakemake started inside the submitted jobs."""
    previous_job_ids = {job["JobId"] for job in list_submitted_jobs(on_cluster) if job}
    logs = {path: path.read_text() for path in checkout.directory.glob("results/store/_logs/*/*.log")}
    on_cluster("snakemake", "--profile", "slurm", "--slurm-keep-successful-logs", cwd=checkout.directory)
    assert {path: path.read_text() for path in logs} == logs
    started_rules = []
    for job in list_submitted_jobs(on_cluster):
        if job and job["JobId"] not in previous_job_ids:
            (output,) = checkout.directory.glob(f".snakemake/slurm_logs/**/{job['JobId']}.log")
            started_rules += set(re.findall(r"^(?:local)?rule (\w+):", output.read_text(), re.M))
    return sorted(started_rules)


def test_cluster_jobs_compute_only_new_results_after_edit_new_gamma_and_move(on_cluster, checkout, tmp_path):
    checkout = checkout.move_to(tmp_path / "before")
    checkout.append_to_module("cli.__init__", "# a comment\n")
    checkout.write_config({"tables": {"main": {"rows": {"gamma": [0, 2, 3]}}}})
    assert run_and_list_submitted_rules(on_cluster, checkout) == ["train"]

    checkout = checkout.move_to(tmp_path / "after")
    assert run_and_list_submitted_rules(on_cluster, checkout) == []
    checkout.append_to_module("evaluation.accuracy", "ADDED_CONSTANT = 1\n")
    previous_scores = checkout.list_stored_addresses("score/*")
    assert run_and_list_submitted_rules(on_cluster, checkout) == []
    assert len(checkout.list_stored_addresses("score/*") - previous_scores) == 3
    assert set(studies.read_scores(checkout.study_directory).gamma) == {0, 2, 3}


def test_plan_and_submissions_respect_partition_and_qos_limits(on_cluster):
    options = ["--profile", "slurm", "--configfile", "config/lp-focal.yaml"]

    def find_longest_request():
        output = on_cluster("vqaflow", "plan", "--json", *options)
        jobs = json.JSONDecoder().raw_decode(output)[0]["jobs"]  # standard error follows
        planned_minutes = sorted(job["minutes"] for job in jobs if job["allocation"] == 1)
        dry_run = on_cluster("snakemake", "-n", *options)
        rules = "|".join({job["rule"] for job in jobs})
        submissions = re.findall(rf"^rule (?:{rules}):$.*?runtime=(\d+)", dry_run, re.S | re.M)
        assert sorted(map(int, submissions)) == planned_minutes
        return planned_minutes[-1]

    assert 15 * 60 < find_longest_request() <= 16 * 60
    on_cluster.run_as_root("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxWall=5:00:00")
    assert find_longest_request() == 300
    on_cluster.run_as_root("scontrol", "update", "PartitionName=gpu", "MaxTime=03:00:00")
    assert find_longest_request() == 180
