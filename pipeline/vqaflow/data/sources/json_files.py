"""Parses records from JSON: a list, JSON Lines, an object that wraps a list, or an object keyed by question id."""

import json
import re
from collections import Counter
from operator import attrgetter
from typing import Any

import msgspec

from vqaflow.data.sources.records import RecordTable, normalise_column_name
from vqaflow.errors import UserError, mark_as_message


class VqaJsonAnswer(msgspec.Struct, gc=False):
    answer: str | int


class VqaJsonRecord(msgspec.Struct, gc=False, forbid_unknown_fields=True):
    """A record that has only the fields of VQA's official files."""

    question_id: str | int
    image_id: str | int | None = None
    question: str | None = None
    question_type: str | None = None
    answer_type: str | None = None
    multiple_choice_answer: str | int | None = None
    answers: list[VqaJsonAnswer] | None = None
    answer: str | int | None = None
    coco_split: str | None = None


class VqaJsonFile(msgspec.Struct):
    questions: list[VqaJsonRecord] = []
    annotations: list[VqaJsonRecord] = []


def parse_json_tables(content: bytes, source: str) -> list[RecordTable]:
    """Return the tables in the JSON `content`. `source` is the file name for error messages."""
    return _parse_vqa_json(content, source) or _parse_generic_json(content.decode(), source)


def _parse_vqa_json(content: bytes, source: str) -> list[RecordTable]:
    """Return the tables in `content` if it has VQA's schema, or else []. Decoding with a schema is much faster."""
    try:
        root = msgspec.json.decode(content, type=list[VqaJsonRecord] | VqaJsonFile)
    except msgspec.DecodeError, RecursionError:
        return []
    tables = []
    for records in filter(None, [root] if isinstance(root, list) else [root.questions, root.annotations]):
        columns = {name: list(map(attrgetter(name), records)) for name in VqaJsonRecord.__struct_fields__}
        columns["answers"] = [votes and [vote.answer for vote in votes] for votes in columns["answers"]]
        columns = {name: cells for name, cells in columns.items() if cells.count(None) < len(cells)}
        tables.append(RecordTable(source, columns, _format_record_number))
    return tables


def _parse_generic_json(text: str, source: str) -> list[RecordTable]:
    values = _decode_json_values(text, source)
    root = values if len(values) > 1 else values[0]
    if not isinstance(root, dict):
        return [_convert_record_list(root, source)]
    if root and all(isinstance(value, dict) for value in root.values()):
        return [_convert_keyed_records(root, source)]
    names = set(map(normalise_column_name, root))
    if names & {"question", "question_id", "image"}:  # JSON Lines with a single line
        return [_convert_record_list([root], source)]
    lists = {
        normalise_column_name(key): value
        for key, value in root.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    if not lists:
        # The object maps ids to answers if it is not a record and at least one key contains a digit.
        if names & {"id", "answer"} or not any(map(str.isdecimal, "".join(root))):
            return []
        return [_convert_keyed_records({id_: {"answer": answer} for id_, answer in root.items()}, source)]
    standard_lists = [lists[key] for key in ("questions", "annotations", "data") if key in lists]
    if not standard_lists and len(lists) > 1:
        raise UserError(f"{source} contains several lists, under {', '.join(lists)}. Save each as a separate file.")
    return [_convert_record_list(records, source) for records in standard_lists or lists.values()]


def _decode_json_values(text: str, source: str) -> list[Any]:
    """Return the consecutive JSON values in `text`. Floats stay strings, so 2.50 is preserved, but 2.0 gives "2"."""
    decoder = json.JSONDecoder(parse_float=lambda digits: digits.removesuffix(".0"), object_pairs_hook=_build_object)
    values, position, non_whitespace = [], 0, re.compile(r"\S")
    try:
        while match := non_whitespace.search(text, position):
            value, position = decoder.raw_decode(text, match.start())
            values.append(value)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{source} cannot be read as JSON: {error}. Correct the file, or copy it again.") from None
    return values


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the key-value `pairs` as a dict, or raise a ValueError if a key is duplicated."""
    if len(fields := dict(pairs)) < len(pairs):
        duplicate_key = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise ValueError(f"the key {duplicate_key} occurs twice in one object")
    return fields


def _convert_record_list(records: list[Any], source: str) -> RecordTable:
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise UserError(f"{source}, record {number} should be an object with named fields, not {record!r:.40}.")
    return RecordTable.from_rows(source, records, _format_record_number)


def _convert_keyed_records(record_by_id: dict[str, dict[str, Any]], source: str) -> RecordTable:
    ids, rows = list(record_by_id), list(record_by_id.values())
    records = RecordTable.from_rows(source, rows, lambda index: mark_as_message(f"record {ids[index]}"))
    if records.columns and all(map(str.isdecimal, records.columns)):
        raise UserError(f"{source} contains columns, not records. Save it with pandas' to_json(orient='records').")
    records.columns.setdefault("question_id", list(ids))
    return records


def _format_record_number(index: int) -> str:
    return mark_as_message(f"record {index + 1}")
