"""Parses records from xlsx and from CSV with any delimiter. `source` is the file name for error messages."""

import csv
import io
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from vqaflow.data.sources.records import RecordTable, RequiredColumns, build_missing_column_error, normalise_column_name
from vqaflow.errors import UserError, mark_as_message

CSV_DELIMITERS = ",;\t|"
HEADER_SEARCH_LINE_COUNT = 20
MAX_CELL_LENGTH = 2**26  # a cell may contain a base64-encoded image
MAX_WORKBOOK_BYTES = 2**30  # uncompressed

NumberedRow = tuple[int, Sequence[Any]]  # a line number and that line's cells


def parse_csv_table(text: str, source: str, required: RequiredColumns, suggested_fix: str) -> RecordTable:
    """Parse the CSV `text`, using the first line and delimiter that give the most `required` columns as its header."""
    lines = io.StringIO(text, newline="")
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_LINE_COUNT))
    candidates = [
        (_normalise_header(line.split(delimiter)), line_number, delimiter)
        for line_number, line in enumerate(first_lines, 1)
        for delimiter in CSV_DELIMITERS
    ]
    if not any(_count_required_columns(header, required) for header, _, _ in candidates):
        examples = ", ".join(names[0] for names in required)
        raise UserError(
            f"{source} begins with {''.join(first_lines[:1]).strip()!r:.100}, which has no known column name. "
            f"If it has no header line, add one with names such as {examples}. Or: {suggested_fix}"
        )
    header, offset, delimiter = max(candidates, key=lambda candidate: _count_required_columns(candidate[0], required))
    rows = _iter_csv_rows(itertools.chain(first_lines[offset:], lines), delimiter, offset, source)
    records = _build_record_table(header, rows, source, mark_as_message(f"Quote the cells that contain {delimiter!r}."))
    if delimiter == "|":  # ImageCLEF's format, in which "#" separates the accepted answers
        for name in records.columns.keys() & {"answer", "answers"}:
            cells = records.columns[name]
            records.columns[name] = [cell.split("#") if "#" in cell.strip("# ") else cell for cell in cells]
    return records


def parse_xlsx_table(content: bytes, source: str, required: RequiredColumns, suggested_fix: str) -> RecordTable:
    """Parse the sheet of the workbook `content` whose header row has the most `required` columns."""
    import pandas as pd  # imported lazily, because only workbooks need it

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{source} exceeds {MAX_WORKBOOK_BYTES >> 30} GB when uncompressed. Save it as CSV.")
    try:
        sheets = pd.read_excel(
            io.BytesIO(content), sheet_name=None, header=None, dtype=object, keep_default_na=False, engine="openpyxl"
        )
    except (ValueError, KeyError, OSError, SyntaxError) as error:
        raise UserError(f"{source} cannot be read as a workbook ({error}). Save it again, or as CSV.") from None
    headers = {}
    for name, sheet in sheets.items():
        candidates = enumerate(map(_normalise_header, sheet[:HEADER_SEARCH_LINE_COUNT].to_numpy().tolist()), 1)
        headers[name] = max(candidates, key=lambda item: _count_required_columns(item[1], required), default=(1, []))
    match_counts = {name: _count_required_columns(header, required) for name, (_, header) in headers.items()}
    best_names = [name for name, count in match_counts.items() if count == max(match_counts.values())]
    offset, header = headers[best_names[0]]
    if not any(match_counts.values()):
        raise build_missing_column_error(source, required, header, suggested_fix)
    if len(best_names) > 1:
        raise UserError(f"{source} has the same columns on the sheets {', '.join(best_names)}. Save each as one file.")
    rows = enumerate(sheets[best_names[0]].to_numpy().tolist()[offset:], offset + 1)
    return _build_record_table(header, rows, source, mark_as_message("Name that column, or clear it."))


def _iter_csv_rows(lines: Iterable[str], delimiter: str, offset: int, source: str) -> Iterator[NumberedRow]:
    """Yield the line number and cells of each row in `lines`, which follow the first `offset` lines of the file."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    previous_line = 0
    try:
        for cells in reader:
            newline_count, previous_line = reader.line_num - previous_line - 1, reader.line_num
            if newline_count and _has_rows_inside_quotes(cells, delimiter, newline_count):
                raise csv.Error(f"one quoted cell seems to contain the last {newline_count + 1} rows")
            yield offset + reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{source}, line {offset + reader.line_num}: {error}. Look for an unclosed quote.") from None


def _has_rows_inside_quotes(cells: list[str], delimiter: str, newline_count: int) -> bool:
    """Return whether `cells` contain one row's delimiters per newline, as if two stray quotes had merged rows."""
    is_match = sum(cell.count(delimiter) for cell in cells) == newline_count * (len(cells) - 1)
    return is_match and (delimiter != "," or newline_count > 2)  # a few lines of prose can match by chance


def _build_record_table(header: list[str], rows: Iterable[NumberedRow], source: str, suggested_fix: str) -> RecordTable:
    """Build a table from `rows`, skipping blank rows and repeats of `header`. `suggested_fix` is for overlong rows."""
    if duplicates := [name for name in header if name and header.count(name) > 1]:
        raise UserError(f"{source} has two columns named {duplicates[0]}. Rename one.")
    width = max(index for index, name in enumerate(header) if name) + 1
    line_numbers, padded_rows = [], []
    for line_number, cells in rows:
        is_filled = [bool(str(cell).strip()) for cell in cells]
        if any(is_filled[width:]):
            raise UserError(f"{source}, line {line_number} has more cells than the header. {suggested_fix}")
        if any(is_filled) and not (normalise_column_name(cells[0]) == header[0] and _normalise_header(cells) == header):
            line_numbers.append(line_number)
            padded_rows.append([*cells[:width], *[""] * (width - len(cells))])
    columns = {name: [cells[index] for cells in padded_rows] for index, name in enumerate(header[:width]) if name}
    return RecordTable(source, columns, lambda index: mark_as_message(f"line {line_numbers[index]}"))


def _normalise_header(cells: Iterable[object]) -> list[str]:
    return [normalise_column_name(str(cell)[:200].strip().strip('"')) for cell in cells]


def _count_required_columns(header: list[str], required: RequiredColumns) -> int:
    return sum(not set(names).isdisjoint(header) for names in required)
