"""Evaluation of any prediction file against annotation files, for `vqaflow evaluate`."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from vqaflow.data.answers import AnnotatorVotes, has_ten_answers
from vqaflow.data.ids import match_id_format
from vqaflow.data.sources.cells import convert_scalar_to_text
from vqaflow.data.sources.prediction_files import ID_COLUMN_NAMES, ParsedPredictions, read_prediction_file
from vqaflow.data.sources.question_files import QuestionFileReader, ValuesByRole, build_question_table
from vqaflow.data.sources.records import COLUMN_ALIASES, disable_garbage_collection, normalise_column_name
from vqaflow.engine.record import Record
from vqaflow.errors import UserError, format_count, format_list, mark_as_message
from vqaflow.evaluation import accuracy, matching
from vqaflow.evaluation.measures import MEASURES, STANDARD_METRICS, Measure
from vqaflow.io.parquet import factorize_column, read_table, take_by_question_id
from vqaflow.stages.directories import PredictionDirectory, QuestionDirectory

log = logging.getLogger(__name__)

COLUMN_SUGGESTED_FIX = mark_as_message("Choose with --columns prediction=NAME.")


@disable_garbage_collection()
def evaluate_files(
    predictions_path: Path,
    annotation_paths: list[Path],
    columns: dict[str, str] | None = None,
    baseline_path: Path | None = None,
) -> dict[str, Any]:
    """Return the output of `vqaflow evaluate --json`, rounded to two decimals as by the official evaluator.

    `columns` maps roles to column names. `baseline_path` adds that file's results as `against`, and the `gain` over it.
    """
    questions, scores = _score_file(predictions_path, annotation_paths, columns or {})
    report = _summarise_official_and_normalised(scores, questions)
    if not has_ten_answers(questions["answers"]):
        log.warning(
            f"These {len(questions):,} questions do not have ten answers each, so the accuracy is "
            "min(1, matches / needed), with 3 in 10 answers needed and at least one."
        )
    if baseline_path:
        baseline_questions, baseline_scores = _score_file(baseline_path, annotation_paths, columns or {})
        if not baseline_questions.equals(questions):
            raise UserError(
                f"{predictions_path} and {baseline_path} answer different test questions. Compare runs of one split."
            )
        report["against"] = _summarise_official_and_normalised(baseline_scores, questions)
        report["gain"] = _compute_gains(scores["normalised"], baseline_scores["normalised"], questions)
    return _round_values(report)


def list_additional_measures() -> list[Measure]:
    """Return the default measures that the official evaluator does not report."""
    return [measure for measure in MEASURES if measure.is_default and measure.key not in STANDARD_METRICS]


def _score_file(
    path: Path, annotation_paths: list[Path], columns: dict[str, str]
) -> tuple[pa.Table, dict[str, pa.Table]]:
    """Return the annotated questions, and the "official" and "normalised" score tables of the predictions at `path`."""
    predictions = read_prediction_file(PredictionDirectory(path).table if path.is_dir() else path, columns)
    reader, source_name = _build_annotation_reader(columns, predictions), format_list(annotation_paths)
    annotations = reader.read_files(annotation_paths)
    _warn_if_aokvqa_annotations(annotations)
    if predictions.records.is_written_by_vqaflow:
        predictions, annotations = _select_test_questions(predictions, annotations, source_name)
    questions = build_question_table(annotations)
    reference = matching.ReferenceQuestions.from_table(source_name, questions, reader.unused_id_columns)
    answers = matching.match_predictions_to_questions(predictions, reference)
    if not columns.keys() & {"prediction", "answer"}:
        matching.check_prediction_column(predictions, answers, questions["answers"], COLUMN_SUGGESTED_FIX)
    accuracies = {
        "official": accuracy.compute_vqa_accuracy(answers, AnnotatorVotes.from_answers(questions["answers"])),
        "normalised": accuracy.compute_normalised_accuracy(answers, questions["answers"]),
    }
    return questions, {name: pa.table({"answer": answers, "accuracy": values}) for name, values in accuracies.items()}


def _build_annotation_reader(columns: dict[str, str], predictions: ParsedPredictions) -> QuestionFileReader:
    """Return an annotation reader that requires the names in `columns`, except the id and those of `predictions`."""
    optional = {"id": ID_COLUMN_NAMES, "question": [*COLUMN_ALIASES["question"], "text"]}
    required = {}
    for role, name in columns.items():
        key = normalise_column_name(name)
        is_prediction = role == "answer" and "prediction" not in columns and key == predictions.answer_column_name
        if role == "prediction" or is_prediction:
            continue
        if role == "id" or (role in ("image", "question") and predictions.records.find_existing_columns([key])):
            aliases = optional.get(role, COLUMN_ALIASES[role])
            # LLaVA's `question_id` may name an image, while that of the annotations is a question id.
            optional[role] = [*aliases, key] if role == "image" and key in ID_COLUMN_NAMES else [key, *aliases]
        else:
            required[role] = name
    optional = {role: names for role, names in optional.items() if role not in required}
    return QuestionFileReader(required, ["answer"], optional)


def _warn_if_aokvqa_annotations(annotations: ValuesByRole) -> None:
    tables = {id(records): records for records in annotations["table"]}.values()
    if flags := [flag for records in tables for flag in records.get_column("difficult_direct_answer") or ()]:
        log.warning(
            "This is not A-OKVQA's direct-answer figure: the formula is VQA's, and %s counted.",
            format_count(sum(convert_scalar_to_text(flag).lower() == "true" for flag in flags), "difficult question"),
        )


def _select_test_questions(
    predictions: ParsedPredictions, annotations: ValuesByRole, source_name: str
) -> tuple[ParsedPredictions, ValuesByRole]:
    """Return a vqaflow run's `predictions`, which also cover its hold-out, and the `annotations` of its test split."""
    # The run's ids may be generated row numbers, so add its images and questions for matching to verify.
    if (questions := _load_run_questions(predictions)) is not None:
        image_ids, texts = questions["image_id"].to_pylist(), questions["question"].to_pylist()
        predictions = replace(predictions, image_ids=image_ids, questions=texts)
    is_verifiable = questions is not None and (all(annotations["image"]) or all(annotations["question"]))
    numbered_ids = zip(match_id_format(annotations["id"], predictions.question_ids), annotations["number"], strict=True)
    ids = [key or (str(row_number) if is_verifiable else "") for key, row_number in numbered_ids]
    splits = zip(predictions.question_ids, predictions.records.columns["split"], strict=True)
    test_ids = {key for key, split in splits if split == "test"}
    if missing_ids := sorted(test_ids.difference(ids)):
        raise UserError(
            f"{source_name} lacks test questions of {predictions.records.source_name}: {format_list(missing_ids)}. "
            "Pass the study's annotation files, or evaluate the .csv that `vqaflow export answers` writes."
        )
    rows = [row for row, key in enumerate(ids) if key in test_ids]
    return predictions, {role: [values[row] for row in rows] for role, values in (annotations | {"id": ids}).items()}


def _load_run_questions(predictions: ParsedPredictions) -> pa.Table | None:
    """Return the question of each of `predictions`, or None if their directory was copied out of its store."""
    directory = PredictionDirectory(Path(predictions.records.source_name).resolve().parent)
    lineage = Record.read(directory.record_path).lineage if directory.record_path.exists() else []
    for entry in reversed(lineage):
        if (path := QuestionDirectory(directory.path.parents[1] / entry.address).table).exists():
            table = read_table(path, ["question_id", "image_id", "question"])
            if set(predictions.question_ids) <= set(table["question_id"].to_pylist()):
                return take_by_question_id(table, pa.chunked_array([predictions.question_ids]))
    return None


def _summarise_official_and_normalised(scores: dict[str, pa.Table], questions: pa.Table) -> dict[str, Any]:
    summaries = {
        name: accuracy.summarise_accuracy(table["accuracy"].to_numpy(), questions)
        | {measure.key: measure.compute_value(table, questions) for measure in list_additional_measures()}
        for name, table in scores.items()
    }
    return summaries["official"] | {"normalised": summaries["normalised"]}


def _compute_gains(scores: pa.Table, baseline_scores: pa.Table, questions: pa.Table) -> dict[str, Any]:
    """Return `scores` minus `baseline_scores` in points: overall, by answer type, and in each additional measure."""
    differences = 100 * (scores["accuracy"].to_numpy() - baseline_scores["accuracy"].to_numpy())
    type_codes, answer_types = factorize_column(questions["answer_type"])
    image_codes, image_ids = factorize_column(questions["image_id"])
    if image_ids == [""]:  # the annotations name no images, so the questions count as independent
        image_codes = np.arange(len(questions))
    masks = {"overall": np.ones(len(questions), bool)}
    masks |= {name: type_codes == answer_types.index(name) for name in sorted(answer_types)}
    gains = {}
    for name, mask in masks.items():
        difference = accuracy.estimate_paired_difference(differences[None, mask], image_codes[mask], has_seeds=False)
        low, high = difference.confidence_interval
        gains[name] = {"mean": difference.mean, "low": low, "high": high}
    for measure in list_additional_measures():
        value, baseline_value = (measure.compute_value(table, questions) for table in (scores, baseline_scores))
        if value is not None and baseline_value is not None:
            gains[measure.key] = {"mean": value - baseline_value, "low": None, "high": None}
    return gains


def _round_values(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _round_values(item) for key, item in value.items()}
    return None if value is None else round(value, 2)
