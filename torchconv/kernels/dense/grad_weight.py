"""A weight gradient: for each product and tap, one matrix product that sums over the rows.

The rows are cut into parts, so that the GPU is full and no sum stays long in the tensor cores. A
last launch adds the parts, undoes the transform and the scales, and judges each tile. One that is
in doubt is computed directly, then and there.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch, target
from torchconv.kernels.common.products import Form
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense import pack, repair, scales, winograd
from torchconv.kernels.dense.finish import TILE_NOISE
from torchconv.kernels.dense.multiply import split_step, with_descriptors
from torchconv.kernels.dense.pack import LOW
from torchconv.kernels.dense.rows import (
    Rows,
    by_axes,
    locate,
    offset_of,
    position,
    read,
    transformed,
)
from torchconv.kernels.dense.scales import inverse, of_channels
from torchconv.kernels.dense.tiles import LEAST_SUM
from torchconv.kernels.dense.tilings import Tiling
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.problem import Inputs, Operand, Outputs, Problem, Routine

_LONGEST_SUM = 2**14  # rows, unless the parts would take more than this memory
_MOST_BYTES = 2**28
_TILE = tl.constexpr(32)


@triton.jit
def _channel_scales(
    squares: tl.tensor, scales: tl.tensor, parts: tl.tensor, channels: tl.tensor, MOST: tl.constexpr
) -> None:
    channel = tl.program_id(0) * 8 + tl.arange(0, 8)
    scale, norm = of_channels(squares, parts, channel, channels, MOST)
    tl.store(scales + channel, scale)
    tl.store(scales + channels + channel, norm)


@triton.jit
def _correlate(
    grad: tl.tensor,
    image: tl.tensor,
    partial: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    matrices: tl.tensor,
    products: tl.tensor,
    tiles: tl.tensor,
    steps: tl.tensor,
    share: tl.tensor,
    reach: tl.tuple,
    FILTER: tl.constexpr,
    SPLIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    TAPS: tl.constexpr = FILTER[0] * FILTER[1] * FILTER[2]
    # With an axis for the matrices, rows past the end of one are zeros.
    a = tl.make_tensor_descriptor(
        grad, [matrices, rows, outputs], [rows * outputs, outputs, 1], [1, BLOCK_K, BLOCK_M]
    )
    b = tl.make_tensor_descriptor(
        image, [matrices, rows, inputs], [rows * inputs, inputs, 1], [1, BLOCK_K, BLOCK_N]
    )
    down, across = tl.cdiv(outputs, BLOCK_M), tl.cdiv(inputs, BLOCK_N)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        n, m, sheet = (
            tile % across * BLOCK_N,
            tile // across % down * BLOCK_M,
            tile // across // down,
        )
        product, part = sheet // TAPS % products, sheet // TAPS // products
        offset = offset_of(sheet % TAPS, reach, FILTER)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if SPLIT:
            rest = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(part * share, tl.minimum((part + 1) * share, steps)):
            g = a.load([product, step * BLOCK_K, m]).reshape(BLOCK_K, BLOCK_M)
            x = b.load([product, step * BLOCK_K + offset, n]).reshape(BLOCK_K, BLOCK_N)
            if SPLIT:
                g_low = a.load([1, step * BLOCK_K, m]).reshape(BLOCK_K, BLOCK_M)
                x_low = b.load([1, step * BLOCK_K + offset, n]).reshape(BLOCK_K, BLOCK_N)
                total, rest = split_step(g.T, g_low.T, x, x_low, total, rest)
            else:
                total = tl.dot(g.T, x, total)
        if SPLIT:
            total = (total + rest) * (1 / LOW)
        output, input = m + tl.arange(0, BLOCK_M)[:, None], n + tl.arange(0, BLOCK_N)[None, :]
        index = (sheet * outputs + output) * inputs + input
        tl.store(partial + index, total, (output < outputs) & (input < inputs))


@triton.jit
def _gather(
    partial: tl.tensor,
    grad_scales: tl.tensor,
    source_scales: tl.tensor,
    grad: tl.tensor,
    source: tl.tensor,
    result: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    parts: tl.tensor,
    positions: tl.tensor,
    by_depth: tl.tuple,
    by_height: tl.tuple,
    by_width: tl.tuple,
    source_size: tl.tuple,
    size: tl.tuple,
    padding: tl.tuple,
    dilation: tl.tuple,
    HEIGHT: tl.constexpr,
    BACK: tl.constexpr,
    GAINS: tl.constexpr,
    LEAST: tl.constexpr,
    NOISE: tl.constexpr,
    FILTER: tl.constexpr,
    PLANAR_GRAD: tl.constexpr,
    PLANAR_SOURCE: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    input = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    output = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    sheet, sheets = tl.program_id(2), tl.num_programs(2)
    exists = (output < outputs)[:, None] & (input < inputs)[None, :]
    pointer = partial + (sheet * outputs + output[:, None]) * inputs + input[None, :]
    apart, sums = sheets * outputs * inputs, ()  # type: tl.tensor, tuple
    squares = tl.zeros((_TILE, _TILE), tl.float32)
    for product in tl.static_range(len(GAINS)):
        total = tl.zeros((_TILE, _TILE), tl.float32)
        for part in tl.range(parts, loop_unroll_factor=4 if HEIGHT == 1 else 1):
            total += tl.load(pointer + (part * len(GAINS) + product) * apart, exists, 0.0)
        sums += (total,)
        squares += total * total * GAINS[product]

    grad_norm = tl.load(grad_scales + outputs + output, output < outputs, 0.0)
    source_norm = tl.load(source_scales + inputs + input, input < inputs, 0.0)
    norm = grad_norm[:, None] * source_norm[None, :]
    down, across = tl.sum((grad_norm != 0).to(tl.int32)), tl.sum((source_norm != 0).to(tl.int32))
    doubts = repair.counted(tl.sum(repair.doubts(squares, LEAST, norm != 0)))
    in_doubt = repair.is_half(doubts, tl.minimum(down, across))
    grad_unscale = inverse(tl.load(grad_scales + output, output < outputs, 1.0))[:, None]
    source_unscale = inverse(tl.load(source_scales + input, input < inputs, 1.0))[None, :]
    first = sheet // FILTER[2] * HEIGHT * FILTER[2] + sheet % FILTER[2]
    target = result + (output[:, None] * sheets * HEIGHT + first) * inputs + input[None, :]
    signal = tl.zeros((_TILE, _TILE), tl.float32)
    values = transformed(sums, 1.0, BACK, HEIGHT)
    for at in tl.static_range(HEIGHT):
        value = values[at]
        signal += value * value
        tl.store(target + at * FILTER[2] * inputs, value * source_unscale * grad_unscale, exists)
    if HEIGHT > 1:
        spare = TILE_NOISE * signal / HEIGHT / (norm * norm) - NOISE / positions
        in_doubt |= tl.sum(tl.where(norm > 0, spare, 0.0)) < 0

    if in_doubt:
        tl.debug_barrier()  # Other threads may write these elements this time.
        for again in range(HEIGHT):
            tap = first + again * FILTER[2]
            whole = tl.zeros((_TILE, _TILE), tl.float32)
            for start in range(0, positions, 4096):
                some = tl.zeros((_TILE, _TILE), tl.float32)
                for near in range(start, tl.minimum(start + 4096, positions), 64):
                    number = near + tl.arange(0, 64)
                    sample, d, h, w = locate(number, by_depth, by_height, by_width)
                    own, _ = position(d, h, w, size)
                    place, inside = repair.tapped(
                        d, h, w, tap, source_size, padding, dilation, FILTER
                    )
                    g = read(
                        grad, sample, own, number < positions, output, outputs, size, PLANAR_GRAD
                    )
                    inside &= number < positions
                    x = read(
                        source, sample, place, inside, input, inputs, source_size, PLANAR_SOURCE
                    )
                    some = repair.directly(g.T, x, some, FORM)
                whole += some
            tl.store(target + again * FILTER[2] * inputs, whole, exists)


def prepare(
    problem: Problem, steps: winograd.Steps, tiling: Tiling, form: Form
) -> tuple[Routine, list[Operand]]:
    """For packed tensors, a channels-last result and no transform along the width.

    Also gives the scratch at its peak.
    """
    sweep, device = Sweep.of(problem.geometry, problem.direction, 1), problem.device
    rows, transform = Rows.of(sweep, steps), winograd.transform(steps)
    pack_grad, of_grad = _packing(problem, rows, transform, tiling.split, of_grad=True)
    pack_source, of_source = _packing(problem, rows, transform, tiling.split, of_grad=False)
    correlate, partial = _correlation(device, rows, transform.products, tiling)
    gather = _gathering(problem, transform, partial, form)

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        grad, grad_scales = pack_grad(inputs.grad)
        image, source_scales = pack_source(inputs.source)
        correlate(grad, image, sums := partial.empty(device))
        gather(sums, grad_scales, source_scales, inputs.grad, inputs.source, outputs.result)

    return routine, [*of_grad, *of_source, partial]


def _packing(
    problem: Problem, rows: Rows, transform: winograd.Transform, split: bool, of_grad: bool
) -> tuple[Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]], list[Operand]]:
    """From a factor to its copy, and to its scales followed by its norms."""
    operand, most = (problem.grad, scales.LAST) if of_grad else (problem.source, scales.FIRST)
    channels, device = operand.shape[1], problem.device
    survey, squares = scales.survey(device, operand, 1)
    settle = launch.prepare(
        _channel_scales,
        device,
        (channels // 8,),
        {"squares": squares.dtype, "scales": torch.float32},
        {"parts": squares.shape[0], "channels": channels},
        {"MOST": most.value},
    )
    copy, packed = pack.by_channel(problem, rows, transform, split, of_grad)
    scratch = [squares, Operand.packed((2, channels), "nchw", torch.float32), packed]

    def run(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        squares, by_channel, packed = (one.empty(device) for one in scratch)
        survey(tensor, squares, None, None)
        settle(squares, by_channel)
        copy(tensor, by_channel, packed)
        return packed, by_channel

    return run, scratch


def _correlation(
    device: torch.device, rows: Rows, products: int, tiling: Tiling
) -> tuple[Callable[..., None], Operand]:
    sweep, (count, length, apart) = rows.sweep, rows.segments
    steps = cdiv((count - 1) * apart + length, tiling.depth)
    shape = (products * math.prod(rows.filter), sweep.outputs, sweep.inputs)
    tiles = shape[0] * cdiv(sweep.outputs, tiling.rows) * cdiv(sweep.inputs, tiling.columns)
    blocks = tiling.resident * target.of(device).multiprocessors
    most = max(_MOST_BYTES // (4 * math.prod(shape)), 1)
    least = min(cdiv(steps * tiling.depth, _LONGEST_SUM), most)

    def cost(parts: int) -> int:
        """In steps. A tile's partial sums take as long as about 20 to write and to read again."""
        return cdiv(tiles * parts, blocks) * (cdiv(steps, parts) + 20)

    share = cdiv(steps, min(range(least, min(least + cdiv(8 * blocks, tiles), most) + 1), key=cost))
    parts = cdiv(steps, share)
    run = with_descriptors(
        _correlate,
        device,
        tiles * parts,
        tiling,
        {"grad": torch.float16, "image": torch.float16, "partial": torch.float32},
        {"rows": rows.total, "inputs": sweep.inputs, "outputs": sweep.outputs}
        | {"matrices": products * (1 + tiling.split), "products": products, "tiles": tiles * parts}
        | {"steps": steps, "share": share, "reach": rows.reach},
        {"FILTER": rows.filter, "SPLIT": tiling.split},
    )
    return run, Operand.packed((parts, *shape), "nchw", torch.float32)


def _gathering(
    problem: Problem, transform: winograd.Transform, partial: Operand, form: Form
) -> Callable[..., None]:
    sweep, gains = Sweep.of(problem.geometry, problem.direction, 1), transform.filter.gains
    squares = transform.image.squares, transform.result.squares
    # The variance that rounding both factors leaves, over their norms and in each position.
    noise = 2 * (transform.steps[0] + 2) * sum(map(math.prod, zip(gains, *squares, strict=True)))
    blocks = (cdiv(channels, _TILE.value) for channels in (sweep.inputs, sweep.outputs))
    return launch.prepare(
        _gather,
        problem.device,
        (*blocks, partial.shape[1] // transform.products),
        dict.fromkeys(("partial", "grad_scales", "source_scales"), torch.float32)
        | dict.fromkeys(("grad", "source", "result"), problem.dtype),
        {"inputs": sweep.inputs, "outputs": sweep.outputs, "parts": partial.shape[0]}
        | {"positions": sweep.batch * math.prod(sweep.target)}
        | by_axes(sweep.target)
        | {"source_size": sweep.source, "size": sweep.target}
        | {"padding": sweep.padding, "dilation": sweep.dilation},
        {"HEIGHT": transform.filter.window[0], "BACK": transform.filter.back, "GAINS": gains}
        | {"LEAST": sum(gains) * LEAST_SUM.value**2, "NOISE": noise, "FILTER": sweep.filter}
        | {"PLANAR_GRAD": "nhwc" not in problem.grad.layouts}
        | {"PLANAR_SOURCE": "nhwc" not in problem.source.layouts, "FORM": form},
        divisors={"inputs": 8, "outputs": 8},
    )
