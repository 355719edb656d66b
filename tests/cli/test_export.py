"""Exporting a study's split and answers, and predicting with its model outside the workflow."""

import json
import zipfile

import pandas as pd
import pytest
from vqaflow import api
from vqaflow.io.files import read_json
from vqaflow.io.parquet import read_table
from vqaflow.training import loop

from tests.support import studies

LP_FOCAL_RUN = "runs/updn-lp_focal-g2-s0"


def compute_split_table(config):
    """Return the questions of the study `config`, with the split of each in the column `split`."""
    plan = studies.Plan(config)
    run = next(iter(plan.run_planner.run_by_scores.values()))
    split = run.dataset.plan_split(run.config.settings)
    studies.compute_results(plan, plan.store_state.list_pending_results([plan.graph[split]]))
    questions = read_table(run.dataset.questions.table).drop_columns("part")
    return questions.append_column("split", read_table(split.table)["split"])


def test_exported_split_is_unchanged_when_imported(scene_files, tmp_path):
    results_directory = tmp_path / "results"
    config = studies.create_config(scene_files, results_directory, {"split.kind": "changing_priors", "blind": True})
    studies.write_config(tmp_path, config)
    export_command = ["vqaflow", "export", "split", "--out", "cp"]
    studies.run_command(*export_command, cwd=tmp_path)
    expected = compute_split_table(config)

    files = {key: {part: f"{part}_{key}.json" for part in ("train", "test")} for key in ("questions", "annotations")}
    from_files = {"data": {"source": "table", **files}, "blind": True}
    assert compute_split_table(studies.create_config(tmp_path / "cp", results_directory, from_files)).equals(expected)

    (tmp_path / "ids.json").write_text((tmp_path / "cp/test_questions.json").read_text())
    from_ids = {"split": {"kind": "listed", "test_ids": str(tmp_path / "ids.json")}, "blind": True}
    assert compute_split_table(studies.create_config(scene_files, results_directory, from_ids)).equals(expected)
    assert "exists" in studies.run_command(*export_command, cwd=tmp_path, check=False).output


@pytest.mark.slow
def test_exported_loaded_and_predicted_answers_are_equal(checkout, scene_files):
    run = checkout.study_directory / LP_FOCAL_RUN
    loaded = api.load_answers(checkout.study_directory, "test").query("gamma == 2")
    checkout.run_command("vqaflow", "export", "answers", run, "--out", "a.json")
    exported = json.loads((checkout.directory / "a.json").read_text())
    exported_pairs = [(str(record["question_id"]), record["answer"]) for record in exported]
    assert exported_pairs == list(zip(loaded.question_id, loaded.answer, strict=True))
    scores = studies.read_scores(checkout.study_directory).query("gamma == 2 and split == 'test'")
    assert 100 * loaded.score.mean() == pytest.approx(scores.overall.item(), abs=1e-4)

    questions, images = scene_files / "v2_Questions_Val_mscoco.zip", scene_files / "val2014.zip"
    checkout.run_command("vqaflow", "predict", run, questions, "--images", images, "--out", "b.json")
    assert json.loads((checkout.directory / "b.json").read_text()) == exported

    checkout.run_command("vqaflow", "export", "answer-list", "--out", "list.json")
    answer_list = json.loads((checkout.directory / "list.json").read_text())
    assert answer_list == api.Run(run).trained_model.answer_texts.to_pylist()


def test_predict_preserves_question_order_across_image_batches(finished_checkout, scene_files, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "IMAGE_BATCH_SIZE", 4)
    with zipfile.ZipFile(scene_files / "val2014.zip") as archive:
        archive.extractall(tmp_path)
    images = sorted(tmp_path.rglob("*.jpg"))[:10]
    questions = ["What color is the ball?"] * 10 + ["Is there a box?"] * 10
    shuffled = pd.DataFrame({"image": images * 2, "question": questions}).sample(frac=1, random_state=0)
    run = api.Run(finished_checkout.study_directory / LP_FOCAL_RUN)
    expected = [run.ask(image, question).answers[0] for image, question in shuffled.to_numpy()]
    predictions = run.predict(shuffled.image, shuffled.question)
    assert predictions.answer.tolist() == [answer for answer, _ in expected]
    assert predictions.probability.tolist() == pytest.approx([probability for _, probability in expected], rel=0.02)


def test_per_epoch_holdout_accuracy_changes_no_weight_and_matches_final_score(scene_files, tmp_path, monkeypatch):
    def train(name):
        """Return the weights, the hold-out accuracy of each epoch, and the final accuracy by split."""
        overrides = {"model": "updn_wide", "models.updn_wide.batch_norm": True, "training.learning_rate": 0.02}
        overrides |= {"blind": True, "tables": {"main": {}}}
        plan = studies.run_study(studies.create_config(scene_files, tmp_path / name, overrides))
        directory = studies.get_only_run(plan).training_directory
        history = [epoch.get("holdout") for epoch in read_json(directory.run_metadata)["history"]]
        scores = studies.read_scores(plan.study_directory.path).set_index("split").overall
        return directory.model.read_bytes(), history, scores

    weights, history, scores = train("evaluated")
    assert None not in history
    assert (len(history), history[-1]) == (4, pytest.approx(scores["holdout"], abs=1e-3))
    assert history[-1] > 0
    monkeypatch.setattr(loop, "compute_holdout_accuracy", lambda *_: None)
    unevaluated_weights, unevaluated_history, _ = train("unevaluated")
    assert unevaluated_history == [None] * 4
    assert unevaluated_weights == weights
