"""Copies the blocks of a packed NCHW tensor into folded rows, and those into blocks of a result.

Sums inside a float32 transform could overflow, and products of small spectra underflow. So each row
is scaled by a power of two of its own, which the result gets back. Memory bandwidth bounds all
three kernels.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchconv.errors import Refusal
from torchconv.jit import launch
from torchconv.kernels.common.arithmetic import divide, reciprocal, within
from torchconv.kernels.common.epilogue import Epilogue, deliver
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.fft.folding import fold, unfold
from torchconv.kernels.fft.rows import Rows
from torchconv.problem import Operand, Problem, packed_strides

_TILE, _THREADS = 2048, 128  # A block takes so many values, or more if its threads need them.
# A row's largest magnitude is found in at most so many parts, and all rows' in about so many.
_MOST_PARTS, _ALL_PARTS = 256, 4096


@dataclass(frozen=True)
class Form:
    """The part of `Rows` that a kernel is compiled for."""

    rank: int
    radix: int
    reversed: bool
    last_step: int
    middle_step: int = 1
    first_step: int = 1


@triton.jit
def power_of_2(exponent: tl.tensor) -> tl.tensor:
    """For exponents up to 127. Those below -126 give 0."""
    return (tl.maximum(exponent + 127, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _along(
    walk: tl.tuple,
    axis: tl.tuple,
    STEP: tl.constexpr,
    REVERSED: tl.constexpr,
    IS_OUTERMOST: tl.constexpr,
) -> tl.tuple:
    """Takes an axis out of a row's number and of the places in it, and adds it to their offsets."""
    row, place, offset, inside = walk
    size, stride, start, hop, extent, blocks, length, magic, shift = axis
    at = place
    if not IS_OUTERMOST:
        place, at = divide(place, (length, magic, shift))
    index = start + row % blocks * hop + at
    inside = inside & (at < extent) & (index % STEP == 0) & within(index // STEP, size)
    index //= STEP
    if REVERSED:
        index = size - 1 - index
    return row // blocks, place, offset + index * stride, inside


@triton.jit
def _locate(
    row: tl.tensor,
    point: tl.tensor,
    width: tl.tuple,
    outer: tl.tuple,
    axes: tl.tuple,
    FORM: tl.constexpr,
) -> tl.tuple:
    """A row's channel, each value's index in the tensor, and whether it has one.

    A line of these holds the values that are folded into one point.
    """
    first_sample, first_channel, channels, all_channels, plane = outer
    channel = first_channel + row % channels
    line, column = divide(point, width)
    at = column + tl.arange(0, 2 * FORM.radix)[None, :] * width[0]
    walk = row // channels, at, tl.zeros_like(at), at >= 0
    walk = _along(walk, axes[0], FORM.last_step, FORM.reversed, True)
    if FORM.rank > 1:
        walk = walk[0], line, walk[2], walk[3]
        walk = _along(walk, axes[1], FORM.middle_step, FORM.reversed, FORM.rank == 2)
    if FORM.rank > 2:
        walk = _along(walk, axes[2], FORM.first_step, FORM.reversed, True)
    sample, _, offset, inside = walk
    origin = ((first_sample + sample).to(tl.int64) * all_channels + channel) * plane
    # This spreads the threads along the first axis. No alignment is known, so they make no vectors.
    return channel, tl.max_contiguous(origin + offset, (2, 1)), inside


@triton.jit
def _share(point: tl.tensor, width: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    return divide(point, width)[1].to(dtype) / width[0]


@triton.jit
def _parts(
    rows: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    points: tl.tensor,
    RADIX: tl.constexpr,
) -> tl.tuple:
    """The addresses of real and imaginary parts in each of a row's complex rows, and their mask."""
    start = rows + row.to(tl.int64) * points * (2 * RADIX)
    return start + tl.arange(0, RADIX)[None, :] * points * 2 + part, part // 2 < points


@triton.jit
def _find_peaks(
    source: tl.tensor,
    peaks: tl.tensor,
    parts: tl.tensor,
    points: tl.tensor,
    width: tl.tuple,
    outer: tl.tuple,
    last: tl.tuple,
    middle: tl.tuple,
    first: tl.tuple,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Magnitudes are compared by their bits, among which NaN and infinity are merely large."""
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    peak = tl.zeros([TILE], tl.int32)
    for start in range(part * TILE, points, parts * TILE):
        point = start + tl.arange(0, TILE)[:, None]
        _, index, inside = _locate(row, point, width, outer, (last, middle, first), FORM)
        x = tl.load(source + index, inside, 0).to(tl.float32)
        peak = tl.maximum(peak, tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
    tl.store(peaks + tl.program_id(0), tl.max(peak))


@triton.jit
def _gather(
    source: tl.tensor,
    peaks: tl.tensor,
    rows: tl.tensor,
    exponents: tl.tensor,
    parts: tl.tensor,
    points: tl.tensor,
    width: tl.tuple,
    outer: tl.tuple,
    last: tl.tuple,
    middle: tl.tuple,
    first: tl.tuple,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    MOST_PARTS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(points, TILE)
    row, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    point = tile * TILE + tl.arange(0, TILE)[:, None]
    _, index, inside = _locate(row, point, width, outer, (last, middle, first), FORM)
    dtype: tl.constexpr = rows.dtype.element_ty
    x = tl.load(source + index, inside, 0).to(tl.float32)
    if peaks is not None:
        every = tl.arange(0, MOST_PARTS)
        peak = tl.max(tl.load(peaks + row * parts + every, every < parts, 0))
        exponent = tl.minimum(tl.maximum((peak >> 23) - 127, -126), 126)
        tl.store(exponents + row, exponent, tile == 0)
        x *= power_of_2(-exponent)
    re, im = fold(x.to(dtype), _share(point, width, dtype), FORM.radix)
    part = tile * 2 * TILE + tl.arange(0, 2 * TILE)[:, None]
    addresses, exists = _parts(rows, row, part, points, FORM.radix)
    tl.store(addresses, tl.join(re, im).permute(0, 2, 1).reshape(addresses.shape), exists)


@triton.jit
def _scatter(
    rows: tl.tensor,
    exponents: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    points: tl.tensor,
    width: tl.tuple,
    outer: tl.tuple,
    last: tl.tuple,
    middle: tl.tuple,
    first: tl.tuple,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    tiles = tl.cdiv(points, TILE)
    row, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    point = tile * TILE + tl.arange(0, TILE)[:, None]
    part = tile * 2 * TILE + tl.arange(0, 2 * TILE)[:, None]
    addresses, exists = _parts(rows, row, part, points, FORM.radix)
    dtype: tl.constexpr = rows.dtype.element_ty
    folded = tl.split(tl.load(addresses, exists, 0).reshape(TILE, 2, FORM.radix).permute(0, 2, 1))
    # Neither the transforms nor `unfold` have divided by their sizes.
    norm = 1 / tl.cast(points * FORM.radix, dtype)
    total = (unfold(folded, _share(point, width, dtype), FORM.radix) * norm).to(tl.float32)
    if exponents is not None:
        # It is the sum of two, so one float may not hold its power.
        exponent = tl.load(exponents + row)
        total = total * power_of_2(exponent >> 1) * power_of_2(exponent - (exponent >> 1))
    channel, index, inside = _locate(row, point, width, outer, (last, middle, first), FORM)
    if bias is not None:
        bias = tl.load(bias + channel)
    deliver(total, bias, residual, result, index, inside & (point < points), EPILOGUE)


def prepare_gather(
    device: torch.device, rows: Rows, source: torch.dtype, dtype: torch.dtype, scaled: bool
) -> Callable[[Tensor, Tensor, Tensor | None], None]:
    """A function of (source, rows, their exponents). It has exponents only if it is `scaled`."""
    scalars, constants = _described(rows)
    tiles = cdiv(scalars["points"], constants["TILE"])
    parts = min(tiles, _MOST_PARTS, cdiv(_ALL_PARTS, rows.number))
    scalars, integers = {"parts": parts, **scalars}, torch.int32 if scaled else None
    gather = launch.prepare(
        _gather,
        device,
        [rows.number * tiles],
        {"source": source, "peaks": integers, "rows": dtype, "exponents": integers},
        scalars,
        {**constants, "MOST_PARTS": _MOST_PARTS},
    )
    if not scaled:
        return lambda source, target, _: gather(source, None, target, None)
    tensors = {"source": source, "peaks": torch.int32}
    measure = launch.prepare(
        _find_peaks, device, [rows.number * parts], tensors, scalars, constants
    )
    empty = Operand.packed((rows.number * parts,), "nchw", torch.int32).empty

    def run(source: Tensor, target: Tensor, exponents: Tensor | None) -> None:
        peaks = empty(device)
        measure(source, peaks)
        gather(source, peaks, target, exponents)

    return run


def prepare_scatter(
    problem: Problem, rows: Rows, dtype: torch.dtype, scaled: bool
) -> Callable[..., None]:
    """A function of (rows, their exponents, bias, residual, result)."""
    scalars, constants = _described(rows)
    tiles = cdiv(scalars["points"], constants["TILE"])
    ends = {"bias": problem.bias, "residual": problem.residual, "result": problem.result}
    return launch.prepare(
        _scatter,
        problem.device,
        [rows.number * tiles],
        {"rows": dtype, "exponents": torch.int32 if scaled else None}
        | {name: operand and operand.dtype for name, operand in ends.items()},
        scalars,
        {**constants, "EPILOGUE": Epilogue(*problem.activation)},
    )


def _described(rows: Rows) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scalars and the constants that the kernels share. Axes go from the last to the first."""
    _, plane, *strides = packed_strides(rows.shape, "nchw")
    reach = max(abs(one.start) + one.blocks * one.hop + one.length for one in rows.axes)
    if max(plane, reach, math.prod(rows.lengths), rows.number * rows.radix) > 2**30:
        raise Refusal("its indexes within a channel have 32 bits")
    axes = [
        (one.size, stride, one.start, one.hop, one.extent, one.blocks, *reciprocal(one.length))
        for one, stride in zip(rows.axes[::-1], strides[::-1], strict=True)
    ]
    outer = rows.samples.start, rows.channels.start, len(rows.channels), rows.shape[1], plane
    scalars: dict[str, Any] = {
        "points": math.prod(rows.folded),
        "width": reciprocal(rows.folded[-1]),
    }
    scalars["outer"] = outer
    scalars |= zip(("last", "middle", "first"), [*axes, (0,), (0,)], strict=False)
    form = Form(len(axes), rows.radix, rows.reversed, *(axis.step for axis in reversed(rows.axes)))
    return scalars, {"FORM": form, "TILE": max(_TILE // (2 * rows.radix), _THREADS)}
