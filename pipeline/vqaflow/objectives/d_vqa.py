"""D-VQA (Wen et al. 2021): question and image bias branches, and a later penalty on mismatched pairs."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, to_device
from vqaflow.models.layers import NormedLinear
from vqaflow.objectives.base import BaseObjective, Task, binary_cross_entropy
from vqaflow.options import ObjectiveSettings


class Settings(ObjectiveSettings):
    baseline = "bce"
    recipe = {"epochs": 25, "schedule": [{"after": 9 + 5 * step, "times": 0.5 / 2**step} for step in range(4)]}
    passes = 3

    alpha: NonNegativeFloat = 3
    """The weight of the penalty on mismatched pairs."""
    wrong_question: NonNegativeFloat = 0.7
    """The weight of the mismatched-question penalty, relative to the mismatched-image penalty."""
    mismatches_after: Annotated[float, Field(ge=0, le=1)] = 0.48
    """The fraction of the epochs after which the penalty applies. The default is 12 of 25."""


class BiasBranch(nn.Module):
    def __init__(self, input_width: int, hidden_width: int, answer_count: int) -> None:
        super().__init__()
        input_layer = NormedLinear(input_width, hidden_width, relu=True)
        self.encode = nn.Sequential(input_layer, NormedLinear(hidden_width, hidden_width, relu=True))
        self.classifier, self.gate = NormedLinear(hidden_width, answer_count), NormedLinear(hidden_width, 1)

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the branch's answer logits, and its gated features, which estimate the bias in `inputs`."""
        features = self.encode(inputs.detach())
        return self.classifier(features), self.gate(features).sigmoid() * features


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        width, answer_count = task.joint_width, task.sizes.answers
        self.question = BiasBranch(task.question_width, width, answer_count)
        self.image = BiasBranch(task.sizes.region_width, width, answer_count)
        self.weigh = NormedLinear(width, 1)  # scores the two branches' bias features, for their weighted sum
        self.debias, self.classifier = NormedLinear(width, width, relu=True), NormedLinear(width, answer_count)

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output = model(batch)
        fused = output.joint if output.fused is None else output.fused
        image = batch.regions.pool_features(output.attention) if output.image is None else output.image
        (question_only, question_bias), (image_only, image_bias) = self.question(output.question), self.image(image)
        biases = torch.stack([question_bias, image_bias])
        bias = (self.weigh(biases).softmax(0) * biases).sum(0)
        debiased = self.debias(fused.detach() - bias)
        logits = {"answer": output.logits, "question_only": question_only, "image_only": image_only}
        logits["debiased"] = self.classifier(debiased)
        losses = {name: binary_cross_entropy(values, batch.targets) for name, values in logits.items()}
        bias_cosine, debiased_cosine = (F.cosine_similarity(fused.float(), other.float()) for other in (bias, debiased))
        losses["contrast"] = F.softplus(bias_cosine - debiased_cosine).mean()
        if self.phase_progress >= self.settings.mismatches_after:
            losses["wrong_image"] = self.settings.alpha * _compute_mismatch_loss(model, batch, use_image_answer=False)
            weight = self.settings.alpha * self.settings.wrong_question
            losses["wrong_question"] = weight * _compute_mismatch_loss(model, batch, use_image_answer=True)
        return losses


def _compute_mismatch_loss(model: nn.Module, batch: Batch, use_image_answer: bool) -> Tensor:
    """Shuffle the images, and return the mean probability of each question's (or each image's) original answer."""
    labels, permutation = batch.targets.majority_labels, torch.randperm(len(batch.targets.labels)).numpy()
    if use_image_answer:
        labels = labels[to_device(permutation, labels.device)]
    logits = model(replace(batch, regions=batch.regions.permute_images(permutation))).logits
    probability = logits.softmax(1, dtype=torch.float32).gather(1, labels.clamp(min=0)[:, None]).squeeze(1)
    return (probability * (labels >= 0)).mean()
