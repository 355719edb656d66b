"""Rendering of region weights (attention or Grad-CAM) on an image."""

import numpy as np
from PIL import Image, ImageDraw

LONGER_EDGE_PIXELS = 480
MIN_BRIGHTNESS = 0.38


def draw_region_heatmap(image: Image.Image, boxes: list[list[float]], weights: list[float]) -> Image.Image:
    """Return `image` with each pixel as bright as the largest of the `weights` whose `boxes` (in 0..1) cover it.

    The box with the largest weight is outlined.
    """
    scale = LONGER_EDGE_PIXELS / max(image.size)
    image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
    if max(weights) <= 0:
        return image
    pixel_boxes = np.round(np.array(boxes) * (image.size * 2)).astype(int)
    mask = np.zeros((image.height, image.width, 1))
    for index in np.argsort(weights):
        left, top, right, bottom = pixel_boxes[index]
        mask[top:bottom, left:right] = weights[index] / max(weights)
    heatmap = Image.fromarray((np.asarray(image) * (MIN_BRIGHTNESS + (1 - MIN_BRIGHTNESS) * mask)).astype(np.uint8))
    corners = np.sort(pixel_boxes[np.argmax(weights)].reshape(2, 2), 0)
    ImageDraw.Draw(heatmap).rectangle(corners.ravel().tolist(), outline="#ff5a1f", width=3)
    return heatmap
