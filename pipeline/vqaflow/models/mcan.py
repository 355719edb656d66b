"""MCAN: deep modular co-attention networks (Yu et al. 2019). Sequences are padded only inside attention."""

from collections.abc import Sequence
from typing import Self, cast

import numpy as np
import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.attention import HeadLayout, LengthGroups, create_head_layout, select_attention_kernels
from vqaflow.models.batch import Batch, Output, RaggedLayout, Sizes, to_device
from vqaflow.models.layers import Dropout, WordEmbedding
from vqaflow.models.parts.linear import PreparableLayer, apply_linear, get_autocast_dtype, prepare_weights_on_gpu
from vqaflow.models.parts.recurrent import LSTM
from vqaflow.options import ModelSettings, Rate, Width


class Settings(ModelSettings):
    cost = 10
    recipe = {"learning_rate": 1e-4, "batch_size": 64, "betas": (0.9, 0.98), "epsilon": 1e-9, "clip": None}

    hidden: Width = 512
    """The model width: 512 for MCAN-small, or 1024 for MCAN-large, which uses a learning rate of 5e-5."""
    layers: PositiveInt = 6
    """The number of layers in each of the encoder and the decoder."""
    heads: PositiveInt = 8
    pooling_hidden: Width = 512
    """The hidden width of the attention pooling. MCAN-small and MCAN-large both use 512."""
    dropout: Rate = 0.1

    @model_validator(mode="after")
    def _check_hidden_divisible_by_heads(self) -> Self:
        if self.hidden % self.heads:
            raise ValueError(f"hidden ({self.hidden}) must be a multiple of heads ({self.heads})")
        return self


class PreparableLinear(nn.Linear, PreparableLayer):
    def forward(self, rows: Tensor) -> Tensor:
        return apply_linear(rows, *self.get_weight_and_bias())


class UnbiasedLayerNorm(nn.LayerNorm, PreparableLayer):
    """Layer normalisation by the unbiased standard deviation, as in OpenVQA. This only rescales the weight."""

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-12)

    @classmethod
    def compute_weights(cls, layers: Sequence[Self], dtype: torch.dtype) -> Sequence[Tensor]:
        """Return each weight times sqrt(1 - 1 / width), which corrects the biased variance of `F.layer_norm`."""
        widths = [len(layer.weight) for layer in layers]
        weights = torch.cat([layer.weight for layer in layers])
        scales = np.repeat([(1 - 1 / width) ** 0.5 for width in widths], widths).astype(np.float32)
        return (weights * to_device(scales, weights.device)).split(widths)

    def forward(self, rows: Tensor) -> Tensor:
        weight, bias = self.prepared_tensors or (self.compute_weights([self], rows.dtype)[0], self.bias)
        # Keep the dtype of `rows`, as CPU autocast does. CUDA autocast would cast to float32, and the next layer would
        # cast back. The mean and the standard deviation are computed in float32 in both cases.
        with torch.autocast(rows.device.type, enabled=False):
            return F.layer_norm(rows, self.normalized_shape, weight, bias, self.eps)


class ResidualOutput(nn.Module):
    """The last step of every sub-layer: projection, dropout, residual connection and layer normalisation."""

    def __init__(self, input_width: int, settings: Settings) -> None:
        super().__init__()
        self.output = PreparableLinear(input_width, settings.hidden)
        self.dropout, self.norm = Dropout(settings.dropout), UnbiasedLayerNorm(settings.hidden)

    def forward(self, rows: Tensor, update: Tensor) -> Tensor:
        """Project `update`, apply dropout, add the residual `rows`, and return the layer normalisation of the sum."""
        return self.norm(self.dropout(self.output(update), residual=rows))


class MultiHeadAttention(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.query = PreparableLinear(settings.hidden, settings.hidden)
        self.key_and_value = PreparableLinear(settings.hidden, 2 * settings.hidden)
        self.dropout, self.residual = Dropout(settings.dropout), ResidualOutput(settings.hidden, settings)

    def forward(self, rows: Tensor, heads: HeadLayout, guide: tuple[Tensor, HeadLayout] | None = None) -> Tensor:
        """Apply self-attention to `rows`, or cross-attention to the rows and head layout in `guide` if it is given."""
        if guide:
            guide_rows, guide_heads = guide
            (query,) = heads.split(self.query(rows), 1)
            key, value = guide_heads.split(self.key_and_value(guide_rows), 2)
        else:
            guide_heads = heads
            pairs = zip(self.query.get_weight_and_bias(), self.key_and_value.get_weight_and_bias(), strict=True)
            weight, bias = map(torch.cat, pairs)
            query, key, value = heads.split(apply_linear(rows, weight, bias), 3)
        return self.residual(rows, heads.attend(query, key, value, guide_heads, self.dropout))


class FeedForwardExpansion(nn.Sequential):
    """A linear layer, ReLU and dropout, with few passes over the outputs, which are the model's largest tensors."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(PreparableLinear(settings.hidden, 4 * settings.hidden), Dropout(settings.dropout))

    def forward(self, rows: Tensor) -> Tensor:
        linear, dropout = cast(PreparableLinear, self[0]), cast(Dropout, self[1])
        weight, bias = linear.get_weight_and_bias()
        if rows.is_cuda or not dropout.is_active:
            return dropout(apply_linear(rows, weight, bias, relu=True))
        # Apply dropout's scale to the inputs, which are smaller. The in-place mask can bypass autograd, because the
        # ReLU's backward pass reads the masked outputs and propagates no gradient where they are zero.
        outputs = apply_linear(rows * dropout.scale, weight, bias * dropout.scale, relu=True)
        values = outputs.data.view(torch.int16) if outputs.dtype == torch.bfloat16 else outputs.data
        values.mul_(dropout.sample_keep_mask(outputs.shape))
        return outputs


class CoAttentionLayer(nn.Module):
    def __init__(self, settings: Settings, guided: bool) -> None:
        super().__init__()
        self.own = MultiHeadAttention(settings)  # self-attention
        self.guided = MultiHeadAttention(settings) if guided else None  # cross-attention to the question
        self.widen = FeedForwardExpansion(settings)  # the feed-forward block's first layer
        self.narrow = ResidualOutput(4 * settings.hidden, settings)  # the feed-forward block's second layer

    def forward(self, rows: Tensor, heads: HeadLayout, guide: tuple[Tensor, HeadLayout] | None = None) -> Tensor:
        rows = self.own(rows, heads)
        if self.guided:
            rows = self.guided(rows, heads, guide)
        return self.narrow(rows, self.widen(rows))


class AttentionPooling(nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        hidden_layer = PreparableLinear(settings.hidden, settings.pooling_hidden)
        score_layer = PreparableLinear(settings.pooling_hidden, 1)
        self.score = nn.Sequential(hidden_layer, nn.ReLU(), Dropout(settings.dropout), score_layer)
        self.project = PreparableLinear(settings.hidden, 2 * settings.hidden)

    def forward(self, rows: Tensor, layout: RaggedLayout) -> tuple[Tensor, Tensor]:
        """Return one pooled vector per question, and the attention weight of each of the packed `rows`."""
        weights = layout.softmax(self.score(rows).squeeze(1))
        return self.project(layout.weighted_sum(weights, rows)), weights


class Model(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        self.question_width = self.joint_width = 2 * settings.hidden
        self.head_count = settings.heads
        self.embedding = WordEmbedding(sizes)
        self.reader = LSTM(sizes.word_width, settings.hidden)  # encodes the words before the attention layers
        self.adapter = PreparableLinear(sizes.region_width, settings.hidden)  # projects the region features
        self.encoder = nn.ModuleList(CoAttentionLayer(settings, guided=False) for _ in range(settings.layers))
        self.decoder = nn.ModuleList(CoAttentionLayer(settings, guided=True) for _ in range(settings.layers))
        self.pool_words, self.pool_regions = AttentionPooling(settings), AttentionPooling(settings)
        self.norm = UnbiasedLayerNorm(self.joint_width)
        self.classifier = PreparableLinear(self.joint_width, sizes.answers)

    @prepare_weights_on_gpu
    def forward(self, batch: Batch) -> Output:
        questions, regions = batch.questions, batch.regions
        dtype = get_autocast_dtype(self.adapter.weight)
        words = self.reader(self.embedding(questions.words), questions.layout).to(dtype)
        word_heads = create_head_layout(LengthGroups(questions.layout, single_group=True), self.head_count, dtype)
        with select_attention_kernels(second_derivative=False):
            for layer in self.encoder:
                words = layer(words, word_heads)

        region_rows = regions.per_question(self.adapter(regions.features))
        groups = LengthGroups(regions.layout)
        region_heads = create_head_layout(groups, self.head_count, dtype)
        guide_heads = create_head_layout(LengthGroups(questions.layout, grouped_as=groups), self.head_count, dtype)
        # HINT and SCR differentiate the gradient with respect to the features, which needs a second derivative.
        with select_attention_kernels(second_derivative=regions.features.requires_grad):
            for layer in self.decoder:
                region_rows = layer(region_rows, region_heads, (words, guide_heads))

        question, _ = self.pool_words(words, questions.layout)
        image, attention = self.pool_regions(region_rows, regions.layout)
        joint = self.norm(question + image)
        return Output(self.classifier(joint), question, joint, attention, words)
