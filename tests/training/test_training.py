"""The training loop: reproducibility, resumption, sampling, device selection and saved state."""

import itertools
import os
import shutil
import signal
import threading

import numpy as np
import pytest
import torch
from vqaflow.data.vocabularies import UNKNOWN_TOKEN_ID
from vqaflow.errors import UserError
from vqaflow.gpu import devices
from vqaflow.io import tensors
from vqaflow.io.parquet import read_table
from vqaflow.training.run_metadata import read_run_metadata
from vqaflow.training.trainer import Trainer
from vqaflow.training.training_data import TrainingData

from tests.support import batches, studies

ONE_RUN = {"tables": {"main": {}}}


@pytest.fixture
def create_config(scene_files, tmp_path):
    """Return a function that creates the config of a study with one run."""

    def create(overrides=None, results="results"):
        return studies.create_config(scene_files, tmp_path / results, ONE_RUN | (overrides or {}))

    return create


def train_run(config):
    """Run the study of `config`, and return the directory of its only run."""
    return studies.get_only_run(studies.run_study(config)).training_directory


def train_and_read_weights(config):
    return train_run(config).model.read_bytes()


def train_and_read_history(config):
    return read_run_metadata(train_run(config))["history"]


def call_before_step(monkeypatch, step_number, callback):
    step_numbers, train_batch = itertools.count(1), Trainer.train_batch

    def train_batch_with_callback(self, *arguments):
        if next(step_numbers) == step_number:
            callback()
        return train_batch(self, *arguments)

    monkeypatch.setattr(Trainer, "train_batch", train_batch_with_callback)


def test_branch_does_not_affect_model_weights(create_config):
    two_phases = create_config({"gamma": 0, "training.schedule": [{"after": 3, "times": 0.5}]})
    overrides = {"objective": "cross_entropy", "objectives.cross_entropy.after": None, "training.epochs": 4}
    one_phase = create_config(overrides)
    one_phase["training"]["schedule"] = two_phases["training"]["schedule"]
    # The weights are equal only if the optimiser state, schedule and batch order also continue across phases.
    assert train_and_read_weights(two_phases) == train_and_read_weights(one_phase)
    assert [epoch["rate"] for epoch in train_and_read_history(two_phases)] == [1e-3] * 3 + [5e-4]


def test_different_seeds_give_different_weights(create_config):
    first, second = (train_and_read_weights(create_config({"seeds": [seed]})) for seed in (0, 1))
    assert first != second


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"model": "mcan"},
        {"model": "ban", "objective": "rubi"},
        {"objective": "ssl", "training.optimizer": "adamax"},
        *(
            {"objective": name, f"objectives.{name}": settings, "training.epochs": 3}
            for name, settings in batches.METHOD_CONFIGS
        ),
        {"model": "lang_att", "objective": "lang_att", "models.lang_att.hidden": 16},
    ],
    ids=str,
)
def test_sigterm_saves_checkpoint_and_resumed_run_is_bit_identical(create_config, monkeypatch, overrides):
    expected_weights = train_and_read_weights(create_config(overrides, "uninterrupted"))
    call_before_step(monkeypatch, 5, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(UserError, match="Stopped in epoch 2"):
        studies.run_study(create_config(overrides))
    assert train_and_read_weights(create_config(overrides)) == expected_weights


@pytest.mark.parametrize("step", [2, 4, 11])
def test_crashed_run_resumes_from_periodic_checkpoint(create_config, monkeypatch, tmp_path, caplog, step):
    expected_weights = train_and_read_weights(create_config(results="uninterrupted"))
    call_before_step(monkeypatch, step, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        studies.run_study(create_config({"checkpoint_minutes": 0}))
    with caplog.at_level("INFO"):
        assert train_and_read_weights(create_config()) == expected_weights
    assert "Resuming at epoch" in caplog.text
    assert not list(tmp_path.rglob("checkpoint.safetensors"))


def test_non_finite_loss_stops_run(create_config, tmp_path):
    with pytest.raises(UserError, match=r"loss became (nan|inf) in epoch \d.*learning_rate"):
        studies.run_study(create_config({"training.learning_rate": 1e30}))
    assert not list(tmp_path.rglob("model.safetensors"))


def test_max_steps_ends_each_phase_early(create_config):
    history = train_and_read_history(create_config({"training.max_steps": 2}))
    assert [epoch["objective"] for epoch in history] == ["warm_up", "lp_focal"]


@pytest.mark.parametrize("model", ["updn", "ban", "mcan", "guided_attention", "lstm_vgg"])
def test_start_at_prior_lowers_first_loss(create_config, model):
    def compute_first_loss(start_at_prior):
        training = {"max_steps": 1, "start_at_prior": start_at_prior}
        overrides = {"model": model, "objective": "bce", "training": training}
        return train_and_read_history(create_config(overrides))[0]["losses"]["answer"]

    assert compute_first_loss(True) < 0.7 * compute_first_loss(False)


def test_blind_run_needs_no_images(create_config):
    assert not {"extract", "features"} & set(studies.list_pending_rules(create_config({"blind": True})))
    for model in ("updn", "ban", "mcan"):
        plan = studies.run_study(create_config({"blind": True, "model": model}))
        assert studies.read_scores(plan.study_directory.path).blind.all()


def test_evaluating_twice_gives_same_predictions(create_config):
    def predict_and_delete_results():
        plan = studies.run_study(create_config({"model": "guided_attention"}))
        path = studies.get_only_run(plan).predictions.table
        predictions, modified_time = read_table(path), path.stat().st_mtime_ns
        for rule in ("predict", "score", "tabulate"):
            shutil.rmtree(plan.store.directory / rule)
        return predictions, modified_time

    first, first_time = predict_and_delete_results()
    second, second_time = predict_and_delete_results()
    assert second_time > first_time
    assert first.equals(second)


def test_glove_initialises_model_and_branch_embeddings(create_config, tmp_path):
    (tmp_path / "glove.txt").write_text("color " + " ".join(["0.5"] * 8) + "\n")
    directory = train_run(create_config({"text.glove": str(tmp_path / "glove.txt"), "training.learning_rate": 1e-9}))
    row = read_table(directory.words)["word"].to_pylist().index("color")
    for path, name in ((directory.model, "embedding.weight"), (directory.objective, "branch.embedding.weight")):
        embedding = tensors.load_tensors(path)[0][name]
        assert embedding[row].tolist() == pytest.approx([0.5] * 8, abs=1e-6)
        assert embedding[row + 1].tolist() == pytest.approx([0] * 8, abs=1e-6)


@pytest.fixture
def training_data(create_config):
    plan = studies.run_study(create_config({"blind": True}))
    stage = plan.graph[studies.get_only_run(plan).training_directory].stage
    return TrainingData(stage, batches.CPU, torch.float32)


def test_word_dropout_applies_only_to_training_batches(training_data):
    dataset, rows = training_data.dataset, training_data.train_rows
    assert (dataset.build_batch(rows, np.random.default_rng(0)).questions.words == UNKNOWN_TOKEN_ID).any()
    assert not (dataset.build_batch(rows).questions.words == UNKNOWN_TOKEN_ID).any()


def test_epoch_has_each_question_once_or_uniform_answers_if_balanced(training_data):
    def sample_rows(epoch, balanced):
        return np.concatenate(training_data.sample_epoch_batches(64, 0, epoch, balanced))

    assert sorted(sample_rows(0, balanced=False)) == sorted(training_data.train_rows)
    balanced_rows = np.concatenate([sample_rows(epoch, balanced=True) for epoch in range(100)])
    counts = np.unique(training_data.dataset.labels[balanced_rows, 0], return_counts=True)[1]
    assert counts.max() < 1.2 * counts.min()


def test_priors_are_mean_targets_per_question_type(training_data):
    targets = training_data.dataset.build_batch(training_data.train_rows).targets
    dense = targets.dense(training_data.sizes.answers)
    torch.testing.assert_close(training_data.question_types.priors[1], dense[targets.question_types == 1].mean(0))


def test_job_with_unusable_gpu_fails_immediately(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    with pytest.raises(UserError, match="device: cpu"), devices.acquire_device("auto"):
        pass
    with devices.acquire_device("cpu") as device:
        assert device.type == "cpu"


def test_jobs_lock_one_device_each_and_wait_if_none_is_free(tmp_path):
    names, acquired_indices = [f"{tmp_path.name}-{index}" for index in range(2)], []

    def lock_third_device():
        with devices.lock_free_device(names) as index:
            acquired_indices.append(index)

    thread = threading.Thread(target=lock_third_device)
    with devices.lock_free_device(names) as first:
        with devices.lock_free_device(names) as second:
            thread.start()
            thread.join(0.3)
            assert (first, second, acquired_indices) == (0, 1, [])
        thread.join()
    assert acquired_indices == [1]


def test_out_of_memory_error_suggests_smaller_batch_size():
    with pytest.raises(UserError, match="batch_size"), devices.acquire_device("auto"):
        raise torch.OutOfMemoryError


LABEL_CHECKING_MODEL = """
from vqaflow.models import updn

class Settings(updn.Settings):
    pass

class Model(updn.Model):
    def forward(self, batch):
        targets = batch.targets
        assert self.training or not (targets.labels.any() or targets.scores.any() or targets.votes.any())
        return super().forward(batch)
"""


def test_model_receives_no_labels_outside_training(scene_files, tmp_path):
    (tmp_path / "checker.py").write_text(LABEL_CHECKING_MODEL)
    overrides = {"model": "checker", "models.checker": {"file": "checker.py", "hidden": 8}, "objective": "bce"}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides | ONE_RUN), [tmp_path])
    assert set(studies.read_scores(plan.study_directory.path).split) == {"test", "holdout"}
    assert plan.graph[studies.get_only_run(plan).predictions].identity.settings["has_user_model_without_rule"]


def test_weights_are_flushed_before_rename_and_respect_umask(tmp_path, monkeypatch):
    path, existed_at_flush = tmp_path / "model.safetensors", []
    monkeypatch.setattr(os, "fsync", lambda _: existed_at_flush.append(path.exists()))
    previous_umask = os.umask(0o027)
    try:
        tensors.save_tensors(path, {"weight": torch.ones(2)})
    finally:
        os.umask(previous_umask)
    assert (path.stat().st_mode & 0o777, existed_at_flush) == (0o640, [False])


def test_renamed_parameter_from_previous_phase_is_error():
    trainer = batches.create_trainer("updn", "lp_focal", {"branch_hidden": 8}, batches.CPU, torch.float32)
    trainer.train_batch(batches.create_batch(), 1e-3)
    weights, state = trainer.objective.state_dict(), trainer.get_optimizer_state()
    trainer.objective.load_previous_phase(weights | {"other_module.weight": torch.ones(1)})
    trainer.load_optimizer_state(state | {"objective.other_module.weight/step": torch.ones(())})
    renamed_weights = {key.replace("weight", "matrix"): value for key, value in weights.items()}
    with pytest.raises(UserError, match=r"Only one of this phase and the phase before has branch\."):
        trainer.objective.load_previous_phase(renamed_weights)
    for prefix in ("model.classifier", "objective.branch."):
        renamed_state = {key.replace(prefix, f"{prefix}renamed"): value for key, value in state.items()}
        with pytest.raises(UserError, match="unknown parameter"):
            trainer.load_optimizer_state(renamed_state)
