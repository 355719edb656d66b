"""The wider UpDn with two attention heads, on which SSL and SCR were published."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, Output, Regions, Sizes
from vqaflow.models.layers import Dropout, NormedLinear, WordEmbedding, build_classifier
from vqaflow.models.parts.linear import prepare_weights_on_gpu
from vqaflow.models.parts.recurrent import GRU
from vqaflow.options import ModelSettings, Width


class Settings(ModelSettings):
    cost = 4

    hidden: Width = 1280
    batch_norm: bool = False
    """Apply batch normalisation to the fused vector, as SSL does."""
    padding: Literal["left", "right"] = "left"
    """The side on which questions are padded. The GRU's final output is used in both cases. SSL pads on the right."""


def build_relu_layer(input_width: int, output_width: int, dropout: float) -> nn.Sequential:
    return nn.Sequential(NormedLinear(input_width, output_width, relu=True), Dropout(dropout))


class RegionAttentionHead(nn.Module):
    def __init__(self, region_width: int, hidden_width: int) -> None:
        super().__init__()
        self.regions = build_relu_layer(region_width, hidden_width, 0.2)
        self.question = build_relu_layer(hidden_width, hidden_width, 0.2)
        self.score = nn.Sequential(build_relu_layer(hidden_width, hidden_width, 0.2), NormedLinear(hidden_width, 1))

    def forward(self, question: Tensor, regions: Regions) -> Tensor:
        product = regions.per_question(self.regions(regions.features)) * regions.layout.repeat(self.question(question))
        return regions.layout.softmax(self.score(product).squeeze(1))


class Model(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        hidden = self.question_width = self.joint_width = settings.hidden
        self.max_tokens, self.pads_left = sizes.max_tokens, settings.padding == "left"
        self.embedding = nn.Sequential(WordEmbedding(sizes), Dropout(0.4))
        self.encoder = GRU(sizes.word_width, hidden)
        self.heads = nn.ModuleList(RegionAttentionHead(sizes.region_width, hidden) for _ in range(2))
        self.fuse_image = build_relu_layer(sizes.region_width, hidden, 0.1)
        self.fuse_question = build_relu_layer(hidden, hidden, 0.1)
        self.norm = nn.BatchNorm1d(hidden, affine=False) if settings.batch_norm else None
        self.classifier = build_classifier(hidden, 2 * hidden, sizes.answers, dropout=0.5)

    @prepare_weights_on_gpu
    def forward(self, batch: Batch) -> Output:
        questions, regions = batch.questions, batch.regions
        encode = self.encoder.encode_left_padded if self.pads_left else self.encoder.encode_right_padded
        question = encode(self.embedding(questions.words), questions.layout, self.max_tokens)
        attention = self.heads[0](question, regions) + self.heads[1](question, regions)
        image = regions.pool_features(attention)
        joint = fused = self.fuse_question(question) * self.fuse_image(image)
        if self.norm:  # an epoch's last batch may have only one question, which gives no batch statistics
            is_training = self.training and len(joint) > 1
            joint = F.batch_norm(joint.float(), self.norm.running_mean, self.norm.running_var, training=is_training)
        return Output(self.classifier(joint), question, joint, attention / 2, image=image, fused=fused)
