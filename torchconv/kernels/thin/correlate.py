"""The weight gradient: the wide tensor, transposed, times the thin tensor's windows.

The sum over positions is split among blocks. Each keeps the whole gradient of its channels in
registers and writes it once, in float32. A second kernel adds those in a fixed order, so the result
repeats bit for bit. Reading the wide tensor bounds it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchconv.kernels import launch
from torchconv.kernels.thin import walk, window
from torchconv.kernels.thin.arithmetic import rounded
from torchconv.kernels.thin.layer import Layer
from torchconv.kernels.thin.walk import find, offsets, share
from torchconv.kernels.thin.window import as_matrix, gather, weight_offsets
from torchconv.problem import Operand, Problem


@triton.jit
def _correlate(
    thin: tl.tensor,
    wide: tl.tensor,
    partial: tl.tensor,
    positions: tl.tensor,
    total: tl.tensor,
    tiles: tl.tensor,
    tiles_magic: tl.tensor,
    tiles_shift: tl.tensor,
    size_z: tl.tensor,
    size_y: tl.tensor,
    size_x: tl.tensor,
    stride_n: tl.tensor,
    stride_c: tl.tensor,
    stride_z: tl.tensor,
    stride_y: tl.tensor,
    stride_x: tl.tensor,
    pad_z: tl.tensor,
    pad_y: tl.tensor,
    pad_x: tl.tensor,
    rows: tl.tensor,
    rows_magic: tl.tensor,
    rows_shift: tl.tensor,
    columns: tl.tensor,
    columns_magic: tl.tensor,
    columns_shift: tl.tensor,
    F: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
) -> None:
    geometry = (
        (size_z, size_y, size_x),
        (stride_n, stride_c, stride_z, stride_y, stride_x),
        (pad_z, pad_y, pad_x),
        (rows, rows_magic, rows_shift),
        (columns, columns_magic, columns_shift),
    )
    BLOCK: tl.constexpr = T.positions
    CHANNELS: tl.constexpr = T.channels
    per_sample = (tiles, tiles_magic, tiles_shift)
    kind, channel, start, step = share(F, T)
    channel = channel[:, None]

    sums = ()
    for chunk in tl.static_range(len(W.chunks)):
        sums += (tl.zeros((CHANNELS, tl.constexpr(W.chunks[chunk][1])), tl.float32),)
    sample, first = find(start, per_sample, positions, kind, T)
    loaded = gather(thin, sample, first, positions, geometry, BLOCK, F, W)

    for index in range(start, total, step):
        sample, first = find(index, per_sample, positions, kind, T)
        along = tl.arange(0, BLOCK)[None, :]
        pointer = wide + offsets(sample, channel, first, along, positions, F, T)
        if T.classes == 1:
            values = tl.load(pointer, (first + along < positions) & (channel < F.wide), 0.0)
        else:
            # The vectors at a channel's ends hold some of its neighbours' positions.
            reach = ((positions - first + 7) >> 3) * 8
            values = tl.load(pointer, (along < reach) & (channel < F.wide), 0.0)
            values = tl.where((first + along >= 0) & (first + along < positions), values, 0.0)
        values = rounded(values, F.tf32)

        current = loaded
        following = tl.minimum(index + step, total - 1)
        sample, first = find(following, per_sample, positions, kind, T)
        loaded = gather(thin, sample, first, positions, geometry, BLOCK, F, W)
        added = ()
        for chunk in tl.static_range(len(W.chunks)):
            added += (
                tl.dot(
                    values,
                    rounded(as_matrix(current[chunk], thin.dtype.element_ty, BLOCK, W), F.tf32),
                    sums[chunk],
                ),
            )
        sums = added

    partial += (start * F.wide + channel) * W.columns
    for chunk in tl.static_range(len(W.chunks)):
        column = W.chunks[chunk][0] + tl.arange(0, W.chunks[chunk][1])
        tl.store(partial + column, sums[chunk], channel < F.wide)


@triton.jit
def _add(
    partial: tl.tensor,
    result: tl.tensor,
    parts: tl.tensor,
    F: tl.constexpr,
    W: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        sums += tl.load(partial + part * (F.wide * W.columns) + index, part < parts, 0.0)
    offset, exists = weight_offsets(index % W.columns, F, W)
    tl.store(result + index // W.columns * F.weight_strides[0] + offset, tl.sum(sums, 0), exists)


class Tiling(NamedTuple):
    padded: bool
    tile: walk.Tile
    blocks: int  # for each multiprocessor
    stages: int


def prepare(layer: Layer, problem: Problem, tiling: Tiling) -> tuple[Callable[..., None], int]:
    """A function of (thin, wide, grad_weight), and the bytes that it allocates."""
    source = window.source(layer, tiling.padded)
    route = walk.plan(layer, tiling.tile, tiling.blocks)
    numel, device = layer.filter.wide * source.window.columns, layer.device
    partial = Operand.packed((route.walkers, numel), "nchw", torch.float32)
    correlate = launch.prepare(
        _correlate,
        device,
        [route.blocks],
        {"thin": layer.dtype, "wide": layer.dtype, "partial": partial.dtype},
        {**route.scalars, **source.scalars},
        {
            "F": layer.filter,
            "W": source.window,
            "T": tiling.tile,
        },
        divisors=route.divisors,
        warps=window.WARPS,
        stages=tiling.stages,
    )
    add = launch.prepare(
        _add,
        device,
        [numel // 16],
        {"partial": partial.dtype, "result": problem.result.dtype},
        {"parts": route.walkers},
        {"F": layer.filter, "W": source.window, "PARTS": 256, "BLOCK": 16},
    )
    fetch = source.fetch

    def routine(thin: Tensor, wide: Tensor, result: Tensor) -> None:
        sums = partial.empty(device)
        correlate(fetch(thin), wide, sums)
        add(sums, result)

    return routine, source.workspace_bytes + partial.nbytes
