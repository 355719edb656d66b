"""Objectives that override `train_on` or `answer_logits`. test_parity.py checks their numerical values."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from vqaflow.data.vocabularies import UNKNOWN_TOKEN_ID
from vqaflow.errors import UserError
from vqaflow.objectives.adavqa import compute_answer_frequencies
from vqaflow.objectives.base import BaseObjective, binary_cross_entropy

from tests.support import batches, studies

BATCH = batches.create_batch()


def create_trainer(model, name, dtype=torch.float32, **settings):
    return batches.create_trainer(model, name, settings, batches.CPU, dtype)


def find_updated_parameters(trainer):
    """Train on one batch, and return the names of the parameters that changed."""
    before = {name: weight.clone() for name, weight in trainer.trainable_parameters.items()}
    trainer.train_batch(BATCH, 1e-3)
    return {name for name, weight in trainer.trainable_parameters.items() if not weight.equal(before[name])}


@pytest.mark.parametrize("backbone", ["updn", "ssl_backbone", "ban", "mcan", "lstm_vgg"])
def test_every_method_trains_model_in_bfloat16(backbone):
    for name, settings in batches.METHOD_CONFIGS:
        trainer = create_trainer(backbone, name, torch.bfloat16, **settings)
        trainer.objective.phase_progress = 0.9
        losses = trainer.train_batch(BATCH, 1e-3)
        assert all(loss.isfinite() for loss in losses.values()), name
        assert all(weight.isfinite().all() for weight in trainer.parameters()), name
        weights = [weight for weight in trainer.objective.parameters() if weight.requires_grad]
        assert all(weight in trainer.optimizer.state for weight in weights), name


def test_learn_with_only_updates_no_other_parameter_or_optimizer_state():
    class Critic(BaseObjective):
        def __init__(self):
            super().__init__(None, None)
            self.critic = nn.Linear(7, 1)

        def train_on(self, model, batch, learn):
            learn({"critic": self.critic(model(batch).logits).square().mean()}, only=self.critic, rate=10)

    trainer = batches.create_trainer_for_model(batches.create_model("updn"), Critic())
    before = trainer.objective.critic.bias.item()
    assert find_updated_parameters(trainer) == {"objective.critic.weight", "objective.critic.bias"}
    assert abs(trainer.objective.critic.bias.item() - before) == pytest.approx(1e-2, rel=1e-3)
    assert len(trainer.optimizer.state) == 2


def test_two_steps_on_one_batch_equal_two_batches_in_bfloat16():
    class TwoSteps(BaseObjective):
        def train_on(self, model, batch, learn):
            for _ in range(2):
                with torch.no_grad():
                    model(batch)
                learn({"answer": binary_cross_entropy(model(batch).logits, batch.targets)})

    model = batches.create_model("lstm_vgg").eval()
    two_step_trainer = batches.create_trainer_for_model(model, TwoSteps(None, None), dtype=torch.bfloat16)
    one_step_trainer = create_trainer("lstm_vgg", "bce", torch.bfloat16).eval()
    two_step_trainer.train_batch(BATCH, 1e-2)
    for _ in range(2):
        one_step_trainer.train_batch(BATCH, 1e-2)
    assert_close(two_step_trainer.model.state_dict(), one_step_trainer.model.state_dict())


def test_css_masks_one_critical_word_outside_question_prefix():
    trainer, word_inputs = create_trainer("updn", "css", top=7), []
    trainer.model.register_forward_pre_hook(lambda _, inputs: word_inputs.append(inputs[0].questions.words))
    batch = replace(BATCH, questions=replace(BATCH.questions, words=BATCH.questions.words.clamp(min=2)))
    trainer.train_batch(batch, 1e-3)
    noncritical, critical = (batch.questions.layout.pad(words == UNKNOWN_TOKEN_ID) for words in word_inputs[1:])
    candidate_counts = [0, 12, 5, 5, 1, 9]  # each question's length, minus its type's prefix length
    assert critical.sum(1).tolist() == [min(1, count) for count in candidate_counts]
    assert (noncritical | critical).sum(1).tolist() == candidate_counts
    assert not (noncritical & critical).any()


def test_masked_regions_get_zero_attention_and_do_not_affect_logits():
    model, keep_mask = batches.create_model("updn").eval(), BATCH.targets.hints > 0.5
    perturbed = replace(BATCH.regions, features=BATCH.regions.features + ~keep_mask[:, None])
    output = model(replace(BATCH, regions=BATCH.regions.mask_rows(keep_mask)))
    assert_close(output.logits, model(replace(BATCH, regions=perturbed.mask_rows(keep_mask))).logits)
    assert not output.attention[~keep_mask].any()


def test_min_votes_scales_with_dataset_size():
    types = batches.QUESTION_TYPES
    votes = torch.tensor([[900.0, 60, 40, 0, 0, 0, 0]])
    for fraction in (1, 0.01):
        scaled = replace(types, counts=torch.tensor([438_183 * fraction]), votes=votes * fraction)
        assert_close(compute_answer_frequencies(scaled, 50)[0, :3], torch.tensor([900 / 960, 60 / 960, 0]))


def test_lang_att_selects_answer_branch_by_form_logits():
    model = batches.create_model("lang_att").eval()
    for bias, is_yes_no in ((50, True), (-50, False)):
        model.form.bias.data.fill_(bias)
        output = model(BATCH)
        expected = torch.where(output.yes_logits > 0, 0, 1) if is_yes_no else output.other_logits.argmax(1)
        assert output.logits.argmax(1).equal(expected)


def test_lang_att_objective_rejects_other_models(scene_files, tmp_path):
    with pytest.raises(UserError, match="works only with `model: lang_att`"):
        studies.Plan(studies.create_config(scene_files, tmp_path, {"objective": "lang_att", "tables": {"main": {}}}))


def test_user_defined_objective_can_override_newer_built_in_name(scene_files, tmp_path):
    path = studies.REPOSITORY_ROOT / "examples/logit_adjustment.py"
    overrides = {"objectives.gge.file": str(path), "objective": "gge", "tables": {"main": {}}}
    plan = studies.run_study(studies.create_config(scene_files, tmp_path, overrides))
    assert "strength" in studies.get_only_run(plan).config.phases[-1].objective.settings
