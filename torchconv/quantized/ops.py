"""Reduces a quantized call to one pass, and registers the two operators that tracers see.

Tracers record `quantized_convolution` whole. It checks a call and expands into
`run_quantized_pass`, whose result has the same strides whichever plan runs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, config
from torchconv.frontend import arguments, eager, flops, lowering, ops
from torchconv.frontend.arguments import Arguments, hashable
from torchconv.frontend.gradients import layout_of
from torchconv.problem import Inputs, Problem, packed_strides
from torchconv.quantized import checks
from torchconv.runtime import native, sites
from torchconv.runtime.passes import Pass, Site

_OPERANDS = (
    "Tensor input, Tensor weight, Tensor scale, Tensor? bias, Tensor? residual_scale, "
    "Tensor? out_scale, Tensor? residual, ScalarType out_dtype"
)


class QuantizedSite(Site):
    """Runs a forward pass with scales."""

    __slots__ = ("out_dtype",)

    def __init__(self, spec: Pass, out_dtype: torch.dtype) -> None:
        super().__init__(spec)
        self.out_dtype = out_dtype

    def outputs(self, *tensors: Tensor | None) -> tuple[Tensor]:
        return (self.run(inputs_of(*tensors)),)

    def run(self, inputs: Inputs) -> Tensor:
        # Reading a GPU's scales would stall every call, so only the first does.
        has_run = self._final or self._interim
        if not inputs.source.is_cuda or not (has_run or torch.cuda.is_current_stream_capturing()):
            checks.check_scale_values(inputs)
        return Site.run(self, inputs)

    def problem(self, inputs: Inputs) -> Problem:
        # As in `Pass.problem`, a direct call of the operator must not reach a kernel unchecked.
        checks.check_kinds(inputs, self.out_dtype)
        checks.check_scale_shapes(inputs, inputs.weight.shape[0])
        if self.spec.direction != "forward":
            raise RuntimeError(f"a quantized convolution has no {self.spec.direction} pass")
        if len(self.spec.padding) != len(self.spec.stride):
            raise RuntimeError(f"padding={self.spec.padding}: a quantized pass is evenly padded")
        scales = ((name, getattr(inputs, name)) for name in checks.SCALES)
        vectors = {name: scale.view(-1) for name, scale in scales if scale is not None}
        problem = self.spec.problem(inputs._replace(**vectors))
        if problem.on_gpu:
            checks.require_hardware(problem.dtype, problem.device)
        return replace(problem, result=replace(problem.result, dtype=self.out_dtype))


def convolve(inputs: Inputs, out_dtype: torch.dtype, call: Arguments) -> Tensor:
    if spec := single_pass(inputs, out_dtype, call):
        operator = torch.ops.torchconv.run_quantized_pass
        if _torch.count_dispatch_modes():
            flops.register(operator, flops.of_quantized_pass)
        return operator.default(*checks.in_schema_order(inputs), out_dtype, *spec)
    input, residual = inputs.source, inputs.residual
    if input.dim() == call.rank + 1:
        residual = None if residual is None else residual.unsqueeze(0)
        batched = inputs._replace(source=input.unsqueeze(0), residual=residual)
        return convolve(batched, out_dtype, call).squeeze(0)
    input, call = lowering.evened(input, inputs.weight, call)
    return convolve(inputs._replace(source=input), out_dtype, call)


def single_pass(inputs: Inputs, out_dtype: torch.dtype, call: Arguments) -> Pass | None:
    """Checks a call. Returns the pass that computes it from these very tensors, if there is one."""
    shape = checks.check(inputs, out_dtype, call)
    input, weight = inputs.source, inputs.weight
    padding, after = arguments.ends(weight, call)
    if input.dim() == call.rank + 1 or padding != after:
        return None
    layout = config.decode(call.options).get("layout", "auto")
    if layout == "auto":
        layout = "nhwc" if "nhwc" in (layout_of(input), layout_of(weight)) else "nchw"
    steps = (call.stride, padding, call.dilation, call.groups)
    epilogue = (call.activation_name, call.slope)
    return Pass("forward", False, shape, layout, *steps, *epilogue, call.options)


def inputs_of(*tensors: Any) -> Inputs:
    """From the operators' order."""
    input, weight, scale, bias, residual_scale, out_scale, residual = tensors
    return Inputs(input, weight, None, bias, residual, scale, residual_scale, out_scale)


def site_of(flat: tuple[Any, ...]) -> QuantizedSite:
    """From the arguments of `run_quantized_pass`."""
    facts = Pass.of(flat[8:]), flat[7]
    return sites.find(facts, flat[:7], QuantizedSite, *facts) or QuantizedSite(*facts)


def _convolution(*flat: Any, release: str = "") -> Tensor:
    return convolve(inputs_of(*flat[:7]), flat[7], Arguments._make(hashable(flat[8:])))


def _run_pass(*flat: Any) -> Tensor:
    if flat[0].shape[0] == 0:
        return _fake_pass(*flat)
    lesson = _PASS.lesson(*flat) if eager.is_plain(*flat[:7]) else None
    return eager.run_below_autograd(site_of(flat), flat[:7], lesson)


def _fake_pass(*flat: Any) -> Tensor:
    spec = Pass.of(flat[8:])
    strides = packed_strides(spec.result_shape, spec.result_layout)
    return flat[0].new_empty_strided(spec.result_shape, strides, dtype=flat[7])


_TAGS = [torch.Tag.pt2_compliant_tag]
ops.library.define(
    f"quantized_convolution({_OPERANDS}, {lowering.CALL_SCHEMA}) -> Tensor", tags=_TAGS
)
ops.library.impl("quantized_convolution", _convolution, "CompositeImplicitAutograd")
ops.library.define(f"run_quantized_pass({_OPERANDS}, {ops.PASS_SCHEMA}) -> Tensor", tags=_TAGS)
ops.library.impl("run_quantized_pass", _run_pass, "CompositeExplicitAutograd")
torch.library.register_fake("torchconv::run_quantized_pass", _fake_pass, lib=ops.library)
_PASS = native.Shortcut(_run_pass, 7, operator="torchconv::run_quantized_pass")
