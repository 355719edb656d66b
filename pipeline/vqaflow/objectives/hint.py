"""HINT (Selvaraju et al. 2019): trains the answer's gradients to rank regions in the order of the hints."""

from dataclasses import replace

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, binary_cross_entropy
from vqaflow.options import HintedSettings


class Settings(HintedSettings):
    passes = 2
    recipe = {"epochs": 12, "learning_rate": 2e-5, "schedule": []}

    weight: NonNegativeFloat = 2
    """The weight of the ranking loss."""


class Objective(BaseObjective):
    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        sensitivity = RegionSensitivity(model, batch)
        return {
            "answer": binary_cross_entropy(sensitivity.logits, batch.targets),
            "ranking": self.settings.weight * compute_ranking_loss(sensitivity.target_gradients, batch),
        }


class RegionSensitivity:
    """One forward pass of `model`, which provides gradients of its logits with respect to each region."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.regions = batch.regions.track_gradients()
        self.logits: Tensor = model(replace(batch, regions=self.regions)).logits
        self.target_gradients = self.compute_gradients(batch.targets.pick(self.logits) * (batch.targets.scores > 0))

    def compute_gradients(self, logits: Tensor) -> Tensor:
        """Return the differentiable gradient of the sum of `logits`, summed over each region's features."""
        (gradient,) = torch.autograd.grad(logits.sum(), self.regions.features, create_graph=True)
        return gradient.sum(1, dtype=torch.float32)


def compute_ranking_loss(importance: Tensor, batch: Batch) -> Tensor:
    """Return the hinge loss, per region, on pairs of regions that `importance` ranks differently from the hints."""
    assert batch.targets.hints is not None
    layout = batch.regions.layout
    hints, padded = layout.pad(batch.targets.hints), layout.pad(importance)
    pair_mask = (hints[:, :, None] >= hints[:, None, :]) & layout.mask[:, :, None] & layout.mask[:, None, :]
    return ((padded[:, None, :] - padded[:, :, None]).relu() * pair_mask).sum() / len(importance)
