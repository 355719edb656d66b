"""The stage that selects the questions of a named test set."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.data.answers import StringCodebook, normalise_text
from vqaflow.data.ids import match_id_format
from vqaflow.data.questions import read_question_table, write_question_table
from vqaflow.data.splits import read_question_id_file
from vqaflow.engine.stage import ExternalSource
from vqaflow.errors import UserError, format_list
from vqaflow.io.parquet import factorize_column, read_table
from vqaflow.seeds import sample_rows
from vqaflow.stages.directories import QuestionDirectory
from vqaflow.stages.runs import SelectTestSetStage

RARE_ANSWER_FACTOR = 1.2  # from GQA-OOD (Kervadec et al. 2021)
SPLIT_PREFIX_PATTERN = re.compile(r"^(train|val|test)/")


def select_test_questions(stage: SelectTestSetStage, output: QuestionDirectory) -> None:
    """Write to `output` the test questions that pass all the filters of `stage`."""
    table = read_question_table(stage.questions)
    if stage.split:
        table = table.filter(pc.equal(read_table(stage.split.table)["split"], "test"))
    is_selected = np.ones(len(table), bool)
    if stage.ids:
        is_selected &= _build_mask_from_id_files(table, stage.ids, stage.may_lack_ids)
    if stage.without:
        is_selected &= ~_build_mask_from_id_files(table, stage.without, stage.may_lack_ids)
    if stage.kind:
        is_selected &= _compute_rare_answer_mask(table) == (stage.kind == "tail")
    predicted_rows = np.arange(len(table))
    if stage.examples:
        example_ids = read_table(stage.examples.table, ["question_id"])["question_id"].combine_chunks()
        predicted_rows = np.flatnonzero(pc.is_in(table["question_id"], example_ids).to_numpy())
    if not len(rows := np.intersect1d(np.flatnonzero(is_selected), sample_rows(predicted_rows, stage.limit))):
        raise UserError(f"None of the {len(table):,} test questions is in this test set. Remove or relax its filters.")
    write_question_table(output, table.take(rows))


def _compute_rare_answer_mask(table: pa.Table) -> np.ndarray:
    """Return a mask of the rows whose answer count is below RARE_ANSWER_FACTOR times their question type's mean."""
    type_codes, _ = factorize_column(table["question_type"])
    codebook = StringCodebook()
    (answer_codes,) = codebook.encode_column(table["answer"], normalise_text)
    row_keys = type_codes * len(codebook) + answer_codes
    keys, key_indices, counts = np.unique(row_keys, return_inverse=True, return_counts=True)
    mean_counts = np.bincount(type_codes) / np.bincount(keys // len(codebook))
    return counts[key_indices] < RARE_ANSWER_FACTOR * mean_counts[type_codes]


def _strip_split_prefixes(ids: list[str]) -> list[str]:
    """Remove the prefix, such as "test/", that the importer adds to repeated `ids`, unless duplicates would result."""
    stripped_ids = [SPLIT_PREFIX_PATTERN.sub("", id_) for id_ in ids]
    return stripped_ids if len(set(stripped_ids)) == len(stripped_ids) else ids


def _build_mask_from_id_files(table: pa.Table, id_files: list[ExternalSource], allow_unknown_ids: bool) -> np.ndarray:
    """Return a mask of the rows of `table` listed in `id_files`. An unknown id raises unless `allow_unknown_ids`."""
    ids, selected_ids = _strip_split_prefixes(table["question_id"].to_pylist()), set[str]()
    for file in id_files:
        file_ids = set(match_id_format(_strip_split_prefixes(read_question_id_file(file.path)), ids))
        if (unknown_ids := file_ids.difference(ids)) and not allow_unknown_ids:
            raise UserError(
                f"{len(unknown_ids):,} of the {len(file_ids):,} ids in {file.path} are no test questions: "
                f"{format_list(sorted(unknown_ids))}. Check that the list is for this data and split."
            )
        selected_ids |= file_ids
    return np.array([id_ in selected_ids for id_ in ids])
