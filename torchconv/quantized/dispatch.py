"""Routes a quantized call. A warm eager one reaches its plan through one look-up."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

import torchconv
from torchconv import activations, config
from torchconv.frontend import arguments
from torchconv.frontend.arguments import Arguments
from torchconv.frontend.dispatch import is_immutable
from torchconv.policy import raw_torch_flags
from torchconv.problem import Inputs
from torchconv.quantized import checks, ops
from torchconv.runtime import fingerprints
from torchconv.runtime.passes import has_memory, sites


def convolve(
    inputs: Inputs, out_dtype: torch.dtype, spelled: tuple[Any, ...], alias: Hashable = None
) -> Tensor:
    """`spelled` is the stride, padding, dilation, groups, activation and encoded options.

    A caller with a shorter key for this very call can have the site put in `sites` as `alias` too.
    """
    tensors = checks.in_schema_order(inputs)
    if torch.compiler.is_dynamo_compiling() or not ops.is_plain(*tensors):
        call = _parse(tensors, out_dtype, *spelled)
        operator = torch.ops.torchconv.quantized_convolution
        return operator(*tensors, out_dtype, *call, release=torchconv.__version__)

    if torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors):
        checks.refuse_gradients(inputs)
    try:
        inherited = (config.thread.options, config.process_options, raw_torch_flags())
        key: Hashable = (spelled, out_dtype, inherited, fingerprints.of(*tensors))
        site = sites.get(key)
    except (TypeError, RuntimeError):
        # A bad argument, or a tensor without plain memory. The long way deals with both.
        key = site = None
    if site is None:
        call = _parse(tensors, out_dtype, *spelled)
        keyed = key is not None and is_immutable(spelled) and all(map(has_memory, tensors))
        spec = ops.single_pass(inputs, out_dtype, call) if keyed else None
        if spec is None:
            return ops.convolve(inputs, out_dtype, call)
        site = sites.put(key, ops.QuantizedSite(spec, out_dtype))
    if alias is not None:
        sites.put(alias, site)
    return site.run(inputs)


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
