"""`vqaflow check`: run the check's Snakefile, with its findings on the terminal and Snakemake's output in a log."""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from vqaflow.check.job import CHECK_DIRECTORY_ENV_VAR, CheckDirectory, CheckFinding
from vqaflow.config.files import WORKFLOW_DIRECTORY
from vqaflow.engine.store import generate_unique_name

CHECK_SNAKEFILE = WORKFLOW_DIRECTORY / "workflow/check.smk"
SLURM_PROFILE_FIX = "Correct the account, the partition or the GPU request in the profile."
SHARED_PATHS_FIX = f"The compute nodes must share the working directory and the environment {sys.prefix}."
# The first pattern that matches Snakemake's log is reported, with its group as the cause.
FIX_BY_LOG_PATTERN = {
    r"sbatch refused it: (.+)": SLURM_PROFILE_FIX,
    r"(Error running conda info)": "Install conda (Miniforge), or omit --sdm conda if the study needs no detectron2.",
    r"Exception in run_job for rule train: (.+)": SLURM_PROFILE_FIX,
    r"Error: (profile directory given .*? found)": "Run this in the directory that has the profile, or give its path.",
    r"(Could not create conda environment)": "Check the network and the disk quota.",
    r"(Slurm job \d+ \(train\) can never start: [\w ]+)": SLURM_PROFILE_FIX,
    r"(Slurm job \d+ \(train\) was cancelled)": "",
    r"(Slurm job \d+ \(train\) ended as [\w ]+)": SHARED_PATHS_FIX,
    r"(?s:.*)(?:Error|Exception|: error)(?: in .*)?:\s+(.+)": "",  # the last error of any other type
}


def check_environment(arguments: argparse.Namespace) -> None:
    """Run `vqaflow check`, and exit with status 1 if any check fails."""
    options = [option for profile in arguments.profile for option in ("--profile", profile)]
    for name in ("configfile", "config", "sdm"):
        if values := getattr(arguments, name):
            options += [f"--{name}", *values]
    if not _run_check_workflow(options):
        sys.exit(1)
    print("All checks passed.")


def _run_check_workflow(snakemake_options: list[str]) -> bool:
    """Run `CHECK_SNAKEFILE` with `snakemake_options`, and return whether it succeeded."""
    directory = CheckDirectory(Path(".snakemake/check") / generate_unique_name())
    directory.path.mkdir(parents=True)
    command = [sys.executable, "-m", "snakemake", str(directory.response_path), "--snakefile", str(CHECK_SNAKEFILE)]
    command += ["--cores", "1", "--retries", "0", "--nolock", *snakemake_options]
    with directory.snakemake_log.open("w") as log:
        process = subprocess.Popen(command, stderr=log, env=os.environ | {CHECK_DIRECTORY_ENV_VAR: str(directory.path)})
        try:
            has_failed = process.wait() != 0
        except KeyboardInterrupt:
            process.wait()  # Snakemake received the signal too, and cancels its queued job
            shutil.rmtree(directory.path, ignore_errors=True)
            sys.exit("The check was interrupted.")
    if has_failed and not directory.error_reported_marker.exists():
        message = f"{_diagnose_job_failure(directory.snakemake_log)} The logs are in {directory.path}."
        CheckFinding("job", message, is_error=True).print_line()
    else:
        shutil.rmtree(directory.path, ignore_errors=True)
    return not has_failed


def _diagnose_job_failure(log_path: Path) -> str:
    """Return a message with the cause and the suggested fix, if the Snakemake log at `log_path` shows them."""
    log = log_path.read_text(errors="replace")
    for pattern, suggested_fix in FIX_BY_LOG_PATTERN.items():
        if match := re.search(pattern, log):
            cause = " ".join(match[1].split()).rstrip(".")
            return f"It did not run: {cause}. {suggested_fix}".rstrip()
    return "It did not run."
