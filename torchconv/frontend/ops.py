"""Makes a pass differentiable: an autograd.Function in eager code, an operator everywhere else.

A convolution is linear in each operand, so the gradients of each of its three passes are the other
two passes. Both routes share those formulas, and they can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch._prims_common import suggest_memory_format
from torch.autograd import forward_ad

from torchconv import activations
from torchconv.frontend import batching, flops
from torchconv.frontend.autocast import WeightCasts
from torchconv.policy import raw_torch_flags
from torchconv.problem import Direction, Inputs, Layout, Operand, packed_strides
from torchconv.runtime import fingerprints, recording
from torchconv.runtime.passes import Pass, Site, has_memory, site_of

# A `Pass`, in an operator's schema.
PASS_SCHEMA = (
    "str direction, bool transposed, SymInt[] result_shape, str result_layout, int[] stride, "
    "int[] padding, int[] dilation, int groups, str activation, float slope, str options"
)

library: torch.library.Library = torch.library.Library("torchconv", "DEF")
library.define(
    f"run_pass(Tensor first, Tensor second, Tensor? bias, Tensor? residual, {PASS_SCHEMA}) "
    "-> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_state: Any = torch._C
# True unless the backward pass was asked for particular gradients.
_wants_everything = torch.autograd.Variable._execution_engine.is_checkpoint_valid  # type: ignore[attr-defined]


def is_plain(first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None) -> bool:
    """Whether a call may bypass the dispatcher: no subclass, mode, tracer or transform watches."""
    return (
        type(first) in _PLAIN
        and type(second) in _PLAIN
        and (bias is None or type(bias) in _PLAIN)
        and (residual is None or type(residual) in _PLAIN)
        and not _state._len_torch_dispatch_stack()
        and not _state._is_torch_function_mode_enabled()
        and not _state._is_tracing()
        and not _state._are_functorch_transforms_active()
        and forward_ad._current_level < 0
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
    # Compiled autograd brings Dynamo here, through an eager forward's backward.
    if not torch.compiler.is_dynamo_compiling():
        if is_plain(*tensors) and all(map(has_memory, tensors)):
            return apply_at(site_of(spec, *tensors), *tensors)
        if _state._len_torch_dispatch_stack():
            flops.register(torch.ops.torchconv.run_pass, flops.of_pass)
    return torch.ops.torchconv.run_pass.default(*tensors, *spec)


def apply_at(
    site: Site, first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    """As `apply`, for plain tensors whose site is known."""
    if not (
        _state.is_grad_enabled()
        and (
            second.requires_grad
            or first.requires_grad
            or (bias is not None and bias.requires_grad)
            or (residual is not None and residual.requires_grad)
        )
    ):
        return site.run(Inputs.of(site.spec.direction, first, second, bias, residual))
    if site.gradients is None:
        if activations.needs_its_input(site.spec.activation):
            return _unfused(site.spec, first, second, bias, residual)
        site.gradients = _gradient_passes(site.spec, first, second)
    return _apply_eager(first, second, bias, residual, site)


def casting_site(spec: Pass, input: Tensor, weight: Tensor, narrowed: Tensor) -> Site:
    """For a weight that trains under autocast. Where it can, the site makes the casts itself."""
    site, given = Site(spec), Operand.of(weight)
    packed = given.layouts and weight.stride() == narrowed.stride()
    if packed and not activations.needs_its_input(spec.activation):
        site.gradients = _gradient_passes(spec, input, narrowed)
        gradient = Operand.packed(given.shape, site.gradients[1].result_layout, narrowed.dtype)
        site.casts = WeightCasts(weight.device, given, gradient)
    return site


def _unfused(spec: Pass, *tensors: Any) -> Tensor:
    return activations.apply(spec.activation, apply(spec.without_activation(), *tensors))


# For each direction, how to get the gradients of its first and second operands: the pass to run,
# and the operands of that pass.
_FIRST, _SECOND, _GRAD = range(3)
_GRADIENTS: dict[Direction, tuple[tuple[Direction, int, int], ...]] = {
    "forward": (("grad_input", _GRAD, _SECOND), ("grad_weight", _GRAD, _FIRST)),
    "grad_input": (("forward", _GRAD, _SECOND), ("grad_weight", _FIRST, _GRAD)),
    "grad_weight": (("forward", _SECOND, _GRAD), ("grad_input", _FIRST, _GRAD)),
}


def _gradient_passes(spec: Pass, first: Tensor, second: Tensor) -> tuple[Pass, Pass]:
    def gradient(operand: Tensor, direction: Direction) -> Pass:
        # A weight's gradient has the weight's strides, which optimisers and DDP count on.
        layout = layout_of(operand) if direction == "grad_weight" else spec.result_layout
        return spec.without_activation()._replace(
            direction=direction, result_shape=tuple(operand.shape), result_layout=layout
        )

    (of_first, *_), (of_second, *_) = _GRADIENTS[spec.direction]
    return gradient(first, of_first), gradient(second, of_second)


def layout_of(tensor: Tensor) -> Layout:
    memory_format = suggest_memory_format(tensor.unsqueeze(2) if tensor.dim() == 3 else tensor)
    return "nchw" if memory_format == torch.contiguous_format else "nhwc"


def _save(
    ctx: Any, site: Site, first: Tensor, second: Tensor, given: Tensor, result: Tensor
) -> None:
    """`given` is `second`, or else the parameter that it is a cast of."""
    ctx.origin = site, recording.thread.records, site.casts and given
    # What `save_for_backward` does, less a call.
    ctx.to_save = (
        first if given.requires_grad else None,
        second if first.requires_grad else None,
        None if site.spec.activation_name == "none" else result,
    )


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Those of the first operand, the second, the bias and the residual."""
    (site, records, parameter), needed = ctx.origin, ctx.needs_input_grad
    compiling = torch.compiler.is_compiling()
    if needed[0] and needed[1] and not (compiling or _wants_everything()):
        # `autograd.grad(y, x)` wants no weight gradient, though the weight requires one.
        nodes = ctx.next_functions
        needed = (_is_awaited(nodes[0][0]), _is_awaited(nodes[1][0]), needed[2], needed[3])
    first, second, result = ctx.saved_tensors
    if result is not None:
        grad = activations.chain(site.spec.activation, grad, result)
    direct = not (compiling or _state.is_grad_enabled()) and is_plain(grad, grad, first, second)
    derive = _directly if direct else _differentiably
    if records:
        with recording.following(records):
            of_first, of_second = derive(site, needed, (first, second, grad), parameter)
    else:
        of_first, of_second = derive(site, needed, (first, second, grad), parameter)
    of_bias = grad.sum([0, *range(2, grad.dim())]) if needed[2] else None
    return of_first, of_second, of_bias, grad if needed[3] else None


def _differentiably(site: Any, needed: Any, tensors: Any, parameter: Any) -> Sequence[Any]:
    first, second, grad = tensors
    if parameter is not None and second is not None and torch.is_grad_enabled():
        # The saved cast keeps its values, and gains the parameter's place in the graph.
        tensors = first, second + (parameter - parameter.detach()).to(second.dtype), grad
    grads: list[Any] = [
        apply(site.gradients[i], tensors[left], tensors[right]) if needed[i] else None
        for i, (_, left, right) in enumerate(_GRADIENTS[site.spec.direction])
    ]
    if parameter is not None and needed[1]:
        grads[1] = grads[1].to(parameter.dtype)
    return grads


def _directly(site: Any, needed: Any, tensors: Any, parameter: Any) -> Sequence[Any]:
    """For plain tensors. Hooks can change even the saved ones, so all three are looked at."""
    first, second, grad = tensors
    # Compiled autograd may start to trace here, after a graph break in the caller.
    if torch.compiler.is_dynamo_compiling():
        return _differentiably(site, needed, tensors, parameter)
    try:
        key = fingerprints.of(first, second, grad), raw_torch_flags()
    except RuntimeError:  # A wrapper, without memory.
        return _differentiably(site, needed, tensors, parameter)
    (one, a, b), (other, c, d) = passes = _GRADIENTS[site.spec.direction]
    known, sites = site.backward
    if key != known:
        if not all(map(has_memory, tensors)):
            return _differentiably(site, needed, tensors, parameter)
        pairs = ((tensors[left], tensors[right]) for _, left, right in passes)
        sites = tuple(
            None if left is None or right is None else site_of(spec, left, right, None, None)
            for spec, (left, right) in zip(site.gradients, pairs, strict=True)
        )
        site.backward = key, sites
    of_first = sites[0].run(Inputs.of(one, tensors[a], tensors[b])) if needed[0] else None
    if not needed[1]:
        return of_first, None
    of_second = sites[1].run(Inputs.of(other, tensors[c], tensors[d]))
    return of_first, of_second if parameter is None else site.casts.widen(of_second)


def _is_awaited(node: Any) -> bool:
    try:
        return _state._will_engine_execute_node(node)
    except RuntimeError:
        # Raised for a leaf that `autograd.grad` was asked for, and outside a backward pass.
        return True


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
        cast = second if site.casts is None else site.casts.narrow(second)
        result = site.run(Inputs.of(site.spec.direction, first, cast, bias, residual))
        _save(ctx, site, first, cast, second, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gradients(ctx, grad), None


# Past Function.apply's Python wrapper, which serves only torch.func and costs a third of the call.
_apply_eager = super(torch.autograd.Function, _EagerPass).apply  # type: ignore[misc]


class _OperatorPass(torch.autograd.function._SingleLevelFunction):
    """The operator's derivatives. As a built-in's do, they serve one level of torch.func at a time.

    `torch.library.register_autograd` knows neither torch.func nor forward mode.
    """

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        spec: Pass,
        below: Callable[[], Tensor],
    ) -> Tensor:
        result, site = below(), Site(spec)
        site.gradients = _gradient_passes(spec, first, second)
        _save(ctx, site, first, second, second, result)
        ctx.save_for_forward(first, second, result)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * 6 if grad is None else (*_gradients(ctx, grad), None, None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        of_first, of_second, of_bias, of_residual = tangents[:4]
        spec = ctx.origin[0].spec
        # Autograd switches forward mode off here, which would zero an enclosing jvp's derivative.
        with forward_ad._set_fwd_grad_enabled(True):
            first, second, result = (torch._unpack_dual(t, 0)[0] for t in ctx.saved_tensors)
            tangent = of_residual
            for left, right in ((of_first, second), (first, of_second)):
                if left is not None and right is not None:
                    tangent = apply(spec.without_activation(), left, right, of_bias, tangent)
                    of_bias = None
            if of_first is None and of_second is None:
                tangent = torch.zeros_like(result) if tangent is None else tangent.clone()
            if of_bias is not None:
                tangent = tangent + of_bias[(..., *[None] * len(spec.stride))]
            if spec.activation_name == "none":
                return tangent
            return activations.chain(spec.activation, tangent, result)


def _pass_of(arguments: Sequence[Any]) -> Pass:
    """The dispatcher hands over lists where a Pass has tuples."""
    return Pass._make(tuple(value) if isinstance(value, list) else value for value in arguments)


def _differentiable_pass(keys: Any, *arguments: Any) -> Tensor:
    tensors, backward_mode = arguments[:4], torch.is_grad_enabled()
    forward_mode = _state._is_fwd_grad_enabled()

    def below() -> Tensor:
        # A Function's forward runs with both modes off, but outer transforms still need them.
        with (
            torch.set_grad_enabled(backward_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            _state._AutoDispatchBelowAutograd(),
        ):
            operator = torch.ops.torchconv.run_pass.default
            return operator.redispatch(keys & _state._after_autograd_keyset, *arguments)

    transformed = forward_ad._current_level >= 0 or _state._are_functorch_transforms_active()
    if not (transformed or (backward_mode and _state._any_requires_grad(*tensors))):
        return below()
    spec = _pass_of(arguments[4:])
    if activations.needs_its_input(spec.activation):
        return _unfused(spec, *tensors)
    with enable_single_level_autograd_function():
        return _OperatorPass.apply(*tensors, spec, below)  # type: ignore[attr-defined]


def _mapped_pass(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    return batching.run(apply, _pass_of(arguments[4:]), arguments[:4], dims[:4]), 0


def _run_pass(
    first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None, *arguments: Any
) -> Tensor:
    if first.numel() == 0 or second.numel() == 0:
        # A batch whose size depends on data is only now known to be empty.
        return _fake_pass(first, second, bias, residual, *arguments).zero_()
    site = site_of(_pass_of(arguments), first, second, bias, residual)
    inputs = Inputs.of(site.spec.direction, first, second, bias, residual)
    if records := recording.of_compiled_backward():
        with recording.following(records):
            return site.run(inputs)
    return site.run(inputs)


def _fake_pass(first: Tensor, *arguments: Any) -> Tensor:
    spec = _pass_of(arguments[3:])
    strides = packed_strides(spec.result_shape, spec.result_layout)
    return first.new_empty_strided(spec.result_shape, strides)


library.impl("run_pass", _run_pass, "CompositeExplicitAutograd")
library.impl("run_pass", _differentiable_pass, "Autograd", with_keyset=True)
torch.library.register_fake("torchconv::run_pass", _fake_pass, lib=library)
torch.library.register_vmap("torchconv::run_pass", _mapped_pass, lib=library)
