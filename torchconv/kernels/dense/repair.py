"""Computes those tiles of a result directly that the fast way may have harmed.

Whatever writes the result leaves a mark for each position and block of channels: how many of its
values are in doubt. A few can be that small by chance. A tile with more, or with one that is not
finite, is computed again from the caller's tensors. Mostly there is none, and the blocks only read
the marks.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch, target
from torchconv.kernels.common import products
from torchconv.kernels.common.epilogue import Epilogue
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense.pack import weight_tile
from torchconv.kernels.dense.rows import Rows, by_axes, locate, position, read, under_filter, write
from torchconv.problem import Operand, Problem

# Half of a tile's positions or channels, so that one whole position or channel is enough. Where
# fewer of them count, as at a tensor's end or beside zeros, half of those are enough too.
ENOUGH = tl.constexpr(32)
_TILE, _AT_ONCE = tl.constexpr(64), tl.constexpr(64)


@triton.jit
def doubts(value: tl.tensor, least: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """1 if it is too small, and NaN if it is not finite. Only one that `counts` can be too small:
    the others are zeros, and rightly so."""
    return tl.fma(value, 0.0, (tl.abs(value) < tl.where(counts, least, 0.0)).to(tl.float32))


@triton.jit
def counted(doubts: tl.tensor) -> tl.tensor:
    return tl.where(doubts < ENOUGH, doubts, ENOUGH).to(tl.int32)


@triton.jit
def is_half(doubts: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Whether there are any, and half as many as the values of one position or channel."""
    return (doubts > 0) & (2 * doubts >= values)


@triton.jit
def mark(
    marks: tl.tensor,
    block: tl.tensor,
    sample: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    size: tl.tuple,
    count: tl.tensor,
) -> None:
    index = block + sample * (size[0] * size[1] * size[2]) + place
    tl.store(marks + index, count, inside)


@triton.jit
def _repair(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    marks: tl.tensor,
    energy: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    marked: tl.tensor,
    marks_apart: tl.tensor,
    by_depth: tl.tuple,
    by_height: tl.tuple,
    by_width: tl.tuple,
    source_size: tl.tuple,
    size: tl.tuple,
    padding: tl.tuple,
    dilation: tl.tuple,
    rows: tl.tensor,
    pitch: tl.tuple,
    reach: tl.tuple,
    FILTER: tl.constexpr,
    MIRRORED: tl.constexpr,
    PLANAR_SOURCE: tl.constexpr,
    PLANAR: tl.constexpr,
    FORM: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2]
    across, blocks, at = tl.cdiv(outputs, _TILE), tl.num_programs(0), tl.arange(0, _TILE)
    tiles, chunks = tl.cdiv(positions, _TILE) * across, tl.cdiv(inputs, BLOCK_K)
    for first in range(tl.program_id(0), tiles, blocks * _AT_ONCE):
        some = first + tl.arange(0, _AT_ONCE)[:, None] * blocks
        start = some % across * _TILE // marked * marks_apart + some // across * _TILE
        held = tl.minimum(positions - some // across * _TILE, _TILE)
        # Past the last position there is garbage.
        seen = tl.where(at[None, :] < held, tl.load(marks + start + at[None, :], some < tiles), 0)
        if tl.max(is_half(tl.sum(seen.to(tl.int32), 1, keep_dims=True), held).to(tl.int32)):
            for tile in range(first, tl.minimum(first + blocks * _AT_ONCE, tiles), blocks):
                number, channel = tile // across * _TILE + at, tile % across * _TILE + at
                exists = number < positions
                count = tl.load(
                    marks + tile % across * _TILE // marked * marks_apart + number, exists, 0
                )
                sample, d, h, w = locate(number, by_depth, by_height, by_width)
                counts = exists
                if energy is not None:
                    row = ((sample * pitch[0] + d) * pitch[1] + h) * pitch[2] + w
                    counts &= under_filter(energy, row, rows, reach, FILTER) != 0
                if is_half(tl.sum(count.to(tl.int32) * counts), tl.sum(counts.to(tl.int32))):
                    total = tl.zeros((_TILE, _TILE), tl.float32)
                    for step in range(TAPS * chunks):
                        tap, input = step // chunks, step % chunks * BLOCK_K + tl.arange(0, BLOCK_K)
                        place, inside = tapped(d, h, w, tap, source_size, padding, dilation, FILTER)
                        inside &= exists
                        x = read(
                            source, sample, place, inside, input, inputs, source_size, PLANAR_SOURCE
                        )
                        y = weight_tile(
                            weight, channel, input, tap, outputs, inputs, TAPS, MIRRORED
                        )
                        total = directly(x, y.T, total, FORM)
                    own, _ = position(d, h, w, size)
                    write(
                        total,
                        bias,
                        residual,
                        result,
                        sample,
                        own,
                        exists,
                        channel,
                        outputs,
                        size,
                        PLANAR,
                        EPILOGUE,
                    )


@triton.jit
def tapped(
    d: tl.tensor,
    h: tl.tensor,
    w: tl.tensor,
    tap: tl.tensor,
    size: tl.tuple,
    padding: tl.tuple,
    dilation: tl.tuple,
    FILTER: tl.constexpr,
) -> tuple:
    """The `position` in the source that a tap reads for a result."""
    d += tap // (FILTER[1] * FILTER[2]) * dilation[0] - padding[0]
    h += tap // FILTER[2] % FILTER[1] * dilation[1] - padding[1]
    return position(d, h, w + tap % FILTER[2] * dilation[2] - padding[2], size)


@triton.jit
def directly(a: tl.tensor, b: tl.tensor, total: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    second = products.operand(products.rounded(b, FORM), FORM)
    return products.product(products.rounded(a, FORM), second, total)


def marks_for(rows: Rows, marked: int) -> Operand:
    """For blocks of `marked` channels: all, or a multiple of 64."""
    sweep = rows.sweep
    tiles = cdiv(sweep.batch * math.prod(sweep.target), _TILE.value)
    shape = (cdiv(sweep.outputs, marked), tiles * _TILE.value)
    return Operand.packed(shape, "nchw", torch.int8)


def prepare(
    problem: Problem, rows: Rows, marked: int, form: products.Form, with_energy: bool
) -> Callable[..., None]:
    """Takes the source, weight, bias, residual, marks, energy and result.

    The marks of a position count for nothing if the energy under its filter is 0.
    """
    sweep, apart = rows.sweep, marks_for(rows, marked).shape[1]
    positions = sweep.batch * math.prod(sweep.target)
    tiles = cdiv(positions, _TILE.value) * cdiv(sweep.outputs, _TILE.value)
    read = ("source", "weight", "bias", "residual")
    return launch.prepare(
        _repair,
        problem.device,
        (min(tiles, 2 * target.of(problem.device).multiprocessors),),
        {name: (operand := getattr(problem, name)) and operand.dtype for name in read}
        | {"marks": torch.int8, "energy": torch.float32 if with_energy else None}
        | {"result": problem.result.dtype},
        {"positions": positions, "inputs": sweep.inputs, "outputs": sweep.outputs, "marked": marked}
        | {"marks_apart": apart}
        | by_axes(sweep.target)
        | {"source_size": sweep.source, "size": sweep.target}
        | {"padding": sweep.padding, "dilation": sweep.dilation}
        | {"rows": rows.total, "pitch": rows.pitch, "reach": rows.reach},
        {"FILTER": sweep.filter, "MIRRORED": problem.direction == "grad_input"}
        | {"PLANAR_SOURCE": "nhwc" not in problem.source.layouts}
        | {"PLANAR": "nhwc" not in problem.result.layouts}
        | {"FORM": form, "EPILOGUE": Epilogue(*problem.activation)}
        | {"BLOCK_K": 128 // problem.dtype.itemsize},
        divisors={"inputs": 8, "outputs": 8, "marks_apart": 16},
        stages=3,
    )
