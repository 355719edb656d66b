"""Generates random inputs with the sizes and shapes of the real datasets."""

import base64
import json
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from vqaflow.data.file_names import get_annotation_file_names, get_question_file_names
from vqaflow.features import store
from vqaflow.io.parquet import build_list_column, write_table
from vqaflow.stages.directories import ExampleDirectory, HintDirectory

WORD_COUNT, ANSWER_COUNT, FEATURE_WIDTH, MAX_TOKENS = 19_903, 3129, 2048, 14
QUESTIONS_PER_IMAGE = 5
SIZES_BY_SPLIT = {"train": (443_757, 82_783), "val": (214_354, 40_504)}  # VQA v2's question and image counts
ANSWER_TYPES, ANSWER_TYPE_PROBABILITIES = ("yes/no", "number", "other"), (0.38, 0.13, 0.49)


def sample_question_lengths(rng: np.random.Generator, count: int) -> np.ndarray:
    """Return `count` token counts with a mean of about 6.3."""
    return np.minimum(3 + rng.negative_binomial(8, 8 / 11.3, count), MAX_TOKENS)


def sample_region_counts(rng: np.random.Generator, image_count: int, is_adaptive: bool) -> np.ndarray:
    """Return `image_count` region counts: from 10 to 100 with mean 32 if `is_adaptive`, or else 36."""
    return np.minimum(10 + rng.gamma(2.5, 9, image_count).astype(int), 100) if is_adaptive else np.full(image_count, 36)


def sample_regions(rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the features and boxes of `count` regions. As after a ReLU, half of the feature values are zero."""
    boxes = np.sort(rng.random((count, 2, 2), np.float32), 1).reshape(count, 4)
    return rng.standard_normal((count, FEATURE_WIDTH), np.float32).clip(0), boxes


def write_feature_store(path: Path, rng: np.random.Generator, image_count: int, is_adaptive: bool) -> None:
    features, boxes = sample_regions(rng, 20_000)
    features = features.astype(np.float16)
    with store.open_feature_writer(path) as writer:
        for image_id, count in enumerate(sample_region_counts(rng, image_count, is_adaptive)):
            start = rng.integers(len(boxes) - count)
            writer.add_image(str(image_id), features[start : start + count], boxes[start : start + count])


def write_examples(directory: ExampleDirectory, rng: np.random.Generator, image_count: int) -> None:
    """Write to `directory` random output of the encode stage, for `image_count` images."""
    count = image_count * QUESTIONS_PER_IMAGE
    word_rows = np.repeat(np.arange(count), sample_question_lengths(rng, count))
    label_rows = np.repeat(np.arange(count), 2)
    examples = {
        "question_id": np.arange(count).astype(str),
        "image_id": (np.arange(count) // QUESTIONS_PER_IMAGE).astype(str),
        "question_type": rng.integers(65, size=count).astype(str),
        "split": ["train"] * count,
        "words": build_list_column(word_rows, rng.integers(2, WORD_COUNT, len(word_rows)), count),
        "labels": build_list_column(label_rows, rng.integers(ANSWER_COUNT, size=2 * count), count),
        "scores": build_list_column(label_rows, np.tile(np.float32([1, 0.3]), count), count),
        "votes": build_list_column(label_rows, np.tile(np.float32([9, 1]), count), count),
    }
    write_table(directory.table, pa.table(examples))
    write_table(directory.words, pa.table({"word": np.arange(WORD_COUNT).astype(str), "count": [50] * WORD_COUNT}))
    answers = np.arange(ANSWER_COUNT).astype(str)
    write_table(directory.answers, pa.table({"answer": answers, "spelling": answers}))


def write_hints(directory: HintDirectory, rng: np.random.Generator, image_count: int) -> None:
    """Write to `directory` 36 random region hints for each question about `image_count` images."""
    count = image_count * QUESTIONS_PER_IMAGE
    hints = build_list_column(np.repeat(np.arange(count), 36), rng.random(36 * count, np.float32), count)
    write_table(directory.table, pa.table({"question_id": np.arange(count).astype(str), "hints": hints}))


def write_feature_tsv(path: Path, rng: np.random.Generator, image_count: int) -> None:
    pool = [[base64.b64encode(array.tobytes()) for array in sample_regions(rng, 36)] for _ in range(50)]
    with path.open("wb") as file:
        for image_id in range(image_count):
            features, boxes = pool[image_id % len(pool)]
            file.write(b"%d\t1\t1\t36\t%b\t%b\r\n" % (image_id, boxes, features))


def create_word(number: int) -> str:
    """Return a unique alphabetic word for `number`."""
    return "w" + "".join("aeioubdklm"[int(digit)] for digit in str(number))


def write_vqa_archives(directory: Path, rng: np.random.Generator, fraction: float = 1) -> list[int]:
    """Write VQA v2's four JSON archives to `directory` at `fraction` of their size, and return the question ids."""
    all_ids, first_image_id = [], 0
    for split, sizes in SIZES_BY_SPLIT.items():
        question_count, image_count = (round(size * fraction) for size in sizes)
        image_ids = first_image_id + np.arange(question_count) % image_count
        ids = (image_ids * 1000 + np.arange(question_count) // image_count).tolist()
        questions, annotations = _generate_json_records(rng, ids, image_ids.tolist())
        _write_zip(directory, get_question_file_names(split), "questions", questions)
        _write_zip(directory, get_annotation_file_names(split), "annotations", annotations)
        all_ids += ids
        first_image_id += image_count
    return all_ids


def _generate_json_records(
    rng: np.random.Generator, ids: list[int], image_ids: list[int]
) -> tuple[list[str], list[str]]:
    """Return a question and an annotation as JSON text for each of `ids`, with Zipf-distributed words and answers."""
    count = len(ids)
    words = np.array([create_word(number) for number in range(60_000)], object)
    type_names = [f"{words[index % 9]} {words[index]}" for index in range(65)]
    answer_types = rng.choice(3, count, p=ANSWER_TYPE_PROBABILITIES)
    type_ranges = ((0, 30), (30, 34), (34, 65))  # the question types of each answer type
    question_types = np.choose(answer_types, [rng.integers(low, high, count) for low, high in type_ranges])
    answers_by_type = [
        np.array(["yes", "no"], object)[rng.integers(2, size=(count, 10))],
        (rng.zipf(1.7, (count, 10)) % 500).astype(str).astype(object),
        words[rng.zipf(1.25, (count, 10)) % len(words)],
    ]
    answers = np.choose(answer_types[:, None], answers_by_type)
    agrees_with_first = (rng.random((count, 10)) < 0.7) | (rng.random((count, 1)) < 0.3)
    answers = np.where(agrees_with_first, answers[:, :1], answers).tolist()
    tokens = words[rng.zipf(1.35, (count, MAX_TOKENS)) % 20_000].tolist()
    lengths = sample_question_lengths(rng, count) - 2  # excluding the question type's two words

    # String formatting is much faster than calling json.dumps on millions of answers.
    template = json.dumps([{"answer": "%s", "answer_confidence": "yes", "answer_id": id_} for id_ in range(1, 11)])
    questions, annotations = [], []
    for row, (id_, image_id) in enumerate(zip(ids, image_ids, strict=True)):
        type_name = type_names[question_types[row]]
        text = f"{type_name} {' '.join(tokens[row][: lengths[row]])}?"
        questions.append(f'{{"image_id": {image_id}, "question": "{text}", "question_id": {id_}}}')
        annotations.append(
            f'{{"question_type": "{type_name}", "multiple_choice_answer": "{answers[row][0]}", '
            f'"image_id": {image_id}, "answers": {template % tuple(answers[row])}, '
            f'"answer_type": "{ANSWER_TYPES[answer_types[row]]}", "question_id": {id_}}}'
        )
    return questions, annotations


def _write_zip(directory: Path, file_names: tuple[str, str], key: str, records: list[str]) -> None:
    archive_name, member_name = file_names
    header = '"info": {}, "license": {}, "task_type": "Open-Ended", "data_type": "mscoco", "data_subtype": ""'
    with zipfile.ZipFile(directory / archive_name, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(member_name, f'{{{header}, "{key}": [{", ".join(records)}]}}')
