"""A user-defined model: multiplies the sum of the projected word embeddings by the sum of the projected regions."""

from torch import nn
from vqaflow.models.batch import Batch, Output, Sizes
from vqaflow.models.layers import WordEmbedding
from vqaflow.options import ModelSettings, Width


class Settings(ModelSettings):
    hidden: Width = 128


class Model(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        self.question_width = self.joint_width = settings.hidden
        self.words = nn.Sequential(WordEmbedding(sizes), nn.Linear(sizes.word_width, settings.hidden))
        self.regions = nn.Sequential(nn.Linear(sizes.region_width, settings.hidden), nn.ReLU())
        self.classifier = nn.Sequential(nn.LayerNorm(settings.hidden), nn.Linear(settings.hidden, sizes.answers))

    def forward(self, batch: Batch) -> Output:
        questions, regions = batch.questions, batch.regions
        question = questions.layout.sum(self.words(questions.words))
        joint = question * regions.layout.sum(regions.per_question(self.regions(regions.features)))
        return Output(self.classifier(joint), question, joint)
