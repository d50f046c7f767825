"""Casts tensors as autocast does for PyTorch's convolutions, parameters once per block."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# As `Cast` in runtime/native/casts.h. A shared cast has no autograd node, whose host time would
# come near a convolution's: the convolution's own node leads to the parameter.
_NONE, _PLAIN, _SHARED = range(3)


class Casts(NamedTuple):
    dtype: torch.dtype
    kinds: list[int]
    inputs: list[Any]  # what is computed with
    edges: list[Any]  # the same, with each parameter in place of its shared cast


class _Copies(dict[tuple[Any, ...], tuple[Tensor, Tensor]]):
    """Unlike a plain dict, it can be referred to weakly."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.copies: Callable[[], _Copies | None] = lambda: None


_thread = _Thread()


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    """A tensor, or None, as autocast would hand it to a convolution."""
    return tensor.to(dtype=dtype) if _is_eligible(tensor, dtype) else tensor


def casts(tensors: Sequence[Any]) -> Casts | None:
    """For plain tensors. None where autocast is off for the first one's device."""
    device = "cuda" if tensors[0].is_cuda else "cpu" if tensors[0].is_cpu else None
    if device is None or not torch.is_autocast_enabled(device):
        return None
    found = Casts(torch.get_autocast_dtype(device), [], [], [])
    for tensor in tensors:
        kind = _kind(tensor, found.dtype)
        edge = tensor.to(dtype=found.dtype) if kind == _PLAIN else tensor
        found.kinds.append(kind)
        found.edges.append(edge)
        found.inputs.append(_shared(tensor, found.dtype, False) if kind == _SHARED else edge)
    return found


def differentiable(found: Casts) -> list[Any]:
    """The inputs, for a call that is more than one node."""
    return [
        _shared(edge, found.dtype, torch.is_grad_enabled()) if kind == _SHARED else edge
        for kind, edge in zip(found.kinds, found.edges, strict=True)
    ]


def _is_eligible(tensor: Any, dtype: torch.dtype) -> bool:
    return (
        tensor is not None
        and tensor.dtype not in (dtype, torch.float64)
        and tensor.is_floating_point()
    )


def _kind(tensor: Any, dtype: torch.dtype) -> int:
    if not _is_eligible(tensor, dtype):
        return _NONE
    is_shared = (
        tensor.requires_grad
        and tensor.is_leaf
        and tensor.dtype is torch.float32
        and not tensor._is_view()
        and torch.is_autocast_cache_enabled()
        and not (tensor.is_inference() or torch.is_inference_mode_enabled())
    )
    return _SHARED if is_shared else _PLAIN


def _shared(parameter: Tensor, dtype: torch.dtype, with_node: bool) -> Tensor:
    copies = _thread.copies()
    if copies is None:
        copies = _copies_of_this_block()
    key = (id(parameter), parameter._version, parameter.data_ptr(), dtype, with_node)
    entry = copies.get(key)
    if entry is None:
        # The parameter is kept too, so that no other takes its id.
        source = parameter if with_node else parameter.detach()
        entry = copies[key] = (source.to(dtype=dtype), parameter)
    return entry[0]


def _copies_of_this_block() -> _Copies:
    """Python cannot reach autocast's cache, so ours hangs from a tensor that only it keeps."""
    copies = _Copies()
    _thread.copies = weakref.ref(copies)
    anchor: Any = torch.empty(0, dtype=torch.float32, device="cpu", requires_grad=True)
    anchor.copies = copies
    nothing = torch.empty(0, 0, dtype=torch.float32, device="cpu")
    with torch.enable_grad(), torch.autocast("cpu"):
        # As a bias it is not saved for backward, which a checkpoint would notice.
        F.linear(nothing, nothing, anchor)
    return copies
