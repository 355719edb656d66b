"""Single-layer recurrent encoders for packed questions.

On a GPU, cuDNN reads padded rows, because a time step costs the same for any row count. On a CPU, the cost grows with
the row count, so a loop applies the same weights to the packed words only.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vqaflow.models.batch import RaggedLayout

State = tuple[Tensor, ...]  # the output and, for an LSTM, the cell state


class RecurrentEncoder(nn.Module):
    native_class: type[nn.GRU | nn.LSTM]
    state_tensor_count: int

    def __init__(self, input_width: int, hidden_width: int) -> None:
        super().__init__()
        self.library = self.native_class(input_width, hidden_width, batch_first=True)  # holds the parameters

    def compute_next_state(self, input_gates: Tensor, state_gates: Tensor, state: State) -> State:
        raise NotImplementedError

    def forward(self, words: Tensor, layout: RaggedLayout) -> Tensor:
        """Return the output for each row of the packed word embeddings `words`."""
        return layout.pack(self.run_native(layout.pad(words))) if words.is_cuda else self._run_packed(words, layout)

    def encode_left_padded(self, words: Tensor, layout: RaggedLayout, length: int) -> Tensor:
        """Return each question's final output, with its `words` left-padded with zeros to `length` steps."""
        if words.is_cuda:
            return self.run_native(layout.pad_left(words, length))[:, -1]
        # The state after k padding steps is the same for every question, so compute it once.
        pad_counts = length - layout.lengths
        states = self._run_steps(words.new_zeros(pad_counts.max() + 1, words.shape[1]), [1] * (pad_counts.max() + 1))
        initial_state = tuple(F.pad(torch.cat(part), (0, 0, 1, 0))[pad_counts] for part in zip(*states, strict=True))
        return layout.select_last_rows(self._run_packed(words, layout, initial_state))

    def encode_right_padded(self, words: Tensor, layout: RaggedLayout, length: int) -> Tensor:
        """Return each question's final output, with its `words` right-padded with zeros to `length` steps."""
        return self.encode_all_positions(words, layout, length)[:, -1]

    def encode_all_positions(self, words: Tensor, layout: RaggedLayout, length: int) -> Tensor:
        """Return all outputs (questions × `length` × hidden width), with `words` right-padded with zeros."""
        padded_layout = RaggedLayout(np.full(len(layout), length), layout.device)
        return padded_layout.pad(self(layout.pad_right(words, length).flatten(0, 1), padded_layout))

    def run_native(self, padded: Tensor) -> Tensor:
        """Return the float32 outputs of torch's built-in recurrent layer for `padded` (questions × steps × width)."""
        # cuDNN's recurrent layers may autocast to float16, whose gradients underflow without loss scaling.
        with torch.autocast(padded.device.type, enabled=False):
            return self.library(padded.float())[0]

    def _run_packed(self, words: Tensor, layout: RaggedLayout, initial_state: State = ()) -> Tensor:
        """Return the output for each row of the packed `words`, without computing any padding step."""
        longest_first = np.argsort(-layout.lengths, kind="stable")
        steps, ranks = np.nonzero(np.arange(layout.max_length)[:, None] < layout.lengths[longest_first])
        time_major_order = torch.from_numpy(layout.offsets[longest_first[ranks]] + steps)
        initial_state = tuple(part[longest_first] for part in initial_state)
        states = self._run_steps(words.index_select(0, time_major_order), np.bincount(steps).tolist(), initial_state)
        return torch.cat([state[0] for state in states]).index_select(0, time_major_order.argsort())

    def _run_steps(self, inputs: Tensor, batch_sizes: list[int], state: State = ()) -> list[State]:
        """Return the state after each time step. Step `t` reads the next `batch_sizes[t]` rows of `inputs`."""
        input_weight, state_weight, input_bias, state_bias = self.library.parameters()
        input_gates = F.linear(inputs, input_weight, input_bias)
        weight = state_weight.detach().to(input_gates.dtype).T
        state = state or (input_gates.new_zeros(batch_sizes[0], len(weight)),) * self.state_tensor_count
        previous_outputs: list[Tensor] = []
        input_gates, biases = _StateWeightGradient.apply(input_gates, state_weight, state_bias, previous_outputs)
        states = []
        for step_gates, bias in zip(input_gates.split(batch_sizes), biases.split(batch_sizes), strict=True):
            state = tuple(part[: len(step_gates)] for part in state)
            previous_outputs.append(state[0].detach())
            state = self.compute_next_state(step_gates, torch.addmm(bias, state[0], weight), state)
            states.append(state)
        return states


class GRU(RecurrentEncoder):
    native_class = nn.GRU
    state_tensor_count = 1

    def compute_next_state(self, input_gates: Tensor, state_gates: Tensor, state: State) -> State:
        input_reset, input_update, input_candidate = input_gates.chunk(3, 1)
        state_reset, state_update, state_candidate = state_gates.chunk(3, 1)
        candidate = torch.addcmul(input_candidate, (input_reset + state_reset).sigmoid(), state_candidate).tanh()
        return (torch.lerp(candidate, state[0], (input_update + state_update).sigmoid()),)


class LSTM(RecurrentEncoder):
    native_class = nn.LSTM
    state_tensor_count = 2

    def compute_next_state(self, input_gates: Tensor, state_gates: Tensor, state: State) -> State:
        input_gate, forget_gate, candidate, output_gate = (input_gates + state_gates).chunk(4, 1)
        cell = torch.addcmul(forget_gate.sigmoid() * state[1], input_gate.sigmoid(), candidate.tanh())
        return output_gate.sigmoid() * cell.tanh(), cell


class _StateWeightGradient(torch.autograd.Function):
    """Computes the gradient of the recurrent weight in one matrix product over all time steps, instead of one per step.

    Each step adds rows of the expanded bias to its recurrent product, so the bias receives that product's gradient.
    `inputs` passes through so that a second derivative, which would omit the weight's term, raises an error.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, states: list[Tensor]) -> tuple[Tensor, Tensor]:
        ctx.states = states  # the caller appends the hidden state that each step multiplies by `weight`
        return inputs.view_as(inputs), bias.to(inputs.dtype).expand_as(inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, input_gradient: Tensor, product_gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        return input_gradient, product_gradient.T @ torch.cat(ctx.states), product_gradient.sum(0), None
