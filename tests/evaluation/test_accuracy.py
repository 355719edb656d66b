"""The VQA accuracy and answer normalisation, against the official evaluator."""

import json
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vqaflow.data.answers import normalise_vqa_answer, strip_answer_whitespace
from vqaflow.data.sources.question_files import QuestionFileReader, build_question_table
from vqaflow.evaluation.accuracy import compute_simple_accuracy, compute_vqa_accuracy
from vqaflow.evaluation.external import evaluate_files

from tests.support import studies
from tests.support.vqa_files import create_annotation, create_column, create_votes, save_json


def score_answer(answers, predicted):
    return compute_vqa_accuracy(create_column([predicted]), create_votes(answers)).item()


@pytest.mark.parametrize(
    ("raw_answer", "expected"),
    {
        "Two": "2",
        "none": "0",
        "The dog.": "dog",
        "1,000 t-shirts": "1000 tshirts",
        "red - blue-green": "red bluegreen",
        "red,white": "red white",
        "3.5": "3.5",
        "5.": "5",
        "dont": "don't",
        "Im": "im",
        "somebody'd": "somebodyd",
        "n/a": "n",
        "x" + "." * 40: "x" + "." * 8,
    }.items(),
)
def test_answer_normalisation_matches_official_evaluator(raw_answer, expected):
    assert normalise_vqa_answer(raw_answer) == expected


def test_each_matching_vote_adds_three_tenths():
    scores = [score_answer(["cat"] * count + ["dog"] * (10 - count), "cat") for count in range(6)]
    assert scores == pytest.approx([0, 0.3, 0.6, 0.9, 1, 1])
    votes = create_votes(["cat"] * 2 + ["dog"] * 8)
    assert compute_simple_accuracy(create_column(["cat"]), votes) == pytest.approx(2 / 3)


def test_unanimous_references_are_not_normalised():
    assert (score_answer(["yes"] * 10, "Yes"), score_answer(["yes"] * 9 + ["no"], "Yes")) == (0, 1)


def test_few_references_use_simple_accuracy_without_vqa_normalisation():
    assert score_answer(["Left lung"], " left  LUNG") == 1
    assert score_answer(["a", "b", "c"], "b") == 1
    assert score_answer(["a"] * 4 + ["b"], "b") == 0.5
    for reference, prediction in [("None", "0"), ("007", "7"), ("A", ""), ("-5", "5")]:
        assert score_answer([reference], prediction) == 0


ANSWERS = st.sampled_from(["yes", "Yes", "two", "2", " 2\n", "t-shirt", "t shirt", "a dog", "dog.", ""])
TEN_ANSWERS = st.lists(ANSWERS, min_size=10, max_size=10) | ANSWERS.map(lambda answer: [answer] * 10)


@given(st.lists(st.tuples(TEN_ANSWERS, ANSWERS), min_size=1))
def test_accuracy_equals_leave_one_out_mean(cases):
    expected = []
    for answers, predicted in cases:
        is_unanimous = len(set(map(strip_answer_whitespace, answers))) == 1
        normalise = strip_answer_whitespace if is_unanimous else normalise_vqa_answer
        matches = [normalise(answer) == normalise(predicted) for answer in answers]
        expected.append(sum(min(1, (sum(matches) - match) / 3) for match in matches) / 10)
    answers, predicted = zip(*cases, strict=True)
    assert compute_vqa_accuracy(create_column(predicted), create_votes(*answers)).tolist() == pytest.approx(expected)


def test_sample_scores_equal_those_of_the_official_evaluator(tmp_path):
    sample = json.loads((studies.REPOSITORY_ROOT / "tests/samples/evaluator.json").read_text())
    annotations, predictions = [], []
    for question_id, question in enumerate(sample["questions"], 1):
        assert normalise_vqa_answer(question["prediction"]) == question["normalised"]
        assert 100 * score_answer(question["answers"], question["prediction"]) == pytest.approx(question["accuracy"])
        annotations.append(
            create_annotation(question_id, question["answers"], question["question_type"], question["answer_type"])
        )
        predictions.append({"question_id": question_id, "answer": question["prediction"]})
    annotation_file = save_json(tmp_path / "annotations.json", {"annotations": annotations})
    summary = evaluate_files(save_json(tmp_path / "predictions.json", predictions), [annotation_file])
    assert sample["summary"].items() <= summary.items()


def test_real_data_scores_equal_those_of_the_official_evaluator(real_data, tmp_path):
    golden = json.loads((real_data / "formats/evaluator-golden.json").read_text())
    for raw_answer, normalised_answer, _ in golden["normalise"]:
        assert normalise_vqa_answer(raw_answer) == normalised_answer
    for case in golden["cases"]:
        assert round(100 * score_answer(case["gt"], case["pred"]), 2) == case["new"]
    files = sorted((real_data / "vqa2-text").glob("v2_Annotations_*.zip"))
    assert all(map(zipfile.is_zipfile, files))
    records = build_question_table(QuestionFileReader(required_roles=["answer"]).read_files(files)).to_pylist()
    predictors = {
        "multiple_choice_answer": lambda record: record["answer"],
        "multiple_choice_answer_upper": lambda record: record["answer"].upper(),
        "first_answer_in_list": lambda record: record["answers"][0],
        "always_yes": lambda record: "yes",
    }
    for name, predict in predictors.items():
        answers = [{"question_id": record["question_id"], "answer": predict(record)} for record in records]
        predictions = save_json(tmp_path / "p.json", answers)
        official = golden["merged"][name]["new"]
        expected = {
            "overall": official["overall"],
            "per_answer_type": official["perAnswerType"],
            "per_question_type": official["perQuestionType"],
        }
        assert expected.items() <= evaluate_files(predictions, files).items()
