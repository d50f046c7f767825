"""From the thin tensor to the wide one: an implicit GEMM over the flattened filter window.

That is the forward pass of a layer with few inputs, and the input gradient of one with few
outputs. A block keeps its channels' weights on chip and walks over tiles of consecutive positions,
gathering the next tile's windows while it stores this one. Writing the wide tensor bounds it.
"""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchconv import kernels
from torchconv.kernels import launch
from torchconv.kernels.epilogue import activate
from torchconv.kernels.thin import window
from torchconv.kernels.thin.arithmetic import divide, reciprocal, rounded
from torchconv.kernels.thin.layer import Layer
from torchconv.kernels.thin.window import as_matrix, gather, weight_offsets
from torchconv.problem import Problem


@triton.jit
def _expand(
    thin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    wide: tl.tensor,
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
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    geometry = (
        (size_z, size_y, size_x),
        (stride_n, stride_c, stride_z, stride_y, stride_x),
        (pad_z, pad_y, pad_x),
        (rows, rows_magic, rows_shift),
        (columns, columns_magic, columns_shift),
    )
    GROUPS: tl.constexpr = (F.wide + CHANNELS - 1) // CHANNELS
    channel = tl.program_id(0) % GROUPS * CHANNELS + tl.arange(0, CHANNELS)
    start, step = tl.program_id(0) // GROUPS, tl.num_programs(0) // GROUPS

    sample, tile = divide(start, (tiles, tiles_magic, tiles_shift))
    loaded = gather(thin, sample, tile * BLOCK, positions, geometry, BLOCK, F, W)
    weights = ()
    for chunk in tl.static_range(len(W.chunks)):
        column = W.chunks[chunk][0] + tl.arange(0, W.chunks[chunk][1])
        offset, exists = weight_offsets(column, F, W)
        pointer = weight + offset[:, None] + channel * F.weight_strides[0]
        values = tl.load(pointer, exists[:, None] & (channel < F.wide), 0.0)
        weights += (rounded(values, F.tf32),)
    if bias is not None:
        shift = tl.load(bias + channel, channel < F.wide).to(tl.float32)

    for index in range(start, total, step):
        result = tl.zeros((BLOCK, CHANNELS), tl.float32)
        for chunk in tl.static_range(len(W.chunks)):
            result = tl.dot(
                rounded(as_matrix(loaded[chunk], thin.dtype.element_ty, BLOCK, W), F.tf32),
                weights[chunk],
                result,
            )
        position = tile * BLOCK + tl.arange(0, BLOCK)[:, None]
        if F.channels_last:
            target = (sample * positions + position) * F.wide + channel
        else:
            target = (sample * F.wide + channel) * positions + position
        mask = (position < positions) & (channel < F.wide)

        following = tl.minimum(index + step, total - 1)
        sample, tile = divide(following, (tiles, tiles_magic, tiles_shift))
        loaded = gather(thin, sample, tile * BLOCK, positions, geometry, BLOCK, F, W)

        if bias is not None:
            result += shift
        if residual is not None:
            result += tl.load(residual + target, mask).to(tl.float32)
        tl.store(wide + target, activate(result, ACTIVATION, SLOPE), mask)


class Tiling(NamedTuple):
    padded: bool
    positions: int
    channels: int
    blocks: int  # for each multiprocessor


def prepare(layer: Layer, problem: Problem, tiling: Tiling) -> tuple[Callable[..., None], int]:
    """A function of (thin, weight, bias, residual, wide), and the bytes that it allocates."""
    source = window.source(layer, tiling.padded)
    tiles = triton.cdiv(layer.positions, tiling.positions)
    groups = triton.cdiv(layer.filter.wide, tiling.channels)
    resident = kernels.multiprocessors(layer.device) * tiling.blocks
    walkers = min(layer.batch * tiles, max(resident // groups, 1))
    dtype = layer.dtype
    run = launch.prepare(
        _expand,
        layer.device,
        [walkers * groups],
        {
            "thin": dtype,
            "weight": dtype,
            "bias": problem.bias and problem.bias.dtype,
            "residual": problem.residual and problem.residual.dtype,
            "wide": problem.result.dtype,
        },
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
            "ACTIVATION": problem.activation.name,
            "SLOPE": problem.activation.slope,
        },
        divisors={
            "positions": 1
            if layer.filter.channels_last
            else launch.divisor(layer.positions, most=8)
        },
        warps=window.WARPS,
        stages=1,
    )
    fetch = source.fetch

    def routine(thin: Tensor, *others: Tensor | None) -> None:
        run(fetch(thin), *others)

    return routine, source.workspace_bytes
