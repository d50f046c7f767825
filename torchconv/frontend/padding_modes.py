"""Reflect, replicate and circular padding, as one copy that keeps the input's layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv import config
from torchconv.chain import Chain
from torchconv.frontend import arguments, eager, memory_calls
from torchconv.frontend.dispatch import Spelled
from torchconv.problem import Activation, Shape, sides

_MODES = ("zeros", "reflect", "replicate", "circular")


def apply(
    mode: str, input: Tensor, weight: Tensor, spelled: Spelled, options: Mapping[str, Any]
) -> tuple[Tensor, Spelled]:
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
    encoded = config.encode(options) if is_plain else ""
    if not _is_channels_last(input, call.rank):
        return pad(input, amounts, mode, encoded), rest
    if is_plain and (padded := _in_one_kernel(input, amounts, mode, encoded)) is not None:
        return padded, rest
    if is_plain and input.numel():
        return _gathered(input, amounts, mode), rest
    # A compiler makes one copy of these two.
    return F.pad(input, amounts, mode).movedim(1, -1).contiguous().movedim(-1, 1), rest


def pad(input: Tensor, amounts: Sequence[int], mode: str, options: str) -> Tensor:
    """`F.pad`, in the same pass as the copy to channels-last that a `layout` would lead to."""
    moves = memory_calls.is_ours(input) and _is_nhwc(config.inherit(options))
    padded = _in_one_kernel(input, amounts, mode, options) if moves else None
    return F.pad(input, amounts, mode) if padded is None else padded


@functools.lru_cache(maxsize=256)
def _is_nhwc(options: str) -> bool:
    return config.decode(options).get("layout") == "nhwc"


def _in_one_kernel(input: Tensor, amounts: Sequence[int], mode: str, options: str) -> Tensor | None:
    """Channels-last. None if the input needs a gradient, or no kernel takes it."""
    if 2 * input.dim() != len(amounts) + 4:
        return None
    return memory_calls.chain(_chain((*amounts,), mode, input.dtype), [input], options)


@functools.lru_cache(maxsize=256)
def _chain(amounts: Shape, mode: str, dtype: torch.dtype) -> Chain:
    pairs = tuple(zip(amounts[::2], amounts[1::2], strict=True))
    return Chain(1, (), (0,), dtype, padding=pairs[::-1], mode=mode)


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
