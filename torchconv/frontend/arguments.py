"""A call's arguments in one form, and the checks that name what is wrong with them.

Arguments that PyTorch would reject raise the type of error that it raises, with the phrases that
its own tests look for, so that `except` clauses and tests written for it keep working.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchconv.problem import Activation, Pairs, Shape

Sizes = int | Sequence[int]
Padding = int | Sequence[int | Sequence[int]] | str
# `Arguments`, in an operator's schema.
SCHEMA = (
    "int[] stride, int[]? padding, int[] dilation, int groups, int[]? output_padding, "
    "str activation, float slope, str options"
)


class Arguments(NamedTuple):
    """Its fields are the arguments of torch.ops.torchconv.convolution that follow the tensors."""

    stride: Shape
    # None: "same". If it is uneven, what goes before each axis and then what goes after each.
    flat_padding: Shape | None
    dilation: Shape
    groups: int
    output_padding: Shape | None  # None: not transposed
    activation_name: str
    slope: float
    options: str

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def padding(self) -> Shape | Pairs | None:
        """As a caller would write it."""
        flat, rank = self.flat_padding, self.rank
        if flat is None or len(flat) != 2 * rank:
            return flat
        return tuple(zip(flat[:rank], flat[rank:], strict=True))


def hashable(parts: Sequence[Any]) -> tuple[Any, ...]:
    """With tuples for the lists that callers and the dispatcher hand over."""
    return tuple(hashable(part) if isinstance(part, (list, tuple)) else part for part in parts)


def parse(
    rank: int,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes | None,
    activation: Activation,
    options: str,
) -> Arguments:
    if output_padding is not None and (isinstance(padding, str) or has_pairs(padding)):
        raise TypeError(f"padding={padding!r}: a transposed convolution takes only numbers")
    return Arguments(
        _per_axis("stride", stride, rank),
        _flat_padding(padding, rank),
        _per_axis("dilation", dilation, rank),
        _integer("groups", groups, groups),
        None if output_padding is None else _per_axis("output_padding", output_padding, rank),
        activation.name,
        activation.slope,
        options,
    )


def _flat_padding(padding: Any, rank: int) -> Shape | None:
    if isinstance(padding, str):
        if padding not in ("same", "valid"):
            raise RuntimeError(f"padding={padding!r} is not valid. Use numbers, 'same' or 'valid'.")
        return None if padding == "same" else (0,) * rank
    if not has_pairs(padding):
        return _per_axis("padding", padding, rank)
    given = [part if isinstance(part, (tuple, list)) else (part, part) for part in padding]
    if len(given) not in (1, rank) or any(len(pair) != 2 for pair in given):
        raise RuntimeError(
            f"padding={padding!r} must have a number or a (before, after) pair for each axis, "
            f"and there are {rank} in {rank}D"
        )
    before, after = (
        tuple(_integer("padding", padding, pair[end]) for pair in given) * (rank // len(given))
        for end in (0, 1)
    )
    return before if before == after else before + after


def has_pairs(padding: object) -> bool:
    return isinstance(padding, (tuple, list)) and any(isinstance(p, (tuple, list)) for p in padding)


def ends(weight: Tensor, call: Arguments) -> tuple[Shape, Shape]:
    """The padding before each axis, and that after it."""
    flat = call.flat_padding
    if flat is None:
        totals = [d * (int(k) - 1) for k, d in zip(weight.shape[2:], call.dilation, strict=True)]
        return tuple(n // 2 for n in totals), tuple(n - n // 2 for n in totals)
    return flat[: call.rank], flat[-call.rank :]


def _integer(name: str, whole: object, value: Any) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{name}={whole!r} must be made of integers")
    return operator.index(value)


def _per_axis(name: str, sizes: Sizes, rank: int) -> Shape:
    given = sizes if isinstance(sizes, (tuple, list)) else (sizes,)
    values = tuple(_integer(name, sizes, size) for size in given)
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name}={sizes!r} must have 1 value, or {rank} for {rank}D")
    return values if len(values) == rank else values * rank


def is_known(condition: bool | torch.SymBool) -> bool:
    """Its value, or False while a tracer cannot tell, as for a size that depends on data."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def check_types(input: object, weight: object, bias: object, residual: object) -> None:
    tensors = {"input": input, "weight": weight, "bias": bias, "residual": residual}
    for name, tensor in tensors.items():
        if tensor is None and name in ("bias", "residual"):
            continue
        if not torch.overrides.is_tensor_like(tensor):
            raise TypeError(f"{name} must be a Tensor, not {type(tensor).__name__}")


def check(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, call: Arguments
) -> Shape:
    """Checks a call and returns the shape of its result."""
    _check_kinds(input, weight=weight, bias=bias, residual=residual)
    return check_shapes(input, weight, bias, residual, call)


def check_shapes(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, call: Arguments
) -> Shape:
    """As `check`, whatever the tensors' dtypes and devices."""
    check_numbers(call)
    rank = call.rank
    if input.dim() not in (rank + 1, rank + 2):
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but a {rank}D convolution takes {rank + 2} "
            f"dimensions, or {rank + 1} without a batch"
        )
    if weight.dim() != rank + 2:
        found = weight.dim()
        consequence = (
            "weight should have at least three dimensions"
            if found < 3
            else f"Expected {found}-dimensional input for {found}-dimensional weight"
        )
        raise RuntimeError(
            f"weight has shape {tuple(weight.shape)}, but a {rank}D convolution takes "
            f"{rank + 2} dimensions ({consequence})"
        )
    channels = _output_channels(input, weight, call)
    shape = (*input.shape[: -rank - 1], channels, *_output_size(input, weight, call))
    if bias is not None and tuple(bias.shape) != (channels,):
        raise RuntimeError(
            f"bias has shape {tuple(bias.shape)}, but there are {channels} output channels"
        )
    if residual is not None and tuple(residual.shape) != shape:
        raise RuntimeError(
            f"residual has shape {tuple(residual.shape)}, but the result has shape {shape}"
        )
    return shape


def check_placement(name: str, tensor: Tensor, input: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise RuntimeError(f"{name} must be a dense tensor, but has layout {tensor.layout}")
    if tensor.device != input.device:
        raise RuntimeError(f"{name} is on {tensor.device}, but input is on {input.device}")


def _check_kinds(input: Tensor, **others: Tensor | None) -> None:
    for name, tensor in {"input": input, **others}.items():
        if tensor is None:
            continue
        check_placement(name, tensor, input)
        if tensor.dtype != input.dtype:
            raise RuntimeError(
                f"{name} has dtype {tensor.dtype} and input has {input.dtype}, but they should be "
                "the same"
            )
    real = input.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    if input.is_cuda and not (real or input.is_complex()):
        raise RuntimeError(f"input has dtype {input.dtype}, which has no convolution on a GPU")


def check_numbers(call: Arguments) -> None:
    rules = (
        ("stride", 1, "non-positive stride is not supported"),
        ("dilation", 1, "dilation should be greater than zero"),
        ("padding", 0, "negative padding is not supported"),
        ("output_padding", 0, "negative output_padding is not supported"),
    )
    for name, least, rule in rules:
        values = getattr(call, name) or (least,)
        numbers: Any = sum(values, ()) if has_pairs(values) else values
        if min(numbers) < least:
            raise RuntimeError(f"{name}={values}: {rule}")
        if max(numbers) >= 2**31:
            raise RuntimeError(f"{name}={values} must be less than 2**31")
    if call.output_padding is not None and has_pairs(call.padding):
        raise TypeError(f"padding={call.padding}: a transposed convolution takes only numbers")
    if call.flat_padding is not None and len(call.flat_padding) not in (call.rank, 2 * call.rank):
        raise RuntimeError(f"padding={call.padding} does not fit a {call.rank}D convolution")
    if call.groups < 1:
        raise RuntimeError(f"groups={call.groups}: non-positive groups is not supported")
    if call.padding is None and any(step != 1 for step in call.stride):
        raise RuntimeError(
            f"stride={call.stride}: padding='same' is not supported for strided convolutions"
        )
    extras = zip(call.output_padding or (), call.stride, call.dilation, strict=False)
    if any(extra >= max(step, spacing) for extra, step, spacing in extras):
        raise RuntimeError(
            f"output_padding={call.output_padding} must be smaller than stride={call.stride} "
            f"or dilation={call.dilation}"
        )


def _output_channels(input: Tensor, weight: Tensor, call: Arguments) -> int:
    if weight.shape[0] % call.groups or weight.shape[0] == 0:
        raise RuntimeError(
            f"weight has shape {tuple(weight.shape)}, but groups={call.groups} expected weight to "
            f"be at least {call.groups} at dimension 0, and a multiple of that"
        )
    inputs, outputs = weight.shape[1] * call.groups, weight.shape[0]
    if call.output_padding is not None:
        inputs, outputs = outputs, inputs
    if input.shape[-call.rank - 1] != inputs:
        raise RuntimeError(
            f"input has shape {tuple(input.shape)}, but weight of shape {tuple(weight.shape)} "
            f"with groups={call.groups} takes {inputs} channels"
        )
    return outputs


def _output_size(input: Tensor, weight: Tensor, call: Arguments) -> Shape:
    size, filter = tuple(input.shape[-call.rank :]), tuple(weight.shape[2:])
    if any(taps == 0 for taps in filter):
        raise RuntimeError(f"weight has shape {tuple(weight.shape)}, with an empty filter")
    if any(n == 0 for n in size) and all(n != 0 for n in input.shape[: -call.rank]):
        raise RuntimeError(f"input has shape {tuple(input.shape)}; only its batch may be empty")
    if call.padding is None:
        return size
    padding = map(operator.add, *ends(weight, call))
    extras = call.output_padding or (0,) * call.rank
    axes = zip(size, filter, call.stride, padding, call.dilation, extras, strict=True)
    if call.output_padding is None:
        result = tuple((n + p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d, _ in axes)
    else:
        result = tuple((n - 1) * s - p + d * (k - 1) + 1 + e for n, k, s, p, d, e in axes)
    least = 1 if call.output_padding is None else 0
    if any(n < least for n in result):
        raise RuntimeError(
            f"input of shape {tuple(input.shape)} is too small for weight of shape "
            f"{tuple(weight.shape)} with padding={call.padding} and dilation={call.dilation}"
        )
    return result
