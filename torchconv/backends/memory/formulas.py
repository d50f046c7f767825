"""The passes between convolutions as they are defined, in operations that have all derivatives.

In float64 they are what plans are checked against. They also serve a backward pass that is itself
differentiated, or watched.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchconv import activations
from torchconv.memory_problem import MemoryInputs, MemoryOutputs, Settings


def forward(settings: Settings, inputs: MemoryInputs) -> MemoryOutputs:
    """It leaves the running statistics as they are."""
    if not settings.is_norm:
        result = inputs.source
        for axis, scale in enumerate(settings.scales, 2):
            result = result.repeat_interleave(scale, axis)
        return MemoryOutputs(result)
    normal, mean, rstd = _normalised(settings, inputs)
    result = _affine(normal, inputs)
    if inputs.residual is not None:
        result = result + inputs.residual
    return MemoryOutputs(activations.apply(settings.activation, result), mean[..., 0], rstd[..., 0])


def backward(settings: Settings, inputs: MemoryInputs) -> MemoryOutputs:
    if not settings.is_norm:
        result = _wide(inputs.source)
        for axis, scale in enumerate(settings.scales, 2):
            shape = result.shape
            split = (*shape[:axis], shape[axis] // scale, scale, *shape[axis + 1 :])
            result = result.reshape(split).sum(axis + 1)
        return MemoryOutputs(result)
    (normal, _, rstd), grad = _normalised(settings, inputs), _wide(inputs.grad)
    if settings.activation.name != "none":
        grad = activations.gradient(settings.activation, grad, _affine(normal, inputs))
    total = (grad * _by_channel(inputs.weight, grad, 1)).reshape(normal.shape)
    if settings.measures:
        means = [part.mean(_axes(settings), keepdim=True) for part in (total, total * normal)]
        total = total - means[0] - normal * means[1]
    others = [0, *range(2, grad.dim())]
    of_parameters = (grad * normal.reshape(grad.shape)).sum(others), grad.sum(others)
    return MemoryOutputs((total * rstd).reshape(grad.shape), None, None, *of_parameters)


def moments(settings: Settings, source: Tensor) -> tuple[Tensor, Tensor]:
    """The variance and the mean, by sample, by group and with a last axis of 1."""
    grouped = _wide(source).reshape(len(source), settings.groups, -1)
    return torch.var_mean(grouped, _axes(settings), correction=0, keepdim=True)


def _normalised(settings: Settings, inputs: MemoryInputs) -> tuple[Tensor, Tensor, Tensor]:
    source = _wide(inputs.source)
    if inputs.mean is not None:
        mean, rstd = inputs.mean[..., None], inputs.rstd[..., None]
    else:
        running = (_wide(t)[None, :, None] for t in (inputs.running_var, inputs.running_mean))
        variance, mean = moments(settings, source) if settings.measures else running
        rstd = (variance + settings.eps).rsqrt()
    return (source.reshape(len(source), settings.groups, -1) - mean) * rstd, mean, rstd


def _affine(normal: Tensor, inputs: MemoryInputs) -> Tensor:
    scaled = normal.reshape(inputs.source.shape) * _by_channel(inputs.weight, inputs.source, 1)
    return scaled + _by_channel(inputs.bias, inputs.source, 0)


def _axes(settings: Settings) -> list[int]:
    return [0, 2] if settings.spans_batch else [2]


def _by_channel(vector: Tensor | None, like: Tensor, neutral: int) -> Any:
    return neutral if vector is None else _wide(vector)[(..., *[None] * (like.dim() - 2))]


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
