"""RUBi (Cadene et al. 2019): multiplies the training logits by a question-only mask, which absorbs the bias."""

from torch import Tensor, nn

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, Task, compute_sampled_cross_entropy, perceptron
from vqaflow.options import ObjectiveSettings, Width


class Settings(ObjectiveSettings):
    recipe = {"epochs": 22}

    hidden: Width = 1024
    """The hidden width of the question-only network that computes the mask."""


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.mask = perceptron(task.question_width, settings.hidden, settings.hidden, task.sizes.answers)
        self.classifier = nn.Linear(task.sizes.answers, task.sizes.answers)

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output = model(batch)
        mask = self.mask(output.question.detach())
        logits = {"answer": output.logits * mask.sigmoid(), "question_only": self.classifier(mask)}
        return compute_sampled_cross_entropy(logits, batch.targets)
