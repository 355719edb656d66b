"""Reads, writes and filters the question table, which every source writes and every later stage reads."""

import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.io.parquet import read_table, take_by_question_id, write_table
from vqaflow.seeds import derive_seed
from vqaflow.stages.data import SubsetStage
from vqaflow.stages.directories import IdDirectory, QuestionDirectory


def write_question_table(output: QuestionDirectory, table: pa.Table) -> None:
    """Write `table` to `output` sorted by question id, so that no result depends on the order in the source files."""
    keys = pa.table({"length": pc.utf8_length(table["question_id"]), "id": table["question_id"]})
    write_table(output.table, table.take(pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")])))


def read_question_table(directory: QuestionDirectory, *columns: str) -> pa.Table:
    return read_table(directory.table, list(columns) or None)


def restore_original_ids(table: pa.Table, id_directory: IdDirectory | None) -> pa.Table:
    """Return `table` with the source file's `question_id` values from `id_directory`, or "" where the file has none."""
    if id_directory is None:
        return table
    original_ids = take_by_question_id(read_table(id_directory.table), table["question_id"])["original_id"]
    return table.set_column(table.column_names.index("question_id"), "question_id", original_ids)


def filter_by_image_subset(stage: SubsetStage, output: QuestionDirectory) -> None:
    """Write to `output` the questions about a seeded random sample of `stage.images` images."""
    table = read_question_table(stage.questions)
    # An image's rank depends only on its id, so a larger subset contains a smaller one and reuses its downloads.
    image_ids = sorted(table["image_id"].unique().to_pylist(), key=lambda id_: derive_seed("subset", stage.seed, id_))
    write_question_table(output, table.filter(pc.is_in(table["image_id"], pa.array(image_ids[: stage.images]))))
