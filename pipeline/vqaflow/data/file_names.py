"""The names of published dataset and feature files, which both the planner and the readers need."""

from pathlib import Path

COCO_YEAR_BY_SPLIT = {"train": 2014, "val": 2014, "test": 2015, "test-dev": 2015}


def get_question_file_names(split: str) -> tuple[str, str]:
    """Return the names of VQA v2's question archive for `split` and of the JSON file in it."""
    archive = f"v2_Questions_{split.removesuffix('-dev').title()}_mscoco.zip"
    return archive, f"v2_OpenEnded_mscoco_{split}{COCO_YEAR_BY_SPLIT[split]}_questions.json"


def get_annotation_file_names(split: str) -> tuple[str, str]:
    """Return the names of VQA v2's annotation archive for `split` and of the JSON file in it."""
    archive = f"v2_Annotations_{split.title()}_mscoco.zip"
    return archive, f"v2_mscoco_{split}{COCO_YEAR_BY_SPLIT[split]}_annotations.json"


def get_image_archive_names(split: str) -> tuple[str, str]:
    """Return the names of COCO's image archive for `split` and of the directory in it."""
    directory = f"{split.removesuffix('-dev')}{COCO_YEAR_BY_SPLIT[split]}"
    return f"{directory}.zip", directory


def list_id_file_candidates(path: Path) -> list[Path]:
    """Return the possible paths, preferred first, of the file that maps image ids to rows of the HDF5 file `path`."""
    return [path.with_name(f"{path.stem}_{suffix}") for suffix in ("imgid2idx.pkl", "imgid2img.pkl", "imgid2idx.json")]


def get_gqa_info_path(path: Path) -> Path:
    """Return the JSON file that maps image ids to rows of the GQA feature file `path`, such as gqa_objects_0.h5."""
    return path.with_name(f"{path.stem.rpartition('_')[0]}_info.json")
