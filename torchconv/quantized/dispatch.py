"""Routes a quantized call, as frontend/dispatch.py does the others."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import torchconv
from torchconv import _torch, activations, config
from torchconv.frontend import arguments, eager
from torchconv.frontend.arguments import Arguments
from torchconv.problem import Inputs
from torchconv.quantized import checks, ops
from torchconv.runtime import native, sites


def convolve(inputs: Inputs, out_dtype: torch.dtype, spelled: tuple[Any, ...]) -> Tensor:
    """`spelled` is the stride, padding, dilation, groups, activation and encoded options."""
    route = _CALL.routes[torch.compiler.is_dynamo_compiling()]
    return route(*checks.in_schema_order(inputs), out_dtype, spelled)


def _convolve(*given: Any) -> Tensor:
    tensors, (out_dtype, spelled) = given[:7], given[7:]
    if torch.compiler.is_dynamo_compiling() or not eager.is_plain(*tensors):
        call = _parse(tensors, out_dtype, *spelled)
        operator = torch.ops.torchconv.quantized_convolution
        return operator(*tensors, out_dtype, *call, release=torchconv.__version__)

    if torch.is_grad_enabled() and _torch.any_requires_grad(*tensors):
        checks.refuse_gradients(ops.inputs_of(*tensors))
    facts = (spelled, out_dtype, config.thread.options, config.process_options)
    site = sites.find(facts, tensors, _site, tensors, out_dtype, spelled)
    if site is None:
        call = _parse(tensors, out_dtype, *spelled)
        return ops.convolve(ops.inputs_of(*tensors), out_dtype, call)
    return eager.run_below_autograd(site, tensors, _CALL.lesson(*given))


_CALL = native.Shortcut(_convolve, 7, config.INHERITED)


def _site(tensors: Any, out_dtype: torch.dtype, spelled: Any) -> ops.QuantizedSite | None:
    spec = ops.single_pass(ops.inputs_of(*tensors), out_dtype, _parse(tensors, out_dtype, *spelled))
    return spec and ops.QuantizedSite(spec, out_dtype)


def _parse(tensors: tuple[Any, ...], out_dtype: object, *spelled: Any) -> Arguments:
    input, weight, _, bias, _, _, residual = tensors
    *steps, activation, options = spelled
    if not torch.compiler.is_dynamo_compiling():
        arguments.check_types(input, weight, bias, residual)
    if not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype={out_dtype!r} must be a torch.dtype")
    if not 3 <= weight.dim() <= 5:
        raise RuntimeError(
            f"weight has shape {tuple(weight.shape)}, but needs 3, 4 or 5 dimensions"
        )
    stride, padding, dilation, groups = steps
    rest = (None, activations.parse(activation), config.inherit(options))
    return arguments.parse(weight.dim() - 2, stride, padding, dilation, groups, *rest)
