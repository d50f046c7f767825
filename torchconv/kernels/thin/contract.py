"""From the wide tensor to the thin one, reading the wide tensor once.

That is the forward pass of a layer with few outputs, and the input gradient of one with few
inputs. A block walks down a strip of the wide tensor's columns. It multiplies each row by all of a
filter row's taps at once, into one accumulator for each thin row that is still open. When a thin
row is complete, its taps are shifted along the row and added. Taps along the depth lengthen the
product, so they read the wide tensor again, from L2. Reading the wide tensor bounds it.

The gaps that a stride or a dilation leaves among a filter's rows and planes are zero weights. A NaN
or an infinity in the wide tensor therefore also reaches the thin rows in those gaps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import launch
from torchconv.kernels.common import routines
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.products import operand, product, rounded
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.thin.layer import Layer
from torchconv.problem import Problem, Routine


@dataclass(frozen=True)
class Strip:
    """How a block's work is laid out. A phase is a thin coordinate, padded, modulo the stride."""

    planes: int  # wide planes that reach one thin plane
    open_rows: int  # wide rows that reach one thin row
    slots: int  # that, rounded up to a power of 2
    terms: int  # wide columns that reach one thin column, likewise
    lines: int  # pairs of a row phase and a thin channel, likewise
    phases: int  # of columns, likewise
    products: int  # an accumulator's columns: the taps of a filter row, for each line
    chunk: int  # wide channels in one product
    chunks: int
    shares: int  # blocks that take the same strip, each with `lines` of its own


@triton.jit
def _keep(sums: tl.tensor, KEPT: tl.constexpr) -> tl.tensor:
    """Zeroes the spare slots, where an infinite input times a zero weight has left NaN."""
    return tl.where(tl.arange(0, sums.shape[2]) < KEPT, sums, 0.0)


@triton.jit
def _advance(sums: tl.tensor, KEPT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Takes the first entry off the last axis, and moves up the next KEPT, with zeros behind."""
    if sums.shape[2] == 1:
        first, rest = sums.reshape(sums.shape[0], sums.shape[1]), tl.zeros_like(sums)
    else:
        even, odd = sums.reshape(sums.shape[0], sums.shape[1], sums.shape[2] // 2, 2).split()
        first, even = _advance(even, KEPT // 2)
        rest = tl.join(_keep(odd, (KEPT + 1) // 2), even).reshape(sums.shape)
    return first, rest


@triton.jit
def _weights(
    first_line: tl.tensor,
    weight: tl.tensor,
    phase_z: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    FORM: tl.constexpr,
) -> tuple:
    """For each plane and chunk, the taps that lead from a wide row to the open thin rows."""
    column = tl.arange(0, S.slots * S.products)[:, None]
    ahead, column = column // S.products, column % S.products
    line, tap_x = column // F.size[2], column % F.size[2]
    if S.shares > 1:
        line = tl.where(line < S.lines, first_line + line, F.stride[1] * F.thin)
    reach = ahead * F.stride[1] + line // F.thin
    exists = (line < F.stride[1] * F.thin) & (reach % F.dilation[1] == 0) & (reach < F.extent[1])
    weight += F.weight_start + line % F.thin * F.weight_strides[1]
    weight += reach // F.dilation[1] * F.weight_strides[3] + tap_x * F.weight_strides[4]
    found = ()  # type: tuple
    for plane in tl.static_range(tl.constexpr(S.planes)):
        tap_z = phase_z + plane * F.stride[0]
        for chunk in tl.static_range(tl.constexpr(S.chunks)):
            channel = chunk * S.chunk + tl.arange(0, S.chunk)[None, :]
            pointer = weight + (channel * F.weight_strides[0] + tap_z * F.weight_strides[2])
            mask = exists & (channel < F.wide) & (tap_z < F.size[0])
            found += (operand(rounded(tl.load(pointer, mask, 0.0), FORM).T, FORM),)
    return found


@triton.jit
def _contract(
    wide: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    thin: tl.tensor,
    size: tl.tuple,
    strides: tl.tuple,
    padding: tl.tuple,
    wide_z: tl.tensor,
    wide_y: tl.tensor,
    wide_x: tl.tensor,
    steps: tl.tuple,
    strips: tl.tensor,
    strip_pitch: tl.tensor,
    halo: tl.tensor,
    bands: tl.tensor,
    band_pitch: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    FORM: tl.constexpr,
    BLOCK: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    size_z, size_y, size_x = size
    stride_n, stride_c, stride_z, stride_y, stride_x = strides
    pad_z, pad_y, pad_x = padding
    step_n, step_c, step_z, step_y = steps
    block, first_line = tl.program_id(0), 0
    if S.shares > 1:
        block, first_line = block // S.shares, block % S.shares * S.lines
    strip, block = block % strips, block // strips
    z, block = block % size_z, block // size_z
    band, sample = block % bands, block // bands

    weights = _weights(first_line, weight, (z + pad_z) % F.stride[0], F, S, FORM)
    KEPT: tl.constexpr = S.open_rows - 1
    SLOTS: tl.constexpr = S.slots
    PRODUCTS: tl.constexpr = S.products
    sums = tl.zeros((BLOCK, SLOTS * PRODUCTS), tl.float32)

    # The strip's results: `place` counts strides along the row, from the strip's first column.
    left = strip * strip_pitch
    slot = tl.arange(0, S.lines * S.phases * BLOCK)
    line, phase, place = slot // (S.phases * BLOCK), slot // BLOCK % S.phases, slot % BLOCK
    own_line = line
    if S.shares > 1:
        line += first_line
    # A lone strip needs no halo, so it starts at the first result.
    place += tl.where(strips == 1, pad_x // F.stride[2], 0)
    x = (left + place) * F.stride[2] + phase - pad_x
    owned = (line < F.stride[1] * F.thin) & (phase < F.stride[2]) & (x >= 0) & (x < size_x)
    owned &= ((strip == 0) | (place >= halo)) & ((strips == 1) | (place < halo + strip_pitch))
    target = sample * stride_n + line % F.thin * stride_c + z * stride_z + x * stride_x
    if bias is not None:
        bias = tl.load(bias + line % F.thin).to(tl.float32)

    term = tl.arange(0, S.terms)[:, None]
    tap, origin = phase + term * F.stride[2], place - term * F.dilation[2]
    counts = owned & (tap < F.size[2]) & (origin >= 0) & (origin < BLOCK)
    lookup = tl.where(counts, (own_line * F.size[2] + tap) * BLOCK + origin, 0).ravel()

    column = left + tl.arange(0, BLOCK)[:, None]
    channel = tl.arange(0, S.chunk)[None, :]
    if F.channels_last:
        offset = sample * step_n + column * F.wide + channel
    else:
        offset = sample * step_n + channel * step_c + column
    top = first_row + band * band_pitch
    for row in range(top - (S.open_rows - 1), tl.minimum(top + band_pitch, end_row)):
        for plane in tl.static_range(tl.constexpr(S.planes)):
            depth = (z + pad_z) // F.stride[0] - plane * F.dilation[0]
            inside = (depth >= 0) & (depth < wide_z) & (row >= 0) & (row < wide_y)
            for chunk in tl.static_range(tl.constexpr(S.chunks)):
                skipped = chunk * S.chunk * (1 if F.channels_last else step_c)
                pointer = wide + (offset + (depth * step_z + row * step_y + skipped))
                mask = inside & (column < wide_x) & (chunk * S.chunk + channel < F.wide)
                tile = rounded(tl.load(pointer, mask, 0.0), FORM)
                sums = product(tile, weights[plane * S.chunks + chunk], sums)
        complete, sums = _advance(sums.reshape(BLOCK, SLOTS, PRODUCTS).permute(0, 2, 1), KEPT)
        sums = sums.permute(0, 2, 1).reshape(BLOCK, SLOTS * PRODUCTS)

        terms = tl.gather(complete.T.ravel(), lookup, 0).reshape(counts.shape)
        result = tl.sum(tl.where(counts, terms, 0.0), 0)
        y = row * F.stride[1] + line // F.thin - pad_y
        stored = owned & (row >= top) & (y >= 0) & (y < size_y)
        deliver(result, bias, residual, thin, target + y * stride_y, stored, EPILOGUE)


class Tiling(NamedTuple):
    strip: Strip
    columns: int
    warps: int
    blocks: int  # for each multiprocessor
    stages: int


def describe(layer: Layer, most_lines: int | None = None, most_chunk: int = 128) -> Strip:
    filter = layer.filter
    if any(s > 1 and d > 1 for s, d in zip(filter.stride, filter.dilation, strict=True)):
        raise Refusal("it takes a stride or a dilation along an axis, but not both")
    open_rows = cdiv(filter.extent[1], filter.stride[1])
    every_line = filter.stride[1] * filter.thin
    lines = min(every_line, most_lines or every_line)
    chunk = max(launch.divisor(cdiv(filter.wide, 16) * 16, most=most_chunk), 16)
    return Strip(
        planes=cdiv(filter.size[0], filter.stride[0]),
        open_rows=open_rows,
        slots=next_power_of_2(open_rows),
        terms=next_power_of_2(cdiv(filter.size[2], filter.stride[2])),
        lines=next_power_of_2(lines),
        phases=next_power_of_2(filter.stride[2]),
        products=max(next_power_of_2(lines * filter.size[2]), 8 if open_rows > 1 else 16),
        chunk=chunk,
        chunks=cdiv(filter.wide, chunk),
        shares=cdiv(every_line, lines),
    )


def _band(rows: int, open_rows: int, strips: int, resident: int) -> int:
    """How many rows a block should finish, so that the last wave of blocks ends soonest."""

    def duration(band: int) -> int:
        waves = cdiv(strips * cdiv(rows, band), resident)
        # A block starts above its band, and loading its weights takes as long as a few rows.
        return waves * (band + open_rows + 4)

    counts = (max(waves * resident // strips, 1) for waves in range(1, 5))
    return min((cdiv(rows, count) for count in counts), key=duration)


def prepare(layer: Layer, problem: Problem, tiling: Tiling) -> tuple[Routine, int]:
    """A routine, and the bytes that it allocates."""
    filter, strip = layer.filter, tiling.strip
    batch, size, strides, wide = layer.batch, layer.thin_size, layer.thin_strides, layer.wide_size
    position = filter.wide if filter.channels_last else 1
    steps = (
        filter.wide * layer.positions,
        0 if filter.channels_last else layer.positions,
        position * math.prod(wide[1:]),
        position * wide[2],
    )
    if problem.geometry.rank == 1:
        # The samples serve as rows, so that a block has something to walk down.
        size, wide, batch = (1, batch, size[2]), (1, batch, wide[2]), 1
        strides, steps = (0, strides[1], 0, strides[0], strides[4]), (0, steps[1], 0, steps[0])

    def reached(axis: int) -> tuple[int, int]:
        """The range of strides along an axis in which the thin tensor lies."""
        padding, stride = layer.padding[axis], filter.stride[axis]
        return padding // stride, (size[axis] - 1 + padding) // stride + 1

    alignment = 1 if filter.channels_last else launch.divisor(wide[2], most=8)
    halo = (filter.extent[2] - 1) // filter.stride[2]
    pitch = (tiling.columns - halo) // alignment * alignment
    first, end = reached(2)
    if pitch < tiling.columns // 2 or min(layer.padding) < 0:
        raise Refusal("its filter or its padding is too wide")
    strips = 1 if max(wide[2], end - first) <= tiling.columns else max(cdiv(end - halo, pitch), 2)

    first, end = reached(1)
    resident = layer.gpu.multiprocessors * tiling.blocks
    band = _band(end - first, strip.open_rows, batch * size[0] * strips * strip.shares, resident)
    bands = cdiv(end - first, band)

    divisors = {"steps": launch.divisor(filter.wide, most=8)}
    if not filter.channels_last:
        divisors = dict.fromkeys(("steps", "wide_x", "strip_pitch"), alignment)
    routine = routines.prepare(
        _contract,
        problem,
        [batch * bands * size[0] * strips * strip.shares],
        {
            "size": size,
            "strides": strides,
            "padding": layer.padding,
            "wide_z": wide[0],
            "wide_y": wide[1],
            "wide_x": wide[2],
            "steps": steps,
            "strips": strips,
            "strip_pitch": pitch,
            "halo": halo,
            "bands": bands,
            "band_pitch": band,
            "first_row": first,
            "end_row": end,
        },
        {"F": filter, "S": strip, "FORM": layer.form, "BLOCK": tiling.columns},
        divisors=divisors,
        warps=tiling.warps,
        stages=tiling.stages,
    )
    return routine, 0
