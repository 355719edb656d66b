"""Reads question and annotation files, for studies, `vqaflow init`, `vqaflow predict` and `vqaflow evaluate`."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import pyarrow as pa

from vqaflow.data import ids
from vqaflow.data.answers import UNKNOWN_ANSWER, normalise_text
from vqaflow.data.sources import cells
from vqaflow.data.sources.cells import EmbeddedImage, parse_text_cell, read_text_column
from vqaflow.data.sources.records import COLUMN_ALIASES, RecordTable, disable_garbage_collection, resolve_column_aliases
from vqaflow.data.sources.table_files import read_record_tables
from vqaflow.data.vocabularies import UNSPACED_SCRIPT_PATTERN
from vqaflow.errors import UserError, format_list, mark_as_message

log = logging.getLogger(__name__)

NUMBER_PATTERN = re.compile(r"-?\d+([.,]\d+)?")
COLUMN_FIX = mark_as_message("Rename the column, or specify it with --columns ROLE=NAME or under data.columns.")
PLACEHOLDER_ANSWER_CORRECTION = "placeholder-as-main-answer"
MAX_UNANSWERED_COUNT, MAX_UNANSWERED_FRACTION = 3, 0.05  # exceeding both suggests a wrong answer column

# One value per question for each role in COLUMN_ALIASES ("" if the files have none), and for these keys:
# "main" is the main answer, "table" and "row" locate the record, and "number" counts the records from 1.
ValuesByRole = dict[str, list[Any]]


@dataclass
class QuestionFileReader:
    """Reads question files into columns by role. Every question must have a value for each of `required_roles`."""

    column_by_role: Mapping[str, str] = field(default_factory=dict)  # the column names that the user specified
    required_roles: Sequence[str] = ("image", "question", "answer")
    alias_overrides: Mapping[str, list[str]] = field(default_factory=dict)  # replaces entries of COLUMN_ALIASES

    # These accumulate over all calls to `read_files`:
    label_corrections: set[str] = field(default_factory=set)
    unused_id_columns: set[str] = field(default_factory=set)  # columns that could be mistaken for the id column
    digest_by_image_id: dict[str, str] = field(default_factory=dict)  # for embedded images

    @cached_property
    def _aliases(self) -> dict[str, list[str]]:
        return resolve_column_aliases(self.column_by_role) | dict(self.alias_overrides)

    @disable_garbage_collection()
    def read_files(self, paths: Sequence[Path], archive_member: str | None = None) -> ValuesByRole:
        """Return the questions in `paths`, joining question files to annotation files by id."""
        aliases = [self._aliases[role] for role in ("image", "question", "answer", "id")]
        tables = [table for path in paths for table in read_record_tables(path, aliases, COLUMN_FIX, archive_member)]
        for role in self.column_by_role:
            if not any(self._has_role(table, role) for table in tables):
                self._require_roles(tables[:1], [role])
        question_tables, answer_tables = self._partition_tables(tables)
        if not answer_tables:
            fix = mark_as_message(f"{COLUMN_FIX} If the answers are in another file, add that file.")
            tables[0].require_columns([self._aliases["answer"]], fix)
        if len(paths) == 1 and len(answer_tables) > 1:
            names = format_list(table.source_name for table in answer_tables)
            raise UserError(f"{paths[0]} contains several tables: {names}. Extract it, and list each file.")
        if question_tables:
            columns = self._join_questions_and_answers(question_tables, answer_tables)
        else:
            self._require_roles(answer_tables, self.required_roles)
            columns = self._read_tables(answer_tables, self.required_roles)
        self.label_corrections.update(*(table.label_corrections for table in tables))
        return _drop_unanswered_questions(columns) if "answer" in self.required_roles else columns

    def _has_role(self, table: RecordTable, role: str) -> bool:
        return bool(table.find_existing_columns(self._aliases[role]))

    def _require_roles(self, tables: list[RecordTable], roles: Sequence[str]) -> None:
        for table in tables:
            table.require_columns([self._aliases[role] for role in dict.fromkeys(roles)], COLUMN_FIX)

    def _partition_tables(self, tables: list[RecordTable]) -> tuple[list[RecordTable], list[RecordTable]]:
        """Split `tables` into those that provide only questions and those that provide the answers."""
        unanswered = [table for table in tables if not self._has_role(table, "answer")]
        if unanswered and "answer" in self.required_roles:
            return unanswered, [table for table in tables if self._has_role(table, "answer")]
        # If both question files and annotation files have answers, those in the annotation files take precedence.
        annotations = [table for table in tables if not self._has_role(table, "question")]
        if "question" in self.required_roles and 0 < len(annotations) < len(tables):
            return [table for table in tables if self._has_role(table, "question")], annotations
        return [], tables

    def _join_questions_and_answers(
        self, question_tables: list[RecordTable], answer_tables: list[RecordTable]
    ) -> ValuesByRole:
        question_roles = [role for role in self.required_roles if role != "answer"]
        self._require_roles(question_tables, ["id", "question", *question_roles])
        self._require_roles(answer_tables, ["id"])
        questions = self._read_tables(question_tables, ["id", *question_roles])
        answers = self._read_tables(answer_tables, ["id"])
        question_ids, question_source = questions["id"], format_list(table.source_name for table in question_tables)
        answer_ids, answer_source = answers["id"], format_list(table.source_name for table in answer_tables)
        ids.check_unique_ids(question_ids, question_source)
        ids.check_unique_ids(answer_ids, answer_source)
        if not (ids.has_leading_zero_collision(question_ids) or ids.has_leading_zero_collision(answer_ids)):
            question_ids = list(map(ids.normalise_id, question_ids))
            answer_ids = list(map(ids.normalise_id, answer_ids))
        message = mark_as_message(f"{answer_source} does not answer the questions of {question_source}.")
        order = ids.align_question_ids(question_ids, answer_ids, message)
        # The annotations take precedence, because a question file's question_type may be "open-ended".
        for role, values in answers.items():
            if any(values) and role not in ("id", "image", "question"):
                questions[role] = [values[index] for index in order]
        return questions

    def _read_tables(self, tables: list[RecordTable], required_roles: Sequence[str]) -> ValuesByRole:
        """Return the concatenated columns of `tables`. Raise a UserError for an empty cell in `required_roles`."""
        parts = [self._read_table(table, required_roles) for table in tables]
        if len(parts) == 1:
            return parts[0]
        return {role: [value for part in parts for value in part[role]] for role in parts[0]}

    def _read_table(self, table: RecordTable, required_roles: Sequence[str]) -> ValuesByRole:
        names = {role: table.find_first_column(aliases) for role, aliases in self._aliases.items()}
        columns: ValuesByRole = {role: [""] * len(table) for role in [*names, "main"]}
        for role in ("question", "question_type", "answer_type", "split"):
            columns[role] = read_text_column(table, names[role]) or columns[role]
        columns["id"] = cells.read_id_column(table, names["id"]) or columns["id"]
        self.unused_id_columns |= set(table.find_existing_columns([*COLUMN_ALIASES["id"], "index"])) - {names["id"]}
        columns["image"] = self._read_image_ids(table, names["image"]) or columns["image"]
        if names["id"] == "id" and "id" not in required_roles and _has_per_image_ids(columns):
            columns["id"] = [""] * len(table)
        if names["answer"]:
            columns["answer"] = cells.read_answer_lists(table, names["answer"])
            if names["answer"] == "answers":
                columns["main"] = _read_main_answers(table, columns["answer"]) or columns["main"]
        for role in [*required_roles, "id"] if any(columns["id"]) else required_roles:
            if role != "answer" and "" in columns[role]:
                location = table.format_location(columns[role].index(""))
                raise UserError(f"{location}: the {role} is empty. Fill it in, or remove the record.")
        return columns | {"table": [table] * len(table), "row": list(range(len(table)))}

    def _read_image_ids(self, table: RecordTable, name: str) -> list[str]:
        """Return the image id of each cell in the column `name`, and add embedded images to `digest_by_image_id`."""
        parse_id = cache(lambda text: text and ids.parse_image_id(text.replace("\\", "/")))
        if EmbeddedImage not in set(map(type, table.get_column(name) or ())):
            return list(map(parse_id, read_text_column(table, name)))
        images: list[Any] = cells.convert_column(
            table, name, lambda cell: cell if isinstance(cell, EmbeddedImage) else parse_id(parse_text_cell(cell))
        )
        # VLMEvalKit embeds an image once. Later rows refer to it by the `index` of that row.
        indices = read_text_column(table, "index")
        for row, image in enumerate(images):
            if isinstance(image, EmbeddedImage):
                image_id = parse_id(image.file_name or (indices[row] if indices else image.digest))
                if self.digest_by_image_id.get(image_id, image.digest) != image.digest:  # another image has this name
                    image_id = parse_id(image.digest)
                self.digest_by_image_id[image_id] = image.digest
                images[row] = image_id
        return images


def build_question_table(columns: ValuesByRole) -> pa.Table:
    """Return `columns` as a question table, inferring each missing main answer, question type and answer type."""
    answer_pairs = zip(columns["main"], columns["answer"], strict=True)
    main_answers = [main or _find_most_common_answer(answers) for main, answers in answer_pairs]
    return pa.table(
        {
            "question_id": columns["id"],
            "image_id": columns["image"],
            "question": columns["question"],
            "question_type": _fill_types(columns["question_type"], columns["question"], _infer_question_type),
            "answer_type": _fill_types(columns["answer_type"], main_answers, _infer_answer_type),
            "answer": main_answers,
            "answers": columns["answer"],
        }
    )


def format_question_location(columns: ValuesByRole, index: int) -> str:
    return columns["table"][index].format_location(columns["row"][index])


def _has_per_image_ids(columns: ValuesByRole) -> bool:
    """Return whether the ids in `columns` identify images that have several questions, as LLaVA's `id` does."""
    image_count = len(set(zip(columns["id"], columns["image"], strict=True)))
    question_count = len(set(zip(columns["id"], columns["question"], strict=True)))
    return all(columns["image"]) and image_count == len(set(columns["id"])) < question_count


def _read_main_answers(table: RecordTable, answer_lists: list[list[str]]) -> list[str]:
    """Return the column multiple_choice_answer, or [] if it is a constant that occurs in none of `answer_lists`."""
    texts = read_text_column(table, "multiple_choice_answer")
    is_constant = len(texts) > 1 and texts[0] and len(set(texts)) == 1
    if is_constant and not any(normalise_text(texts[0]) in map(normalise_text, answers) for answers in answer_lists):
        table.label_corrections.add(PLACEHOLDER_ANSWER_CORRECTION)
        return []
    return texts


def _drop_unanswered_questions(columns: ValuesByRole) -> ValuesByRole:
    """Number the questions in `columns`, then drop those without answers. Raise a UserError if too many have none."""
    answer_lists, count = columns["answer"], len(columns["id"])
    columns["number"] = list(range(1, count + 1))
    locations = [format_question_location(columns, index) for index, answers in enumerate(answer_lists) if not answers]
    if not locations:
        return columns
    if len(locations) == count or len(locations) > max(MAX_UNANSWERED_COUNT, MAX_UNANSWERED_FRACTION * count):
        raise UserError(
            f"{locations[0]}: the answer is empty, as in {len(locations):,} of {count:,} records. "
            "Specify the column that contains the answers, or remove those records."
        )
    log.warning("Skipping the records whose answer is empty: %s.", format_list(locations))
    return {role: list(compress(values, answer_lists)) for role, values in columns.items()}


def _find_most_common_answer(answers: list[str]) -> str:
    if len(set(answers)) == 1:
        return answers[0]
    counts = Counter(normalise_text(answer) for answer in answers if answer not in ("", UNKNOWN_ANSWER))
    return max(answers, key=lambda answer: counts[normalise_text(answer)])


def _fill_types(types: list[str], texts: list[str], infer_type: Callable[[str], str]) -> list[str]:
    """Normalise `types`, and replace each empty one with `infer_type` of the corresponding item of `texts`."""
    normalise, infer = cache(normalise_text), cache(infer_type)
    return [normalise(type_) or infer(text) for type_, text in zip(types, texts, strict=True)]


def _infer_question_type(question: str) -> str:
    """Return the first two words of `question`, or its first two characters in a script without spaces."""
    return " ".join(UNSPACED_SCRIPT_PATTERN.sub(r" \g<0> ", normalise_text(question[:200])).split()[:2]) or "unknown"


def _infer_answer_type(main_answer: str) -> str:
    if normalise_text(main_answer) in ("yes", "no"):
        return "yes/no"
    return "number" if NUMBER_PATTERN.fullmatch(main_answer) else "other"
