"""Cuts a pass into blocks for overlap-save, and the blocks into chunks that bound its memory.

Every pass is a correlation of a signal with a filter. Strides and dilations become zeros between
elements, or results that are skipped.

===========  ===============  ===================  ==================
direction    signal           filter               result
===========  ===============  ===================  ==================
forward      input's blocks   weight               output's blocks
grad_input   output's blocks  weight, reversed     input's blocks
grad_weight  input's blocks   output's blocks      weight
===========  ===============  ===================  ==================
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.fft.rows import MOST_RADIX, Axis, Product, Rows
from torchconv.problem import Direction, Geometry, Shape

# An H100's, to memory and to L2. Only their ratios to each other and to direct sums matter.
_BYTES_PER_SECOND, _CACHED_BYTES_PER_SECOND = 2.5e12, 5e12
# cuFFT takes one pass over an axis that fits in shared memory, and two over a longer one. What fits
# depends on the GPU, so the tilings in powers of two count on more, and timing tells who is right.
_ONE_PASS_BYTES = {False: 2**16, True: 2**17}
_OTHER_RADIXES = 1.15  # what they take, over a power of two's time
# A fast length is one of these times a power of two. They are few, as each needs a plan of cuFFT's.
_FAST = (8, 9, 10, 12, 14, 15)
# (least span of a filter, radix). cuFFT is fastest on rows of up to 4,096 complex points.
_RADIXES = (2**16, MOST_RADIX), (2**11, 16), (2**7, 8), (1, 1)
# Blocks longer than this many filters save next to no overlap.
_MOST_FILTERS = 32
_USUAL_WORKSPACE, _MOST_CHUNKS = 2**29, 4096


class _Correlation(NamedTuple):
    """Along one axis, with the zeros of strides and dilations counted."""

    size: int  # of the signal, without them
    step: int
    padding: int  # before the signal. It may be negative.
    span: int  # of the filter
    positions: int  # that the filter takes

    @property
    def whole(self) -> int:
        """The least length that takes one block. The padding before also serves as that after."""
        plain = self.positions + self.span - 1
        end = self.padding + (self.size - 1) * self.step + 1
        return max(self.positions, self.span, min(plain, max(end, plain - self.padding)))

    def hop(self, length: int) -> int:
        return self.positions if length >= self.whole else length - self.span + 1

    def blocks(self, length: int) -> int:
        return cdiv(self.positions, self.hop(length))


class Chunk(NamedTuple):
    signal: Rows
    filter: Rows
    result: Rows
    product: Product


@dataclass(frozen=True)
class Tiling:
    direction: Direction
    geometry: Geometry
    lengths: Shape
    itemsize: int  # of a transform's real numbers
    powers_of_2: bool
    radix: int

    @functools.cached_property
    def counts(self) -> Shape:
        """Of groups, of samples, and of the blocks along each axis."""
        axes = _correlations(self.direction, self.geometry)
        blocks = map(_Correlation.blocks, axes, self.lengths)
        return self.geometry.groups, self.geometry.input[0], *blocks

    @property
    def seconds(self) -> float:
        """A rough time on a GPU, without that of the launches."""
        passes = sum(
            (1 + (length * self.itemsize > _ONE_PASS_BYTES[self.powers_of_2]))
            * (_OTHER_RADIXES if length & (length - 1) else 1)
            for length in (*self.lengths[:-1], self.lengths[-1] // self.radix)
            if length > 1
        )
        moved = sum(self._rows(self.counts)) * _seconds_a_byte(passes)
        terms = math.prod(self.counts[1:]) * math.prod(self.geometry.weight[:2])
        return (moved + terms / 2 / _CACHED_BYTES_PER_SECOND) * self._row_bytes

    def workspace_bytes(self, counts: Sequence[int], copies: int) -> int:
        """For a chunk of these `counts`, if a step holds so many further `copies` of its rows."""
        rows = self._rows(counts)
        # A row comes with an exponent and its partial maxima, and the allocator rounds sizes up.
        return (sum(rows) + copies * max(rows)) * (self._row_bytes + 1024) + 2**13

    def within(self, budget: float, copies: int) -> Shape:
        """The counts of a chunk that keeps to `budget`, or else of the smallest."""
        counts = [*self.counts]
        for place in range(len(counts)):
            while counts[place] > 1 and self.workspace_bytes(counts, copies) > budget:
                if 2 * math.prod(map(cdiv, self.counts, counts)) > _MOST_CHUNKS:
                    break
                counts[place] = cdiv(counts[place], 2)
        return tuple(counts)

    def chunks(self, counts: Shape) -> Iterator[Chunk]:
        """Those of the same groups follow each other."""
        parts = (
            [range(start, min(start + count, total)) for start in range(0, total, count)]
            for total, count in zip(self.counts, counts, strict=True)
        )
        return itertools.starmap(self._chunk, itertools.product(*parts))

    @property
    def _row_bytes(self) -> int:
        """A real transform has one more complex point than half its length."""
        return math.prod(self.lengths[:-1]) * (self.lengths[-1] + 2) * self.itemsize

    def _rows(self, counts: Sequence[int]) -> tuple[int, int, int]:
        """Of the input, the output and the weight."""
        outputs, inputs = self.geometry.weight[0] // self.geometry.groups, self.geometry.weight[1]
        blocks = math.prod(counts)
        return blocks * inputs, blocks * outputs, counts[0] * outputs * inputs

    def _chunk(self, groups: range, samples: range, *blocks: range) -> Chunk:
        geometry, is_back = self.geometry, self.direction == "grad_input"
        k, c = geometry.weight[0] // geometry.groups, geometry.weight[1]
        inputs, outputs = (range(groups.start * n, groups.stop * n) for n in (c, k))
        written, steps = geometry.output, geometry.stride
        if is_back:
            written, steps = geometry.input, (1,) * geometry.rank

        overlapping, adjacent, whole = [], [], []
        for i, axis in enumerate(_correlations(self.direction, geometry)):
            length, count = self.lengths[i], len(blocks[i])
            hop = axis.hop(length)
            start = blocks[i].start * hop
            # What no filter reaches stays out, NaN included.
            reached = cdiv(max(axis.positions + axis.span - 1 - axis.padding, 0), axis.step)
            size, first = min(axis.size, reached), start - axis.padding
            overlapping.append(Axis(size, axis.step, first, hop, length, count, length))
            adjacent.append(Axis(written[2 + i], steps[i], start, hop, hop, count, length))
            taps, dilation = geometry.filter[i], geometry.dilation[i]
            whole.append(Axis(taps, dilation, 0, axis.span, axis.span, 1, length))

        x_axes, y_axes = (adjacent, overlapping) if is_back else (overlapping, adjacent)
        x = Rows(geometry.input, samples, inputs, tuple(x_axes), self.radix)
        y = Rows(geometry.output, samples, outputs, tuple(y_axes), self.radix)
        w = Rows(geometry.weight, outputs, range(c), tuple(whole), self.radix, reversed=is_back)
        g, n = len(groups), len(samples) * math.prod(map(len, blocks))
        if self.direction == "forward":
            product = Product((g, n, k, c), (c, g * c, 1), (k * c, c, 1), (k, g * k, 1))
            return Chunk(x, w, y, product)
        if is_back:
            product = Product((g, n, c, k), (k, g * k, 1), (k * c, 1, c), (c, g * c, 1))
            return Chunk(y, w, x, product)
        return Chunk(x, y, w, Product((g, c, k, n), (c, 1, g * c), (k, 1, g * k), (k * c, 1, c)))


def radix_of(geometry: Geometry) -> int:
    """For our kernels. It goes by the filter alone, so that a new size compiles nothing."""
    span = geometry.dilation[-1] * (geometry.filter[-1] - 1) + 1
    return next(radix for least, radix in _RADIXES if span >= least)


def least_seconds(geometry: Geometry, itemsize: int) -> float:
    """About what a tiling would take without any overlap."""
    elements = math.prod(geometry.input) + math.prod(geometry.output)
    return elements * itemsize * _seconds_a_byte(sum(taps > 1 for taps in geometry.filter))


def _seconds_a_byte(passes: float) -> float:
    """A transform's pass reads and writes. A row is also copied, and goes through the product."""
    return (2 * passes + 3) / _BYTES_PER_SECOND


def fastest(
    direction: Direction,
    geometry: Geometry,
    itemsize: int,
    powers_of_2: bool,
    radix: int,
    limit: float,
    copies: int,
) -> tuple[Tiling, Shape]:
    """With the counts of its chunks. If none keeps to the limit, the one that comes nearest."""
    tilings = ranked(direction, geometry, itemsize, powers_of_2, radix)
    least = min(one.workspace_bytes([1] * len(one.counts), copies) for one in tilings)
    # The spectra of one group's filters can outgrow the usual workspace on their own.
    budget, tried = min(limit, max(_USUAL_WORKSPACE, 2 * least)), []
    for one in tilings:
        counts = one.within(budget, copies)
        if one.workspace_bytes(counts, copies) <= budget:
            return one, counts
        tried.append((one, counts))
    return min(tried, key=lambda pair: pair[0].workspace_bytes(pair[1], copies))


@functools.lru_cache(maxsize=64)
def ranked(
    direction: Direction, geometry: Geometry, itemsize: int, powers_of_2: bool, radix: int
) -> list[Tiling]:
    """The tilings worth considering, the fastest first."""
    axes = _correlations(direction, geometry)
    options = [_lengths(axis, powers_of_2, 1) for axis in axes[:-1]]
    options.append(_lengths(axes[-1], powers_of_2, 2 * radix))
    lengths = itertools.product(*options)
    tilings = (Tiling(direction, geometry, one, itemsize, powers_of_2, radix) for one in lengths)
    return sorted(tilings, key=lambda tiling: tiling.seconds)


def _lengths(axis: _Correlation, powers_of_2: bool, multiple: int) -> list[int]:
    """Powers of two, and in each octave the length that transforms the fewest points."""
    if axis.span == multiple == 1:
        return [1]
    least, most = (min(n, axis.whole) for n in (axis.span * 5 // 4, _MOST_FILTERS * axis.span))
    found: list[int] = []
    for octave in itertools.count(max(axis.span.bit_length() - 4, 0)):
        every = [n << octave for n in _FAST[: 1 if powers_of_2 else None]]
        fit = [n for n in every if n >= least and n % multiple == 0]
        found += [n for n in fit if n.bit_count() == 1]
        found += sorted(fit, key=lambda n: n * axis.blocks(n))[:1]
        if max(found, default=0) >= most:
            break
    return [*dict.fromkeys(found)]


@functools.lru_cache(maxsize=64)
def _correlations(direction: Direction, geometry: Geometry) -> tuple[_Correlation, ...]:
    sizes = geometry.input[2:], geometry.output[2:], geometry.filter
    axes = zip(*sizes, geometry.stride, geometry.padding, geometry.dilation, strict=True)
    return tuple(
        _Correlation(o, s, d * (k - 1) - p, d * (k - 1) + 1, n)
        if direction == "grad_input"
        else _Correlation(n, 1, p, d * (k - 1) + 1, (o - 1) * s + 1)
        for n, o, k, s, p, d in axes
    )
