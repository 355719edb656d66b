"""Testing a GPU with real kernels, and explaining why torch cannot use it."""

import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from vqaflow.errors import UserError
from vqaflow.gpu.driver import CudaDriver, GpuModel, format_conda_cuda_fix, get_torch_cuda_major

__identity__ = False

TEST_MATRIX_SIZE = 8
CPU_FALLBACK_HINT = "or set `device: cpu`."


def list_usable_gpus() -> list[int]:
    """Return the indices of the GPUs that torch supports. If none, return all, so that a test reports the cause."""
    torch.cuda.init()  # until then torch counts with NVML, which on a MIG server finds more devices than CUDA offers
    indices, cuda_major = range(torch.cuda.device_count()), get_torch_cuda_major()
    usable = [index for index in indices if not (cuda_major and _query_gpu(index).describe_incompatibility(cuda_major))]
    return usable or list(indices)


def require_working_gpu(device: torch.device) -> None:
    """Raise a `UserError` with the cause and the fix unless a matrix product on `device` is correct."""
    try:
        ones = torch.ones(TEST_MATRIX_SIZE, TEST_MATRIX_SIZE, device=device)
        total = (ones @ ones).sum().item()
    except RuntimeError as error:
        raise UserError(_explain_kernel_failure(_query_gpu(device), str(error).strip().partition("\n")[0])) from None
    if total != TEST_MATRIX_SIZE**3:
        raise UserError(f"{torch.cuda.get_device_name(device)} returns wrong results. Report it, and use another GPU.")


def explain_missing_gpu() -> str:
    cuda_major, driver = get_torch_cuda_major(), CudaDriver.find()
    if cuda_major is None:
        fix = "Install a CUDA build (pytorch.org/get-started)"
        if Path(f"{sys.prefix}.yaml").exists():  # Snakemake stores this definition beside each conda environment
            fix = format_conda_cuda_fix(sys.prefix)
        return f"torch {torch.__version__} is a CPU build, and cannot use a GPU. {fix}, {CPU_FALLBACK_HINT}"
    if driver is None:
        return f"This machine has no NVIDIA driver, so torch cannot use a GPU. Use another machine, {CPU_FALLBACK_HINT}"
    visible_devices = repr(os.environ["CUDA_VISIBLE_DEVICES"]) if "CUDA_VISIBLE_DEVICES" in os.environ else "not set"
    return driver.describe_incompatibility(cuda_major) or (
        f"The driver reports no GPU to torch, and CUDA_VISIBLE_DEVICES is {visible_devices}. "
        f"Request a GPU in the profile, check nvidia-smi on this machine, {CPU_FALLBACK_HINT}"
    )


def run_device_check(check: Callable[[torch.device], str]) -> None:
    """Print the result of `check` on the device that `sys.argv[1]` names, or exit with an error message.

    Call this in a separate process, because a faulty driver may crash or hang the process.
    """
    try:
        print(check(_select_device(sys.argv[1])))
    except UserError as error:
        sys.exit(str(error))
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        sys.exit(f"{cause}. Recreate the environment {sys.prefix}, and load none of the cluster's CUDA modules.")


def _select_device(requested: str) -> torch.device:
    """Return the device to check. Under auto, an unusable GPU is an error, although a study would use the CPU."""
    if requested != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", list_usable_gpus()[0])
        require_working_gpu(device)
        return device
    if requested == "cuda" or (requested == "auto" and (driver := CudaDriver.find()) and driver.list_gpus()):
        raise UserError(explain_missing_gpu())
    return torch.device("cpu")


def _query_gpu(device: torch.device | int) -> GpuModel:
    return GpuModel(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))


def _explain_kernel_failure(gpu: GpuModel, cause: str) -> str:
    if (cuda_major := get_torch_cuda_major()) and (message := gpu.describe_incompatibility(cuda_major)):
        return message
    if "no kernel image" in cause:
        architectures = ", ".join(torch.cuda.get_arch_list())
        fix = "Install a build that supports it (pytorch.org/get-started), or use another GPU."
        return f"torch {torch.__version__} has kernels for {architectures}, and none for {gpu}. {fix}"
    return f"{gpu.name} runs no kernel ({cause}). Check with nvidia-smi if it is busy or faulty, or use another GPU."
