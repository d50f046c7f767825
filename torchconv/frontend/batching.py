"""Runs all the passes of a `torch.vmap` as one, with the mapped dimension folded into another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchconv import activations
from torchconv.problem import Direction
from torchconv.runtime.passes import Pass


class _Axis(NamedTuple):
    dim: int
    grouped: bool  # whether it runs over every group in turn


_BATCH, _CHANNELS = _Axis(0, False), _Axis(1, True)
_FILTERS, _FILTER_CHANNELS = _Axis(0, True), _Axis(1, False)

# For each operand, the axis that it shares with the result alone: its own, then the result's.
_SHARED: dict[Direction, tuple[tuple[_Axis, _Axis], tuple[_Axis, _Axis]]] = {
    "forward": ((_BATCH, _BATCH), (_FILTERS, _CHANNELS)),
    "grad_input": ((_BATCH, _BATCH), (_FILTER_CHANNELS, _CHANNELS)),
    "grad_weight": ((_CHANNELS, _FILTERS), (_CHANNELS, _FILTER_CHANNELS)),
}
# The dimension that runs over the groups, in the first operand, the second and the result.
_GROUPS: dict[Direction, tuple[int, int, int]] = {
    "forward": (1, 0, 1),
    "grad_input": (1, 0, 1),
    "grad_weight": (1, 1, 0),
}


def run(
    apply: Callable[..., Tensor], spec: Pass, tensors: Sequence[Any], dims: Sequence[int | None]
) -> Tensor:
    """The results, along dimension 0. `dims` has each tensor's mapped dimension, or None."""
    first, second, bias, residual = (
        tensor if dim is None else tensor.movedim(dim, 0)
        for tensor, dim in zip(tensors, dims, strict=True)
    )
    mapped = [dim is not None for dim in dims]
    if mapped == [True, False, False, residual is not None] and spec.direction != "grad_weight":
        # Only the batch grows, so the epilogue stays fused.
        count = first.shape[0]
        residual = None if residual is None else residual.flatten(0, 1)
        result = apply(_widened(spec, 0, count), first.flatten(0, 1), second, bias, residual)
        return result.unflatten(0, (count, spec.result_shape[0]))

    result = _product(apply, spec.without_activation(), [first, second], mapped[:2])
    if bias is not None:
        result = result + bias[(..., None, slice(None), *[None] * len(spec.stride))]
    return activations.apply(spec.activation, result if residual is None else result + residual)


def _product(
    apply: Callable[..., Tensor], spec: Pass, operands: list[Tensor], mapped: Sequence[bool]
) -> Tensor:
    if not any(mapped):
        return apply(spec, *operands)
    count = operands[mapped.index(True)].shape[0]
    if all(mapped):
        *dims, dim = _GROUPS[spec.direction]
        operands = [_fold(t, at, 1) for t, at in zip(operands, dims, strict=True)]
        result = apply(_widened(spec, dim, count)._replace(groups=spec.groups * count), *operands)
        return result.unflatten(dim, (count, spec.result_shape[dim])).movedim(dim, 0)

    index = mapped.index(True)
    source, (dim, grouped) = _SHARED[spec.direction][index]
    operands[index] = _fold(operands[index], source.dim, spec.groups if source.grouped else 1)
    parts = spec.groups if grouped else 1
    result = apply(_widened(spec, dim, count), *operands)
    result = result.unflatten(dim, (parts, count, spec.result_shape[dim] // parts))
    return result.movedim(dim + 1, 0).flatten(dim + 1, dim + 2)


def _fold(tensor: Tensor, dim: int, parts: int) -> Tensor:
    """Moves dimension 0 into each of the `parts` of what then becomes dimension `dim`."""
    split = tensor.unflatten(dim + 1, (parts, tensor.shape[dim + 1] // parts))
    return split.movedim(0, dim + 1).flatten(dim, dim + 2)


def _widened(spec: Pass, dim: int, count: int) -> Pass:
    shape = spec.result_shape
    return spec._replace(result_shape=(*shape[:dim], shape[dim] * count, *shape[dim + 1 :]))
