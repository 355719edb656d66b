"""The split stage: assigns each question to train, the in-domain hold-out, validation or test."""

import json
import math
import re
from pathlib import Path

import numpy as np
import pyarrow as pa

from vqaflow.data import changing_priors
from vqaflow.data.answers import has_ten_answers
from vqaflow.data.ids import match_id_format, parse_question_id
from vqaflow.data.questions import read_question_table
from vqaflow.data.sources.cells import read_id_column
from vqaflow.data.sources.prediction_files import ID_COLUMN_NAMES
from vqaflow.data.sources.records import normalise_column_name
from vqaflow.data.sources.table_files import read_single_table
from vqaflow.errors import UserError, format_list, mark_as_message
from vqaflow.io.archives import open_text
from vqaflow.io.parquet import factorize_column, write_table
from vqaflow.seeds import create_rng, derive_seed
from vqaflow.stages.data import SplitStage
from vqaflow.stages.directories import SplitAssignmentDirectory

TEST_IMAGE_FRACTION = 0.2  # for data that defines no split
ID_FILE_FIX = mark_as_message("Use a JSON list of question ids, one id per line, or a table with a question_id column.")
BINARY_SUFFIXES = {".xlsx", ".parquet", ".zip"}


def split_questions(stage: SplitStage, output: SplitAssignmentDirectory) -> None:
    """Write each question's split name and training rank to `output`."""
    columns = ["question_id", "image_id", "question_type", "answer_type", "answer", "answers", "part"]
    table = read_question_table(stage.questions, *columns)
    if stage.test_ids:
        splits = _assign_splits_by_test_ids(table, stage.test_ids.path)
    else:
        splits = _assign_splits(table, stage.kind, stage.seed)
    if stage.validation:
        splits = _assign_validation_split(table, splits, stage.validation, stage.seed)
    splits, ranks = assign_holdout_and_ranks(splits, stage.holdout, stage.seed)
    for name, is_required in (("train", True), ("test", stage.kind != "train_val"), ("validation", stage.validation)):
        if is_required and name not in splits:
            raise UserError(
                f"The {stage.kind} split leaves no {name} question out of {len(table):,}. "
                "Use more data or another split.kind."
            )
    write_table(output.table, pa.table({"question_id": table["question_id"], "split": splits, "rank": ranks}))


def assign_holdout_and_ranks(splits: np.ndarray, holdout_fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `splits` with `holdout_fraction` of train held out, and a random rank per train row (-1 for others)."""
    shuffled_rows = create_rng("hold-out", seed).permutation(np.flatnonzero(splits == "train"))
    holdout_count = 0 if "holdout" in splits else math.ceil(holdout_fraction * len(shuffled_rows))
    train_rows, holdout_rows = np.split(shuffled_rows, [len(shuffled_rows) - holdout_count])
    splits, ranks = splits.copy(), np.full(len(splits), -1)
    splits[holdout_rows] = "holdout"
    ranks[train_rows] = np.arange(len(train_rows))
    return splits, ranks


def select_training_fraction(ranks: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of the `fraction` of train rows with the lowest `ranks`, so that fractions are nested."""
    return (ranks >= 0) & (ranks < max(1, round(fraction * (ranks.max() + 1))))


def read_question_id_file(path: Path) -> list[str]:
    """Return the question ids in the file at `path`: a plain list, the keys of a JSON object, or a table's column."""
    if (raw_ids := _read_plain_id_list(path)) is None:
        records = read_single_table(path, [ID_COLUMN_NAMES], ID_FILE_FIX)
        records.require_columns([ID_COLUMN_NAMES], ID_FILE_FIX)
        raw_ids = read_id_column(records, records.find_first_column(ID_COLUMN_NAMES))
    if not (ids := [parse_question_id(raw_id) for raw_id in raw_ids if raw_id.strip()]):
        raise UserError(f"{path} contains no question ids. {ID_FILE_FIX}")
    return ids


def _assign_splits(table: pa.Table, split_type: str, seed: int) -> np.ndarray:
    """Return the split name of each row of `table`, computed as `split_type` (the `split.kind` setting) specifies."""
    source_splits = table["part"].to_numpy()
    if split_type == "train_val":
        is_test = source_splits == "test"
    elif split_type == "changing_priors":
        is_test = _select_prior_shifted_rows(table, seed)
    elif (source_splits == "").all():  # split by image, so that no test image occurs in train
        image_codes, image_ids = factorize_column(table["image_id"])
        order = sorted(range(len(image_ids)), key=lambda code: derive_seed("test images", seed, image_ids[code]))
        is_test = np.isin(image_codes, order[: math.ceil(TEST_IMAGE_FRACTION * len(image_ids))])
    else:
        return np.where(np.isin(source_splits, ["train", "holdout"]), source_splits, "test")
    return np.where(is_test, "test", "train").astype(object)


def _select_prior_shifted_rows(table: pa.Table, seed: int) -> np.ndarray:
    """Return a mask of a third of the rows of `table`, whose answer distribution differs from that of the others."""
    if has_ten_answers(table["answers"]):
        return changing_priors.select_test_rows(table, seed)
    return changing_priors.select_test_rows_by_frequency(table, seed)


def _assign_splits_by_test_ids(table: pa.Table, test_id_path: Path) -> np.ndarray:
    ids = table["question_id"].to_pylist()
    test_ids = set(match_id_format(read_question_id_file(test_id_path), ids))
    if unknown_ids := test_ids.difference(ids):
        raise UserError(
            f"{len(unknown_ids):,} of the {len(test_ids):,} ids in {test_id_path} are not in the data: "
            f"{format_list(sorted(unknown_ids))}. List every question file, and leave data.images unset."
        )
    return np.array(["test" if id_ in test_ids else "train" for id_ in ids], object)


def _assign_validation_split(table: pa.Table, splits: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Return `splits` with about `fraction` of the train rows moved to a validation split with shifted priors.

    The candidates are the test third of a changing-priors split of train. For each answer type, whole question types
    are taken from the candidates until there are enough rows, so that each question type keeps its full shift.
    """
    train_rows, seed = np.flatnonzero(splits == "train"), derive_seed("validation", seed)
    train_table, splits = table.take(train_rows), splits.copy()
    is_candidate = _select_prior_shifted_rows(train_table, seed)
    type_codes, type_names = factorize_column(train_table["question_type"])
    type_order = np.array(sorted(range(len(type_names)), key=lambda code: derive_seed(seed, type_names[code])))
    answer_types, _ = factorize_column(train_table["answer_type"])
    for answer_type in np.unique(answer_types):
        mask = answer_types == answer_type
        sizes = np.bincount(type_codes[is_candidate & mask], minlength=len(type_names))[type_order]
        selected_types = type_order[np.cumsum(sizes) - sizes < fraction * mask.sum()]
        splits[train_rows[is_candidate & mask & np.isin(type_codes, selected_types)]] = "validation"
    return splits


def _read_plain_id_list(path: Path) -> list[str] | None:
    """Return the ids in the text or JSON file at `path`, or None if the file must be read as a table."""
    if path.suffix.lower() in BINARY_SUFFIXES:
        return None
    with open_text(path) as file:
        text = file.read().strip()
    if not text.startswith(("[", "{")):
        cells = [cell.strip(" \"'") for cell in re.split(r"[\r\n\t,;]+", text)]
        if set(map(normalise_column_name, cells)) & set(ID_COLUMN_NAMES):
            return None
        if any(cell.startswith(("[", "{")) for cell in cells):
            raise UserError(f"{path} has text before its JSON. Remove that text.")
        return cells
    try:
        content = json.loads(text)
    except ValueError, RecursionError:  # JSON Lines, or a syntax error that the table reader will report
        return None
    if isinstance(content, dict) and len(content) == 1 and isinstance(inner := next(iter(content.values())), list):
        content = inner
    if isinstance(content, dict):
        content = {key: value for key, value in content.items() if value is not False}
    elif all(isinstance(group, list) for group in content):  # such as VQA v2's complementary pairs
        content = [id_ for group in content for id_ in group]
    values = content.values() if isinstance(content, dict) else content
    return list(map(str, content)) if all(isinstance(value, str | int | float) for value in values) else None
