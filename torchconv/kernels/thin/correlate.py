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

from torchconv import kernels
from torchconv.kernels import launch
from torchconv.kernels.thin import window
from torchconv.kernels.thin.arithmetic import divide, reciprocal, rounded
from torchconv.kernels.thin.layer import Layer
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
    BLOCK: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    geometry = (
        (size_z, size_y, size_x),
        (stride_n, stride_c, stride_z, stride_y, stride_x),
        (pad_z, pad_y, pad_x),
        (rows, rows_magic, rows_shift),
        (columns, columns_magic, columns_shift),
    )
    GROUPS: tl.constexpr = (F.wide + CHANNELS - 1) // CHANNELS
    channel = tl.program_id(0) % GROUPS * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    start, step = tl.program_id(0) // GROUPS, tl.num_programs(0) // GROUPS

    sums = ()
    for chunk in tl.static_range(len(W.chunks)):
        sums += (tl.zeros((CHANNELS, tl.constexpr(W.chunks[chunk][1])), tl.float32),)
    sample, tile = divide(start, (tiles, tiles_magic, tiles_shift))
    loaded = gather(thin, sample, tile * BLOCK, positions, geometry, BLOCK, F, W)

    for index in range(start, total, step):
        sample, tile = divide(index, (tiles, tiles_magic, tiles_shift))
        position = tile * BLOCK + tl.arange(0, BLOCK)
        if F.channels_last:
            offset = (sample * positions + position) * F.wide + channel
        else:
            offset = (sample * F.wide + channel) * positions + position
        values = tl.load(wide + offset, (position < positions) & (channel < F.wide), 0.0)
        values = rounded(values, F.tf32)

        current = loaded
        following = tl.minimum(index + step, total - 1)
        sample, tile = divide(following, (tiles, tiles_magic, tiles_shift))
        loaded = gather(thin, sample, tile * BLOCK, positions, geometry, BLOCK, F, W)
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
    positions: int
    channels: int
    blocks: int  # for each multiprocessor
    stages: int


def prepare(layer: Layer, problem: Problem, tiling: Tiling) -> tuple[Callable[..., None], int]:
    """A function of (thin, wide, grad_weight), and the bytes that it allocates."""
    source = window.source(layer, tiling.padded)
    tiles = triton.cdiv(layer.positions, tiling.positions)
    groups = triton.cdiv(layer.filter.wide, tiling.channels)
    resident = kernels.multiprocessors(layer.device) * tiling.blocks
    parts = min(layer.batch * tiles, max(resident // groups, 1))
    numel, device = layer.filter.wide * source.window.columns, layer.device
    partial = Operand.packed((parts, numel), "nchw", torch.float32)
    correlate = launch.prepare(
        _correlate,
        device,
        [parts * groups],
        {"thin": layer.dtype, "wide": layer.dtype, "partial": partial.dtype},
        {
            "positions": layer.positions,
            "total": layer.batch * tiles,
            **reciprocal("tiles", tiles),
            **source.scalars,
        },
        {
            "F": layer.filter,
            "W": source.window,
            "BLOCK": tiling.positions,
            "CHANNELS": tiling.channels,
        },
        divisors={
            "positions": 1
            if layer.filter.channels_last
            else launch.divisor(layer.positions, most=8)
        },
        warps=window.WARPS,
        stages=tiling.stages,
    )
    add = launch.prepare(
        _add,
        device,
        [numel // 16],
        {"partial": partial.dtype, "result": problem.result.dtype},
        {"parts": parts},
        {"F": layer.filter, "W": source.window, "PARTS": 256, "BLOCK": 16},
    )
    fetch = source.fetch

    def routine(thin: Tensor, wide: Tensor, result: Tensor) -> None:
        sums = partial.empty(device)
        correlate(fetch(thin), wide, sums)
        add(sums, result)

    return routine, source.workspace_bytes + partial.nbytes
