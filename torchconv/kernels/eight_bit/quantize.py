"""Rounds activations to 8 bits, channels-last, after a max pool if there is one.

The source is floating-point, or already in 8 bits and only pooled. A block takes a tile of
positions by channels from one sample. Memory bandwidth bounds it.
"""

import math
from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from torchconv import kernels, rounding
from torchconv.errors import Refusal
from torchconv.jit import launch
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.problem import EIGHT_BIT, Operand, Shape

_ELEMENTS = 2048  # per block
_MOST_TAPS = 64  # The window is unrolled.


@triton.jit
def _quantize(
    source: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    source_positions: tl.tensor,
    positions: tl.tensor,
    source_size: tl.tensor,
    size: tl.tensor,
    CHANNELS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    POOLS: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    PADDING: tl.constexpr,
    DILATION: tl.constexpr,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(positions, ROWS)
    sample = (tl.program_id(0) // tiles).to(tl.int64)
    position = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (position < positions) & (channel < CHANNELS)
    step: tl.constexpr = CHANNELS if CHANNELS_LAST else 1
    source += sample * source_positions * CHANNELS
    source += channel if CHANNELS_LAST else channel * source_positions
    if POOLS:
        x = tl.full((ROWS, COLUMNS), float("-inf"), tl.float32)
        first_d = position // (size[1] * size[2]) * STRIDE[0] - PADDING[0]
        first_h = position // size[2] % size[1] * STRIDE[1] - PADDING[1]
        first_w = position % size[2] * STRIDE[2] - PADDING[2]
        for tap in tl.static_range(WINDOW[0] * WINDOW[1] * WINDOW[2]):
            d = first_d + tap // (WINDOW[1] * WINDOW[2]) * DILATION[0]
            h = first_h + tap // WINDOW[2] % WINDOW[1] * DILATION[1]
            w = first_w + tap % WINDOW[2] * DILATION[2]
            inside = (d >= 0) & (d < source_size[0]) & (h >= 0) & (h < source_size[1])
            inside &= (w >= 0) & (w < source_size[2])
            place = (d * source_size[1] + h) * source_size[2] + w
            value = tl.load(source + place * step, mask & inside).to(tl.float32)
            x = tl.where(inside, tl.maximum(x, value, tl.PropagateNan.ALL), x)
    else:
        x = tl.load(source + position * step, mask).to(tl.float32)
    if scale is not None:
        x *= tl.div_rn(1.0, tl.load(scale + channel, channel < CHANNELS, 1.0))
    x = tl.where(x < LEAST, LEAST, tl.where(x > MOST, MOST, x))
    if target.dtype.element_ty == tl.int8:
        # Beside 1.5 * 2**23, float32 has no bits left for a fraction.
        x = tl.where(x == x, (x + 12582912.0) - 12582912.0, 0.0)
    target += sample * positions * CHANNELS
    tl.store(target + position * CHANNELS + channel, x.to(target.dtype.element_ty), mask)


def prepare(
    device: torch.device,
    source: Operand,
    target: Operand,
    scaled: bool,
    window: Sequence[Shape] | None,
) -> Callable[..., torch.Tensor]:
    """A function of (source, scale). `window` is a pool's size, stride, padding and dilation."""
    if source.dtype not in (*kernels.DTYPES, *EIGHT_BIT) or not source.layouts:
        raise Refusal("it takes packed tensors of at most 32 bits")
    if not (target.numel and math.prod(source.shape[1:]) < 2**30):
        raise Refusal("a sample must have between 1 and 2**30 elements")
    if window and math.prod(window[0]) > _MOST_TAPS:
        raise Refusal(f"a window can have at most {_MOST_TAPS} taps")

    def lifted(sizes: Shape, fill: int = 1) -> Shape:
        return (fill,) * (3 - len(sizes)) + sizes

    samples, channels = target.shape[:2]
    read, written = math.prod(source.shape[2:]), math.prod(target.shape[2:])
    columns = min(next_power_of_2(channels), 128 if "nhwc" in source.layouts else 32)
    rows, (least, most) = _ELEMENTS // columns, rounding.limits(target.dtype)
    size, stride, padding, dilation = window or ((), (), (), ())
    # Only a transposing load gains from knowing that its rows are aligned.
    divisor = launch.divisor(read, written, most=8) if "nhwc" not in source.layouts else 1
    run = launch.prepare(
        _quantize,
        device,
        [samples * cdiv(written, rows), cdiv(channels, columns)],
        {
            "source": source.dtype,
            "scale": torch.float32 if scaled else None,
            "target": target.dtype,
        },
        {
            "source_positions": read,
            "positions": written,
            "source_size": lifted(source.shape[2:]),
            "size": lifted(target.shape[2:]),
        },
        {
            "CHANNELS": channels,
            "CHANNELS_LAST": "nhwc" in source.layouts,
            "POOLS": window is not None,
            "WINDOW": lifted(size),
            "STRIDE": lifted(stride),
            "PADDING": lifted(padding, 0),
            "DILATION": lifted(dilation),
            "LEAST": float(least),
            "MOST": float(most),
            "ROWS": rows,
            "COLUMNS": columns,
        },
        divisors={"source_positions": divisor, "positions": divisor},
    )

    def quantize(input: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor:
        result = target.empty(device)
        run(input, scale, result)
        return result

    return quantize
