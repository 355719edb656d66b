"""Grid features: each cell of a timm backbone's feature map, or each patch of a transformer, is a region."""

from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from pydantic import PositiveInt
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.nn import functional as F

from vqaflow.gpu import devices
from vqaflow.options import ExtractorSettings


class Settings(ExtractorSettings):
    backbone: str = "timm/resnet152.a1_in1k"
    """A timm model on the Hugging Face Hub, or a directory with its config.json and weights."""
    pretrained: bool = True
    """If false, the backbone has seeded random weights, and nothing is downloaded."""
    image_size: PositiveInt = 224
    """The width and height in pixels to which images are resized. A vision transformer rounds it to whole patches."""
    stage: int = -1
    """The index of the backbone's feature map to use."""
    cells: PositiveInt | None = None
    """If set, the feature map is average-pooled to `cells` × `cells` regions."""

    def files(self) -> list[str]:
        return [self.backbone] if self.pretrained else []


class TimmExtractor:
    """The base class of extractors that run the timm model `name`, built with `options`."""

    batch_size = 16
    pads_batches = True

    def __init__(self, name: str, files: list[Path], device: torch.device, image_size: int, **options: Any) -> None:
        model_name = f"local-dir:{files[0]}" if files else name.removeprefix("timm/")
        self.image_size, size_options = _resolve_input_size(model_name, image_size)
        torch.manual_seed(0)  # without pretrained weights, every shard must initialise the same network
        network: Any = timm.create_model(model_name, pretrained=bool(files), **size_options, **options)
        self.device, self.dtype = device, devices.select_compute_dtype(device)
        self.mean = 255 * torch.tensor(network.pretrained_cfg["mean"], device=device)
        self.std = 255 * torch.tensor(network.pretrained_cfg["std"], device=device)
        self.is_channels_last = getattr(network, "output_fmt", None) == "NHWC"
        network.eval()
        if any(type(module) is nn.BatchNorm2d for module in network.modules()):
            network = fuse(network, inplace=True)  # folds each batch norm into the preceding convolution
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.to(self.dtype)  # otherwise autocast would cast the weights for every batch
        self.network = network.to(device, memory_format=torch.channels_last)

    def prepare(self, image: Image.Image) -> torch.Tensor:
        """Return `image` resized, without cropping, to a uint8 tensor of shape `image_size` × `image_size` × 3."""
        return torch.from_numpy(np.array(image.resize((self.image_size, self.image_size), Image.Resampling.BILINEAR)))

    def run_backbone(self, images: list[torch.Tensor]) -> Any:
        """Normalise the prepared `images` with the pretraining statistics, and return the network's output."""
        pixels = (torch.stack(images).to(self.device) - self.mean) / self.std
        with devices.create_autocast(self.device, self.dtype):
            return self.network(pixels.permute(0, 3, 1, 2))


class Extractor(TimmExtractor):
    def __init__(self, settings: Settings, files: list[Path], device: torch.device) -> None:
        options = {"features_only": True, "out_indices": [settings.stage]}
        super().__init__(settings.backbone, files, device, settings.image_size, **options)
        self.settings = settings

    def __call__(self, prepared: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        (feature_maps,) = self.run_backbone(prepared)
        if self.is_channels_last:
            feature_maps = feature_maps.permute(0, 3, 1, 2)
        if self.settings.cells:
            feature_maps = F.adaptive_avg_pool2d(feature_maps.float(), self.settings.cells)
        boxes = _compute_grid_boxes(feature_maps.shape[-1])
        return [(features, boxes) for features in feature_maps.flatten(2).mT]


def _compute_grid_boxes(grid_size: int) -> torch.Tensor:
    """Return the boxes, in 0..1, of the cells of a `grid_size` × `grid_size` grid in row-major order."""
    top_left = torch.cartesian_prod(torch.arange(grid_size), torch.arange(grid_size)).flip(1)
    return torch.cat([top_left, top_left + 1], dim=1) / grid_size


def _resolve_input_size(model_name: str, size: int) -> tuple[int, dict[str, Any]]:
    """Return the input size nearest to `size` that `model_name` supports, and the `create_model` options for it."""
    with torch.device("meta"):
        model: Any = timm.create_model(model_name)
    if not model.pretrained_cfg.get("fixed_input_size") or size == model.pretrained_cfg["input_size"][-1]:
        return size, {}
    # A vision transformer is built for one size, of whole patches. timm resamples the position embeddings to it.
    patch_size = getattr(getattr(model, "patch_embed", None), "patch_size", [1])[-1]
    size = patch_size * max(1, round(size / patch_size))
    return size, {"img_size": size}
