"""Versioned Parquet files, and their columns as NumPy arrays."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vqaflow.errors import build_corruption_error
from vqaflow.io.files import FORMAT_VERSION, FORMAT_VERSION_KEY, check_format_version, replace_atomically


def write_table(path: Path, table: pa.Table) -> None:
    with replace_atomically(path) as temporary:
        pq.write_table(table.replace_schema_metadata({FORMAT_VERSION_KEY: str(FORMAT_VERSION)}), temporary)


def read_table(path: Path, columns: list[str] | None = None) -> pa.Table:
    try:
        with pq.ParquetFile(path) as file:
            check_format_version(path, (file.schema_arrow.metadata or {}).get(FORMAT_VERSION_KEY.encode()))
            return file.read(columns).combine_chunks()
    except pa.ArrowInvalid:
        raise build_corruption_error(path) from None


def factorize_column(column: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, list[str]]:
    """Return each row's index into the distinct values of `column`, and those values, to process each only once."""
    distinct = pc.unique(column)
    return pc.index_in(column, distinct).to_numpy().astype(np.int64), distinct.to_pylist()


def flatten_list_column(column: pa.ChunkedArray) -> tuple[np.ndarray, pa.ChunkedArray]:
    """Return the row index of each item in the lists of `column`, and the concatenated items."""
    return pc.list_parent_indices(column).to_numpy(), pc.list_flatten(column)


def build_list_column(row_indices: np.ndarray, items: np.ndarray, row_count: int) -> pa.ListArray:
    """Group `items` into `row_count` lists by their sorted `row_indices`. This inverts `flatten_list_column`."""
    return pa.ListArray.from_arrays(np.searchsorted(row_indices, np.arange(row_count + 1)).astype(np.int32), items)


def pad_list_column(column: pa.ChunkedArray) -> np.ndarray:
    """Return the lists of `column` as the rows of a matrix, right-padded with zeros."""
    lengths = pc.list_value_length(column).to_numpy()
    items = pc.list_flatten(column).to_numpy()
    matrix = np.zeros((len(lengths), lengths.max(initial=1)), items.dtype)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = items
    return matrix


def take_by_question_id(table: pa.Table, question_ids: pa.ChunkedArray) -> pa.Table:
    return table.take(pc.index_in(question_ids, table["question_id"].combine_chunks()))
