"""The Visual Genome detector in plain PyTorch, written from its description, with random weights.

It shares no code with vqaflow, detectron2 or torchvision.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

BLOCK_COUNT_BY_STAGE = {"backbone.res2": 3, "backbone.res3": 4, "backbone.res4": 23, "roi_heads.res5": 3}
BGR_MEAN = torch.tensor([102.9801, 115.9465, 122.7717])
ANCHORS_KEY = "proposal_generator.anchor_generator.cell_anchors.0"
RPN_PREFIX, PREDICTOR_PREFIX = "proposal_generator.rpn_head", "roi_heads.box_predictor"
STRIDE, POOLED_SIZE = 16, 14


def create_weights():
    """Return random weights that include the attribute head, and anchors unlike those that a config generates."""
    generator, weights = torch.Generator().manual_seed(0), {}

    def add_layer(name, *shape, gain=1.0, has_bias=True):
        weights[f"{name}.weight"] = gain * torch.randn(shape, generator=generator) * (2 / math.prod(shape[1:])) ** 0.5
        if has_bias:
            weights[f"{name}.bias"] = 0.1 * torch.randn(shape[0], generator=generator)

    def add_conv_with_norm(name, output_channels, input_channels, kernel_size, gain=1.0):
        add_layer(name, output_channels, input_channels, kernel_size, kernel_size, has_bias=False)
        noise = 0.2 * torch.rand(4, output_channels, generator=generator) - 0.1
        values = gain * (1 + noise[0]), noise[1], noise[2], 1 + noise[3]
        for key, value in zip(["weight", "bias", "running_mean", "running_var"], values, strict=True):
            weights[f"{name}.norm.{key}"] = value.clone()

    add_conv_with_norm("backbone.stem.conv1", 64, 3, 7, gain=0.02)
    input_channels = 64
    for index, (stage, block_count) in enumerate(BLOCK_COUNT_BY_STAGE.items()):
        width = 64 * 2**index
        add_conv_with_norm(f"{stage}.0.shortcut", 4 * width, input_channels, 1, gain=0.7)
        for block in range(block_count):
            add_conv_with_norm(f"{stage}.{block}.conv1", width, input_channels, 1)
            add_conv_with_norm(f"{stage}.{block}.conv2", width, width, 3)
            add_conv_with_norm(f"{stage}.{block}.conv3", 4 * width, width, 1, gain=0.2)
            input_channels = 4 * width
    add_layer(f"{RPN_PREFIX}.conv", 512, 1024, 3, 3)
    add_layer(f"{RPN_PREFIX}.objectness_logits", 12, 512, 1, 1)
    add_layer(f"{RPN_PREFIX}.anchor_deltas", 48, 512, 1, 1, gain=0.05)
    add_layer(f"{PREDICTOR_PREFIX}.cls_score", 1601, 2048)
    add_layer(f"{PREDICTOR_PREFIX}.bbox_pred", 6400, 2048)
    add_layer(f"{PREDICTOR_PREFIX}.cls_embedding", 1601, 256, has_bias=False)
    add_layer(f"{PREDICTOR_PREFIX}.fc_attr", 512, 2304)
    add_layer(f"{PREDICTOR_PREFIX}.attr_score", 401, 512)
    sizes, aspect_ratios = (32, 64, 128, 256), (0.5, 1, 2)
    half_sizes = torch.tensor([[size / ratio**0.5, size * ratio**0.5] for size in sizes for ratio in aspect_ratios])
    weights[ANCHORS_KEY] = torch.cat([-half_sizes, half_sizes], 1) + 7.5
    return weights


def compute_iou(first, second):
    width = max(0, min(first[2], second[2]) - max(first[0], second[0]))
    height = max(0, min(first[3], second[3]) - max(first[1], second[1]))
    areas = sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return width * height / (areas - width * height)


def apply_nms(candidates, is_overlapping, max_count=math.inf):
    """Return up to `max_count` of `candidates`, skipping each one that overlaps a previously selected one."""
    selected = []
    for candidate in candidates:
        if len(selected) < max_count and not any(is_overlapping(candidate, other) for other in selected):
            selected.append(candidate)
    return selected


@dataclass
class ReferenceDetector:
    weights: dict
    proposals: int
    short_side: int
    long_side: int
    min_regions: int
    max_regions: int
    has_caffe_pooling: bool = True
    has_dilation: bool = True

    def detect_regions(self, path):
        """Return the features, boxes (in 0..1) and classes of the regions of the image at `path`."""
        image = Image.open(path).convert("RGB")
        scale = min(self.short_side / min(image.size), self.long_side / max(image.size))
        size = [round(length * scale) for length in image.size]
        pixels = torch.tensor(np.array(image.resize(size, Image.Resampling.BILINEAR))).flip(2) - BGR_MEAN
        feature_map = self._run_backbone(pixels.permute(2, 0, 1)[None])
        boxes = self._propose_boxes(feature_map, size)
        pooled = torch.cat([self._pool_box(feature_map, box) for box in boxes])
        stride, dilation = (1, 2) if self.has_dilation else (2, 1)
        features = self._run_stage("roi_heads.res5", pooled, stride, dilation).mean((2, 3))
        scores = F.linear(features, *self._get_parameters(f"{PREDICTOR_PREFIX}.cls_score")).softmax(1)[:, :1600]
        indices = self._select_regions(boxes, scores)
        return features[indices].numpy(), np.array(boxes)[indices] / (size * 2), scores[indices].argmax(1).numpy()

    def centre_classifier(self, path):
        """Centre the classifier on the features of the image at `path`. Otherwise all regions get the same class."""
        features = torch.tensor(self.detect_regions(path)[0])
        weight, bias = self._get_parameters(f"{PREDICTOR_PREFIX}.cls_score")
        weight *= 3 / ((features - features.mean(0)) @ weight.T).std()
        bias.copy_(-weight @ features.mean(0))

    def _get_parameters(self, name):
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _apply_conv_with_norm(self, name, values, stride=1, dilation=1):
        weight = self.weights[f"{name}.weight"]
        values = F.conv2d(values, weight, None, stride, dilation * (weight.shape[-1] // 2), dilation)
        mean, variance, scale, shift = (
            self.weights[f"{name}.norm.{key}"][:, None, None]
            for key in ("running_mean", "running_var", "weight", "bias")
        )
        return (values - mean) / (variance + 1e-5).sqrt() * scale + shift

    def _run_stage(self, stage, values, stride, dilation=1):
        for block in range(BLOCK_COUNT_BY_STAGE[stage]):
            name, block_stride = f"{stage}.{block}", 1 if block else stride
            residual = self._apply_conv_with_norm(f"{name}.conv1", values, block_stride).relu()
            residual = self._apply_conv_with_norm(f"{name}.conv2", residual, 1, dilation).relu()
            residual = self._apply_conv_with_norm(f"{name}.conv3", residual)
            shortcut = values if block else self._apply_conv_with_norm(f"{name}.shortcut", values, block_stride)
            values = (residual + shortcut).relu()
        return values

    def _run_backbone(self, pixels):
        values = self._apply_conv_with_norm("backbone.stem.conv1", pixels, 2).relu()
        # Rounding up equals padding on the right and at the bottom only.
        values = F.max_pool2d(F.pad(values, (0, 1, 0, 1) if self.has_caffe_pooling else (1, 1, 1, 1)), 3, 2)
        for stage, stride in [("backbone.res2", 1), ("backbone.res3", 2), ("backbone.res4", 2)]:
            values = self._run_stage(stage, values, stride)
        return values

    def _propose_boxes(self, feature_map, size):
        hidden = F.conv2d(feature_map, *self._get_parameters(f"{RPN_PREFIX}.conv"), padding=1).relu()
        logits = F.conv2d(hidden, *self._get_parameters(f"{RPN_PREFIX}.objectness_logits"))[0]
        deltas = F.conv2d(hidden, *self._get_parameters(f"{RPN_PREFIX}.anchor_deltas"))[0].unflatten(0, (12, 4))
        boxes = []
        for index in logits.flatten().argsort(descending=True)[:6000].tolist():
            anchor_index, row, column = np.unravel_index(index, logits.shape)
            anchor, delta = self.weights[ANCHORS_KEY][anchor_index], deltas[anchor_index, :, row, column]
            anchor_size = anchor[2:] - anchor[:2]
            centre = anchor[:2] + anchor_size / 2 + STRIDE * torch.tensor([column, row]) + delta[:2] * anchor_size
            half_sizes = anchor_size * delta[2:].clamp(max=math.log(1000 / 16)).exp() / 2
            corners = torch.cat([centre - half_sizes, centre + half_sizes]).tolist()
            boxes.append([min(max(value, 0), limit) for value, limit in zip(corners, size * 2, strict=True)])
        boxes = [box for box in boxes if box[2] > box[0] and box[3] > box[1]]
        return apply_nms(boxes, lambda first, second: compute_iou(first, second) > 0.7, self.proposals)

    def _pool_box(self, feature_map, box):
        """Apply Fast R-CNN's RoIPool to `box`: whole cells, both ends included, and 0 for a bin outside the map."""
        left, top, right, bottom = (math.floor(value / STRIDE + 0.5) for value in box)
        padded = F.pad(feature_map, (0, 2, 0, 2))

        def list_bins(first, last):
            # In float32, as in Caffe. An edge that is a whole number in exact arithmetic can then take one more cell.
            edges = np.arange(POOLED_SIZE + 1, dtype=np.float32) * (np.float32(last - first + 1) / POOLED_SIZE)
            return [slice(first + math.floor(edges[i]), first + math.ceil(edges[i + 1])) for i in range(POOLED_SIZE)]

        rows = torch.stack([padded[:, :, span].amax(2) for span in list_bins(top, bottom)], 2)
        return torch.stack([rows[..., span].amax(3) for span in list_bins(left, right)], 3)

    def _select_regions(self, boxes, scores):
        overlaps = [[compute_iou(first, second) > 0.3 for second in boxes] for first in boxes]
        confidences = [0.0] * len(boxes)
        for class_scores in scores.T.tolist():
            order = sorted(range(len(boxes)), key=lambda index: -class_scores[index])
            for index in apply_nms(order, lambda first, second: overlaps[first][second]):
                confidences[index] = max(confidences[index], class_scores[index])
        count = min(max(sum(value >= 0.2 for value in confidences), self.min_regions), self.max_regions)
        return sorted(range(len(boxes)), key=lambda index: -confidences[index])[:count]
