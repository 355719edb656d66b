"""Precomputed features, imported from files."""

from typing import Literal

from vqaflow.options import ExtractorSettings


class Settings(ExtractorSettings):
    sources: tuple[str, ...] = ()
    """Files, directories or archives in `data_dir`, in any format that `vqaflow features import` reads."""
    test_sources: tuple[str, ...] = ()
    """Like `sources`, for the images of a split without answers."""
    visual_genome: Literal["adaptive", "fixed"] | None = None
    """The published bottom-up release in `sources`, if any. Only releases are comparable with the papers."""
