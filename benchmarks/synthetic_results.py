"""Generates the stored results that a full-size study's tables and figures read, without any training."""

import itertools
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from vqaflow.evaluation.scoring import write_scores
from vqaflow.io.files import write_json
from vqaflow.io.parquet import build_list_column, write_table
from vqaflow.seeds import EXPLAINED_QUESTION_COUNT, sample_rows
from vqaflow.stages.directories import ExampleDirectory, PredictionDirectory, QuestionDirectory, ScoreDirectory

from benchmarks import synthetic

QUESTION_COUNT, IMAGE_COUNT = (sum(sizes) for sizes in zip(*synthetic.SIZES_BY_SPLIT.values(), strict=True))
TEST_QUESTION_COUNTS = {"vqa_cp_v2": 219_928, "plain": synthetic.SIZES_BY_SPLIT["val"][0]}
HOLDOUT_FRACTION = 0.02
DISTINCT_RUN_COUNT = 5  # per split type. The other runs are hard links to these, which saves gigabytes of disk


class SyntheticResults:
    """Writes random results to `directory`, each once and on first use."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.rng = directory, np.random.default_rng(0)
        self.answer_strings = pa.array([synthetic.create_word(number) for number in range(synthetic.ANSWER_COUNT)])
        self.labels = self._sample_labels(QUESTION_COUNT)
        self.questions = QuestionDirectory(directory / "questions")
        self.question_table = self._create_question_table()
        write_table(self.questions.table, self.question_table)
        self.get_examples = cache(self._write_examples)
        self.get_run_iterator = cache(self._create_run_iterator)
        self._get_splits = cache(self._assign_splits)

    def _sample_labels(self, count: int) -> np.ndarray:
        return self.rng.zipf(1.3, count) % synthetic.ANSWER_COUNT

    def _sample_noisy_answers(self, labels: np.ndarray, keep_probability: float) -> pa.Array:
        """Return the answer for each of `labels` with `keep_probability`, and otherwise a random answer."""
        keep_mask = self.rng.random(len(labels)) < keep_probability
        return self.answer_strings.take(np.where(keep_mask, labels, self._sample_labels(len(labels))))

    def _create_question_table(self) -> pa.Table:
        rows = np.arange(QUESTION_COUNT)
        image_ids = np.sort(self.rng.integers(IMAGE_COUNT, size=QUESTION_COUNT)) * 4
        answer_types = self.rng.choice(3, QUESTION_COUNT, p=synthetic.ANSWER_TYPE_PROBABILITIES)
        words = [self.answer_strings.take(self._sample_labels(QUESTION_COUNT)) for _ in range(6)]
        question_types = self.rng.integers(65, size=QUESTION_COUNT)
        vote_rows = np.repeat(rows, 10)
        votes = self._sample_noisy_answers(self.labels[vote_rows], 0.75)
        train_count, _ = synthetic.SIZES_BY_SPLIT["train"]
        columns = {
            "question_id": pa.array(image_ids * 1000 + rows % 1000).cast(pa.string()),
            "image_id": pa.array(image_ids).cast(pa.string()),
            "question": pc.binary_join_element_wise(*words, " "),
            "question_type": self.answer_strings.take(question_types),
            "answer_type": pa.array(synthetic.ANSWER_TYPES).take(answer_types),
            "answer": self.answer_strings.take(self.labels),
            "answers": build_list_column(vote_rows, votes, QUESTION_COUNT),
            "part": np.where(rows < train_count, "train", "val"),
        }
        return pa.table(columns)

    def _assign_splits(self, split_type: str) -> np.ndarray:
        splits = np.where(self.rng.random(QUESTION_COUNT) < HOLDOUT_FRACTION, "holdout", "train")
        order = np.arange(QUESTION_COUNT) if split_type == "plain" else self.rng.permutation(QUESTION_COUNT)
        splits[order[-TEST_QUESTION_COUNTS[split_type] :]] = "test"
        return splits

    def _write_examples(self, split_type: str, fraction: float) -> ExampleDirectory:
        output = ExampleDirectory(self.directory / f"examples-{split_type}-{fraction}")
        splits = self._get_splits(split_type)
        word_rows = np.repeat(np.arange(QUESTION_COUNT), synthetic.sample_question_lengths(self.rng, QUESTION_COUNT))
        words = build_list_column(word_rows, self._sample_labels(len(word_rows)), QUESTION_COUNT)
        table = self.question_table.select(["question_id", "image_id", "question_type"])
        table = table.append_column("split", pa.array(splits)).append_column("words", words)
        write_table(output.table, table.filter((splits != "train") | (self.rng.random(QUESTION_COUNT) < fraction)))
        write_table(output.answers, pa.table({"spelling": self.answer_strings}))
        return output

    def _create_run_iterator(self, split_type: str) -> Iterator[tuple[PredictionDirectory, ScoreDirectory]]:
        return itertools.cycle([self._write_run(split_type, index) for index in range(DISTINCT_RUN_COUNT)])

    def _write_run(self, split_type: str, index: int) -> tuple[PredictionDirectory, ScoreDirectory]:
        predictions = PredictionDirectory(self.directory / f"predictions-{split_type}-{index}")
        scores = ScoreDirectory(self.directory / f"scores-{split_type}-{index}")
        splits = self._get_splits(split_type)
        rows = np.concatenate([np.flatnonzero(splits == split) for split in ("test", "holdout")])
        size = 5 * len(rows)  # five top answers per question
        columns = {
            "question_id": self.question_table["question_id"].take(rows),
            "split": splits[rows],
            "answer": self._sample_noisy_answers(self.labels[rows], 0.3 + 0.05 * index),
            "top_answers": pa.FixedSizeListArray.from_arrays(self.answer_strings.take(self._sample_labels(size)), 5),
            "top_probabilities": pa.FixedSizeListArray.from_arrays(self.rng.random(size, np.float32), 5),
            "shuffled_answer": self._sample_noisy_answers(self.labels[rows], 0.2),
        }
        write_table(predictions.table, pa.table(columns))
        write_scores(scores, pa.table(columns), self.questions, self.get_examples(split_type, 1))
        explained_rows = sample_rows(np.arange(TEST_QUESTION_COUNTS[split_type]), EXPLAINED_QUESTION_COUNT)
        self._write_explanations(predictions, columns["question_id"].take(explained_rows).to_pylist())
        _write_run_metadata(predictions)
        return predictions, scores

    def _write_explanations(self, output: PredictionDirectory, question_ids: list[str]) -> None:
        corners = np.sort(np.random.default_rng(0).random((len(question_ids), 36, 2, 2)), 2)
        weights = [{"attention": self.rng.random(36), "grad_cam": self.rng.random(36)} for _ in question_ids]
        table = pa.Table.from_pylist(weights).append_column("boxes", [corners.reshape(-1, 36, 4).tolist()])
        write_table(output.explanations, table.append_column("question_id", [question_ids]))


def _write_run_metadata(output: PredictionDirectory) -> None:
    history = [
        {"epoch": epoch, "objective": "bce", "seconds": 1, "losses": {"bce": 1 / epoch}, "holdout": 60 - 9 / epoch}
        for epoch in range(1, 21)
    ]
    write_json(output.run_metadata, {"device": "none", "history": history})
    record = {"address": "train/none", "files": [], "finished": "", "versions": {}, "commit": None}
    write_json(output.training_record, record | {"settings": {}, "inputs": {}, "code": {}})


def hardlink_files(source_directory: Path, target_directory: Path) -> None:
    target_directory.mkdir(parents=True, exist_ok=True)
    for file in source_directory.iterdir():
        os.link(file, target_directory / file.name)
