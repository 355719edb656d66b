"""LP-Focal's first phase: trains the model and the question-only branch, each with cross-entropy."""

import torch
from torch import Tensor, nn

from vqaflow import seeds
from vqaflow.gpu import devices
from vqaflow.models.batch import Batch, Questions, Sizes
from vqaflow.models.layers import NormedLinear, WordEmbedding, build_classifier
from vqaflow.models.parts.recurrent import LSTM
from vqaflow.objectives.base import BaseObjective, Task, compute_log_priors, cross_entropy, log_probabilities
from vqaflow.options import ObjectiveSettings, Width


class Settings(ObjectiveSettings):
    baseline = None

    keep_optimizer: bool = True
    branch_hidden: Width = 1024


class Objective(BaseObjective):
    def __init__(self, settings: Settings, task: Task) -> None:
        super().__init__(settings, task)
        self.branch = QuestionOnlyBranch(task.sizes, settings.branch_hidden)

    def forward(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        return {
            "answer": cross_entropy(log_probabilities(model(batch).logits, batch.targets), batch.targets),
            "question_only": cross_entropy(compute_log_priors(self.branch, batch), batch.targets),
        }


class QuestionOnlyBranch(nn.Module):
    """Learns the language prior from the question alone. It shares no parameters with the main model."""

    def __init__(self, sizes: Sizes, hidden_width: int) -> None:
        super().__init__()
        self.embedding = WordEmbedding(sizes)
        self.encoder = LSTM(sizes.word_width, hidden_width)
        self.project = NormedLinear(hidden_width, hidden_width, relu=True)
        self.classifier = build_classifier(hidden_width, 2 * hidden_width, sizes.answers, dropout=0.5)

    def forward(self, questions: Questions) -> Tensor:
        outputs = self.encoder(self.embedding(questions.words), questions.layout)
        features = self.project(questions.layout.sum(outputs))
        # Use a separate random stream, so that the branch does not change the main model's dropout masks.
        with torch.random.fork_rng([features.device] if features.is_cuda else []):
            devices.seed_device(features.device, seeds.derive_seed(torch.initial_seed(), "branch"))
            return self.classifier(features)
