"""Parses the cells of a RecordTable into strings, answer lists and embedded images."""

import ast
import binascii
import hashlib
import io
import json
import math
import re
import tokenize
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, time
from functools import partial
from itertools import chain
from operator import itemgetter
from typing import Any

import pybase64

from vqaflow.data.answers import UNKNOWN_ANSWER, VQA_ANNOTATOR_COUNT
from vqaflow.data.ids import parse_question_id
from vqaflow.data.sources.records import RecordTable
from vqaflow.errors import UserError

BASE64_IMAGE_PREFIXES = ("iVBORw0KGg", "/9j/", "R0lGOD", "UklGR", "data:image/")  # PNG, JPEG, GIF, WebP, a data URL
MIN_BASE64_IMAGE_LENGTH = 48
NUMPY_SCALAR_TYPE_PATTERN = re.compile(r"\bnp\.(?:str_|int\d+|float\d+)(?=\()")  # NumPy 2 writes np.str_('red')
EMPTY_CHOICE_CORRECTION = "empty-choice"


class CellParseError(ValueError):
    """A cell has an invalid value. `convert_column` prefixes the message with the location and the column name."""


@dataclass(frozen=True)
class EmbeddedImage:
    """An image stored in a table's cell. Only its digest is retained, so that a table of images fits in memory."""

    digest: str
    file_name: str | None

    @classmethod
    def from_bytes(cls, content: bytes, file_name: str | None = None) -> EmbeddedImage:
        return cls(hashlib.sha256(content).hexdigest()[:24], file_name)


def convert_column[Value](records: RecordTable, column_name: str, convert: Callable[[Any], Value]) -> list[Value]:
    """Apply `convert` to each cell of `column_name`, reporting a CellParseError as a UserError with its location."""
    values = []
    for index, cell in enumerate(records.get_column(column_name) or ()):
        try:
            values.append(convert(cell))
        except CellParseError as error:
            raise UserError(f"{records.format_location(index)}: {column_name} {error}.") from None
    return values


def read_text_column(records: RecordTable, column_name: str) -> list[str]:
    """Return the cells of `column_name` as stripped strings, or an empty list if `records` has no such column."""
    cells = records.get_column(column_name) or []
    if set(map(type, cells)) <= {str, int}:  # the fast path, which most files take
        texts = list(map(str.strip, map(str, cells)))
        if not {"[", "{"} & set(map(itemgetter(slice(1)), texts)):
            return texts
    return convert_column(records, column_name, parse_text_cell)


def read_id_column(records: RecordTable, column_name: str) -> list[str]:
    if set(map(type, cells := records.get_column(column_name) or [])) == {int}:
        return list(map(str, cells))
    return [parse_question_id(text) for text in read_text_column(records, column_name)]


def read_answer_lists(records: RecordTable, column_name: str) -> list[list[str]]:
    """Return each record's answers in `column_name`, repeated by a `weight` column or looked up in `choices`."""
    answer_lists = _parse_answer_column(records, column_name)
    if weights := records.get_column("weight"):
        return list(map(_repeat_answers_by_weight, answer_lists, weights, strict=True))
    choice_column = records.find_first_column(["choices", "options"])
    if choice_column and all(len(answers) == 1 and answers[0].isdecimal() for answers in answer_lists):
        choice_lists = convert_column(records, choice_column, partial(_parse_list_cell, is_list_column=True))
        if not all(answer in choices for (answer,), choices in zip(answer_lists, choice_lists, strict=True)):
            return _resolve_choice_indices(records, [int(answer) for (answer,) in answer_lists], choice_lists)
    return answer_lists


def decode_base64_image(cell: object) -> bytes | None:
    """Return the image bytes that `cell` encodes, or None if it is not a base64-encoded image."""
    if not (isinstance(cell, str) and len(cell) > MIN_BASE64_IMAGE_LENGTH and cell.startswith(BASE64_IMAGE_PREFIXES)):
        return None
    try:
        return pybase64.b64decode(cell.rpartition(",")[2], validate=True)
    except binascii.Error:
        return None


def convert_scalar_to_text(value: object) -> str:
    """Return the string, number or boolean `value` as a stripped string. None and NaN give ""."""
    if isinstance(value, str):
        return value.strip()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):  # pandas and spreadsheets turn 2 into 2.0
        return str(value).removesuffix(".0")
    if isinstance(value, date | time):
        raise CellParseError(f"is the date or time {value}. Spreadsheets convert 1/2 or 3:00, so format it as text")
    raise CellParseError(f"should be one string, not {value!r:.60}. Specify another column, or use one record per item")


def parse_text_cell(cell: object) -> str:
    """Return `cell` as a string, unwrapping a list with one item."""
    value = parse_structured_cell(cell)
    return convert_scalar_to_text(value[0] if isinstance(value, list) and len(value) == 1 else value)


def parse_structured_cell(cell: Any, is_list_column: bool = False) -> Any:
    """Return the list or dict that the string `cell` encodes in JSON, Python or NumPy syntax, or else `cell` itself.

    Unless `is_list_column`, bracketed numbers stay a string, because an answer may be a box. Ten numbers are answers.
    """
    if not isinstance(cell, str) or cell.lstrip()[:1] not in ("[", "{"):
        return cell
    text = cell.strip()
    starts_with_string = text.lstrip("[{ \n").startswith(("'", '"', "np.str_("))
    try:
        value = _parse_json_or_literal(text)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError, tokenize.TokenError:
        value = None
    if isinstance(value, dict) or (isinstance(value, list) and ... not in value):  # NumPy abbreviates with "..."
        return value if is_list_column or starts_with_string or len(value) in (0, VQA_ANNOTATOR_COUNT) else cell
    if text[-1] in "]}" and (starts_with_string or (is_list_column and "|" not in text)):
        raise CellParseError(f'looks like a list, but cannot be parsed: {text!r:.60}. Write it as ["a", "b"]')
    return cell


def _parse_json_or_literal(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        pass
    # Insert the commas that NumPy omits. Without them, Python would concatenate adjacent strings.
    pieces, follows_item = [], False
    for token in tokenize.generate_tokens(io.StringIO(NUMPY_SCALAR_TYPE_PATTERN.sub("", text)).readline):
        if token.string.strip():
            is_value = token.type in (tokenize.STRING, tokenize.NUMBER) or token.string in ("None", "...")
            pieces.append(f",{token.string}" if follows_item and (is_value or token.string in "[{") else token.string)
            follows_item = is_value or token.string in "]}"
    return ast.literal_eval("".join(pieces))


def _parse_answer_column(records: RecordTable, column_name: str) -> list[list[str]]:
    cells = records.get_column(column_name) or []
    parse = partial(_parse_answer_cell, is_list_column=column_name.endswith("s"))
    if set(map(type, cells)) == {list} and set(map(type, chain.from_iterable(cells))) == {str}:
        # The fast path: VQA has millions of answers, and few are empty or need stripping.
        irregular = {answer for answer in set(chain.from_iterable(cells)) if not answer or answer != answer.strip()}
        return [cell if irregular.isdisjoint(cell) else parse(cell) for cell in cells] if irregular else cells
    return convert_column(records, column_name, parse)


def _resolve_choice_indices(records: RecordTable, indices: list[int], choice_lists: list[list[str]]) -> list[list[str]]:
    """Return `[choice_lists[i][indices[i]]]` for each record i. Raise a UserError unless `indices` count from 0."""
    pairs = list(zip(indices, choice_lists, strict=True))
    if min(indices) != 0 or any(index >= len(choices) for index, choices in pairs):
        raise UserError(
            f"{records.source_name}: the answers seem to be indices into the choices, but not counted from 0. "
            "Write the answers as text, or remove the choices."
        )
    if any(not all(choices[: index + 1]) for index, choices in pairs):
        records.label_corrections.add(EMPTY_CHOICE_CORRECTION)
    return [[choices[index]] if choices[index] else [] for index, choices in pairs]


def _parse_answer_cell(cell: Any, is_list_column: bool) -> list[str]:
    """Return the non-empty answers in `cell`. Among VQA's ten answers, an empty one is retained as a vote."""
    answers = _parse_list_cell(cell, is_list_column)
    return answers if len(answers) == VQA_ANNOTATOR_COUNT and any(answers) else list(filter(None, answers))


def _parse_list_cell(cell: Any, is_list_column: bool) -> list[str]:
    """Return the strings in `cell`, including empty ones. If `is_list_column`, a delimited string is split."""
    cell = parse_structured_cell(cell, is_list_column)
    if isinstance(cell, dict):
        if "answer" not in cell:
            return _convert_scores_to_answers(cell)
        cell = cell["answer"]  # Hugging Face turns a list of objects into an object of lists
    if not isinstance(cell, list):
        cell = _split_delimited_answers(cell) if is_list_column and isinstance(cell, str) else [cell]
    return [item.strip() if type(item) is str else _extract_answer_text(item) for item in cell]


def _split_delimited_answers(text: str) -> list[str]:
    """Split `text` at "|", or else at ";" or "," if that gives exactly ten answers. An answer may contain those two."""
    delimiters = (symbol for symbol in ";," if text.count(symbol) == VQA_ANNOTATOR_COUNT - 1 and "|" not in text)
    return text.split(next(delimiters, "|"))


def _repeat_answers_by_weight(answers: list[str], weights: Any) -> list[str]:
    """Expand `answers` to ten votes if `weights` has the vote fraction of each, as in ALBEF's and BLIP's files."""
    if not (isinstance(weights := parse_structured_cell(weights, True), list) and len(weights) == len(answers)):
        return answers
    try:
        counts = [round(VQA_ANNOTATOR_COUNT * float(weight)) for weight in weights]
    except TypeError, ValueError, OverflowError:
        return answers
    if sum(counts) != VQA_ANNOTATOR_COUNT or min(counts) < 1:
        return answers
    return [answer for answer, count in zip(answers, counts, strict=True) for _ in range(count)]


def _extract_answer_text(item: Any) -> str:
    return convert_scalar_to_text(item["answer"] if isinstance(item, dict) and "answer" in item else item)


def _convert_scores_to_answers(cell: dict[Any, Any]) -> list[str]:
    """Return ten votes that give the soft scores by answer in `cell`: 0.3 or 1/3 per vote, and 1 for four or more."""
    try:
        scores = {convert_scalar_to_text(answer): float(score) for answer, score in cell.items() if score is not None}
    except TypeError, ValueError:
        raise CellParseError(f"should map answers to scores, not {cell!r:.60}. Specify a column of strings") from None
    counts = {answer: 4 if score == 1 else round(score / 0.31) for answer, score in scores.items() if score}
    is_valid = all(0 < scores[key] <= 1 and abs(scores[key] - min(1, 0.31 * counts[key])) < 0.05 for key in counts)
    answers = [answer for answer in sorted(counts, key=lambda answer: -counts[answer]) for _ in range(counts[answer])]
    if not is_valid or len(answers) > VQA_ANNOTATOR_COUNT:
        raise CellParseError(f"has scores that no ten answers give: {cell!r:.60}. List the answers instead")
    # An answer with a full score can take the remaining votes without changing any score.
    filler = answers[0] if answers and counts[answers[0]] == 4 else UNKNOWN_ANSWER
    padding = [filler] * (VQA_ANNOTATOR_COUNT - len(answers))
    return answers + padding if filler == UNKNOWN_ANSWER else padding + answers
