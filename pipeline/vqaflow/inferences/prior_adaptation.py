"""Prior adaptation: estimates each question type's new answer prior from the images of the unlabelled questions."""

from collections.abc import Iterable

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from vqaflow.inferences.base import BaseInference, Known, Unlabelled
from vqaflow.models.batch import Batch
from vqaflow.options import InferenceSettings, Rate

FREQUENT_ANSWER_COUNT = 16  # per question type; each has a separate weight, and all other answers share one
DEGREES_OF_FREEDOM = 20  # of the residual's t distribution, which down-weights differences that no prior explains
VARIANCE_FLOOR = 1e-9  # probabilities with a lower variance are treated as equal


class Settings(InferenceSettings):
    transductive = True
    passes = 14

    penalty: PositiveFloat = 3
    """λ: the weight of the L2 penalty on the shift from the training prior."""
    images: PositiveInt = 12
    """The number of training images paired with each question, to estimate the model's outputs for each answer."""
    plausible: Rate = 0.1
    """The minimum probability of a predicted answer, relative to the highest. It keeps confident answers unchanged."""


class Inference(BaseInference):
    def __init__(self, settings: Settings, known: Known) -> None:
        super().__init__(settings, known)
        self.priors, self.question_counts = known.priors, known.types.counts
        self.shifts = nn.Buffer(torch.zeros_like(known.priors))  # logit offsets, question types × answers

    def adapt(self, model: nn.Module, questions: Unlabelled) -> None:
        """Fit each type's `shifts` so that reweighted outputs with training images match the mean on `questions`."""
        answer_count = min(FREQUENT_ANSWER_COUNT, self.priors.shape[1])
        for type_index, subset in questions.by_type():
            labels = self.priors[type_index].topk(answer_count).indices.to(self.shifts.device)
            test_outputs, _ = _collect_outputs(model, subset.batches(), labels)
            passes = subset.with_training_images(self.settings.images)
            results = [_collect_outputs(model, batches, labels) for batches in passes]
            outputs, targets = map(torch.stack, zip(*results, strict=True))
            count = int(self.question_counts[type_index] if type_index >= 0 else 0) or int(self.question_counts.sum())
            log_weights = fit_log_weights(test_outputs, outputs, targets, count, self.settings.penalty).to(self.shifts)
            self.shifts[type_index] = log_weights[-1]
            self.shifts[type_index, labels] = log_weights[:-1]

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return the logits plus `shifts`, with -inf for answers whose relative probability is below `plausible`."""
        logits = model(batch).logits.float()
        is_implausible = (logits - logits.amax(1, keepdim=True)).exp() < self.settings.plausible
        return (logits + self.shifts[batch.targets.question_types]).masked_fill(is_implausible, -torch.inf)


def fit_log_weights(
    test_outputs: Tensor, training_outputs: Tensor, training_targets: Tensor, training_count: int, penalty: float
) -> Tensor:
    """Return the answers' log-weights that reweight `training_outputs` to the mean of `test_outputs`.

    `test_outputs` is questions × answers. `training_outputs` (with training images) and `training_targets` (of those
    images) are images × questions × answers. An extra, last weight applies to all other answers.
    """
    centered = (training_outputs - training_outputs.mean(0)).flatten(0, 1)
    covariance = centered.T @ centered / len(centered) * (1 / len(test_outputs) + 1 / training_count)
    precision = torch.linalg.inv(covariance + VARIANCE_FLOOR * torch.eye(len(covariance)))
    targets = torch.cat([training_targets, 1 - training_targets.sum(2, keepdim=True)], 2).flatten(0, 1)
    target_sums, output_sums, mean = targets.sum(0), targets.T @ training_outputs.flatten(0, 1), test_outputs.mean(0)
    log_weights = torch.zeros_like(target_sums, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_weights], max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        weights = log_weights.softmax(0)
        residual = mean - weights @ output_sums / (weights @ target_sums)
        fit_loss = (DEGREES_OF_FREEDOM + len(mean)) * torch.log1p(residual @ precision @ residual / DEGREES_OF_FREEDOM)
        loss = fit_loss + penalty * log_weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return log_weights.detach()


def _collect_outputs(model: nn.Module, batches: Iterable[Batch], labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities from `model` and the normalised targets of `batches`, both at the answers `labels`."""
    probabilities, normalised_targets = [], []
    for batch in batches:
        logits = model(batch).logits
        targets = batch.targets.dense(logits.shape[1])
        probabilities.append(logits.softmax(1, dtype=torch.float32)[:, labels])
        normalised_targets.append(targets[:, labels] / targets.sum(1, keepdim=True).clamp(min=1))
    return torch.cat(probabilities).cpu().double(), torch.cat(normalised_targets).cpu().double()
