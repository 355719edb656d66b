"""Stubs for the functions of `torch.cuda` that call the CUDA driver."""

import os
from functools import partial
from types import SimpleNamespace

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.pretend_cuda import ledger

DEVICE_NAME, MEMORY_BYTES, COMPUTE_CAPABILITY = "pretend GPU", 2**36, (9, 0)


class FakeCudaEvent:
    """An event that is always complete. As on a GPU, `synchronize` counts as a synchronisation."""

    def __init__(self, **_):
        pass

    def record(self, stream=None):
        pass

    def synchronize(self):
        ledger.check_sync_allowed("Event.synchronize")


def install_fake_driver():
    # Each process has a separate UUID, so that parallel tests do not contend for the device lock.
    properties = SimpleNamespace(
        name=DEVICE_NAME,
        uuid=f"pretend-{os.getpid()}",
        total_memory=MEMORY_BYTES,
        major=COMPUTE_CAPABILITY[0],
        minor=COMPUTE_CAPABILITY[1],
    )
    return_values = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": DEVICE_NAME,
        "get_device_properties": properties,
        "get_device_capability": COMPUTE_CAPABILITY,
        "get_arch_list": ["sm_80", "sm_90"],
        "is_bf16_supported": True,
        "mem_get_info": (MEMORY_BYTES, MEMORY_BYTES),
        "is_current_stream_capturing": False,
    }
    # Random numbers come from the CPU's generator, so the device has no state to seed, save or restore.
    no_ops = ["manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state"]
    no_ops += ["_lazy_init", "init", "set_device", "empty_cache"]
    for name, return_value in (return_values | dict.fromkeys(no_ops)).items():
        setattr(torch.cuda, name, _create_stub(return_value))
    torch.cuda.Event = FakeCudaEvent
    torch.cuda.synchronize = lambda device=None: ledger.check_sync_allowed("synchronize")
    torch.cuda.set_sync_debug_mode = ledger.set_sync_debug_mode

    # torch's C++ code calls the driver directly, unless another backend takes precedence and device guards are no-ops.
    _setup_privateuseone_for_python_backend("pretend")
    torch._C._ensureCUDADeviceGuardSet()
    torch.random.fork_rng = partial(torch.random.fork_rng, device_type="cuda")  # the default is that other backend


def _create_stub(return_value):
    return lambda *_, **__: return_value
