"""GenB (Cho et al. 2023): a second model learns the bias from generated features, and GGE's targets remove it."""

from dataclasses import replace
from itertools import pairwise
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, Regions
from vqaflow.objectives.base import BaseObjective, Learn, Task, binary_cross_entropy, perceptron, unexplained
from vqaflow.options import ObjectiveSettings, Width

NOISE_WIDTH = 128


class Settings(ObjectiveSettings):
    baseline = "bce"
    recipe = {"epochs": 25, "optimizer": "adamax", "batch_size": 512, "schedule": []}
    passes = 3

    hidden: Width = 1024
    """The width of the widest hidden layer of the generator and of the discriminator."""
    distillation: NonNegativeFloat = 5
    """The weight of the loss that distils the main model's logits into the bias model."""
    form: Literal["code", "paper"] = "code"
    """`code` reproduces the gradients of the authors' code. `paper` uses the standard GAN loss and KL divergence."""


class GenerativeBiasModel(nn.Module):
    def __init__(self, task: Task, widths: list[int]) -> None:
        super().__init__()
        self.model = task.new_model()
        layers: list[nn.Module] = []
        for input_width, output_width in pairwise([NOISE_WIDTH, *widths]):
            layers += [nn.Linear(input_width, output_width), nn.BatchNorm1d(output_width, eps=0.8), nn.LeakyReLU(0.2)]
        layers += [nn.Linear(widths[-1], task.sizes.region_width), nn.ReLU()]
        self.generator = _initialize_kaiming(nn.Sequential(*layers))

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits for the questions of `batch`, with region features generated from noise."""
        boxes = batch.regions.per_question(batch.regions.boxes)
        noise = torch.randn(max(2, len(boxes)), NOISE_WIDTH, device=boxes.device)  # batch norm needs two rows
        regions = Regions(self.generator(noise)[: len(boxes)], boxes, batch.regions.layout)
        return self.model(replace(batch, regions=regions)).logits.float()

    @torch.no_grad()
    def predict_from_real_features(self, batch: Batch) -> Tensor:
        was_training = self.model.training
        logits = self.model.eval()(batch).logits
        self.model.train(was_training)
        return logits.float()


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        widths = [max(1, settings.hidden // divisor) for divisor in (4, 2, 1)]
        self.bias = GenerativeBiasModel(task, widths)
        self.discriminator = _initialize_kaiming(perceptron(task.sizes.answers, *widths[::-1], 1))

    def train_on(self, model: nn.Module, batch: Batch, learn: Learn) -> None:
        targets, matches_code = batch.targets, self.settings.form == "code"
        logits, generated = model(batch).logits.float(), self.bias(batch)
        bias_terms = {
            "bias": binary_cross_entropy(generated, targets),
            "generator": self._compute_discriminator_loss(generated, is_real=True),
            "distillation": self.settings.distillation * self._compute_distillation_loss(generated, logits.detach()),
        }
        learn(bias_terms, only=self.bias)

        debiased = unexplained(targets, targets.pick(self.bias.predict_from_real_features(batch)))
        model_terms = {"answer": binary_cross_entropy(logits, replace(debiased, scores=debiased.scores.clamp(max=1)))}
        if matches_code:
            model_terms["realism"] = 2 * self._compute_discriminator_loss(logits, is_real=True)
        learn(model_terms, only=model)

        logits, generated = logits.detach(), generated.detach()
        real_loss = self._compute_discriminator_loss(logits, is_real=True)
        loss = real_loss + self._compute_discriminator_loss(generated, is_real=False)
        if matches_code:  # the authors' code does not clear the gradients of the bias model's step
            loss = loss + real_loss + self._compute_discriminator_loss(generated, is_real=True)
        learn({"discriminator": loss}, only=self.discriminator, clip=False)

    def _compute_discriminator_loss(self, logits: Tensor, is_real: bool) -> Tensor:
        """Return the discriminator's binary cross-entropy on `logits`, with `is_real` as the target."""
        scores = self.discriminator(logits).float()
        return F.softplus(-scores if is_real else scores).mean()

    def _compute_distillation_loss(self, generated: Tensor, logits: Tensor) -> Tensor:
        if self.settings.form == "paper":
            return F.kl_div(generated.log_softmax(1), logits.log_softmax(1), reduction="batchmean", log_target=True)
        # The authors pass raw logits to kl_div of PyTorch 1.2, which ignores targets that are not positive.
        positive = logits.relu()
        return (torch.xlogy(positive, positive) - positive * generated).sum() / len(logits)


def _initialize_kaiming(network: nn.Sequential) -> nn.Sequential:
    for layer in network:
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
            nn.init.zeros_(layer.bias)
    return network
