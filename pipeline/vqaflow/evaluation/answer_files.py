"""Exports predicted answers: as a table with their questions and scores, or as JSON for VQA's evaluation server."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from vqaflow.data.ids import are_integer_ids
from vqaflow.io.files import write_text
from vqaflow.io.parquet import take_by_question_id
from vqaflow.stages import directories
from vqaflow.stages.products import PublishStage


def join_scores_with_questions(scores: pa.Table, questions: pa.Table) -> dict[str, pa.ChunkedArray]:
    """Return columns with the question, ground truth, predicted answer and accuracy of each row of `scores`."""
    rows = take_by_question_id(questions, scores["question_id"])
    columns = {name: rows[name] for name in ("question_id", "image_id", "question", "question_type", "answer_type")}
    return columns | {"truth": rows["answer"], "answer": scores["answer"], "score": scores["accuracy"]}


def write_submission_json(path: Path, question_ids: list[str], answers: list[str]) -> None:
    pairs = zip(convert_numeric_ids(question_ids), answers, strict=True)
    write_text(path, json.dumps([{"question_id": question_id, "answer": answer} for question_id, answer in pairs]))


def convert_numeric_ids(ids: list[str]) -> Sequence[int | str]:
    """Return `ids` as integers, as in VQA's official files, or unchanged if the conversion would lose information."""
    return list(map(int, ids)) if are_integer_ids(ids) else ids


def publish_submission(stage: PublishStage, output: directories.SubmissionDirectory) -> None:
    """Copy the stored submission file `stage.submission` to `output`."""
    shutil.copyfile(stage.submission.answers, output.answers)
