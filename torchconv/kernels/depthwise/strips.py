"""Cuts a depthwise convolution into strips, one for each thread of the direct kernels.

A strip is a few channels by a few columns of the target, and its thread walks down a segment of its
rows. Which source element meets which tap in which target is worked out here, as tables that the
kernels unroll. So a stride, a dilation and a transposed convolution are all just other tables.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.kernels.launch import divisor
from torchconv.problem import ALIGNMENT, Layout, Problem, packed_strides

# For each target, the (source, tap) pairs whose products it sums.
Terms = tuple[tuple[tuple[int, int], ...], ...]

_MOST_TAPS = 128
_MOST_PENDING_ROWS = 64
_MOST_REGISTERS = 230
_MOST_PRODUCTS = 1400  # unrolled in one loop; compiling more takes too long


class Shape(NamedTuple):
    """What a thread takes on."""

    channels: int
    columns: int
    ahead: int  # how many steps its loads run ahead of its arithmetic
    threads: int  # rows are cut into segments until a multiprocessor has about this many
    warps: int = 2
    coalesce: bool = False

    def __str__(self) -> str:
        return f"c{self.channels}w{self.columns}a{self.ahead}t{self.threads}" + "x" * self.coalesce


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

    threads: int
    channels: int
    channels_last: bool
    bfloat16: bool
    ahead: int
    taps: int
    padded_taps: int
    coalesce_taps: bool

    depth_taps: int
    depth_stride: int
    depth_dilation: int
    depth_padding: int
    transposed: bool

    # A step reads `source_rows` rows and completes `target_rows`, which began `lag` steps before.
    row_taps: int
    source_rows: int
    target_rows: int
    first_row: int
    lag: int
    row_terms: Terms

    column_taps: int
    column_pitch: int
    source_columns: int
    target_columns: int
    # The (first column, length) of each vector of a row, and how many columns share one bounds check.
    source_runs: tuple[tuple[int, int], ...]
    target_runs: tuple[tuple[int, int], ...]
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
    scalars: dict[str, int]
    divisors: dict[str, int]


def cut(problem: Problem, layout: Layout, shape: Shape, multiprocessors: int) -> Cut:
    """For a problem whose tensors are packed in `layout`."""
    channels = problem.geometry.groups
    if math.prod(problem.geometry.filter) > _MOST_TAPS or max(problem.geometry.stride) > 8:
        raise Refusal("its filter or stride is too large for a thread's registers")
    batch, channel, depth, rows, columns = _axes(problem, layout)
    strip = _strip(depth, rows, columns, layout, shape, problem.first.dtype)

    tiles = -(-columns.target_size // strip.target_columns)
    strips = batch.target_size * depth.target_size * tiles
    steps = -(-rows.target_size // strip.target_rows)
    wanted = multiprocessors * shape.threads / (strips * channels // shape.channels)
    segment = _segment(steps, wanted, strip)
    segments = -(-steps // segment)
    skipped, reading = 0, segment + strip.lag
    if segments == 1:
        # Steps that would only read padding are left out.
        skipped = min(max(-strip.first_row // strip.source_rows, 0), strip.lag)
        reading = min(-(-(rows.source_size - strip.first_row) // strip.source_rows), reading)

    scalars = {
        "positions": strips * segments,
        "channels": channels // shape.channels,
        "tiles": tiles,
        "segments": segments,
        "segment": segment,
        "first_step": skipped,
        "end_step": max(reading, skipped),
    }
    divisors = {}
    for side, grain in (("source", strip.source_grain), ("target", strip.target_grain)):
        for name, axis in (("depth", depth), ("rows", rows), ("columns", columns)):
            scalars[f"{side}_{name}"] = getattr(axis, f"{side}_size")
        for name, axis in (("batch", batch), ("channel", channel), ("depth", depth), ("row", rows)):
            pitch = getattr(axis, f"{side}_pitch") * (shape.channels if axis is channel else 1)
            scalars[f"{side}_{name}_pitch"] = pitch
            divisors[f"{side}_{name}_pitch"] = shape.channels if strip.channels_last else grain
    return Cut(strip, scalars, divisors)


def _axes(problem: Problem, layout: Layout) -> tuple[Axis, Axis, Axis, Axis, Axis]:
    """The dimensions that play batch, channel, depth, rows and columns."""
    geometry, transposed = problem.geometry, problem.direction == "grad_input"
    source, target = geometry.input, geometry.output
    if transposed:
        source, target = target, source
    batch, channel, *spatial = (
        Axis(*fields, transposed=transposed)
        for fields in zip(
            source,
            target,
            packed_strides(source, layout),
            packed_strides(target, layout),
            (1, 1, *geometry.filter),
            (1, 1, *geometry.stride),
            (1, 1, *geometry.dilation),
            (0, 0, *geometry.padding),
            strict=True,
        )
    )
    none = Axis(transposed=transposed)
    if len(spatial) == 3:
        return batch, channel, spatial[0], spatial[1], spatial[2]
    # Rows share what they read only if their taps are close. Otherwise a thread walks the batch.
    if len(spatial) == 2:
        if spatial[0].dilation <= 2:
            return batch, channel, none, spatial[0], spatial[1]
        return none, channel, spatial[0], batch, spatial[1]
    if layout == "nhwc" and spatial[0].dilation == 1:
        return batch, channel, none, spatial[0], none
    return none, channel, none, batch, spatial[0]


def _strip(
    depth: Axis, rows: Axis, columns: Axis, layout: Layout, shape: Shape, dtype: torch.dtype
) -> Strip:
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
    source_columns, target_columns = (periods * n for n in columns.period)
    source_grain = divisor(columns.source_size, source_columns, most=8)
    target_grain = divisor(columns.target_size, target_columns, most=8)
    vector = 1 if layout == "nhwc" else ALIGNMENT // dtype.itemsize
    longest = vector if shape.coalesce else min(vector, source_grain)
    # Lone 16-bit elements cost extra instructions, so whole words are loaded where they can be.
    shortest = min(4 // dtype.itemsize, vector, source_grain)
    source_runs = _runs(columns.sources(target_columns), shortest, longest)
    target_runs = _runs(list(range(target_columns)), 1, divisor(target_columns, most=vector))
    loaded = [first + i for first, length in source_runs for i in range(length)]
    width = shape.channels
    column_terms = tuple(
        tuple((loaded.index(n) * width + i, tap * width + i) for n, tap in columns.reads(t))
        for t in range(target_columns)
        for i in range(width)
    )

    taps = depth.taps * rows.taps * columns.taps
    in_flight = shape.ahead * depth.taps * source_rows * len(loaded) * dtype.itemsize / 4
    registers = shape.channels * (taps + len(row_terms) * target_columns + in_flight)
    products = shape.channels * shape.ahead * taps * periods
    if registers > _MOST_REGISTERS or products > _MOST_PRODUCTS:
        raise Refusal("its filter is too large for a thread's registers")
    return Strip(
        threads=32 * shape.warps,
        channels=shape.channels,
        channels_last=layout == "nhwc",
        bfloat16=dtype == torch.bfloat16,
        ahead=shape.ahead,
        taps=taps,
        padded_taps=1 << (taps - 1).bit_length(),
        coalesce_taps=shape.coalesce and layout == "nhwc",
        depth_taps=depth.taps,
        depth_stride=depth.stride,
        depth_dilation=depth.dilation,
        depth_padding=depth.padding,
        transposed=depth.transposed,
        row_taps=rows.taps,
        source_rows=source_rows,
        target_rows=target_rows,
        first_row=first_row,
        lag=lag,
        row_terms=row_terms,
        column_taps=columns.taps,
        column_pitch=columns.source_pitch,
        source_columns=source_columns,
        target_columns=target_columns,
        source_runs=source_runs,
        target_runs=target_runs,
        source_grain=source_grain,
        target_grain=target_grain,
        column_terms=column_terms,
    )


def _runs(columns: list[int], shortest: int, longest: int) -> tuple[tuple[int, int], ...]:
    """The shortest aligned vectors, one in every `longest` columns, that cover sorted `columns`."""
    runs = []
    for block in dict.fromkeys(column // longest for column in columns):
        inside = [column for column in columns if column // longest == block]
        length = max(1 << (inside[0] ^ inside[-1]).bit_length(), shortest)
        runs.append((inside[0] // length * length, length))
    return tuple(runs)


def _segment(steps: int, wanted: float, strip: Strip) -> int:
    """How many steps a thread completes, to make about `wanted` segments.

    Every segment repeats `lag` steps of its neighbour, so none is much shorter than that.
    """
    segments = max(min(round(wanted), steps // max(strip.lag, 2)), 1)
    segment = -(-steps // segments)
    return segment if segments == 1 else segment + -(segment + strip.lag) % strip.ahead
