"""The stage that converts hints, the importance of image areas to a question, into one score per region."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from vqaflow.data.ids import ImageIdIndex, check_unique_ids, match_id_format, parse_question_id
from vqaflow.data.questions import read_question_table
from vqaflow.data.sources.cells import parse_structured_cell
from vqaflow.data.sources.table_files import read_single_table
from vqaflow.errors import UserError, mark_as_message
from vqaflow.features.store import FeatureStore
from vqaflow.io.archives import load_pickled_dict
from vqaflow.io.parquet import write_table
from vqaflow.stages.directories import HintDirectory
from vqaflow.stages.features import ScoreHintsStage


@dataclass(frozen=True)
class HintBoxes:
    boxes: np.ndarray  # x1, y1, x2, y2 in 0..1
    weights: np.ndarray


def write_hint_scores(stage: ScoreHintsStage, output: HintDirectory) -> None:
    """Write a table with one importance score per image region for each question that has a hint in `stage.hints`."""
    path = stage.hints.path
    hints, store = read_hints(path), FeatureStore(stage.features.store)
    table = read_question_table(stage.questions, "question_id", "image_id")
    question_ids, image_ids = table["question_id"].to_pylist(), table["image_id"].to_pylist()
    hints = dict(zip(match_id_format(hints, question_ids), hints.values(), strict=True))
    scores = {}
    for question_id, index in zip(question_ids, ImageIdIndex(store.image_ids).find_indices(image_ids), strict=True):
        if (hint := hints.get(question_id)) is None or index < 0:
            continue
        region_boxes = store.boxes[store.get_region_slice(index)]
        if not isinstance(hint, HintBoxes) and not (stage.imported and len(hint) == len(region_boxes)):
            raise UserError(
                f"{path} scores {len(hint)} regions of question {question_id} by index, which is valid only for the "
                "published features that it was made for. Import those features, or give the hints as boxes."
            )
        scores[question_id] = score_regions_by_hint(hint, region_boxes) if isinstance(hint, HintBoxes) else hint
    if not scores:
        raise UserError(f"{path} has a hint for none of the questions. Check that its ids belong to this data set.")
    column = pa.array(list(scores.values()), pa.list_(pa.float32()))
    write_table(output.table, pa.table({"question_id": list(scores), "hints": column}))


def read_hints(path: Path) -> dict[str, HintBoxes | np.ndarray]:
    """Return the hints in `path` by question id: weighted boxes from a table, or region scores from a pickle."""
    if path.suffix.lower() == ".pkl":
        content = load_pickled_dict(path)
        return {parse_question_id(key): np.asarray(scores, np.float32).ravel() for key, scores in content.items()}
    required_columns, suggested_fix = [["question_id"], ["boxes"]], mark_as_message("Rename the column.")
    records = read_single_table(path, required_columns, suggested_fix)
    records.require_columns(required_columns, suggested_fix)
    question_ids = [parse_question_id(cell) for cell in records.columns["question_id"]]
    check_unique_ids(question_ids, path)
    weight_cells = records.get_column("weights") or [None] * len(question_ids)
    hints: dict[str, HintBoxes | np.ndarray] = {}
    for index, (box_cell, weight_cell) in enumerate(zip(records.columns["boxes"], weight_cells, strict=True)):
        try:
            boxes = _parse_float_array(box_cell).reshape(-1, 4)
            weights = _parse_float_array(weight_cell or [1] * len(boxes)).reshape(len(boxes))
            are_boxes_valid = ((boxes >= 0) & (boxes <= 1)).all() and (boxes[:, :2] <= boxes[:, 2:]).all()
            if not (are_boxes_valid and (weights >= 0).all()):
                raise ValueError
        except ValueError, TypeError, KeyError:
            raise UserError(
                f"{records.format_location(index)}: boxes should list [x1, y1, x2, y2] as fractions of the image size, "
                "from 0 to 1, and weights should list one non-negative number per box."
            ) from None
        if len(boxes):
            hints[question_ids[index]] = HintBoxes(boxes, weights)
    return hints


def score_regions_by_hint(hint: HintBoxes, region_boxes: np.ndarray) -> np.ndarray:
    """Score each of `region_boxes` as a / (a + b), where a and b are `hint`'s mean weights inside and outside it."""
    regions, boxes = region_boxes[:, None], hint.boxes[None]
    intersection_sizes = np.minimum(regions, boxes)[..., 2:] - np.maximum(regions, boxes)[..., :2]
    inside_sums = intersection_sizes.clip(0).prod(2) @ hint.weights
    outside_sums = (_compute_box_areas(hint.boxes) @ hint.weights - inside_sums).clip(0)
    areas = _compute_box_areas(region_boxes)
    inside = inside_sums / np.maximum(areas, 1e-9)
    # A region that covers the whole image has no outside and is uninformative, so it scores 0.5.
    outside = np.where(areas < 0.999, outside_sums / np.maximum(1 - areas, 1e-9), inside)
    return (inside / np.maximum(inside + outside, 1e-9)).astype(np.float32)


def _compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)


def _parse_float_array(cell: object) -> np.ndarray:
    cell = parse_structured_cell(cell, is_list_column=True)
    return np.array(cell.split("|") if isinstance(cell, str) else cell, np.float32)
