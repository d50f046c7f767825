"""Cuts a depthwise convolution into strips, for the direct and the stacked kernels.

A strip is a few channels by a few columns of the target, and a segment of its rows to walk
down. Which source element meets which tap in which target is worked out here, as tables that the
kernels unroll. So a stride, a dilation and a transposed convolution are all just other tables.
Where it can, a strip keeps to every dth row of a filter dilated by d, which is then undilated.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.jit.launch import Scalar, divisor
from torchconv.problem import ALIGNMENT, Layout, Problem, packed_strides

# For each target, the (source, tap) pairs whose products it sums.
Terms = tuple[tuple[tuple[int, int], ...], ...]
# The (first column, length) of each vector of a row.
Runs = tuple[tuple[int, int], ...]

WARPS = 2  # of a block whose threads each have a strip
_MOST_TAPS = 400
_LONGEST_STRIDE = 8
_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_MOST_BAND_ELEMENTS = 8192
_MOST_PENDING_ROWS = 64
_MOST_REGISTERS = 200
_MOST_PRODUCTS = 1400  # unrolled in one loop; compiling more takes too long


class Shape(NamedTuple):
    """How large the strips are, and who walks them."""

    layout: Layout
    columns: int
    ahead: int  # how many steps the loads run ahead of the arithmetic
    strips: int  # rows are cut into segments until a multiprocessor has about this many strips
    channels: int = 1
    stacked: int = 0  # how many a warp multiplies at once on tensor cores; 0: one for each thread

    @property
    def kind(self) -> str:
        return "stacked" if self.stacked else "direct"

    @property
    def kernel(self) -> Shape:
        """What two configurations have in common if they share their machine code."""
        return self._replace(strips=0)

    def __str__(self) -> str:
        return f"{self.stacked or self.channels}x{self.columns}a{self.ahead}s{self.strips}"


@dataclass(frozen=True)
class Axis:
    """One dimension of the tensor that is read and of the tensor that the strips tile."""

    source_size: int = 1
    target_size: int = 1
    source_pitch: int = 0
    target_pitch: int = 0
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    padding: int = 0
    transposed: bool = False
    phases: int = 1  # Every so many positions form a convolution of their own.

    def in_phases(self) -> Axis:
        """Without its dilation, if sources and targets of one phase meet no others."""
        if self.stride > 1 or self.padding % self.dilation or self.taps == 1:
            return self
        return replace(
            self, dilation=1, padding=self.padding // self.dilation, phases=self.dilation
        )

    @property
    def period(self) -> tuple[int, int]:
        """After how many sources and how many targets the pattern of taps repeats."""
        return (1, self.stride) if self.transposed else (self.stride, 1)

    def reads(self, target: int) -> list[tuple[int, int]]:
        """The (source, tap) pairs of one target. A source may lie in the padding."""
        shifts = [(tap * self.dilation - self.padding, tap) for tap in range(self.taps)]
        if not self.transposed:
            return [(target * self.stride + shift, tap) for shift, tap in shifts]
        scaled = [(target - shift, tap) for shift, tap in shifts]
        return [(source // self.stride, tap) for source, tap in scaled if source % self.stride == 0]

    def sources(self, targets: int) -> list[int]:
        """All that the first `targets` targets read."""
        return sorted({source for target in range(targets) for source, _ in self.reads(target)})


@dataclass(frozen=True)
class Strip:
    """All that a kernel is compiled for. It holds no size that may vary between calls."""

    per_block: int
    stacked: bool
    channels: int
    channels_last: bool
    sharing: int  # how many of the target's channels read one of the source's
    dtype: tl.dtype
    ahead: int
    taps: int

    depth_taps: int
    depth_stride: int
    depth_dilation: int
    depth_padding: int
    transposed: bool

    # A step reads `source_rows` rows and completes `target_rows`, which began `lag` steps before.
    row_taps: int
    row_phases: int
    row_dilation: int
    source_rows: int
    target_rows: int
    first_row: int
    lag: int
    row_terms: Terms

    column_taps: int
    column_phases: int
    column_stride: int
    column_dilation: int
    column_padding: int
    column_pitch: int
    source_columns: int
    target_columns: int
    source_runs: Runs
    target_runs: Runs
    # How many columns are in or out of bounds together, and so may be one aligned access.
    source_grain: int
    target_grain: int
    column_terms: Terms

    def for_triton(self) -> Strip:
        """Triton unrolls and folds only the numbers that are marked as constant."""
        return Strip(**{name: _constant(value) for name, value in vars(self).items()})


def _constant(value: Any) -> Any:
    return tl.tuple([*map(_constant, value)]) if isinstance(value, tuple) else tl.constexpr(value)


class Cut(NamedTuple):
    """A kernel's arguments, but for its tensors."""

    strip: Strip
    positions: int  # the strips of one channel, or of one thread's channels
    channels: int
    in_channel: int  # how many positions follow each other in memory
    scalars: dict[str, Scalar]
    divisors: dict[str, int]


def fits(problem: Problem, shape: Shape) -> bool:
    try:
        _strip(problem, shape)
    except Refusal:
        return False
    return True


def cut(problem: Problem, shape: Shape) -> Cut:
    """For a problem whose tensors are packed in the shape's layout."""
    batch, channel, depth, rows, columns = _axes(problem, shape.layout)
    strip, channels = _strip(problem, shape), -(-channel.target_size // shape.channels)

    tiles = -(-columns.target_size // (columns.phases * strip.target_columns)) * columns.phases
    strips = batch.target_size * depth.target_size * tiles * rows.phases
    steps = -(-rows.target_size // (rows.phases * strip.target_rows))
    wanted = target.of(problem.device).multiprocessors * shape.strips / (strips * channels)
    segment = _segment(steps, wanted, strip.lag, 1 if shape.stacked else shape.ahead)
    segments = -(-steps // segment)
    if (strips * segments + strip.per_block) * channel.target_size > 2**31 - 2**10:
        raise Refusal("its indexes have 32 bits")
    skipped, reading = 0, segment + strip.lag
    if segments == 1:
        # Steps that would only read padding are left out.
        skipped = min(max(-strip.first_row // strip.source_rows, 0), strip.lag)
        in_phase = -(-rows.source_size // rows.phases)
        reading = min(-(-(in_phase - strip.first_row) // strip.source_rows), reading)

    def pitches(side: str) -> tuple[int, ...]:
        each = [getattr(axis, f"{side}_pitch") for axis in (batch, channel, depth, rows)]
        return each[0], each[1] * shape.channels, *each[2:]

    spatial = (depth, rows, columns)
    scalars: dict[str, Scalar] = {
        "counts": (strips * segments, channels, tiles, segments * rows.phases, segment),
        "steps": (skipped, max(reading, skipped)),
        "sizes": (*(axis.source_size for axis in spatial), *(axis.target_size for axis in spatial)),
        "source_pitches": pitches("source"),
        "target_pitches": pitches("target"),
    }
    vector = divisor(shape.channels, channel.target_size, most=8)
    divisors = {
        "source_pitches": vector if strip.channels_last else strip.source_grain,
        "target_pitches": vector if strip.channels_last else strip.target_grain,
    }
    in_channel = 1 if strip.channels_last else strips * segments // batch.target_size
    return Cut(strip, strips * segments, channels, in_channel, scalars, divisors)


def _axes(problem: Problem, layout: Layout) -> tuple[Axis, Axis, Axis, Axis, Axis]:
    """The dimensions that play batch, channel, depth, rows and columns."""
    geometry, transposed = problem.geometry, problem.direction == "grad_input"
    source, target = geometry.input, geometry.output
    if transposed:
        source, target = target, source
    batch, channel, *spatial = (
        Axis(*fields)
        for fields in zip(
            source,
            target,
            packed_strides(source, layout),
            packed_strides(target, layout),
            (1, 1, *geometry.filter),
            (1, 1, *geometry.stride),
            (1, 1, *geometry.dilation),
            (0, 0, *geometry.padding),
            [transposed] * len(source),
            strict=True,
        )
    )
    none = Axis(transposed=transposed)
    if layout == "nhwc":
        spatial[-1] = spatial[-1].in_phases()
    if len(spatial) > 1:
        spatial[-2] = spatial[-2].in_phases()
    # Rows share what they read only if their taps are close. Otherwise a thread walks the batch.
    if len(spatial) == 3:
        depth, rows, columns = spatial
    elif len(spatial) == 2 and spatial[0].dilation <= 2:
        depth, rows, columns = none, *spatial
    elif len(spatial) == 2:
        batch, depth, rows, columns = none, spatial[0], batch, spatial[1]
    elif layout == "nhwc" and spatial[0].dilation == 1:
        depth, rows, columns = none, spatial[0], none
    else:
        batch, depth, rows, columns = none, none, batch, spatial[0]

    multiplier = geometry.weight[0] // geometry.input[1]
    if multiplier > 1 and (layout == "nhwc" or (transposed and depth is not none)):
        raise Refusal("it has no kernel for several filters on each channel of this shape")
    if multiplier > 1 and transposed:
        # The output channels that add up to one input channel act as taps in depth.
        pitch = channel.source_pitch
        depth = Axis(multiplier, 1, pitch, taps=multiplier, dilation=-1, transposed=True)
        channel = replace(channel, source_size=geometry.groups, source_pitch=multiplier * pitch)
    return batch, channel, depth, rows, columns


def _strip(problem: Problem, shape: Shape) -> Strip:
    _, channel, depth, rows, columns = _axes(problem, shape.layout)
    taps, dtype = depth.taps * rows.taps * columns.taps, problem.dtype
    if taps > _MOST_TAPS or max(problem.geometry.stride) > _LONGEST_STRIDE:
        raise Refusal("its filter or stride is too large for a thread's registers")
    source_rows, target_rows = rows.period
    first_row, *_, last_row = rows.sources(target_rows) * 2
    lag = (last_row - first_row) // source_rows
    if (lag + 1) * target_rows > _MOST_PENDING_ROWS:
        raise Refusal("its filter spans too many rows for a thread's registers")
    newest = first_row + lag * source_rows
    row_terms = tuple(
        tuple((row - newest, tap) for row, tap in rows.reads(t) if 0 <= row - newest < source_rows)
        for t in range((lag + 1) * target_rows)
    )

    periods = max(shape.columns // columns.period[1], 1) if columns.source_pitch else 1
    banded = shape.stacked and shape.layout == "nchw"
    row = (_matrix_row if banded else _thread_row)(problem, columns, periods, shape)
    source_columns, target_columns = (periods * n for n in columns.period)
    loaded = sum(length for _, length in row.source_runs)
    words = depth.taps * source_rows * loaded * dtype.itemsize / 4  # that a strip loads in a step
    pending = len(row_terms) * target_columns
    if not shape.stacked:
        registers = shape.channels * (taps + pending + shape.ahead * words)
        too_large = shape.channels * shape.ahead * taps * periods > _MOST_PRODUCTS
    elif not banded:
        registers, too_large = 0, False
    else:
        bands = depth.taps * rows.taps * loaded * target_columns
        too_large = bands > _MOST_BAND_ELEMENTS
        registers = shape.stacked * (pending + words) / 32
        if problem.direction == "grad_weight":
            registers = (bands + shape.stacked * (lag + 2) * words) / 32
    if too_large or registers > _MOST_REGISTERS:
        raise Refusal("its filter is too large for a thread's registers")
    return Strip(
        per_block=shape.stacked or 32 * WARPS,
        stacked=shape.stacked > 0,
        channels=shape.channels,
        channels_last=shape.layout == "nhwc",
        sharing=channel.target_size // channel.source_size,
        dtype=_DTYPES[dtype],
        ahead=shape.ahead,
        taps=taps,
        depth_taps=depth.taps,
        depth_stride=depth.stride,
        depth_dilation=depth.dilation,
        depth_padding=depth.padding,
        transposed=depth.transposed,
        row_taps=rows.taps,
        row_phases=rows.phases,
        row_dilation=rows.dilation,
        source_rows=source_rows,
        target_rows=target_rows,
        first_row=first_row,
        lag=lag,
        row_terms=row_terms,
        column_taps=columns.taps,
        column_phases=columns.phases,
        column_stride=columns.stride,
        column_dilation=columns.dilation,
        column_padding=columns.padding,
        column_pitch=columns.source_pitch,
        source_columns=source_columns,
        target_columns=target_columns,
        **row._asdict(),
    )


class _Row(NamedTuple):
    source_runs: Runs
    target_runs: Runs
    source_grain: int
    target_grain: int
    column_terms: Terms


def _grains(columns: Axis, periods: int) -> tuple[int, int]:
    if columns.phases > 1:
        return 1, 1
    return (
        divisor(columns.source_size, periods * columns.period[0], most=8),
        divisor(columns.target_size, periods * columns.period[1], most=8),
    )


def _thread_row(problem: Problem, columns: Axis, periods: int, shape: Shape) -> _Row:
    """Just the columns that are read, in as few aligned vectors as hold them."""
    targets, itemsize = periods * columns.period[1], problem.dtype.itemsize
    source_grain, target_grain = _grains(columns, periods)
    vector = 1 if shape.layout == "nhwc" else ALIGNMENT // itemsize
    longest = min(vector, source_grain)
    # Lone 16-bit elements cost extra instructions, so whole words are loaded where they can be.
    source_runs = _runs(columns.sources(targets), min(4 // itemsize, longest), longest)
    target_runs = _runs(list(range(targets)), 1, divisor(targets, most=vector))
    loaded = [first + i for first, length in source_runs for i in range(length)]
    width = 1 if shape.stacked else shape.channels
    terms = tuple(
        tuple((loaded.index(n) * width + i, tap * width + i) for n, tap in columns.reads(target))
        for target in range(targets)
        for i in range(width)
    )
    return _Row(source_runs, target_runs, source_grain, target_grain, terms)


def _matrix_row(problem: Problem, columns: Axis, periods: int, shape: Shape) -> _Row:
    """One run of sources, whose length is a power of two, aligned as well as that allows."""
    if periods * columns.period[1] != shape.columns:
        raise Refusal("its stride does not divide a tile")
    source_grain, target_grain = _grains(columns, periods)
    first, *_, last = columns.sources(shape.columns) * 2
    least = min(source_grain, 2)
    length = max(1 << (last - first // least * least).bit_length(), 16)
    while first // source_grain * source_grain + length <= last:
        source_grain //= 2
    if problem.direction == "grad_weight":
        # Triton does not prefetch a second operand whose rows are one access each.
        target_grain = min(target_grain, shape.columns // 2)
    source_runs = ((first // source_grain * source_grain, length),)
    return _Row(source_runs, ((0, shape.columns),), source_grain, target_grain, ())


def _runs(columns: list[int], shortest: int, longest: int) -> Runs:
    """The shortest aligned vectors, one in every `longest` columns, that cover sorted `columns`."""
    runs = []
    for block in dict.fromkeys(column // longest for column in columns):
        inside = [column for column in columns if column // longest == block]
        length = max(1 << (inside[0] ^ inside[-1]).bit_length(), shortest)
        runs.append((inside[0] // length * length, length))
    return tuple(runs)


def _segment(steps: int, wanted: float, lag: int, unrolled: int) -> int:
    """How many steps a thread completes, to make about `wanted` segments.

    Every segment repeats `lag` steps of its neighbour, so none is much shorter than that.
    """
    segments = max(min(round(wanted), steps // max(lag, 2)), 1)
    segment = -(-steps // segments)
    return segment if segments == 1 else segment + -(segment + lag) % unrolled
