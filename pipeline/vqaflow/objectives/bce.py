"""Binary cross-entropy on the soft targets, the loss with which the models were published."""

from torch import Tensor, nn

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, binary_cross_entropy
from vqaflow.options import ObjectiveSettings


class Settings(ObjectiveSettings):
    baseline = None

    keep_optimizer: bool = True


class Objective(BaseObjective):
    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {"answer": binary_cross_entropy(model(batch).logits, batch.targets)}
