"""Tests that `vqaflow evaluate`, `--against` and table rows score each prediction only against its own question."""

import csv
import gzip
import json
import random

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vqaflow import api, cli
from vqaflow.cli.status import format_status_report
from vqaflow.data.sources.importing import read_user_questions
from vqaflow.data.sources.question_files import QuestionFileReader
from vqaflow.errors import UserError
from vqaflow.evaluation.external import evaluate_files
from vqaflow.io.files import escape_formula, unescape_formula
from vqaflow.maintenance.invocations import Invocation, record_invocation
from vqaflow.planning.question_sources import QuestionTableMetadata, UserTableSource
from vqaflow.report.tables.rendering import write_csv

from tests.support import studies
from tests.support.vqa_files import create_annotation, save_json

INSTRUCTION = "\nAnswer with one word."
# Some of these questions contain other_questions, which substring matching must not confuse.
TEXTS = ["Is it red?", "Is it red? Or blue?", "Is it redder?", "How many?", "How many cups?", "Why?", "猫在哪里？"]  # noqa: RUF001
ID_FORMATTERS = {"from 0": str, "from 1": lambda number: str(number + 1), "padded": lambda number: "0" * number + "7"}
REJECTED = "rejected"
VQA_ANNOTATIONS = [create_annotation(5, ["oak"] * 10), create_annotation(6, ["elm"] * 10)]
CHOICE_RECORDS = [
    {"question_id": "x1", "image": "i", "question": "Which?", "choices": ["u", "", "w", "y"], "correct": 2},
    {"question_id": "x2", "image": "j", "question": "Which?", "choices": ["u", "", "w", "y"], "correct": 3},
    {"question_id": "x3", "image": "k", "question": "Which?", "choices": ["u", "v", "w", "y"], "correct": 0},
]


def generate_questions(rng, images, format_id):
    """Return distinct random questions about `images`, each with a unique answer and the id `format_id(number)`."""
    pairs = rng.sample([(image, text) for image in images for text in TEXTS], rng.randint(3, 10))
    return [
        {"question_id": format_id(number), "image": image, "question": text, "answer": f"{image} {TEXTS.index(text)}"}
        for number, (image, text) in enumerate(pairs)
    ]


def generate_case(seed):
    """Return questions, randomly mutated correct predictions, and whether those must be accepted."""
    rng = random.Random(seed)
    format_id = rng.choice(list(ID_FORMATTERS.values()))
    questions = generate_questions(rng, ["a/p", "b/p", "q"], format_id)
    question_fields = rng.choice([["question_id", "image", "question"], ["image", "question"]])
    prediction_fields = rng.choice(
        [["question_id"], ["question_id", "question"], ["image", "question"], ["question_id", "image", "question"]]
    )
    has_content = {"image", "question"} <= set(prediction_fields)
    mutations = {name for name in ("shuffle", "extra", "repeat", "subset") if rng.random() < 0.4}
    records = [dict(question) for question in questions]
    if "extra" in mutations:
        records += generate_questions(rng, ["r", "s"], lambda number: f"0{format_id(number)}0")
    if "repeat" in mutations:
        records += [dict(record) for record in records[:2]]
    if "subset" in mutations:
        omitted = rng.choice(questions)
        records = [record for record in records if record != omitted]
    if "shuffle" in mutations:
        rng.shuffle(records)
    # Wrong ids are detectable only if the predictions have images and texts, or the questions have no ids.
    is_detectable = has_content or "question_id" not in question_fields
    if (is_detectable or "question" in prediction_fields) and rng.random() < 0.3:
        mutations.add("merge")  # with the predictions for another test set, which has the same ids
        other_questions = generate_questions(rng, ["t", "u"], format_id)
        records = [record | {"question": f"Where is {record['answer']}?"} for record in other_questions] + records
    if is_detectable and rng.random() < 0.5:
        mutations.add("renumber")
        start = rng.randint(0, 1)
        records = [record | {"question_id": str(number)} for number, record in enumerate(records, start)]

    prompt_name, suffix = rng.choice([("question", ""), ("prompt", INSTRUCTION)])
    predictions = []
    for record in records:
        prediction = {name: record[name] for name in prediction_fields}
        if "question" in prediction:
            prediction[prompt_name] = prediction.pop("question") + suffix
        predictions.append(prediction | {"prediction": record["answer"]})
    questions = [{name: question[name] for name in [*question_fields, "answer"]} for question in questions]
    has_key = has_content or "question_id" in question_fields
    return questions, predictions, has_key and mutations <= {"shuffle", "extra", "repeat"}


def score_file(directory, questions, predictions, **column_by_role):
    """Return the overall accuracy that `vqaflow evaluate` gives to `predictions`."""
    annotation_path = save_json(directory / "q.json", questions)
    return evaluate_files(save_json(directory / "p.json", predictions), [annotation_path], column_by_role)["overall"]


def score_as_baseline(directory, questions, predictions):
    """Return the overall accuracy that `vqaflow evaluate` gives to `predictions` as the file of `--against`."""
    perfect_path = save_json(directory / "perfect.json", [row | {"prediction": row["answer"]} for row in questions])
    baseline_path = save_json(directory / "p.json", predictions)
    annotation_path = save_json(directory / "q.json", questions)
    return evaluate_files(perfect_path, [annotation_path], baseline_path=baseline_path)["against"]["overall"]


def score_as_table_row(directory, questions, predictions, **test_set):
    """Return the overall accuracy of `predictions` as a table's row. `test_set` has extra test set settings."""
    save_json(directory / "q.json", questions)
    save_json(directory / "p.json", predictions)
    table = {"rows": [{"predictions": "p.json"}], "scored_on": "mine"}
    overrides = {"tests": {"mine": {"questions": "q.json", **test_set}}, "tables": {"main": table}}
    plan = studies.Plan(studies.create_config(directory, directory / "results", overrides))
    (scores,) = plan.run_planner.external_entries
    studies.compute_results(plan, plan.store_state.list_pending_results([plan.graph[scores]]))
    return 100 * pd.read_parquet(scores.table).accuracy.mean()


@pytest.mark.parametrize(
    ("score", "case_count"), [(score_file, 600), (score_as_baseline, 100), (score_as_table_row, 40)]
)
def test_perfect_predictions_score_100_or_are_rejected(tmp_path, score, case_count):
    outcomes = []
    for seed in range(case_count):
        questions, predictions, must_be_accepted = generate_case(seed)
        try:
            outcomes.append(score(tmp_path, questions, predictions))
        except UserError:
            outcomes.append(REJECTED)
        assert outcomes[-1] in ([100] if must_be_accepted else [100, REJECTED]), f"seed {seed}"
    assert min(outcomes.count(100), outcomes.count(REJECTED)) > case_count / 5


def read_question_columns(directory, records, **column_by_role):
    path = save_json(directory / "q.json", records)
    return read_user_questions({"": [path]}, QuestionFileReader(column_by_role)).to_pydict()


def test_prompts_distinguish_questions_about_same_image(tmp_path):
    questions = [
        {"image": "sea/3.png", "question": f"Is it {word}? Say yes or no.", "answer": "yes"}
        for word in ("calm", "deep")
    ]
    predictions = [
        {"question_id": "sea/3.png", "prompt": f"Is it {word}?{INSTRUCTION}", "text": answer}
        for word, answer in (("deep", "yes"), ("calm", "no"))
    ]
    assert score_file(tmp_path, questions, predictions, image="question_id", question="prompt") == 50


def test_a_okvqa_annotations_log_warning(tmp_path, caplog):
    questions = [
        {"question_id": id_, "direct_answers": ["oak"] * 10, "difficult_direct_answer": id_ == "b"} for id_ in "ab"
    ]
    predictions = {id_: {"direct_answer": "oak"} for id_ in "ab"}
    assert score_file(tmp_path, questions, predictions, prediction="direct_answer") == 100
    assert "not A-OKVQA's direct-answer figure: the formula is VQA's, and 1 difficult question" in caplog.text


@pytest.mark.parametrize(
    ("image", "column", "fields", "speakers"),
    [
        ({"id": "c", "image": "m.png"}, "conversations", ("from", "value"), ("human", "gpt")),
        ({"images": ["m.png"]}, "messages", ("role", "content"), ("user", "assistant")),
    ],
)
def test_each_conversation_turn_becomes_one_question(tmp_path, image, column, fields, speakers):
    texts = ["<image>\nWho rows?", "nobody", "Is it late?<image>", "yes"]
    turns = [dict(zip(fields, turn, strict=True)) for turn in zip(2 * speakers, texts, strict=True)]
    table = read_question_columns(tmp_path, [image | {column: turns}])
    assert (table["question"], table["answer"]) == (["Who rows?", "Is it late?"], ["nobody", "yes"])
    assert table["image_id"] == ["m", "m"]
    with pytest.raises(UserError, match=f"record 2: {column} should alternate"):
        read_question_columns(tmp_path, [image | {column: turns}, image | {column: turns[1:]}])


def test_ids_that_differ_by_leading_zeros_are_distinct(tmp_path):
    questions = {"09": {"answer": "oak"}, "9": {"answer": "elm"}}
    assert score_file(tmp_path, questions, {"9": "elm", "09": "oak"}) == 100
    with pytest.raises(UserError, match="leading zeros count"):
        score_file(tmp_path, {"09": {"answer": "oak"}}, {"9": "elm"})


def test_exports_preserve_original_ids_without_changing_addresses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ids = {"train": ["031", "032", "033", "034"], "test": ["0008", "77"]}
    for split, split_ids in ids.items():
        records = {id_: {"image": id_, "question": "Wet?", "answer": "ab"[int(id_) % 2]} for id_ in split_ids}
        save_json(tmp_path / f"{split}.json", records)
    data = {"source": "table", "questions": {split: f"{split}.json" for split in ids}}
    overrides = {"data": data, "blind": True, "objective": "bce", "tables": {"main": {}}}
    studies.write_config(tmp_path, config := studies.create_config(".", "results", overrides))
    plan = studies.run_study(config)
    run = studies.get_only_run(plan)
    cli.main(["export", "split", "--out", "out"])
    cli.main(["export", "answers", str(run.training_directory.path), "--out", "answers.json"])
    for name in ("out/test_questions.json", "answers.json"):
        assert [record["question_id"] for record in json.loads((tmp_path / name).read_text())] == ids["test"]
    assert api.load_answers(plan.study_directory.path, "test").question_id.tolist() == ids["test"]
    expected = evaluate_files(run.predictions.path, [tmp_path / "test.json"])["overall"]
    assert evaluate_files(tmp_path / "answers.json", [tmp_path / "test.json"])["overall"] == expected
    assert plan.graph[run.dataset.questions].identity.settings.keys() == {"parts", "columns"}


def test_gzip_suffix_is_accepted(tmp_path):
    (tmp_path / "q.gzip").write_bytes(gzip.compress(json.dumps(VQA_ANNOTATIONS).encode()))
    assert evaluate_files(save_json(tmp_path / "p.json", {5: "oak", 6: "fir"}), [tmp_path / "q.gzip"])["overall"] == 50


def test_id_column_that_identifies_image_is_ignored(tmp_path):
    records = [{"id": 4, "image": "m", "ask": text, "say": "no"} for text in ("Wet?", "Dry?")]
    assert read_question_columns(tmp_path, records, question="ask", answer="say")["question_id"] == ["1", "2"]
    with pytest.raises(UserError, match="repeated question ids: 4"):
        read_question_columns(tmp_path, records[:1] * 2, question="ask", answer="say")


def test_id_file_may_contain_pairs(tmp_path):
    save_json(tmp_path / "pairs.json", [[7, 9]])
    questions = [{"question_id": id_, "image": id_, "question": "Wet?", "answer": "no"} for id_ in (7, 8, 9)]
    assert score_as_table_row(tmp_path, questions, {7: "no", 8: "no", 9: "fog"}, ids="pairs.json") == 50


def test_lmms_eval_question_id_is_read_from_submission_field(tmp_path):
    samples = [{"doc_id": 6 - id_, "filtered_resps": "oak", "submission": {"question_id": id_}} for id_ in (6, 5)]
    assert score_file(tmp_path, VQA_ANNOTATIONS, samples) == 50


def test_constant_placeholder_is_not_used_as_main_answer(tmp_path):
    records = [
        {"image": name, "question": "What?", "multiple_choice_answer": "tbd", "answers": [name]}
        for name in ("rash", "burn")
    ]
    assert read_question_columns(tmp_path, records)["answer"] == ["rash", "burn"]


def test_empty_choice_does_not_shift_choice_indices(tmp_path):
    assert score_file(tmp_path, CHOICE_RECORDS, {"x1": "w", "x2": "y", "x3": "u"}, answer="correct") == 100


def test_label_correction_changes_only_affected_addresses_and_appears_in_status(tmp_path, monkeypatch):
    def build_plan(records):
        save_json(tmp_path / "q.json", records)
        data = {"source": "table", "questions": "q.json", "columns": {"answer": "correct"}}
        overrides = {"data": data, "blind": True, "tables": {"main": {}}}
        return studies.Plan(studies.create_config(tmp_path, tmp_path, overrides))

    def get_read_result(plan):
        return plan.graph[studies.get_only_run(plan).dataset.questions]

    assert "corrected_labels" not in get_read_result(build_plan(CHOICE_RECORDS[2:])).identity.settings
    with monkeypatch.context() as patch:  # plan as vqaflow 0.2 did, without label corrections
        patch.setattr(UserTableSource, "metadata", QuestionTableMetadata())
        previous_plan = build_plan(CHOICE_RECORDS)
        studies.compute_results(previous_plan, [get_read_result(previous_plan)])
        record_invocation(previous_plan, Invocation([], {}))
    assert "corrected_labels (None → empty-choice)" in "".join(format_status_report(build_plan(CHOICE_RECORDS)))


def test_highest_scoring_pipeline_candidate_is_prediction(tmp_path):
    candidates = [{"score": 0.2, "answer": "fir"}, {"score": 0.7, "answer": "oak"}]
    predictions = [{"question_id": id_, "answer": candidates} for id_ in (5, 6)]
    assert score_file(tmp_path, VQA_ANNOTATIONS, predictions) == 50
    pd.DataFrame({"question_id": [5, 6], "answer": [candidates] * 2}).to_csv(tmp_path / "p.csv", index=False)
    assert evaluate_files(tmp_path / "p.csv", [tmp_path / "q.json"])["overall"] == 50


def test_predictions_may_be_keyed_by_ids_without_digits(tmp_path):
    questions = [{"question_id": id_, "answer": "oak"} for id_ in ("k4", "kq")]
    assert score_file(tmp_path, questions, {"k4": "oak", "kq": "elm"}) == 50


@pytest.mark.parametrize("has_ids", [False, True])
def test_zero_based_row_numbers_are_not_used_as_ids(tmp_path, has_ids):
    questions = [{"image": name, "question": "What?", "answer": name} for name in "abc"]
    if has_ids:
        questions = [record | {"question_id": number} for number, record in enumerate(questions, 1)]
    save_json(tmp_path / "first.json", [1, 2])
    predictions = [{"index": number, "prediction": name} for number, name in enumerate("abc")]
    message = "only numbers the rows" if has_ids else "share neither question ids nor images"
    with pytest.raises(UserError, match=message):
        score_as_table_row(tmp_path, questions, predictions, ids="first.json")


def test_duplicate_prediction_logs_warning_and_conflicting_one_is_rejected(tmp_path, caplog):
    predictions = [{"question_id": id_, "answer": "oak"} for id_ in (5, 6, 5)]
    assert score_file(tmp_path, VQA_ANNOTATIONS, predictions) == 50
    assert "1 of the predictions repeat another one" in caplog.text
    with pytest.raises(UserError, match="repeated question ids: 5, with different answers"):
        score_file(tmp_path, VQA_ANNOTATIONS, [*predictions, {"question_id": 5, "answer": "elm"}])


@pytest.mark.parametrize("columns", [{}, {"question": "text"}])
def test_single_mismatched_prompt_is_rejected(tmp_path, columns):
    questions = [{"question_id": id_, "image": "m", "text": f"Is there a {id_}?", "label": "no"} for id_ in range(1, 9)]
    predictions = [
        {"question_id": id_, "prompt": f"Is there a {id_ % 8}?{INSTRUCTION}", "text": "No"} for id_ in range(1, 9)
    ]
    with pytest.raises(UserError, match="other questions under the same ids: 8"):
        score_file(tmp_path, questions, predictions, **columns)


@pytest.mark.parametrize("score", [score_file, score_as_table_row])
@pytest.mark.parametrize(
    ("extra_columns", "build_prediction", "message"),
    [
        ({"id": lambda id_: 3 - id_}, lambda id_: {"id": 3 - id_}, "has another column of that name"),
        ({}, lambda id_: {"id": 3 - id_, "index": id_}, "index has the same ids in another order"),
        ({}, lambda id_: {"question_id": 3 - id_, "text": f"Is it {id_}?"}, "other questions under the same ids"),
    ],
)
def test_ids_that_conflict_with_another_column_are_rejected(tmp_path, score, extra_columns, build_prediction, message):
    questions = [{"question_id": id_, "image": "m", "question": f"Is it {id_}?", "answer": id_} for id_ in (1, 2)]
    for question in questions:
        question |= {name: build_cell(question["answer"]) for name, build_cell in extra_columns.items()}
    with pytest.raises(UserError, match=message):
        score(tmp_path, questions, [build_prediction(id_) | {"prediction": id_} for id_ in (1, 2)])


def test_unscored_null_is_ignored_and_empty_answer_logs_warning(tmp_path, caplog):
    predictions = [{"question_id": id_, "answer": answer} for id_, answer in {5: "oak", 6: "", 7: None}.items()]
    assert score_file(tmp_path, VQA_ANNOTATIONS, predictions) == 50
    assert "1 of the predictions are empty" in caplog.text


def test_mismatched_images_are_rejected(tmp_path):
    questions = [{"question_id": id_, "image": f"val{id_}", "answer": "oak"} for id_ in (1, 2)]
    predictions = [{"question_id": id_, "image": f"test{id_}", "answer": "oak"} for id_ in (1, 2)]
    with pytest.raises(UserError, match=r"the image test1, and .* gives it val1"):
        score_file(tmp_path, questions, predictions)


def test_one_file_may_contain_references_and_predictions(tmp_path):
    records = [
        {"chart": "c", "ask": text, "answer": "4", "prediction": answer}
        for text, answer in (("Sum?", "4"), ("Mean?", "2"))
    ]
    assert score_file(tmp_path, records, records, image="chart", question="ask") == 50


@pytest.mark.parametrize(
    ("reference", "prediction", "annotator_count", "expected"),
    [
        ("A", "", 1, 0),
        ("A", "", 10, 0),
        ("-1.5", "1.5", 1, 0),
        ("-1.5", "1.5", 10, 0),
        ("none", "0", 1, 0),
        ("B+", "B-", 1, 0),
        (">3", "<3", 1, 0),
        ("2", "Two.", 1, 100),
        ("dog", "A dog.", 1, 100),
        ("A", "a.", 1, 100),
    ],
)
def test_normalisation_merges_only_equivalent_answers(tmp_path, reference, prediction, annotator_count, expected):
    questions = [{"question_id": 1, "image": "m", "question": "What?", "answers": [reference] * annotator_count}]
    assert score_as_table_row(tmp_path, questions, {1: prediction}) == expected


def test_boolean_predictions_for_yes_no_references_are_rejected(tmp_path):
    with pytest.raises(UserError, match="answers true or false where the references have yes or no"):
        score_file(tmp_path, [{"question_id": 1, "answer": "yes"}], {1: True})
    assert score_file(tmp_path, [{"question_id": 1, "answer": True}], {1: True}) == 100


def test_csv_formula_escaping_preserves_predicted_answers(tmp_path):
    answers = ["-5", "-x", "=1+1", "'=", "@home", "+ sign"]
    write_csv(tmp_path / "p.csv", ["question_id", "prediction"], enumerate(answers))
    save_json(tmp_path / "q.json", [{"question_id": id_, "answer": answer} for id_, answer in enumerate(answers)])
    assert evaluate_files(tmp_path / "p.csv", [tmp_path / "q.json"])["overall"] == 100
    cells = [row[1] for row in csv.reader((tmp_path / "p.csv").read_text().splitlines())]
    assert cells[1:4] == ["-5", "'-x", "'=1+1"]


@given(st.text("'=+-@ 5x"))
def test_unescape_formula_inverts_escape_formula(text):
    assert unescape_formula(escape_formula(text)) == text


def test_run_row_numbers_are_not_matched_to_reordered_file(tmp_path):
    records = [{"image": f"i{number}", "question": "What?", "answer": "ab"[number % 2]} for number in range(10)]
    overrides = {"data": {"source": "table", "questions": "q.json"}, "blind": True, "tables": {"main": {}}}
    save_json(tmp_path / "q.json", records)
    plan = studies.run_study(studies.create_config(tmp_path, tmp_path, overrides | {"objective": "bce"}))
    predictions = studies.get_only_run(plan).predictions.path
    expected = studies.read_scores(plan.study_directory.path).query("split == 'test'").overall.item()
    assert evaluate_files(predictions, [tmp_path / "q.json"])["overall"] == expected
    with pytest.raises(UserError, match=r"does not match|the image"):
        evaluate_files(predictions, [save_json(tmp_path / "reversed.json", records[::-1])])


def test_llava_merged_pope_answers_are_rejected_for_random_subset(real_data):
    files = real_data / "pope/llava-v1.5-13b.jsonl.gz", [real_data / "pope/august-2023/coco_pope_random.json.gz"]
    with pytest.raises(UserError, match="other questions under the same ids"):
        evaluate_files(*files)
