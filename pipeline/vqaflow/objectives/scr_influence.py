"""SCR's second phase (Wu and Mooney 2019): trains a hinted region to be more influential than the unhinted regions."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, binary_cross_entropy
from vqaflow.objectives.hint import RegionSensitivity
from vqaflow.options import HintedSettings

PROPOSAL_COUNT = 5
HINGE_MARGIN = 1e-4


class Settings(HintedSettings):
    passes = 2
    recipe = {"epochs": 12, "learning_rate": 1e-5, "schedule": [], "batch_size": 384}

    influence_weight: NonNegativeFloat = 20


class Objective(BaseObjective):
    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        sensitivity = RegionSensitivity(model, batch)
        loss, _, _ = compute_influence_loss(sensitivity, batch)
        return {
            "answer": binary_cross_entropy(sensitivity.logits, batch.targets),
            "influence": self.settings.influence_weight * loss,
        }


def compute_influence_loss(sensitivity: RegionSensitivity, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return SCR's influence loss, each question's most influential top-hint region, and whether that is hinted."""
    assert batch.targets.hints is not None
    layout = batch.regions.layout
    hints, importance = layout.pad(batch.targets.hints, -1), layout.pad(sensitivity.target_gradients)
    sorted_hints, order = hints.sort(dim=1, descending=True, stable=True)
    threshold = sorted_hints[:, : PROPOSAL_COUNT + 1].amin(1, keepdim=True).clamp(min=0) - 1e-5
    is_hinted = hints > threshold + 0.1 * (threshold < 0.2)
    proposals = order[:, :PROPOSAL_COUNT]
    pair_mask = is_hinted.gather(1, proposals)[:, :, None] & (layout.mask & ~is_hinted)[:, None, :]
    hinges = (importance[:, None, :] - importance.gather(1, proposals)[:, :, None] + HINGE_MARGIN).relu()
    losses = (hinges * pair_mask).sum(2)
    # As in the authors' code, average the smallest non-zero proposal loss over the questions that have one.
    min_losses, min_indices = losses.masked_fill(losses == 0, torch.inf).min(1, keepdim=True)
    has_loss, regions = min_losses.isfinite(), proposals.gather(1, min_indices)
    return min_losses.where(has_loss, 0).sum() / has_loss.sum().clamp(min=1), regions, is_hinted.gather(1, regions)
