"""`vqaflow check` on this machine, and the errors that prevent a study from starting. The driver and GPUs are stubs."""

import errno
import os
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from vqaflow.engine.store import ResultStore
from vqaflow.errors import UserError
from vqaflow.gpu import devices, diagnostics
from vqaflow.gpu.driver import get_torch_cuda_major

from tests.support import studies

# A stub of the libcuda functions that vqaflow calls. The attribute numbers are those of cuda.h.
DRIVER_STUB_SOURCE = """
#include <string.h>
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Tesla V100", size); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 75 ? 7 : 0; return 0; }
"""
DISABLE_FLOCK_SOURCE = """
import errno, fcntl, os
def flock(*_):
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
fcntl.flock = flock
"""
requires_driver_stub = pytest.mark.skipif(
    not shutil.which("cc") or get_torch_cuda_major() != 13, reason="it needs a C compiler, and torch built for CUDA 13"
)


@pytest.fixture
def project(scene_files, tmp_path):
    studies.write_config(tmp_path, studies.create_config(scene_files, "results", {"device": "auto"}))
    return tmp_path


def run_vqaflow(project, *arguments, **variables):
    environment = studies.build_environment(**variables)
    return studies.run_command("vqaflow", *arguments, cwd=project, check=False, env=environment)


def parse_verdicts(output):
    """Return "ok" or "ERROR" for each topic in the output of `vqaflow check`."""
    return {topic: verdict for verdict, topic in re.findall(r"^(ok|ERROR) +(\S+)", output, re.MULTILINE)}


def list_failed_topics(output):
    return [topic for topic, verdict in parse_verdicts(output).items() if verdict == "ERROR"]


def build_driver_stub(project, version):
    """Compile a stub driver for the CUDA `version`, and return the environment variables that load it."""
    (project / "driver.c").write_text(DRIVER_STUB_SOURCE)
    command = ["cc", "-shared", "-fPIC", f"-DVERSION={version}", "-o", "libcuda.so.1", "driver.c"]
    studies.run_command(*command, cwd=project)
    return {"LD_LIBRARY_PATH": str(project)}


def test_check_passes_and_leaves_no_temporary_files(project):
    process = run_vqaflow(project, "check", "--config", "device=cpu")
    topics = ["study", "job", "results_dir", "data", "locks", "GPU"]
    assert parse_verdicts(process.output) == dict.fromkeys(topics, "ok")
    assert (process.returncode, process.stderr) == (0, "")
    assert not [*project.glob(".snakemake/check/*"), *project.rglob(".vqaflow-check-*")]


def test_snakemake_failure_is_reported_as_job_error(project):
    process = run_vqaflow(project, "check", "--configfile", "absent.yaml")
    assert (parse_verdicts(process.output), process.returncode) == ({"job": "ERROR"}, 1)
    assert "No such file or directory: 'absent.yaml'" in process.output


@requires_driver_stub
def test_each_error_is_reported_with_its_fix(project):
    (project / "more.yaml").write_text("{features: detectron2, data_dir: empty}")
    variables = build_driver_stub(project, 12040)
    process = run_vqaflow(project, "check", "--configfile", "config/config.yaml", "more.yaml", **variables)
    assert parse_verdicts(process.output)["data_dir"] == "ok"  # since the study would download to it
    assert not [*project.glob("empty"), *project.glob(".vqaflow-check-*")]
    assert process.returncode == 1
    assert list_failed_topics(process.output) == ["study", "GPU"]
    assert "--sdm conda" in process.output
    expected_message = r"needs driver 580 or later, but the driver here goes up to CUDA 12\.4\..*whl/cu126"
    assert re.search(expected_message, process.output)


@requires_driver_stub
def test_study_does_not_start_on_unsupported_gpu(project):
    process = run_vqaflow(project, "run", "-c1", **build_driver_stub(project, 13000))
    assert re.search(r"does not run on Tesla V100 \(compute capability 7\.0\).*whl/cu126", process.output)
    assert process.returncode == 1
    assert not (project / "results/store/read").exists()


@pytest.mark.parametrize(
    ("capability", "error", "message"),
    [
        ((7, 0), "no kernel image is available", "does not run on Card .*whl/cu126"),
        ((13, 0), "no kernel image is available", r"has kernels for .*none for Card \(compute capability 13.0\)"),
        ((9, 0), "device is busy\nadvice", r"runs no kernel \(CUDA error: device is busy\)"),
    ],
)
def test_kernel_failure_is_reported_with_its_cause(monkeypatch, capability, error, message):
    def raise_cuda_error(*_):
        raise RuntimeError(f"CUDA error: {error}")

    diagnostics.require_working_gpu(torch.device("cpu"))
    monkeypatch.setattr(torch.Tensor, "__matmul__", raise_cuda_error)
    monkeypatch.setattr(diagnostics, "get_torch_cuda_major", lambda: 13)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    with pytest.raises(UserError, match=message):
        diagnostics.require_working_gpu(torch.device("cpu"))


@pytest.mark.parametrize(
    ("cuda_major", "driver", "message"),
    [
        (None, None, "is a CPU build"),
        (13, None, "has no NVIDIA driver"),
        (13, SimpleNamespace(describe_incompatibility=lambda _: None), "CUDA_VISIBLE_DEVICES is ''"),
    ],
)
def test_missing_gpu_is_reported_with_its_cause(monkeypatch, cuda_major, driver, message):
    monkeypatch.setattr(diagnostics, "get_torch_cuda_major", lambda: cuda_major)
    monkeypatch.setattr(diagnostics.CudaDriver, "find", lambda: driver)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match=f"{message}.*device: cpu"):
        devices.acquire_device("cuda").__enter__()


def test_study_does_not_start_without_file_locking(project):
    (project / "sitecustomize.py").write_text(DISABLE_FLOCK_SOURCE)
    process = run_vqaflow(project, "run", "-c1", PYTHONPATH=f"{project}:{studies.REPOSITORY_ROOT / 'pipeline'}")
    assert re.search("cannot lock files .* Set results_dir", process.output)
    assert not (project / "results/store/read").exists()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_lock_raises_instead_of_waiting_on_stale_lock_file_without_flock(monkeypatch, tmp_path, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    (tmp_path / "store/_locks").mkdir(parents=True)
    (tmp_path / "store/_locks/job.lock").write_text("1\nanother-node\n")
    monkeypatch.setattr("fcntl.flock", flock)
    with pytest.raises(UserError, match="cannot lock files"):
        ResultStore(tmp_path).get_file_lock("job").acquire(timeout=1)


def test_usable_gpus_are_counted_after_cuda_init_and_exclude_unsupported_ones(monkeypatch):
    """Before CUDA starts, torch queries NVML, which on a MIG server counts GPUs that this process cannot use."""
    capabilities = [(7, 0), (9, 0), (9, 0)]
    monkeypatch.setattr(diagnostics, "get_torch_cuda_major", lambda: 13)
    monkeypatch.setattr(torch.cuda, "init", capabilities.pop)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    assert diagnostics.list_usable_gpus() == [1]


def test_torch_compiles_no_kernel_at_run_time(tmp_path):
    program = "import vqaflow; from torch._native.common_utils import check_native_jit_disabled as f; print(f())"
    environment = studies.build_environment()
    environment.pop("TORCH_DISABLE_NATIVE_JIT", None)
    assert studies.run_command("python", "-c", program, cwd=tmp_path, env=environment).stdout == "True\n"
