"""The standard focal loss (Lin et al. 2017): down-weights the answers to which the model gives a high probability."""

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, compute_focal_weights, cross_entropy, log_probabilities
from vqaflow.options import ObjectiveSettings


class Settings(ObjectiveSettings):
    after: str | None = "warm_up"
    gamma: NonNegativeFloat = 4


class Objective(BaseObjective):
    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        log_p = log_probabilities(model(batch).logits, batch.targets)
        return {"answer": cross_entropy(log_p, batch.targets, compute_focal_weights(log_p, self.settings.gamma))}
