"""The GPU check: a forward and a backward pass of small models, which load the CUDA libraries that training uses."""

import numpy as np
import torch

from vqaflow.config import components
from vqaflow.gpu import devices
from vqaflow.gpu.diagnostics import run_device_check
from vqaflow.gpu.driver import CudaDriver, GpuModel
from vqaflow.models.batch import Batch, Questions, RaggedLayout, Regions, Sizes, Targets

QUESTION_COUNT, WORD_COUNT, REGION_COUNT = 4, 5, 36
MODEL_SIZES = Sizes(words=10, answers=8, word_width=8, max_tokens=14, region_width=16, fewest_regions=REGION_COUNT)
MODEL_CONFIGS = [
    components.ComponentConfig("ban", {"hidden": 16, "glimpses": 2}),
    components.ComponentConfig("mcan", {"hidden": 64, "layers": 1, "pooling_hidden": 16}),
]


def check_gpu_training(device: torch.device) -> str:
    """Run the training passes on `device`, and return a message that names the GPU, precision and driver."""
    if device.type == "cpu":
        return "There is no GPU here, so the study runs on the CPU."
    dtype = devices.select_compute_dtype(device)
    run_training_passes(device, dtype)
    torch.cuda.synchronize(device)
    gpu = GpuModel(torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
    driver_note = f", on a driver for {driver}" if (driver := CudaDriver.find()) else ""
    return f"{gpu} runs torch {torch.__version__} in {str(dtype).removeprefix('torch.')}{driver_note}."


def run_training_passes(device: torch.device, dtype: torch.dtype) -> None:
    batch = _create_dummy_batch(device)
    for config in MODEL_CONFIGS:
        model = components.build_component("Model", config, MODEL_SIZES).to(device)
        with devices.create_autocast(device, dtype):
            logits = model(batch).logits
        logits.float().sum().backward()


def _create_dummy_batch(device: torch.device) -> Batch:
    words = torch.ones(QUESTION_COUNT * WORD_COUNT, dtype=torch.int64, device=device)
    features = torch.rand(QUESTION_COUNT * REGION_COUNT, MODEL_SIZES.region_width, device=device)
    labels = torch.zeros(QUESTION_COUNT, 1, dtype=torch.int64, device=device)
    return Batch(
        Questions(words, RaggedLayout(np.full(QUESTION_COUNT, WORD_COUNT), device)),
        Regions(features, features[:, :4].sort(1).values, RaggedLayout(np.full(QUESTION_COUNT, REGION_COUNT), device)),
        Targets(labels, labels + 1.0, labels + 1.0, labels[:, 0]),
    )


if __name__ == "__main__":
    run_device_check(check_gpu_training)
