"""`vqaflow evaluate`, on the files that models and their tools write."""

import json

import pandas as pd
import pytest
from vqaflow import cli
from vqaflow.errors import UserError
from vqaflow.evaluation.external import evaluate_files

from tests.support import studies
from tests.support.vqa_files import create_annotation, save_json

REFERENCES, PREDICTIONS = {1: "2", 2: "red"}, {1: "2", 2: "blue"}


@pytest.fixture
def annotations(tmp_path):
    records = [create_annotation(1, ["2"] * 10, "how many", "number"), create_annotation(2, ["red"] * 10)]
    return save_json(tmp_path / "a.json", records)


def run_evaluate(capsys, *arguments):
    cli.main(["evaluate", *map(str, arguments)])
    return capsys.readouterr().out


def write_predictions(directory, make_record):
    path = directory / "p.jsonl"
    path.write_text("\n".join(json.dumps(make_record(key, answer)) for key, answer in PREDICTIONS.items()))
    return path


def test_json_output_has_official_and_normalised_accuracy(tmp_path, annotations, capsys):
    records = [{"question_id": "2", "answer": "blue"}, {"question_id": 1, "answer": 2}]
    predictions = save_json(tmp_path / "p.json", records)
    expected = {
        "overall": 50,
        "per_answer_type": {"number": 100, "other": 0},
        "per_question_type": {"how many": 100, "what": 0},
    }
    report = json.loads(run_evaluate(capsys, predictions, "--annotations", annotations, "--json"))
    assert report == expected | {"normalised": expected}
    assert "normalised" not in run_evaluate(capsys, predictions, "--annotations", annotations)


def test_text_output_shows_normalised_accuracy_if_it_differs(tmp_path, annotations, capsys):
    predictions = write_predictions(
        tmp_path, lambda key, answer: {"question_id": key, "answer": "Two." if key == 1 else "red"}
    )
    output = " ".join(run_evaluate(capsys, predictions, "--annotations", annotations).split())
    assert "official normalised 50.00 100.00 overall" in output


@pytest.mark.parametrize(
    "make_record",
    [
        lambda key, answer: {"question_id": key, "prompt": "Why?", "text": answer, "model_id": "llava"},
        lambda key, answer: {"doc_id": 2 - key, "doc": {"question_id": key}, "filtered_resps": [answer]},
        lambda key, answer: {"question_id": key, "answer": REFERENCES[key], "prediction": answer},
    ],
    ids=["LLaVA", "lmms-eval", "with reference column"],
)
def test_prediction_column_is_detected(tmp_path, annotations, make_record):
    assert evaluate_files(write_predictions(tmp_path, make_record), [annotations])["overall"] == 50


def test_predictions_are_read_from_csv_and_xlsx(tmp_path, annotations):
    (tmp_path / "p.csv").write_bytes("\ufeffRun 3\r\nAnswer;Question ID\r\n2;1\r\n;\r\nblue;2\r\n".encode())
    pd.DataFrame({"answer": REFERENCES, "prediction": PREDICTIONS}).to_excel(tmp_path / "p.xlsx", index_label="index")
    assert [evaluate_files(tmp_path / name, [annotations])["overall"] for name in ("p.csv", "p.xlsx")] == [50, 50]


def test_reference_column_is_not_mistaken_for_unknown_prediction_column(tmp_path, annotations, capsys):
    predictions = write_predictions(
        tmp_path, lambda key, answer: {"question_id": key, "answer": REFERENCES[key], "mine": "2"}
    )
    with pytest.raises(UserError, match=r"references' own answers.*under mine"):
        evaluate_files(predictions, [annotations])
    output = run_evaluate(capsys, predictions, "--annotations", annotations, "--columns", "prediction=mine")
    assert output.startswith(" 50.00")


@pytest.mark.parametrize(
    ("make_record", "message"),
    [
        (lambda key, answer: {"question_id": key, "answer": None if key == 1 else answer}, "record 1: answer is null"),
        (lambda key, answer: {"question_id": key, "answer": answer, "text": answer}, "any might be the prediction"),
        (lambda key, answer: {"question_id": key, "text": "Why?", "mine": answer}, "text holds questions"),
        (lambda key, answer: {"doc_id": key, "filtered_resps": [answer]}, "only doc_id"),
        (lambda key, answer: {"question_id": key + 1, "answer": answer}, "Missing question ids: 1"),
        (lambda key, answer: {"question_id": 2, "answer": answer}, "Missing question ids: 1"),
    ],
)
def test_ambiguous_or_incomplete_predictions_are_rejected(tmp_path, annotations, make_record, message):
    with pytest.raises(UserError, match=rf"p\.jsonl.*{message}"):
        evaluate_files(write_predictions(tmp_path, make_record), [annotations])


def test_annotations_with_one_answer_and_no_ids_are_matched_by_image(tmp_path, caplog):
    annotations = save_json(tmp_path / "a.json", [{"image": "2.jpg", "answer": "red"}])
    predictions = write_predictions(tmp_path, lambda key, answer: {"image": f"{key}.jpg", "answer": REFERENCES[key]})
    assert evaluate_files(predictions, [annotations])["overall"] == 100
    assert "1 of the predictions are for other questions" in caplog.text


def test_question_text_matches_records_and_detects_reused_ids(tmp_path, caplog):
    questions = [{"image": "a", "question": question, "answer": question[0]} for question in ("Why?", "How?")]
    predictions, annotations = (
        save_json(tmp_path / "p.json", questions[::-1]),
        save_json(tmp_path / "a.json", questions),
    )
    assert evaluate_files(predictions, [annotations])["overall"] == 100
    assert "2 questions do not have ten answers" in caplog.text
    for name, records in {"p.json": questions[::-1], "a.json": questions}.items():
        save_json(tmp_path / name, [record | {"id": key} for key, record in enumerate(records)])
    assert evaluate_files(predictions, [annotations])["overall"] == 100
    save_json(predictions, [{"id": key, "image": "a", "question": f"{key}?", "answer": "W"} for key in range(2)])
    with pytest.raises(UserError, match="other questions under the same ids"):
        evaluate_files(predictions, [annotations])


def test_prediction_directory_scores_as_in_scores_csv(scene_files, tmp_path):
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, {"blind": True, "tables": {"main": {}}}))
    annotation_paths = sorted(scene_files.glob("v2_Annotations_*.zip"))
    report = evaluate_files(studies.get_only_run(plan).predictions.path, annotation_paths)
    expected = studies.read_scores(plan.study_directory.path).query("split == 'test'").overall.item()
    assert report["overall"] == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize(
    ("predictions", "annotations", "expected"),
    [
        ("vqa-cp-v1/blip-answers.json.gz", "vqa-cp-v1/test.jsonl.gz", (32.68, 33.66)),
        ("benchmarks/llava-1.5-13b-gqa-testdev.jsonl.gz", "benchmarks/ood_testdev_tail.json.gz", (54, 54)),
    ],
)
def test_real_predictions_of_large_models_have_known_scores(real_data, predictions, annotations, expected):
    report = evaluate_files(real_data / predictions, [real_data / annotations])
    assert (report["overall"], report["normalised"]["overall"]) == expected
