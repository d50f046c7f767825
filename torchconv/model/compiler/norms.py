"""Gives norms, each with the activation after it, to our operators, in Dynamo's graph.

Inductor's reductions over channels-last tensors fall far short of the speed of memory. This comes
before the backward is derived, which so is one operator too, and saves only the norm's input.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols

from torchconv import _torch, config, kernels
from torchconv.frontend import memory_calls
from torchconv.frontend.memory_ops import CAST_ALL, NORM, NORM_BACKWARD, TRACKING_NORM
from torchconv.memory_problem import Settings
from torchconv.model.compiler.nodes import example, has_strides, hints
from torchconv.model.fusion import operations
from torchconv.problem import LAYOUTS, packed_strides
from torchconv.runtime.memory_passes import MemoryPass

# Of a tensor, and behind one mean. With fewer, most of each tile of our kernels would be empty.
LEAST_ELEMENTS, LEAST_POPULATION = 2**15, 64

_AFFINE = {"weight": None, "bias": None}
_RUNNING = {"running_mean": None, "running_var": None}
_RATES = {"momentum": 0.1, "eps": 1e-5}
_PARAMETERS: dict[Any, dict[str, Any]] = {
    F.batch_norm: {"input": None, **_RUNNING, **_AFFINE, "training": False, **_RATES},
    F.instance_norm: {"input": None, **_RUNNING, **_AFFINE, "use_input_stats": True, **_RATES},
    F.group_norm: {"input": None, "num_groups": None, **_AFFINE, "eps": 1e-5},
}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


def can_serve(graph: fx.Graph) -> bool:
    """Our norms have no second derivative, none in forward mode and no rules for `torch.func`."""
    calls = {node.target for node in graph.nodes if node.op == "call_function"}
    is_transformed = any("_dual" in name or "_nesting" in name for name in map(str, calls))
    return not (is_transformed or torch.autograd.grad in calls or _torch.forward_level() >= 0)


def absorb(graph: fx.Graph, convolutions: set[fx.Node], may_track: bool) -> None:
    """Unless it `may_track`, a norm that updates running statistics is left as it is."""
    for node in [*graph.nodes]:
        if node.op == "call_function" and node.target in _PARAMETERS:
            _absorb(node, convolutions, may_track)


def _absorb(node: fx.Node, convolutions: set[fx.Node], may_track: bool) -> None:
    defaults = _RUNNING | _PARAMETERS[node.target]
    positional = dict(zip(_PARAMETERS[node.target], node.args, strict=False))
    given: dict[str, Any] = defaults | positional | node.kwargs
    source, vectors = given["input"], [given[name] for name in (*_AFFINE, *_RUNNING)]
    result, tracks = example(node), any(vectors[2:])
    if not (_are_taken(source, vectors) and isinstance(result, _torch.FakeTensor)):
        return
    settings = _settings(node.target.__name__, given, example(source).shape)  # type: ignore[union-attr]
    layouts = (way for way in LAYOUTS if has_strides(result, packed_strides(result.shape, way)))
    if not (settings and (layout := next(layouts, None))):
        return
    if tracks and not (may_track and settings.operation == "batch_norm"):
        return
    last = node
    # Anything in between might switch gradients or autocast.
    if [*node.users] == [node.next] and (activation := operations.activation(node.next)):
        last, settings = node.next, settings._replace(activation=activation)
    if result.requires_grad and not _is_stored(last, convolutions):
        return

    if last is not node:
        last.replace_all_uses_with(node)
        node.graph.erase_node(last)
    count = _take_count(node) if tracks else None
    dtype = str(result.dtype).removeprefix("torch.")
    spec = MemoryPass("forward", settings, layout, dtype, config.inherit(""))
    copies = result.requires_grad and _is_a_changed_input(source)
    node.target, node.kwargs = normalise, {}
    node.args = (source, *vectors, count, spec.text(), copies)


def _are_taken(source: fx.Node, vectors: list[Any]) -> bool:
    weight, bias, mean, variance = vectors
    x, small = example(source), [example(vector) for vector in vectors if vector]
    if not all(isinstance(t, _torch.FakeTensor) and t.dtype in kernels.DTYPES for t in (x, *small)):
        return False
    return (
        (x.is_cuda or memory_calls.ON_CPU)
        and 3 <= x.dim() <= 5
        and all(t.device == x.device and t.dim() == 1 for t in small)
        and {t.dtype for t in small} in (set(), {x.dtype}, {torch.float32})
        and bool(weight or not bias)
        and bool(mean) == bool(variance)
        and not any(example(vector).requires_grad for vector in (mean, variance) if vector)
    )


def _settings(operation: Any, given: dict[str, Any], shape: Any) -> Settings | None:
    """None for a norm that does not measure, has no fixed count of groups, or is too small."""
    sizes, groups = hints(shape), given.get("num_groups", shape[1])
    momentum, eps = given.get("momentum", 0.0), given["eps"]
    measures = given.get("training", given.get("use_input_stats", True))
    if not (all(sizes) and measures is True and type(momentum) is type(eps) is float and eps > 0):
        return None
    if isinstance(groups, fx.Node) or free_symbols(groups):
        return None
    settings = Settings(operation, int(groups), True, momentum, eps)
    population = math.prod(sizes[not settings.spans_batch :]) // settings.groups
    is_large = math.prod(sizes) >= LEAST_ELEMENTS and population >= LEAST_POPULATION
    return settings if is_large else None


def _is_stored(node: fx.Node, convolutions: set[fx.Node]) -> bool:
    """Whether Inductor would write it to memory too, or we can take what follows into the norm.

    Otherwise ours would cost passes, and a tensor that Inductor computes again in backward.
    """
    for user in node.users:
        name = operations.name(user) or ""
        if user in convolutions or user.op == "output" or name == "cat" or "max_pool" in name:
            return True
        if name == "add":
            shapes = [getattr(example(x), "shape", ()) for x in user.all_input_nodes]
            if len(shapes) == 2 and hints(shapes[0]) == hints(shapes[1]):
                return True
        if _only_moves(user) and _is_stored(user, convolutions):
            return True
    return False


def _is_a_changed_input(node: fx.Node) -> bool:
    """Inductor would drop a plain copy of it, and save the memory that the graph writes to."""
    tensor, inputs = example(node), map(example, node.graph.find_nodes(op="placeholder"))
    plain = (x for x in inputs if isinstance(x, _torch.FakeTensor) and x.layout == torch.strided)
    return tensor._version > 0 and any(
        x.untyped_storage() is tensor.untyped_storage() for x in plain
    )


def _only_moves(node: fx.Node) -> bool:
    if node.target in _DROPOUTS:
        rate, training = operations.argument(node, 1, "p"), operations.argument(node, 2, "training")
        return rate == 0 or training is False
    return node.op == "call_method" and node.target in ("to", "contiguous")


def _take_count(node: fx.Node) -> fx.Node | None:
    """Removes a batch norm's `num_batches_tracked.add_(1)`, which would take a launch."""
    step = node.prev
    while step.op == "get_attr":
        step = step.prev
    if (
        step.target not in ("add_", operator.iadd)
        or step.users
        or len(step.args) != 2
        or step.kwargs
    ):
        return None
    count, amount = step.args
    value, device = example(count), example(node).device
    if not (isinstance(value, _torch.FakeTensor) and type(amount) is int and amount == 1):
        return None
    if (value.dim(), value.dtype, value.device) != (0, torch.int64, device):
        return None
    node.graph.erase_node(step)
    return count  # type: ignore[return-value]


def normalise(source: Tensor, *rest: Any) -> Tensor:
    # PyTorch may save a copy, so the caller may still change the input. Inductor drops this one.
    return _Norm.apply(source.clone() if torch.is_grad_enabled() else source, *rest)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, weight: Any, bias: Any, *rest: Any) -> Tensor:
        *running, text, copies = rest
        if copies:
            (source,) = CAST_ALL([source], source.dtype)
        if running[0] is None:
            result, *moments = NORM(source, weight, bias, None, text)
        else:
            result, *moments = TRACKING_NORM(source, weight, bias, None, *running, text)
        ctx.spec = MemoryPass.read(text)
        is_activated = ctx.spec.settings.activation.name != "none"
        ctx.save_for_backward(source, weight, bias if is_activated else None, *moments)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (source, weight, bias, *moments), needed = ctx.saved_tensors, ctx.needs_input_grad
        dtype = str(source.dtype).removeprefix("torch.")
        spec = ctx.spec._replace(
            direction="grad_input", dtype=dtype, with_parameters=needed[1] or needed[2]
        )
        found = NORM_BACKWARD(source, weight, bias, grad, *moments, spec.text())
        return tuple(found[at] if wanted else None for at, wanted in enumerate(needed))
