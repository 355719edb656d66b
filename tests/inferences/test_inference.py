"""Inference rules: which jobs they rerun, which data they can read, and their use by every prediction interface."""

import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from vqaflow import api
from vqaflow.batches.dataset import Dataset
from vqaflow.batches.regions import RegionSource
from vqaflow.data.file_names import get_question_file_names
from vqaflow.data.questions import read_question_table
from vqaflow.errors import UserError
from vqaflow.features.images import ImageCollection
from vqaflow.inferences.prior_adaptation import fit_log_weights
from vqaflow.io.parquet import read_table
from vqaflow.objectives.question_types import infer_question_prefixes, match_longest_prefix
from vqaflow.training.trained_model import TrainedModel

from tests.support import studies

SPY_RULE_SOURCE = """
from vqaflow.inferences.base import BaseInference
from vqaflow.options import InferenceSettings

class Settings(InferenceSettings):
    transductive = True
    needs_objective = True

class Inference(BaseInference):
    def __init__(self, settings, known):
        super().__init__(settings, known)
        assert known.objective.branch

    def adapt(self, model, questions):
        assert not any(batch.targets.scores.any() or batch.targets.labels.any() for batch in questions.batches())
        assert not hasattr(self, "adapted") and not hasattr(model, "adapted")
        self.adapted = model.adapted = True
        print("adapted to", len(questions))
"""


def create_table(*rows, **table_settings):
    return {"tables": {"main": {"rows": list(rows), **table_settings}}}


@pytest.fixture(scope="module")
def run_study(scene_files, tmp_path_factory):
    """Return a function that runs a study with `overrides`, reusing the results of the default study."""
    results_directory = tmp_path_factory.mktemp("rules")
    studies.run_study(studies.create_config(scene_files, results_directory))
    return lambda overrides: studies.run_study(studies.create_config(scene_files, results_directory, overrides))


def read_predictions(plan):
    return read_table(studies.get_only_run(plan).predictions.table).to_pandas()


@pytest.mark.slow
def test_sweep_of_rule_setting_reruns_only_prediction_and_reports_gain(checkout):
    key = "inferences.logit_adjustment.strength"
    rows = [{"gamma": 0, "inference": "logit_adjustment", key: strength} for strength in (0, 2)]
    checkout.write_config(create_table({"gamma": 0}, *rows))
    assert [rule for rule in checkout.run_snakemake() if rule in ("train", "predict")] == ["predict"] * 2
    gains = pd.read_csv(checkout.study_directory / "tables/main.csv")["overall gain"]
    assert gains[1] == 0
    assert gains[2] != 0
    assert checkout.run_snakemake() == []
    assert (checkout.study_directory / f"runs/updn-cross_entropy-logit_adjustment-s0-{key}=2").exists()


@pytest.mark.parametrize(
    "row",
    [
        {"gamma": 0, "inference": "logit_adjustment", "inferences.logit_adjustment.strength": 3},
        {"objective": "cf_vqa", "objectives.cf_vqa.hidden": 8},
        {"objective": "adavqa", "inference": "logit_adjustment"},
    ],
    ids=str,
)
def test_copied_run_reproduces_workflow_predictions(run_study, tmp_path, row):
    plan = run_study(create_table(row) | {"training.precision": "float32"})
    planned_run, predictions = studies.get_only_run(plan), read_predictions(plan)
    questions = read_question_table(planned_run.dataset.questions).to_pandas()
    questions = questions.set_index("question_id").loc[predictions.question_id]
    collection = ImageCollection([file.path for file in planned_run.dataset.images])
    image_by_id = {image_id: collection.load_image(image_id) for image_id in set(questions.image_id)}
    images = [image_by_id[image_id] for image_id in questions.image_id]
    (run_directory,) = set(api.load_scores(plan.study_directory.path).run)
    copied_run = api.Run(shutil.copytree(run_directory, tmp_path / "copy"))
    answers = copied_run.predict(images, questions.question).answer
    answers_without_rule = api.Run(planned_run.training_directory.path).predict(images, questions.question).answer
    assert list(answers) == list(predictions.answer) != list(answers_without_rule)
    assert copied_run.ask(images[0], questions.question.iloc[0]).answers[0][0] == answers[0]


def test_transductive_rule_is_marked_in_tables_and_rejected_by_ask(run_study):
    rows = {"gamma": 0}, {"label": "Adapted", "gamma": 0, "inference": "prior_adaptation"}
    plan = run_study(create_table(*rows) | {"controls.enabled": True, "controls.twin_models": []})
    main, controls = ((plan.study_directory.path / f"tables/{name}.md").read_text() for name in ("main", "controls"))
    assert [line.count("¶") > 0 for line in main.splitlines() if line.startswith("|")][-2:] == [False, True]
    assert "¶ Transductive" in main
    assert "Adapted, transductive" in controls
    main_csv = pd.read_csv(plan.study_directory.path / "tables/main.csv")
    assert list(main_csv["overall transductive"].notna()) == [False, True]
    assert set(api.load_answers(plan.study_directory.path).inference) == {"argmax", "prior_adaptation"}
    scores = api.load_scores(plan.study_directory.path)
    with pytest.raises(UserError, match="learns from a whole set of questions"):
        api.Run(scores[scores.transductive].run.iloc[0]).ask(Image.new("RGB", (9, 9)), "How many?")


def test_prior_adaptation_preserves_predictions_of_blind_model(run_study):
    baseline, adapted = (
        read_predictions(run_study(create_table({"gamma": 0, "blind": True, "inference": name})))
        for name in ("argmax", "prior_adaptation")
    )
    assert list(adapted.answer) == list(baseline.answer)


@pytest.mark.parametrize("confidence", [1, 0.3])
@pytest.mark.parametrize(("test_prior", "expected"), [(0.8, np.log(16)), (0.2, 0)])
def test_fit_log_weights_recovers_prior_shift_at_any_calibration(confidence, test_prior, expected):
    rng = np.random.default_rng(0)

    def sample_outputs(prior, shape):
        answers = np.eye(2)[(rng.random(shape) < prior).astype(int)]
        logits = np.log([0.8, 0.2]) + confidence * rng.normal(answers @ [-1, 1])[..., None] * [-1, 1]
        return torch.from_numpy(logits).softmax(-1), torch.from_numpy(answers)

    test_outputs, _ = sample_outputs(test_prior, 4000)
    log_weights = fit_log_weights(test_outputs, *sample_outputs(0.2, (12, 4000)), training_count=48_000, penalty=0.1)
    assert (log_weights[1] - log_weights[0]).item() == pytest.approx(expected, abs=0.25)


def test_shuffled_image_control_also_shuffles_training_images(run_study):
    planned_run = studies.get_only_run(run_study(create_table({"gamma": 0, "inference": "prior_adaptation"})))
    model = TrainedModel(planned_run.inference_directory, torch.device("cpu"))
    region_source = RegionSource.from_directory(planned_run.features, model.device)
    dataset = Dataset(read_table(planned_run.examples.table), region_source, torch.float32, None)
    train_rows, test_rows = dataset.find_split_rows("train"), dataset.find_split_rows("test")

    def load_examples(shuffle_images):
        questions = model.inference_rule.build_unlabelled_questions(dataset, test_rows, region_source, shuffle_images)
        return questions._load_training_examples()

    original, shuffled = load_examples(shuffle_images=False), load_examples(shuffle_images=True)
    assert list(original.image_indices) == list(dataset.image_indices[train_rows]) != list(shuffled.image_indices)
    assert sorted(original.image_indices) == sorted(shuffled.image_indices)
    labels = original.targets[0]
    assert (labels == dataset.labels[train_rows, : labels.shape[1]]).all()


def test_user_defined_rule_adapts_to_each_split_separately_without_labels(run_study, tmp_path, capsys):
    (tmp_path / "spy.py").write_text(SPY_RULE_SOURCE)
    plan = run_study(create_table({"inference": "spy"}) | {"inferences.spy.file": str(tmp_path / "spy.py")})
    sizes = {int(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("adapted")}
    assert sizes == set(read_predictions(plan).split.value_counts())
    with pytest.raises(UserError, match=r"needs to execute .*inference\.py"):
        api.Run(studies.get_only_run(plan).inference_directory.path)


def test_hook_without_matching_settings_flag_is_rejected(run_study, tmp_path):
    (tmp_path / "spy.py").write_text(SPY_RULE_SOURCE.replace("transductive = True", ""))
    with pytest.raises(UserError, match="transductive = True"):
        run_study(create_table({"inference": "spy"}) | {"inferences.spy.file": str(tmp_path / "spy.py")})
    source = (studies.REPOSITORY_ROOT / "examples/logit_adjustment.py").read_text()
    (tmp_path / "loss.py").write_text(f"{source}\n    def answer_logits(self, output, batch):\n        return 0\n")
    with pytest.raises(UserError, match="has_own_logits = True"):
        run_study(create_table({"objective": "mine"}) | {"objectives.mine.file": str(tmp_path / "loss.py")})


def test_rule_applies_to_other_test_sets_and_submissions(scene_files, tmp_path):
    data_dir = shutil.copytree(scene_files, tmp_path / "data")
    shutil.copy(data_dir / "val2014.zip", data_dir / "test2015.zip")
    with zipfile.ZipFile(data_dir / get_question_file_names("val")[0]) as archive:
        (data_dir / get_question_file_names("test")[1]).write_bytes(archive.read(get_question_file_names("val")[1]))
    rule = {"gamma": 0, "inference": "prior_adaptation"}
    test_set = {"questions": "v2_Questions_Val_mscoco.zip", "annotations": "v2_Annotations_Val_mscoco.zip"}
    overrides = create_table(rule, columns={"scored_on": ["test", "other"]})
    overrides |= {"tests": {"other": test_set}, "submissions": {"test": {"set": rule}}}
    plan = studies.run_study(studies.create_config(data_dir, tmp_path, overrides))
    scores = api.load_scores(plan.study_directory.path).set_index("split").overall
    assert scores["other"] == scores["test"]
    submitted = json.loads((plan.study_directory.path / "submissions/test.json").read_text())
    assert [entry["answer"] for entry in submitted] == list(read_predictions(plan).query("split == 'test'").answer)


def test_prefixes_are_used_only_if_they_determine_training_types():
    names, words = ["is", "is the", "none of them"], np.array([[2, 9, 0], [2, 8, 7], [2, 3, 5], [6, 0, 0], [7, 7, 7]])
    prefixes, default_type = infer_question_prefixes(names, np.array([0, 0, 1, 2, 2]), words)
    assert (prefixes, default_type) == ([[2], [2, 3], []], 2)
    assert match_longest_prefix(np.array([[2, 3, 9], [2, 4, 0], [3, 2, 0]]), prefixes).tolist() == [1, 0, -1]
    assert infer_question_prefixes(["organ", "plane"], np.array([0, 1, 0, 1, 1]), words)[1] is None


@pytest.mark.slow
def test_try_command_stops_at_breakpoint_in_user_code(checkout):
    source = (studies.REPOSITORY_ROOT / "examples/rare_first.py").read_text()
    (checkout.directory / "mine.py").write_text(source)
    checkout.write_config(create_table({"inference": "mine"}) | {"inferences.mine.file": "mine.py"})
    addresses, line = checkout.list_stored_addresses(), source[: source.index("best = ")].count("\n") + 1
    commands = f"break mine.py:{line}\ncontinue\np 'answers', logits.dim()\nclear 1\ncontinue\nquit\n"
    output = checkout.run_command("python", "-m", "pdb", "-m", "vqaflow", "try", input=commands).output
    assert "('answers', 2)" in output
    assert "Trained, saved, loaded and scored" in output
    assert checkout.list_stored_addresses() == addresses
