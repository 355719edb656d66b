"""BAN: bilinear attention networks (Kim, Jun and Zhang 2018), with the counting module."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.attention import LengthGroups, PerGroup
from vqaflow.models.batch import Batch, Output, Regions, Sizes, compute_inner_products
from vqaflow.models.layers import Dropout, NormedLinear, WordEmbedding, build_classifier
from vqaflow.models.parts.linear import get_autocast_dtype, prepare_weights_on_gpu
from vqaflow.models.parts.recurrent import GRU
from vqaflow.options import ModelSettings, Rate, Width

ATTENTION_RANK = 3
MAX_OBJECT_COUNT = 10
SEGMENT_COUNT = 16  # per piecewise linear function of the counting module


class Settings(ModelSettings):
    cost = 8

    hidden: Width = 1280
    glimpses: PositiveInt = 8
    """The number of attention maps. Each map has separate layers."""
    counter: bool = True
    """Use the counting module, which reads at most the ten regions with the highest attention logits."""
    second_embedding: Literal["trained", "frozen", "none"] = "trained"
    """A second word embedding, which is concatenated with the first."""
    glimpse_rank: PositiveInt = 1
    """The width of a glimpse's projections, as a multiple of `hidden`. OpenVQA's BAN uses 3."""
    dropout: Rate = 0.2
    """The dropout probability before each projection. The attention's region keys and the classifier use 0.5."""


class Model(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        hidden = self.question_width = self.joint_width = settings.hidden
        self.max_tokens = sizes.max_tokens
        self.embeddings = nn.ModuleList([WordEmbedding(sizes)])
        if settings.second_embedding != "none":
            self.embeddings.append(WordEmbedding(sizes).requires_grad_(settings.second_embedding == "trained"))
        self.encoder = GRU(len(self.embeddings) * sizes.word_width, hidden)
        self.attend_regions = NormedLinear(sizes.region_width, ATTENTION_RANK * hidden, settings.dropout, relu=True)
        self.attend_words = NormedLinear(hidden, ATTENTION_RANK * hidden, settings.dropout, relu=True)
        self.attention_dropout = Dropout(0.5)
        self.attention_score = NormedLinear(ATTENTION_RANK * hidden, settings.glimpses)
        self.attention_score.initialize_weight(torch.randn(settings.glimpses, ATTENTION_RANK * hidden))
        nn.init.normal_(self.attention_score.bias)
        self.glimpses = nn.ModuleList(Glimpse(settings, sizes) for _ in range(settings.glimpses))
        self.counter = ObjectCounter() if settings.counter else None
        self.classifier = build_classifier(hidden, 2 * hidden, sizes.answers, dropout=0.5)

    @prepare_weights_on_gpu
    def forward(self, batch: Batch) -> Output:
        questions, regions = batch.questions, batch.regions
        # The reference implementation does not mask a question's padding, so all positions affect the output.
        embedded = torch.cat([embedding(questions.words) for embedding in self.embeddings], 1)
        encoded = self.encoder.encode_all_positions(embedded, questions.layout, self.max_tokens)
        # Cast once for all glimpses. They pass this dtype to sum(), which CUDA autocast would otherwise run in float32.
        dtype = get_autocast_dtype(self.attention_score.bias)
        words = encoded.to(dtype)

        groups = LengthGroups(regions.layout)
        logits = self._compute_attention_logits(words, regions, groups)
        maps = [group.flatten(2).softmax(2).view_as(group) for group in logits]
        counts: tuple[Tensor | None, ...] = (None,) * len(self.glimpses)
        if self.counter:
            region_logits = groups.pack([group.amax(2).mT for group in logits])
            boxes = regions.layout.pad(regions.per_question(regions.boxes))
            counts = self.counter(boxes, regions.layout.pad(region_logits, -torch.inf).mT).to(dtype).unbind(1)
        maps_by_glimpse = zip(*(group.to(dtype).unbind(1) for group in maps), strict=True)
        for glimpse, glimpse_maps, count in zip(self.glimpses, maps_by_glimpse, counts, strict=True):
            words = words + glimpse(words, regions, groups, glimpse_maps, count).unsqueeze(1)

        joint = words.sum(1)
        attention = groups.pack([group.sum(2).mean(1) for group in maps])
        return Output(self.classifier(joint), encoded.mean(1), joint, attention, encoded)

    def _compute_attention_logits(self, words: Tensor, regions: Regions, groups: LengthGroups) -> PerGroup:
        """Return the bilinear attention logits of each of `groups`: questions × glimpses × words × regions."""
        keys = groups.pad(self.attention_dropout(regions.per_question(self.attend_regions(regions.features))))
        queries = groups.split(self.attend_words(words))
        weight, bias = self.attention_score.weight, self.attention_score.bias
        logits = []
        for key, query, mask in zip(keys, queries, groups.build_additive_masks(bias.dtype), strict=True):
            products = compute_inner_products((query[:, None] * weight[:, None]).flatten(1, 2), key)
            logits.append(products.unflatten(1, (len(weight), -1)) + (bias[:, None, None] + mask))
        return logits


class Glimpse(nn.Module):
    def __init__(self, settings: Settings, sizes: Sizes) -> None:
        super().__init__()
        hidden, self.rank = settings.hidden, settings.glimpse_rank
        self.regions = NormedLinear(sizes.region_width, self.rank * hidden, settings.dropout, relu=True)
        self.words = NormedLinear(hidden, self.rank * hidden, settings.dropout, relu=True)
        self.project = NormedLinear(hidden, hidden, settings.dropout)
        self.count = NormedLinear(MAX_OBJECT_COUNT + 1, hidden, relu=True) if settings.counter else None

    def forward(self, words: Tensor, regions: Regions, groups: LengthGroups, maps: PerGroup, count: Tensor) -> Tensor:
        """Return one vector per question to add to its `words`: bilinear pooling by `maps`, plus projected `count`."""
        values = groups.pad(regions.per_question(self.regions(regions.features)))
        per_group = zip(maps, values, groups.split(self.words(words)), strict=True)
        products = [torch.bmm(attention, value) * query for attention, value, query in per_group]
        pooled = groups.join([product.sum(1, dtype=words.dtype) for product in products])
        if self.rank > 1:
            pooled = pooled.unflatten(1, (-1, self.rank)).sum(2, dtype=words.dtype)
        residual = self.project(pooled)
        return residual + self.count(count) if self.count else residual


class ObjectCounter(nn.Module):
    """The counting module of Zhang, Hare and Prügel-Bennett (2018), which counts overlapping boxes once."""

    def __init__(self) -> None:
        super().__init__()
        # Eight learned monotonic piecewise linear functions on [0, 1], each initialised to the identity.
        self.slopes = nn.Parameter(F.pad(torch.ones(8, SEGMENT_COUNT), (1, 0)))

    def forward(self, boxes: Tensor, logits: Tensor) -> Tensor:
        """Return a soft one-hot count of `boxes` for each glimpse. `logits` is questions × glimpses × regions."""
        if (pad_count := MAX_OBJECT_COUNT - logits.shape[2]) > 0:
            boxes, logits = F.pad(boxes, (0, 0, 0, pad_count)), F.pad(logits, (0, pad_count), value=-torch.inf)
        logits, top_indices = logits.float().topk(MAX_OBJECT_COUNT)
        attention = logits.sigmoid()
        column, row = attention[..., :, None], attention[..., None, :]
        outer, closeness = column * row, 1 - (column - row).abs()
        distance = 1 - _compute_pairwise_iou(torch.take_along_dim(boxes[:, None], top_indices[..., None], 2))
        # f[i] is function i at its argument. Seven functions are evaluated together, to save kernel launches.
        segments = self._compute_segments()
        arguments = [outer, distance, closeness, outer, distance, column.expand_as(outer), distance]
        f = _apply_piecewise_linear(segments[:7], torch.stack(arguments)).unbind()

        adjacency, f2_segments = f[3] * f[4], segments[2:3]
        differences = (adjacency[None, ..., :, None] - adjacency[None, ..., None, :]).abs()
        agreement = _apply_piecewise_linear(f2_segments, 1 - differences)
        # Multiply by summing logarithms, because the gradient of prod() synchronises with the GPU.
        similarity = agreement.squeeze(0).clamp(min=1e-30).log().sum(2).exp()
        duplicate_counts = (similarity * f[2]).sum(3)

        edges = f[0] * f[1] / (duplicate_counts[..., :, None] * duplicate_counts[..., None, :])
        self_loops = f[0].diagonal(0, 2, 3) / duplicate_counts
        count = (edges.sum((2, 3)) + self_loops.sum(2) + 1e-20).sqrt().clamp(max=MAX_OBJECT_COUNT)
        soft_one_hot = (1 - (count[..., None] - torch.arange(MAX_OBJECT_COUNT + 1, device=count.device)).abs()).relu()
        confidence = ((f[5] - 0.5).abs() + (f[6] - 0.5).abs()).mean((2, 3))
        return soft_one_hot * _apply_piecewise_linear(segments[7:], confidence[None, ..., None]).squeeze(0)

    def _compute_segments(self) -> Tensor:
        """Return the start value and the increment of each linear segment: functions × 2 × segments."""
        steps = self.slopes.abs()
        steps = steps / steps.sum(1, keepdim=True)
        increments = torch.cat([steps[:, 1:], steps[:, -1:]], 1)
        return torch.stack([steps.cumsum(1), increments], 1)


def _apply_piecewise_linear(segments: Tensor, inputs: Tensor) -> Tensor:
    """Evaluate the piecewise linear function `segments[i]` elementwise on the stack of matrices `inputs[i]`."""
    scaled = SEGMENT_COUNT * inputs
    segment_indices = scaled.detach().long().clamp(0, SEGMENT_COUNT)
    # Each matrix indexes a separate copy of the table. With a shared table, the backward pass would make a million
    # atomic additions to a single element, which a GPU serialises.
    flat_indices = segment_indices.flatten(1, -3).flatten(2)
    tables = segments[:, :, None].expand(-1, -1, flat_indices.shape[1], -1)
    gathered = tables.gather(3, flat_indices[:, None].expand(-1, 2, -1, -1))
    starts, increments = gathered.view(len(inputs), 2, *inputs.shape[1:]).unbind(1)
    return starts + (scaled - segment_indices) * increments


def _compute_pairwise_iou(boxes: Tensor) -> Tensor:
    left, right = boxes[..., :, None, :], boxes[..., None, :, :]
    intersections = (torch.minimum(left, right)[..., 2:] - torch.maximum(left, right)[..., :2]).clamp(min=0).prod(-1)
    areas = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)
    return intersections / (areas[..., :, None] + areas[..., None, :] - intersections + 1e-12)
