"""One vector per image: the input of a timm backbone's classifier, such as VGG's fc7."""

from pathlib import Path

import torch
from pydantic import PositiveInt

from vqaflow.features.extractors.grid import TimmExtractor
from vqaflow.options import ExtractorSettings


class Settings(ExtractorSettings):
    backbone: str = "timm/vgg16.tv_in1k"
    """A timm model on the Hugging Face Hub, or a directory with its config.json and weights."""
    pretrained: bool = True
    """If false, the backbone has seeded random weights, and nothing is downloaded."""
    image_size: PositiveInt = 224
    """The width and height in pixels to which images are resized."""

    def files(self) -> list[str]:
        return [self.backbone] if self.pretrained else []


class Extractor(TimmExtractor):
    def __init__(self, settings: Settings, files: list[Path], device: torch.device) -> None:
        super().__init__(settings.backbone, files, device, settings.image_size, num_classes=0)

    def __call__(self, prepared: list[torch.Tensor]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        return [(vector[None], torch.tensor([[0.0, 0, 1, 1]])) for vector in self.run_backbone(prepared)]
