"""The measures that tables, figures, the page, scores.csv and `vqaflow evaluate` report.

To add a measure, declare it in `MEASURES`. It is computed from stored results, so nothing is trained, predicted or
scored again, as long as those stages do not import this module. Planning does import it, so NumPy and pyarrow may be
imported only inside functions.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

# For a score column that the scoring stage stores, its counterpart under the simple accuracy or with shuffled images.
SIMPLE_SCORE_COLUMNS = {"accuracy": "simple", "shuffled": "shuffled_simple", "ceiling": "ceiling_simple"}
SHUFFLED_SCORE_COLUMNS = {"accuracy": "shuffled", "simple": "shuffled_simple"}


def compute_mean_score(answers: pa.Table) -> float:
    """Return the mean of the `score` column of `answers`, as a percentage."""
    return 100 * answers["score"].to_numpy().mean()


@dataclass(frozen=True, kw_only=True)
class Measure:
    """A number that summarises one run's answers to one test set."""

    key: str  # in a study's `metrics`, in CSV headers and in JSON
    title: str
    note: str = ""  # shown after the title, below each table that has the measure
    # Takes a table of `columns` with one row per question. Returns a percentage, or None if the measure is undefined.
    compute: Callable[[pa.Table], float | None] = compute_mean_score
    # Any of question_id, image_id, question, question_type, answer_type, references (the annotators' answers),
    # truth (the main reference), answer (the prediction) and score (from 0 to 1).
    columns: tuple[str, ...] = ("score",)
    score_column: str = "accuracy"  # the stored column that becomes `score`
    answer_type: str | None = None  # restricts the measure to the questions of that type, as does `question_type`
    question_type: str | None = None
    is_higher_better: bool = True
    is_default: bool = False  # reported in scores.csv, in `vqaflow evaluate`, and in tables that set no `metrics`

    @property
    def is_mean_score(self) -> bool:
        return self.compute is compute_mean_score

    @property
    def is_accuracy(self) -> bool:
        """Whether this is a mean official or simple accuracy, not a shuffled-image score, ceiling or custom measure."""
        return self.is_mean_score and self.score_column in ("accuracy", "simple")

    def with_accuracy_type(self, accuracy_type: str) -> Measure:
        """Return this measure on the scores of `accuracy_type`, which is "official" or "simple"."""
        columns = SIMPLE_SCORE_COLUMNS if accuracy_type == "simple" else {}
        return replace(self, score_column=columns.get(self.score_column, self.score_column))

    def with_shuffled_images(self) -> Measure:
        """Return this measure on the scores that a run gets when each question is paired with another image."""
        return replace(self, score_column=SHUFFLED_SCORE_COLUMNS.get(self.score_column, self.score_column))

    def filter_questions(self, table: pa.Table) -> pa.Table:
        """Return the rows of `table` that have this measure's `answer_type` and `question_type`."""
        import pyarrow.compute as pc

        for column, value in {"answer_type": self.answer_type, "question_type": self.question_type}.items():
            if value is not None:
                table = table.filter(pc.equal(table[column], value))
        return table

    def compute_value(self, scores: pa.Table, questions: pa.Table) -> float | None:
        """Return this measure for the row-aligned tables `scores` and `questions`, or None if it is undefined."""
        # With shuffled images only the scores are stored, and not the predictions.
        lacks_answers = "answer" in self.columns and self.score_column in SHUFFLED_SCORE_COLUMNS.values()
        if lacks_answers or self.score_column not in scores.column_names:
            return None
        answers = questions.rename_columns({"answer": "truth", "answers": "references"})
        answers = answers.append_column("answer", scores["answer"]).append_column("score", scores[self.score_column])
        answers = self.filter_questions(answers).select(self.columns)
        value = self.compute(answers) if len(answers) else None
        return None if value is None or math.isnan(value) else float(value)


OVERALL = Measure(key="overall", title="Overall", is_default=True)
SHUFFLED = Measure(
    key="shuffled",
    title="Shuffled",
    note="the accuracy of the same weights when each question is paired with another image.",
    score_column="shuffled",
)
MEASURES = [
    OVERALL,
    Measure(key="yes_no", title="Yes/No", answer_type="yes/no", is_default=True),
    Measure(key="number", title="Number", answer_type="number", is_default=True),
    Measure(key="other", title="Other", answer_type="other", is_default=True),
    SHUFFLED,
]
# Not in MEASURES: it describes an answer list rather than a run, and only its means are stored.
CEILING = Measure(key="ceiling", title="Ceiling", score_column="ceiling")

STANDARD_METRICS = ["overall", "yes_no", "number", "other"]  # the keys of what the official evaluator reports
ANSWER_TYPE_BY_METRIC = {
    measure.key: measure.answer_type for measure in MEASURES if measure.key in STANDARD_METRICS and measure.answer_type
}


def get_measure(key: str) -> Measure:
    """Return the measure that is declared as `key`, or else the accuracy on the answer type of that name."""
    declared = (measure for measure in MEASURES if measure.key == key)
    return next(declared, replace(get_answer_type_measure(key.lower()), key=key))


def get_answer_type_measure(answer_type: str) -> Measure:
    """Return the accuracy on the questions of `answer_type`, which may be user-defined."""
    if answer_type in ANSWER_TYPE_BY_METRIC.values():
        return next(measure for measure in MEASURES if measure.key == answer_type_to_metric(answer_type))
    title = answer_type.replace(".", " ").replace("_", " ").capitalize()
    return Measure(key=answer_type, title=title, answer_type=answer_type)


def list_measure_notes(measures: Iterable[Measure]) -> list[str]:
    return list(dict.fromkeys(f"{measure.title}: {measure.note}" for measure in measures if measure.note))


def metric_to_answer_type(metric: str) -> str:
    return ANSWER_TYPE_BY_METRIC.get(metric, metric.lower())


def answer_type_to_metric(answer_type: str) -> str:
    return next((metric for metric, value in ANSWER_TYPE_BY_METRIC.items() if value == answer_type), answer_type)
