"""Job tracking, with stub scripts in place of Slurm's commands. test_slurm.py uses a real cluster."""

import asyncio
import os
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from snakemake.resources import Resources
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from vqaflow.engine.graph import ResourceRequest
from vqaflow.engine.launch import Job, Launch
from vqaflow.engine.store import ResultStore
from vqaflow.scheduler import bridge, executor, slurm
from vqaflow.scheduler.runner import JobRunner
from vqaflow.scheduler.slurm import AllocationTracker, query_slurm_seconds_left
from vqaflow.scheduler.time_limits import TimeLimitResolver

from tests.support import studies

ADDRESS = "train/phase"
PARTITIONS = """\
PartitionName=cpu Default=YES QoS=N/A MaxTime=2-00:00:00
PartitionName=gpu Default=NO QoS=N/A Hidden=YES MaxTime=08:00:00
PartitionName=debug Default=NO QoS=short MaxTime=UNLIMITED"""
SACCTMGR = """case "$4" in
qos) printf 'normal|\\nshort|00:30:00\\nlong|7-00:00:00\\n' ;;
user) echo lab ;;
association) case "$6" in account=lab) echo '|12:00:00||long,normal' ;; *) echo '||short|normal,short' ;; esac ;;
esac"""


@pytest.fixture
def set_command(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def write_script(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write_script


@pytest.mark.parametrize("prefers_sacct", [False, True])
@pytest.mark.parametrize(
    ("squeue", "sacct", "expected"),
    [
        ("echo '7|RUNNING|gpu|n1|None'", "exit 1", "RUNNING"),
        ("echo 'CLUSTER: other'; echo '7|PREEMPTED|gpu|n1|None'", "exit 1", "PREEMPTED"),
        ("echo '7|PENDING|gpu||BeginTime'", "echo '7|PREEMPTED|gpu|n1|None'", "PENDING"),  # requeued
        ("true", "echo '7|CANCELLED by 1000|gpu|n1|None'", "CANCELLED"),  # after MinJobAge
        ("true", "exit 1", slurm.PURGED_JOB_STATUS.state),
        ("exit 1", "echo '7|TIMEOUT|gpu|n1|None'", "TIMEOUT"),
        ("exit 1", "exit 1", None),
    ],
)
def test_job_state_combines_squeue_and_sacct(set_command, squeue, sacct, prefers_sacct, expected):
    set_command("squeue", squeue)
    set_command("sacct", sacct)
    status = slurm.query_job_statuses(["7"], "name", [], prefers_sacct).get("7")
    assert (status and status.state) == expected


@pytest.mark.parametrize(
    ("resources", "expected"),
    [
        ({}, 12 * 60),  # the association's limit
        ({"slurm_partition": "gpu"}, 8 * 60),
        ({"slurm_partition": "cpu,gpu", "qos": "long"}, 8 * 60),
        ({"qos": "long"}, 48 * 60),  # the QOS replaces the association's limit, but not the partition's
        ({"slurm_extra": "'--qos=short'"}, 30),
        ({"slurm_partition": "debug"}, 30),
        ({"slurm_account": "guests"}, 30),  # the account's default QOS
    ],
    ids=str,
)
def test_time_limit_is_minimum_of_partition_qos_and_association(set_command, resources, expected):
    set_command("scontrol", f"echo '{PARTITIONS}'")
    set_command("sacctmgr", SACCTMGR)
    limits = TimeLimitResolver(None, {"train": Resources.from_mapping(resources)}, qos=None)
    assert limits.get_limit("train").max_minutes == expected


@pytest.mark.parametrize(("time_left", "expected"), [("0:59", 59), ("1-02:03:04", 93784), ("UNLIMITED", None)])
def test_job_reads_its_remaining_time_from_squeue(set_command, monkeypatch, time_left, expected):
    set_command("squeue", f"echo {time_left}")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert query_slurm_seconds_left() == expected


def test_job_without_squeue_reads_its_end_time_from_the_environment(set_command, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert query_slurm_seconds_left() is None
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 600))
    assert query_slurm_seconds_left() == pytest.approx(600, abs=30)


class ExecutorHarness:
    """The executor with one training job, a mock scheduler, and a stub of sbatch that counts submissions."""

    def __init__(self, directory, set_command, monkeypatch):
        self.launch, self.set_command, self.submission_count = Launch(ResultStore(directory)), set_command, 0
        self.planned_job = Job(
            name="phase",
            rule="train",
            result_names=[],
            snapshot_path=Path(),
            resource_request=ResourceRequest(1, 60),
            max_minutes=30,
        )
        self.launch.start([self.planned_job], [], [])
        self.allocations = AllocationTracker(self.launch)
        self.allocations.add_job(self.planned_job, [ADDRESS])
        marker = self.launch.get_done_marker_path("train", "phase")
        self.job = SimpleNamespace(name="train", output=[str(marker)], attempt=1, restart_times=2)
        self.executor = object.__new__(executor.TrackingSlurmExecutor)
        self.executor.workflow, self.executor.logger = Mock(), Mock()
        self.executor.workflow.executor_settings.init_seconds_before_status_checks = 5
        self.executor.run_uuid, self.executor._submitted_job_clusters, self.executor._failed_nodes = "x", set(), set()
        self.executor.initialize(self.allocations)
        self.executor.print_job_error = Mock()
        self.sbatch_error = None
        monkeypatch.setattr(executor.Executor, "run_job", self._submit)

    def _submit(self, job):
        self.submission_count += 1
        if self.sbatch_error:
            message = f"SLURM sbatch failed. The error message was 'sbatch: error: {self.sbatch_error}'.\n"
            self.executor.report_job_error(SubmittedJobInfo(job), message)

    def save_checkpoint(self):
        scratch = self.launch.store.get_scratch_directory(ADDRESS)
        scratch.path.mkdir(parents=True)
        scratch.checkpoint_path.touch()

    def poll(self, state=None):
        """Poll once, with squeue reporting `state` (None: purged; "": not submitted), and return the outcome's name."""
        self.set_command("squeue", f"echo '7|{state}|gpu|n1|None'" if state else "true")
        active = [SubmittedJobInfo(self.job, "7", {"slurm_logfile": Path("absent.log")})] if state != "" else []
        scheduler, self.submission_count = Mock(), 0
        self.executor.workflow.scheduler = scheduler

        async def list_active_jobs():
            return [job async for job in self.executor.check_active_jobs(active)]

        if asyncio.run(list_active_jobs()):
            return "active"
        if scheduler.error_callback.called:
            return "retry" if self.job.attempt == 1 else "failure"
        return "success" if scheduler.finish_callback.called else "resubmission" * self.submission_count


@pytest.fixture
def harness(tmp_path, set_command, monkeypatch):
    return ExecutorHarness(tmp_path, set_command, monkeypatch)


@pytest.mark.parametrize(
    ("state", "without_progress", "with_progress"),
    [
        ("RUNNING", "active", "active"),
        ("COMPLETED", "success", "success"),
        ("PREEMPTED", "resubmission", "resubmission"),
        ("CANCELLED", "failure", "failure"),
        ("OUT_OF_MEMORY", "retry", "retry"),
        *((state, "retry", "resubmission") for state in ("TIMEOUT", "FAILED", "NODE_FAIL", None)),
    ],
)
def test_only_failure_without_saved_progress_uses_a_retry(harness, state, without_progress, with_progress):
    assert harness.poll(state) == without_progress
    harness.save_checkpoint()
    assert harness.poll(state) == with_progress
    assert harness.poll(state) == without_progress  # the same checkpoint is no further progress


def test_purged_job_succeeds_if_its_done_marker_exists(harness):
    harness.launch.get_done_marker_path("train", "phase").touch()
    assert harness.poll() == "success"


def test_time_limit_doubles_after_each_timeout_up_to_the_maximum(harness):
    requests = []
    for _ in range(3):
        requests.append(harness.planned_job.compute_time_limit_minutes(1, harness.allocations.timeout_counts["phase"]))
        harness.launch.get_timeout_marker_path("train", "phase").touch()
        harness.poll("FAILED")
    assert requests == [11, 22, 30]


def test_submission_limit_is_transient_unless_user_has_no_queued_job(harness):
    harness.sbatch_error = "QOSGrpSubmitJobsLimit"
    harness.executor.run_job(harness.job)
    assert {harness.poll("") for _ in range(15)} == {"resubmission"}
    harness.sbatch_error = "AssocMaxSubmitJobLimit"
    outcomes = [harness.poll("") for _ in range(executor.MAX_IDLE_REJECTIONS + 1)]
    assert outcomes == ["resubmission"] * executor.MAX_IDLE_REJECTIONS + ["failure"]


def test_permanent_sbatch_rejection_is_not_retried(harness):
    harness.sbatch_error = "Invalid qos specification"
    harness.executor.run_job(harness.job)
    assert harness.job.attempt > harness.job.restart_times
    assert "sbatch refused it: Invalid qos" in harness.executor.print_job_error.call_args.args[1]


def test_changed_snakemake_internals_raise_version_error():
    with pytest.raises(WorkflowError, match=r"cannot use snakemake .* pip install .*snakemake~=9\.27"):
        bridge.verify_dag_settings(SimpleNamespace(dag_settings=object()), bridge.find_dag_settings())
    with pytest.raises(WorkflowError, match="has no attribute run_uuid"):
        executor.install_slurm_executor(SimpleNamespace(scheduler=SimpleNamespace(_executor=object(), keepgoing=True)))


def test_result_is_found_despite_nfs_negative_lookup_cache(scene_files, tmp_path, monkeypatch):
    """Simulate NFS: a path that was missing stays missing on this node until it lists the parent directory."""
    plan = studies.Plan(studies.create_config(scene_files, tmp_path, {"blind": True, "tables": {"main": {}}}))
    producer, *other_results = plan.list_pending_results()
    consumer = next(result for result in other_results if producer in result.dependencies)
    studies.compute_results(plan, [producer])
    nfs_cache, stat, scandir = SimpleNamespace(is_stale=False), os.stat, os.scandir

    def check_visible(path):
        if nfs_cache.is_stale and str(path).startswith(str(producer.directory.path)):
            raise FileNotFoundError(path)

    def list_directory(path):
        nfs_cache.is_stale &= str(path) != str(producer.directory.path.parent)
        check_visible(path)
        return scandir(path)

    monkeypatch.setattr(os, "stat", lambda path, **options: check_visible(path) or stat(path, **options))
    monkeypatch.setattr(os, "scandir", list_directory)
    nfs_cache.is_stale = True
    assert not producer.directory.record_path.exists()
    JobRunner(Launch(plan.store), plan.build_single_result_job(consumer))._wait_for_inputs(plan.build_spec(consumer))
    assert producer.directory.record_path.exists()

    nfs_cache.is_stale = True
    plan.refresh_store_state()
    assert producer in plan.store_state.finished
