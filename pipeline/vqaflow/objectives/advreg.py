"""AdvReg (Ramakrishnan et al. 2018): trains the question encoder against a question-only adversary."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, Task, cross_entropy, log_probabilities, perceptron
from vqaflow.options import ObjectiveSettings, Width


class Settings(ObjectiveSettings):
    recipe = {"epochs": 20}

    hidden: Width = 256
    """The hidden width of the adversary."""
    reversal: NonNegativeFloat = 0.005
    """λ_Q: the weight of the adversary's reversed gradient in the question encoder."""
    entropy_weight: NonNegativeFloat = 0.05
    """λ_H: the weight of the term that rewards a lower answer entropy with the image than without it."""


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.adversary = perceptron(task.question_width, settings.hidden, task.sizes.answers)

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output, targets = model(batch), batch.targets
        detached = output.question.detach()
        reversed_question = detached - self.settings.reversal * (output.question - detached)  # gradient reversal
        entropy_gap = _compute_mean_entropy(self.adversary(output.question)) - _compute_mean_entropy(output.logits)
        entropy_loss = -self.settings.entropy_weight * entropy_gap
        # The entropy term trains only the question encoder. Other layers could minimise it by scaling the logits.
        encoded = output.question if output.words is None else output.words
        (gradient,) = torch.autograd.grad(entropy_loss, encoded, retain_graph=True)
        return {
            "answer": cross_entropy(log_probabilities(output.logits, targets), targets),
            "adversary": cross_entropy(log_probabilities(self.adversary(reversed_question), targets), targets),
            "entropy": entropy_loss.detach() + (gradient * (encoded - encoded.detach())).sum(),
        }


def _compute_mean_entropy(logits: Tensor) -> Tensor:
    log_p = logits.float().log_softmax(1)
    return -(log_p.exp() * log_p).sum(1).mean()
