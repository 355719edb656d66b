"""Fast paths for linear layers: oneDNN for large products on a CPU, and batched weight preparation on a GPU."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import Batch, Output

MIN_ONEDNN_MULTIPLY_COUNT = 2**24  # below this, oneDNN's compilation for each new shape costs more than it saves


class PreparableLayer(nn.Module):
    """A layer whose weight and bias `prepare_weights_on_gpu` computes in advance, leaving its parameters unchanged."""

    weight: Any
    bias: Any
    prepared_tensors: tuple[Tensor, Tensor] | None = None  # the weight and the bias, during a forward pass on a GPU

    @classmethod
    def compute_weights(cls, layers: Sequence[Self], dtype: torch.dtype) -> Sequence[Tensor]:
        """Return the effective weight of each of `layers`. The caller casts them if they are not in `dtype`."""
        return [layer.weight for layer in layers]

    def get_weight_and_bias(self) -> tuple[Tensor, Tensor]:
        return self.prepared_tensors or (self.weight, self.bias)


def prepare_weights_on_gpu[M: nn.Module](forward: Callable[[M, Batch], Output]) -> Callable[[M, Batch], Output]:
    """Decorate a model's `forward` to compute and cast all its weights at once on a GPU, to save kernel launches."""

    @wraps(forward)
    def forward_with_prepared_weights(model: M, batch: Batch) -> Output:
        if not batch.regions.features.is_cuda:  # a CPU is faster if it computes each weight just before using it
            return forward(model, batch)
        layers = [module for module in model.modules() if isinstance(module, PreparableLayer)]
        try:
            _set_prepared_tensors(layers, get_autocast_dtype(layers[0].bias))
            return forward(model, batch)
        finally:
            for layer in layers:
                layer.prepared_tensors = None

    return forward_with_prepared_weights


def apply_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """Return `F.linear` of the matrix `rows`, with an optional ReLU. Use oneDNN for a large CPU product if faster."""
    dtype = get_autocast_dtype(weight)
    is_eager_cpu = rows.is_cpu and not torch.compiler.is_compiling()  # torch.compile reserves the oneDNN operation
    is_large = is_eager_cpu and len(rows) * weight.numel() >= MIN_ONEDNN_MULTIPLY_COUNT
    if is_large and is_onednn_faster(dtype, bias is not None):
        return _OneDNNLinear.apply(rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), relu)
    outputs = F.linear(rows, weight, bias)
    return outputs.relu_() if relu else outputs


@cache
def is_onednn_faster(dtype: torch.dtype, has_bias: bool) -> bool:
    """Return whether oneDNN is expected to be faster than `F.linear`, from the CPU type. Nothing is measured."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    if dtype == torch.bfloat16:  # torch also uses oneDNN here, but adds a bias in two more passes over the outputs
        return has_bias and torch.cpu._is_avx512_bf16_supported()
    # torch uses MKL for float32, which has half of oneDNN's throughput on an AMD processor.
    cpu_info_path = Path("/proc/cpuinfo")
    return dtype == torch.float32 and cpu_info_path.exists() and "AuthenticAMD" in cpu_info_path.read_text()


def get_autocast_dtype(parameter: Tensor) -> torch.dtype:
    """Return the autocast dtype of the device of `parameter`, or the dtype of `parameter` if autocast is disabled."""
    device_type = parameter.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else parameter.dtype


def copy_tensors(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Return contiguous copies of `tensors` in `dtype`, using a single copy operation."""
    copies = [tensor.new_empty(tensor.shape, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return copies


def _set_prepared_tensors(layers: list[PreparableLayer], dtype: torch.dtype) -> None:
    for layer_class in dict.fromkeys(type(layer) for layer in layers):
        group = [layer for layer in layers if type(layer) is layer_class]
        weights = _cast_tensors(layer_class.compute_weights(group, dtype), dtype)
        biases = _cast_tensors([layer.bias for layer in group], dtype)
        for layer, weight, bias in zip(group, weights, biases, strict=True):
            layer.prepared_tensors = weight, bias


def _cast_tensors(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return tensors if tensors[0].dtype == dtype else _MultiTensorCast.apply(dtype, *tensors)


class _MultiTensorCast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        return tuple(copy_tensors(tensors, dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_MultiTensorCast.apply(ctx.dtype, *gradients)


class _OneDNNLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        outputs = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "relu" if relu else "none", [], "")
        ctx.save_for_backward(rows, weight, outputs if relu else None)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, relu_outputs = ctx.saved_tensors
        if relu_outputs is not None:
            gradient = torch.ops.aten.threshold_backward(gradient, relu_outputs.detach(), 0)
        rows_gradient = apply_linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        weight_gradient = apply_linear(gradient.T, rows.T) if ctx.needs_input_grad[1] else None
        bias_gradient = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return rows_gradient, weight_gradient, bias_gradient, None
