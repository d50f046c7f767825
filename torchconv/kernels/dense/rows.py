"""An image as a matrix with a row for each position, zeros of its padding included.

A tap is then a fixed number of rows further on, and a convolution is a sum of matrix products.
Neighbouring lines, planes and samples share the zeros between them. Under Winograd's transform a
row stands for a window of positions, and each product has a matrix of its own.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.kernels.common.arithmetic import divide, reciprocal, within
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.dense.winograd import Steps
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.problem import Shape


class Rows(NamedTuple):
    sweep: Sweep
    pitch: Shape  # rows along each axis
    filter: Shape  # the taps that are left to the matrix products
    top: int = 0  # the first of the result's heights that they cover

    @staticmethod
    def of(sweep: Sweep, steps: Steps) -> "Rows":
        pitch = []
        axes = sweep.source, sweep.target, sweep.filter, sweep.dilation, sweep.padding
        for source, target, taps, dilation, before in zip(*axes, strict=True):
            padded = target + (taps - 1) * dilation
            shared = max(min(before, padded - source - before), 0)
            pitch.append(max(padded - shared, target))
        filter = [*sweep.filter]
        for axis, step in enumerate(steps, 1):
            if step > 1:
                pitch[axis], filter[axis] = -(-sweep.target[axis] // step), 1
        return Rows(sweep, tuple(pitch), tuple(filter))

    def slabs(self, step: int, count: int) -> list["Rows"]:
        """At most `count`, cut along the height, of which a row covers `step`."""
        depth, height, width = self.pitch
        each = -(-height // count)
        return [
            self._replace(pitch=(depth, min(each, height - first), width), top=first * step)
            for first in range(0, height, each)
        ]

    @property
    def total(self) -> int:
        return self.sweep.batch * math.prod(self.pitch)

    @property
    def segments(self) -> tuple[int, int, int]:
        """The runs of rows that hold results: how many, how long, and how far apart."""
        depth, plane = self.sweep.target[0], self.pitch[1] * self.pitch[2]
        if self.filter[0] == 1:
            return 1, self.total, self.total
        return self.sweep.batch, depth * plane, self.pitch[0] * plane

    @property
    def reach(self) -> Shape:
        """The rows from one tap to the next, along each axis."""
        d, h, w = self.sweep.dilation
        return d * self.pitch[1] * self.pitch[2], h * self.pitch[2], w

    @property
    def divisors(self) -> dict[str, Shape]:
        """The arguments of `locate`."""
        return by_axes(self.pitch)


def by_axes(sizes: Shape) -> dict[str, Shape]:
    return dict(zip(("by_depth", "by_height", "by_width"), map(reciprocal, sizes), strict=True))


@triton.jit
def locate(row: tl.tensor, by_depth: tl.tuple, by_height: tl.tuple, by_width: tl.tuple) -> tuple:
    line, w = divide(row, by_width)
    plane, h = divide(line, by_height)
    sample, d = divide(plane, by_depth)
    return sample, d, h, w


@triton.jit
def position(d: tl.tensor, h: tl.tensor, w: tl.tensor, size: tl.tuple) -> tuple:
    """Its number within a sample, and whether it is in the image at all."""
    inside = within(d, size[0]) & within(h, size[1]) & within(w, size[2])
    return (d * size[1] + h) * size[2] + w, inside


@triton.jit
def offset_of(tap: tl.tensor, reach: tl.tuple, FILTER: tl.constexpr) -> tl.tensor:
    d, h, w = tap // (FILTER[1] * FILTER[2]), tap // FILTER[2] % FILTER[1], tap % FILTER[2]
    return d * reach[0] + h * reach[1] + w * reach[2]


@triton.jit
def under_filter(
    values: tl.tensor, row: tl.tensor, rows: tl.tensor, reach: tl.tuple, FILTER: tl.constexpr
) -> tl.tensor:
    """The sum of one value a row, over the rows that the filter covers from `row`."""
    total = tl.zeros(row.shape, tl.float32)
    for tap in tl.range(FILTER[0] * FILTER[1] * FILTER[2], loop_unroll_factor=3):
        other = row + offset_of(tap, reach, FILTER)
        total += tl.load(values + other, other < rows, 0.0)
    return total


@triton.jit
def _indexes(
    sample: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    size: tl.tuple,
    PLANAR: tl.constexpr,
) -> tuple:
    """Of a tile of positions by channels, with its mask."""
    volume = size[0] * size[1] * size[2]
    if PLANAR:
        index = (sample * channels * volume + place)[:, None] + channel[None, :] * volume
    else:
        index = ((sample * volume + place) * channels)[:, None] + channel[None, :]
    return index, inside[:, None] & (channel < channels)[None, :]


@triton.jit
def read(
    image: tl.tensor,
    sample: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    size: tl.tuple,
    PLANAR: tl.constexpr,
) -> tl.tensor:
    """A tile of positions by channels, from a tensor in either layout."""
    index, mask = _indexes(sample, place, inside, channel, channels, size, PLANAR)
    return tl.load(image + index, mask, 0.0)


@triton.jit
def write(
    tile: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    image: tl.tensor,
    sample: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    size: tl.tuple,
    PLANAR: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """The reverse, through the epilogue."""
    index, mask = _indexes(sample, place, inside, channel, channels, size, PLANAR)
    if bias is not None:
        tile += tl.load(bias + channel, channel < channels, 0.0).to(tl.float32)[None, :]
    deliver(tile, None, residual, image, index, mask, EPILOGUE)


@triton.jit
def window(
    image: tl.tensor,
    corner: tl.tuple,
    channel: tl.tensor,
    channels: tl.tensor,
    size: tl.tuple,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANAR: tl.constexpr,
) -> tuple:
    """As `read`, for each position of a window, line by line. `corner` is the first one's sample,
    depth, height and width, and whether the window counts."""
    sample, d, h, w, counts = corner
    counts &= within(d, size[0])
    index, mask = _indexes(
        sample, position(d, h, w, size)[0], counts, channel, channels, size, PLANAR
    )
    line, apart, tiles = image + index, 1 if PLANAR else channels, ()  # type: tl.tensor, int, tuple
    for down in tl.static_range(HEIGHT):
        pointer, inside = line, mask & within(h + down, size[1])[:, None]
        for across in tl.static_range(WIDTH):
            tiles += (tl.load(pointer, inside & within(w + across, size[2])[:, None], 0.0),)
            pointer += apart
        line += size[2] * apart
    return tiles


@triton.jit
def transformed(
    tiles: tl.tuple, scale: tl.tensor, SUMS: tl.constexpr, COUNT: tl.constexpr
) -> tuple:
    """The last COUNT of `winograd.Sums`, in float32. The tiles' `scale` joins their factors."""
    GIVEN: tl.constexpr = len(tiles)
    for row in tl.static_range(len(SUMS)):
        # A sum takes only given tiles, or none.
        own = scale if SUMS[row][0] < GIVEN else 1.0
        total = tiles[SUMS[row][0]].to(tl.float32) * (own * SUMS[row][1])
        for at in tl.static_range(2, len(SUMS[row]), 2):
            total += tiles[SUMS[row][at]].to(tl.float32) * (own * SUMS[row][at + 1])
        tiles += (total,)
    return tiles[len(tiles) - COUNT :]


@triton.jit
def weighted_squares(tiles: tl.tuple, GAINS: tl.constexpr) -> tl.tensor:
    """GAINS are from `by_value`."""
    total = tl.zeros(tiles[0].shape, tl.float32)
    for group in tl.static_range(len(GAINS)):
        alike = tiles[GAINS[group][1]] * tiles[GAINS[group][1]]
        for at in tl.static_range(2, len(GAINS[group])):
            alike += tiles[GAINS[group][at]] * tiles[GAINS[group][at]]
        total += alike * GAINS[group][0]
    return total


def by_value(gains: Sequence[float]) -> tuple[tuple[float, ...], ...]:
    """Each different one, followed by its indexes."""
    return tuple(
        (gain, *(at for at, own in enumerate(gains) if own == gain)) for gain in sorted({*gains})
    )
