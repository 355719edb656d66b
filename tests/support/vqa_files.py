"""Builds small input files and annotations, in VQA's official format where there is one."""

import json
import zipfile

import pyarrow as pa
from vqaflow.data.answers import AnnotatorVotes


def create_annotation(question_id, answers, question_type="what", answer_type="other"):
    return {
        "question_id": question_id,
        "question_type": question_type,
        "answer_type": answer_type,
        "multiple_choice_answer": max(answers, key=answers.count),
        "answers": [{"answer": answer, "answer_id": number} for number, answer in enumerate(answers, 1)],
    }


def save_json(path, content):
    path.write_text(json.dumps(content))
    return path


def save_file(path, content):
    """Write the bytes or string `content` to `path` without newline translation, and return `path`."""
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def save_zip(path, content_by_member):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in content_by_member.items():
            archive.writestr(name, content)
    return path


def create_column(values):
    return pa.chunked_array([values])


def create_votes(*answer_lists):
    return AnnotatorVotes.from_answers(create_column(list(answer_lists)))
