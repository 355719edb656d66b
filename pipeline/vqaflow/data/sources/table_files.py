"""Reads the records in a JSON, JSON Lines, CSV, TSV, xlsx or Parquet file, which may be gzipped or in a zip archive."""

import codecs
import json
import zipfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from vqaflow.data.sources.cells import EmbeddedImage, decode_base64_image
from vqaflow.data.sources.json_files import parse_json_tables
from vqaflow.data.sources.records import RecordTable, RequiredColumns, normalise_column_name
from vqaflow.data.sources.spreadsheets import parse_csv_table, parse_xlsx_table
from vqaflow.errors import UserError, format_list, mark_as_message
from vqaflow.io.archives import GZIP_SUFFIXES, list_zip_members, open_binary, translate_read_errors
from vqaflow.io.files import FORMAT_VERSION_KEY

MAX_TABLE_FILE_BYTES = 2 * 2**30  # the largest official file has 0.35 GB
TABLE_FILE_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".xlsx", ".parquet"}
# The speaker field and text field of a conversation's turns, in LLaVA's and ShareGPT's instruction-tuning formats.
TURN_FIELDS_BY_COLUMN = {"conversations": ("from", "value"), "messages": ("role", "content")}
USER_SPEAKERS, ASSISTANT_SPEAKERS = {"human", "user"}, {"gpt", "assistant"}
IMAGE_TOKEN = "<image>"

ImageCallback = Callable[[EmbeddedImage, bytes], None]


def read_record_tables(
    path: Path,
    required: RequiredColumns,
    suggested_fix: str,
    archive_member: str | None = None,
    on_image: ImageCallback = lambda *_: None,
) -> list[RecordTable]:
    """Return the non-empty tables in the file at `path`, and call `on_image` with each embedded image.

    The `required` columns identify a spreadsheet's header row. If none does, the error ends with `suggested_fix`.
    """
    tables = []
    with translate_read_errors(path):
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                for name in _select_archive_members(path, list_zip_members(archive), archive_member):
                    with archive.open(name) as file:
                        tables += _parse_table_file(file, name, f"{path}/{name}", required, suggested_fix, on_image)
        else:
            name = path.stem if path.suffix.lower() in GZIP_SUFFIXES else path.name
            with open_binary(path) as file:
                tables = _parse_table_file(file, name, str(path), required, suggested_fix, on_image)
    if not (tables := [table for table in tables if len(table)]):
        raise UserError(f"{path} has no records. Check that it is the right file.")
    return list(map(_flatten_conversations, tables))


def read_single_table(path: Path, required: RequiredColumns, suggested_fix: str) -> RecordTable:
    table, *other_tables = read_record_tables(path, required, suggested_fix)
    if other_tables:
        raise UserError(f"{path} contains several tables. Extract the right one, and use that file instead.")
    return table


def _select_archive_members(path: Path, member_names: list[str], requested_name: str | None) -> list[str]:
    """Return the `member_names` of the zip archive `path` that are tables, restricted to `requested_name` if set."""
    names = [name for name in member_names if PurePosixPath(name).suffix.lower() in TABLE_FILE_SUFFIXES]
    if len(member_names) == 1:
        names = member_names
    if requested_name:
        names = [name for name in names if PurePosixPath(name).name.lower() == requested_name.lower()]
    if not names:
        actual = format_list(member_names)
        raise UserError(f"{path} should contain {requested_name or 'a table'}, but contains {actual or 'nothing'}.")
    return names


def _parse_table_file(
    file: IO[bytes], name: str, source: str, required: RequiredColumns, suggested_fix: str, on_image: ImageCallback
) -> list[RecordTable]:
    """Return the tables in `file`, whose format is detected from the suffix of `name` and from the content."""
    suffix = PurePosixPath(name).suffix.lower()
    if suffix == ".parquet":
        return [_read_parquet_records(file, source, on_image)]
    if suffix in (".xls", ".ods", ".arrow", ".feather", ".pkl"):
        raise UserError(f"{source} has an unsupported format. Save it as xlsx, CSV, JSON or Parquet.")
    content = file.read(MAX_TABLE_FILE_BYTES + 1).removeprefix(codecs.BOM_UTF8)
    if len(content) > MAX_TABLE_FILE_BYTES:
        raise UserError(f"{source} is larger than {MAX_TABLE_FILE_BYTES >> 30} GB. Split it into several files.")
    if not content or content.isspace():
        return []
    if suffix == ".xlsx":
        tables = [parse_xlsx_table(content, source, required, suggested_fix)]
    elif content[:4096].lstrip()[:1] in (b"[", b"{"):
        tables = parse_json_tables(content, source)
    else:
        tables = [parse_csv_table(content.decode(), source, required, suggested_fix)]
    for table in tables:
        if "image" in table.columns:
            table.columns["image"] = [_replace_image_with_digest(cell, on_image) for cell in table.columns["image"]]
    return tables


def _read_parquet_records(file: IO[bytes], source: str, on_image: ImageCallback) -> RecordTable:
    try:
        parquet = pq.ParquetFile(file)
        columns: dict[str, list[Any]] = {normalise_column_name(name): [] for name in parquet.schema_arrow.names}
        for batch in parquet.iter_batches(256):
            for name, array in zip(map(normalise_column_name, batch.schema.names), batch.columns, strict=True):
                columns[name] += (_replace_image_with_digest(cell, on_image) for cell in array.to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{source} is not a complete Parquet file ({error}). Copy or download it again.") from None
    metadata = parquet.schema_arrow.metadata or {}
    # Hugging Face stores a ClassLabel as an index into its names, or as -1 if it is missing.
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for name, feature in zip(map(normalise_column_name, features), features.values(), strict=True):
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and name in columns:
            columns[name] = list(map(dict(enumerate(feature["names"])).get, columns[name]))
    is_written_by_vqaflow = FORMAT_VERSION_KEY.encode() in metadata
    return RecordTable(source, columns, lambda index: mark_as_message(f"row {index + 1}"), is_written_by_vqaflow)


def _replace_image_with_digest(cell: Any, on_image: ImageCallback) -> Any:
    """If `cell` contains image bytes, call `on_image` and return an EmbeddedImage. Otherwise return its value."""
    content, file_name = cell, None
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:  # Hugging Face's format. Either may be None
        content, file_name = cell["bytes"] or cell["path"], cell["path"]
    if not isinstance(content := decode_base64_image(content) or content, bytes):
        return content
    on_image(image := EmbeddedImage.from_bytes(content, file_name), content)
    return image


def _flatten_conversations(table: RecordTable) -> RecordTable:
    """Return one record per question if `table` has one conversation per record, or else `table` itself."""
    column = table.find_first_column(TURN_FIELDS_BY_COLUMN)
    has_flat_columns = table.find_existing_columns(["question", "answer", "answers", "prediction"])
    if not column or has_flat_columns or not isinstance(table.columns[column][0], list):
        return table
    source_rows, questions, answers = [], [], []
    for row, turns in enumerate(table.columns[column]):
        if not (pairs := _list_question_answer_pairs(turns, *TURN_FIELDS_BY_COLUMN[column])):
            raise UserError(
                f"{table.format_location(row)}: {column} should alternate between a question and its answer, each as "
                "one string. Correct the record, or remove it."
            )
        for question, answer in pairs:
            source_rows.append(row)
            questions.append(question.replace(IMAGE_TOKEN, "").strip())
            answers.append(answer)
    columns = {name: [cells[row] for row in source_rows] for name, cells in table.columns.items()}
    if "images" in columns:
        columns.setdefault("image", columns["images"])
    columns |= {"question": questions, "answer": answers}
    return RecordTable(table.source_name, columns, lambda index: table.format_position(source_rows[index]))


def _list_question_answer_pairs(turns: Any, speaker_field: str, text_field: str) -> list[tuple[str, str]]:
    """Return the (question, answer) pairs in `turns`, or [] unless they alternate between user and assistant."""
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        return []
    turns = [turn for turn in turns if normalise_column_name(turn.get(speaker_field)) != "system"]
    speakers = [normalise_column_name(turn.get(speaker_field)) for turn in turns]
    alternates = set(speakers[::2]) <= USER_SPEAKERS and set(speakers[1::2]) <= ASSISTANT_SPEAKERS
    texts = [turn.get(text_field) for turn in turns]
    if len(turns) % 2 or not alternates or not all(isinstance(text, str) for text in texts):
        return []
    return list(zip(texts[::2], texts[1::2], strict=True))
