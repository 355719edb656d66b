"""The cost estimates of `vqaflow plan`."""

import json
from collections import Counter

import pytest
from vqaflow import cli
from vqaflow.cli.plan import estimate_cost
from vqaflow.engine.graph import ResourceRequest
from vqaflow.engine.store import ResultStore
from vqaflow.engine.timings import TimingHistory, TimingSample
from vqaflow.maintenance.invocations import Invocation
from vqaflow.scheduler.study_loading import build_plan

from tests.support import studies

SHIPPED_STUDIES = ["attention-fusion", "config", "debiasing", "lp-focal"]


def estimate_shipped_study(name, directory, job_hours):
    overrides = {"data_dir": directory, "results_dir": directory, "job_hours": job_hours}
    plan = build_plan(Invocation([studies.REPOSITORY_ROOT / f"config/{name}.yaml"], overrides))
    return estimate_cost(plan, limits=None)


def assert_fits_in_15_minutes(name, directory):
    """Check the study's jobs with a 15-minute limit and with one job per result, and return both estimates."""
    short, unlimited = (estimate_shipped_study(name, directory, job_hours) for job_hours in (0.25, 0))
    assert max(job.minutes for job in short.jobs) <= 15
    assert all(job.estimated_minutes <= job.minutes for job in short.jobs)
    assert Counter(job.name for job in short.jobs) == {job.name: job.allocations for job in short.jobs}
    assert {job.allocations for job in unlimited.jobs} == {1}
    assert max(sum(address.startswith("train/") for address in job.results) for job in unlimited.jobs) == 1
    return short, unlimited


def test_long_phase_is_split_into_allocations_that_cover_its_work(tmp_path):
    short, unlimited = assert_fits_in_15_minutes("attention-fusion", tmp_path)
    longest = max(unlimited.jobs, key=lambda job: job.estimated_minutes)
    allocations = [job for job in short.jobs if longest.results[0] in job.results]
    assert 15 < longest.estimated_minutes < sum(job.estimated_minutes for job in allocations)
    assert short.gigabytes > short.download_gigabytes > 19  # COCO's images
    assert not [path for path in tmp_path.glob("store/*") if not path.name.startswith("_")]


@pytest.mark.slow
@pytest.mark.parametrize("name", SHIPPED_STUDIES)
def test_no_job_of_shipped_study_exceeds_job_hours(tmp_path, name):
    assert_fits_in_15_minutes(name, tmp_path)


def test_pretrained_row_is_estimated_from_test_question_count_and_resumes(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text("{}")
    table = {"rows": [{"pretrained": str(tmp_path / "model")}]}
    overrides = {"device": "auto", "job_hours": 8, "tables": {"main": table}}
    plan = studies.Plan(studies.create_config(tmp_path, tmp_path, overrides))
    jobs = [job for job in estimate_cost(plan, limits=None).jobs if job.rule == "predict"]
    assert [job.minutes for job in jobs] == [480, 480]
    assert sum(job.estimated_minutes for job in jobs) == pytest.approx(2 * 214_354 / 10 / 60, rel=0.1)


def test_measured_timings_replace_defaults_after_study_finishes(scene_files, tmp_path, monkeypatch, capsys):
    def run_plan(*options, **overrides):
        studies.write_config(tmp_path, studies.create_config(scene_files, tmp_path / "results", overrides))
        cli.main(["plan", "--configfile", "config/config.yaml", *options])
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    before = json.loads(run_plan("--json"))
    assert ({job["estimate"] for job in before["jobs"]}, before["reused"]) == ({"default"}, [])
    assert "defaults for slow hardware" in run_plan()

    studies.run_study(studies.create_config(scene_files, tmp_path / "results"))
    assert "nothing to compute" in run_plan()
    after = json.loads(run_plan("--json", seeds=[0, 1]))
    assert [(job["rule"], job["estimate"]) for job in after["jobs"]] == [("train", "measured")]
    assert after["jobs"][0]["results"][0] not in after["reused"]
    assert any(address.startswith("features/") for address in after["reused"])
    assert "from finished jobs on CPU" in run_plan(seeds=[0, 1])
    wider = json.loads(run_plan("--json", **{"models.updn.hidden": 32}))
    assert wider["measured_share"] < 0.5


def test_estimate_scales_loop_time_and_ignores_local_runs_for_slurm(tmp_path):
    def create_sample(setup_seconds):
        defaults = {"default_working_seconds": 100, "default_loading_seconds": 0, "default_disk_mb": 10, "threads": 1}
        measured = {"loop_seconds": 20, "setup_seconds": setup_seconds, "disk_mb": 5}
        return TimingSample(**defaults, **measured, hardware="H100, bfloat16", is_from_slurm=False)

    timings = TimingHistory(ResultStore(tmp_path))
    request = ResourceRequest(1, 1000, disk_mb=40, timing_keys=("key",))
    for setup_seconds in (9, 1):
        timings.record_sample(request, create_sample(setup_seconds))
    estimate = timings.estimate_resources(request, is_for_slurm=False)
    assert (estimate.working_seconds, estimate.loading_seconds, estimate.disk_mb) == (201, 8, 20)
    assert timings.estimate_resources(request, is_for_slurm=True) == request
