"""Read access to the runs and scores that a product shows."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from functools import cache, cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from vqaflow.data.answers import has_ten_answers
from vqaflow.data.ids import ImageIdIndex
from vqaflow.engine.record import LineageEntry, Record
from vqaflow.engine.stage import InputFile, ResultDirectory
from vqaflow.errors import UserError
from vqaflow.evaluation.measures import MEASURES, Measure, get_answer_type_measure, get_measure
from vqaflow.features.images import ImageCollection
from vqaflow.io.files import read_json
from vqaflow.io.parquet import read_table, take_by_question_id
from vqaflow.report.question_scores import QuestionScoreCache
from vqaflow.stages.directories import PredictionDirectory, ScoreDirectory
from vqaflow.stages.products import GridCell, GridColumn, GridLayout, ProductStage, RunEntry, SeedScores

DISPLAYED_QUESTION_COLUMNS = ["question_id", "image_id", "question", "question_type", "answer"]


class ResultSet:
    """The results that `product` reads, some of which may be pending. `directory in result_set` means finished."""

    def __init__(self, entries: list[RunEntry], product: ProductStage) -> None:
        self._pending_paths = {directory.path for directory in product.pending}
        self.failed_addresses = set(product.failed)
        self.question_caches: dict[object, QuestionScoreCache] = defaultdict(QuestionScoreCache)
        self._runs = {entry.scores: ReportRun(self, entry) for entry in entries}
        self._scores = {directory: run.scores for directory, run in self._runs.items()}
        self.all_runs = list(self._runs.values())
        self.get_images = cache(_open_images_or_empty)
        self.read_part_column = cache(lambda questions: read_table(questions.table, ["part"])["part"])
        self.read_questions = cache(lambda questions: read_table(questions.table, DISPLAYED_QUESTION_COLUMNS))
        self.has_ten_answers = cache(lambda questions: has_ten_answers(read_table(questions.table, ["answers"])[0]))

    def __contains__(self, directory: ResultDirectory) -> bool:
        return directory.path not in self._pending_paths

    def get_runs(self, directories: SeedScores) -> list[ReportRun]:
        """Return the runs whose scores are in `directories`. External models and sweep selections have no run."""
        return [self._runs[directory] for directory in directories if directory in self._runs]

    def get_scores(self, directories: SeedScores) -> list[RunScores]:
        for directory in set(directories) - self._scores.keys():
            self._scores[directory] = RunScores(self, directory, QuestionScoreCache())
        return [self._scores[directory] for directory in directories]

    def get_cell_scores(self, cells: Iterable[GridCell]) -> list[RunScores]:
        return self.get_scores([directory for cell in cells for directory in cell.runs])

    def list_column_measures(self, layout: GridLayout, column: GridColumn) -> list[Measure]:
        """Return the measures in `column.metrics`, or else the default measures for all cells of `layout`."""
        return list(map(get_measure, column.metrics)) or list_default_measures(self.get_cell_scores(list_cells(layout)))


class RunScores:
    """One score directory: that of a run, a prior baseline, an external model or a sweep selection."""

    def __init__(self, result_set: ResultSet, directory: ScoreDirectory, question_cache: QuestionScoreCache) -> None:
        self.directory, self.question_cache = directory, question_cache
        self.is_finished = directory in result_set
        self.has_failed = directory.address in result_set.failed_addresses
        self.holdout_scores = self  # replaced for a named test set, whose directory lacks the hold-out split
        self.get_value = cache(self._compute_value)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_json(self.directory.summary) if self.is_finished else {"official": True, "splits": {}}

    @property
    def is_external(self) -> bool:
        """Whether the scored model was not trained by this workflow."""
        return self.summary.get("normalised", False)

    @cached_property
    def lineage(self) -> list[LineageEntry]:
        return Record.read(self.directory.record_path).full_lineage if self.is_finished else []

    def get_split_summary(self, split: str) -> dict[str, Any]:
        return self.summary["splits"].get(split, {})

    def _compute_value(self, split: str, measure: Measure) -> float | None:
        """Return `measure` on `split`, or None if the scores are pending or the measure is undefined for them."""
        if (means := self.get_split_summary(split).get(measure.score_column)) is None:
            return None
        if measure.is_mean_score:
            match measure.answer_type, measure.question_type:
                case None, None:
                    return means["overall"]
                case answer_type, None:
                    return means["per_answer_type"].get(answer_type)
                case None, question_type:
                    return means["per_question_type"].get(question_type)
        return self.question_cache.compute_value(self.directory, split, measure)


class ReportRun:
    """One trained run on one test set, with its settings, scores and predictions."""

    def __init__(self, result_set: ResultSet, entry: RunEntry) -> None:
        self.result_set, self.entry, self.settings = result_set, entry, entry.settings
        self.examples, self.questions = entry.examples, entry.questions
        caches, limit = result_set.question_caches, entry.settings["max_predictions"]
        self.scores = RunScores(result_set, entry.scores, caches[entry.tested_on or entry.examples, limit])
        if entry.in_domain:
            self.scores.holdout_scores = RunScores(result_set, entry.in_domain, caches[entry.examples, limit])

    @property
    def predictions(self) -> PredictionDirectory:
        assert self.entry.predictions
        return self.entry.predictions

    @property
    def is_complete(self) -> bool:
        """Whether the run's scores, predictions, examples and questions have all been computed."""
        directories = filter(None, [self.entry.predictions, self.examples, self.questions])
        return self.scores.is_finished and all(directory in self.result_set for directory in directories)

    def load_image(self, image_id: str) -> Image.Image | None:
        images = self.result_set.get_images(*self.entry.photos)
        if image_id in images.reader_by_id:
            return images.load_image(image_id)
        (index,) = ImageIdIndex(images.image_ids).find_indices([image_id])
        return images.load_image(images.image_ids[index]) if index >= 0 else None

    def read_prediction_details(self, question_ids: list[str]) -> list[dict[str, Any]]:
        """Return for each of `question_ids` the question's columns, and this run's top answers and accuracy."""
        tables = [
            self.result_set.read_questions(self.questions),
            read_table(self.predictions.table, ["question_id", "top_answers", "top_probabilities"]),
            read_table(self.scores.directory.table, ["question_id", "accuracy"]),
        ]
        rows = zip(*(select_rows_by_id(table, question_ids) for table in tables), strict=True)
        return [question | prediction | score for question, prediction, score in rows]

    def read_explanations(self) -> list[dict[str, Any]]:
        """Return the boxes, attention and Grad-CAM weights that were stored for a seeded sample of test questions."""
        is_stored = self.is_complete and self.predictions.explanations.exists()
        return read_table(self.predictions.explanations).to_pylist() if is_stored else []

    def count_answers(self, split: str) -> dict[str, Counter[str]]:
        """Return the counts of the main answers in `split` by question type, the most frequent type first."""
        examples = read_table(self.examples.table, ["question_id", "split"]).filter(pc.field("split") == split)
        questions = self.result_set.read_questions(self.questions).select(["question_id", "question_type", "answer"])
        questions = take_by_question_id(questions, examples["question_id"])
        groups = questions.group_by(["question_type", "answer"], use_threads=False).aggregate([([], "count_all")])
        counts: dict[str, Counter[str]] = defaultdict(Counter)
        for group in groups.to_pylist():
            counts[group["question_type"]][group["answer"]] = group["count_all"]
        return dict(sorted(counts.items(), key=lambda item: -item[1].total()))


def list_cells(layout: GridLayout) -> list[GridCell]:
    return [cell for row in layout.cells for cell in row]


def list_default_measures(run_scores: list[RunScores], required_keys: Container[str] = ()) -> list[Measure]:
    """Return the default measures and answer types that have a value in `run_scores`, with the accuracies first.

    If no run has finished, all default measures are returned. Declared measures in `required_keys` always are.
    """
    splits = [(scores, split) for scores in run_scores for split in scores.summary["splits"]]

    def is_defined(measure: Measure) -> bool:
        return not splits or any(scores.get_value(split, measure) is not None for scores, split in splits)

    by_key = {
        measure.key: measure
        for measure in MEASURES
        if measure.key in required_keys or (measure.is_default and is_defined(measure))
    }
    means = (scores.get_split_summary(split)["accuracy"]["per_answer_type"] for scores, split in splits)
    for measure in map(get_answer_type_measure, sorted(set().union(*means))):
        by_key.setdefault(measure.key, measure)
    return sorted(by_key.values(), key=lambda measure: not measure.is_accuracy)


def select_rows_by_id(table: pa.Table, question_ids: list[str]) -> list[dict[str, Any]]:
    ids = pa.chunked_array([question_ids], pa.string())
    # Filter first, so that only the few requested ids are hashed, and not all those of `table`.
    return take_by_question_id(table.filter(pc.is_in(table["question_id"], ids.combine_chunks())), ids).to_pylist()


def _open_images_or_empty(*sources: InputFile) -> ImageCollection:
    try:
        return ImageCollection([source.path for source in sources if source.path.exists()])
    except UserError:  # with imported features, the directory may contain feature files and no images
        return ImageCollection([])
