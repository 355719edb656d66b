"""A user-defined loss: trains on the logits plus the question type's log prior, scaled by a learned strength."""

import torch
from torch import Tensor, nn
from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, Task, cross_entropy, log_probabilities
from vqaflow.options import ObjectiveSettings


class Settings(ObjectiveSettings):
    after: str | None = "warm_up"  # start from the same warm-up phase as LP-Focal
    strength: float = 1


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.register_buffer("log_priors", (task.priors + 1e-3).log())
        self.strength = nn.Parameter(torch.tensor(settings.strength))

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        logits = model(batch).logits + self.strength * self.log_priors[batch.targets.question_types]
        return {"answer": cross_entropy(log_probabilities(logits, batch.targets), batch.targets)}
