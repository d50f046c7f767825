"""Runs PyTorch's recurrent layers as one step of a graph, whatever the sequence's length."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchconv.model.fusion.capture import strides
from torchconv.model.fusion.capture.sizes import each
from torchconv.model.fusion.hazards import Untraceable

FUNCTIONS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_FEWEST_STEPS = 32  # that repay a call for each layer
_LARGEST_STATE = 96 * 768  # Beyond it, a step has enough work for launches of its own.


@dataclass(eq=False)
class Recurrence:
    """One of `FUNCTIONS`, with the arguments that follow its tensors."""

    function: Callable[..., tuple[Tensor, ...]]
    has_biases: bool
    layers: int
    dropout: float
    training: bool
    bidirectional: bool
    batch_first: bool

    @staticmethod
    def of(function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Recurrence:
        if kwargs or len(args) != 9 or type(args[3]) is not bool:
            raise Untraceable(f"it gives {function.__name__} a packed sequence, or keywords")
        step = Recurrence(function, *args[3:])
        if step.training and step.dropout:
            raise Untraceable("it draws random numbers")
        return step

    def __call__(self, input: Tensor, state: Any, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
        state = each(Tensor.contiguous, state)  # cuDNN takes no other, and a graph moves layouts.
        if not self._gains_by_layers(input, weights):
            return self._run(input, state, weights, self.layers)
        states = []
        for at in range(self.layers):
            own = [part[at : at + 1] for part in state]
            input, *last = self._run(input, own, _in_one_block(weights[4 * at : 4 * at + 4]), 1)
            states.append(last)
        return input, *map(torch.cat, zip(*states, strict=True))

    def describe(self, input: Tensor, state: Any, weights: Sequence[Tensor]) -> list[Any]:
        """Each result's shape, strides, dtype and device. Only the `weights` have to be real.

        It runs two steps, as fake tensors would take a millisecond for each of the sequence's.
        """
        time, shape = int(self.batch_first), [*input.shape]
        length, shape[time] = shape[time], min(shape[time], 2)
        zeros = each(lambda part: weights[0].new_zeros(part.shape, dtype=part.dtype), state)
        sample = weights[0].new_zeros(shape, dtype=input.dtype)
        results = self._run(sample, zeros, weights, self.layers)
        shapes = [[*result.shape] for result in results]
        shapes[0][time] = length
        return [
            (shape, strides.packed(shape, strides.order_of(result)), result.dtype, result.device)
            for shape, result in zip(shapes, results, strict=True)
        ]

    def _run(self, input: Tensor, state: Any, weights: Any, layers: int) -> tuple[Tensor, ...]:
        rest = self.dropout, self.training, self.bidirectional, self.batch_first
        return self.function(input, state, weights, self.has_biases, layers, *rest)

    def _gains_by_layers(self, input: Tensor, weights: Sequence[Tensor]) -> bool:
        """Whether PyTorch would give each layer on its own cuDNN's persistent kernel.

        That runs the whole sequence in one launch. A stack of layers never gets it, and so takes
        some launches for each step. Up to a width of 192 there is another persistent kernel.
        """
        is_plain = self.function is torch.lstm and self.has_biases and not self.bidirectional
        if not (is_plain and self.layers > 1 and len(weights) == 4 * self.layers):
            return False
        time, width = int(self.batch_first), weights[1].shape[1]
        batch = input.shape[1 - time]
        return (
            input.dtype == weights[0].dtype == torch.float16
            and input.shape[time] >= _FEWEST_STEPS
            and batch in range(8, 129, 8)
            and batch * width <= _LARGEST_STATE
            and input.shape[2] % 128 == 0
            and width in range(256, 1025, 128)
            and _has_persistent_kernel(input.device)
            and torch.backends.cudnn.enabled
        )


@functools.cache
def _has_persistent_kernel(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip:
        return False
    gpu = torch.cuda.get_device_properties(device)
    return gpu.major >= 8 and gpu.minor != 6 and gpu.multi_processor_count >= 98


def _in_one_block(weights: Sequence[Tensor]) -> list[Tensor]:
    """As cuDNN wants those of one layer. PyTorch would make this copy too, with a warning."""
    parts = torch.cat([weight.flatten() for weight in weights]).split([w.numel() for w in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
