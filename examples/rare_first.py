"""A user-defined inference rule: predicts the rarer of the top two answers if their logits are close."""

import torch
from torch import Tensor, nn
from vqaflow.inferences.base import BaseInference, Known
from vqaflow.models.batch import Batch
from vqaflow.options import InferenceSettings


class Settings(InferenceSettings):
    margin: float = 1  # the maximum difference between the top two logits


class Inference(BaseInference):
    def __init__(self, settings: Settings, known: Known) -> None:
        super().__init__(settings, known)
        self.register_buffer("priors", known.priors)

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        logits = model(batch).logits.float()
        best = logits.topk(2).indices
        priors = self.priors[batch.targets.question_types].gather(1, best)
        rarer = best.gather(1, priors.argmin(1, keepdim=True))
        return logits + self.settings.margin * torch.zeros_like(logits).scatter(1, rarer, 1)
