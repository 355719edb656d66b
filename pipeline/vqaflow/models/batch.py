"""The inputs and outputs of a model. Words and regions are packed: the questions' rows are concatenated, unpadded."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Sizes:
    words: int  # the size of the word vocabulary
    answers: int  # the size of the answer vocabulary
    word_width: int
    max_tokens: int
    region_width: int
    fewest_regions: int = 0  # the minimum region count of an image; 0 in a blind run
    sentence_width: int = 0


@dataclass(frozen=True)
class Batch:
    questions: Questions
    regions: Regions
    targets: Targets


@dataclass(frozen=True)
class Questions:
    words: Tensor  # the packed word ids of all questions
    layout: RaggedLayout
    sentences: Tensor | None = None  # one pretrained vector per question, if the model has a sentence encoder


@dataclass(frozen=True)
class Regions:
    """Packed image regions. An image that questions share is stored once, and `row_indices` repeats its rows."""

    features: Tensor
    boxes: Tensor
    layout: RaggedLayout
    row_indices: Tensor | None = None

    def per_question(self, values: Tensor) -> Tensor:
        """Expand `values`, which has one row per row of `features`, to one row per row of `layout`."""
        return values if self.row_indices is None else values.index_select(0, self.row_indices)

    def permute_images(self, permutation: np.ndarray) -> Regions:
        """Return regions in which question `i` has the image of question `permutation[i]`."""
        layout = RaggedLayout(self.layout.lengths[permutation], self.layout.device)
        rows = to_device(concatenate_ranges(self.layout.offsets[permutation], layout.lengths), layout.device)
        return Regions(self.features, self.boxes, layout, rows if self.row_indices is None else self.row_indices[rows])

    def mask_rows(self, keep_mask: Tensor) -> Regions:
        """Return regions whose features and softmax weights are zero where `keep_mask` is false."""
        features = self.per_question(self.features) * keep_mask[:, None]
        return Regions(features, self.per_question(self.boxes), MaskedLayout(self.layout, keep_mask))

    def pool_features(self, weights: Tensor | None = None) -> Tensor:
        """Return the sum of each question's region features weighted by `weights`, or by default their mean."""
        features = self.per_question(self.features)
        if weights is None:
            weights = self.layout.softmax(features.new_zeros(len(features)))
        return self.layout.weighted_sum(weights, features)

    def track_gradients(self) -> Regions:
        """Return regions whose `features` require a gradient and are not shared between questions."""
        features = self.per_question(self.features).detach().requires_grad_()
        return Regions(features, self.per_question(self.boxes), self.layout)


@dataclass(frozen=True)
class Targets:
    """Sparse soft targets: a few answer indices per question with their scores. Padding has a score of 0."""

    labels: Tensor  # answer indices, sorted by descending vote count
    scores: Tensor
    votes: Tensor  # the number of annotators who gave each label
    question_types: Tensor
    hints: Tensor | None = None  # the importance of each row of the regions' layout
    log_priors: Tensor | None = None  # the labels' log-probabilities under a separately trained question-only branch

    @property
    def majority_labels(self) -> Tensor:
        """Each question's most voted label, or -1 if none of its answers is in the answer vocabulary."""
        return torch.where(self.scores[:, 0] > 0, self.labels[:, 0], -1)

    def pick(self, per_answer: Tensor) -> Tensor:
        """Return the values of `per_answer` (questions × answers) at `labels`."""
        return per_answer.gather(1, self.labels)

    def dense(self, answer_count: int) -> Tensor:
        """Return `scores` as a dense matrix, questions × `answer_count`."""
        return torch.scatter_add(self.scores.new_zeros(len(self.scores), answer_count), 1, self.labels, self.scores)


@dataclass(frozen=True)
class Output:
    logits: Tensor  # questions × answers
    question: Tensor  # one vector per question, computed before fusion with the image
    joint: Tensor  # the classifier's input
    attention: Tensor | None = None  # one weight per row of the regions' layout
    words: Tensor | None = None  # the question encoder's outputs, if the model reads them instead of `question`
    image: Tensor | None = None  # the attended features, if they are not the regions' sum weighted by `attention`
    fused: Tensor | None = None  # `joint` before normalisation, if the model normalises it


class RaggedLayout:
    """The layout of a packed tensor: question `i` has `lengths[i]` consecutive rows, starting at `offsets[i]`."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        # Indices are computed on the host, so that no method synchronises with the device.
        self.lengths, self.device = lengths, device
        self.offsets = np.cumsum(lengths) - lengths
        self.max_length = int(lengths.max())
        self.is_uniform = bool(lengths.min() == self.max_length)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def batch_indices(self) -> Tensor:
        """The question index of each packed row."""
        return to_device(np.repeat(np.arange(len(self)), self.lengths), self.device)

    @cached_property
    def mask(self) -> Tensor:
        """A boolean tensor, questions × `max_length`, that is false at padding."""
        return to_device(np.arange(self.max_length) < self.lengths[:, None], self.device)

    @cached_property
    def padded_indices(self) -> Tensor:
        """The index of each packed row in the flattened padded tensor."""
        return to_device(concatenate_ranges(np.arange(len(self)) * self.max_length, self.lengths), self.device)

    def pad(self, packed: Tensor, value: float = 0) -> Tensor:
        """Convert `packed` to questions × `max_length` × ..., padded with `value`. `pack` is the inverse."""
        if not self.is_uniform:
            shape = (len(self) * self.max_length, *packed.shape[1:])
            packed = packed.new_full(shape, value).index_copy_(0, self.padded_indices, packed)
        return packed.unflatten(0, (len(self), self.max_length))

    def pack(self, padded: Tensor) -> Tensor:
        flat = padded.flatten(0, 1)
        return flat if self.is_uniform else flat.index_select(0, self.padded_indices)

    def pad_left(self, packed: Tensor, length: int) -> Tensor:
        return self._pad_to_length(packed, length, length - self.lengths)

    def pad_right(self, packed: Tensor, length: int) -> Tensor:
        return self._pad_to_length(packed, length, left_padding=0)

    def reverse_sequences(self, packed: Tensor) -> Tensor:
        indices = np.repeat(2 * self.offsets + self.lengths - 1, self.lengths) - np.arange(len(packed))
        return packed.index_select(0, to_device(indices, self.device))

    def select_last_rows(self, packed: Tensor) -> Tensor:
        return packed.index_select(0, to_device(self.offsets + self.lengths - 1, self.device))

    def repeat(self, per_question: Tensor) -> Tensor:
        """Repeat each question's vector in `per_question` once for each of that question's rows."""
        if self.is_uniform:
            return per_question.unsqueeze(1).expand(-1, self.max_length, -1).flatten(0, 1)
        return F.embedding(self.batch_indices, per_question)

    def softmax(self, logits: Tensor) -> Tensor:
        """Return the float32 softmax of the packed `logits` over each question's rows."""
        return self.pack(self.pad(logits.float(), -torch.inf).softmax(1))

    def dot(self, packed: Tensor, per_question: Tensor) -> Tensor:
        """Return the inner product of each row of `packed` with its question's vector in `per_question`."""
        if self.is_uniform:
            return compute_inner_products(per_question.unsqueeze(1), self.pad(packed)).flatten()
        return (packed * self.repeat(per_question)).sum(1)

    def weighted_sum(self, weights: Tensor, packed: Tensor) -> Tensor:
        """Return the sum of each question's rows of `packed`, with one factor per row in `weights`."""
        if self.is_uniform:
            return torch.bmm(self.pad(weights).unsqueeze(1), self.pad(packed)).squeeze(1)
        return self.sum(weights.unsqueeze(1) * packed)

    def sum(self, packed: Tensor) -> Tensor:
        """Return the float32 sum of each question's rows of `packed`."""
        totals = packed.new_zeros((len(self), *packed.shape[1:]), dtype=torch.float32)
        return totals.index_add(0, self.batch_indices, packed.float())

    def _pad_to_length(self, packed: Tensor, length: int, left_padding: np.ndarray | int) -> Tensor:
        indices = to_device(concatenate_ranges(np.arange(len(self)) * length + left_padding, self.lengths), self.device)
        zeros = packed.new_zeros(len(self) * length, *packed.shape[1:])
        return zeros.index_copy_(0, indices, packed).unflatten(0, (len(self), length))


class MaskedLayout(RaggedLayout):
    """A layout whose softmax is 0 where `keep_mask` is false. Removing those rows would synchronise with the device."""

    def __init__(self, layout: RaggedLayout, keep_mask: Tensor) -> None:
        super().__init__(layout.lengths, layout.device)
        self.keep_mask = keep_mask

    def softmax(self, logits: Tensor) -> Tensor:
        keep_mask = self.keep_mask.view(-1, *[1] * (logits.dim() - 1))
        return super().softmax(logits.float().masked_fill(~keep_mask, -1e30)) * keep_mask


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`, without synchronising with a GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + count)` for each pair from `starts` and `counts`."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def compute_inner_products(left: Tensor, right: Tensor) -> Tensor:
    """Return `bmm(left, right.mT)`, but avoid autograd's transposed gradient of `right`, which is slow to copy."""
    return _InnerProducts.apply(left, right)


class _InnerProducts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return torch.bmm(left, right.mT)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        left, right = (tensor.to(gradient.dtype) for tensor in ctx.saved_tensors)
        if torch.is_grad_enabled():  # use autograd's formula, so that a second derivative rounds as that of bmm does
            right_gradient = torch.bmm(left.mT, gradient).mT
        elif left.shape[1] == 1:  # bmm is slow for an outer product
            right_gradient = gradient.mT * left
        else:
            right_gradient = torch.bmm(gradient.mT, left)
        return torch.bmm(gradient, right), right_gradient
