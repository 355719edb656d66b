"""The stages that import a user's question files, or the official VQA files, into the question table."""

import json
import re
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.data.ids import check_unique_ids, has_leading_zero_collision, normalise_id
from vqaflow.data.questions import read_question_table, write_question_table
from vqaflow.data.sources import question_files
from vqaflow.data.sources.cells import EmbeddedImage
from vqaflow.data.sources.question_files import QuestionFileReader, ValuesByRole, build_question_table
from vqaflow.data.sources.records import resolve_column_aliases
from vqaflow.data.sources.table_files import read_record_tables
from vqaflow.errors import UserError, format_list
from vqaflow.io.archives import open_text
from vqaflow.io.files import write_json
from vqaflow.io.parquet import write_table
from vqaflow.stages import data as stages
from vqaflow.stages.directories import IdDirectory, ImageDirectory, QuestionDirectory

SPLIT_NAME_PATTERN = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing|set)?)|(?P<test>test(?:ing|set|.?dev)?)|(?P<val>val(?:id|idate|idation|set)?|dev))(?![a-z])"
)


def import_user_questions(stage: stages.ReadTableStage, output: QuestionDirectory) -> None:
    table = read_user_questions(group_files_by_split(stage), QuestionFileReader(stage.columns))
    write_question_table(output, table.drop_columns("original_id"))


def write_original_ids(stage: stages.ReadIdsStage, output: IdDirectory) -> None:
    """Write to `output` each question's id as written in `stage.files`, and the names of the unused id columns."""
    reader = QuestionFileReader(stage.columns)
    table = read_user_questions(group_files_by_split(stage), reader)
    write_table(output.table, table.select(["question_id", "original_id"]))
    write_json(output.columns, {"unused_id_names": sorted(reader.unused_id_columns)})


def extract_embedded_images(stage: stages.UnpackImagesStage, output: ImageDirectory) -> None:
    """Write the images that are stored in the cells of `stage.files` to a zip archive in `output`."""
    reader = QuestionFileReader(stage.columns)
    read_user_questions(group_files_by_split(stage), reader)
    if not reader.digest_by_image_id:
        raise UserError("The question files contain no images. Set data.photos to the directory or zip of your images.")
    pending_ids_by_digest: dict[str, list[str]] = {}
    for image_id, digest in reader.digest_by_image_id.items():
        pending_ids_by_digest.setdefault(digest, []).append(image_id)
    aliases = list(resolve_column_aliases(stage.columns).values())
    with zipfile.ZipFile(output.archive, "w") as archive:

        def write_image(image: EmbeddedImage, content: bytes) -> None:
            for image_id in pending_ids_by_digest.pop(image.digest, []):
                archive.writestr(zipfile.ZipInfo(f"{image_id}.jpg"), content)

        for file in stage.files:
            read_record_tables(file.path, aliases, question_files.COLUMN_FIX, on_image=write_image)


def import_annotated_questions(stage: stages.ReadVqaStage, output: QuestionDirectory) -> None:
    """Join the official VQA files `stage.questions` and `stage.annotations` into a question table in `output`."""
    tables = []
    for split, questions, annotations in zip(stage.parts, stage.questions, stage.annotations, strict=True):
        reader = QuestionFileReader(required_roles=["id", "image", "question", "answer"])
        columns = reader.read_files([questions.path, annotations.path])
        table = build_question_table(columns | {"id": list(map(normalise_id, columns["id"]))})
        tables.append(table.append_column("part", pa.repeat(split, len(table))))
    table = pa.concat_tables(tables)
    check_unique_ids(table["question_id"].to_pylist(), format_list(file.path for file in stage.questions))
    write_question_table(output, table)


def import_unannotated_questions(stage: stages.ReadUnansweredStage, output: QuestionDirectory) -> None:
    """Write the question table of one unlabelled part, such as VQA v2's test-dev, from its question file."""
    reader = QuestionFileReader(required_roles=["id", "image", "question"])
    columns = reader.read_files([stage.questions.path], stage.member)
    check_unique_ids(columns["id"], stage.questions.path)
    table = pa.table({"question_id": columns["id"], "image_id": columns["image"], "question": columns["question"]})
    write_question_table(output, table.append_column("part", pa.repeat(stage.part, len(table))))


def rebuild_vqa_cp_split(stage: stages.RebuildVqaCpStage, output: QuestionDirectory) -> None:
    """Write the official VQA-CP v2 to `output`. It only re-splits VQA v2, so `stage.test_ids` determines it."""
    table, id_path = read_question_table(stage.questions), stage.test_ids.path
    try:
        with open_text(id_path) as file:
            test_ids = [normalise_id(id_) for id_ in json.load(file)]
    except ValueError, TypeError, RecursionError:
        raise UserError(f"{id_path} should be a JSON list of question ids, or an object with them as keys.") from None
    is_test = pc.is_in(table["question_id"], pa.array(test_ids, pa.string()))
    test_count = pc.sum(is_test).as_py()
    if (len(table) - test_count, test_count, len(test_ids)) != (stage.train, stage.test, stage.test):
        raise UserError(
            f"VQA-CP v2 has {stage.train:,} training and {stage.test:,} test questions, but the {len(test_ids):,} ids "
            f"in {id_path} give {len(table) - test_count:,} and {test_count:,}. It needs all of VQA v2's train and "
            "val, and the id list for v2. For other data, set split.kind to changing_priors."
        )
    write_question_table(output, table.drop_columns("part").append_column("part", pc.if_else(is_test, "test", "train")))


def group_files_by_split(stage: stages.UserQuestionFiles) -> dict[str, list[Path]]:
    paths_by_split: dict[str, list[Path]] = {}
    for split, file in zip(stage.parts, stage.files, strict=True):
        paths_by_split.setdefault(split, []).append(file.path)
    return paths_by_split


def read_user_questions(paths_by_split: dict[str, list[Path]], reader: QuestionFileReader) -> pa.Table:
    """Read the files in `paths_by_split` into one question table, with the split names in the column `part`.

    Files under the split name "" use their split column, if they have one, or else are left to the split stage.
    `original_id` is the id as written in the file. If the file has none, it is "" and `question_id` is a record number.
    """
    source = format_list(path for paths in paths_by_split.values() for path in paths)
    columns_by_split = {split: reader.read_files(paths) for split, paths in paths_by_split.items()}
    keep_zeros = any(has_leading_zero_collision(columns["id"]) for columns in columns_by_split.values())
    tables, offset = [], 0
    for split, columns in columns_by_split.items():
        ids = columns["id"] if keep_zeros else map(normalise_id, columns["id"])
        stored_ids = [id_ or str(offset + number) for id_, number in zip(ids, columns["number"], strict=True)]
        check_unique_ids(stored_ids, format_list(paths_by_split[split]))
        offset += columns["number"][-1]
        table = build_question_table(columns | {"id": stored_ids}).append_column("original_id", [columns["id"]])
        tables.append(table.append_column("part", [[split] * len(table) if split else _parse_split_column(columns)]))
    table = _make_ids_unique(pa.concat_tables(tables), source)
    splits = table["part"].to_pylist()
    if len(set(splits)) == 1:  # a constant split column defines no split
        splits = [""] * len(splits)
    elif "train" not in splits:
        raise UserError(f"{source} has no training questions. Add the file that contains them.")
    elif {"val", "test"} <= set(splits):
        splits = ["holdout" if split == "val" else split for split in splits]
    return table.drop_columns("part").append_column("part", [splits])


def parse_split_name(text: str) -> str | None:
    """Return "train", "val" or "test" if `text`, a cell or a file name, mentions exactly one split, or else None."""
    names = {match.lastgroup for match in SPLIT_NAME_PATTERN.finditer(text.lower())}
    return names.pop() if len(names) == 1 else None


def _parse_split_column(columns: ValuesByRole) -> list[str]:
    """Return each question's `split` cell as "train", "val" or "test", or all "" if `columns` has no split values."""
    if not any(columns["split"]):
        return columns["split"]
    split_by_cell = {cell: parse_split_name(cell) for cell in set(columns["split"])}
    for index, cell in enumerate(columns["split"]):
        if not split_by_cell[cell]:
            location = question_files.format_question_location(columns, index)
            raise UserError(f"{location}: the split is {cell!r}. It should be train, val or test.")
    return [str(split_by_cell[cell]) for cell in columns["split"]]


def _make_ids_unique(table: pa.Table, source: str) -> pa.Table:
    """Prefix each question id in `table` with its split name if different splits use the same ids."""
    ids = table["question_id"].to_pylist()
    if len(set(ids)) == len(ids):
        return table
    rows = zip(ids, table["image_id"].to_pylist(), table["question"].to_pylist(), strict=True)
    check_unique_ids([f"{id_} ({question:.40} on {image})" for id_, image, question in rows], source)
    prefixed_ids = [f"{split}/{id_}" for split, id_ in zip(table["part"].to_pylist(), ids, strict=True)]
    return table.set_column(0, "question_id", [prefixed_ids])
