"""Building and updating the state that training changes: a model, its objective and their optimiser."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vqaflow import seeds
from vqaflow.batches.dataset import Dataset
from vqaflow.config import components
from vqaflow.errors import UserError
from vqaflow.gpu import devices
from vqaflow.io.tensors import load_tensors, select_tensors_by_prefix
from vqaflow.models.batch import Batch
from vqaflow.models.layers import WordEmbedding
from vqaflow.objectives.base import BaseObjective, Task, get_top_level_name
from vqaflow.stages.directories import TrainingStateDirectory
from vqaflow.stages.runs import BaseTrainStage, TrainingConfig, TrainStage
from vqaflow.training.training_data import TrainingData, get_answer_embeddings, get_glove_vectors


class Trainer(nn.Module):
    def __init__(self, model: nn.Module, objective: BaseObjective, config: TrainingConfig, dataset: Dataset) -> None:
        super().__init__()
        self.model, self.objective, self.config = model, objective, config
        self.has_model = type(model) is not nn.Module  # a question-only branch trains with an empty module instead
        # If the objective takes several optimiser steps per batch, cached weight casts are stale after the first.
        takes_one_step = type(objective).train_on is BaseObjective.train_on
        self.autocast = devices.create_autocast(dataset.device, dataset.dtype, cache_weight_casts=takes_one_step)
        self.to(dataset.device)
        self.trainable_parameters = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}
        parameters = self.trainable_parameters.values()
        self.optimizer: torch.optim.Optimizer
        if config.optimizer == "adam":
            self.optimizer = torch.optim.Adam(parameters, 0, config.betas, config.epsilon, fused=True)
        else:
            self.optimizer = torch.optim.Adamax(parameters, 0, config.betas, config.epsilon, foreach=True)

    def train_batch(self, batch: Batch, learning_rate: float) -> dict[str, Tensor]:
        """Take the objective's optimiser steps on `batch`, and return each loss term summed over those steps."""
        totals: dict[str, Tensor] = {}

        def learn(terms: dict[str, Tensor], only: nn.Module | None = None, clip: bool = True, rate: float = 1) -> None:
            losses = {name: _to_scalar_tensor(term, batch) for name, term in terms.items() if term is not None}
            self._take_step(list(losses.values()), rate * learning_rate, only, clip)
            for name, loss in losses.items():
                totals[name] = totals[name] + loss.detach() if name in totals else loss.detach()

        with self.autocast:
            self.objective.train_on(self.model, batch, learn)
        return totals

    def _take_step(self, losses: list[Tensor], learning_rate: float, only: nn.Module | None, clip: bool) -> None:
        """Take one optimiser step on the sum of `losses`, for the parameters of the module `only` if it is given."""
        # One optimiser serves all modules: Adam and Adamax keep per-parameter state, and skip those without a gradient.
        parameters = None if only is None else [weight for weight in only.parameters() if weight.requires_grad]
        with torch.autocast(self.autocast.device, enabled=False):
            if any(loss.requires_grad for loss in losses):
                torch.stack(losses).sum().backward(inputs=parameters)
            if clip and self.config.clip:
                # Clip separately, so that objective gradients do not affect the model's gradient norm.
                for module in (self.model, self.objective):
                    if weights := [weight for weight in module.parameters() if weight.grad is not None]:
                        nn.utils.clip_grad_norm_(weights, self.config.clip, foreach=True)
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
            self.optimizer.zero_grad()

    def get_optimizer_state(self) -> dict[str, Tensor]:
        """Return the optimiser state keyed by parameter name, so that a phase with other parameters can load it."""
        states = {name: self.optimizer.state.get(weight, {}) for name, weight in self.trainable_parameters.items()}
        return {f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}

    def load_optimizer_state(self, saved_state: dict[str, Tensor]) -> None:
        """Load `saved_state`, skipping objective modules that this phase lacks. Reject other unknown parameters."""
        names = {name for name, _ in self.named_parameters(remove_duplicate=False)}
        objective_modules = {get_top_level_name(name) for name, _ in self.objective.named_parameters()}
        for name in {key.rpartition("/")[0] for key in saved_state} - names:
            component, _, relative_name = name.partition(".")
            if component == "model" or get_top_level_name(relative_name) in objective_modules:
                raise UserError(f"The stored optimiser state has the unknown parameter {name}. Restore it in the code.")
        states = (select_tensors_by_prefix(f"{name}/", saved_state) for name in self.trainable_parameters)
        state_by_index = {index: state for index, state in enumerate(states) if state}
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state_by_index})


def build_trainer(stage: TrainStage, data: TrainingData) -> Trainer:
    """Return the trainer at the start of `stage`: newly initialised, or restored from the previous phase."""
    torch.manual_seed(seeds.derive_seed(stage.seed, "model"))
    model = _build_model(stage, data)
    if stage.training.start_at_prior:
        _initialize_bias_from_prior(model, data)
    objective = build_objective(stage, data, model.question_width, model.joint_width)
    trainer = Trainer(model, objective, stage.training, data.dataset)
    if stage.earlier:
        model.load_state_dict(load_tensors(stage.earlier.model)[0])
        restore_previous_phase(stage.earlier, objective, trainer)
    return trainer


def build_objective(stage: BaseTrainStage, data: TrainingData, question_width: int, joint_width: int) -> BaseObjective:
    """Seed torch's global generator, and build `stage.objective` for a model with the given output widths."""
    torch.manual_seed(seeds.derive_seed(stage.seed, "objective"))
    answer_embeddings, build_model = get_answer_embeddings(data.answer_vocabulary), partial(_build_model, stage, data)
    task = Task(data.sizes, question_width, joint_width, lambda: data.question_types, answer_embeddings, build_model)
    objective = components.build_component("Objective", stage.objective, task)
    if type(objective).answer_logits is not BaseObjective.answer_logits and not objective.settings.has_own_logits:
        raise UserError(f"{stage.objective.name} defines `answer_logits`. Give its Settings `has_own_logits = True`.")
    _initialize_word_embeddings(objective, data)
    return objective


def restore_previous_phase(directory: TrainingStateDirectory, objective: BaseObjective, trainer: Trainer) -> None:
    """Load the weights of `objective` and the optimiser state of `trainer` from the previous phase's `directory`."""
    objective.load_previous_phase(load_tensors(directory.objective)[0])
    if objective.settings.continue_optimizer and directory.optimizer.exists():
        state, optimizer_name = load_tensors(directory.optimizer)
        if optimizer_name == trainer.config.optimizer:
            trainer.load_optimizer_state(state)


def _build_model(stage: BaseTrainStage, data: TrainingData) -> Any:
    assert isinstance(stage, TrainStage)
    model = components.build_component("Model", stage.model, data.sizes)
    _initialize_word_embeddings(model, data)
    if hasattr(model, "set_answer_vocabulary"):
        answers = data.answer_vocabulary
        model.set_answer_vocabulary(answers["answer"].to_pylist(), get_glove_vectors(answers))
    return model


def _initialize_word_embeddings(network: nn.Module, data: TrainingData) -> None:
    if (vectors := get_glove_vectors(data.word_vocabulary)) is not None:
        for module in network.modules():
            if isinstance(module, WordEmbedding):
                module.weight.data.copy_(vectors)


def _initialize_bias_from_prior(model: nn.Module, data: TrainingData) -> None:
    """Set the classifier bias of `model`, its last vector with one entry per answer, to the mean target's logit."""
    bias = [weight for weight in model.parameters() if weight.shape == (data.sizes.answers,)][-1]
    labels, scores = data.dataset.labels[data.train_rows], data.dataset.scores[data.train_rows]
    mean_targets = np.bincount(labels.ravel(), scores.ravel(), data.sizes.answers) / len(data.train_rows)
    bias.data.copy_(torch.from_numpy(mean_targets).float().logit(1e-5))


def _to_scalar_tensor(term: Tensor | float, batch: Batch) -> Tensor:
    """Return the loss `term` as a float32 scalar. An objective may pass the number 0 for a term that does not apply."""
    return term.float().reshape(()) if isinstance(term, Tensor) else batch.targets.scores.new_full((), term)
