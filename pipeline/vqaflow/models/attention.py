"""Padding and multi-head attention for packed sequences, with the layout and kernels that suit each device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from vqaflow.models.batch import RaggedLayout, compute_inner_products, concatenate_ranges, to_device
from vqaflow.models.layers import Dropout

MAX_LENGTH_RATIO = 1.4  # between the longest and the shortest sequence of a group
MASK_ALIGNMENT = 16  # in elements; fused attention copies a mask whose rows are not aligned to this
MIN_VECTORIZED_KEY_COUNT = 16  # a CPU softmax over fewer elements does not fill a vector register

PerGroup = Sequence[Tensor]  # one tensor for each group of a `LengthGroups`


class PaddingIndex:
    """Maps packed row `i` to padded row `padded_indices[i]`. `pad` applies the mapping, and `pack` inverts it."""

    def __init__(self, padded_indices: np.ndarray, padded_row_count: int, device: torch.device) -> None:
        packed_indices = np.full(padded_row_count, -1)
        packed_indices[padded_indices] = np.arange(len(padded_indices))
        self.padded_indices = to_device(padded_indices, device)
        self.packed_indices = to_device(packed_indices.clip(0), device)
        self.filler_indices = to_device(np.flatnonzero(packed_indices < 0), device)

    def pad(self, packed: Tensor) -> Tensor:
        """Return `packed` in padded order. Filler rows copy `packed[0]` with no gradient, so weight them by 0."""
        return _GatherRows.apply(packed, self.packed_indices, self.pack)

    def pack(self, padded: Tensor) -> Tensor:
        return _GatherRows.apply(padded, self.padded_indices, self._pad_with_zeros)

    def _pad_with_zeros(self, packed: Tensor) -> Tensor:
        return self.pad(packed).index_fill_(0, self.filler_indices, 0)


class LengthGroups:
    """Groups a batch's sequences by length, and pads each group only to its own maximum length."""

    question_indices: list[np.ndarray]

    def __init__(self, layout: RaggedLayout, grouped_as: Self | None = None, single_group: bool = False) -> None:
        """Reuse the grouping of `grouped_as` if it is given. With `single_group`, put all questions in one group."""
        self.layout = layout
        self.question_indices = grouped_as.question_indices if grouped_as else _group_by_length(layout, single_group)
        self.question_counts = [len(indices) for indices in self.question_indices]
        self.max_lengths = [int(layout.lengths[indices].max()) for indices in self.question_indices]
        self.padded_row_counts = np.multiply(self.question_counts, self.max_lengths).tolist()
        self.is_single_group = len(self.question_indices) == 1
        self.is_unpadded = self.is_single_group and layout.is_uniform

    @cached_property
    def padding_index(self) -> PaddingIndex:
        lengths = np.repeat(self.max_lengths, self.question_counts)
        offsets = (np.cumsum(lengths) - lengths)[np.argsort(np.concatenate(self.question_indices))]
        padded_indices = concatenate_ranges(offsets, self.layout.lengths)
        return PaddingIndex(padded_indices, sum(self.padded_row_counts), self.layout.device)

    @cached_property
    def permutation(self) -> PaddingIndex:
        """An index whose `pad` sorts the questions by group, and whose `pack` restores their batch order."""
        return PaddingIndex(np.argsort(np.concatenate(self.question_indices)), len(self.layout), self.layout.device)

    def build_additive_masks(self, dtype: torch.dtype) -> PerGroup:
        """Return one mask per group (questions × 1 × 1 × max length) that is -inf at padding and 0 elsewhere."""
        masks = []
        for indices, length in zip(self.question_indices, self.max_lengths, strict=True):
            is_valid = np.arange(length + -length % MASK_ALIGNMENT) < self.layout.lengths[indices, None, None, None]
            mask = to_device(np.where(is_valid, np.float32(0), -np.inf), self.layout.device)
            masks.append(mask.to(dtype)[..., :length])
        return masks

    def pad(self, packed: Tensor) -> PerGroup:
        """Return one tensor per group (questions × max length × ...). The padding is not zero, so mask it."""
        flat = packed if self.is_unpadded else self.padding_index.pad(packed)
        parts = [flat] if self.is_single_group else flat.split(self.padded_row_counts)
        return [part.unflatten(0, (-1, length)) for part, length in zip(parts, self.max_lengths, strict=True)]

    def pack(self, padded: PerGroup) -> Tensor:
        """Merge the per-group tensors `padded` into one tensor without padding, in batch order. This inverts `pad`."""
        flat = padded[0].flatten(0, 1) if self.is_single_group else torch.cat([part.flatten(0, 1) for part in padded])
        return flat if self.is_unpadded else self.padding_index.pack(flat)

    def split(self, values: Tensor) -> PerGroup:
        """Split `values`, which has one row per question, into one tensor per group. `join` is the inverse."""
        return [values] if self.is_single_group else self.permutation.pad(values).split(self.question_counts)

    def join(self, values: PerGroup) -> Tensor:
        """Merge the per-group `values` into one tensor with one row per question, in batch order."""
        return values[0] if self.is_single_group else self.permutation.pack(torch.cat(list(values)))


class HeadLayout(Protocol):
    """Arranges a batch's packed words or regions by attention head."""

    def split(self, packed: Tensor, part_count: int) -> Sequence[Any]:
        """Split `packed`, rows × (parts × heads × width), into `part_count` per-head queries, keys or values."""

    def attend(self, query: Any, key: Any, value: Any, key_layout: Any, dropout: Dropout) -> Tensor:
        """Return the packed attention output, rows × (heads × width). `key` and `value` are from `key_layout.split`."""


class FusedHeadLayout:
    """The GPU layout: one padded tensor, which the fused attention kernel reads without a copy."""

    def __init__(self, groups: LengthGroups, head_count: int, dtype: torch.dtype) -> None:
        self.groups, self.head_count = groups, head_count
        (self.mask,) = groups.build_additive_masks(dtype)

    def split(self, packed: Tensor, part_count: int) -> Sequence[Tensor]:
        (padded,) = self.groups.pad(packed)
        parts = padded.chunk(part_count, 2) if part_count > 1 else [padded]
        return [part.unflatten(2, (self.head_count, -1)).transpose(1, 2) for part in parts]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, key_layout: Self, dropout: Dropout) -> Tensor:
        dropout_probability = dropout.probability if dropout.is_active else 0
        attended = F.scaled_dot_product_attention(query, key, value, key_layout.mask, dropout_probability)
        return self.groups.pack([attended.transpose(1, 2).flatten(2)])


class GroupedHeadLayout:
    """The CPU layout: one gather orders the rows by head for `bmm`, because the fused CPU kernel has no dropout."""

    def __init__(self, groups: LengthGroups, head_count: int, dtype: torch.dtype) -> None:
        self.groups, self.head_count = groups, head_count
        self.masks = [mask[:, 0].repeat_interleave(head_count, 0) for mask in groups.build_additive_masks(dtype)]
        self.index_by_part_count: dict[int, PaddingIndex] = {}

    def split(self, packed: Tensor, part_count: int) -> Sequence[PerGroup]:
        """Return `part_count` lists, each with one tensor per group: (questions × heads) × max length × width."""
        width, lengths = packed.shape[1] // (part_count * self.head_count), self.groups.max_lengths
        padded = self._get_padding_index(part_count).pad(packed.view(-1, width))
        chunks = padded.split([count * self.head_count for count in self.groups.padded_row_counts] * part_count)
        views = [chunk.view(-1, length, width) for chunk, length in zip(chunks, lengths * part_count, strict=True)]
        return [views[start : start + len(lengths)] for start in range(0, len(views), len(lengths))]

    def attend(self, query: PerGroup, key: PerGroup, value: PerGroup, key_layout: Self, dropout: Dropout) -> Tensor:
        attended = []
        for group_query, group_key, group_value, mask in zip(query, key, value, key_layout.masks, strict=True):
            weights = dropout(_compute_attention_weights(group_query, group_key, mask))
            attended.append(torch.bmm(weights, group_value).flatten(0, 1))
        packed = self._get_padding_index(1).pack(torch.cat(attended))
        return packed.view(-1, self.head_count * packed.shape[1])

    def _get_padding_index(self, part_count: int) -> PaddingIndex:
        """Return the cached index that reorders (row, part, head) to (part, group, question, head, position)."""
        if part_count not in self.index_by_part_count:
            layout = self.groups.layout
            question_offsets, head_strides = np.empty((2, len(layout)), np.int64)
            part_size = 0
            for indices, length in zip(self.groups.question_indices, self.groups.max_lengths, strict=True):
                question_offsets[indices] = part_size + np.arange(len(indices)) * self.head_count * length
                head_strides[indices] = length
                part_size += len(indices) * self.head_count * length
            head_offsets = np.outer(np.repeat(head_strides, layout.lengths), np.arange(self.head_count))
            indices_in_part = concatenate_ranges(question_offsets, layout.lengths)[:, None] + head_offsets
            padded_indices = (indices_in_part[:, None] + part_size * np.arange(part_count)[:, None]).ravel()
            self.index_by_part_count[part_count] = PaddingIndex(padded_indices, part_count * part_size, layout.device)
        return self.index_by_part_count[part_count]


def create_head_layout(groups: LengthGroups, head_count: int, dtype: torch.dtype) -> HeadLayout:
    """Return the multi-head attention implementation for the device of `groups`: fused on a GPU, grouped on a CPU."""
    layout_class = FusedHeadLayout if groups.layout.device.type == "cuda" else GroupedHeadLayout
    return layout_class(groups, head_count, dtype)


def select_attention_kernels(second_derivative: bool) -> AbstractContextManager:
    """Return a context that enables the memory-efficient kernel, or only the unfused one for a `second_derivative`."""
    # Flash attention accepts no mask, and cuDNN attention builds a new plan for each sequence length.
    return sdpa_kernel([SDPBackend.MATH] if second_derivative else [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _group_by_length(layout: RaggedLayout, single_group: bool) -> list[np.ndarray]:
    """Return the question indices of each group of sequences with similar lengths."""
    if single_group or layout.device.type == "cuda":  # on a GPU, extra kernel launches cost more than padding
        return [np.arange(len(layout))]
    buckets = np.floor(np.log(layout.max_length / layout.lengths) / np.log(MAX_LENGTH_RATIO))
    return [np.flatnonzero(buckets == bucket) for bucket in np.unique(buckets)]


def _compute_attention_weights(queries: Tensor, keys: Tensor, additive_mask: Tensor) -> Tensor:
    scale = keys.shape[2] ** -0.5
    if keys.shape[1] < MIN_VECTORIZED_KEY_COUNT:
        return torch.add(additive_mask.mT, compute_inner_products(keys, queries), alpha=scale).softmax(1).mT
    return torch.add(additive_mask, compute_inner_products(queries, keys), alpha=scale).softmax(2)


class _GatherRows(torch.autograd.Function):
    """An `index_select` whose gradient is `compute_gradient`, another gather, instead of autograd's slower scatter."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, indices: Tensor, compute_gradient: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.compute_gradient = compute_gradient
        return rows.index_select(0, indices)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.compute_gradient(gradient), None, None
