"""Copies a tensor into another layout or dtype, applying an epilogue on the way.

On a GPU that is one pass of our own kernel. Anything that it doesn't cover goes through PyTorch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from torchconv import activations, kernels
from torchconv.errors import Refusal
from torchconv.jit import needs
from torchconv.problem import Activation, Operand

# (source, bias, residual, target). The source may be the target.
Transfer = Callable[[Tensor, Tensor | None, Tensor | None, Tensor], None]
_WITH_KERNELS: tuple[str, ...] = ("cuda",)


class Epilogue(NamedTuple):
    bias: Operand | None = None
    residual: Operand | None = None
    activation: Activation | None = None


def prepare(
    device: torch.device, source: Operand, target: Operand, epilogue: Epilogue | None = None
) -> Transfer:
    noted, key = needs.thread.needs, (device, source, target, epilogue)
    if noted is None or noted.copies is None:
        return _prepare(*key)
    if (copy := noted.copies.get(key)) is None:
        copy = _prepare(*key)
        if not noted.missing:
            noted.copies.put(key, copy)
    return copy


def _prepare(
    device: torch.device, source: Operand, target: Operand, epilogue: Epilogue | None
) -> Transfer:
    if source.shape != target.shape:
        return resizing(device, source, target, epilogue or Epilogue())
    bias, residual, activation = epilogue or Epilogue()
    activation = activation or Activation()
    if device.type in _WITH_KERNELS:
        with contextlib.suppress(Refusal):
            kernels.require(device)
            from torchconv.kernels.copy import transfer

            return transfer.prepare(device, source, target, bias, residual, activation)

    def with_torch(
        source: Tensor, bias: Tensor | None, residual: Tensor | None, target: Tensor
    ) -> None:
        if target is not source:
            target.copy_(source)
        if bias is not None:
            target.add_(bias.view(-1, *[1] * (target.dim() - 2)))
        if residual is not None:
            target.add_(residual)
        activations.apply(activation, target, inplace=True)

    return with_torch


def resizing(device: torch.device, have: Operand, want: Operand, epilogue: Epilogue) -> Transfer:
    """As `prepare`, and pads the first two dimensions with zeros or crops them."""
    packed = have.layouts and want.layouts and len(have.shape) > 2
    if packed and kernels.can_copy(have.dtype, want.dtype):
        with contextlib.suppress(Refusal):
            kernels.require(device)
            from torchconv.kernels.copy import channels

            activation = epilogue.activation or Activation()
            return channels.prepare(device, have, want, *epilogue[:2], activation)

    shape = tuple(map(min, have.shape, want.shape))
    common = tuple(map(slice, shape[:2]))
    copy = prepare(device, replace(have, shape=shape), replace(want, shape=shape), epilogue)

    def with_torch(
        source: Tensor, bias: Tensor | None, residual: Tensor | None, target: Tensor
    ) -> None:
        if shape != want.shape:
            target.zero_()
        copy(source[common], bias, residual, target[common])

    return with_torch
