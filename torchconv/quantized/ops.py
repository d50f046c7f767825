"""Reduces a quantized call to one pass, and registers the two operators that tracers see.

Tracers record `quantized_convolution` whole. It checks a call and expands into
`run_quantized_pass`, whose result has the same strides whichever plan runs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchconv import config
from torchconv.backends.protocol import Coefficients
from torchconv.frontend import flops, lowering, ops
from torchconv.frontend.arguments import Arguments
from torchconv.policy import raw_torch_flags
from torchconv.problem import Operand, Problem, packed_strides
from torchconv.quantized import checks
from torchconv.runtime import fingerprints
from torchconv.runtime.passes import Pass, Site, sites
from torchconv.tuning.measure import Operands

_OPERANDS = (
    "Tensor input, Tensor weight, Tensor scale, Tensor? bias, Tensor? residual_scale, "
    "Tensor? out_scale, Tensor? residual, ScalarType out_dtype"
)
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


class QuantizedSite(Site):
    """Runs a forward pass with `Coefficients` in the bias's place."""

    __slots__ = ("out_dtype",)

    def __init__(self, spec: Pass, out_dtype: torch.dtype) -> None:
        super().__init__(spec)
        self.out_dtype = out_dtype

    def run(self, first: Tensor, second: Tensor, bias: Any, residual: Tensor | None) -> Tensor:
        # Reading a GPU's scales would stall every call, so only the one that searches does.
        if not first.is_cuda or not (self._run or torch.cuda.is_current_stream_capturing()):
            checks.check_scale_values(bias)
        return Site.run(self, first, second, bias, residual)

    def problem(self, *operands: Any) -> Problem:
        input, weight, coefficients, residual = operands
        # As in `Pass.problem`, a direct call of the operator must not reach a kernel unchecked.
        checks.check_kinds(input, weight, coefficients, residual, self.out_dtype)
        checks.check_scale_shapes(coefficients, weight.shape[0])
        if self.spec.direction != "forward":
            raise RuntimeError(f"a quantized convolution has no {self.spec.direction} pass")
        unscaled = self.spec.problem(input, weight, coefficients.bias, residual)
        if unscaled.on_gpu:
            checks.require_hardware(input.dtype, input.device)
        return replace(
            unscaled,
            result=replace(unscaled.result, dtype=self.out_dtype),
            scale=_describe(coefficients.scale),
            residual_scale=_describe(coefficients.residual_scale),
            out_scale=_describe(coefficients.out_scale),
        )


def _describe(scale: Tensor | None) -> Operand | None:
    return None if scale is None else Operand.of(scale.view(-1))


def is_plain(input: Tensor, *others: Tensor | None) -> bool:
    """Whether a call may bypass the dispatcher."""
    return _PLAIN.issuperset(map(type, others)) and ops.is_plain(input, input, None, None)


def convolve(
    input: Tensor,
    weight: Tensor,
    coefficients: Coefficients,
    residual: Tensor | None,
    out_dtype: torch.dtype,
    call: Arguments,
) -> Tensor:
    if spec := single_pass(input, weight, coefficients, residual, out_dtype, call):
        operator = torch.ops.torchconv.run_quantized_pass
        if torch._C._len_torch_dispatch_stack():
            flops.register(operator, flops.of_quantized_pass)
        return operator.default(input, weight, *coefficients, residual, out_dtype, *spec)
    if input.dim() == call.rank + 1:
        residual = None if residual is None else residual.unsqueeze(0)
        batched = convolve(input.unsqueeze(0), weight, coefficients, residual, out_dtype, call)
        return batched.squeeze(0)
    padding, uneven = lowering.split_padding(weight, call)
    padded, call = lowering.pad_ends(input, uneven), call._replace(padding=padding)
    return convolve(padded, weight, coefficients, residual, out_dtype, call)


def single_pass(
    input: Tensor,
    weight: Tensor,
    coefficients: Coefficients,
    residual: Tensor | None,
    out_dtype: torch.dtype,
    call: Arguments,
) -> Pass | None:
    """Checks a call. Returns the pass that computes it from these very tensors, if there is one."""
    shape = checks.check(input, weight, coefficients, residual, out_dtype, call)
    padding, uneven = lowering.split_padding(weight, call)
    if input.dim() == call.rank + 1 or any(uneven):
        return None
    layout = config.decode(call.options).get("layout", "auto")
    if layout == "auto":
        layout = "nhwc" if "nhwc" in (ops.layout_of(input), ops.layout_of(weight)) else "nchw"
    steps = (call.stride, padding, call.dilation, call.groups)
    epilogue = (call.activation_name, call.slope)
    return Pass("forward", False, shape, layout, *steps, *epilogue, call.options)


def site_of(flat: tuple[Any, ...]) -> tuple[Site, Operands]:
    """From the arguments of `run_quantized_pass`."""
    operands, out_dtype, spec = _unpack(flat)
    key = (*spec, out_dtype, raw_torch_flags(), fingerprints.of(*flat[:7]))
    return sites.get(key) or sites.put(key, QuantizedSite(Pass._make(spec), out_dtype)), operands


def _unpack(flat: tuple[Any, ...]) -> tuple[Operands, torch.dtype, list[Any]]:
    """An operator's arguments as a plan's operands, the result's dtype and the rest."""
    input, weight, scale, bias, residual_scale, out_scale, residual, out_dtype, *rest = flat
    operands = (input, weight, Coefficients(scale, bias, residual_scale, out_scale), residual)
    return operands, out_dtype, [tuple(part) if type(part) is list else part for part in rest]


def _convolution(*flat: Any, release: str = "") -> Tensor:
    (input, weight, coefficients, residual), out_dtype, call = _unpack(flat)
    return convolve(input, weight, coefficients, residual, out_dtype, Arguments._make(call))


def _run_pass(*flat: Any) -> Tensor:
    if flat[0].shape[0] == 0:
        return _fake_pass(*flat)
    site, operands = site_of(flat)
    return site.run(*operands)


def _fake_pass(*flat: Any) -> Tensor:
    (input, *_), out_dtype, rest = _unpack(flat)
    spec = Pass._make(rest)
    strides = packed_strides(spec.result_shape, spec.result_layout)
    return input.new_empty_strided(spec.result_shape, strides, dtype=out_dtype)


_TAGS = [torch.Tag.pt2_compliant_tag]
ops.library.define(
    f"quantized_convolution({_OPERANDS}, {lowering.CALL_SCHEMA}) -> Tensor", tags=_TAGS
)
ops.library.impl("quantized_convolution", _convolution, "CompositeImplicitAutograd")
ops.library.define(f"run_quantized_pass({_OPERANDS}, {ops.PASS_SCHEMA}) -> Tensor", tags=_TAGS)
ops.library.impl("run_quantized_pass", _run_pass, "CompositeExplicitAutograd")
torch.library.register_fake("torchconv::run_quantized_pass", _fake_pass, lib=ops.library)
