"""Region features from the Visual Genome detector of Anderson et al. (2018), which produced the papers' features."""

from pathlib import Path
from typing import Any

import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from torch import Tensor, nn

from vqaflow.errors import UserError, mark_as_message
from vqaflow.features.extractors.detector_settings import FasterRcnnSettings
from vqaflow.features.extractors.faster_rcnn import FasterRcnnExtractor, read_detector_checkpoint

BASE_CONFIG = "COCO-Detection/faster_rcnn_R_101_C4_3x.yaml"
CONFIG_OVERRIDES = {
    "MODEL.PIXEL_MEAN": [102.9801, 115.9465, 122.7717],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[64, 128, 256, 512]],
    "MODEL.RPN.CONV_DIMS": [512],
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIPool",
    "MODEL.ROI_HEADS.NUM_CLASSES": 1600,
}
ANCHORS_KEY = "proposal_generator.anchor_generator.cell_anchors.0"
# No feature, box or class depends on the attribute head or on the box regression.
UNUSED_LAYERS = ("cls_embedding", "fc_attr", "attr_score", "bbox_pred")
UNUSED_WEIGHT_PREFIXES = tuple(f"roi_heads.box_predictor.{layer}." for layer in UNUSED_LAYERS)
WEIGHTS_SUGGESTED_FIX = mark_as_message(
    "Use unc-nlp/frcnn-vg-finetuned, or one of py-bottom-up-attention's faster_rcnn_from_caffe files."
)


class Settings(FasterRcnnSettings):
    weights: str = "unc-nlp/frcnn-vg-finetuned"
    """A repository on the Hugging Face Hub, or a file such as faster_rcnn_from_caffe_attr.pkl."""

    def files(self) -> list[str]:
        return [self.weights]


class Extractor(FasterRcnnExtractor):
    def __init__(self, settings: Settings, files: list[Path], device: torch.device) -> None:
        config = get_cfg()
        config.merge_from_file(model_zoo.get_config_file(BASE_CONFIG))
        config.merge_from_list([item for override in CONFIG_OVERRIDES.items() for item in override])
        super().__init__(settings, config, device)
        # These two changes affect no weight's shape: without them, the weights would load but give wrong features.
        self.model.backbone.stem = CaffeStem(self.model.backbone.stem.conv1)
        _dilate_res5(self.model.roi_heads.res5)
        del self.model.roi_heads.box_predictor.bbox_pred
        self._load_weights(files[0])

    def __call__(self, prepared: list[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
        return list(map(self.detect_regions, prepared))

    def _load_weights(self, path: Path) -> None:
        state = read_detector_checkpoint(path)
        for name in list(state):
            if name.startswith(UNUSED_WEIGHT_PREFIXES) or name.endswith(".num_batches_tracked"):
                del state[name]
        # Stored anchors override the config in the authors' code, and unmodified detectron2 would discard them.
        (anchors,) = self.model.proposal_generator.anchor_generator.cell_anchors
        stored_anchors = state.pop(ANCHORS_KEY, anchors)
        if stored_anchors.shape != anchors.shape:
            raise UserError(f"{path} has {len(stored_anchors)} anchors, not {len(anchors)}. {WEIGHTS_SUGGESTED_FIX}")
        anchors.copy_(stored_anchors)
        self.load_weights_strictly(state, path, mark_as_message("the Visual Genome detector"), WEIGHTS_SUGGESTED_FIX)


class CaffeStem(nn.Module):
    """A ResNet stem with Caffe's max pooling, which has no padding and rounds the output size up."""

    def __init__(self, convolution: nn.Module) -> None:
        super().__init__()
        self.conv1 = convolution

    def forward(self, pixels: Tensor) -> Tensor:
        return nn.functional.max_pool2d(self.conv1(pixels).relu_(), kernel_size=3, stride=2, ceil_mode=True)


def _dilate_res5(blocks: Any) -> None:
    """Dilate `blocks` to keep the 14 × 14 resolution. detectron2's RES5_DILATION does not apply to the C4 head."""
    blocks[0].conv1.stride = blocks[0].shortcut.stride = (1, 1)
    for block in blocks:
        block.conv2.dilation = block.conv2.padding = (2, 2)
