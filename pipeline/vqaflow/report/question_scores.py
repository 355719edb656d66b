"""Access to the per-question scores of runs, for paired intervals and for measures that no summary stores."""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vqaflow.engine.record import Record
from vqaflow.evaluation.measures import Measure
from vqaflow.io.parquet import factorize_column, read_table, take_by_question_id
from vqaflow.stages.directories import QuestionDirectory, ScoreDirectory

GROUP_COLUMNS = ["split", "answer_type", "question_type", "image_id"]


class QuestionScoreCache:
    """Reads score tables that have the same questions in the same order. Question data is read once for all of them."""

    def __init__(self) -> None:
        self._groups: pa.Table | None = None  # GROUP_COLUMNS, row_index and image_code
        self._questions_by_split: dict[str, pa.Table] = {}
        self._scores: dict[tuple[Path, str], np.ndarray] = {}
        self._get_question_rows = cache(self._filter_question_rows)

    def get_scores(self, directory: ScoreDirectory, split: str, measure: Measure) -> np.ndarray:
        """Return the score in percent of each question of `split` that `measure` covers."""
        if (directory.table, measure.score_column) not in self._scores:
            self._load_scores(directory.table, measure)
        row_indices = self._get_question_rows(split, measure)["row_index"].to_numpy()
        return self._scores[directory.table, measure.score_column].take(row_indices)

    def get_image_codes(self, split: str, measure: Measure) -> np.ndarray:
        """Return an integer for the image of each score that `get_scores` has returned for `split` and `measure`."""
        return self._get_question_rows(split, measure)["image_code"].to_numpy()

    def compute_value(self, directory: ScoreDirectory, split: str, measure: Measure) -> float | None:
        """Return `measure` on `split`, computed from the scores and answers in `directory` and their questions."""
        scores = read_table(directory.table, ["split", "question_id", "answer", measure.score_column])
        scores = scores.filter(pc.equal(scores["split"], split))
        if split not in self._questions_by_split:
            questions = read_table(_find_question_directory(directory).table)
            self._questions_by_split[split] = take_by_question_id(questions, scores["question_id"])
        return measure.compute_value(scores, self._questions_by_split[split])

    def _load_scores(self, path: Path, measure: Measure) -> None:
        """Cache the score column of `measure` in percent, and in the same read the shuffled-image one, for gains."""
        score_columns = {measure.score_column, measure.with_shuffled_images().score_column}
        table = read_table(path, [*score_columns, *(GROUP_COLUMNS if self._groups is None else [])])
        if self._groups is None:
            groups = table.select(GROUP_COLUMNS).append_column("row_index", [np.arange(len(table))])
            self._groups = groups.append_column("image_code", [factorize_column(table["image_id"])[0]])
        for name in score_columns.intersection(table.column_names):  # a blind run has no shuffled scores
            self._scores[path, name] = 100 * table[name].to_numpy()

    def _filter_question_rows(self, split: str, measure: Measure) -> pa.Table:
        """Return the `row_index` and `image_code` of each question of `split` that `measure` includes."""
        assert self._groups is not None
        groups = measure.filter_questions(self._groups.filter(pc.equal(self._groups["split"], split)))
        return groups.select(["row_index", "image_code"])


def _find_question_directory(directory: ScoreDirectory) -> QuestionDirectory:
    """Return the questions that were scored in `directory`. Its record names them by the digest in their address."""
    record = Record.read(directory.record_path)
    candidates = record.inputs.get("candidates")  # of a sweep: all have the same questions
    digest = candidates[0]["shown"] if candidates else record.inputs["questions"]
    path = directory.path.parents[1] / next(entry.address for entry in record.lineage if entry.address.endswith(digest))
    return _find_question_directory(ScoreDirectory(path)) if candidates else QuestionDirectory(path)
