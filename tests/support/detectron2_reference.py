"""A script for detectron2's environment that writes test weights, and regions from an unoptimised implementation."""

import pickle
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.layers import nms
from detectron2.modeling import build_model
from PIL import Image
from safetensors.torch import load_file

CONFIG_TEMPLATE = """\
_BASE_: {base}
INPUT: {{FORMAT: RGB}}
MODEL:
  DEVICE: cpu
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  RESNETS: {{STRIDE_IN_1X1: false}}
  RPN: {{POST_NMS_TOPK_TEST: 60}}
"""


def convert_weight_name(key):
    """Convert `key`, a weight name of timm's ResNet-50, to its name in detectron2's backbone or res5 head."""
    parts = key.replace("downsample.0", "shortcut").replace("downsample.1", "shortcut.norm").split(".")
    parts = [f"conv{part[2]}.norm" if part.startswith("bn") else part for part in parts]
    if not parts[0].startswith("layer"):
        return ".".join(["backbone.stem", *parts])
    stage = int(parts[0][-1]) + 1
    return ".".join([f"{'roi_heads' if stage == 5 else 'backbone'}.res{stage}", *parts[1:]])


def extract_regions(model, image_path):
    pixels = np.asarray(Image.open(image_path).convert("RGB"))
    pixels = ResizeShortestEdge(300, 500, "choice").get_transform(pixels).apply_image(pixels)
    images = model.preprocess_image([{"image": torch.tensor(pixels).permute(2, 0, 1)}])
    feature_maps = model.backbone(images.tensor)
    boxes = model.proposal_generator(images, feature_maps)[0][0].proposal_boxes
    pool_box = partial(model.roi_heads._shared_roi_transform, [feature_maps["res4"]])
    features = torch.cat([pool_box([boxes[index]]).mean((2, 3)) for index in range(len(boxes))])
    confidence = torch.zeros(len(boxes))
    for scores in model.roi_heads.box_predictor(features)[0].softmax(1).T[:-1]:
        for index in nms(boxes.tensor, scores, 0.3):
            confidence[index] = max(confidence[index], scores[index])
    indices = confidence.argsort(descending=True)[: np.clip(int((confidence >= 0.2).sum()), 10, 50)]
    return features[indices].numpy(), boxes.tensor[indices].numpy() / (pixels.shape[1::-1] * 2)


@torch.no_grad()
def main(directory, resnet_path):
    base_config_path = model_zoo.get_config_file("COCO-Detection/faster_rcnn_R_50_C4_1x.yaml")
    (directory / "detector.yaml").write_text(CONFIG_TEMPLATE.format(base=base_config_path))
    config = get_cfg()
    config.merge_from_file(str(directory / "detector.yaml"))
    torch.manual_seed(0)
    model = build_model(config).eval()
    state = {
        convert_weight_name(key): value
        for key, value in load_file(resnet_path).items()
        if not key.startswith("fc") and "batches" not in key
    }
    assert not model.load_state_dict(state, strict=False).unexpected_keys
    model.proposal_generator.rpn_head.anchor_deltas.weight.zero_()  # random deltas would collapse all boxes
    model.roi_heads.box_predictor.cls_score.weight.mul_(15)  # so that confidences differ
    weights = {key: value.numpy() for key, value in model.state_dict().items()}
    (directory / "weights.pkl").write_bytes(pickle.dumps({"model": weights}))
    weights.pop("roi_heads.res5.0.conv1.weight")
    (directory / "mismatched.pkl").write_bytes(pickle.dumps({"model": weights}))
    for path in (directory / "images").iterdir():
        np.savez(directory / f"{int(path.stem[-12:])}.npz", *extract_regions(model, path))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
