"""The powers of two that bring the factors into float16's range.

A weight is scaled by output channel, and the factors of a weight gradient by channel, so that each
channel's norm is between 2**14 and 2**15. Nothing in it can then overflow. An image is scaled by
sample, going by a few of its values, since reading them all would cost a tenth of the pass.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch, target
from torchconv.kernels.common.sizes import cdiv
from torchconv.problem import Operand

_NORM = tl.constexpr(14)
# For the largest value that was looked at. It leaves room for one that is 64 times as large.
_LARGEST = tl.constexpr(9)
# The largest exponents of the scale that is undone first, and last. The first has to leave a sum
# within float32's range.
FIRST, LAST = tl.constexpr(60), tl.constexpr(100)
_CHUNKS, _CHUNK = tl.constexpr(2048), tl.constexpr(8)
_GOLDEN_RATIO = tl.constexpr(0x9E3779B9)  # Its multiples spread evenly, whatever the image's shape.


@triton.jit
def _power(size: tl.tensor, TARGET: tl.constexpr, MOST: tl.constexpr) -> tl.tensor:
    exponent = TARGET + 127 - (size.to(tl.int32, bitcast=True) >> 23 & 0xFF)
    return (tl.minimum(tl.maximum(exponent, -MOST), MOST) + 127 << 23).to(tl.float32, bitcast=True)


@triton.jit
def inverse(power: tl.tensor) -> tl.tensor:
    return ((254 << 23) - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _look(image: tl.tensor, scales: tl.tensor, sample: tl.tensor, chunks: tl.tensor) -> None:
    fraction = tl.arange(0, _CHUNKS).to(tl.uint32) * tl.full((), _GOLDEN_RATIO, tl.uint32)
    chunk = sample * chunks + tl.umulhi(fraction, chunks.to(tl.uint32)).to(tl.int32)
    size = tl.abs(tl.load(image + chunk[:, None] * _CHUNK + tl.arange(0, _CHUNK)).to(tl.float32))
    largest = tl.max(tl.where(size < float("inf"), size, 0.0))
    tl.store(scales + sample, _power(largest, _LARGEST, LAST))


@triton.jit
def _survey(
    tensor: tl.tensor,
    squares: tl.tensor,
    image: tl.tensor,
    scales: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    run: tl.tensor,
    share: tl.tensor,
    samples: tl.tensor,
    chunks: tl.tensor,
    PLANAR: tl.constexpr,
    CHANNELS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A channel has `length` values. If it is PLANAR, each `run` of them lies together."""
    block, across = tl.program_id(0) - samples, tl.cdiv(channels, CHANNELS)
    if block < 0:
        if image is not None:
            _look(image, scales, tl.program_id(0), chunks)
        return
    channel, part = block % across * CHANNELS + tl.arange(0, CHANNELS), block // across
    total = tl.zeros((VALUES, CHANNELS), tl.float64)  # No square is out of its range.
    for first in tl.range(part * share, (part + 1) * share, num_stages=3):
        at = first * VALUES + tl.arange(0, VALUES)
        if PLANAR:
            index = (at // run * channels * run + at % run)[:, None] + channel[None, :] * run
        else:
            index = at[:, None] * channels + channel[None, :]
        mask = (at < length)[:, None] & (channel < channels)[None, :]
        value = tl.load(tensor + index, mask, 0.0).to(tl.float32).to(tl.float64)
        total += value * value
    tl.store(squares + part * channels + channel, tl.sum(total, 0), channel < channels)


def survey(
    device: torch.device, tensor: Operand, axis: int, image: Operand | None = None
) -> tuple[Callable[..., None], Operand]:
    """A launch that takes the tensor, its partial sums of squares for each index of `axis`, an
    image and a scale for each of its samples. And those sums. The image may be None. It has no
    launch of its own, as each costs a layer of 100 us 4%."""
    channels, run = tensor.shape[axis], tensor.strides[axis]
    planar = axis == 0 or "nhwc" not in tensor.layouts
    length, run = tensor.numel // channels, run if planar else 8
    values, width = (512, 8) if planar else (128, 32) if image else (32, 128)
    steps, blocks = cdiv(length, values), cdiv(channels, width)
    share = cdiv(steps, cdiv((2 if image else 3) * target.of(device).multiprocessors, blocks))
    squares = Operand.packed((cdiv(steps, share), channels), "nchw", torch.float64)
    samples, multiple = image.shape[0] if image else 0, math.gcd(run, 8)
    look = launch.prepare(
        _survey,
        device,
        (samples + blocks * squares.shape[0],),
        {"tensor": tensor.dtype, "squares": squares.dtype}
        | {"image": image and image.dtype, "scales": image and torch.float32},
        {"channels": channels, "length": length, "run": run, "share": share, "samples": samples}
        | {"chunks": image.numel // samples // _CHUNK.value if image else 0},
        {"PLANAR": planar, "CHANNELS": width, "VALUES": values},
        divisors={"channels": 8, "length": multiple if planar else 1, "run": multiple},
        warps=8,
    )
    return look, squares


@triton.jit
def of_channels(
    squares: tl.tensor,
    parts: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    MOST: tl.constexpr,
) -> tuple:
    """Each one's scale, and its norm once it is scaled. That is 0 only if all its values are."""
    total = tl.zeros((32, channel.shape[0]), tl.float64)
    for first in range(0, parts, 32):
        part = first + tl.arange(0, 32)[:, None]
        mask = (part < parts) & (channel < channels)[None, :]
        total += tl.load(squares + part * channels + channel[None, :], mask, 0.0)
    norm = tl.sqrt(tl.sum(total, 0))
    scale = _power(norm.to(tl.float32), _NORM, MOST)
    return scale, (norm * scale.to(tl.float64)).to(tl.float32)
