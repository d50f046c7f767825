"""Routes a call. A warm eager one reaches its plan through a single look-up."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import torchconv
from torchconv import _torch, activations, config
from torchconv.frontend import arguments, autocast, eager, lowering
from torchconv.frontend.arguments import Arguments, Padding, Sizes
from torchconv.policy import raw_torch_flags
from torchconv.problem import ALIGNMENT, Activation
from torchconv.runtime import native, sites
from torchconv.runtime.passes import Site
from torchconv.tuning.memo import Memo

# rank, stride, padding, dilation, groups, and output_padding or None, as the caller wrote them.
Spelled = tuple[int, Sizes, Padding, Sizes, int, Sizes | None]


def _convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    spelled: Spelled,
    activation: str | nn.Module | Activation | None,
    options: str | Mapping[str, Any],
) -> Tensor:
    tensors: Any = (input, weight, bias, residual)
    encoded = options if isinstance(options, str) else config.encode(options)
    if isinstance(activation, nn.Module):
        return convolve(*tensors, spelled, activations.parse(activation), encoded)
    if torch.compiler.is_dynamo_compiling() or not eager.is_plain(*tensors):
        return _watched(input, weight, bias, residual, _parse(spelled, activation, encoded))

    if input is None or weight is None:
        arguments.check_types(*tensors)
    casts = autocast.casts(tensors) if _torch.has_autocast() else None
    inputs, edges = (casts.inputs, casts.edges) if casts else (tensors, tensors)
    steps: Any = spelled
    if list in map(type, spelled) or (type(spelled[2]) is tuple and list in map(type, spelled[2])):
        steps = arguments.hashable(spelled)
    facts = (steps, activation, encoded, config.thread.options, config.process_options)
    site = sites.find(facts, inputs, site_for, inputs, steps, activation, encoded)
    if site is None:
        edges = autocast.differentiable(casts) if casts else edges
        return lowering.convolve(*edges, _parse(spelled, activation, encoded))  # type: ignore[call-arg]
    lesson = None if site.is_interim else _CALL.lesson(*tensors, spelled, activation, options)
    return eager.run_at(site, edges, lesson, casts)


_CALL = native.Shortcut(_convolve, 4, config.INHERITED)
routes = _CALL.routes
_latest: Memo[Site] = Memo()  # of each layer


def convolve(*arguments: Any) -> Tensor:
    """Takes `_convolve`'s arguments. What users call goes to `routes` itself, and saves a frame."""
    return routes[torch.compiler.is_dynamo_compiling()](*arguments)


def site_for(
    tensors: Any, spelled: Spelled, activation: Any, options: str, eps: float = 0.0
) -> Site | None:
    """A call that differs from an earlier one only in its sizes may need no checks or planning."""
    call, weight = (spelled, activation, config.inherit(options)), tensors[1]
    layer = *call, eps, raw_torch_flags(), weight.shape, weight.stride(), *map(_kind, tensors)
    if site := (earlier := _latest.get(layer)) and earlier.resized(*tensors):
        return site
    spec = lowering.single_pass(*tensors[:4], _parse_once(*call))  # type: ignore[call-arg]
    return spec and _latest.put(layer, Site(spec, eps))


def _kind(tensor: Tensor | None) -> Hashable:
    """What stays the same from one size to the next."""
    if tensor is None:
        return None
    strides, offset = tensor.stride(), tensor.data_ptr() % ALIGNMENT
    return len(strides), strides[1:2] == (1,), tensor.dtype, tensor.device, offset, tensor.is_neg()


@functools.lru_cache(maxsize=1024)  # for a layer's next size
def _parse_once(spelled: Spelled, activation: Any, options: str) -> Arguments:
    return arguments.parse(*spelled, activations.parse(activation), options)


def _parse(spelled: Spelled, activation: str | Activation | None, options: str) -> Arguments:
    return arguments.parse(*spelled, activations.parse(activation), config.inherit(options))


def _watched(
    input: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, call: Arguments
) -> Tensor:
    tensors, operators = (input, weight, bias, residual), torch.ops.torchconv
    if torch.compiler.is_dynamo_compiling():
        dual = _torch.forward_level() >= 0
        operator = operators.dual_convolution if dual else operators.convolution
        return operator(*tensors, *call, release=torchconv.__version__)
    arguments.check_types(*tensors)
    if intercepts(weight) and lowering.pytorch_honours(call):
        return lowering.with_pytorch(*tensors, call)
    return operators.convolution(*tensors, *call)


def intercepts(weight: Tensor) -> bool:
    """Whether it may give `F.conv2d` a meaning of its own, as a quantised weight does."""
    if not isinstance(weight, Tensor):
        return False
    handler = getattr(type(weight).__torch_function__, "__func__", None)
    return handler not in (None, Tensor.__torch_function__.__func__)  # type: ignore[attr-defined]
