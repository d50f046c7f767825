"""Casts tensors as autocast does for PyTorch's convolutions, parameters once per block."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv.backends import transfer
from torchconv.problem import Operand


class _Casts(dict[tuple[Any, ...], tuple[Tensor, Tensor]]):
    """Unlike a plain dict, it can be referred to weakly."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.casts: Callable[[], _Casts | None] = lambda: None


_thread = _Thread()


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """A tensor, or None, as autocast would hand it to a convolution."""
    if tensor is None or tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    return tensor.to(dtype=dtype)


def cast_parameter(tensor: Any, dtype: torch.dtype) -> Any:
    """As `cast`, for a plain tensor. Calls that share a parameter then share one saved copy."""
    if not (
        tensor is not None
        and tensor.requires_grad
        and tensor.is_leaf
        and tensor.dtype is torch.float32
        and not tensor._is_view()
        and torch.is_autocast_cache_enabled()
        and not (tensor.is_inference() or torch.is_inference_mode_enabled())
    ):
        return cast(tensor, dtype)
    return _shared(tensor, dtype, torch.is_grad_enabled(), lambda wide: wide.to(dtype=dtype))


class WeightCasts:
    """A float32 weight's cast and its gradient's, for the convolution's own autograd node to make.

    `Tensor.to` and the node that it adds take more host time than a convolution does.
    """

    def __init__(self, device: torch.device, weight: Operand, gradient: Operand) -> None:
        self._dtype = gradient.dtype
        self._narrow = _caster(device, weight, gradient.dtype)
        self.widen = _caster(device, gradient, weight.dtype)

    def narrow(self, weight: Tensor) -> Tensor:
        if not torch.is_autocast_cache_enabled() or weight.is_inference():
            return self._narrow(weight)
        return _shared(weight, self._dtype, False, self._narrow)


def _caster(
    device: torch.device, source: Operand, dtype: torch.dtype
) -> Callable[[Tensor], Tensor]:
    target = replace(source, dtype=dtype)
    copy = transfer.prepare(device, source, target)

    def run(tensor: Tensor) -> Tensor:
        result = target.empty(device)
        copy(tensor, None, None, result)
        return result

    return run


def _shared(
    parameter: Tensor, dtype: torch.dtype, differentiable: bool, make: Callable[[Tensor], Tensor]
) -> Tensor:
    casts = _thread.casts()
    if casts is None:
        casts = _casts_of_this_block()
    key = (id(parameter), parameter._version, dtype, differentiable)
    entry = casts.get(key)
    if entry is None:
        # The parameter is kept too, so that no other takes its id.
        entry = casts[key] = (make(parameter), parameter)
    return entry[0]


def _casts_of_this_block() -> _Casts:
    """Python cannot reach autocast's cache, so ours hangs from a tensor that only it keeps."""
    casts = _Casts()
    _thread.casts = weakref.ref(casts)
    anchor: Any = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    anchor.casts = casts
    nothing = torch.empty(0, 0, dtype=torch.float32, device="cpu")
    with torch.enable_grad(), torch.autocast("cpu"):
        # As a bias it is not saved for backward, which a checkpoint would notice.
        F.linear(nothing, nothing, anchor)
    return casts
