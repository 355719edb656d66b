"""RMLVQA (Basu et al. 2023): adds a cosine classifier with noisy angular margins, and a contrastive loss."""

import math
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, Output, Targets
from vqaflow.objectives.adavqa import compute_answer_frequencies, compute_pairwise_cosines
from vqaflow.objectives.base import BaseObjective, Task, cross_entropy, log_probabilities
from vqaflow.options import ObjectiveSettings, Rate


class Settings(ObjectiveSettings):
    recipe = {"epochs": 30, "optimizer": "adamax", "learning_rate": 2e-3, "batch_size": 512, "schedule": []}
    has_own_logits = True

    scale: PositiveFloat = 16
    """The factor that converts cosine similarities to logits."""
    noise: NonNegativeFloat = 0.1
    """The standard deviation of the Gaussian noise on each margin."""
    temperature: PositiveFloat = 0.2
    """The softmax temperature of the model's classifier, in the margins and in prediction."""
    learned: Rate = 0.1
    """The weight of the model classifier's probability in the margin of a ground-truth answer."""
    learned_after: Annotated[float, Field(ge=0, le=1)] = 0.5
    """The fraction of the epochs after which `learned` applies."""
    min_votes: NonNegativeFloat = 50
    """An answer with fewer votes for a type gets the largest margin, as in AdaVQA."""


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.frequencies = nn.Buffer(compute_answer_frequencies(task.types, settings.min_votes), persistent=False)
        # The weight matrix of the cosine classifier.
        self.answers = nn.Parameter(nn.init.xavier_uniform_(torch.empty(task.sizes.answers, task.joint_width)))

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output, targets = model(batch), batch.targets
        cosines = compute_pairwise_cosines(output.joint, self.answers)
        cosines = _add_angular_margins(cosines, self._compute_margins(output.logits.float(), targets))
        return {
            "margin": cross_entropy(log_probabilities(self.settings.scale * cosines, targets), targets),
            "answer": cross_entropy(log_probabilities(output.logits, targets), targets),
            "contrast": _compute_contrastive_loss(output.joint, targets.majority_labels),
        }

    def answer_logits(self, output: Output, batch: Batch) -> Tensor:
        cosine_logits = F.normalize(compute_pairwise_cosines(output.joint, self.answers))
        model_logits = F.normalize(output.logits.float()) / self.settings.temperature
        return torch.logaddexp(cosine_logits.log_softmax(1), model_logits.log_softmax(1))

    def _compute_margins(self, logits: Tensor, targets: Targets) -> Tensor:
        settings, frequencies = self.settings, self.frequencies[targets.question_types]
        estimates = frequencies + settings.noise * torch.randn_like(frequencies)
        if self.phase_progress >= settings.learned_after:
            probabilities = (logits.masked_fill(frequencies == 0, -1000) / settings.temperature).softmax(1)
            is_target = targets.dense(logits.shape[1]) > 0
            estimates = estimates + settings.learned * is_target * (probabilities - estimates)
        return 1 - estimates


def _add_angular_margins(cosines: Tensor, margins: Tensor) -> Tensor:
    """Return cos(θ + margin) for `cosines` = cos(θ). Where θ + margin exceeds π, use a linear, monotonic fallback."""
    sines = (1 - cosines.square()).clamp(min=1e-12).sqrt()
    shifted = cosines * margins.cos() - sines * margins.sin()
    return torch.where(cosines > (math.pi - margins).cos(), shifted, cosines - margins * margins.sin())


def _compute_contrastive_loss(joint: Tensor, majority_labels: Tensor) -> Tensor:
    """Contrast pairs of `joint` vectors with equal labels against all other pairs. Return 0 if all labels are equal."""
    cosines, is_positive = compute_pairwise_cosines(joint, joint), majority_labels[:, None] == majority_labels
    negative_sum = (cosines.exp() * ~is_positive).sum()
    has_negatives = negative_sum > 0
    return has_negatives * (negative_sum.clamp(min=1e-12).log() - (cosines * is_positive).sum() / is_positive.sum())
