"""Computes single elements of a result in float64, straight from the definition."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchconv import activations
from torchconv.problem import Inputs, Problem, Shape

# Products held in memory at once: when gathered by index, and when sliced.
_CHUNK, _SLAB = 2**21, 2**25


def reduction_shape(problem: Problem) -> Shape:
    """What one element of the result sums over: channels and taps, or samples and positions."""
    geometry = problem.geometry
    if problem.direction == "forward":
        return geometry.weight[1:]
    if problem.direction == "grad_input":
        return (geometry.weight[0] // geometry.groups, *geometry.filter)
    return (geometry.input[0], *geometry.output[2:])


def values(problem: Problem, inputs: Inputs, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The result at `positions`, and the root of the sum of each element's squared terms.

    `positions` has a row per dimension and a column per element.
    """
    terms = math.prod(reduction_shape(problem))
    if problem.direction == "grad_weight" and terms > _CHUNK:
        parts = [_long_sum(problem, inputs, at)[:, None] for at in positions.T.tolist()]
    else:
        chunks = positions.split(max(_CHUNK // terms, 1), 1)
        parts = [_sums(problem, inputs, at) for at in chunks]
    result, sizes = torch.cat(parts, 1)
    return _epilogue(problem, result, inputs, positions), sizes


def read(tensor: Tensor, index: Sequence[Tensor]) -> Tensor:
    """The elements at `index`, in float64."""
    return tensor[tuple(index)].double()


def _epilogue(problem: Problem, sums: Tensor, inputs: Inputs, positions: Tensor) -> Tensor:
    """Before the result is rounded or saturated."""

    def by_channel(tensor: Tensor | None, neutral: int) -> Tensor | int:
        channels = problem.result.shape[1]
        return neutral if tensor is None else read(tensor.view(-1).expand(channels), [positions[1]])

    sums = sums * by_channel(inputs.scale, 1) + by_channel(inputs.bias, 0)
    if inputs.residual is not None:
        sums += read(inputs.residual, positions.unbind()) * by_channel(inputs.residual_scale, 1)
    return activations.apply(problem.activation, sums) / by_channel(inputs.out_scale, 1)


def _sums(problem: Problem, tensors: Inputs, positions: Tensor) -> Tensor:
    source, weight, grad = tensors.source, tensors.weight, tensors.grad
    geometry, shape = problem.geometry, reduction_shape(problem)
    # Indexes that broadcast to (element, *reduction).
    outer, channel, *place = (row.view(-1, *[1] * len(shape)) for row in positions)
    summed, *across = (
        torch.arange(size, device=source.device).view(size, *[1] * (len(shape) - 1 - axis))
        for axis, size in enumerate(shape)
    )
    outputs, inputs = geometry.weight[0] // geometry.groups, geometry.weight[1]
    axes = list(zip(geometry.stride, geometry.padding, geometry.dilation, strict=True))

    def reads(at: Sequence[Tensor], taps: Sequence[Tensor]) -> list[Tensor]:
        return [o * s - p + r * d for o, r, (s, p, d) in zip(at, taps, axes, strict=True)]

    if problem.direction == "forward":
        left = _take(source, outer, channel // outputs * inputs + summed, reads(place, across))
        right = read(weight, (channel, summed, *across))
    elif problem.direction == "grad_input":
        output = channel // inputs * outputs + summed
        writers = [
            torch.where((i + p - r * d) % s == 0, (i + p - r * d) // s, -1)
            for i, r, (s, p, d) in zip(place, across, axes, strict=True)
        ]
        left = _take(source, outer, output, writers)
        right = read(weight, (output, channel % inputs, *across))
    else:
        left = _take(source, summed, outer // outputs * inputs + channel, reads(across, place))
        right = read(grad, (summed, outer, *across))
    return _reduce((left * right).flatten(1))


def _reduce(products: Tensor) -> Tensor:
    return torch.stack([products.sum(-1), vector_norm(products, dim=-1)])


def _long_sum(problem: Problem, inputs: Inputs, position: Sequence[int]) -> Tensor:
    """One element of a weight gradient, from slices: indexes would outgrow the operands."""
    geometry, (output, channel, *taps) = problem.geometry, position
    group = output // (geometry.weight[0] // geometry.groups)
    grad, input = inputs.grad[:, output], inputs.source[:, group * geometry.weight[1] + channel]
    axes = zip(taps, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    for dim, (tap, s, p, d) in enumerate(axes, 1):
        skipped = max(-((tap * d - p) // s), 0)  # Outputs whose tap lies in the padding.
        before = (slice(None),) * dim
        grad = grad[(*before, slice(skipped, None))]
        input = input[(*before, slice(skipped * s + tap * d - p, None, s))]
        common = min(grad.shape[dim], input.shape[dim])
        grad, input = grad.narrow(dim, 0, common), input.narrow(dim, 0, common)
    dim = grad.shape.index(max(grad.shape))
    slabs = (tensor.chunk(grad.numel() // _SLAB + 1, dim) for tensor in (grad, input))
    pairs = zip(*slabs, strict=True)
    sums, sizes = torch.stack([_reduce((a.double() * b).flatten()) for a, b in pairs], 1)
    return torch.stack([sums.sum(), vector_norm(sizes)])


def _take(tensor: Tensor, sample: Tensor, channel: Tensor, place: Sequence[Tensor]) -> Tensor:
    """Zero wherever `place` lies outside the tensor."""
    clamped = [index.clamp(0, n - 1) for index, n in zip(place, tensor.shape[2:], strict=True)]
    taken = read(tensor, (sample, channel, *clamped))
    for index, inside in zip(place, clamped, strict=True):
        taken *= index == inside
    return taken
