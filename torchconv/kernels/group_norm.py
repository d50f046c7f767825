"""Group norm and an activation on a channels-last tensor, for the inside of a fused model.

PyTorch's kernel takes only NCHW, which costs a layout copy on either side. Here one pass sums each
channel over runs of positions, a small one combines them by group, and a third normalises. The
tensor is read twice and written once, and memory bandwidth bounds the speed.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchconv import kernels
from torchconv.errors import Refusal
from torchconv.kernels import launch
from torchconv.kernels.epilogue import activate
from torchconv.problem import Activation, Operand

_ROWS, _COLUMNS = 64, 64  # positions and channels in a tile
_MOST_RUNS = 256
_WIDEST_GROUP = 64


@triton.jit
def _sum(
    input: tl.tensor,
    sums: tl.tensor,
    positions: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums differences from a channel's first value, so that a large mean cancels no digits."""
    run, runs, sample = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    channel = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    input += sample * positions * CHANNELS
    origin = tl.load(input + channel, channel < CHANNELS).to(tl.float32)
    plain, squared = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(run * ROWS, positions, runs * ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        mask = (row < positions) & (channel < CHANNELS)[None, :]
        x = tl.load(input + row * CHANNELS + channel[None, :], mask).to(tl.float32)
        x = tl.where(mask, x - origin[None, :], 0.0)
        plain += x
        squared += x * x
    sums += (sample * runs + run) * 2 * CHANNELS + channel
    tl.store(sums, tl.sum(plain, 0), channel < CHANNELS)
    tl.store(sums + CHANNELS, tl.sum(squared, 0), channel < CHANNELS)


@triton.jit
def _combine(
    input: tl.tensor,
    sums: tl.tensor,
    moments: tl.tensor,
    positions: tl.tensor,
    runs: tl.tensor,
    CHANNELS: tl.constexpr,
    GROUP: tl.constexpr,
    RUNS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EPS: tl.constexpr,
) -> None:
    """Writes its group's mean and reciprocal deviation for each channel."""
    sample, run = tl.program_id(1), tl.arange(0, RUNS)[:, None]
    channel, real = tl.program_id(0) * GROUP + tl.arange(0, COLUMNS), tl.arange(0, COLUMNS) < GROUP
    sums += (sample * runs + run) * 2 * CHANNELS + channel[None, :]
    mask = (run < runs) & real[None, :]
    offset = tl.sum(tl.load(sums, mask, 0.0), 0) / positions
    within = tl.sum(tl.load(sums + CHANNELS, mask, 0.0), 0) / positions - offset * offset
    means = offset + tl.load(input + sample * positions * CHANNELS + channel, real, 0.0)
    mean = tl.sum(means) / GROUP
    between = tl.where(real, means - mean, 0.0)
    variance = tl.maximum(tl.sum(within + between * between) / GROUP, 0.0)
    moments += sample * 2 * CHANNELS + channel
    tl.store(moments, mean, real)
    tl.store(moments + CHANNELS, tl.rsqrt(variance + EPS), real)


@triton.jit
def _normalise(
    input: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    result: tl.tensor,
    positions: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    tile, across, sample = tl.program_id(0), tl.cdiv(CHANNELS, COLUMNS), tl.program_id(1)
    channel = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, real = tile // across * ROWS + tl.arange(0, ROWS)[:, None], channel < CHANNELS
    index, mask = (sample * positions + row) * CHANNELS + channel, (row < positions) & real
    moments += sample * 2 * CHANNELS + channel
    scale = tl.load(moments + CHANNELS, real)
    if weight is not None:
        scale *= tl.load(weight + channel, real).to(tl.float32)
    x = (tl.load(input + index, mask).to(tl.float32) - tl.load(moments, real)) * scale
    if bias is not None:
        x += tl.load(bias + channel, real).to(tl.float32)
    tl.store(result + index, activate(x, ACTIVATION, SLOPE), mask)


def prepare(
    device: torch.device,
    input: Operand,
    weight: Operand | None,
    bias: Operand | None,
    groups: int,
    eps: float,
    activation: Activation,
) -> Callable[[Tensor, Tensor | None, Tensor | None], Tensor]:
    """A function of (input, weight, bias) whose result is channels-last."""
    batch, channels, *spatial = input.shape
    positions, dtype = math.prod(spatial), input.dtype
    vector = Operand.packed((channels,), "nchw", dtype)
    if dtype not in kernels.DTYPES or input.layouts != ("nhwc",) or {weight, bias} - {vector, None}:
        raise Refusal("it takes packed, aligned tensors of one dtype, and channels-last input")
    if channels % groups or not 0 < channels // groups <= _WIDEST_GROUP:
        raise Refusal(f"it takes equal groups of up to {_WIDEST_GROUP} channels")
    if not 0 < input.numel < 2**31 - _MOST_RUNS * _ROWS * (channels + _COLUMNS):
        raise Refusal("its indexes have 32 bits")

    across, down = triton.cdiv(channels, _COLUMNS), triton.cdiv(positions, _ROWS)
    runs = min(triton.cdiv(8 * kernels.multiprocessors(device), batch * across), down, _MOST_RUNS)
    group, sizes, wide = channels // groups, {"positions": positions}, torch.float32
    tile = {"CHANNELS": channels, "ROWS": _ROWS, "COLUMNS": _COLUMNS}
    add = launch.prepare(
        _sum, device, (across, runs, batch), {"input": dtype, "sums": wide}, sizes, tile, warps=8
    )
    combine = launch.prepare(
        _combine,
        device,
        (groups, batch),
        {"input": dtype, "sums": wide, "moments": wide},
        sizes | {"runs": runs},
        {
            "CHANNELS": channels,
            "GROUP": group,
            "RUNS": _MOST_RUNS,
            "COLUMNS": triton.next_power_of_2(group),
            "EPS": eps,
        },
    )
    affine = {"weight": weight and dtype, "bias": bias and dtype}
    normalise = launch.prepare(
        _normalise,
        device,
        (across * down, batch),
        {"input": dtype, "moments": wide, **affine, "result": dtype},
        sizes,
        {**tile, "ACTIVATION": activation.name, "SLOPE": activation.slope},
    )
    shapes = ((batch, runs, 2, channels), (batch, 2, channels))
    made = [
        *(Operand.packed(s, "nchw", wide) for s in shapes),
        Operand.packed(input.shape, "nhwc", dtype),
    ]

    def run(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        sums, moments, result = (operand.empty(device) for operand in made)
        add(input, sums)
        combine(input, sums, moments)
        normalise(input, moments, weight, bias, result)
        return result

    return run
