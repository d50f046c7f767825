"""A chain of elementwise operations and norms that ends in a concatenation and its padding."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv.problem import Shape

# (name, *operands). An int operand is a value: one of the call's tensors, or after those the result
# of an earlier operation. A float operand is a constant.
Op = tuple
REDUCTIONS = ("channel_sum", "channel_mean")


@dataclass(frozen=True)
class Chain:
    count: int  # of the call's tensors
    ops: tuple[Op, ...]
    pieces: tuple[int, ...]  # the values that are concatenated along `axis`
    dtype: torch.dtype  # of the result
    axis: int = 1
    padding: tuple[tuple[int, int], ...] = ()  # before and after each spatial axis, or none
    mode: str = "constant"  # zeros, or "reflect", "replicate" or "circular"
    # The group norms whose mean and rstd the call brings, in this order after its other tensors.
    measured: tuple[int, ...] = ()

    @cached_property
    def text(self) -> str:
        """What tells chains apart. Tuples would not, as the value 2 equals the constant 2.0."""
        dtype = str(self.dtype).removeprefix("torch.")
        fields = self.count, self.ops, self.pieces, dtype, self.axis, self.padding, self.mode
        return json.dumps((*fields, *self.measured), separators=(",", ":"))

    @staticmethod
    def read(text: str) -> Chain:
        count, ops, pieces, dtype, axis, padding, mode, *measured = json.loads(text)
        ops, padding = (tuple(map(tuple, lists)) for lists in (ops, padding))
        ending = getattr(torch, dtype), axis, padding, mode
        return Chain(count, ops, tuple(pieces), *ending, tuple(measured))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chain) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def op(self, value: int) -> Op:
        return self.ops[value - self.count]

    def named(self, names: Collection[str], values: Iterable[int]) -> list[int]:
        """Those of the values that one of these operations gives."""
        return [value for value in values if value >= self.count and self.op(value)[0] in names]

    def operands(self, value: int) -> Iterator[int]:
        """The values that one is computed from."""
        if value >= self.count:
            yield from (x for x in self.op(value)[1:] if isinstance(x, int))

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


def shapes_of(chain: Chain, given: Sequence[Shape]) -> tuple[list[Shape], Shape]:
    """Each value's shape, in the result's rank, and the result's. Raises ValueError if they clash.

    A tensor that stands for channels may have no other use, as it would then have two shapes.
    """
    rank = max(map(len, given))
    vectors = {op[1] for op in chain.ops if op[0] == "channels"}
    others = (op for op in chain.ops if op[0] != "channels")
    uses = {*chain.pieces, *(x for op in others for x in op[1:] if isinstance(x, int))}
    _require(3 <= rank <= 5 and not vectors & uses)
    _require(all(at < chain.count and len(given[at]) == 1 for at in vectors))
    shapes = [
        (1, *shape, *[1] * (rank - 2)) if at in vectors else (*[1] * (rank - len(shape)), *shape)
        for at, shape in enumerate(given)
    ]
    is_whole = [len(shape) == rank for shape in given]  # whether PyTorch too gives it that rank
    for name, *operands in chain.ops:
        values = [x for x in operands if isinstance(x, int)]
        shape = tuple(map(max, zip(*(shapes[x] for x in values), strict=True)))
        _require(all(n in (1, m) for x in values for n, m in zip(shapes[x], shape, strict=True)))
        is_whole.append(any(is_whole[x] for x in values))
        _require(bool(values) and (is_whole[-1] or name not in (*REDUCTIONS, "group_norm")))
        if name == "group_norm":
            _require(operands[0] < chain.count and shape[1] % (int(operands[1]) or 1) == 0)
        shapes.append((shape[0], 1, *shape[2:]) if name in REDUCTIONS else shape)

    _require(0 <= chain.axis < rank and all(is_whole[piece] for piece in chain.pieces))
    axes = [*zip(*(shapes[piece] for piece in chain.pieces), strict=True)]
    _require(all(len({*sizes}) == 1 for axis, sizes in enumerate(axes) if axis != chain.axis))
    result = [sum(sizes) if axis == chain.axis else sizes[0] for axis, sizes in enumerate(axes)]
    _require(len(chain.padding) in (0, rank - 2))
    for axis, sides in enumerate(chain.padding, 2):
        most = {"reflect": result[axis] - 1, "circular": result[axis]}.get(chain.mode, max(sides))
        _require(min(sides) >= 0 and max(sides) <= most)
        result[axis] += sum(sides)
    return shapes, tuple(result)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the tensors' shapes do not fit the chain")


def evaluate(chain: Chain, tensors: Sequence[Tensor], dtype: torch.dtype | None = None) -> Tensor:
    """By PyTorch's operators, in float32. Given a `dtype`, it computes in that and returns that."""
    tensors = tensors[: chain.count]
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
        name, *operands = chain.op(step)
        operands = [known[x].to(dtype) if isinstance(x, int) else x for x in operands]
        known[step] = OPS[name](*operands, *[rank] * (name == "channels"))
        for operand in {*chain.operands(step)}:
            if last_use[operand] == step:
                del known[operand]
    return known[value]
