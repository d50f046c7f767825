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
from torchconv.frontend import flops, lowering, ops
from torchconv.frontend.arguments import Arguments
from torchconv.policy import raw_torch_flags
from torchconv.problem import Inputs, Problem, packed_strides
from torchconv.quantized import checks
from torchconv.runtime import fingerprints
from torchconv.runtime.passes import Pass, Site, sites

_OPERANDS = (
    "Tensor input, Tensor weight, Tensor scale, Tensor? bias, Tensor? residual_scale, "
    "Tensor? out_scale, Tensor? residual, ScalarType out_dtype"
)
_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


class QuantizedSite(Site):
    """Runs a forward pass with scales."""

    __slots__ = ("out_dtype",)

    def __init__(self, spec: Pass, out_dtype: torch.dtype) -> None:
        super().__init__(spec)
        self.out_dtype = out_dtype

    def run(self, inputs: Inputs) -> Tensor:
        # Reading a GPU's scales would stall every call, so only the one that searches does.
        if not inputs.source.is_cuda or not (self._run or torch.cuda.is_current_stream_capturing()):
            checks.check_scale_values(inputs)
        return Site.run(self, inputs)

    def problem(self, inputs: Inputs) -> Problem:
        # As in `Pass.problem`, a direct call of the operator must not reach a kernel unchecked.
        checks.check_kinds(inputs, self.out_dtype)
        checks.check_scale_shapes(inputs, inputs.weight.shape[0])
        if self.spec.direction != "forward":
            raise RuntimeError(f"a quantized convolution has no {self.spec.direction} pass")
        scales = ((name, getattr(inputs, name)) for name in checks.SCALES)
        vectors = {name: scale.view(-1) for name, scale in scales if scale is not None}
        problem = self.spec.problem(inputs._replace(**vectors))
        if problem.on_gpu:
            checks.require_hardware(problem.dtype, problem.device)
        return replace(problem, result=replace(problem.result, dtype=self.out_dtype))


def is_plain(input: Tensor, *others: Tensor | None) -> bool:
    """Whether a call may bypass the dispatcher."""
    return _PLAIN.issuperset(map(type, others)) and ops.is_plain(input, input, None, None)


def convolve(inputs: Inputs, out_dtype: torch.dtype, call: Arguments) -> Tensor:
    if spec := single_pass(inputs, out_dtype, call):
        operator = torch.ops.torchconv.run_quantized_pass
        if torch._C._len_torch_dispatch_stack():
            flops.register(operator, flops.of_quantized_pass)
        return operator.default(*checks.in_schema_order(inputs), out_dtype, *spec)
    input, residual = inputs.source, inputs.residual
    if input.dim() == call.rank + 1:
        residual = None if residual is None else residual.unsqueeze(0)
        batched = inputs._replace(source=input.unsqueeze(0), residual=residual)
        return convolve(batched, out_dtype, call).squeeze(0)
    padding, uneven = lowering.split_padding(inputs.weight, call)
    padded = inputs._replace(source=lowering.pad_ends(input, uneven))
    return convolve(padded, out_dtype, call._replace(padding=padding))


def single_pass(inputs: Inputs, out_dtype: torch.dtype, call: Arguments) -> Pass | None:
    """Checks a call. Returns the pass that computes it from these very tensors, if there is one."""
    shape = checks.check(inputs, out_dtype, call)
    input, weight = inputs.source, inputs.weight
    padding, uneven = lowering.split_padding(weight, call)
    if input.dim() == call.rank + 1 or any(uneven):
        return None
    layout = config.decode(call.options).get("layout", "auto")
    if layout == "auto":
        layout = "nhwc" if "nhwc" in (ops.layout_of(input), ops.layout_of(weight)) else "nchw"
    steps = (call.stride, padding, call.dilation, call.groups)
    epilogue = (call.activation_name, call.slope)
    return Pass("forward", False, shape, layout, *steps, *epilogue, call.options)


def site_of(flat: tuple[Any, ...]) -> tuple[Site, Inputs]:
    """From the arguments of `run_quantized_pass`."""
    inputs, out_dtype, spec = _unpack(flat)
    key = (*spec, out_dtype, raw_torch_flags(), fingerprints.of(*flat[:7]))
    return sites.get(key) or sites.put(key, QuantizedSite(Pass._make(spec), out_dtype)), inputs


def _unpack(flat: tuple[Any, ...]) -> tuple[Inputs, torch.dtype, list[Any]]:
    """An operator's arguments as a plan's inputs, the result's dtype and the rest."""
    input, weight, scale, bias, residual_scale, out_scale, residual, out_dtype, *rest = flat
    inputs = Inputs(input, weight, None, bias, residual, scale, residual_scale, out_scale)
    return inputs, out_dtype, [tuple(part) if type(part) is list else part for part in rest]


def _convolution(*flat: Any, release: str = "") -> Tensor:
    inputs, out_dtype, call = _unpack(flat)
    return convolve(inputs, out_dtype, Arguments._make(call))


def _run_pass(*flat: Any) -> Tensor:
    if flat[0].shape[0] == 0:
        return _fake_pass(*flat)
    site, inputs = site_of(flat)
    return site.run(inputs)


def _fake_pass(*flat: Any) -> Tensor:
    inputs, out_dtype, rest = _unpack(flat)
    spec = Pass._make(rest)
    strides = packed_strides(spec.result_shape, spec.result_layout)
    return inputs.source.new_empty_strided(spec.result_shape, strides, dtype=out_dtype)


_TAGS = [torch.Tag.pt2_compliant_tag]
ops.library.define(
    f"quantized_convolution({_OPERANDS}, {lowering.CALL_SCHEMA}) -> Tensor", tags=_TAGS
)
ops.library.impl("quantized_convolution", _convolution, "CompositeImplicitAutograd")
ops.library.define(f"run_quantized_pass({_OPERANDS}, {ops.PASS_SCHEMA}) -> Tensor", tags=_TAGS)
ops.library.impl("run_quantized_pass", _run_pass, "CompositeExplicitAutograd")
torch.library.register_fake("torchconv::run_quantized_pass", _fake_pass, lib=ops.library)
