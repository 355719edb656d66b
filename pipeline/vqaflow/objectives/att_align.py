"""AttAlign, the control for HINT: trains the attention weights to rank regions in the order of the hints."""

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from vqaflow.errors import UserError
from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, binary_cross_entropy
from vqaflow.objectives.hint import compute_ranking_loss
from vqaflow.options import HintedSettings


class Settings(HintedSettings):
    recipe = {"epochs": 12, "learning_rate": 2e-5, "schedule": []}
    needs_attention = True

    weight: NonNegativeFloat = 2
    """The weight of the ranking loss."""


class Objective(BaseObjective):
    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output = model(batch)
        if output.attention is None:
            raise UserError("att_align trains a model's attention, and this model has none. Use hint instead.")
        return {
            "answer": binary_cross_entropy(output.logits, batch.targets),
            "ranking": self.settings.weight * compute_ranking_loss(output.attention, batch),
        }
