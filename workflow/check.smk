# The single job of `vqaflow check`.

import sys
from pathlib import Path

from vqaflow.check.job import CheckDirectory
from vqaflow.config.files import find_config_file

PATH_PATTERNS = CheckDirectory(Path("{check_dir}"))

if workflow.is_main_process:
    from vqaflow.scheduler.check_coordinator import CheckCoordinator

    if not workflow.overwrite_configfiles:

        configfile: find_config_file("config.yaml")

    coordinator = CheckCoordinator(workflow)


def select_conda_environment(wildcards):
    return "envs/detectron2.yaml" if CheckDirectory(Path(wildcards.check_dir)).needs_conda_marker.exists() else None


rule train:
    """Run the checks. The rule is named train so that it gets a training job's account, partition and GPU."""
    output:
        str(PATH_PATTERNS.response_path),
    log:
        str(PATH_PATTERNS.job_log),
    conda:
        select_conda_environment
    resources:
        mem_mb=4000,
    params:
        python=sys.executable,
    shell:
        # The code snapshot makes vqaflow importable in detectron2's conda environment too.
        "PYTHONPATH=$(echo {wildcards.check_dir}/*.pyz)${{PYTHONPATH:+:$PYTHONPATH}} "
        "{params.python:q} -m vqaflow.check.job {wildcards.check_dir} 2>{log}"


# Override the profile's runtime, because a training job's time limit would keep this job queued for long.
workflow.get_rule("train").resources["runtime"] = 15


onstart:
    coordinator.prepare_job()


onsuccess:
    coordinator.report_findings()
