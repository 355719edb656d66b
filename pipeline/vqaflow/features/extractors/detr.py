"""Region features from DETR's boxes, pooled from its backbone's last feature map. It needs no conda environment."""

import itertools
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torchvision.ops import box_convert, roi_align

from vqaflow.features.extractors.detector_settings import DetectorSettings
from vqaflow.features.extractors.region_selection import select_regions
from vqaflow.gpu import devices

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ROI_SAMPLING_RATIO = 4  # a box's feature is the mean of a 4 × 4 grid of samples from the feature map


class Settings(DetectorSettings):
    checkpoint: str = "facebook/detr-resnet-50"
    """A DETR model on the Hugging Face Hub, or a directory with its config.json and weights."""

    def files(self) -> list[str]:
        return [self.checkpoint]


class Extractor:
    def __init__(self, settings: Settings, files: list[Path], device: torch.device) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.settings, self.device = settings, device
        self.batch_size = 1 if device.type == "cpu" else 8  # with 1, rounding does not depend on other images
        self.model = transformers.DetrForObjectDetection.from_pretrained(files[0]).eval().to(device)
        self.model.model.backbone.register_forward_hook(lambda _, __, maps: setattr(self, "feature_maps", maps[-1][0]))
        self.feature_maps: Tensor  # the backbone's last map of each image in the latest batch

    def prepare(self, image: Image.Image) -> Tensor:
        resized = image.resize(self.settings.compute_resized_size(image.size), Image.Resampling.BILINEAR)
        pixels = torch.from_numpy(np.array(resized, np.float32))
        return (pixels / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)

    def __call__(self, prepared: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        regions = []
        # Batch only images of equal size, since padding would change their features.
        for _, images in itertools.groupby(prepared, lambda image: image.shape):
            regions += self._detect_regions(torch.stack(list(images)).to(self.device).permute(0, 3, 1, 2))
        return regions

    def _detect_regions(self, pixels: Tensor) -> list[tuple[Tensor, Tensor]]:
        with devices.create_autocast(self.device, devices.select_compute_dtype(self.device)):
            output = self.model(pixel_values=pixels)
        all_boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy").clamp(0, 1)
        all_scores = output.logits.float().softmax(2)[..., :-1]
        regions = []
        for boxes, scores, feature_map in zip(all_boxes, all_scores, self.feature_maps.float(), strict=True):
            boxes = boxes[select_regions(boxes, scores, self.settings)]
            map_boxes = boxes * boxes.new_tensor([feature_map.shape[2], feature_map.shape[1]] * 2)
            features = roi_align(feature_map[None], [map_boxes], 1, sampling_ratio=ROI_SAMPLING_RATIO, aligned=True)
            regions.append((features.flatten(1), boxes))
        return regions
