"""The base class of every objective, and the loss functions that objectives share."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.errors import UserError, format_list
from vqaflow.models.batch import Batch, Output, Sizes, Targets
from vqaflow.objectives.question_types import QuestionTypes


@dataclass(frozen=True)
class Task:
    """The information about the data and the model that an objective's constructor receives."""

    sizes: Sizes
    question_width: int
    joint_width: int
    get_question_types: Callable[[], QuestionTypes]  # lazy, because the statistics are large
    answer_vectors: Tensor  # answers × width, from GloVe; zero for an answer that has no vector
    new_model: Callable[[], nn.Module]  # builds an untrained model with the settings of the run's model

    @property
    def types(self) -> QuestionTypes:
        """The training statistics of each question type, such as its question count and votes per answer."""
        return self.get_question_types()

    @property
    def priors(self) -> Tensor:
        """The mean training target of each question type: question types × answers."""
        return self.types.priors


class Learn(Protocol):
    def __call__(
        self, terms: dict[str, Tensor], only: nn.Module | None = None, clip: bool = True, rate: float = 1
    ) -> None:
        """Take one optimiser step on the sum of `terms`, with the learning rate multiplied by `rate`.

        With `only`, update only that module, as if it had a separate optimiser. `clip` enables gradient clipping.
        """


class BaseObjective(nn.Module):
    """Runs the model on a batch and returns named loss terms, whose sum is minimised.

    The objective's parameters are trained with the model's, but their gradients are clipped separately.
    """

    phase_progress: float = 0  # the fraction of the phase's epochs that are complete

    def __init__(self, settings: Any, task: Task) -> None:
        super().__init__()
        self.settings = settings

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        raise NotImplementedError

    def train_on(self, model: nn.Module, batch: Batch, learn: Learn) -> None:
        """Take one optimiser step on `batch`. Override this method to take several steps, by calling `learn` again."""
        learn(self(model, batch))

    def answer_logits(self, output: Output, batch: Batch) -> Tensor:
        """Return the logits that prediction uses instead of `output.logits` if `Settings.has_own_logits` is true."""
        return output.logits

    def load_previous_phase(self, previous_state: dict[str, Tensor]) -> None:
        """Load each submodule that has the same name in `previous_state`, the previous objective's `state_dict`."""
        state = self.state_dict()
        shared_modules = set(map(get_top_level_name, state)) & set(map(get_top_level_name, previous_state))
        unmatched = [key for key in state.keys() ^ previous_state.keys() if get_top_level_name(key) in shared_modules]
        if unmatched:
            raise UserError(
                f"Only one of this phase and the phase before has {format_list(sorted(unmatched))}, within a module "
                "that both have. Give that module the same layers in both phases, or rename it."
            )
        if keys := [key for key, value in previous_state.items() if key in state and state[key].shape != value.shape]:
            raise UserError(f"The previous phase has another shape for {format_list(keys)}. Match it, or rename it.")
        self.load_state_dict(previous_state, strict=False)


def get_top_level_name(key: str) -> str:
    """Return the first component of a `state_dict` key, such as `branch` for `branch.encoder.weight`."""
    return key.partition(".")[0]


def log_probabilities(logits: Tensor, targets: Targets) -> Tensor:
    """Return the float32 log-softmax of `logits` at `targets.labels`."""
    return targets.pick(F.log_softmax(logits, 1, dtype=torch.float32))


def compute_log_priors(branch: nn.Module, batch: Batch) -> Tensor:
    """Return the labels' log-probabilities under the question-only `branch`, or those precomputed in `batch`."""
    if batch.targets.log_priors is not None:
        return batch.targets.log_priors
    return log_probabilities(branch(batch.questions), batch.targets)


def cross_entropy(log_p: Tensor, targets: Targets, weights: Tensor | float = 1.0) -> Tensor:
    """Return the mean cross-entropy per question of `log_p`, from `log_probabilities`, and unnormalised `targets`."""
    return -(weights * targets.scores * log_p).sum() / len(log_p)


def binary_cross_entropy(logits: Tensor, targets: Targets) -> Tensor:
    """Return the sigmoid cross-entropy of `logits`, summed over answers and averaged over questions."""
    logits = logits.float()
    return (F.softplus(logits).sum() - (targets.scores * targets.pick(logits)).sum()) / len(logits)


def compute_sampled_cross_entropy(logits_by_term: dict[str, Tensor], targets: Targets) -> dict[str, Tensor]:
    """Sample one label per question in proportion to its votes, and return each term's cross-entropy against it."""
    sampled_indices = (targets.votes / torch.empty_like(targets.votes).exponential_()).argmax(1, keepdim=True)
    has_label = targets.votes[:, :1] > 0
    return {
        name: -(has_label * log_probabilities(logits, targets).gather(1, sampled_indices)).mean()
        for name, logits in logits_by_term.items()
    }


def unexplained(targets: Targets, bias_logits: Tensor) -> Targets:
    """Return `targets` with GGE's residual scores: each decreases as its logit in `bias_logits` increases."""
    return replace(targets, scores=2 * targets.scores * (-2 * targets.scores * bias_logits).sigmoid())


def compute_focal_weights(log_p: Tensor, gamma: float) -> Tensor:
    """Return `(1 - p) ** gamma`. Near p = 1, `expm1` keeps 1 - p accurate and the clamp keeps the gradient finite."""
    return (-torch.expm1(log_p)).clamp(min=1e-12) ** gamma


def perceptron(*widths: int) -> nn.Sequential:
    """Build linear layers with ReLU between them. `widths` are the input, hidden and output widths."""
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
