"""Compatibility of NVIDIA's driver and GPUs with torch's build. Planning uses this, so it does not import torch."""

import ctypes
import importlib.util
import runpy
import shlex
from dataclasses import dataclass
from pathlib import Path

__identity__ = False

# By CUDA's major version, from NVIDIA's table of minor version compatibility and from torch's list of its builds.
MIN_DRIVER_BY_CUDA_MAJOR = {12: 525, 13: 580}
MIN_CAPABILITY_BY_CUDA_MAJOR = {12: (5, 0), 13: (7, 5)}
INSTALL_CUDA_12_FIX = (
    "Install the CUDA 12.6 build: "
    "pip install torch==2.14.1+cu126 torchvision==0.29.1+cu126 --index-url https://download.pytorch.org/whl/cu126"
)
CONDA_CUDA_VERSION = "12.9"  # the CUDA version of conda-forge's detectron2
CAPABILITY_MAJOR_ATTRIBUTE, CAPABILITY_MINOR_ATTRIBUTE = 75, 76  # from cuda.h


@dataclass(frozen=True)
class GpuModel:
    name: str
    compute_capability: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name} (compute capability {self.compute_capability[0]}.{self.compute_capability[1]})"

    def describe_incompatibility(self, torch_cuda_major: int) -> str | None:
        """Return the cause and the fix if a torch build for `torch_cuda_major` cannot use this GPU, or else None."""
        if self.compute_capability >= MIN_CAPABILITY_BY_CUDA_MAJOR.get(torch_cuda_major, (0, 0)):
            return None
        fix = INSTALL_CUDA_12_FIX if self.compute_capability >= MIN_CAPABILITY_BY_CUDA_MAJOR[12] else "Use a newer GPU."
        return f"torch is a CUDA {torch_cuda_major} build, which does not run on {self}. {fix}"


class CudaDriver:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, version = library, ctypes.c_int()
        library.cuDriverGetVersion(ctypes.byref(version))
        # The newest CUDA version that the driver supports.
        self.cuda_major, self.cuda_minor = version.value // 1000, version.value % 1000 // 10

    def __str__(self) -> str:
        return f"CUDA {self.cuda_major}.{self.cuda_minor}"

    @classmethod
    def find(cls) -> "CudaDriver | None":
        try:
            return cls(ctypes.CDLL("libcuda.so.1"))
        except OSError:
            return None

    def describe_incompatibility(self, torch_cuda_major: int) -> str | None:
        """Return the cause and the fix if this driver is too old for `torch_cuda_major`, or else None."""
        if self.cuda_major >= torch_cuda_major:
            return None
        min_version = MIN_DRIVER_BY_CUDA_MAJOR.get(torch_cuda_major)
        required = f"driver {min_version} or later" if min_version else "a newer driver"
        cause = f"torch is a CUDA {torch_cuda_major} build and needs {required}, but the driver here goes up to {self}."
        return f"{cause} {INSTALL_CUDA_12_FIX if self.cuda_major >= 12 else 'Have the driver upgraded.'}"

    def list_gpus(self) -> list[GpuModel]:
        """Return the GPUs that are visible to this process, without allocating memory on any of them."""
        count = ctypes.c_int()
        if self._library.cuInit(0) or self._library.cuDeviceGetCount(ctypes.byref(count)):
            return []
        return [self._query_gpu(index) for index in range(count.value)]

    def _query_gpu(self, index: int) -> GpuModel:
        device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        self._library.cuDeviceGet(ctypes.byref(device), index)
        self._library.cuDeviceGetName(name, len(name), device)
        self._library.cuDeviceGetAttribute(ctypes.byref(major), CAPABILITY_MAJOR_ATTRIBUTE, device)
        self._library.cuDeviceGetAttribute(ctypes.byref(minor), CAPABILITY_MINOR_ATTRIBUTE, device)
        return GpuModel(name.value.decode(), (major.value, minor.value))


def format_conda_cuda_fix(environment_path: str) -> str:
    """Return the instruction that replaces detectron2's CPU build in `environment_path` with a CUDA build."""
    options = f"-p {shlex.quote(environment_path)} --override-channels -c conda-forge"
    return f"Run `CONDA_OVERRIDE_CUDA={CONDA_CUDA_VERSION} conda install {options} 'detectron2=*=cuda*'`"


def get_torch_cuda_major() -> int | None:
    """Return the major CUDA version that the installed torch was built for, or None for a CPU build."""
    spec = importlib.util.find_spec("torch")
    version = spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None
