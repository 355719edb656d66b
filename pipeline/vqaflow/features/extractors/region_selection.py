"""Selecting an image's regions from a detector's boxes (Anderson et al. 2018)."""

import torch
from torch import Tensor
from torchvision.ops import box_iou

from vqaflow.features.extractors.detector_settings import DetectorSettings


def select_regions(boxes: Tensor, scores: Tensor, settings: DetectorSettings) -> Tensor:
    """Return the indices of the `boxes` to keep, most confident first.

    `scores` is boxes × foreground classes. A box's confidence is its best score that non-maximum suppression keeps.
    """
    unsuppressed_scores = scores.T.masked_fill(_compute_nms_mask(boxes, scores.T, settings.overlap), 0)
    confidence, order = unsuppressed_scores.amax(0).sort(descending=True, stable=True)
    confident_count = int((confidence >= settings.confidence).sum())
    return order[: min(max(confident_count, settings.min_regions), settings.max_regions)]


def _compute_nms_mask(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Return a mask of the boxes that greedy non-maximum suppression removes. It is classes × boxes, like `scores`."""
    # All classes share `boxes`, so this takes one step per box, whereas torchvision needs one call per class.
    overlaps = (box_iou(boxes, boxes) > iou_threshold).fill_diagonal_(False)
    is_suppressed = torch.zeros(scores.shape, dtype=torch.bool, device=scores.device)
    for indices in scores.argsort(dim=1, descending=True, stable=True).T:
        is_suppressed |= overlaps[indices] & ~is_suppressed.gather(1, indices[:, None])
    return is_suppressed
