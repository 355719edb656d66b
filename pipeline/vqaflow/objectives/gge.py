"""GGE (Han et al. 2021): the model fits the residual of the question type's prior and a question-only branch."""

from typing import Literal

import torch
from torch import Tensor, nn

from vqaflow.models.batch import Batch, Output, Targets
from vqaflow.objectives.base import BaseObjective, Learn, Task, binary_cross_entropy, perceptron, unexplained
from vqaflow.options import ObjectiveSettings, Width


class Settings(ObjectiveSettings):
    baseline = "bce"
    recipe = {"epochs": 25, "optimizer": "adamax", "batch_size": 512, "schedule": []}
    passes = 1.5

    hidden: Width = 1024
    """The hidden width of the question-only branch."""
    steps: Literal["together", "in_turn"] = "together"
    """`together` is the paper's GGE-DQ-tog. `in_turn` is GGE-DQ-iter, which updates the branch before the model."""


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.priors = nn.Buffer(task.priors, persistent=False)
        self.branch = perceptron(task.question_width, settings.hidden, settings.hidden, task.sizes.answers)
        self.classifier = nn.Linear(task.sizes.answers, task.sizes.answers)

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output, targets = model(batch), batch.targets
        logits = self.classifier(self.branch(output.question.detach()))
        return self._compute_branch_loss(logits, targets) | self._compute_model_loss(output, logits, targets)

    def train_on(self, model: nn.Module, batch: Batch, learn: Learn) -> None:
        if self.settings.steps == "together":
            learn(self(model, batch))
            return
        with torch.no_grad():
            question = model(batch).question
        learn(self._compute_branch_loss(self.classifier(self.branch(question)), batch.targets))
        output = model(batch)
        learn(self._compute_model_loss(output, self.branch(output.question.detach()), batch.targets))

    def _compute_branch_loss(self, branch_logits: Tensor, targets: Targets) -> dict[str, Tensor]:
        residual_targets = unexplained(targets, self._get_label_priors(targets))
        return {"question_only": binary_cross_entropy(branch_logits, residual_targets)}

    def _compute_model_loss(self, output: Output, branch_logits: Tensor, targets: Targets) -> dict[str, Tensor]:
        # As in the authors' code, the targets are not detached, so this term also trains the branch.
        bias = targets.pick(branch_logits).float().sigmoid() + self._get_label_priors(targets)
        return {"answer": binary_cross_entropy(output.logits, unexplained(targets, bias))}

    def _get_label_priors(self, targets: Targets) -> Tensor:
        return self.priors[targets.question_types[:, None], targets.labels]
