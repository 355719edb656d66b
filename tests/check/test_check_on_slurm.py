"""`vqaflow check --profile slurm`, and the errors that prevent a study from starting, on a real one-node Slurm."""

import re
import shutil

import pytest
import yaml

from tests.check.test_check import list_failed_topics, parse_verdicts
from tests.support import clusters, studies
from tests.support.clusters import list_submitted_jobs

pytestmark = clusters.CLUSTER_TEST_MARKS
CHECK_COMMAND = "vqaflow check --profile slurm"


@pytest.fixture
def run_shell(on_cluster, scene_files, tmp_path):
    """A function that runs a shell command on the login node, and returns its output and exit code."""
    config = studies.create_config(scene_files, "results", {"blind": True, "tables": {"main": {}}})
    studies.write_config(tmp_path, config)

    def run(command):
        python_path = f"PYTHONPATH={studies.REPOSITORY_ROOT / 'pipeline'}"
        script = f"({command}) 2>&1; echo $?"
        output = on_cluster.run_as_root("env", python_path, "unshare", "--mount", "sh", "-c", script)
        output, _, exit_code = output.rstrip().rpartition("\n")
        return output, int(exit_code)

    run.list_jobs = lambda: list_submitted_jobs(on_cluster)
    return run


def set_training_resources(directory, **resources):
    path = directory / "slurm/profile.yaml"
    profile = yaml.safe_load(path.read_text())
    profile["set-resources"]["train"] = resources
    path.write_text(yaml.safe_dump(profile))


def test_check_submits_one_short_job_with_training_resources(run_shell, tmp_path):
    set_training_resources(tmp_path, slurm_partition="gpu", gres="gpu:1", slurm_extra="'--nice=7'", runtime=2880)
    output, exit_code = run_shell(f"{CHECK_COMMAND} --config device=auto")
    assert (list_failed_topics(output), exit_code) == (["GPU"], 1), output
    assert "no NVIDIA driver" in output
    (job,) = run_shell.list_jobs()
    assert (job["Partition"], job["Nice"], job["TimeLimit"]) == ("gpu", "7", "00:15:00")
    assert "gpu" in job["TresPerNode"]


def test_shipped_profile_passes_and_invalid_partition_is_reported(run_shell, tmp_path):
    output, exit_code = run_shell(CHECK_COMMAND)
    assert (parse_verdicts(output)["locks"], list_failed_topics(output), exit_code) == ("ok", [], 0), output
    assert "gpu" in run_shell.list_jobs()[0]["TresPerJob"]

    set_training_resources(tmp_path, slurm_partition="a100", gpu=1)
    output, exit_code = run_shell(CHECK_COMMAND)
    assert re.search("ERROR +job .*invalid partition specified: a100.* Correct", output), output
    assert exit_code == 1


def test_directories_not_shared_with_compute_node_are_reported(run_shell, scene_files):
    mount_local_disk = f"mkdir local && mount -t tmpfs none local && cp -r {scene_files} local/data"
    shorten_timeout = "sed -i 's/latency-wait: 60/latency-wait: 2/' slurm/profile.yaml"
    check = f"{CHECK_COMMAND} --config results_dir=local/results data_dir=local/data"
    output, exit_code = run_shell(f"{mount_local_disk} && {shorten_timeout} && {check}")
    assert (list_failed_topics(output), exit_code) == (["results_dir", "data"], 1), output


def test_node_local_locks_are_reported(run_shell):
    """With an overlay mount, the login node and the job see the same files but have separate locks."""
    overlay = "mkdir results low work && mount -t overlay none -o lowerdir=low,upperdir=results,workdir=work results"
    output, exit_code = run_shell(f"{overlay} && {CHECK_COMMAND}")
    assert (list_failed_topics(output), exit_code) == (["locks"], 1), output


def test_request_that_would_stay_pending_forever_is_reported(run_shell):
    run_shell("sacctmgr -i modify qos normal set MaxTRESPerJob=mem=1G")
    output, exit_code = run_shell(CHECK_COMMAND)
    assert re.search("ERROR +job .*can never start: QOSMaxMemoryPerJob", output), output
    assert (exit_code, [job["JobState"] for job in run_shell.list_jobs()]) == (1, ["CANCELLED"])


@pytest.mark.skipif(not shutil.which("conda"), reason="detectron2 needs conda")
def test_detectron2_environment_is_solved_for_gpu_and_checked(run_shell, tmp_path):
    """A conda wrapper records CONDA_OVERRIDE_CUDA and clears it, which causes the CPU build that must be reported."""
    (tmp_path / "conda").write_text(
        f'#!/bin/sh\n[ "$1" = env ] && echo "$CONDA_OVERRIDE_CUDA" > cuda_override\n'
        f'CONDA_OVERRIDE_CUDA= exec {shutil.which("conda")} "$@"\n'
    )
    (tmp_path / "conda").chmod(0o755)
    (tmp_path / "weights.pkl").touch()
    overrides = {"device": "auto", "features": "detectron2", "extractors.detectron2.weights": "weights.pkl"}
    config = yaml.safe_load((tmp_path / "config/config.yaml").read_text())
    studies.write_config(tmp_path, studies.create_config(config["data_dir"], "results", overrides))
    # The cluster has no network, so the environment is created outside it.
    environment = studies.build_environment(PYTHONPATH=str(studies.REPOSITORY_ROOT / "pipeline"))
    environment["PATH"] = f"{tmp_path}:{environment['PATH']}"
    create_command = ["snakemake", "--profile", "slurm", "--sdm", "conda", "--conda-create-envs-only"]
    studies.run_command(*create_command, cwd=tmp_path, env=environment)
    assert (tmp_path / "cuda_override").read_text() == "12.9\n"

    output, exit_code = run_shell("snakemake --profile slurm --sdm conda")
    assert re.search(r"CPU build of torch, but its jobs get a GPU.* install -p \S*\.snakemake/conda/", output), output
    assert (exit_code, any(run_shell.list_jobs())) == (1, False)
    output, _ = run_shell(f"{CHECK_COMMAND} --sdm conda")
    assert re.search(r"ERROR +detectron2 .*is a CPU build.* install -p \S*\.snakemake/conda/", output), output
    output, exit_code = run_shell(f"{CHECK_COMMAND} --sdm conda --config device=cpu")
    assert (parse_verdicts(output)["detectron2"], exit_code) == ("ok", 0), output
    assert len(list(tmp_path.glob(".snakemake/conda/*/bin/python"))) == 1  # the check reuses the study's environment
    shutil.rmtree(tmp_path / ".snakemake")  # the environment takes gigabytes
