"""Reflect, replicate and circular padding, as one copy that keeps the input's layout."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv.frontend import arguments, eager
from torchconv.frontend.dispatch import Spelled
from torchconv.problem import Activation, Shape, sides

_MODES = ("zeros", "reflect", "replicate", "circular")


def apply(mode: str, input: Tensor, weight: Tensor, spelled: Spelled) -> tuple[Tensor, Spelled]:
    """The padded input, and the call that is left."""
    if mode not in _MODES:
        raise ValueError(f"padding_mode={mode!r} is not valid. Use one of {_MODES}.")
    call = arguments.parse(*spelled, Activation(), "")
    if call.output_padding is not None:
        raise ValueError(f"padding_mode={mode!r}: only 'zeros' can be transposed")
    arguments.check_numbers(call)
    compiling = torch.compiler.is_dynamo_compiling()
    if not compiling:
        arguments.check_types(input, weight, None, None)
    is_plain = not compiling and eager.is_plain(input, weight)
    if is_plain:
        arguments.check_shapes(input, weight, None, None, call)
        _check_reach(mode, input, spelled[2], tuple(map(max, *arguments.ends(weight, call))))

    amounts = sides(*arguments.ends(weight, call))
    rest = (call.rank, call.stride, 0, call.dilation, call.groups, None)
    if not any(amounts):
        return input, rest
    if not _is_channels_last(input, call.rank):
        return F.pad(input, amounts, mode), rest
    if is_plain and input.numel():
        return _gathered(input, amounts, mode), rest
    # A compiler makes one copy of these two.
    return F.pad(input, amounts, mode).movedim(1, -1).contiguous().movedim(-1, 1), rest


def _check_reach(mode: str, input: Tensor, padding: object, widest: Shape) -> None:
    for size, amount in zip(input.shape[-len(widest) :], widest, strict=True):
        most = {"reflect": size - 1, "circular": size}.get(mode, amount)
        if amount > most:
            raise RuntimeError(
                f"padding={padding!r} is too wide for input of shape {tuple(input.shape)}: "
                f"padding_mode={mode!r} adds at most {most} to an end of an axis of {size}"
            )


def _is_channels_last(input: Tensor, rank: int) -> bool:
    if not isinstance(input, Tensor) or input.dim() != rank + 2 or torch.jit.is_tracing():
        return False
    return input.stride(1) == 1 and input.stride(-1) != 1


def _gathered(input: Tensor, amounts: list[int], mode: str) -> Tensor:
    """`F.pad` would change the layout on a GPU. So it pads only the numbers of the positions."""
    batch, channels, *spatial = input.shape
    positions = torch.arange(batch * math.prod(spatial), device=input.device)
    positions = F.pad(positions.view(batch, 1, *spatial), amounts, mode)
    rows = input.movedim(1, -1).reshape(-1, channels).index_select(0, positions.flatten())
    return rows.view(batch, *positions.shape[2:], channels).movedim(-1, 1)
