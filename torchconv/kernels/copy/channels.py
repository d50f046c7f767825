"""Appends channels of zeros to a tensor, or drops its last ones, in one pass.

The pass also casts, changes layout and applies an epilogue. A block takes a tile of positions by
channels from one sample. Memory bandwidth bounds it.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.epilogue import Epilogue, deliver
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.problem import Activation, Operand

_ELEMENTS = 4096  # per block


@triton.jit
def _index(
    sample: tl.tensor,
    position: tl.tensor,
    channel: tl.tensor,
    positions: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
) -> tl.tensor:
    if CHANNELS_LAST:
        return (sample * positions + position) * CHANNELS + channel
    else:
        return (sample * CHANNELS + channel) * positions + position


@triton.jit
def _resize(
    source: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    samples: tl.tensor,
    positions: tl.tensor,
    HAVE: tl.constexpr,
    WANT: tl.constexpr,
    FROM_CHANNELS_LAST: tl.constexpr,
    TO_CHANNELS_LAST: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(positions, POSITIONS)
    sample = tl.program_id(0) // tiles
    position = tl.program_id(0) % tiles * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    index = _index(sample, position, channel, positions, HAVE, FROM_CHANNELS_LAST)
    x = tl.load(source + index, (position < positions) & (channel < HAVE) & (sample < samples), 0.0)
    index = _index(sample, position, channel, positions, WANT, TO_CHANNELS_LAST)
    mask = (position < positions) & (channel < WANT)
    if bias is not None or residual is not None or EPILOGUE.activation != "none":
        x = x.to(tl.float32)
    if bias is not None:
        bias = tl.load(bias + channel, channel < WANT)
    deliver(x, bias, residual, target, index, mask, EPILOGUE)


def prepare(
    device: torch.device,
    source: Operand,
    target: Operand,
    bias: Operand | None,
    residual: Operand | None,
    activation: Activation,
) -> Callable[..., None]:
    """A function of (source, bias, residual, target), all packed. The residual is as the target.

    The first dimension may differ too, as a weight's does.
    """
    positions = math.prod(target.shape[2:])
    channels = min(next_power_of_2(target.shape[1]), 128)
    rows = _ELEMENTS // channels
    operands = {"source": source, "bias": bias, "residual": residual, "target": target}
    across = "nhwc" not in source.layouts or "nhwc" not in target.layouts
    return launch.prepare(
        _resize,
        device,
        [target.shape[0] * cdiv(positions, rows), cdiv(target.shape[1], channels)],
        {name: operand.dtype if operand else None for name, operand in operands.items()},
        {"samples": source.shape[0], "positions": positions},
        {
            "HAVE": source.shape[1],
            "WANT": target.shape[1],
            "FROM_CHANNELS_LAST": "nhwc" in source.layouts,
            "TO_CHANNELS_LAST": "nhwc" in target.layouts,
            "POSITIONS": rows,
            "CHANNELS": channels,
            "EPILOGUE": Epilogue(*activation),
        },
        divisors={"positions": launch.divisor(positions, most=8) if across else 1},
    )
