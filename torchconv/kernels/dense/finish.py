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

from torchconv.jit import launch
from torchconv.kernels.common.epilogue import Epilogue
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense import repair, tilings
from torchconv.kernels.dense.rows import (
    Rows,
    locate,
    mixed,
    position,
    under_filter,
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
    MATRIX: tl.constexpr,
    GAINS: tl.constexpr,
    LEAST: tl.constexpr,
    FILTER: tl.constexpr,
    PLANAR: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    STEP: tl.constexpr = len(MATRIX)
    count, length, apart = segments
    down = tl.cdiv(length, ROWS)
    at, segment = tl.program_id(0) % down * ROWS + tl.arange(0, ROWS), tl.program_id(0) // down
    row = segment * apart + at
    sample, d, h, w = locate(row, by_depth, by_height, by_width)
    h = top + h * STEP
    place, inside = position(d, h, w, size)
    inside &= at < length
    used = under_filter(energy, row, rows, reach, FILTER)
    # Both factors of each term have been rounded, and so may each product have been.
    rounded = (used / terms * (2 * SHRINK * SHRINK))[:, None]
    sample_unscale = inverse(tl.load(sample_scales + sample, inside, 1.0))[:, None]

    spare = tl.zeros((ROWS,), tl.float32)
    # Three stages of float32 products are more than most GPUs' shared memory holds.
    STAGES: tl.constexpr = 3 if products.dtype.element_ty == tl.float16 else 2
    for first in tl.range(0, outputs, CHANNELS, num_stages=STAGES):
        channel = first + tl.arange(0, CHANNELS)
        exists = channel < outputs
        unscale = inverse(tl.load(scales + channel, exists, 1.0))[None, :] * (1 / SHRINK)
        norm = tl.load(scales + outputs + channel, exists, 0.0)[None, :]
        pointer = products + (segment * stored + at)[:, None] * outputs + channel[None, :]
        tiles, squares = (), tl.zeros((ROWS, CHANNELS), tl.float32)  # type: tuple, tl.tensor
        for product in tl.static_range(len(GAINS)):
            tile = tl.load(pointer + product * count * stored * outputs, exists[None, :], 0.0)
            tiles += (tile.to(tl.float32),)
            squares += tiles[product] * tiles[product] * GAINS[product]
        noise = rounded * (norm * norm)
        if products.dtype.element_ty == tl.float16:
            noise += squares
        in_range = (squares >= tl.where(norm == 0, 0.0, LEAST)) & (squares < float("inf"))
        noise = tl.sum(tl.where(in_range, noise, float("inf")), 1)
        for step in tl.static_range(STEP):
            value, counts = mixed(tiles, MATRIX, step), inside & (h + step < size[1])
            share = noise / tl.sum(value * value, 1)
            own = tl.where(share <= _POSITION_NOISE, TILE_NOISE - share, -float("inf"))
            # Under a filter that meets only zeros, the products are zeros too, and rightly so.
            spare += tl.where(counts & (used != 0) & (noise != 0), own, 0.0)
            value = value * unscale * sample_unscale
            where = sample, place + step * size[2], counts
            write(value, bias, residual, result, *where, channel, outputs, size, PLANAR, EPILOGUE)

    doubts = tl.where(tl.sum(spare) < 0, repair.ENOUGH, 0)
    for step in tl.static_range(STEP):
        counts = inside & (h + step < size[1])
        repair.mark(marks, 0, sample, place + step * size[2], counts, size, doubts)


def prepare(
    problem: Problem, rows: Rows, transform: Transform, products: Operand
) -> Callable[..., None]:
    """Takes the tensors of `_finish`, whose `scales` are the weight's."""
    sweep, planar = rows.sweep, "nhwc" not in problem.result.layouts
    tile = tilings.of_copies(sweep.outputs, planar, transform.step)
    gains = transform.gains(transform.result)
    count, length, _ = rows.segments
    scalars: dict[str, Any] = {"rows": rows.total, "outputs": sweep.outputs}
    scalars |= {"terms": float(sweep.inputs * math.prod(rows.filter))}
    scalars |= {"segments": rows.segments, "stored": products.shape[2], "reach": rows.reach}
    scalars |= {**rows.divisors, "size": sweep.target, "top": rows.top}
    return launch.prepare(
        _finish,
        problem.device,
        (count * cdiv(length, tile.rows),),
        {"products": products.dtype}
        | dict.fromkeys(("energy", "scales", "sample_scales"), torch.float32)
        | {name: (t := getattr(problem, name)) and t.dtype for name in ("bias", "residual")}
        | {"marks": torch.int8, "result": problem.result.dtype},
        scalars,
        {"MATRIX": transform.back(transform.result), "GAINS": gains}
        | {"LEAST": sum(gains) * _LEAST_PRODUCT**2, "FILTER": rows.filter, "PLANAR": planar}
        | {"EPILOGUE": Epilogue(*problem.activation), **tile.constants},
        divisors={"outputs": 8},
        warps=tile.warps,
    )
