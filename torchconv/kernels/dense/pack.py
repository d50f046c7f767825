"""Copies the factors into float16 matrices: scaled, and transformed or split. Memory bounds it."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense import tilings
from torchconv.kernels.dense.rows import Rows, locate, mixed, position, read
from torchconv.kernels.dense.scales import FIRST, of_channels
from torchconv.kernels.dense.winograd import Matrix
from torchconv.problem import Operand, Shape

# What rounding leaves of a split value is kept this many times larger, so that it has the same range.
LOW = tl.constexpr(2.0**11)
_TRACE = tl.constexpr(2.0**-60)


@triton.jit
def _put(
    pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, apart: tl.tensor, SPLIT: tl.constexpr
) -> None:
    high = value.to(tl.float16)
    tl.store(pointer, high, mask)
    if SPLIT:
        tl.store(pointer + apart, (value - high.to(tl.float32)) * LOW, mask)


@triton.jit
def _pack_image(
    image: tl.tensor,
    scales: tl.tensor,
    packed: tl.tensor,
    energy: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    by_depth: tl.tuple,
    by_height: tl.tuple,
    by_width: tl.tuple,
    size: tl.tuple,
    padding: tl.tuple,
    MATRIX: tl.constexpr,
    STEP: tl.constexpr,
    GAINS: tl.constexpr,
    SPLIT: tl.constexpr,
    PLANAR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sample, d, h, w = locate(row, by_depth, by_height, by_width)
    d, h, w = d - padding[0], h * STEP - padding[1], w - padding[2]
    if energy is not None:
        scale = tl.load(scales + sample, row < rows, 1.0)[:, None]
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    traces = tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in tl.range(0, channels, CHANNELS, num_stages=STAGES):
        channel = first + tl.arange(0, CHANNELS)
        if energy is None:
            scale = tl.load(scales + channel, channel < channels, 1.0)[None, :]
        tiles = ()  # type: tuple
        for at in tl.static_range(len(MATRIX[0])):
            place, inside = position(d, h + at, w, size)
            inside &= row < rows
            tile = read(image, sample, place, inside, channel, channels, size, PLANAR)
            traces += tl.abs(tile.to(tl.float32))
            tiles += (tile.to(tl.float32) * scale,)
        pointer = packed + row[:, None] * channels + channel[None, :]
        mask = (row < rows)[:, None] & (channel < channels)[None, :]
        for at in tl.static_range(len(MATRIX)):
            value = mixed(tiles, MATRIX, at)
            _put(pointer + at * rows * channels, value, mask, rows * channels, SPLIT)
            if STEP > 1:
                squares += value * value * GAINS[at]
    if energy is not None:
        total = tl.where(tl.sum(traces, 1) == 0, 0.0, _TRACE)
        if STEP > 1:
            total += tl.sum(squares, 1)
        tl.store(energy + row, total, row < rows)


def image(
    device: torch.device,
    operand: Operand,
    rows: Rows,
    size: Shape,
    padding: Shape,
    matrix: Matrix,
    step: int,
    split: bool,
    gains: tuple[float, ...] | None = None,
) -> tuple[Callable[..., None], Operand]:
    """A launch that takes the image, its scales, the copy and each row's energy. And that copy.

    With `gains` the scales are by sample. A row's energy is then the sum of its squares, weighted by
    product, and is 0 only if all its values are. Otherwise they are by channel, and it is None.
    """
    channels, planar = operand.shape[1], "nhwc" not in operand.layouts
    tile = tilings.of_copies(channels, planar, step, operand.dtype.itemsize)
    shape = (len(matrix) * (1 + split) * rows.total, channels)
    pack = launch.prepare(
        _pack_image,
        device,
        (cdiv(rows.total, tile.rows),),
        {
            "image": operand.dtype,
            "scales": torch.float32,
            "packed": torch.float16,
            "energy": torch.float32 if gains else None,
        },
        {"rows": rows.total, "channels": channels, **rows.divisors}
        | {"size": size, "padding": (padding[0], padding[1] - rows.top, padding[2])},
        {"MATRIX": matrix, "STEP": step, "GAINS": gains or (0.0,) * len(matrix), "SPLIT": split}
        | {"PLANAR": planar, **tile.constants},
        divisors={"channels": 8},
        warps=tile.warps,
        registers=tile.registers,
    )
    return pack, Operand.packed(shape, "nchw", torch.float16)


@triton.jit
def weight_tile(
    weight: tl.tensor,
    output: tl.tensor,
    input: tl.tensor,
    tap: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    taps: tl.tensor,
    MIRRORED: tl.constexpr,
) -> tl.tensor:
    """Outputs by inputs, from a channels-last weight. An input gradient reads it MIRRORED."""
    if MIRRORED:
        index = (input[None, :] * taps + taps - 1 - tap) * outputs + output[:, None]
    else:
        index = (output[:, None] * taps + tap) * inputs + input[None, :]
    return tl.load(weight + index, (output < outputs)[:, None] & (input < inputs)[None, :], 0.0)


@triton.jit
def _pack_weight(
    weight: tl.tensor,
    squares: tl.tensor,
    packed: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    parts: tl.tensor,
    width: tl.tensor,
    MATRIX: tl.constexpr,
    SPLIT: tl.constexpr,
    MIRRORED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    output = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    input = tl.program_id(1) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    tap, taps = tl.program_id(2), tl.num_programs(2)
    HEIGHT: tl.constexpr = len(MATRIX[0])
    tiles = ()  # type: tuple
    for at in tl.static_range(HEIGHT):
        own = (tap // width * HEIGHT + at) * width + tap % width
        tiles += (
            weight_tile(weight, output, input, own, outputs, inputs, taps * HEIGHT, MIRRORED),
        )
    scale, norm = of_channels(squares, parts, output, outputs, FIRST)
    scaled = ()  # type: tuple
    for at in tl.static_range(HEIGHT):
        scaled += (tiles[at].to(tl.float32) * scale[:, None],)
    pointer = packed + (tap * outputs + output[:, None]) * inputs + input[None, :]
    mask, apart = (output < outputs)[:, None] & (input < inputs)[None, :], taps * outputs * inputs
    for at in tl.static_range(len(MATRIX)):
        _put(pointer + at * apart, mixed(scaled, MATRIX, at), mask, apart, SPLIT)
    if tl.program_id(1) + tap == 0:
        tl.store(scales + output, scale, output < outputs)
        tl.store(scales + outputs + output, norm, output < outputs)


def weight(
    device: torch.device,
    operand: Operand,
    rows: Rows,
    parts: int,
    matrix: Matrix,
    split: bool,
    mirrored: bool,
) -> tuple[Callable[..., None], Operand]:
    """A launch that takes the weight and its sums of squares, and writes the copy, which has a matrix
    of outputs by inputs for each product and tap. It also writes the scales, and after them the norms.
    """
    outputs, inputs, taps, block = rows.sweep.outputs, rows.sweep.inputs, math.prod(rows.filter), 32
    pack = launch.prepare(
        _pack_weight,
        device,
        (cdiv(outputs, block), cdiv(inputs, 2 * block), taps),
        {
            "weight": operand.dtype,
            "squares": torch.float64,
            "packed": torch.float16,
            "scales": torch.float32,
        },
        {"outputs": outputs, "inputs": inputs, "parts": parts, "width": rows.filter[2]},
        {"MATRIX": matrix, "SPLIT": split, "MIRRORED": mirrored, "BLOCK": block},
        divisors={"outputs": 8, "inputs": 8},
    )
    shape = (len(matrix) * (1 + split) * taps * outputs, inputs)
    return pack, Operand.packed(shape, "nchw", torch.float16)
