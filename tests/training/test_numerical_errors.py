"""Numbers that a researcher could publish by mistake: each must be correct, or must not be reported."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from vqaflow.errors import UserError
from vqaflow.io.parquet import read_table
from vqaflow.io.tensors import load_tensors
from vqaflow.training.trained_model import TrainedModel

from tests.support import studies

ONE_RUN = {"tables": {"main": {}}}
USER_OBJECTIVE_TEMPLATE = """
from vqaflow.objectives import cross_entropy
from vqaflow.options import ObjectiveSettings as Settings


class Objective(cross_entropy.Objective):
    step_count = 0

    def forward(self, model, batch):
        self.step_count += 1
        return super().forward(model, batch) | {extra_terms}
"""
USER_MODEL_TEMPLATE = """
from torch import nn
from vqaflow.models.batch import Output
from vqaflow.models.layers import WordEmbedding
from vqaflow.options import ModelSettings


class Settings(ModelSettings):
    {settings}


class Model(nn.Module):
    def __init__(self, settings, sizes):
        super().__init__()
        self.question_width = self.joint_width = sizes.word_width
        self.words = WordEmbedding(sizes)
        self.regions = nn.Linear(sizes.region_width, sizes.word_width)
        self.classifier = nn.Linear(sizes.word_width, sizes.answers)
        self.tied_classifier = nn.Linear(sizes.word_width, sizes.answers)
        self.tied_classifier.weight = self.classifier.weight

    def forward(self, batch):
        questions, regions = batch.questions, batch.regions
        question = questions.layout.sum(self.words(questions.words))
        joint = question * regions.layout.sum(regions.per_question(self.regions(regions.features)))
        return Output(self.classifier(joint) * {logit_scale}, question, joint)
"""


@pytest.fixture
def run_study(scene_files, tmp_path):
    """Return a function that runs the tiny study with the given overrides, and returns the study directory."""

    def run(overrides):
        return studies.run_study(studies.create_config(scene_files, tmp_path, overrides)).study_directory.path

    return run


def read_csv_table(study_directory, name="main"):
    return pd.read_csv(study_directory / f"tables/{name}.csv")


def read_markdown_table(study_directory, name="main"):
    return (study_directory / f"tables/{name}.md").read_text()


def read_overall_controls(study_directory):
    return read_csv_table(study_directory, "controls").query("answer_type == 'Overall'")


def read_question_splits(results_directory):
    return read_table(next(results_directory.glob("store/split/*/split.parquet"))).to_pandas().split


def write_user_objective(directory, extra_terms="{}"):
    """Write a cross-entropy objective with `extra_terms` to `directory`, and return the overrides that select it."""
    (directory / "custom.py").write_text(USER_OBJECTIVE_TEMPLATE.format(extra_terms=extra_terms))
    return {"objective": "custom", "objectives.custom.file": str(directory / "custom.py")}


def write_user_model(directory, settings="pass", logit_scale="1"):
    """Write a model with tied weights and no attention to `directory`, and return the overrides that select it."""
    (directory / "custom.py").write_text(USER_MODEL_TEMPLATE.format(settings=settings, logit_scale=logit_scale))
    return {"model": "custom", "models.custom.file": str(directory / "custom.py")}


def write_user_data(directory, **columns):
    """Write a question table with `columns` to `directory`, and return the overrides of a blind study on it."""
    pd.DataFrame(columns).assign(image=1).to_json(directory / "q.jsonl", orient="records", lines=True)
    return {"data": {"source": "table", "questions": str(directory / "q.jsonl")}, "blind": True}


def test_gain_is_relative_to_baseline_with_same_warm_up(run_study):
    rows = {"objectives.warm_up.training.epochs": [1, 12], "gamma": [0, 2]}
    overrides = {"blind": True, "training.learning_rate": 0.02, "tables": {"main": {"rows": rows}}}
    table = read_csv_table(run_study(overrides))
    short_baseline, _, long_baseline, long_method = table.overall
    assert abs(long_baseline - short_baseline) > 1
    assert table["overall gain"][3] == pytest.approx(long_method - long_baseline, abs=1e-3)


@pytest.mark.parametrize("after", [None, "cross_entropy"])
def test_user_objective_equal_to_baseline_has_zero_gain(run_study, tmp_path, after):
    """The objective's row trains for fewer or more epochs than the first row, which is therefore not its baseline."""
    overrides = write_user_objective(tmp_path) | {"objectives.custom.after": after, "training.learning_rate": 0.02}
    rows = [{"objective": "cross_entropy"}, {}]
    table = read_csv_table(run_study(overrides | {"seeds": [0, 1], "tables": {"main": {"rows": rows}}}))
    assert table.overall[0] != table.overall[1] or not after
    assert table.loc[1, ["overall gain", "overall gain low", "overall gain high"]].tolist() == [0, 0, 0]


def test_table_with_explicit_baseline_shows_epoch_counts(run_study):
    rows = [{"label": "Baseline", "objective": "bce"}, {"label": "Method"}]
    table = read_csv_table(run_study({"blind": True, "tables": {"main": {"rows": rows, "baseline": "Baseline"}}}))
    assert (table.epochs.tolist(), table.baseline[1]) == ([2, 4], "Baseline")
    assert table["overall gain"][1] == pytest.approx(table.overall.diff()[1], abs=1e-3)


def test_gain_is_reported_with_shuffled_image_and_in_domain_gains(scene_files, tmp_path):
    overrides = {"controls.enabled": True, "training.learning_rate": 0.02}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides))
    directory = plan.study_directory.path
    method_row, controls = read_csv_table(directory).iloc[1], read_overall_controls(directory)
    gains = controls[["test", "holdout", "shuffled"]].diff().iloc[1]
    assert method_row["overall gain beyond shuffled"] == pytest.approx(gains.test - gains.shuffled, abs=1e-3)
    assert method_row["overall gain in-domain"] == pytest.approx(gains.holdout, abs=1e-3)
    assert all(title in plan.format_summary() for title in ("| Needs the image |", "| In-domain |"))

    # With one seed, there is no confidence interval and no comparison with the blind run.
    assert "[" not in read_markdown_table(directory) + read_markdown_table(directory, "controls")
    assert not any("beyond blind" in name for name in controls.columns)


def test_test_prior_predicts_most_frequent_test_answer(run_study, tmp_path):
    answers = ["a"] * 8 + ["b"] * 2 + ["a"] * 3 + ["b"] * 7
    overrides = write_user_data(tmp_path, question="Which one?", answer=answers, split=["train"] * 10 + ["test"] * 10)
    scores = read_overall_controls(run_study(overrides | {"controls.enabled": True})).set_index("method").test
    assert (scores["Prior"], scores["Test prior (uses test labels)"]) == (30, 70)


def test_changing_priors_with_single_answers_keeps_each_type_answer_pair_in_both_splits(run_study, tmp_path):
    answers = np.random.default_rng(0).choice(list("abcd"), 600, p=[0.4, 0.3, 0.2, 0.1])
    overrides = write_user_data(tmp_path, question=["Which one?", "What is?", "Where is?"] * 200, answer=answers)
    directory = run_study(overrides | {"split.kind": "changing_priors"})
    counts = pd.crosstab([np.arange(600) % 3, answers], read_question_splits(tmp_path) == "test")
    assert counts.min(axis=None) > 0
    fractions = counts / counts.groupby(level=0).sum()
    assert ((fractions[True] - fractions[False]).abs().groupby(level=0).sum() / 2).min() > 0.3
    assert "allows at most 100.00 overall" in read_markdown_table(directory)


def test_maximum_accuracy_reflects_answer_vocabulary(run_study, tmp_path):
    splits = ["train"] * 6 + ["test"] * 4
    overrides = write_user_data(tmp_path, question="Which?", answer=list("ababab" + "abbc"), split=splits)
    assert "allows at most 75.00 overall" in read_markdown_table(run_study(overrides))


def test_question_with_nine_answers_does_not_change_metric_of_others(run_study, tmp_path):
    answers = [["a"] * 10] * 7 + [["c"] * 10] * 3 + [["a"] * 3 + ["b"] * 7] * 9 + [["b"] * 9]
    overrides = write_user_data(tmp_path, question="Which?", answers=answers, split=["train"] * 10 + ["test"] * 10)
    directory = run_study(overrides | {"controls.enabled": True})
    assert read_csv_table(directory, "controls").query("method == 'Prior'").test.iloc[0] == pytest.approx(81)
    assert "min(1" not in read_markdown_table(directory)


def test_train_val_split_of_user_data_does_not_train_on_test_questions(run_study, tmp_path):
    splits = ["train", "val", "test"] * 5
    overrides = write_user_data(tmp_path, question=[f"Is it {split}?" for split in splits], answer=splits, split=splits)
    directory = run_study(overrides | {"split": {"kind": "train_val", "holdout": 0}})
    assert "10 trained on and 5 scored" in read_markdown_table(directory)
    assert read_csv_table(directory).overall.tolist() == [0, 0]


def test_counts_and_table_notes_match_split(run_study, tmp_path):
    overrides = {"blind": True, "split.kind": "changing_priors", "tables": {"main": {}, "sizes": {"kind": "counts"}}}
    counts = read_csv_table(run_study(overrides), "sizes").set_index("count").loc["Questions"]
    assert counts.to_dict() == read_question_splits(tmp_path).value_counts().to_dict()

    overrides = write_user_data(tmp_path, question="A?", answer=list("aabb") * 3, split=["train", "test"] * 6)
    assert "Split: the data's own train and test" in read_markdown_table(run_study(overrides))

    pd.DataFrame({"image": range(10), "question": "A?", "answer": list("ab") * 5}).to_csv(tmp_path / "q.csv")
    overrides = {"data": {"source": "table", "questions": str(tmp_path / "q.csv")}, "blind": True}
    markdown = read_markdown_table(run_study(overrides))
    assert "a fifth of the images" in markdown
    assert "data's own" not in markdown


def test_model_with_nan_predictions_is_not_scored(run_study, tmp_path):
    with pytest.raises(UserError, match="NaN"):
        run_study(write_user_model(tmp_path, logit_scale="(1 if self.training else 1e999)"))
    assert not list(tmp_path.glob("store/score/*"))


def test_loss_term_counts_as_zero_on_steps_that_omit_it(run_study, tmp_path):
    extra_terms = '({"even_steps": batch.targets.scores.new_tensor(3.0)} if self.step_count % 2 == 0 else {})'
    run_study(write_user_objective(tmp_path, extra_terms) | ONE_RUN)
    history = json.loads(next(tmp_path.glob("store/train/*/run.json")).read_text())["history"]
    assert [epoch["losses"]["even_steps"] for epoch in history] == pytest.approx([1, 2])  # an epoch has three steps


def test_tied_weights_stay_tied_through_training_saving_and_loading(scene_files, tmp_path):
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, write_user_model(tmp_path) | ONE_RUN))
    assert read_csv_table(plan.study_directory.path).overall.notna().tolist() == [True]
    directory = studies.get_only_run(plan).training_directory
    warm_up_weights = load_tensors(plan.graph[directory].stage.earlier.model)[0]
    weights = load_tensors(directory.model)[0]
    # `tied_classifier` is not used in `forward`, so the second phase can update its weight only through the tie.
    assert not torch.equal(weights["tied_classifier.weight"], warm_up_weights["tied_classifier.weight"])
    assert torch.equal(weights["tied_classifier.weight"], weights["classifier.weight"])
    model = TrainedModel(directory, torch.device("cpu")).model
    assert model.tied_classifier.weight is model.classifier.weight
    assert torch.equal(model.classifier.weight, weights["classifier.weight"])


def test_ban_accepts_fewer_regions_than_its_counter_selects(run_study):
    assert read_csv_table(run_study({"model": "ban", "extractors.grid.cells": 2} | ONE_RUN)).overall[0] > 0


def test_planning_rejects_att_align_if_model_declares_no_attention(scene_files, tmp_path):
    overrides = write_user_model(tmp_path, settings="has_attention = False") | {"objective": "att_align"} | ONE_RUN
    with pytest.raises(UserError, match="custom has none"):
        studies.Plan(studies.create_config(scene_files, tmp_path, overrides))


def test_att_align_rejects_undeclared_missing_attention_at_first_step(scene_files, tmp_path):
    overrides = write_user_model(tmp_path) | {"objective": "att_align"} | ONE_RUN
    config = studies.create_config(scene_files, tmp_path, overrides)
    with pytest.raises(UserError, match="this model has none"):
        studies.run_study(config)
    (pending_phase,) = studies.list_pending_phases(config)  # planning succeeded, and the preceding phase is complete
    assert "att_align" in pending_phase
