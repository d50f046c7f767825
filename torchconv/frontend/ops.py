"""torch.ops.torchconv.run_pass: a pass, as tracers, modes and transforms see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, activations
from torchconv.frontend import batching, eager
from torchconv.frontend.eager import apply
from torchconv.frontend.gradients import Derivative
from torchconv.problem import packed_strides
from torchconv.runtime import recording
from torchconv.runtime.passes import Pass, site_of
from torchconv.runtime.sites import has_memory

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


class _OperatorPass(_torch.SingleLevelFunction):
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
        result, factors = below(), (first, second)
        eager.save(ctx, Derivative.of(spec, *factors), factors, factors, result)
        ctx.save_for_forward(first, second, result)
        ctx.set_materialize_grads(False)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return (None,) * 6 if grad is None else (*eager.gradients(ctx, grad), None, None)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        of_first, of_second, of_bias, of_residual = tangents[:4]
        spec = ctx.origin[0].spec
        # Autograd switches forward mode off here, which would zero an enclosing jvp's derivative.
        with _torch.set_forward_mode(True):
            first, second, result = (_torch.unpack_dual(t, 0)[0] for t in ctx.saved_tensors)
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


def _differentiable_pass(keys: Any, *arguments: Any) -> Tensor:
    tensors, backward_mode = arguments[:4], torch.is_grad_enabled()
    if not recording.is_open() and eager.is_plain(*tensors) and all(map(has_memory, tensors)):
        return eager.run_pass(*arguments)
    forward_mode = _torch.is_forward_mode_enabled()

    def below() -> Tensor:
        # A Function's forward runs with both modes off, but outer transforms still need them.
        with (
            torch.set_grad_enabled(backward_mode),
            _torch.set_forward_mode(forward_mode),
            _torch.below_autograd(),
        ):
            operator = torch.ops.torchconv.run_pass.default
            return operator.redispatch(keys & _torch.keys_below_autograd, *arguments)

    transformed = _torch.forward_level() >= 0 or _torch.has_func_transforms()
    if not (transformed or (backward_mode and _torch.any_requires_grad(*tensors))):
        return below()
    spec = Pass.of(arguments[4:])
    if activations.needs_its_input(spec.activation):
        return activations.apply(spec.activation, apply(spec.without_activation(), *tensors))
    with _torch.single_level():
        return _OperatorPass.apply(*tensors, spec, below)  # type: ignore[attr-defined]


def _mapped_pass(info: Any, dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
    return batching.run(apply, Pass.of(arguments[4:]), arguments[:4], dims[:4]), 0


def _run_pass(*arguments: Any) -> Tensor:
    tensors = arguments[:4]
    if tensors[0].numel() == 0 or tensors[1].numel() == 0:
        # A batch whose size depends on data is only now known to be empty.
        return _fake_pass(*arguments).zero_()
    # A lesson would hold above autograd too, so it must be one for a call without gradients.
    trains = torch.is_grad_enabled() and _torch.any_requires_grad(*tensors)
    lesson = eager.PASS.lesson(*arguments) if eager.is_plain(*tensors) and not trains else None
    with recording.of_unknown_forward():
        return eager.run_below_autograd(site_of(Pass.of(arguments[4:]), *tensors), tensors, lesson)


def _fake_pass(first: Tensor, *arguments: Any) -> Tensor:
    spec = Pass.of(arguments[3:])
    strides = packed_strides(spec.result_shape, spec.result_layout)
    return first.new_empty_strided(spec.result_shape, strides)


library.impl("run_pass", _run_pass, "CompositeExplicitAutograd")
library.impl("run_pass", _differentiable_pass, "Autograd", with_keyset=True)
torch.library.register_fake("torchconv::run_pass", _fake_pass, lib=library)
torch.library.register_vmap("torchconv::run_pass", _mapped_pass, lib=library)
