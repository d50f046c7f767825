"""Works out how the model's own tensors would have lain in memory.

A fake tensor's strides differ from a real one's in a few cases, mostly on an axis of size 1. Even
those can decide the layout of all that follows.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torchconv.frontend import arguments, lowering
from torchconv.model.fusion import operations, steps
from torchconv.problem import LAYOUTS, Activation, Layout, packed_strides


def order_of(tensor: Tensor) -> tuple[int, ...]:
    """Its axes, from the outermost in memory."""
    strides, shape = tensor.stride(), tensor.shape
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def packed(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides)


def lies_as(tensor: Tensor, strides: Sequence[int]) -> bool:
    axes = zip(tensor.stride(), strides, tensor.shape, strict=True)
    return all(own == other or size == 1 for own, other, size in axes)


def is_dense(tensor: Tensor) -> bool:
    return lies_as(tensor, packed(tensor.shape, order_of(tensor)))


def of_result(
    name: str, result: Tensor, operands: Sequence[Tensor], is_view: bool
) -> Sequence[int]:
    """A padding's name is its mode."""
    source = operands[0]
    if is_view and name in ("view", "reshape") and result.dtype == source.dtype:
        like = torch.empty_strided(source.shape, source.stride(), device="meta")
        return like.view(result.shape).stride()
    if is_view or result.dim() < 4:
        return result.stride()
    if name in ("group_norm", "batch_norm", "reflect", "replicate"):
        keeps = not source.is_contiguous() if name == "batch_norm" else source.is_cpu
        layout: Layout = "nhwc" if keeps and steps.is_channels_last(source) else "nchw"
        return packed_strides(result.shape, layout)
    if name in operations.BINARY and 1 in result.shape:
        second = _miniature(operands[1]) if operands[1:] else 2.0
        return packed(result.shape, order_of(_miniature(source) * second))
    return result.stride()


def of_convolution(step: steps.Convolution, input: Tensor, weight: Tensor) -> Layout:
    if step.promised in LAYOUTS:
        return step.promised  # type: ignore[return-value]
    call = arguments.parse(*step.spelled, Activation(), "")
    spec = lowering.single_pass(input, weight.to(input.dtype), None, None, call)
    return spec.result_layout if spec else "nchw"


def _miniature(tensor: Tensor) -> Tensor:
    steps = sorted({*tensor.stride()} - {0})
    strides = [stride and 2 ** steps.index(stride) for stride in tensor.stride()]
    return torch.empty_strided([min(size, 2) for size in tensor.shape], strides, device="cpu")
