"""The published bottom-up features if `data_dir` has them, and otherwise features extracted by a detector."""

from typing import Literal

from vqaflow.options import ExtractorSettings


class Settings(ExtractorSettings):
    prefer: Literal["adaptive", "fixed"] = "adaptive"
    """The release to use if both are present: `adaptive` has 10 to 100 regions per image, and `fixed` has 36."""
    detector: Literal["visual_genome", "detectron2"] = "detectron2"
    """The extractor if no release is present. The papers' studies set `visual_genome`, which produced the releases."""
