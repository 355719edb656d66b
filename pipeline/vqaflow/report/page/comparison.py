"""The JSON data with which compare.js and cases.js compare any two methods that answered the same questions."""

import base64
import io
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc
from PIL import Image

from vqaflow.evaluation.measures import OVERALL, get_answer_type_measure
from vqaflow.io.fingerprints import hash_json
from vqaflow.io.parquet import read_table, take_by_question_id
from vqaflow.report.cells import average_over_seeds
from vqaflow.report.names import SPLIT_DISPLAY_NAMES
from vqaflow.report.result_set import ReportRun, ResultSet, select_rows_by_id
from vqaflow.report.scores_csv import ScoreEntry
from vqaflow.seeds import EXPLAINED_QUESTION_COUNT, sample_rows

MAX_QUESTION_TYPES = 200  # the most frequent ones are kept
QUESTION_SET_SETTING_PREFIXES = ("split.", "answers.", "max_predictions")
THUMBNAIL_PIXELS = 320
TOP_ANSWER_COUNT = 3
HEATMAP_TYPES = ("attention", "grad_cam")

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class QuestionSet:
    """The questions of one split, and the methods that were scored on them."""

    split: str  # its name in a score directory
    name: str  # its name in scores.csv
    answer_type_counts: Counter[str]
    question_type_counts: Counter[str]
    entries_by_method: dict[str, list[ScoreEntry]] = field(default_factory=dict)


def build_comparisons(entries: list[ScoreEntry], result_set: ResultSet) -> list[JsonObject]:
    """Return a comparison for each distinct question set that `entries` were scored on, the test sets first."""
    question_sets = sorted(_group_by_question_set(entries, result_set), key=lambda questions: questions.split != "test")
    name_counts = Counter(questions.name for questions in question_sets)
    return [_build_comparison(questions, name_counts[questions.name] > 1, result_set) for questions in question_sets]


def make_data_url(image: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(image).decode()}"


def _group_by_question_set(entries: list[ScoreEntry], result_set: ResultSet) -> list[QuestionSet]:
    sets_by_content: dict[str, QuestionSet] = {}
    sets_by_settings: dict[str, QuestionSet] = {}  # saves reading the questions of runs that must have the same ones
    for entry in entries:
        settings = [item for item in entry.settings.items() if item[0].startswith(QUESTION_SET_SETTING_PREFIXES)]
        for split, name in entry.split_names.items():
            key = repr([entry.questions.address, name, settings or entry.scores.directory.address])
            if key not in sets_by_settings:
                digest, question_set = _read_question_set(entry, split, result_set)
                sets_by_settings[key] = sets_by_content.setdefault(digest, question_set)
            methods = sets_by_settings[key].entries_by_method
            is_duplicate = not entry.settings and entry.name in methods  # two columns of one file are not two seeds
            methods.setdefault(f"{entry.name} ({len(methods) + 1})" if is_duplicate else entry.name, []).append(entry)
    return list(sets_by_content.values())


def _read_question_set(entry: ScoreEntry, split: str, result_set: ResultSet) -> tuple[str, QuestionSet]:
    """Return a digest of the questions in `split` of `entry`, and those questions as a set without methods."""
    table = read_table(entry.scores.directory.table, ["split", "question_id", "answer_type", "question_type"])
    table = table.filter(pc.field("split") == split)
    # Hash the content, since an external model has the same questions in another directory.
    questions = take_by_question_id(result_set.read_questions(entry.questions), table["question_id"])
    content = questions.select(["question_id", "image_id", "question", "answer"]).sort_by("question_id").to_pydict()
    name = entry.split_names[split]
    answer_types, question_types = (Counter(table[column].to_pylist()) for column in ("answer_type", "question_type"))
    return hash_json([split, name, content]), QuestionSet(split, name, answer_types, question_types)


def _build_comparison(questions: QuestionSet, is_name_ambiguous: bool, result_set: ResultSet) -> JsonObject:
    """Return each method's accuracy overall and by answer and question type, and a sample of its predictions."""
    question_count = questions.answer_type_counts.total()
    sizes = {OVERALL: question_count}
    sizes |= {get_answer_type_measure(name): size for name, size in questions.answer_type_counts.most_common()}
    for name, size in questions.question_type_counts.most_common(MAX_QUESTION_TYPES):
        sizes[replace(OVERALL, title=name, question_type=name)] = size
    run_by_method = {
        name: run
        for name, entries in questions.entries_by_method.items()
        for run in result_set.get_runs([entries[0].scores.directory])
        if run.entry.predictions and run.is_complete and questions.split == "test"
    }
    sample, predictions = _build_question_sample(run_by_method) if run_by_method else (None, {})
    methods = []
    for name, entries in questions.entries_by_method.items():
        seed_scores = [entry.scores for entry in entries]
        accuracies = [average_over_seeds(seed_scores, questions.split, measure).mean for measure in sizes]
        methods.append({"name": name, "seedCount": len(entries), "accuracies": accuracies, **predictions.get(name, {})})
    title = f"{SPLIT_DISPLAY_NAMES.get(questions.name, questions.name)}, {question_count:,} questions"
    return {
        "name": f"{title}, as for {methods[0]['name']}" if is_name_ambiguous else title,
        "groups": [
            {"name": measure.title, "size": size, "isQuestionType": measure.question_type is not None}
            for measure, size in sizes.items()
        ],
        "omittedTypeCount": max(0, len(questions.question_type_counts) - MAX_QUESTION_TYPES),
        "methods": methods,
        "sample": sample,
    }


def _build_question_sample(run_by_method: dict[str, ReportRun]) -> tuple[JsonObject, dict[str, JsonObject]]:
    """Return a seeded sample of the test questions that all the runs share, and each method's predictions for it."""
    image_run = max(run_by_method.values(), key=lambda run: bool(run.entry.photos))
    test_rows = read_table(image_run.predictions.table, ["question_id", "split"]).filter(pc.field("split") == "test")
    ids = test_rows["question_id"].take(sample_rows(np.arange(len(test_rows)), EXPLAINED_QUESTION_COUNT)).to_pylist()
    questions = [
        {
            "text": row["question"],
            "votes": Counter(row["answers"]).most_common(),
            "imageUrl": _make_thumbnail_data_url(image_run.load_image(row["image_id"])),
        }
        for row in select_rows_by_id(read_table(image_run.questions.table), ids)
    ]
    index_by_boxes: dict[bytes, int] = {}  # methods with the same features share their boxes
    predictions = {
        name: {"seed": run.settings["seed"], "predictions": _list_predictions(run, ids, index_by_boxes)}
        for name, run in run_by_method.items()
    }
    box_lists = [np.frombuffer(boxes, np.int16).reshape(-1, 4).tolist() for boxes in index_by_boxes]
    return {"questions": questions, "boxLists": box_lists}, predictions


def _list_predictions(run: ReportRun, question_ids: list[str], index_by_boxes: dict[bytes, int]) -> list[JsonObject]:
    """Return the top answers, score and heatmaps of `run` for `question_ids`, adding its boxes to `index_by_boxes`."""
    explanations = {explanation["question_id"]: explanation for explanation in run.read_explanations()}
    predictions = []
    for row in run.read_prediction_details(question_ids):
        pairs = zip(row["top_answers"][:TOP_ANSWER_COUNT], row["top_probabilities"], strict=False)
        top_answers = [(answer, round(probability, 3)) for answer, probability in pairs]
        prediction = {"topAnswers": top_answers, "score": round(row["accuracy"], 2), "heatmaps": {}}
        if explanation := explanations.get(row["question_id"]):
            boxes = np.round(1000 * np.array(explanation["boxes"])).astype(np.int16).tobytes()  # in 1/1000 of the image
            prediction["boxListIndex"] = index_by_boxes.setdefault(boxes, len(index_by_boxes))
            for name in HEATMAP_TYPES:
                if explanation[name] and max(explanation[name]) > 0:
                    prediction["heatmaps"][name] = _build_heatmap(explanation[name])
        predictions.append(prediction)
    return predictions


def _build_heatmap(weights: list[float]) -> JsonObject:
    """Return `weights` in whole percent of their maximum, and the index of the first maximum before that rounding."""
    max_weight = max(weights)
    return {"weights": [round(100 * weight / max_weight) for weight in weights], "maxIndex": weights.index(max_weight)}


def _make_thumbnail_data_url(image: Image.Image | None) -> str | None:
    if image is None:
        return None
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", quality=75)
    return make_data_url(buffer.getvalue(), "webp")
