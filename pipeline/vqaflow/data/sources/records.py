"""The format-independent table of records that every file reader returns, and the rules for its column names."""

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from vqaflow.errors import UserError, format_list, mark_as_message

RequiredColumns = Sequence[Sequence[str]]  # the accepted names of each required column

IMAGE_FILE_ALIASES = ["image", "image_name", "image_path", "img", "img_name", "filename", "file_name", "file"]
# The accepted column names for each role, in order of preference.
COLUMN_ALIASES = {
    "image": [*IMAGE_FILE_ALIASES, "image_id", "img_id"],  # ids come last, because they may differ from the file names
    "question": ["question", "sent"],
    "answer": ["answers", "answer", "direct_answers", "multiple_choice_answer", "label"],
    "split": ["split", "data_split"],
    "id": ["question_id", "qid", "id"],
    "question_type": ["question_type"],
    "answer_type": ["answer_type"],
}


@dataclass
class RecordTable:
    """The unconverted cells of one table in a user's file, by normalised column name."""

    source_name: str  # the file's path, followed by the member name for an archive
    columns: dict[str, list[Any]]  # a cell is None if its record lacks the field
    format_position: Callable[[int], str]  # maps a record's index to text such as "line 3"
    is_written_by_vqaflow: bool = False
    label_corrections: set[str] = field(default_factory=set)  # the ways in which vqaflow 0.2 misread these labels

    @classmethod
    def from_rows(cls, source: str, rows: list[dict[str, Any]], format_position: Callable[[int], str]) -> RecordTable:
        """Build a table from `rows`, merging the fields whose names are equal after normalisation."""
        columns: dict[str, list[Any]] = {}
        for raw_name in dict.fromkeys(name for row in rows for name in row):
            name, cells = normalise_column_name(raw_name), [row.get(raw_name) for row in rows]
            if name in columns and any(None not in pair for pair in zip(columns[name], cells, strict=True)):
                raise UserError(f"{source} has two fields named {name}, ignoring case. Rename one.")
            previous_cells = columns.get(name, cells)
            columns[name] = [old if new is None else new for old, new in zip(previous_cells, cells, strict=True)]
        return cls(source, columns, format_position)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), []))

    def format_location(self, index: int) -> str:
        return mark_as_message(f"{self.source_name}, {self.format_position(index)}")

    def get_column(self, name: str) -> list[Any] | None:
        """Return the column `name`, or None if it is missing. "a.b" selects the field b of the objects in column a."""
        outer, _, inner = name.partition(".")
        if name in self.columns or outer not in self.columns:
            return self.columns.get(name)
        objects = (cell if isinstance(cell, dict) else {} for cell in self.columns[outer])
        cells = [next((obj[key] for key in obj if normalise_column_name(key) == inner), None) for obj in objects]
        return cells if any(cell is not None for cell in cells) else None

    def find_existing_columns(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.get_column(name) is not None]

    def find_first_column(self, names: Iterable[str]) -> str:
        """Return the first of `names` that is a column of this table, or "" if none is."""
        return next(iter(self.find_existing_columns(names)), "")

    def require_columns(self, required: RequiredColumns, suggested_fix: str) -> None:
        """Raise a UserError that ends with `suggested_fix` if any of the `required` columns is missing."""
        if missing := [names for names in required if not self.find_existing_columns(names)]:
            raise build_missing_column_error(self.source_name, missing, list(self.columns), suggested_fix)


def build_missing_column_error(source: str, missing: RequiredColumns, header: list[str], fix: str) -> UserError:
    """Return the error for the file `source`, whose `header` lacks the `missing` columns. It suggests `fix`."""
    expected = mark_as_message(" and no ".join(" or ".join(names[:2]) for names in missing))
    actual = format_list((name[:40] for name in header), 12)
    return UserError(f"{source} has no {expected} column, only {actual or 'nothing'}. {fix}")


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Suspend garbage collection, which the many lists allocated for a large file would trigger repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def normalise_column_name(name: object) -> str:
    """Return `name` in snake case: "Image ID", "image-id" and "imageId" all give "image_id"."""
    return re.sub(r"[\s_-]+|(?<=[a-z])(?=I[dD]\b|Name|Path|Type|Answer)", "_", str(name).strip()).lower()


def parse_column_assignments(arguments: list[str], roles: list[str]) -> dict[str, str]:
    """Parse the `arguments` of `--columns ROLE=NAME ...` into column names by role, accepting only `roles`."""
    columns = dict(assignment.partition("=")[::2] for assignment in arguments)
    if invalid := [role for role, name in columns.items() if role not in roles or not name]:
        raise UserError(f"--columns takes ROLE=NAME with a role among {', '.join(roles)}, not {format_list(invalid)}.")
    return columns


def resolve_column_aliases(column_by_role: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the accepted column names for each role: the one in `column_by_role`, or else the defaults."""
    return COLUMN_ALIASES | {role: [normalise_column_name(name)] for role, name in column_by_role.items()}
