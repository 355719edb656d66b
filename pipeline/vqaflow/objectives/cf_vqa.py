"""CF-VQA (Niu et al. 2021): predicts by the total effect of question and image, minus the question's direct effect."""

from typing import Literal

import torch
from torch import Tensor, nn

from vqaflow.models.batch import Batch, Output
from vqaflow.objectives.base import BaseObjective, Task, compute_sampled_cross_entropy, perceptron
from vqaflow.options import ObjectiveSettings, Width

EPSILON = 1e-12  # part of the method, because it sets a lower bound on the fused logits


class Settings(ObjectiveSettings):
    recipe = {
        "epochs": 22,
        "learning_rate": 3e-4,
        "schedule": [{"after": epoch, "times": 0.5 + epoch / 4} for epoch in range(7)]
        + [{"after": 14 + 2 * step, "times": 0.5 / 4**step} for step in range(4)],
    }
    has_own_logits = True

    hidden: Width = 1024
    """The hidden width of the question-only and image-only branches."""
    fusion: Literal["sum", "harmonic"] = "sum"
    """The function that fuses the logits: the paper's SUM or HM."""
    image_branch: bool = True
    """Use an image-only branch. If false, use the paper's simplified causal graph."""


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        answer_count, widths = task.sizes.answers, {"question_only": task.question_width}
        if settings.image_branch:
            widths["image_only"] = task.sizes.region_width
        layer_widths = settings.hidden, settings.hidden, answer_count
        self.branches = nn.ModuleDict({name: perceptron(width, *layer_widths) for name, width in widths.items()})
        self.heads = nn.ModuleDict({name: nn.Linear(answer_count, answer_count) for name in widths})
        self.constant = nn.Parameter(torch.zeros(()))  # the counterfactual value of the image-dependent logits

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output = model(batch)
        branches = self._compute_unimodal_logits(output, batch)
        total_effect = self._fuse_logits([output.logits.float(), *branches.values()])
        logits = {"answer": total_effect} | {name: self.heads[name](values) for name, values in branches.items()}
        direct_effect = self._compute_direct_effect(branches["question_only"].detach())
        calibration = -(total_effect.detach().softmax(1) * direct_effect.log_softmax(1)).sum(1).mean()
        return compute_sampled_cross_entropy(logits, batch.targets) | {"constant": calibration}

    def answer_logits(self, output: Output, batch: Batch) -> Tensor:
        branches = self._compute_unimodal_logits(output, batch)
        total_effect = self._fuse_logits([output.logits.float(), *branches.values()])
        return total_effect - self._compute_direct_effect(branches["question_only"])

    def _compute_unimodal_logits(self, output: Output, batch: Batch) -> dict[str, Tensor]:
        inputs = {"question_only": output.question.detach()}
        if self.settings.image_branch:
            inputs["image_only"] = batch.regions.pool_features()
        return {name: self.branches[name](values).float() for name, values in inputs.items()}

    def _compute_direct_effect(self, question_logits: Tensor) -> Tensor:
        """Fuse `question_logits` with the learned constant, which replaces all logits that depend on the image."""
        return self._fuse_logits([question_logits, *[self.constant] * len(self.branches)])

    def _fuse_logits(self, branch_logits: list[Tensor]) -> Tensor:
        if self.settings.fusion == "sum":
            return (sum(branch_logits[1:], branch_logits[0]).sigmoid() + EPSILON).log()
        product = branch_logits[0].sigmoid()
        for logits in branch_logits[1:]:
            product = product * logits.sigmoid()
        return (product + EPSILON).log() - product.log1p()
