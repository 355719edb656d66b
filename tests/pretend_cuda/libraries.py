"""CPU emulations of cuDNN's recurrent layers and of fused attention, with the constraints of the real kernels."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _disable_current_modes

from tests.pretend_cuda import ledger
from tests.pretend_cuda.tensors import FakeCudaTensor

ALIGNMENT = 8  # in elements, required of the head width and of a mask's strides
_torch_attention = F.scaled_dot_product_attention


class FusedKernelCall(torch.autograd.Function):
    """Runs `function` on the CPU, as one forward launch and one backward launch, with no second derivative."""

    @staticmethod
    def forward(ctx, name, function, supports_backward, *inputs):
        if not all(tensor.is_cuda for tensor in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
        if len({tensor.dtype for tensor in inputs}) > 1:
            raise RuntimeError(f"{name} expected one dtype, but found {[tensor.dtype for tensor in inputs]}")
        ledger.launch_counts[name] += 1
        ctx.kernel_name, ctx.supports_backward = name, supports_backward
        with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
            ctx.inputs = [tensor.cpu_tensor.clone().requires_grad_() for tensor in inputs]
            ctx.output = function(*ctx.inputs)
        return FakeCudaTensor(ctx.output.detach())

    @staticmethod
    def backward(ctx, gradient):
        if torch.is_grad_enabled():
            raise RuntimeError(f"The derivative of {ctx.kernel_name}'s backward is not implemented")
        if not ctx.supports_backward:
            raise RuntimeError(f"{ctx.kernel_name} backward can only be called in training mode")
        ledger.launch_counts[f"{ctx.kernel_name}_backward"] += 1
        with _disable_current_modes():
            gradients = torch.autograd.grad(ctx.output, ctx.inputs, gradient.cpu_tensor, retain_graph=True)
        return None, None, None, *(FakeCudaTensor(tensor.contiguous()) for tensor in gradients)


def _create_rnn_forward(rnn_class, function, state_tensor_count):
    """Return `forward` for a single-layer, unidirectional, batch-first `rnn_class` with a zero initial state."""
    torch_forward = rnn_class.forward

    def forward(self, inputs):
        if not inputs.is_cuda:
            return torch_forward(self, inputs)
        assert (self.num_layers, self.bidirectional, self.batch_first) == (1, False, True)

        def run_time_major(steps, *weights):
            zeros = steps.new_zeros(1, steps.shape[1], self.hidden_size)
            state = zeros if state_tensor_count == 1 else [zeros] * state_tensor_count
            return function(steps, state, weights, True, 1, 0.0, True, False, False)[0]

        time_major = inputs.transpose(0, 1)
        outputs = FusedKernelCall.apply("cudnn_rnn", run_time_major, self.training, time_major, *self.parameters())
        return outputs.transpose(0, 1), None  # not contiguous, like cuDNN's outputs

    return forward


def _compute_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None):
    """Replace `F.scaled_dot_product_attention`, selecting the fused or the unfused kernel by torch's rules."""
    options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    if not query.is_cuda:
        return _torch_attention(query, key, value, attn_mask, **options)
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (tensor.to(torch.get_autocast_dtype("cuda")) for tensor in (query, key, value))
    masks = [] if attn_mask is None else [_to_additive_mask(attn_mask, query.dtype)]

    def compute_unfused(*tensors):
        return torch._scaled_dot_product_attention_math(*tensors, **options)[0]

    if not torch.backends.cuda.mem_efficient_sdp_enabled() or query.shape[3] % ALIGNMENT:
        return compute_unfused(query, key, value, *masks)
    if any(stride % ALIGNMENT for mask in masks for stride in mask.stride()[:-1]):
        ledger.launch_counts["aligning a mask"] += 2

    def compute_in_kernel_layout(*tensors):
        """Compute attention in the real kernel's layout for inputs and gradients: batch × length × heads × width."""
        heads_first = [tensor.transpose(1, 2) for tensor in tensors]
        return compute_unfused(*heads_first).transpose(1, 2).contiguous()

    inputs = [tensor.transpose(1, 2) for tensor in (query, key, value, *masks)]
    return FusedKernelCall.apply("fused_attention", compute_in_kernel_layout, True, *inputs).transpose(1, 2)


def _to_additive_mask(mask, dtype):
    if mask.dtype == torch.bool:
        return torch.where(mask, 0.0, -torch.inf).to(dtype)
    return mask.to(dtype) if torch.is_autocast_enabled("cuda") else mask


def install_fake_kernels():
    torch.backends.cudnn.enabled = False  # convolution and batch norm then use operations that the CPU supports
    nn.GRU.forward = _create_rnn_forward(nn.GRU, torch.gru, state_tensor_count=1)
    nn.LSTM.forward = _create_rnn_forward(nn.LSTM, torch.lstm, state_tensor_count=2)
    F.scaled_dot_product_attention = _compute_attention
