"""Turns Winograd's products into the result, and judges it. Memory bounds it.

The transform's rounding errors are in proportion to what went into the products, which `pack` has
measured for each row. A direct sum in bfloat16 has errors in proportion to the result. So where
terms cancel, or an outlier lies beside a position, the transform is the less precise.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from torchconv.jit import launch, target
from torchconv.kernels.common.epilogue import Epilogue
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense import repair, tilings
from torchconv.kernels.dense.rows import (
    Rows,
    by_value,
    locate,
    position,
    transformed,
    under_filter,
    weighted_squares,
    write,
)
from torchconv.kernels.dense.scales import inverse
from torchconv.kernels.dense.tiles import SHRINK
from torchconv.kernels.dense.winograd import Transform
from torchconv.problem import Operand, Problem

# The variance of a rounding to bfloat16, in those of a rounding to float16.
_BFLOAT16 = 64
# What the transform may add to that. The error of a tile's average position is then 1.7 times a
# direct sum's, and that of its worst 4 times.
TILE_NOISE = tl.constexpr(2.0 * _BFLOAT16)
_POSITION_NOISE = tl.constexpr(15.0 * _BFLOAT16)
_LEAST_PRODUCT = 2.0**-14  # float16's smallest with all its bits
_BLOCKS = 2  # that a multiprocessor holds


@triton.jit
def _finish(
    products: tl.tensor,
    energy: tl.tensor,
    scales: tl.tensor,
    sample_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    marks: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    terms: tl.tensor,
    segments: tl.tuple,
    stored: tl.tensor,
    reach: tl.tuple,
    by_depth: tl.tuple,
    by_height: tl.tuple,
    by_width: tl.tuple,
    size: tl.tuple,
    top: tl.tensor,
    marked: tl.tensor,
    marks_apart: tl.tensor,
    WINDOW: tl.constexpr,
    BACK: tl.constexpr,
    PRODUCTS: tl.constexpr,
    GAINS: tl.constexpr,
    LEAST: tl.constexpr,
    FILTER: tl.constexpr,
    PLANAR: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    count, length, apart = segments
    down, across = tl.cdiv(length, ROWS), tl.cdiv(outputs, marked)
    line, block = tl.program_id(0) // across, tl.program_id(0) % across
    at, segment = line % down * ROWS + tl.arange(0, ROWS), line // down
    row = segment * apart + at
    sample, d, h, w = locate(row, by_depth, by_height, by_width)
    h, w = top + h * WINDOW[0], w * WINDOW[1]
    place, inside = position(d, h, w, size)
    inside &= at < length
    places, allowed = (), tl.zeros((ROWS,), tl.float32)  # type: tuple, tl.tensor
    for one in tl.static_range(WINDOW[0] * WINDOW[1]):
        counts = inside & (h + one // WINDOW[1] < size[1]) & (w + one % WINDOW[1] < size[2])
        places += ((place + one // WINDOW[1] * size[2] + one % WINDOW[1], counts),)
        allowed += tl.where(counts, TILE_NOISE, 0.0)
    used = under_filter(energy, row, rows, reach, FILTER)
    # Both factors of each term have been rounded, and so may each product have been.
    rounded = (used / terms * (2 * SHRINK * SHRINK))[:, None]
    sample_unscale = inverse(tl.load(sample_scales + sample, inside, 1.0))[:, None]

    spare = tl.zeros((ROWS,), tl.float32)
    # Three stages of float32 products are more than most GPUs' shared memory holds.
    STAGES: tl.constexpr = 3 if products.dtype.element_ty == tl.float16 else 2
    last = tl.minimum((block + 1) * marked, outputs)
    for first in tl.range(block * marked, last, CHANNELS, num_stages=STAGES):
        channel = first + tl.arange(0, CHANNELS)
        exists = channel < outputs
        unscale = inverse(tl.load(scales + channel, exists, 1.0))[None, :] * (1 / SHRINK)
        norm = tl.load(scales + outputs + channel, exists, 0.0)[None, :]
        pointer = products + (segment * stored + at)[:, None] * outputs + channel[None, :]
        tiles = ()  # type: tuple
        for _ in tl.static_range(PRODUCTS):
            tiles += (tl.load(pointer, exists[None, :], 0.0).to(tl.float32),)
            pointer += count * stored * outputs
        squares = weighted_squares(tiles, GAINS)
        noise = rounded * (norm * norm)
        if products.dtype.element_ty == tl.float16:
            noise += squares
        in_range = (squares >= tl.where(norm == 0, 0.0, LEAST)) & (squares < float("inf"))
        noise = tl.sum(tl.where(in_range, noise, float("inf")), 1)
        values = transformed(tiles, 1.0, BACK, len(places))
        total, most = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
        for one in tl.static_range(len(values)):
            value, counts = values[one], places[one][1]
            root = tl.where(counts, tl.rsqrt(tl.sum(value * value, 1)), 0.0)
            total, most = total + root * root, tl.maximum(most, root)
            value = value * unscale * sample_unscale
            where = sample, places[one][0], counts
            write(value, bias, residual, result, *where, channel, outputs, size, PLANAR, EPILOGUE)
        own = allowed - noise * total
        own = tl.where(noise * most * most <= _POSITION_NOISE, own, -float("inf"))
        # Under a filter that meets only zeros, the products are zeros too, and rightly so.
        spare += tl.where(inside & (used != 0) & (noise != 0), own, 0.0)

    doubts = tl.where(tl.sum(spare) < 0, repair.ENOUGH, 0)
    for one in tl.static_range(len(places)):
        repair.mark(marks, block * marks_apart, sample, *places[one], size, doubts)


def marked(problem: Problem, rows: Rows, transform: Transform) -> int:
    """The channels of a block: all, unless there would be too few blocks to fill the GPU."""
    tile, (count, length, _) = _tile(problem, transform), rows.segments
    wanted = _BLOCKS * target.of(problem.device).multiprocessors
    width = max(tile.channels, 64)
    parts = cdiv(wanted, count * cdiv(length, tile.rows))
    return cdiv(rows.sweep.outputs, parts * width) * width


def _tile(problem: Problem, transform: Transform) -> tilings.Copy:
    planar = "nhwc" not in problem.result.layouts
    return tilings.of_copies(problem.result.shape[1], planar, transform.steps, packs=False)


def prepare(
    problem: Problem, rows: Rows, transform: Transform, products: Operand, marked: int
) -> Callable[..., None]:
    """Takes the tensors of `_finish`, whose `scales` are the weight's."""
    sweep, planar = rows.sweep, "nhwc" not in problem.result.layouts
    tile, gains = _tile(problem, transform), transform.result.gains
    count, length, _ = rows.segments
    scalars: dict[str, Any] = {"rows": rows.total, "outputs": sweep.outputs}
    scalars |= {"terms": float(sweep.inputs * math.prod(rows.filter))}
    scalars |= {"segments": rows.segments, "stored": products.shape[2], "reach": rows.reach}
    scalars |= {**rows.divisors, "size": sweep.target, "top": rows.top}
    scalars |= {"marked": marked, "marks_apart": repair.marks_for(rows, marked).shape[1]}
    return launch.prepare(
        _finish,
        problem.device,
        (count * cdiv(length, tile.rows) * cdiv(sweep.outputs, marked),),
        {"products": products.dtype}
        | dict.fromkeys(("energy", "scales", "sample_scales"), torch.float32)
        | {name: (t := getattr(problem, name)) and t.dtype for name in ("bias", "residual")}
        | {"marks": torch.int8, "result": problem.result.dtype},
        scalars,
        {"WINDOW": transform.steps, "BACK": transform.result.back, "GAINS": by_value(gains)}
        | {"PRODUCTS": transform.products}
        | {"LEAST": sum(gains) * _LEAST_PRODUCT**2, "FILTER": rows.filter, "PLANAR": planar}
        | {"EPILOGUE": Epilogue(*problem.activation), **tile.constants},
        divisors={"outputs": 8, "marked": 64},
        warps=tile.warps,
    )
