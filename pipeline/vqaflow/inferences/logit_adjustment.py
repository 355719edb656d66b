"""Logit adjustment (Menon et al. 2021): subtracts the log of the question type's training prior from the logits."""

from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from vqaflow.inferences.base import BaseInference, Known
from vqaflow.models.batch import Batch
from vqaflow.options import InferenceSettings


class Settings(InferenceSettings):
    strength: NonNegativeFloat = 1
    """The factor on the log prior. A value of 1 replaces each question type's prior with a uniform prior."""
    floor: PositiveFloat = 0.01
    """A constant added to each prior, which bounds the adjustment of answers that never occur for the type."""


class Inference(BaseInference):
    def __init__(self, settings: Settings, known: Known) -> None:
        super().__init__(settings, known)
        self.log_priors = nn.Buffer((known.priors + settings.floor).log())

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        return model(batch).logits - self.settings.strength * self.log_priors[batch.targets.question_types]
