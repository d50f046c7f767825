"""Copies the factors into float16 matrices: scaled, and transformed or split. Memory bounds it."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense import tilings
from torchconv.kernels.dense.rows import (
    Rows,
    by_value,
    locate,
    transformed,
    weighted_squares,
    window,
)
from torchconv.kernels.dense.scales import FIRST, of_channels
from torchconv.kernels.dense.winograd import Side, Transform
from torchconv.problem import Operand, Problem, Shape

# The low part of a split value is kept this many times larger, so that it has the same range.
LOW = tl.constexpr(2.0**11)
FLAGS = tl.constexpr(256)  # for the blocks of the next launch, which finds them cleared
_TRACE, _MOST_HALF = tl.constexpr(2.0**-60), tl.constexpr(65504.0)
_INPUTS = tl.constexpr(64)  # of a block of the weight


@triton.jit
def _put(
    pointer: tl.tensor, value: tl.tensor, mask: tl.tensor, apart: tl.tensor, SPLIT: tl.constexpr
) -> None:
    high = value.to(tl.float16)
    tl.store(pointer, high, mask)
    if SPLIT:
        tl.store(pointer + apart, (value - high.to(tl.float32)) * LOW, mask)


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
    tensors: tl.tuple,
    block: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    parts: tl.tensor,
    taps: tl.tuple,
    WINDOW: tl.constexpr,
    SUMS: tl.constexpr,
    PRODUCTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SPLIT: tl.constexpr,
    MIRRORED: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = WINDOW[0]
    WIDTH: tl.constexpr = WINDOW[1]
    weight, squares, packed, scales = tensors
    count, width = taps
    down, across = tl.cdiv(outputs, OUTPUTS), tl.cdiv(inputs, _INPUTS)
    output = block % down * OUTPUTS + tl.arange(0, OUTPUTS)
    input, tap = block // down % across * _INPUTS + tl.arange(0, _INPUTS), block // down // across
    scale, norm = of_channels(squares, parts, output, outputs, FIRST)
    # A channel that no scale brings into range is left to the repair as zeros. Infinities would
    # make NaN of an image's zeros, where nothing is repaired.
    factor = tl.where(norm < _MOST_HALF, scale, 0.0)[:, None]
    tiles, every = (), count * HEIGHT * WIDTH  # type: tuple, tl.tensor
    for at in tl.static_range(HEIGHT * WIDTH):
        own = ((tap // width * HEIGHT + at // WIDTH) * width + tap % width) * WIDTH + at % WIDTH
        tile = weight_tile(weight, output, input, own, outputs, inputs, every, MIRRORED)
        tiles += (tile,)
    pointer = packed + (tap * outputs + output[:, None]) * inputs + input[None, :]
    mask, apart = (output < outputs)[:, None] & (input < inputs)[None, :], count * outputs * inputs
    tiles = transformed(tiles, factor, SUMS, PRODUCTS)
    for at in tl.static_range(len(tiles)):
        _put(pointer, tiles[at], mask, apart, SPLIT)
        pointer += apart
    if block < down:
        tl.store(scales + output, scale, output < outputs)
        tl.store(scales + outputs + output, norm, output < outputs)


@triton.jit
def _pack(
    image: tl.tensor,
    scales: tl.tensor,
    packed: tl.tensor,
    energy: tl.tensor,
    weight: tl.tensor,
    weight_squares: tl.tensor,
    filters: tl.tensor,
    weight_scales: tl.tensor,
    flags: tl.tensor,
    rows: tl.tensor,
    channels: tl.tensor,
    by_depth: tl.tuple,
    by_height: tl.tuple,
    by_width: tl.tuple,
    size: tl.tuple,
    padding: tl.tuple,
    weight_blocks: tl.tensor,
    outputs: tl.tensor,
    parts: tl.tensor,
    taps: tl.tuple,
    WINDOW: tl.constexpr,
    SUMS: tl.constexpr,
    WEIGHT_WINDOW: tl.constexpr,
    WEIGHT_SUMS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEPS: tl.constexpr,
    PRODUCTS: tl.constexpr,
    GAINS: tl.constexpr,
    SPLIT: tl.constexpr,
    MIRRORED: tl.constexpr,
    PLANAR: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    # The weight's blocks are short, and so come last, where they fill the gaps.
    block = tl.program_id(0) - (tl.num_programs(0) - weight_blocks)
    if block >= 0:
        if weight is not None:
            tensors = weight, weight_squares, filters, weight_scales
            _pack_weight(
                tensors,
                block,
                outputs,
                channels,
                parts,
                taps,
                WEIGHT_WINDOW,
                WEIGHT_SUMS,
                PRODUCTS,
                OUTPUTS,
                SPLIT,
                MIRRORED,
            )
        return
    if flags is not None:
        tl.store(flags + tl.arange(0, FLAGS), 0, tl.program_id(0) == 0)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sample, d, h, w = locate(row, by_depth, by_height, by_width)
    d, h, w = d - padding[0], h * STEPS[0] - padding[1], w * STEPS[1] - padding[2]
    if energy is not None:
        scale = tl.load(scales + sample, row < rows, 1.0)[:, None]
    squares = tl.zeros((ROWS, CHANNELS), tl.float32)
    bits = tl.zeros((ROWS, CHANNELS), tl.int32)
    for first in range(0, channels, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)
        if energy is None:
            scale = tl.load(scales + channel, channel < channels, 1.0)[None, :]
        tiles = window(
            image,
            (sample, d, h, w, row < rows),
            channel,
            channels,
            size,
            WINDOW[0],
            WINDOW[1],
            PLANAR,
        )
        for at in tl.static_range(len(tiles)):
            bits |= tiles[at].to(tl.float32).to(tl.int32, bitcast=True)
        pointer = packed + row[:, None] * channels + channel[None, :]
        mask = (row < rows)[:, None] & (channel < channels)[None, :]
        tiles = transformed(tiles, scale, SUMS, PRODUCTS)
        for at in tl.static_range(len(tiles)):
            _put(pointer, tiles[at], mask, rows * channels, SPLIT)
            pointer += rows * channels
        if PRODUCTS > 1:
            squares += weighted_squares(tiles, GAINS)
    if energy is not None:
        total = tl.where(tl.max(bits & 0x7FFFFFFF, 1) == 0, 0.0, _TRACE)
        if PRODUCTS > 1:
            total += tl.sum(squares, 1)
        tl.store(energy + row, total, row < rows)


def with_weight(
    problem: Problem, rows: Rows, transform: Transform, split: bool, parts: int
) -> tuple[Callable[..., None], Operand, Operand]:
    """A launch for a forward pass or an input gradient, and the two copies. It takes:

    - the image, its scales by sample, its copy, and each row's energy: the sum of its squares, each
      weighted by how much of it reaches a result. That is 0 only if all its values are.
    - the weight, its `parts` sums of squares, its copy, and its scales followed by its norms. The
      copy has a matrix of outputs by inputs for each product and tap. The top slab writes these.
    - flags to clear.
    """
    sweep, taps = rows.sweep, math.prod(rows.filter)
    at_once = 16 if transform.steps[1] == 1 else 8  # outputs, whose products fill the registers
    blocks = cdiv(sweep.outputs, at_once) * cdiv(sweep.inputs, _INPUTS.value) * taps
    gains = zip(transform.result.gains, transform.filter.squares, strict=True)
    run, image = _prepare(
        problem.device,
        problem.source,
        rows,
        (sweep.source, sweep.padding, transform.image),
        {"energy": torch.float32, "weight": problem.weight.dtype, "weight_squares": torch.float64}
        | {"filters": torch.float16, "weight_scales": torch.float32, "flags": torch.int32},
        {"weight_blocks": 0 if rows.top else blocks, "outputs": sweep.outputs, "parts": parts}
        | {"taps": (taps, rows.filter[2])},
        {"WEIGHT_WINDOW": transform.filter.window, "WEIGHT_SUMS": transform.filter.forth}
        | {"OUTPUTS": at_once, "STEPS": transform.steps}
        | {"GAINS": by_value([*map(math.prod, gains)]), "SPLIT": split}
        | {"MIRRORED": problem.direction == "grad_input"},
    )
    shape = (transform.products * (1 + split) * taps * sweep.outputs, sweep.inputs)
    return run, image, Operand.packed(shape, "nchw", torch.float16)


def by_channel(
    problem: Problem, rows: Rows, transform: Transform, split: bool, of_grad: bool
) -> tuple[Callable[..., None], Operand]:
    """A launch for one factor of a weight gradient, and its copy. It takes the factor, its scales
    by channel and the copy."""
    sweep = rows.sweep
    absent = dict.fromkeys(
        ("energy", "weight", "weight_squares", "filters", "weight_scales", "flags")
    )
    frames = (
        (sweep.source, sweep.padding, transform.image),
        (sweep.target, (0, 0, 0), transform.result),
    )
    run, packed = _prepare(
        problem.device,
        problem.grad if of_grad else problem.source,
        rows,
        frames[of_grad],
        absent,
        {"weight_blocks": 0, "outputs": 0, "parts": 0, "taps": (0, 0)},
        {"STEPS": transform.steps, "SPLIT": split, "MIRRORED": False}
        | dict.fromkeys(("WEIGHT_WINDOW", "WEIGHT_SUMS", "OUTPUTS"), 0)
        | {"GAINS": by_value(transform.result.gains)},
    )
    return lambda *tensors: run(*tensors, *absent.values()), packed


def _prepare(
    device: torch.device,
    image: Operand,
    rows: Rows,
    frame: tuple[Shape, Shape, Side],
    tensors: Mapping[str, torch.dtype | None],
    scalars: dict[str, Any],
    constants: dict[str, Any],
) -> tuple[Callable[..., None], Operand]:
    """`frame` is the image's size, its padding and its side of the transform."""
    channels, planar, (size, padding, side) = image.shape[1], "nhwc" not in image.layouts, frame
    tile = tilings.of_copies(channels, planar, constants["STEPS"], packs=True)
    run = launch.prepare(
        _pack,
        device,
        (cdiv(rows.total, tile.rows) + scalars["weight_blocks"],),
        {"image": image.dtype, "scales": torch.float32, "packed": torch.float16, **tensors},
        {
            "rows": rows.total,
            "channels": channels,
            **rows.divisors,
            "size": size,
            "padding": (padding[0], padding[1] - rows.top, padding[2]),
            **scalars,
        },
        {**constants, **tile.constants, "PLANAR": planar}
        | {"WINDOW": side.window, "SUMS": side.forth, "PRODUCTS": len(side.squares)},
        divisors={"channels": 8, "outputs": 8},
        warps=tile.warps,
    )
    matrices = len(side.squares) * (1 + constants["SPLIT"])
    return run, Operand.packed((matrices * rows.total, channels), "nchw", torch.float16)
