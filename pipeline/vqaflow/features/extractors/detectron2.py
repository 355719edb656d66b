"""Region features from a detectron2 Faster R-CNN."""

import re
from pathlib import Path

import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from torch import Tensor

from vqaflow.errors import UserError, mark_as_message
from vqaflow.features.extractors.detector_settings import FasterRcnnSettings
from vqaflow.features.extractors.faster_rcnn import FasterRcnnExtractor, read_detector_checkpoint
from vqaflow.options import MODEL_ZOO_PREFIX

CONFIG_DERIVED_KEYS = ("cell_anchors", "pixel_mean", "pixel_std")  # the config overrides old checkpoints' values


class Settings(FasterRcnnSettings):
    config: str = "COCO-Detection/faster_rcnn_R_101_C4_3x.yaml"
    """The name of a config in detectron2's model zoo, or the path of a config file."""
    weights: str | None = None
    """A .pkl, .pth or .safetensors file. The default is the model zoo's checkpoint for `config`."""

    def files(self) -> list[str]:
        """Return the weights, followed by `config` and its chain of `_BASE_` files if `config` is a local file."""
        names, path = [self.weights or MODEL_ZOO_PREFIX + self.config], Path(self.config)
        while path.is_file() and str(path) not in names:
            names.append(str(path))
            if base := re.search(r"^_BASE_:\s*['\"]?([^'\"#\n]+)", path.read_text("utf-8"), re.MULTILINE):
                path = (path.parent / base[1].strip()).resolve()
        return names


class Extractor(FasterRcnnExtractor):
    def __init__(self, settings: Settings, files: list[Path], device: torch.device) -> None:
        weights_path, *config_paths = files
        config = get_cfg()
        try:
            path = str(config_paths[0]) if config_paths else model_zoo.get_config_file(settings.config)
            config.merge_from_file(path, allow_unsafe=False)
        except (RuntimeError, KeyError, ValueError) as error:
            raise UserError(f"detectron2 cannot use the config {settings.config}: {error}") from None
        super().__init__(settings, config, device)
        checkpoint = read_detector_checkpoint(weights_path)
        state = {name: checkpoint[name] for name in checkpoint if not any(key in name for key in CONFIG_DERIVED_KEYS)}
        suggested_fix = mark_as_message("Use the config that they were trained with.")
        self.load_weights_strictly(state, weights_path, settings.config, suggested_fix)

    def __call__(self, prepared: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [self.detect_regions(pixels)[:2] for pixels in prepared]
