"""The detectron2 check, which runs in the Python environment that provides detectron2."""

import importlib

import torch

from vqaflow.gpu.diagnostics import run_device_check


def check_detectron2(device: torch.device) -> str:
    """Import the modules of an extraction job, run RoIAlign and NMS on `device`, and return a success message."""
    for module in ("scheduler.runner", "features.extract", "features.extractors.visual_genome"):
        importlib.import_module(f"vqaflow.{module}")
    from detectron2.layers import ROIAlign, nms

    boxes = torch.tensor([[0.0, 0, 0, 4, 4]], device=device)
    ROIAlign(2, 1, 0)(torch.ones(1, 1, 8, 8, device=device), boxes).cpu()
    nms(boxes[:, 1:], torch.ones(1, device=device), 0.5).cpu()
    return f"RoIAlign and NMS run on the {'GPU' if device.type == 'cuda' else 'CPU'}, with torch {torch.__version__}."


if __name__ == "__main__":
    run_device_check(check_detectron2)
