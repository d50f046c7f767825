"""Makes a pass differentiable: an autograd.Function in eager code, an operator everywhere else.

A convolution is linear in each operand, so the gradients of each of its three passes are the other
two passes. Both routes share those formulas, and they can be differentiated again.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad

from torchconv import activations, recording
from torchconv.passes import Pass, Site, site_of
from torchconv.problem import Direction, Layout, packed_strides

library = torch.library.Library("torchconv", "DEF")
library.define(
    "run_pass(Tensor first, Tensor second, Tensor? bias, Tensor? residual, str direction, "
    "bool transposed, SymInt[] result_shape, str result_layout, int[] stride, int[] padding, "
    "int[] dilation, int groups, str activation, float slope, str options) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_state: Any = torch._C


def is_plain(first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None) -> bool:
    """Whether a call may bypass the dispatcher: no subclass, mode, tracer or transform watches."""
    return (
        type(first) in _PLAIN
        and type(second) in _PLAIN
        and (bias is None or type(bias) in _PLAIN)
        and (residual is None or type(residual) in _PLAIN)
        and not _state._len_torch_dispatch_stack()
        and not _state._is_torch_function_mode_enabled()
        and not _state._get_tracing_state()
        and not is_transformed()
    )


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is at work."""
    return _state._are_functorch_transforms_active() or forward_ad._current_level >= 0


def needs_grad(first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        first.requires_grad
        or second.requires_grad
        or (bias is not None and bias.requires_grad)
        or (residual is not None and residual.requires_grad)
    )


def apply(
    spec: Pass,
    first: Tensor,
    second: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Runs a pass by the cheapest route that whoever is watching can follow."""
    tensors = (first, second, bias, residual)
    transformed = is_transformed()
    if activations.needs_its_input(spec.activation) and (transformed or needs_grad(*tensors)):
        return activations.apply(spec.activation, apply(spec.without_activation(), *tensors))
    if transformed:
        return _TransformedPass.apply(*tensors, *spec)
    if is_plain(*tensors) and all(t is None or _state._has_storage(t) for t in tensors):
        return apply_at(site_of(spec, *tensors), *tensors)
    return torch.ops.torchconv.run_pass(*tensors, *spec)


def apply_at(
    site: Site, first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    """As `apply`, for plain tensors whose site is known."""
    if not needs_grad(first, second, bias, residual):
        return site.run(first, second, bias, residual)
    if activations.needs_its_input(site.spec.activation):
        return apply(site.spec, first, second, bias, residual)
    return _apply_eager(first, second, bias, residual, site)


# For each direction, how to get the gradients of its first and second operands: the pass to run,
# and the operands of that pass.
_GRADIENTS: dict[Direction, tuple[tuple[Direction, str, str], ...]] = {
    "forward": (("grad_input", "grad", "second"), ("grad_weight", "grad", "first")),
    "grad_input": (("forward", "grad", "second"), ("grad_weight", "first", "grad")),
    "grad_weight": (("forward", "second", "grad"), ("grad_input", "first", "grad")),
}


def _gradient_passes(spec: Pass, first: Tensor, second: Tensor) -> tuple[Pass, Pass]:
    def gradient(operand: Tensor, direction: Direction) -> Pass:
        # A weight's gradient has the weight's strides, which optimisers and DDP count on.
        layout = _layout_of(operand) if direction == "grad_weight" else spec.result_layout
        return spec.without_activation()._replace(
            direction=direction, result_shape=tuple(operand.shape), result_layout=layout
        )

    (of_first, *_), (of_second, *_) = _GRADIENTS[spec.direction]
    return gradient(first, of_first), gradient(second, of_second)


def _layout_of(tensor: Tensor) -> Layout:
    memory_format = suggest_memory_format(tensor.unsqueeze(2) if tensor.dim() == 3 else tensor)
    return "nchw" if memory_format == torch.contiguous_format else "nhwc"


def _save(
    ctx: Any,
    spec: Pass,
    gradients: tuple[Pass, Pass],
    first: Tensor,
    second: Tensor,
    result: Tensor,
) -> None:
    ctx.spec, ctx.gradients, ctx.records = spec, gradients, recording.of_this_thread()
    needs_first, needs_second = ctx.needs_input_grad[:2]
    ctx.save_for_backward(
        first if needs_second else None,
        second if needs_first else None,
        None if spec.activation_name == "none" else result,
    )


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _gradients(ctx, grad, ctx.needs_input_grad)


def _gradients(ctx: Any, grad: Tensor, needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    first, second, result = ctx.saved_tensors
    if result is not None:
        grad = activations.chain(ctx.spec.activation, grad, result)
    tensors = {"first": first, "second": second, "grad": grad}
    grads: list[Tensor | None] = [None] * len(needed)
    with recording.following(ctx.records) if ctx.records else contextlib.nullcontext():
        for i, (_, left, right) in enumerate(_GRADIENTS[ctx.spec.direction]):
            if needed[i]:
                grads[i] = apply(ctx.gradients[i], tensors[left], tensors[right])
    if needed[2]:
        grads[2] = grad.sum([0, *range(2, grad.dim())])
    if needed[3]:
        grads[3] = grad
    return tuple(grads)


class _EagerPass(torch.autograd.Function):
    """Takes `ctx` in `forward`, which costs a quarter of the host time of `setup_context`."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        site: Site,
    ) -> Tensor:
        result = site.run(first, second, bias, residual)
        if site.gradients is None:
            site.gradients = _gradient_passes(site.spec, first, second)
        _save(ctx, site.spec, site.gradients, first, second, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        if needed[0] and needed[1] and not torch.compiler.is_compiling():
            # `autograd.grad(y, x)` wants no weight gradient, though the weight requires one.
            (of_first, _), (of_second, _), *_ = ctx.next_functions
            needed = (_is_awaited(of_first), _is_awaited(of_second), *needed[2:])
        return _gradients(ctx, grad, needed)


# Past Function.apply's Python wrapper, which serves only torch.func and costs a third of the call.
_apply_eager = super(torch.autograd.Function, _EagerPass).apply  # type: ignore[misc]


def _is_awaited(node: Any) -> bool:
    try:
        return _state._will_engine_execute_node(node)
    except RuntimeError:
        # Raised for a leaf that `autograd.grad` was asked for, and outside a backward pass.
        return True


def _pass_of(arguments: tuple[Any, ...]) -> Pass:
    """The dispatcher hands over lists where a Pass has tuples."""
    return Pass._make(tuple(value) if isinstance(value, list) else value for value in arguments)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, spec = inputs[0], inputs[1], _pass_of(inputs[4:])
    if activations.needs_its_input(spec.activation):
        raise RuntimeError(
            f"this graph fused activation={spec.activation_name!r} because it was traced without "
            "gradients. Trace it again with gradients enabled."
        )
    _save(ctx, spec, _gradient_passes(spec, first, second), first, second, output)


class _TransformedPass(torch.autograd.Function):
    """For torch.func and forward-mode AD, which cannot see an operator's registered gradient."""

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        return torch.ops.torchconv.run_pass(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _setup_context(ctx, inputs, output)
        ctx.save_for_forward(inputs[0], inputs[1], output)

    backward = staticmethod(_backward)  # type: ignore[assignment]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        first, second, result = ctx.saved_tensors
        of_first, of_second, of_bias, of_residual = tangents[:4]
        linear = ctx.spec.without_activation()
        tangent = apply(linear, of_first, second, of_bias, of_residual)
        tangent = tangent + apply(linear, first, of_second)
        if ctx.spec.activation_name == "none":
            return tangent
        return activations.chain(ctx.spec.activation, tangent, result)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
        spec = _pass_of(arguments[4:])
        mapped = list(zip(arguments[:4], dims, strict=False))
        results = [
            apply(spec, *(t if dim is None else t.select(dim, i) for t, dim in mapped))
            for i in range(info.batch_size)
        ]
        return torch.stack(results), 0


def _run_pass(
    first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None, *arguments: Any
) -> Tensor:
    site = site_of(_pass_of(arguments), first, second, bias, residual)
    if records := recording.of_compiled_backward():
        with recording.following(records):
            return site.run(first, second, bias, residual)
    return site.run(first, second, bias, residual)


def _fake_pass(first: Tensor, *arguments: Any) -> Tensor:
    spec = _pass_of(arguments[3:])
    strides = packed_strides(spec.result_shape, spec.result_layout)
    return first.new_empty_strided(spec.result_shape, strides)


library.impl("run_pass", _run_pass, "CompositeExplicitAutograd")
torch.library.register_fake("torchconv::run_pass", _fake_pass, lib=library)
torch.library.register_autograd(
    "torchconv::run_pass", _backward, setup_context=_setup_context, lib=library
)
