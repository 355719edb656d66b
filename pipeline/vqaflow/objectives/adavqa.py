"""AdaVQA (Guo et al. 2021): a cosine classifier with a larger margin for the rare answers of a question type."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, Output
from vqaflow.models.layers import Dropout, NormedLinear
from vqaflow.objectives.base import BaseObjective, Task, cross_entropy, log_probabilities
from vqaflow.objectives.question_types import QuestionTypes
from vqaflow.options import ObjectiveSettings

VQA_CP_VOTE_COUNT = 10 * 438_183  # in the training split, on which the authors tuned `min_votes`
MAX_ENTROPY_BITS = 4.5


class Settings(ObjectiveSettings):
    recipe = {"epochs": 30, "optimizer": "adamax", "learning_rate": 2e-3, "batch_size": 512, "schedule": []}
    has_own_logits = True

    scale: PositiveFloat = 32
    """The factor that converts cosine similarities to logits."""
    min_votes: NonNegativeFloat = 50
    """An answer with fewer votes for a type gets the largest margin. Scaled by the data size relative to VQA-CP v2."""


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.frequencies = nn.Buffer(compute_answer_frequencies(task.types, settings.min_votes), persistent=False)
        width = 2 * task.joint_width
        self.project = nn.Sequential(NormedLinear(task.joint_width, width, relu=True), Dropout(0.5))
        # The weight matrix of the cosine classifier.
        self.answers = nn.Parameter(torch.empty(task.sizes.answers, width).uniform_(-1 / width, 1 / width))

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        offsets = self.settings.scale * self.frequencies[batch.targets.question_types]
        logits = self.answer_logits(model(batch), batch) + offsets
        return {"answer": cross_entropy(log_probabilities(logits, batch.targets), batch.targets)}

    def answer_logits(self, output: Output, batch: Batch) -> Tensor:
        return self.settings.scale * compute_pairwise_cosines(self.project(output.joint), self.answers)


def compute_answer_frequencies(question_types: QuestionTypes, min_votes: float) -> Tensor:
    """Return vote fractions (types × answers): 0 below `min_votes` (scaled by data size) and in high-entropy types."""
    threshold = min_votes * question_types.annotators * question_types.counts.sum() / VQA_CP_VOTE_COUNT
    frequencies = F.normalize(question_types.votes * (question_types.votes >= threshold), p=1)
    entropy_bits = torch.special.entr(frequencies).sum(1, keepdim=True) / math.log(2)
    return frequencies * (entropy_bits < MAX_ENTROPY_BITS)


def compute_pairwise_cosines(left: Tensor, right: Tensor) -> Tensor:
    return F.linear(F.normalize(left.float()), F.normalize(right.float())).float()
