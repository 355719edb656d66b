"""Learned-Mixin (Clark et al. 2019): adds the question type's prior, scaled by a learned gate, to the logits."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, Output, Targets
from vqaflow.objectives.base import BaseObjective, Task, binary_cross_entropy
from vqaflow.options import ObjectiveSettings


class Settings(ObjectiveSettings):
    baseline = "bce"
    recipe = {"epochs": 15}

    entropy_weight: NonNegativeFloat = 0
    """The weight of the entropy penalty, which keeps the gate from ignoring the prior. LM uses 0 and LM+H 0.36."""


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.priors = nn.Buffer(task.priors, persistent=False)
        self.gate = nn.Linear(task.joint_width, 1)
        self.smoothing = nn.Parameter(torch.tensor(-1.0))

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return self.compute_losses(model(batch), batch.targets)

    def compute_losses(self, output: Output, targets: Targets) -> dict[str, Tensor]:
        prior, epsilon = self.priors[targets.question_types], self.smoothing.sigmoid()
        bias = F.softplus(self.gate(output.joint).float()) * ((prior + epsilon).log() - (1 - prior + epsilon).log())
        losses = {"answer": binary_cross_entropy(output.logits + bias, targets)}
        if self.settings.entropy_weight:
            losses["entropy"] = self.settings.entropy_weight * (F.softplus(bias) - bias * bias.sigmoid()).mean()
        return losses
