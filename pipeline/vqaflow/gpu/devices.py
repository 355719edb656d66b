"""Selecting a job's device and floating-point precision."""

import ctypes
import os
import platform
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from vqaflow.errors import UserError, mark_as_message
from vqaflow.gpu.diagnostics import explain_missing_gpu, list_usable_gpus, require_working_gpu

SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
DEFAULT_OOM_ERROR_HINT = mark_as_message("Lower training.batch_size")

_process_exit_stack = ExitStack()


@contextmanager
def acquire_device(requested_device: str, oom_error_hint: str = DEFAULT_OOM_ERROR_HINT) -> Iterator[torch.device]:
    """Yield the device (auto, cpu or cuda). If GPU memory runs out, raise a `UserError` that says `oom_error_hint`."""
    if requested_device != "cpu" and torch.cuda.is_available():
        device = _acquire_process_gpu()
    elif requested_device == "cuda" or (requested_device == "auto" and any(map(os.environ.get, SLURM_GPU_VARIABLES))):
        raise UserError(explain_missing_gpu())
    else:
        device = torch.device("cpu")
        _disable_malloc_trimming()
    try:
        yield device
    except torch.OutOfMemoryError:
        raise UserError(f"The GPU ran out of memory. {oom_error_hint}, or use a larger GPU.") from None


@cache
def _acquire_process_gpu() -> torch.device:
    """Lock a free GPU until this process exits, because the feature store stays in its memory between results."""
    indices = list_usable_gpus()
    names = [str(torch.cuda.get_device_properties(index).uuid) for index in indices]
    device = torch.device("cuda", indices[_process_exit_stack.enter_context(lock_free_device(names))])
    torch.cuda.set_device(device)
    require_working_gpu(device)
    return device


def _disable_malloc_trimming() -> None:
    """Stop glibc from returning freed tensors to the kernel: the resulting page faults cost a third of a step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


@contextmanager
def lock_free_device(device_names: list[str]) -> Iterator[int]:
    """Wait until one of `device_names` is free, lock it, and yield its index."""
    # The locks are per Slurm job, because Slurm assigns GPUs itself and may let two jobs share one.
    scope = f"{os.getuid()}-{os.environ.get('SLURM_JOB_ID', 'local')}"
    locks = [FileLock(Path(tempfile.gettempdir()) / f"vqaflow-{scope}-{name}.lock") for name in device_names]
    while True:
        for index, lock in enumerate(locks):
            try:
                held_lock = lock.acquire(blocking=False)
            except Timeout:
                continue
            with held_lock:
                yield index
            return
        time.sleep(0.5)


def select_compute_dtype(device: torch.device, precision: str = "auto") -> torch.dtype:
    """Return bfloat16 if `precision` is auto and `device` supports it natively. Emulation is slower than float32."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.bfloat16 if is_native and precision == "auto" else torch.float32


def create_autocast(device: torch.device, dtype: torch.dtype, cache_weight_casts: bool = True) -> torch.autocast:
    """Return an autocast context, enabled only for bfloat16. On CUDA, also allow TF32 unless `dtype` is float32."""
    if device.type == "cuda":  # set for the whole process, because the backward pass reads it too
        torch.backends.cudnn.allow_tf32 = dtype != torch.float32
    is_enabled = dtype == torch.bfloat16
    return torch.autocast(device.type, torch.bfloat16, enabled=is_enabled, cache_enabled=cache_weight_casts)


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` visits every device type, which is too slow for each step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def describe_device(device: torch.device, dtype: torch.dtype) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return f"{name}, {str(dtype).removeprefix('torch.')}"
