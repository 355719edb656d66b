"""LP-Focal (Lao et al. 2021): down-weights the answers to which a question-only branch gives a high probability."""

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from vqaflow.models.batch import Batch
from vqaflow.objectives import base
from vqaflow.objectives.warm_up import QuestionOnlyBranch
from vqaflow.options import ObjectiveSettings, Width


class Settings(ObjectiveSettings):
    after: str | None = "warm_up"
    gamma: NonNegativeFloat = 4
    branch_hidden: Width = 1024
    question_loss: bool = True
    """Train the question-only branch with L_q. If false, the branch starts again from its seeded initial weights."""
    detach: bool = True
    """Detach the focal weights, so that the answer loss does not train the branch."""


class Objective(base.BaseObjective):
    def __init__(self, settings: Settings, task: base.Task) -> None:
        super().__init__(settings, task)
        self.branch = QuestionOnlyBranch(task.sizes, settings.branch_hidden)
        self.branch.requires_grad_(settings.question_loss or not settings.detach)

    def load_previous_phase(self, previous_state: dict[str, Tensor]) -> None:
        """Load the question-only branch from `previous_state`, or do nothing if `question_loss` is false."""
        if self.settings.question_loss:
            super().load_previous_phase(previous_state)

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        log_p = base.log_probabilities(model(batch).logits, batch.targets)
        log_prior = base.compute_log_priors(self.branch, batch)
        focal_input = log_prior.detach() if self.settings.detach else log_prior
        weights = base.compute_focal_weights(focal_input, self.settings.gamma)
        losses = {"answer": base.cross_entropy(log_p, batch.targets, weights)}
        if self.settings.question_loss:
            losses["question_only"] = base.cross_entropy(log_prior, batch.targets)
        return losses
