"""Leaves a small, ordinary layer to PyTorch while it trains in eager code.

Our autograd node is Python, and takes 30 to 50 µs more host time than PyTorch's. On these layers no
plan wins that back, and a step made of them is bound by the host. The rule reads shapes alone, so
a checkpoint's recomputation and every other process take the same route.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchconv import config, lowering, recording
from torchconv.arguments import Arguments
from torchconv.passes import Pass
from torchconv.policy import TorchFlags
from torchconv.problem import ALIGNMENT, Operand

_MOST_FLOPS = 20e9
# Of the input and the result together. Our depthwise kernels win about a microsecond a megabyte.
_MOST_BYTES, _MOST_DEPTHWISE_BYTES = 160e6, 32e6
# Of the result. PyTorch adds a bias in a pass of its own, where our plans fuse it.
_MOST_BIASED_BYTES = 16e6


def suits(spec: Pass, input: Tensor, weight: Tensor, bias: Tensor | None, call: Arguments) -> bool:
    """For a checked call. All that it reads is in the key of the call's site."""
    return (
        _goes_to_cudnn(input)
        and not TorchFlags.read().deterministic
        and config.decode(spec.options).keys() <= {"layout"}
        and _is_ordinary(spec, input, weight)
        and _is_small(spec, input, weight, bias)
        and lowering.pytorch_layout(input, weight, spec.padding, call) == spec.result_layout
    )


def _goes_to_cudnn(input: Tensor) -> bool:
    return input.is_cuda and torch.backends.cudnn.enabled


def _is_ordinary(spec: Pass, input: Tensor, weight: Tensor) -> bool:
    """Whether cuDNN has a good kernel for each of its passes."""
    outputs, inputs, *filter = weight.shape
    depthwise = spec.groups == outputs and inputs == 1
    channels = (input.shape[1], outputs)
    return (
        input.dtype in (torch.float16, torch.bfloat16)
        and spec.result_layout == "nhwc"
        and "nhwc" in Operand.of(input).layouts
        and not spec.transposed
        and spec.activation_name == "none"
        and filter in ([1, 1], [3, 3])
        and spec.dilation == (1, 1)
        and max(spec.stride) <= 2
        and (spec.groups == 1 or depthwise)
        and not any(count * input.itemsize % ALIGNMENT for count in channels)
    )


def _is_small(spec: Pass, input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    results = math.prod(spec.result_shape)
    most_bytes = _MOST_BYTES if spec.groups == 1 else _MOST_DEPTHWISE_BYTES
    return (
        2 * results * math.prod(weight.shape[1:]) <= _MOST_FLOPS
        and (input.numel() + results) * input.itemsize <= most_bytes
        and (bias is None or results * input.itemsize <= _MOST_BIASED_BYTES)
    )


def run(spec: Pass, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Under autocast, `weight` may be yet to be cast."""
    result = torch.conv2d(input, weight, bias, spec.stride, spec.padding, 1, spec.groups)
    if recording.thread.records:
        _record(spec, input, weight, result)
    return result


def _record(spec: Pass, input: Tensor, weight: Tensor, result: Any) -> None:
    records = recording.thread.records
    forward = recording.Call(
        direction="forward",
        algorithm="aten",
        backend="aten",
        workspace_bytes=None,
        layout="nhwc",
        precision=str(input.dtype).removeprefix("torch."),
        accumulate="float32",
        input_shape=tuple(input.shape),
        weight_shape=tuple(weight.shape),
        output_shape=spec.result_shape,
        stride=spec.stride,
        padding=spec.padding,
        dilation=spec.dilation,
        groups=spec.groups,
        transposed=False,
    )
    gradients = replace(forward, direction="grad_input"), replace(forward, direction="grad_weight")

    def after_backward(computed: tuple[Tensor | None, ...], _: object) -> None:
        ran = [call for call, grad in zip(gradients, computed, strict=False) if grad is not None]
        with recording.following(records):
            for calls in recording.thread.records:
                calls.extend(ran)

    for calls in records:
        calls.append(forward)
    if result.grad_fn is not None:  # Inference mode overrules `enable_grad`.
        result.grad_fn.register_hook(after_backward)
