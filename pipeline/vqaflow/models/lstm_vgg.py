"""The baseline of Antol et al. (2015): the product of a two-layer LSTM's output and a global image vector."""

from torch import nn

from vqaflow.models.batch import Batch, Output, Sizes
from vqaflow.models.layers import Dropout, WordEmbedding
from vqaflow.models.parts.recurrent import LSTM
from vqaflow.options import ModelSettings, Rate, Width


class Settings(ModelSettings):
    has_attention = False
    lstm_hidden: Width = 512
    hidden: Width = 1024
    """The width of the question and image vectors that are multiplied."""
    classifier_hidden: Width = 1000
    train_embedding: bool = False
    """Train the word embedding. The reference implementation keeps GloVe frozen."""
    dropout: Rate = 0.5


class Model(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        self.question_width = self.joint_width = settings.hidden
        self.embedding = WordEmbedding(sizes).requires_grad_(settings.train_embedding)
        self.lower = LSTM(sizes.word_width, settings.lstm_hidden)
        self.upper = LSTM(settings.lstm_hidden, settings.lstm_hidden)
        self.dropout = Dropout(settings.dropout)
        self.fuse_question = nn.Linear(settings.lstm_hidden, settings.hidden)
        self.fuse_image = nn.Linear(sizes.region_width, settings.hidden)
        self.classifier = nn.Sequential(
            self.dropout,
            nn.Linear(settings.hidden, settings.classifier_hidden),
            nn.Tanh(),
            self.dropout,
            nn.Linear(settings.classifier_hidden, sizes.answers),
        )

    def forward(self, batch: Batch) -> Output:
        layout, regions = batch.questions.layout, batch.regions
        words = self.upper(self.dropout(self.lower(self.embedding(batch.questions.words), layout)), layout)
        question = self.fuse_question(self.dropout(layout.select_last_rows(words))).tanh()
        uniform_weights = regions.layout.softmax(regions.per_question(regions.boxes[:, 0]) * 0)
        joint = question * self.fuse_image(regions.pool_features(uniform_weights)).tanh()
        return Output(self.classifier(joint), question, joint)
