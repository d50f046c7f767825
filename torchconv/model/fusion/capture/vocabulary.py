"""Spells PyTorch's elementwise operations and norms in the operations of a chain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from torchconv.model.fusion.capture import nodes
from torchconv.model.fusion.capture.nodes import bind

# Where a tensor's channels are among its axes.
FIRST, LAST = "first", "last"

# A node, a number, or a tuple of an operation's name and its operands.
Term = Any


class Spelling(NamedTuple):
    term: Term
    frame: str | None = None  # None if any will do
    reduces: bool = False  # to one channel

    @property
    def leaves(self) -> list[fx.Node]:
        return [leaf for leaf in walk(self.term) if isinstance(leaf, fx.Node)]


def walk(term: Term) -> Iterator[Term]:
    yield term
    if isinstance(term, tuple):
        for operand in term[1:]:
            yield from walk(operand)


def spell(node: fx.Node) -> Spelling | None:
    rule = _RULES.get(nodes.name(node))
    if not (rule and nodes.is_float(node) and node.args) or node.meta.get("writes"):
        return None
    found = rule(node)
    spelling = found if isinstance(found, Spelling) else Spelling(found)
    device = node.meta["val"].device
    for term in walk(spelling.term):
        is_tensor = nodes.is_float(term) and term.meta["val"].device == device
        if not (is_tensor or type(term) in (tuple, int, float)):
            return None
    return spelling


def permutation(node: fx.Node) -> tuple[int, ...] | None:
    """The order in which it takes its operand's axes."""
    name = nodes.name(node)
    given: Any = node.args[1:]
    if name not in ("permute", "transpose", "movedim") or node.kwargs or not given:
        return None
    given = given[0] if name == "permute" and isinstance(given[0], (tuple, list)) else given
    rank = node.meta["val"].dim()
    if not (rank and all(type(axis) is int for axis in given)):
        return None
    axes, order = [axis % rank for axis in given], [*range(rank)]
    if name == "transpose":
        order[axes[0]], order[axes[1]] = axes[1], axes[0]
    elif name == "movedim":
        order.insert(axes[1], order.pop(axes[0]))
    return tuple(axes if name == "permute" else order)


def concatenation(node: fx.Node) -> tuple[list[fx.Node], int] | None:
    given = nodes.name(node) == "cat" and bind(node, "tensors", dim=0)
    if not given or type(given[1]) is not int or not isinstance(given[0], (tuple, list)):
        return None
    rank = node.meta["val"].dim()
    alike = all(nodes.is_float(piece) and piece.meta["val"].dim() == rank for piece in given[0])
    return ([*given[0]], given[1] % rank) if alike else None


def padding(node: fx.Node) -> tuple[tuple[tuple[int, int], ...], str] | None:
    """Before and after each spatial axis, and the mode."""
    given = nodes.name(node) == "pad" and bind(node, "input", "pad", mode="constant", value=None)
    if not given or not nodes.is_float(given[0]) or given[3] not in (None, 0):
        return None
    amounts, rank = [*given[1]], node.meta["val"].dim() - 2
    if len(amounts) > 2 * rank or not all(type(n) is int and n >= 0 for n in amounts):
        return None
    if given[2] != "constant" and len(amounts) != 2 * rank:
        return None
    amounts += [0] * (2 * rank - len(amounts))
    return tuple(zip(amounts[::2], amounts[1::2], strict=True))[::-1], given[2]


def _rule(spelling: Callable[..., Any], *names: str, **defaults: Any) -> Callable[[fx.Node], Any]:
    return lambda node: (given := bind(node, "input", *names, **defaults)) and spelling(*given)


def _named(name: str, *names: str, **defaults: Any) -> Callable[[fx.Node], Any]:
    """`inplace` is false by now."""
    count = 1 + len(names) + len(defaults)
    return _rule(lambda *given: (name, *given[:count]), *names, **defaults, inplace=False)


def _scaled(name: str) -> Callable[[fx.Node], Any]:
    return _rule(lambda x, y, a: (name, x, y if a == 1 else ("mul", y, a)), "other", alpha=1)


def _clamp(x: Term, low: Any, high: Any, *_: Any) -> Term:
    x = x if low is None else ("maximum", x, low)
    return x if high is None else ("minimum", x, high)


def _cast(x: Term, dtype: Any) -> Term:
    rounds = {torch.float32: x, torch.float16: ("float16", x), torch.bfloat16: ("bfloat16", x)}
    return rounds.get(dtype)


def _affine(x: Term, weight: Any, bias: Any, frame: str = FIRST) -> Spelling:
    for name, tensor in (("mul", weight), ("add", bias)):
        if tensor is not None:
            x = name, x, ("channels", tensor) if frame == FIRST else tensor
    return Spelling(x, frame)


def _batch_norm(
    x: Term, mean: Any, variance: Any, weight: Any, bias: Any, measures: bool, _: Any, eps: Any
) -> Spelling | None:
    spread = "rsqrt", ("add", ("channels", variance), eps)
    scale = spread if weight is None else ("mul", spread, ("channels", weight))
    return None if measures else _affine(("mul", ("sub", x, ("channels", mean)), scale), None, bias)


def _instance_norm(x: Term, *given: Any) -> Spelling | None:
    mean, _, weight, bias, measures, _, eps = given
    if not measures:
        return _batch_norm(x, *given)
    return _affine(("group_norm", x, 0, eps), weight, bias) if mean is None else None


def _group_norm(x: Term, groups: Any, weight: Any, bias: Any, eps: Any) -> Spelling | None:
    fixed = type(groups) is int and type(eps) is float
    return _affine(("group_norm", x, groups, eps), weight, bias) if fixed else None


def _rms(x: Term, eps: Any) -> Term:
    return "mul", x, ("rsqrt", ("add", ("channel_mean", ("mul", x, x)), eps))


def _centred(x: Term) -> Term:
    return "sub", x, ("channel_mean", x)


def _layer_norm(x: Term, shape: Any, weight: Any, bias: Any, eps: Any) -> Spelling | None:
    is_last = isinstance(shape, (tuple, list)) and len(shape) == 1
    return _affine(_rms(_centred(x), eps), weight, bias, LAST) if is_last else None


def _rms_norm(x: Term, shape: Any, weight: Any, eps: Any) -> Spelling | None:
    is_last = isinstance(shape, (tuple, list)) and len(shape) == 1
    return _affine(_rms(x, eps), weight, None, LAST) if is_last else None


def _length(x: Term) -> Term:
    return "sqrt", ("channel_sum", ("mul", x, x))


def _over(x: fx.Node, axis: Any, term: Term, reduces: bool = True) -> Spelling | None:
    """`term` takes `axis` for the channels."""
    axis = axis[0] if isinstance(axis, (tuple, list)) and len(axis) == 1 else axis
    rank = x.meta["val"].dim()
    if type(axis) is not int or rank < 3:
        return None
    frame = {1: FIRST, rank - 1: LAST}.get(axis % rank)
    return Spelling(term, frame, reduces) if frame else None


def _reduction(term: Callable[[Term], Term]) -> Callable[[fx.Node], Any]:
    return _rule(lambda x, axis, keeps: keeps and _over(x, axis, term(x)), "dim", keepdim=False)


def _norm(node: fx.Node) -> Spelling | None:
    order = "ord" if node.target is torch.linalg.vector_norm else "p"
    given = bind(node, "input", **{order: 2}, dim=None, keepdim=False, out=None, dtype=None)
    if not given or given[1] not in (2, "fro") or given[3:] != [True, None, None]:
        return None
    return _over(given[0], given[2], _length(given[0]))


def _variance(node: fx.Node) -> Spelling | None:
    given = bind(node, "input", "dim", unbiased=True, keepdim=False, correction=1)
    if not given or not given[3] or (given[2] and given[4] != 0):
        return None
    centred = _centred(given[0])
    return _over(given[0], given[1], ("channel_mean", ("mul", centred, centred)))


def _normalize(x: Term, p: Any, axis: Any, eps: Any, out: Any) -> Spelling | None:
    term = "div", x, ("maximum", _length(x), eps)
    return _over(x, axis, term, reduces=False) if p == 2 and out is None else None


def _of_functional(rule: Callable[[fx.Node], Any]) -> Callable[[fx.Node], Any]:
    """torch has a function of the same name, with its arguments in another order."""
    return lambda node: rule(node) if node.target is getattr(F, nodes.name(node)) else None


def _prelu(x: Term, slope: fx.Node) -> Spelling:
    return Spelling(
        ("leaky_relu", x, ("channels", slope) if slope.meta["val"].dim() else slope), FIRST
    )


_UNARY = "neg abs reciprocal sqrt rsqrt exp log log1p sin cos tanh erf sigmoid"
_MOMENTS: Any = {"running_mean": None, "running_var": None, "weight": None, "bias": None}
_AFFINE: Any = {"weight": None, "bias": None, "eps": 1e-5}
_RULES: dict[str, Callable[[fx.Node], Any]] = {
    **{name: _named(name) for name in f"{_UNARY} silu mish hardswish hardsigmoid".split()},
    **{name: _named(name, "other") for name in ("mul", "div", "maximum", "minimum")},
    **{name: _scaled(name) for name in ("add", "sub")},
    **{name: _named("pow", "exponent") for name in ("pow", "__pow__")},
    **{name: _rule(lambda x, y: ("div", y, x), "other") for name in ("__rdiv__", "__rtruediv__")},
    "__rsub__": _rule(lambda x, y: ("sub", y, x), "other"),
    "__rpow__": _rule(lambda x, y: ("pow", y, x), "other"),
    "square": _rule(lambda x: ("mul", x, x)),
    "to": _rule(_cast, "dtype"),
    "relu": _rule(lambda x, _: _clamp(x, 0, None), inplace=False),
    "relu6": _rule(lambda x, _: _clamp(x, 0, 6), inplace=False),
    "hardtanh": _rule(_clamp, min_val=-1, max_val=1, inplace=False),
    "clamp": _rule(_clamp, min=None, max=None),
    "clamp_min": _named("maximum", "min"),
    "clamp_max": _named("minimum", "max"),
    "gelu": _rule(lambda x, how: ("gelu_tanh" if how == "tanh" else "gelu", x), approximate="none"),
    "leaky_relu": _named("leaky_relu", negative_slope=0.01),
    "elu": _named("elu", alpha=1),
    "softplus": _named("softplus", beta=1, threshold=20),
    "prelu": _rule(_prelu, "weight"),
    "sum": _reduction(lambda x: ("channel_sum", x)),
    "mean": _reduction(lambda x: ("channel_mean", x)),
    "norm": _norm,
    "var": _variance,
    "normalize": _rule(_normalize, p=2, dim=1, eps=1e-12, out=None),
    "layer_norm": _rule(_layer_norm, "normalized_shape", **_AFFINE),
    "rms_norm": _rule(_rms_norm, "normalized_shape", weight=None, eps=None),
    "group_norm": _rule(_group_norm, "num_groups", **_AFFINE),
    "batch_norm": _of_functional(
        _rule(_batch_norm, **_MOMENTS, training=False, momentum=0.1, eps=1e-5)
    ),
    "instance_norm": _of_functional(
        _rule(_instance_norm, **_MOMENTS, use_input_stats=True, momentum=0.1, eps=1e-5)
    ),
}
