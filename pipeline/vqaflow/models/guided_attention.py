"""Question-guided attention (Teney et al. 2018), with the encoders and fusions of Bose et al. (2021)."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, Output, Questions, Sizes
from vqaflow.models.layers import Dropout, NormedLinear, WordEmbedding
from vqaflow.models.parts.linear import prepare_weights_on_gpu
from vqaflow.models.parts.recurrent import GRU, LSTM
from vqaflow.options import ModelSettings, Width

MFB_MODULE_COUNT = 2
SQRT_EPSILON = 1e-8  # keeps the derivative of the square root finite at 0


class Settings(ModelSettings):
    cost = 2

    encoder: Literal["gru", "lstm", "bert"] = "gru"
    """The question encoder. `bert` is a linear projection of frozen, pooled BERT vectors."""
    two_way: bool = False
    """Use a bidirectional recurrent encoder."""
    bert: str = "google-bert/bert-base-uncased"
    """The BERT checkpoint: a repository on the Hugging Face hub, or a directory."""
    hidden: Width = 1280
    fusion: Literal["product", "mfb"] = "mfb"
    mfb_output: Width = 1000
    """The output width of each of the two MFB modules."""
    mfb_factor: PositiveInt = 5
    activation: Literal["leaky_relu", "tanh"] = "leaky_relu"

    def sentence_encoder(self) -> str | None:
        return self.bert if self.encoder == "bert" else None


class Model(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        hidden = settings.hidden
        self.activation = nn.Tanh() if settings.activation == "tanh" else nn.LeakyReLU(0.01)
        self.encoder = (SentenceProjection if settings.encoder == "bert" else RecurrentQuestionEncoder)(settings, sizes)
        self.question_width = self.encoder.output_width
        self.attend = NormedLinear(sizes.region_width + self.question_width, hidden)
        self.attention_score = nn.Sequential(self.activation, Dropout(0.3), NormedLinear(hidden, 1))
        self.fuse_question = self._build_linear_activation_dropout(self.question_width, hidden, 0.1)
        self.fuse_image = self._build_linear_activation_dropout(sizes.region_width, hidden, 0.1)
        self.mfb = MFB(hidden, settings.mfb_output, settings.mfb_factor) if settings.fusion == "mfb" else None
        self.joint_width = MFB_MODULE_COUNT * settings.mfb_output if self.mfb else hidden
        hidden_layer = self._build_linear_activation_dropout(self.joint_width, 2 * hidden, 0.5)
        self.classifier = nn.Sequential(hidden_layer, NormedLinear(2 * hidden, sizes.answers))

    @prepare_weights_on_gpu
    def forward(self, batch: Batch) -> Output:
        regions, question = batch.regions, self.encoder(batch.questions)
        # Split the layer's weight instead of concatenating its inputs, so that each question is projected only once.
        region_weight, question_weight = self.attend.weight.split([regions.features.shape[1], self.question_width], 1)
        projected = regions.per_question(F.linear(regions.features, region_weight))
        projected = projected + regions.layout.repeat(F.linear(question, question_weight, self.attend.bias))
        attention = regions.layout.softmax(self.attention_score(projected).squeeze(1))
        image = regions.pool_features(attention)

        fusion_inputs = self.fuse_question(question), self.fuse_image(image)
        joint = self.mfb(*fusion_inputs) if self.mfb else torch.mul(*fusion_inputs)
        return Output(self.classifier(joint), question, joint, attention)

    def _build_linear_activation_dropout(self, input_width: int, output_width: int, dropout: float) -> nn.Sequential:
        return nn.Sequential(NormedLinear(input_width, output_width), self.activation, Dropout(dropout))


class RecurrentQuestionEncoder(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        rnn_class = GRU if settings.encoder == "gru" else LSTM
        self.max_tokens, self.output_width = sizes.max_tokens, settings.hidden * (2 if settings.two_way else 1)
        self.embedding = nn.Sequential(WordEmbedding(sizes), Dropout(0.4))
        self.forwards = rnn_class(sizes.word_width, settings.hidden)
        self.backwards = rnn_class(sizes.word_width, settings.hidden) if settings.two_way else None

    def forward(self, questions: Questions) -> Tensor:
        words, layout = self.embedding(questions.words), questions.layout
        forward_output = self.forwards.encode_left_padded(words, layout, self.max_tokens)
        if self.backwards is None:
            return forward_output
        backward_output = self.backwards.encode_right_padded(layout.reverse_sequences(words), layout, self.max_tokens)
        return torch.cat([forward_output, backward_output], 1)


class SentenceProjection(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        self.output_width = settings.hidden
        self.project = nn.Linear(sizes.sentence_width, settings.hidden)
        nn.init.kaiming_normal_(self.project.weight, a=0.01)

    def forward(self, questions: Questions) -> Tensor:
        return self.project(questions.sentences)


class MFB(nn.Module):
    """Multi-modal factorized bilinear pooling (Yu et al. 2017), as a cascade of two modules."""

    def __init__(self, input_width: int, output_width: int, factor_count: int) -> None:
        super().__init__()
        self.factor_shape = (MFB_MODULE_COUNT, output_width, factor_count)
        self.question = nn.Linear(input_width, MFB_MODULE_COUNT * output_width * factor_count)
        self.image = nn.Linear(input_width, self.question.out_features)
        for projection in (self.question, self.image):
            nn.init.kaiming_normal_(projection.weight, a=0.01)

    def pool_factors(self, question: Tensor, image: Tensor) -> Tensor:
        """Return each module's unnormalised bilinear form. The second module's factors are scaled by the first's."""
        first, second = (self.question(question) * self.image(image)).unflatten(1, self.factor_shape).unbind(1)
        return torch.stack([factors.sum(2, dtype=torch.float32) for factors in (first, first * second)], 1)

    def forward(self, question: Tensor, image: Tensor) -> Tensor:
        pooled = self.pool_factors(question, image)
        return F.normalize(pooled.sign() * (pooled.abs() + SQRT_EPSILON).sqrt(), dim=2).flatten(1)
