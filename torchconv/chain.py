"""A chain of elementwise operations and norms that ends in a concatenation and its padding."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# (name, *operands). An int operand is a value: one of the call's tensors, or after those the result
# of an earlier operation. A float operand is a constant.
Op = tuple


@dataclass(frozen=True)
class Chain:
    count: int  # of the call's tensors
    ops: tuple[Op, ...]
    pieces: tuple[int, ...]  # the values that are concatenated along `axis`
    dtype: torch.dtype  # of the result
    axis: int = 1
    padding: tuple[tuple[int, int], ...] = ()  # before and after each spatial axis, or none
    mode: str = "constant"  # zeros, or "reflect", "replicate" or "circular"

    @cached_property
    def text(self) -> str:
        """What tells chains apart. Tuples would not, as the value 2 equals the constant 2.0."""
        fields = self.count, self.ops, self.pieces, self.dtype, self.axis, self.padding, self.mode
        return repr(fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chain) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def operands(self, value: int) -> Iterator[int]:
        """The values that one is computed from."""
        if value >= self.count:
            yield from (x for x in self.ops[value - self.count][1:] if isinstance(x, int))

    def needed(self, *values: int) -> list[int]:
        """These values and all that they depend on, in order."""
        found = set(values)
        for value in range(max(values), self.count - 1, -1):
            if value in found:
                found.update(self.operands(value))
        return sorted(found)


def _extreme(of_tensors: Any, clamp: Any, x: Any, y: Any) -> Tensor:
    if isinstance(x, float):
        x, y = y, x
    return clamp(x, y) if isinstance(y, float) else of_tensors(x, y)


def _leaky_relu(x: Tensor, slope: Any) -> Tensor:
    return F.leaky_relu(x, slope) if isinstance(slope, float) else torch.where(x > 0, x, x * slope)


def _group_norm(x: Tensor, groups: float, eps: float) -> Tensor:
    grouped = x.unflatten(1, (int(groups) or x.shape[1], -1))
    variance, mean = torch.var_mean(grouped, [*range(2, grouped.dim())], correction=0, keepdim=True)
    return (grouped - mean).mul_((variance + eps).rsqrt()).flatten(1, 2)


_UNARY = "neg abs reciprocal sqrt rsqrt exp log log1p sin cos tanh erf sigmoid"
OPS: Mapping[str, Callable[..., Tensor]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "maximum": partial(_extreme, torch.maximum, torch.clamp_min),
    "minimum": partial(_extreme, torch.minimum, torch.clamp_max),
    **{name: getattr(torch, name) for name in _UNARY.split()},
    **{name: getattr(F, name) for name in ("silu", "gelu", "mish", "hardswish", "hardsigmoid")},
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "softplus": F.softplus,  # x, beta, threshold
    "elu": F.elu,  # x, alpha
    "leaky_relu": _leaky_relu,  # x, slope, which may be a value
    # These two round, and go on in the type of the arithmetic.
    "float16": lambda x: x.half().to(x.dtype),
    "bfloat16": lambda x: x.bfloat16().to(x.dtype),
    "channel_sum": lambda x: x.sum(1, keepdim=True),
    "channel_mean": lambda x: x.mean(1, keepdim=True),
    # A 1D tensor of the call as (C, 1, ...). Only this one is also given the result's rank.
    "channels": lambda x, rank: x.view(-1, *[1] * (rank - 2)),
    # A tensor of the call, groups and eps. It has no weight or bias. 0.0 groups is one a channel.
    "group_norm": _group_norm,
}


def evaluate(chain: Chain, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """By PyTorch's operators, in float32. Given a `dtype`, it computes in that and returns that."""
    rank, wide = max(tensor.dim() for tensor in tensors), dtype or torch.float32
    pieces = [
        value_of(chain, piece, dict(enumerate(tensors)), rank, wide).to(dtype or chain.dtype)
        for piece in chain.pieces
    ]
    result = torch.cat(pieces, chain.axis) if len(pieces) > 1 else pieces[0]
    sides = [side for pair in reversed(chain.padding) for side in pair]
    return F.pad(result, sides, chain.mode) if any(sides) else result


def value_of(
    chain: Chain, value: int, known: dict[int, Tensor], rank: int, dtype: torch.dtype
) -> Tensor:
    """Adds to the `known` values, and drops each after its last use."""
    steps = [step for step in chain.needed(value) if step not in known]
    last_use = {operand: step for step in steps for operand in chain.operands(step)}
    for step in steps:
        name, *operands = chain.ops[step - chain.count]
        operands = [known[x].to(dtype) if isinstance(x, int) else x for x in operands]
        known[step] = OPS[name](*operands, *[rank] * (name == "channels"))
        for operand in {*chain.operands(step)}:
            if last_use[operand] == step:
                del known[operand]
    return known[value]
