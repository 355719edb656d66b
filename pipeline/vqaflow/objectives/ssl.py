"""SSL (Zhu et al. 2020): penalises the probability of a question's answer given another question's image."""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, binary_cross_entropy, log_probabilities
from vqaflow.options import ObjectiveSettings


class Settings(ObjectiveSettings):
    baseline = "bce"
    passes = 2

    after: str | None = "bce"
    alpha: NonNegativeFloat = 3
    """The weight of the penalty on mismatched images."""


class Objective(BaseObjective):
    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        targets = batch.targets
        mismatched = replace(batch, regions=batch.regions.permute_images(torch.randperm(len(targets.labels)).numpy()))
        answer_loss = binary_cross_entropy(model(batch).logits, targets)
        probability = log_probabilities(model(mismatched).logits, targets)[:, 0].exp() * (targets.scores[:, 0] > 0)
        return {"answer": answer_loss, "mismatch": self.settings.alpha * probability.mean()}
