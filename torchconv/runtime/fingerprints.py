"""Describes tensors cheaply, for the keys that lead a warm call to its plan.

`of(*tensors)` is equal for two calls only if their tensors agree in all that `Operand.of` and the
checks of a call read. It is the extension's where that was built, which its first use finds out.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable

from torch import Tensor

from torchconv.problem import ALIGNMENT


def in_python(*tensors: Tensor | None) -> Hashable:
    return tuple(map(_describe, tensors))


def _describe(tensor: Tensor | None) -> Hashable:
    if tensor is None:
        return None
    address = tensor.data_ptr()
    offset = address % ALIGNMENT if address else None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, offset, tensor.is_neg()


def _at_first(*tensors: Tensor | None) -> Hashable:
    global of
    try:
        of = importlib.import_module("torchconv._C").fingerprinter(ALIGNMENT, in_python)
    except ImportError:
        of = in_python
    return of(*tensors)


of: Callable[..., Hashable] = _at_first
