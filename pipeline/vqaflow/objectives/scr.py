"""SCR's last phase: penalises wrong answers that outrank the ground truth and depend on its most influential region."""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, Task, binary_cross_entropy
from vqaflow.objectives.hint import RegionSensitivity
from vqaflow.objectives.scr_influence import compute_influence_loss
from vqaflow.options import HintedSettings

COMPETING_ANSWER_COUNT = 4


class Settings(HintedSettings):
    passes = 5.5
    recipe = {"epochs": 5, "learning_rate": 1e-5, "schedule": [], "batch_size": 384}

    after: str | None = "scr_influence"
    influence_weight: NonNegativeFloat = 20
    critic_weight: NonNegativeFloat = 1500


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.answer_embeddings = nn.Buffer(F.normalize(task.answer_vectors), persistent=False)

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        sensitivity, layout = RegionSensitivity(model, batch), batch.regions.layout
        logits, labels = sensitivity.logits.float(), batch.targets.labels[:, :1]
        influence_loss, region_indices, is_hinted = compute_influence_loss(sensitivity, batch)

        top_logits, top_answers = logits.topk(min(COMPETING_ANSWER_COUNT, logits.shape[1]))
        margins = (top_logits.sigmoid() - logits.gather(1, labels).sigmoid()).relu() * (batch.targets.scores[:, :1] > 0)
        distances = 1 - (self.answer_embeddings[top_answers] * self.answer_embeddings[labels]).sum(2)
        gaps = (sensitivity.compute_gradients(column) - sensitivity.target_gradients for column in top_logits.T)
        region_gaps = [layout.pad(gap).gather(1, region_indices) for gap in gaps]
        critic = (margins * distances * torch.cat(region_gaps, 1) * is_hinted).sum() / (margins > 0).sum().clamp(min=1)
        return {
            "answer": binary_cross_entropy(logits, batch.targets),
            "influence": self.settings.influence_weight * influence_loss,
            "critic": self.settings.critic_weight * critic,
        }
