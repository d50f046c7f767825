"""Runs a pass past the dispatcher, with an autograd node, and teaches the native path the same.

A pass's tensors go in the operator's order here: its two factors, the bias and the residual.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, activations
from torchconv.frontend import flops
from torchconv.frontend.autocast import Casts
from torchconv.frontend.gradients import Derivative
from torchconv.runtime import native, recording
from torchconv.runtime.passes import Pass, Site, site_of
from torchconv.runtime.sites import has_memory

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})
_NO_LEAVES = (None,) * 4


def is_unwatched() -> bool:
    """By any mode, tracer or transform."""
    return not (
        _torch.count_dispatch_modes()
        or _torch.has_function_mode()
        or _torch.is_tracing()
        or _torch.has_func_transforms()
        or _torch.forward_level() >= 0
    )


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether a call may bypass the dispatcher."""
    return _PLAIN.issuperset(map(type, tensors)) and is_unwatched()


def is_dense(tensor: Tensor | None) -> bool:
    """Whether it is ordinary memory to the dispatcher, whatever its class."""
    handler = getattr(tensor, "__torch_dispatch__", Tensor.__torch_dispatch__)
    return handler is Tensor.__torch_dispatch__ and has_memory(tensor)


def apply(
    spec: Pass,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Runs a pass by the cheapest route that whoever is watching can follow."""
    tensors = (first, second, bias, residual)
    # Compiled autograd brings Dynamo here, through an eager forward's backward.
    if not torch.compiler.is_dynamo_compiling():
        if is_plain(*tensors) and all(map(has_memory, tensors)):
            return PASS.routes[False](*tensors, *spec)
        if _torch.count_dispatch_modes():
            flops.register(torch.ops.torchconv.run_pass, flops.of_pass)
    return torch.ops.torchconv.run_pass.default(*tensors, *spec)


def run_pass(*arguments: Any) -> Tensor:
    """Takes the operator's arguments, with plain tensors."""
    tensors = arguments[:4]
    return run_at(site_of(Pass.of(arguments[4:]), *tensors), tensors, PASS.lesson(*arguments))


def run_at(
    site: Site, tensors: Sequence[Any], lesson: bytes | None, casts: Casts | None = None
) -> Tensor:
    """`tensors` are as autograd sees them. Under autocast, the site takes `casts.inputs`."""
    inputs, taught = (casts.inputs, (casts.kinds, casts.dtype)) if casts else (tensors, None)
    trains = torch.is_grad_enabled() and _torch.any_requires_grad(*tensors)
    if not trains or torch.is_inference_mode_enabled():
        return run_below_autograd(site, inputs, lesson, taught)

    activation, then = site.spec.activation, None
    if activations.needs_its_input(activation):
        site = site_of(site.spec.without_activation(), *inputs)
        then = lambda result: [activations.apply(activation, result)]  # noqa: E731
    if site.derivative is None:
        site.derivative = Derivative.of(site.spec, *inputs[:2])
    if lesson:
        kept = zip((0, 1, len(inputs)), site.derivative.keeps(*tensors[:2]), strict=True)
        saved = [slot if keeps else -1 for slot, keeps in kept]
        node = native.Node(_BACKWARD, site.derivative.text(), saved)
        native.teach(lesson, site.outputs, inputs, taught, node, then)
    result = _apply(*tensors, site, inputs)
    return then(result)[0] if then else result


def run_below_autograd(
    site: Site, inputs: Sequence[Any], lesson: bytes | None, casts: Any = None
) -> Tensor:
    if lesson:
        native.teach(lesson, site.outputs, inputs, casts)
    return site.outputs(*inputs)[0]


def save(ctx: Any, derivative: Derivative, tensors: Any, inputs: Any, result: Tensor) -> None:
    """Where `inputs` differ from `tensors`, they are shared casts of parameters."""
    leaves: Any = _NO_LEAVES
    if inputs[0] is not tensors[0] or inputs[1] is not tensors[1]:
        leaves = [None if t is cast else t for t, cast in zip(tensors, inputs, strict=True)]
    ctx.origin = derivative, recording.thread.records, leaves
    first, second, activated = derivative.keeps(tensors[0], tensors[1])
    # What `save_for_backward` does, less a call.
    ctx.to_save = (
        inputs[0] if first else None,
        inputs[1] if second else None,
        result if activated else None,
    )


def gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (derivative, records, leaves), needed = ctx.origin, ctx.needs_input_grad[:4]
    compiling = torch.compiler.is_compiling()
    if needed[0] and needed[1] and not (compiling or _torch.wants_all_gradients()):
        # `autograd.grad(y, x)` wants no weight gradient, though the weight requires one.
        nodes = ctx.next_functions
        needed = (_is_awaited(nodes[0][0]), _is_awaited(nodes[1][0]), needed[2], needed[3])
    if not records:
        return _backward((*ctx.saved_tensors, grad), derivative, needed, leaves)
    with recording.following(records):
        return _backward((*ctx.saved_tensors, grad), derivative, needed, leaves)


def _backward_of_native_node(*arguments: Any) -> tuple[Tensor | None, ...]:
    *tensors, text, needed, leaves = arguments
    return _backward(tensors, Derivative.read(text), needed, leaves, text)


def _backward(
    tensors: Any, derivative: Derivative, needed: Any, leaves: Any, text: str | None = None
) -> tuple[Tensor | None, ...]:
    """`tensors` are the two factors and the result, as far as they were saved, and its gradient."""
    if torch.is_grad_enabled():
        tensors = (*map(_in_place_of, leaves[:2], tensors), *tensors[2:])
    # Hooks can change even the saved tensors, so all are looked at.
    elif not torch.compiler.is_compiling() and is_unwatched():
        with _torch.without_torch_function():
            if all(map(is_dense, tensors)):
                compute = partial(derivative.gradients, directly, needed)
                text = text or (derivative.text() if native.is_listening() else None)
                if text and (lesson := _BACKWARD.lesson(*tensors, text, needed)):
                    native.teach(lesson, compute, tensors)
                return compute(*tensors)
    return derivative.gradients(apply, needed, *tensors)


def directly(spec: Pass, first: Tensor, second: Tensor) -> Tensor:
    # Compiled autograd may start to trace here, after a graph break in the caller.
    if torch.compiler.is_dynamo_compiling():
        return apply(spec, first, second)
    return site_of(spec, first, second).outputs(first, second)[0]


def _in_place_of(leaf: Tensor | None, cast: Tensor | None) -> Tensor | None:
    """A saved cast keeps its values, and gains its parameter's place in the graph."""
    return cast if leaf is None or cast is None else cast + (leaf - leaf.detach()).to(cast.dtype)


def _is_awaited(node: Any) -> bool:
    try:
        return _torch.will_execute(node)
    except RuntimeError:
        # Raised for a leaf that `autograd.grad` was asked for, and outside a backward pass.
        return True


class _EagerPass(torch.autograd.Function):
    """Takes `ctx` in `forward`, which costs a quarter of the host time of `setup_context`.

    Autograd itself widens the gradient of a parameter whose cast was the input.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        site, inputs = arguments[4:]
        (result,) = site.outputs(*inputs)
        ctx.set_materialize_grads(False)
        save(ctx, site.derivative, arguments[:4], inputs, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * 6 if grad is None else (*gradients(ctx, grad), None, None)


# Past Function.apply's Python wrapper, which serves only torch.func and costs a third of the call.
_apply = super(torch.autograd.Function, _EagerPass).apply  # type: ignore[misc]

PASS = native.Shortcut(run_pass, 4, operator="torchconv::run_pass")
_BACKWARD = native.Shortcut(_torch.never_traced(_backward_of_native_node), 4)
