"""From the thin tensor to the wide one: an implicit GEMM over the flattened filter window.

That is the forward pass of a layer with few inputs, and the input gradient of one with few
outputs. A block keeps its channels' weights on chip and walks over tiles of consecutive positions,
gathering the next tile's windows while it stores this one. Writing the wide tensor bounds it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.kernels.common import routines
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.products import operand, product, rounded
from torchconv.kernels.thin import walk, window
from torchconv.kernels.thin.layer import Layer
from torchconv.kernels.thin.walk import find, offsets, share
from torchconv.kernels.thin.window import as_matrix, gather, weight_offsets
from torchconv.problem import Problem, Routine


@triton.jit
def _expand(
    thin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    wide: tl.tensor,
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
    EPILOGUE: tl.constexpr,
) -> None:
    geometry = (size, strides, padding, rows, columns)
    BLOCK: tl.constexpr = T.positions
    CHANNELS: tl.constexpr = T.channels
    kind, channel, rank = share(tl.program_id(0), F, T)
    start = rank * pitch

    sample, first = find(start, tiles, positions, kind, T)
    loaded = gather(thin, sample, first, 0, positions, geometry, BLOCK, F, W)
    weights = ()  # type: tuple
    for chunk in tl.static_range(len(W.chunks)):
        column = W.chunks[chunk][0] + tl.arange(0, W.chunks[chunk][1])
        offset, exists = weight_offsets(column, F, W)
        pointer = weight + offset[:, None] + channel * F.weight_strides[0]
        values = tl.load(pointer, exists[:, None] & (channel < F.wide), 0.0)
        weights += (operand(rounded(values, FORM), FORM),)
    if bias is not None:
        shift = tl.load(bias + channel, channel < F.wide).to(tl.float32)

    for index in range(start, tl.minimum(start + span, total), step):
        result = tl.zeros((BLOCK, CHANNELS), tl.float32)
        for chunk in tl.static_range(len(W.chunks)):
            windows = as_matrix(loaded[chunk], thin.dtype.element_ty, BLOCK, W)
            if FORM.split and chunk == len(W.chunks) - 1:
                # Spare columns repeat the first, and an infinity there would meet a zero weight.
                column = W.chunks[chunk][0] + tl.arange(0, W.chunks[chunk][1])
                windows = tl.where(weight_offsets(column, F, W)[1], windows, 0.0)
            result = product(rounded(windows, FORM), weights[chunk], result)
        along = tl.arange(0, BLOCK)[:, None]
        target = offsets(sample, channel, first, along, positions, F, T)
        position, whole = first + along, (first >= 0) & (first + BLOCK <= positions)

        following = tl.minimum(index + step, total - 1)
        sample, first = find(following, tiles, positions, kind, T)
        loaded = gather(thin, sample, first, 0, positions, geometry, BLOCK, F, W)

        if bias is not None:
            result += shift  # Once for both stores, which spares registers.
        if T.classes == 1:
            mask = (position < positions) & (channel < F.wide)
            deliver(result, None, residual, wide, target, mask, EPILOGUE)
        else:
            # Triton 3.6 fails to compile a product that only the branches of an `if` use.
            deliver(result, None, residual, wide, target, whole & (channel < F.wide), EPILOGUE)
            if not whole:
                ends = (position >= 0) & (position < positions) & (channel < F.wide)
                deliver(result, None, residual, wide, target, ends, EPILOGUE)


class Tiling(NamedTuple):
    padded: bool
    tile: walk.Tile
    blocks: int  # for each multiprocessor
    consecutive: bool


def prepare(layer: Layer, problem: Problem, tiling: Tiling) -> tuple[Routine, int]:
    """A routine, and the bytes that it allocates."""
    source = window.source(layer, window.describe(layer, tiling.padded))
    blocks = layer.gpu.multiprocessors * tiling.blocks
    route = walk.plan(layer, tiling.tile, blocks, tiling.consecutive)
    routine = routines.prepare(
        _expand,
        problem,
        [route.blocks],
        {**route.scalars, **source.scalars},
        {"F": layer.filter, "W": source.window, "T": tiling.tile, "FORM": layer.form},
        divisors=route.divisors,
        warps=window.WARPS,
        stages=1,
    )
    return source.around(routine), source.workspace_bytes
