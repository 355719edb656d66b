"""The settings that all detectors share."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from vqaflow.options import ExtractorSettings, Rate


class DetectorSettings(ExtractorSettings):
    min_regions: PositiveInt = 36
    """The minimum number of regions per image: 36 for fixed features, or 10 for adaptive features."""
    max_regions: PositiveInt = 36
    """The maximum number of regions per image: 36 for fixed features, or 100 for adaptive features."""
    confidence: Rate = 0.2
    """The minimum confidence of a kept box, subject to `min_regions` and `max_regions`."""
    overlap: Rate = 0.3
    """The IoU threshold of non-maximum suppression, which is applied within each class."""
    short_side: PositiveInt = 600
    """The length in pixels to which an image's shorter side is resized, preserving the aspect ratio."""
    long_side: PositiveInt = 1000
    """The maximum length in pixels of the longer side after resizing. It takes precedence over `short_side`."""

    @model_validator(mode="after")
    def _check_region_limits(self) -> Self:
        if self.min_regions > self.max_regions:
            raise ValueError("min_regions is above max_regions. Set both")
        return self

    def compute_resized_size(self, image_size: tuple[int, int]) -> tuple[int, int]:
        scale = min(self.short_side / min(image_size), self.long_side / max(image_size))
        return max(1, round(image_size[0] * scale)), max(1, round(image_size[1] * scale))


class FasterRcnnSettings(DetectorSettings):
    proposals: PositiveInt = 300
    """The number of region proposals that are scored."""
    precision: Literal["auto", "float32"] = "auto"
    """The precision of the box head, which takes most of the time. `auto` is bfloat16 if the hardware supports it."""
