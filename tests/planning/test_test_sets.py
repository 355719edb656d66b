"""Scoring without retraining: named test sets, external models, and the best candidate of a sweep."""

import gzip
import json
import os
import shutil
import signal
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from vqaflow import api
from vqaflow.data.file_names import get_annotation_file_names
from vqaflow.data.ids import match_id_format
from vqaflow.data.splits import read_question_id_file
from vqaflow.errors import UserError
from vqaflow.evaluation import pretrained
from vqaflow.features.store import FeatureStore
from vqaflow.io.parquet import read_table

from tests.support import studies

PRODUCT_COUNTS = {"page": 1, "tabulate": 1}
SWEEP_TABLE = {
    "rows": [{"label": "best", "select": {"training.learning_rate": [1e-6, 3e-3, 3e-2]}}],
    "metrics": "overall",
}
SWEEP_OVERRIDES = {"split.validation": 0.2, "objective": "bce", "blind": True, "seeds": [0, 1]}


@pytest.fixture(scope="module")
def finished_study(scene_files, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    studies.run_study(studies.create_config(shutil.copytree(scene_files, directory / "data"), directory / "results"))
    return directory


@pytest.fixture
def create_config(finished_study, tmp_path):
    """Return a function that creates a config whose data and results are a copy of the finished ones."""
    shutil.copytree(finished_study, tmp_path, dirs_exist_ok=True, symlinks=True)

    def create(table, overrides=None):
        overrides = {"tables": {"main": table}} | (overrides or {})
        return studies.create_config(tmp_path / "data", tmp_path / "results", overrides)

    return create


@pytest.fixture
def answers(finished_study):
    """Return the finished runs' answers on their test split."""
    return api.load_answers(finished_study / "results/tiny", "test")


def compute_main_table(config):
    """Compute the results of `config`, and return its main table as a DataFrame and as Markdown."""
    directory = studies.run_study(config).study_directory.path / "tables"
    return pd.read_csv(directory / "main.csv"), (directory / "main.md").read_text()


def test_id_list_trains_nothing_and_scores_like_manual_filtering(create_config, answers, tmp_path):
    ids = answers.question_id.unique()[::3]
    (tmp_path / "data/ids.json").write_text(json.dumps(list(map(int, ids))))
    tests = {"some": {"ids": "ids.json"}, "rest": {"without": "ids.json"}}
    config = create_config({"rows": {"gamma": [0, 2]}, "columns": {"scored_on": ["some", "rest"]}}, {"tests": tests})
    assert Counter(studies.list_pending_rules(config)) == {"subset": 2, "score": 4, **PRODUCT_COUNTS}
    table, text = compute_main_table(config)
    for name, rows in {"some": answers.question_id.isin(ids), "rest": ~answers.question_id.isin(ids)}.items():
        expected = 100 * answers[rows].groupby("gamma").score.mean().to_numpy()
        assert table[f"{name} overall"].tolist() == pytest.approx(expected, abs=1e-4)
        assert table[f"{name} overall gain"][1] == pytest.approx(expected[1] - expected[0], abs=1e-4)
    assert f"some has {len(ids)} questions" in text
    scores = studies.read_scores(tmp_path / "results/tiny").set_index(["split", "gamma"]).overall
    assert table["some overall gain in-domain"][1] == pytest.approx(
        scores["holdout", 2] - scores["holdout", 0], abs=1e-3
    )
    assert scores["some"].tolist() == table["some overall"].tolist()


def test_id_outside_test_split_is_rejected(create_config, tmp_path):
    (tmp_path / "data/ids.txt").write_text("1000\n")
    with pytest.raises(UserError, match=r"1 of the 1 ids in .*ids.txt are no test questions: 1000"):
        studies.run_study(create_config({"scored_on": "some"}, {"tests.some.ids": "ids.txt"}))


@pytest.mark.parametrize(
    "text",
    ["[12, 34]", '["12", "034"]', '{"12": "other", "34": "number"}', "12\r\n\r\n34\r\n", "Question ID,x\n12,a\n34.0,b"],
)
def test_id_file_is_read_in_common_formats(tmp_path, text):
    (tmp_path / "ids.txt").write_text(text, "utf-8-sig")
    assert match_id_format(read_question_id_file(tmp_path / "ids.txt"), stored_ids=["12", "34"]) == ["12", "34"]


def test_separate_question_files_get_same_answers_and_extract_only_their_images(create_config, answers, tmp_path):
    run_answers = answers[answers.gamma == 2].head(30)
    with zipfile.ZipFile(tmp_path / "data/val2014.zip") as archive:
        names = {name[-16:-4].lstrip("0"): name for name in archive.namelist()}
        (tmp_path / "data/new").mkdir()
        for image in run_answers.image_id.unique():
            (tmp_path / f"data/new/x{image}.jpg").write_bytes(archive.read(names[image]))
    for name, images in {"old": run_answers.image_id, "new": "x" + run_answers.image_id}.items():
        questions = pd.DataFrame({"image": images, "question": run_answers.question, "answer": run_answers.truth})
        questions.to_csv(tmp_path / f"data/{name}.csv", index=False)
    tests = {"old": {"questions": "old.csv"}, "new": {"questions": "new.csv", "photos": "new"}}
    config = create_config({"columns": {"scored_on": ["old", "new"]}}, {"tests": tests})
    rule_counts = Counter(studies.list_pending_rules(config))
    assert (rule_counts["train"], rule_counts["extract"], rule_counts["predict"]) == (0, 1, 2)
    plan = studies.run_study(config)
    sizes = [len(FeatureStore(path).image_ids) for path in plan.store.directory.glob("features/*/features.h5")]
    assert sorted(sizes) == [run_answers.image_id.nunique(), 90]
    for name in tests:
        assert api.load_answers(plan.study_directory.path, name).answer.tolist() == run_answers.answer.tolist()


def test_prediction_file_is_normalised_marked_and_paired_with_baseline(create_config, answers, tmp_path):
    run_answers = answers[answers.gamma == 0]
    for name, is_correct in {"good": run_answers.index % 4 > 0, "poor": run_answers.index % 4 > 1}.items():
        predictions = run_answers.assign(answer=np.where(is_correct, run_answers.truth.str.capitalize() + ".", "?"))
        shuffled = predictions[["question_id", "answer"]].sample(frac=1, random_state=0)
        shuffled.to_csv(tmp_path / f"data/{name}.csv", index=False)
    rows = [{"label": name, "predictions": f"{name}.csv"} for name in ("good", "poor")] + [{"label": "ours"}]
    config = create_config({"rows": rows, "baseline": "poor", "metrics": "overall"})
    assert Counter(studies.list_pending_rules(config)) == {"subset": 1, "score": 2, **PRODUCT_COUNTS}
    table, text = compute_main_table(config)
    assert table.overall[:2].tolist() == pytest.approx([75, 50], abs=1.5)
    assert table["overall gain"][[0, 2]].tolist() == pytest.approx((table.overall - table.overall[1])[[0, 2]], abs=1e-3)
    assert table["overall gain low"].notna().tolist() == [True, False, False]  # one seed has no interval
    assert f"**{table.overall[0]:.2f}§**" in text
    assert "may have seen these questions" in text

    files = [tmp_path / f"data/{name}.csv" for name in ("good", "poor")]
    annotations = tmp_path / "data" / get_annotation_file_names("val")[0]
    arguments = ["evaluate", files[0], "--against", files[1], "--annotations", annotations, "--json"]
    gain = json.loads(studies.run_command("vqaflow", *arguments, cwd=tmp_path).stdout)["gain"]["overall"]
    table_gain = [table[f"overall gain{part}"][0] for part in ("", " low", " high")]
    assert list(gain.values()) == pytest.approx(table_gain, abs=0.006)


def test_prediction_file_with_missing_question_is_rejected(create_config, answers, tmp_path):
    answers[answers.gamma == 0][["question_id", "answer"]][1:].to_csv(tmp_path / "data/few.csv", index=False)
    message = f"few.csv does not match the test set. Missing question ids: {answers.question_id[0]}"
    with pytest.raises(UserError, match=message):
        studies.run_study(create_config({"rows": [{"predictions": "few.csv"}]}))


def test_question_type_table_has_counts_and_accuracy_of_each_method(create_config, answers):
    table, _ = compute_main_table(create_config({"kind": "question_types", "rows": {"gamma": [0, 2]}}))
    table = table.set_index("question_type")
    for gamma, rows in answers.groupby("gamma"):
        by_type = rows.groupby("question_type").score
        assert table[f"γ = {gamma:g}"].drop("All").to_dict() == pytest.approx(
            (100 * by_type.mean()).to_dict(), abs=1e-3
        )
    assert table.questions.to_dict() == by_type.size().to_dict() | {"All": len(rows)}


def test_numbered_predictions_match_questions_after_sorting(create_config, tmp_path):
    (tmp_path / "data/q.csv").write_text("image,question,answer\nb.png,Is it red?,no\na.png,Is it red?,yes\n")
    config = create_config({"scored_on": "own", "rows": [{"predictions": "p.csv"}]}, {"tests.own.questions": "q.csv"})
    prediction_path = tmp_path / "data/p.csv"
    prediction_path.write_text("question_id,image_id,question,prediction\n1,a,Is it red?,yes\n2,b,Is it red?,no\n")
    assert compute_main_table(config)[0].overall[0] == 100
    prediction_path.write_text("question_id,image_id,prediction\n1,a,yes\n2,b,no\n")
    assert compute_main_table(config)[0].overall[0] == 100


@pytest.mark.parametrize("text", ['{"question_ids": [1, 3]}', '{"1": true, "2": false, "3": true}'])
def test_id_file_may_be_wrapped_list_or_boolean_map(tmp_path, text):
    (tmp_path / "ids.json").write_text(text)
    assert read_question_id_file(tmp_path / "ids.json") == ["1", "3"]


def test_text_before_json_list_is_rejected(tmp_path):
    (tmp_path / "ids.json").write_text("// exported\n[1, 2, 3]")
    with pytest.raises(UserError, match="text before its JSON"):
        read_question_id_file(tmp_path / "ids.json")


def test_sweep_selection_gets_notes_of_its_test_set(create_config):
    rows = [{"label": "one"}, *SWEEP_TABLE["rows"]]
    _, text = compute_main_table(
        create_config({"rows": rows, "scored_on": "tail"}, SWEEP_OVERRIDES | {"tests.tail.kind": "tail", "seeds": 0})
    )
    assert "in the order of the cells" not in text
    assert "occur in train too" not in text


def test_test_labels_do_not_affect_sweep_selection(create_config, tmp_path):
    table, text = compute_main_table(create_config(SWEEP_TABLE, SWEEP_OVERRIDES))
    scores = studies.read_scores(tmp_path / "results/tiny")
    means = scores[scores.split == "validation"].groupby("training.learning_rate").overall.mean()
    assert table.chosen[0].endswith(f"= {means.idxmax():g}")
    assert means.nunique() > 1
    test_scores = scores[scores.split == "test"]
    assert list(test_scores["training.learning_rate"]) == [means.idxmax()] * 2
    assert test_scores.overall.mean() == pytest.approx(table.overall[0], abs=1e-3)
    assert set(api.load_answers(tmp_path / "results/tiny", "test").run) == set(test_scores.run)
    assert "test scores of the other candidates are not shown" in text

    # Replace the test labels with the answers of the worst candidate.
    worst_table = {"set": {"training.learning_rate": float(means.idxmin())}, "seeds": 0}
    plan = studies.run_study(create_config(worst_table, SWEEP_OVERRIDES))
    worst_answers = api.load_answers(plan.study_directory.path, "test").set_index("question_id").answer
    archive, member = get_annotation_file_names("val")
    with zipfile.ZipFile(tmp_path / "data" / archive) as file:
        content = json.loads(file.read(member))
    for record in content["annotations"]:
        record["multiple_choice_answer"] = answer = worst_answers[str(record["question_id"])]
        record["answers"] = [{"answer": answer}] * 10
    with zipfile.ZipFile(tmp_path / "data" / archive, "w") as file:
        file.writestr(member, json.dumps(content))
    assert compute_main_table(create_config(worst_table, SWEEP_OVERRIDES))[0].overall[0] == 100
    new_table, _ = compute_main_table(create_config(SWEEP_TABLE, SWEEP_OVERRIDES))
    assert new_table.chosen[0] == table.chosen[0]
    assert new_table.overall[0] not in (100, table.overall[0])


def test_validation_split_is_shifted_and_leaves_test_split_unchanged(tmp_path):
    def compute_splits(fraction):
        overrides = {"data": {"source": "scenes", "images": 1500}, "split.validation": fraction, "tables": {"main": {}}}
        plan = studies.Plan(studies.create_config(tmp_path, tmp_path, overrides))
        run = studies.get_only_run(plan)
        split = run.dataset.plan_split(run.config.settings)
        studies.compute_results(plan, plan.store_state.list_pending_results([plan.graph[split]]))
        questions = read_table(run.dataset.questions.table).to_pandas()
        return questions.assign(split_name=read_table(split.table)["split"].to_numpy())

    default, with_validation = compute_splits(0), compute_splits(0.15)
    assert (default.split_name == "test").equals(with_validation.split_name == "test")
    assert 0.1 < (with_validation.split_name == "validation").sum() / (with_validation.split_name != "test").sum() < 0.3
    pairs = with_validation.set_index("split_name")[["question_type", "answer"]]
    train_pairs, validation_pairs = (set(map(tuple, pairs.loc[name].to_numpy())) for name in ("train", "validation"))
    assert not train_pairs & validation_pairs


@pytest.mark.parametrize(
    ("table", "overrides", "message"),
    [
        (SWEEP_TABLE, {}, "Set split.validation"),
        (SWEEP_TABLE, {"split.validation": 0.1, "answers.kind": "customary"}, "counted with the test labels"),
        ({"rows": [{"select": {"split.seed": [0, 1]}}]}, {"split.validation": 0.1}, "same questions"),
        ({"scored_on": "tial"}, {"tests.tail.kind": "tail"}, "Did you mean tail"),
        ({"rows": [{"scored_on": "test"}], "columns": [{"scored_on": "holdout"}]}, {}, "Keep one of the two"),
        ({"scored_on": "holdout", "rows": [{"pretrained": "a/b"}]}, {}, "no holdout split"),
        (
            {"rows": [{"label": "a"}, {"label": "b", "scored_on": "tail"}], "baseline": "a"},
            {"tests.tail.kind": "tail"},
            "other test questions",
        ),
        ({}, {"tests.holdout.kind": "tail"}, "name of a split"),
    ],
)
def test_misleading_sweep_or_test_set_config_is_rejected_at_planning(scene_files, tmp_path, table, overrides, message):
    with pytest.raises(UserError, match=message):
        studies.Plan(studies.create_config(scene_files, tmp_path, {"tables": {"main": table}} | overrides))


def test_tail_rule_reproduces_gqa_ood_labels_and_llava_scores(real_data, tmp_path):
    files = {name: f"ood_testdev_{name}.json.gz" for name in ("head", "tail")}
    tests = {
        name: {"questions": list(files.values()), "columns": {"question_type": "groups.local"}, "kind": name}
        for name in files
    }
    table = {"rows": [{"predictions": "llava-1.5-13b-gqa-testdev.jsonl.gz"}], "columns": {"scored_on": list(files)}}
    config = studies.create_config(real_data / "benchmarks", tmp_path, {"tests": tests, "tables": {"main": table}})
    assert set(studies.list_pending_rules(config)) == {"read", "subset", "score", *PRODUCT_COUNTS}
    scores, _ = compute_main_table(config)
    assert [round(scores[f"{name} overall"][0], 2) for name in files] == [61.74, 54.00]
    for name, file in files.items():
        labelled = {
            key.lstrip("0") for key in json.loads(gzip.decompress((real_data / "benchmarks" / file).read_bytes()))
        }
        assert set(api.load_answers(tmp_path / "tiny", name).question_id) == labelled


def test_prior_on_vqa_cp_v1_equals_published_accuracy(real_data, tmp_path):
    files = {part: f"{part}.jsonl.gz" for part in ("train", "test")}
    overrides = {
        "data": {"source": "table", "questions": files},
        "blind": True,
        "answers.min_count": 9,
        "split.holdout": 0,
        "controls.enabled": True,
    }
    plan = studies.Plan(studies.create_config(real_data / "vqa-cp-v1", tmp_path, overrides))
    (priors,) = plan.layouts.tables["controls"].priors
    studies.compute_results(plan, plan.store_state.list_pending_results([plan.graph[priors.usual]]))
    accuracy = json.loads(priors.usual.summary.read_text())["splits"]["test"]["accuracy"]
    by_type = [accuracy["per_answer_type"][name] for name in ("yes/no", "number", "other")]
    assert [accuracy["overall"], *by_type] == pytest.approx([8.39, 14.70, 8.34, 2.14], abs=0.01)


def test_pretrained_model_resumes_with_identical_answers(scene_files, tmp_path, monkeypatch):
    batch_sizes, stop_after = [], [3]

    class FakeModel:
        dtype = torch.float32

        def __init__(self, *_):
            pass

        def count_tokens(self, questions):
            return [len(question.split()) for question in questions]

        def __call__(self, images, questions):
            batch_sizes.append(len(questions))
            if len(batch_sizes) in stop_after:
                os.kill(os.getpid(), signal.SIGTERM)
            return [f"{question} {hash(image.tobytes())}" for image, question in zip(images, questions, strict=True)]

    def predict_answers(results_name):
        rows = [{"pretrained": str(scene_files / "hints.json")}]
        plan = studies.Plan(
            studies.create_config(scene_files, tmp_path / results_name, {"tables": {"main": {"rows": rows}}})
        )
        (prediction,) = (result for result in plan.list_pending_results() if result.stage.is_expensive)
        studies.compute_results(plan, plan.store_state.list_pending_results([prediction]))
        return read_table(prediction.directory.table)

    monkeypatch.setattr(pretrained, "PretrainedVqaModel", FakeModel)
    with pytest.raises(UserError, match="Stopped, and saved"):
        predict_answers("resumed")
    resumed = predict_answers("resumed")
    assert sum(batch_sizes) == 2 * len(resumed)  # each question once with its image and once with a shuffled one
    assert resumed.equals(predict_answers("uninterrupted"))
