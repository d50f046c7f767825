"""Routes a call. A warm eager one reaches its plan through a single dictionary look-up."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

import torchconv
from torchconv import activations, config
from torchconv.frontend import arguments, autocast, lowering, ops
from torchconv.frontend.arguments import Arguments, Sizes
from torchconv.policy import raw_torch_flags
from torchconv.problem import Activation
from torchconv.runtime import fingerprints
from torchconv.runtime.passes import Site, has_memory, sites

# rank, stride, padding, dilation, groups, and output_padding or None, as the caller wrote them.
Spelled = tuple[int, Sizes, Sizes | str, Sizes, int, Sizes | None]


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    spelled: Spelled,
    activation: str | nn.Module | Activation | None,
    options: str,
) -> Tensor:
    if isinstance(activation, nn.Module):
        activation = activations.parse(activation)
    if torch.compiler.is_dynamo_compiling() or not ops.is_plain(input, weight, bias, residual):
        return _watched(input, weight, bias, residual, _parse(spelled, activation, options))

    kind = "cuda" if input.is_cuda else "cpu" if input.is_cpu else None
    narrow = None  # the dtype that the weight is yet to be cast to
    if kind and torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
        input = autocast.cast(input, dtype)
        if bias is not None or residual is not None:
            bias, residual = autocast.cast_parameter(bias, dtype), autocast.cast(residual, dtype)
        trains = type(weight) is nn.Parameter and weight.requires_grad and torch.is_grad_enabled()
        if trains and weight.dtype is torch.float32:
            narrow = dtype
        else:
            weight = autocast.cast_parameter(weight, dtype)
    try:
        key = (
            spelled,
            activation,
            options,
            narrow,
            config.thread.options,
            config.process_options,
            raw_torch_flags(),
            fingerprints.of(input, weight, bias, residual),
        )
        site = sites.get(key)
    except (TypeError, RuntimeError, AttributeError):
        if list in map(type, spelled):
            hashable: Any = tuple(tuple(part) if type(part) is list else part for part in spelled)
            return convolve(input, weight, bias, residual, hashable, activation, options)
        # A bad argument, or a tensor without plain memory. The long way deals with both.
        kind = site = None
    if site is None:
        arguments.check_types(input, weight, bias, residual)
        call = _parse(spelled, activation, options)
        given, weight = weight, autocast.cast_parameter(weight, narrow) if narrow else weight
        tensors = (input, weight, bias, residual)
        keyed = kind is not None and is_immutable(spelled) and all(map(has_memory, tensors))
        spec = lowering.single_pass(*tensors, call) if keyed else None
        if spec is None:
            return lowering.convolve(*tensors, call)
        site = sites.put(
            key, ops.casting_site(spec, input, given, weight) if narrow else Site(spec)
        )
        weight = given
    if narrow and site.casts is None:
        weight = autocast.cast_parameter(weight, narrow)
    return ops.apply_at(site, input, weight, bias, residual)


def is_immutable(value: object) -> bool:
    """A stride may be a tensor, which hashes by identity whatever it holds."""
    return all(map(is_immutable, value)) if isinstance(value, tuple) else not torch.is_tensor(value)


def _parse(spelled: Spelled, activation: str | Activation | None, options: str) -> Arguments:
    return arguments.parse(*spelled, activations.parse(activation), config.inherit(options))


def _watched(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, call: Arguments
) -> Tensor:
    tensors, operators = (input, weight, bias, residual), torch.ops.torchconv
    if torch.compiler.is_dynamo_compiling():
        dual = forward_ad._current_level >= 0
        operator = operators.dual_convolution if dual else operators.convolution
        return operator(*tensors, *call, release=torchconv.__version__)
    arguments.check_types(*tensors)
    if _intercepts(weight) and lowering.pytorch_honours(call):
        return lowering.with_pytorch(*tensors, call)
    return operators.convolution(*tensors, *call)


def _intercepts(weight: Tensor) -> bool:
    """Whether it may give `F.conv2d` a meaning of its own, as a quantised weight does."""
    if not isinstance(weight, Tensor):
        return False
    handler = getattr(type(weight).__torch_function__, "__func__", None)
    return handler not in (None, Tensor.__torch_function__.__func__)  # type: ignore[attr-defined]
