"""Layers that several models and objectives use."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Sizes
from vqaflow.models.parts.linear import PreparableLayer, apply_linear, copy_tensors, get_autocast_dtype


class WordEmbedding(nn.Embedding):
    """An embedding that the trainer initialises from GloVe if the study uses GloVe. Row 0, the padding, stays zero."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes.words, sizes.word_width, padding_idx=0)


class Dropout(nn.Module):
    """Dropout with fast mask sampling on a CPU, where `nn.Dropout` costs as much as a linear layer."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability

    @property
    def is_active(self) -> bool:
        return self.training and self.probability > 0

    @property
    def scale(self) -> float:
        return 1 / (1 - self.probability)

    def forward(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return the dropout of `inputs`, plus `residual` if it is given. On a CPU, both take one operation."""
        if inputs.is_cuda or not self.is_active:
            outputs = F.dropout(inputs, self.probability) if self.is_active else inputs
            return outputs if residual is None else residual + outputs
        mask = self.sample_keep_mask(inputs.shape)
        if inputs.dtype == torch.bfloat16:  # 0x3F80 is the bit pattern of 1.0, which avoids a dtype conversion
            mask = mask.mul_(0x3F80).view(torch.bfloat16)
        return torch.addcmul(inputs.new_zeros(()) if residual is None else residual, inputs, mask, value=self.scale)

    def sample_keep_mask(self, shape: torch.Size) -> Tensor:
        """Return an int16 mask of 0s and 1s. Each uses 16 bits of a NumPy generator that is seeded from torch's."""
        generator = np.random.SFC64(int(torch.randint(2**62, ())))
        bits = generator.random_raw(-(-shape.numel() // 4)).view(np.int16)[: shape.numel()]
        return torch.from_numpy(bits).view(shape).ge_(round(self.probability * 2**16) - 2**15)


class NormedLinear(PreparableLayer):
    """Applies `dropout`, the weight `gain * direction / ‖direction‖`, a bias and, if `relu` is true, a ReLU."""

    def __init__(self, input_width: int, output_width: int, dropout: float = 0, relu: bool = False) -> None:
        super().__init__()
        linear = nn.Linear(input_width, output_width)
        self.bias, self.dropout, self.has_relu = linear.bias, Dropout(dropout), relu
        self.initialize_weight(linear.weight.detach())

    def initialize_weight(self, weight: Tensor) -> None:
        """Create `direction` and `gain`, a scalar as in the reference models, so that they reproduce `weight`."""
        self.direction, self.gain = nn.Parameter(weight), nn.Parameter(_compute_flat_dot(weight, weight).sqrt())
        self.cached_weight: Tensor | None = None

    def train(self, mode: bool = True) -> NormedLinear:
        self.cached_weight = None
        return super().train(mode)

    @classmethod
    def compute_weights(cls, layers: Sequence[Self], dtype: torch.dtype) -> Sequence[Tensor]:
        """Return the normalised weight of each of `layers` in `dtype`. In inference mode, cache the weights."""
        use_cache = torch.is_inference_mode_enabled()
        cached = [layer.cached_weight for layer in layers if layer.cached_weight is not None]
        if use_cache and len(cached) == len(layers) and all(weight.dtype == dtype for weight in cached):
            return cached
        gains = torch.stack([layer.gain for layer in layers])
        weights = _WeightNormalisation.apply(dtype, gains, *(layer.direction for layer in layers))
        for layer, weight in zip(layers, weights, strict=True):
            layer.cached_weight = weight if use_cache else None
        return weights

    @property
    def weight(self) -> Tensor:
        """The normalised weight, in the dtype of the active autocast context."""
        if self.prepared_tensors:
            return self.prepared_tensors[0]
        return self.compute_weights([self], get_autocast_dtype(self.direction))[0]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = self.dropout(inputs).flatten(0, -2)
        return apply_linear(rows, *self.get_weight_and_bias(), self.has_relu).unflatten(0, inputs.shape[:-1])


def build_classifier(input_width: int, hidden_width: int, answer_count: int, dropout: float) -> nn.Sequential:
    hidden_layer = NormedLinear(input_width, hidden_width, relu=True)
    return nn.Sequential(hidden_layer, NormedLinear(hidden_width, answer_count, dropout))


class _WeightNormalisation(torch.autograd.Function):
    """Computes `gain * direction / ‖direction‖` for several matrices, in 6 passes over each where autograd takes 12."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, gains: Tensor, *directions: Tensor) -> tuple[Tensor, ...]:
        norms = _compute_frobenius_norms(directions)
        scales = gains / norms
        ctx.save_for_backward(norms, scales, *directions)
        pairs = zip(directions, scales, strict=True)
        return tuple(torch.mul(matrix, scale, out=torch.empty_like(matrix, dtype=dtype)) for matrix, scale in pairs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *weight_gradients: Tensor) -> tuple[Tensor | None, ...]:
        norms, scales, *directions = ctx.saved_tensors
        gradients = copy_tensors(weight_gradients, norms.dtype)
        gain_gradients = torch.stack(list(map(_compute_flat_dot, gradients, directions, strict=True))) / norms
        coefficients = -gain_gradients / norms  # these remove each gradient's component along its direction
        for gradient, direction, coefficient, scale in zip(gradients, directions, coefficients, scales, strict=True):
            gradient.addcmul_(direction, coefficient).mul_(scale)
        return None, gain_gradients, *gradients


def _compute_frobenius_norms(matrices: Sequence[Tensor]) -> Tensor:
    if matrices[0].is_cuda:
        return torch.stack(torch._foreach_norm(list(matrices)))
    # On a CPU, a dot product is both faster and more accurate than norm().
    return torch.stack([_compute_flat_dot(matrix, matrix) for matrix in matrices]).sqrt()


def _compute_flat_dot(left: Tensor, right: Tensor) -> Tensor:
    return left.flatten().dot(right.flatten())
