"""The loss of the LangAtt model (Jing et al. 2020), with terms for question type, yes/no, answer mask and answer."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch
from vqaflow.objectives.base import BaseObjective, Task, cross_entropy, log_probabilities
from vqaflow.options import ObjectiveSettings


class Settings(ObjectiveSettings):
    needs_model = "lang_att"

    mask_loss: Literal["binary", "printed"] = "binary"
    """`binary` is binary cross-entropy. `printed` has only its positive term, which a mask of all ones minimises."""


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.answer_masks = nn.Buffer((task.types.votes > 0).float(), persistent=False)  # question types × answers
        self.category = nn.Linear(task.question_width, len(self.answer_masks))  # classifies the question type

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        output, targets = model(batch), batch.targets
        yes_votes = (targets.votes * output.yes_mask[targets.labels]).sum(1)
        no_votes = (targets.votes * output.no_mask[targets.labels]).sum(1)
        is_yes_no = ((output.yes_mask | output.no_mask)[targets.labels[:, 0]] & (targets.majority_labels >= 0)).float()
        is_other = (1 - is_yes_no)[:, None]

        target_mask = self.answer_masks[targets.question_types]
        mask_loss = target_mask * F.softplus(-output.mask_logits)
        if self.settings.mask_loss == "binary":
            mask_loss = mask_loss + (1 - target_mask) * F.softplus(output.mask_logits)
        vote_targets = replace(targets, scores=F.normalize(targets.votes.float(), p=1))
        yes_fraction = yes_votes / torch.clamp(yes_votes + no_votes, min=1)
        return {
            "category": F.cross_entropy(self.category(output.question).float(), targets.question_types),
            "form": F.binary_cross_entropy_with_logits(output.form_logits, is_yes_no),
            "mask": (is_other * mask_loss).sum(1).mean(),
            "yes_no": F.binary_cross_entropy_with_logits(output.yes_logits, yes_fraction, is_yes_no),
            "answer": cross_entropy(log_probabilities(output.other_logits, vote_targets), vote_targets, is_other),
        }
