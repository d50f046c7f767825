"""The weight gradient: the wide tensor, transposed, times the thin tensor's windows.

The sum over positions is split among blocks. Each keeps the gradient of some channels and window
elements in registers, and writes it once, in float32. A second kernel adds those in a fixed order,
so the result repeats bit for bit. Reading the wide tensor bounds it.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.kernels.common import reduce, routines
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.products import operand, product, rounded
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.thin import walk, window
from torchconv.kernels.thin.layer import Layer
from torchconv.kernels.thin.walk import find, offsets, share
from torchconv.kernels.thin.window import as_matrix, gather, weight_offsets
from torchconv.problem import Problem, Routine


@triton.jit
def _correlate(
    thin: tl.tensor,
    wide: tl.tensor,
    partial: tl.tensor,
    positions: tl.tensor,
    total: tl.tensor,
    pitch: tl.tensor,
    span: tl.tensor,
    step: tl.tensor,
    tiles: tl.tuple,
    size: tl.tuple,
    strides: tl.tuple,
    padding: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    F: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    geometry = (size, strides, padding, rows, columns)
    BLOCK: tl.constexpr = T.positions
    CHANNELS: tl.constexpr = T.channels
    COLUMNS: tl.constexpr = W.chunks[0][1]
    SLICES: tl.constexpr = W.columns // COLUMNS
    kind, channel, rank = share(tl.program_id(0) // SLICES, F, T)
    channel = channel[:, None]
    start, left = rank * pitch, tl.program_id(0) % SLICES * COLUMNS

    sums = tl.zeros((CHANNELS, COLUMNS), tl.float32)
    sample, first = find(start, tiles, positions, kind, T)
    loaded = gather(thin, sample, first, left, positions, geometry, BLOCK, F, W)

    for index in range(start, tl.minimum(start + span, total), step):
        sample, first = find(index, tiles, positions, kind, T)
        along = tl.arange(0, BLOCK)[None, :]
        pointer = wide + offsets(sample, channel, first, along, positions, F, T)
        if T.classes == 1:
            values = tl.load(pointer, (first + along < positions) & (channel < F.wide), 0.0)
        else:
            # The vectors at a channel's ends hold some of its neighbours' positions.
            reach = ((positions - first + 7) >> 3) * 8
            values = tl.load(pointer, (along < reach) & (channel < F.wide), 0.0)
            values = tl.where((first + along >= 0) & (first + along < positions), values, 0.0)
        values = rounded(values, FORM)

        windows = as_matrix(loaded[0], thin.dtype.element_ty, BLOCK, W)
        windows = operand(rounded(windows, FORM), FORM)
        following = tl.minimum(index + step, total - 1)
        sample, first = find(following, tiles, positions, kind, T)
        loaded = gather(thin, sample, first, left, positions, geometry, BLOCK, F, W)
        sums = product(values, windows, sums)

    partial += (rank * F.wide + channel) * W.columns + left + tl.arange(0, COLUMNS)
    tl.store(partial, sums, channel < F.wide)


@triton.jit
def _add_up(
    partials: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    F: tl.constexpr,
    W: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * 16 + tl.arange(0, 16)
    total = reduce.sum_parts(partials, index, None, parts, F.wide * W.columns, 256)
    offset, exists = weight_offsets(index % W.columns, F, W)
    offset += index // W.columns * F.weight_strides[0]
    deliver(total, None, residual, target, offset, exists, EPILOGUE)


class Tiling(NamedTuple):
    padded: bool
    tile: walk.Tile
    columns: int
    blocks: int  # for each multiprocessor
    stages: int


def prepare(layer: Layer, problem: Problem, tiling: Tiling, mirrored: bool) -> tuple[Routine, int]:
    """A routine, and the bytes that it allocates. If `mirrored`, `grad` is the thin tensor."""
    # One product in the loop, as ptxas 12.8 miscompiles several that differ in width.
    shape = window.describe(layer, tiling.padded)
    slices = cdiv(shape.columns, tiling.columns)
    shape = replace(shape, columns=slices * tiling.columns, chunks=((0, tiling.columns),))
    thin, wide = ("grad", "source") if mirrored else ("source", "grad")
    source = window.source(layer, shape, thin)
    blocks = layer.gpu.multiprocessors * tiling.blocks
    route = walk.plan(layer, tiling.tile, blocks // slices)
    numel = layer.filter.wide * source.window.columns
    if route.walkers * numel >= 2**31:
        raise Refusal("its indexes have 32 bits")
    correlate = routines.prepare(
        _correlate,
        reduce.first_pass(problem),
        [route.blocks * slices],
        {**route.scalars, **source.scalars},
        {"F": layer.filter, "W": source.window, "T": tiling.tile, "FORM": layer.form},
        reads=(thin, wide),
        divisors=route.divisors,
        warps=window.WARPS,
        stages=tiling.stages,
    )
    adding = reduce.second_pass(problem, route.walkers * numel)
    scalars, constants = {"parts": route.walkers}, {"F": layer.filter, "W": source.window}
    add_up = routines.prepare(
        _add_up, adding, [numel // 16], scalars, constants, reads=("source", "residual")
    )
    routine, partial_bytes = reduce.in_two_passes(source.around(correlate), add_up, adding)
    return routine, source.workspace_bytes + partial_bytes
