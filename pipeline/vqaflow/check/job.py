"""The job of `vqaflow check`, which tests a compute node, and the messages that it exchanges with the main process."""

import os
import platform
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel

from vqaflow.engine.stage import FileName, ResultDirectory
from vqaflow.engine.store import is_lock_held
from vqaflow.errors import format_list
from vqaflow.io.files import write_text
from vqaflow.io.filesystem import FILE_LOCKING_FIX, find_file_locking_error

CHECK_DIRECTORY_ENV_VAR = "VQAFLOW_CHECK"
DEVICE_CHECK_TIMEOUT_SECONDS = 240  # importing torch from a cold network file system can take minutes


class CheckDirectory(ResultDirectory):
    """The files through which `vqaflow check` and its job exchange the request, the response and the logs."""

    request_path = FileName("request.json")
    response_path = FileName("answer.json")
    needs_conda_marker = FileName("conda")
    error_reported_marker = FileName("explained")  # exists if a printed finding explains Snakemake's failure
    snakemake_log = FileName("snakemake.log")
    job_log = FileName("job.log")


class SharedDirectoryProbe(ResultDirectory):
    """A temporary directory that tests whether the main process and the job see each other's files and locks."""

    request_path = FileName("greeting")
    response_path = FileName("reply")
    lock_path = FileName("lock")


@dataclass(frozen=True)
class CheckFinding:
    topic: str
    message: str  # for an error, its cause and a suggested fix
    is_error: bool = False

    def print_line(self) -> None:
        print(f"{'ERROR' if self.is_error else 'ok':7}{self.topic:13}{self.message}", flush=True)


class CheckRequest(BaseModel):
    probe_path_by_setting: dict[str, Path]  # the keys are "results_dir" and possibly "data_dir"
    sources: list[Path]  # the user's files that jobs will read
    device: str
    detectron2_python: str | None  # the executable that must provide detectron2, if the study needs it
    timeout_seconds: float  # for a file to become visible on the other machine


class CheckResponse(BaseModel):
    hostname: str
    error_by_setting: dict[str, str]  # only for the probes that failed
    findings: list[CheckFinding]


def wait_for_file(path: Path, timeout_seconds: float) -> bool:
    deadline = time.monotonic() + timeout_seconds
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.5)
    return path.exists()


def run_node_checks(request: CheckRequest) -> CheckResponse:
    error_by_setting = {}
    for setting, path in request.probe_path_by_setting.items():
        if error := _write_probe_response(SharedDirectoryProbe(path), request.timeout_seconds):
            error_by_setting[setting] = error
    findings = list(_check_all_sources_readable(request.sources))
    if "results_dir" not in error_by_setting:
        findings.append(_check_file_locking(SharedDirectoryProbe(request.probe_path_by_setting["results_dir"])))
    if request.device == "cpu":
        findings.append(CheckFinding("GPU", "None is needed, as the study sets `device: cpu`."))
    else:
        findings.append(_run_device_subprocess("GPU", "training", sys.executable, request.device))
    if request.detectron2_python:
        findings.append(_run_device_subprocess("detectron2", "detector", request.detectron2_python, request.device))
    return CheckResponse(hostname=platform.node(), error_by_setting=error_by_setting, findings=findings)


def _write_probe_response(probe: SharedDirectoryProbe, timeout_seconds: float) -> str | None:
    """Copy the request file of `probe` to its response file. On failure, return a phrase that follows "the job"."""
    try:
        if not wait_for_file(probe.request_path, timeout_seconds):
            return "does not see what is written there"
        probe.response_path.write_bytes(probe.request_path.read_bytes())
    except OSError as error:
        return f"cannot use it ({error.strerror})"
    return None


def _check_all_sources_readable(paths: list[Path]) -> Iterator[CheckFinding]:
    if unreadable := [path for path in paths if not os.access(path, os.R_OK)]:
        fix = "Move the data to a file system that the compute nodes share."
        yield CheckFinding("data", f"The job cannot read {format_list(unreadable, 3)}. {fix}", is_error=True)
    elif paths:
        yield CheckFinding("data", "The job can read the study's files.")


def _check_file_locking(probe: SharedDirectoryProbe) -> CheckFinding:
    error = find_file_locking_error(probe.path.parent)
    if not error and not is_lock_held(FileLock(probe.lock_path)):
        error = f"The job does not see a lock that is held here, so two jobs could write one result. {FILE_LOCKING_FIX}"
    return CheckFinding("locks", error or "The job sees a lock that is held here.", is_error=bool(error))


def _run_device_subprocess(topic: str, module_name: str, python_executable: str, device: str) -> CheckFinding:
    """Run the check in `vqaflow.check.<module_name>` on `device`, in a subprocess because torch may crash or hang."""
    command = [python_executable, "-m", f"vqaflow.check.{module_name}", device]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=DEVICE_CHECK_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        message = f"The check timed out after {DEVICE_CHECK_TIMEOUT_SECONDS} s. Run nvidia-smi on that machine."
        return CheckFinding(topic, message, is_error=True)
    if process.returncode < 0:
        message = f"torch was killed by signal {-process.returncode}. Reinstall it, and unload the site's CUDA modules."
        return CheckFinding(topic, message, is_error=True)
    output = process.stderr if process.returncode else process.stdout
    return CheckFinding(topic, output.strip().rpartition("\n")[2], is_error=bool(process.returncode))


if __name__ == "__main__":
    directory = CheckDirectory(Path(sys.argv[1]))
    response = run_node_checks(CheckRequest.model_validate_json(directory.request_path.read_bytes()))
    write_text(directory.response_path, response.model_dump_json())
