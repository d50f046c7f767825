"""The matrix products, all in one launch. The tensor cores bound it.

Each block stays for many tiles, and loads by tensor descriptors. Without a transform it applies the
epilogue itself. Winograd's products are stored for `finish`: to keep them in registers takes tiles
so small that it is a fifth slower, which is more than the pass over memory costs.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
import triton.language as tl

from torchconv.jit import launch, target
from torchconv.kernels.common.epilogue import Epilogue
from torchconv.kernels.common.products import slices
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.dense import repair
from torchconv.kernels.dense.pack import LOW
from torchconv.kernels.dense.rows import Rows, locate, offset_of, position, write
from torchconv.kernels.dense.scales import inverse
from torchconv.kernels.dense.tilings import Tiling
from torchconv.problem import Activation, Operand, Problem

# Below this, what its factors lost to underflow outweighs what they lost to rounding.
_LEAST_SUM = tl.constexpr(4.0)
# Brings a sum back into float16's range.
SHRINK = tl.constexpr(2.0**-18)
_DESCRIPTORS = 6
_PIECE = tl.constexpr(32)  # columns that leave the registers at a time


@triton.jit
def split_step(
    high: tl.tensor,
    low: tl.tensor,
    other_high: tl.tensor,
    other_low: tl.tensor,
    total: tl.tensor,
    rest: tl.tensor,
) -> tuple:
    """The whole is (total + rest) / LOW. Tensor cores truncate, so the large terms leave them."""
    part = tl.dot(high, other_high)
    rest = tl.dot(high, other_low, tl.dot(low, other_high, rest))
    return tl.fma(part, LOW, total), rest


@triton.jit
def _keep(
    total: tl.tensor, products: tl.tensor, row: tl.tensor, column: tl.tensor, outputs: tl.tensor
) -> None:
    row, column = row + tl.arange(0, total.shape[0]), column + tl.arange(0, total.shape[1])
    tl.store(
        products + row[:, None] * outputs + column, total * SHRINK, (column < outputs)[None, :]
    )


@triton.jit
def _deliver(
    total: tl.tensor,
    tensors: tl.tuple,
    bias: tl.tensor,
    residual: tl.tensor,
    place: tl.tuple,
    column: tl.tensor,
    outputs: tl.tensor,
    size: tl.tuple,
    PLANAR: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """Returns each row's count of doubts."""
    scales, result, unscale = tensors
    pieces, doubts = slices(total, 1, _PIECE), tl.zeros((total.shape[0],), tl.float32)
    for at in tl.static_range(len(pieces)):
        channel = column + at * _PIECE + tl.arange(0, _PIECE)
        exists = channel < outputs
        scale = tl.load(scales + channel, exists, 1.0)
        counts = tl.load(scales + outputs + channel, exists, 0.0) != 0
        doubts += tl.sum(repair.doubts(pieces[at], _LEAST_SUM, counts[None, :]), 1)
        value = pieces[at] * inverse(scale)[None, :] * unscale[:, None]
        write(value, bias, residual, result, *place, channel, outputs, size, PLANAR, EPILOGUE)
    return doubts


@triton.jit
def _multiply(
    image: tl.tensor,
    filters: tl.tensor,
    result: tl.tensor,
    scales: tl.tensor,
    sample_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    marks: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    matrices: tl.tensor,
    tiles: tl.tensor,
    segments: tl.tuple,
    reach: tl.tuple,
    planes: tl.tuple,
    by_depth: tl.tuple,
    by_height: tl.tuple,
    by_width: tl.tuple,
    size: tl.tuple,
    marks_apart: tl.tensor,
    FILTER: tl.constexpr,
    SPLIT: tl.constexpr,
    PLANAR: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TAIL: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPECIALISE: tl.constexpr,
    BULK_STORE: tl.constexpr,
    FLATTEN: tl.constexpr,
    STAGGER: tl.constexpr,
) -> None:
    LAYER: tl.constexpr = FILTER[1] * FILTER[2]  # the taps at one depth
    taps = FILTER[0] * LAYER
    a = tl.make_tensor_descriptor(image, [matrices * rows, inputs], [inputs, 1], [BLOCK_M, BLOCK_K])
    filter_rows = matrices * taps * outputs
    b = tl.make_tensor_descriptor(filters, [filter_rows, inputs], [inputs, 1], [BLOCK_N, BLOCK_K])
    if TAIL:
        b_tail = tl.make_tensor_descriptor(
            filters, [filter_rows, inputs], [inputs, 1], [TAIL, BLOCK_K]
        )
    count, length, apart = segments
    down, across = tl.cdiv(length, BLOCK_M), tl.cdiv(outputs, BLOCK_N + TAIL)
    chunks = tl.cdiv(inputs, BLOCK_K)
    if BULK_STORE:
        shape = [tiles // across * BLOCK_M, outputs]
        products = tl.make_tensor_descriptor(result, shape, [outputs, 1], [BLOCK_M, BLOCK_N])
    whole = taps * chunks
    if FLATTEN:
        tl.assume(whole > 0)
    if STAGGER:
        if tl.program_id(0) * 2 >= tl.num_programs(0):
            tl.inline_asm_elementwise(
                "nanosleep.u32 $1; mov.u32 $0, 0;",
                "=r,r",
                [taps * chunks * STAGGER],
                tl.int32,
                False,
                1,
            )
    for tile in tl.range(
        tl.program_id(0), tiles, tl.num_programs(0), flatten=FLATTEN, warp_specialize=SPECIALISE
    ):
        column, line = tile % across * (BLOCK_N + TAIL), tile // across
        first, segment, product = line % down * BLOCK_M, line // down % count, line // down // count
        start = segment * apart + first
        near, steps = 0, whole
        if FILTER[0] > 1:
            # The taps that meet nothing but planes of padding are left out, as for a first frame.
            plane, before, depth, dilation = planes
            nearest, farthest = first // plane, (tl.minimum(first + BLOCK_M, length) - 1) // plane
            near = tl.minimum(tl.cdiv(tl.maximum(before - farthest, 0), dilation), FILTER[0] - 1)
            far = tl.minimum(tl.cdiv(tl.maximum(before + depth - nearest, 0), dilation), FILTER[0])
            steps = tl.maximum(far - near, 1) * LAYER * chunks
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if SPLIT:
            rest = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if TAIL:
            tail = tl.zeros((BLOCK_M, TAIL), tl.float32)
        for step in range(steps):
            tap, k = near * LAYER + step // chunks, step % chunks * BLOCK_K
            m = product * rows + start + offset_of(tap, reach, FILTER)
            n = (product * taps + tap) * outputs + column
            x, w = a.load([m, k]), b.load([n, k])
            if SPLIT:
                low, w_low = a.load([m + rows, k]), b.load([n + taps * outputs, k])
                total, rest = split_step(x, low, w.T, w_low.T, total, rest)
            else:
                if TAIL:
                    w_tail = b_tail.load([n + BLOCK_N, k])
                total = tl.dot(x, w.T, total)
                if TAIL:
                    tail = tl.dot(x, w_tail.T, tail)
        if SPLIT:
            total = (total + rest) * (1 / LOW)
        if BULK_STORE:
            products.store([line * BLOCK_M, column], (total * SHRINK).to(tl.float16))
        elif marks is None:
            _keep(total, result, line * BLOCK_M, column, outputs)
            if TAIL:
                _keep(tail, result, line * BLOCK_M, column + BLOCK_N, outputs)
        else:
            at = tl.arange(0, BLOCK_M)
            sample, d, h, w = locate(start + at, by_depth, by_height, by_width)
            number, inside = position(d, h, w, size)
            inside &= first + at < length
            tensors = scales, result, inverse(tl.load(sample_scales + sample, inside, 1.0))
            place = sample, number, inside
            doubts = _deliver(
                total, tensors, bias, residual, place, column, outputs, size, PLANAR, EPILOGUE
            )
            if TAIL:
                doubts += _deliver(
                    tail,
                    tensors,
                    bias,
                    residual,
                    place,
                    column + BLOCK_N,
                    outputs,
                    size,
                    PLANAR,
                    EPILOGUE,
                )
            repair.mark(marks, tile % across * marks_apart, *place, size, repair.counted(doubts))


def rows_of_products(rows: Rows, tiling: Tiling) -> int:
    """Those that a segment of one product takes where they are stored: whole tiles."""
    return cdiv(rows.segments[1], tiling.rows) * tiling.rows


def tiles(rows: Rows, products: int, tiling: Tiling) -> int:
    down = products * rows.segments[0] * cdiv(rows.segments[1], tiling.rows)
    return down * cdiv(rows.sweep.outputs, tiling.width)


def prepare(
    problem: Problem, rows: Rows, tiling: Tiling, products: Operand | None, count: int = 1
) -> Callable[..., None]:
    """Takes the two copies and the `count` products. Without those, it takes the copies, the result,
    the weight's scales, the image's, the bias, the residual and the marks."""
    sweep, device, total = rows.sweep, problem.device, tiles(rows, count, tiling)
    last = {"scales": torch.float32, "sample_scales": torch.float32}
    last |= {name: (t := getattr(problem, name)) and t.dtype for name in ("bias", "residual")}
    last |= {"marks": torch.int8}
    plane = rows.pitch[1] * rows.pitch[2]
    bulk = bool(products and products.dtype == torch.float16 and tiling.stores_in_bulk)
    run = with_descriptors(
        _multiply,
        device,
        total,
        tiling,
        {"image": torch.float16, "filters": torch.float16}
        | {"result": (products or problem.result).dtype}
        | (dict.fromkeys(last) if products else last),
        {"rows": rows.total, "inputs": sweep.inputs, "outputs": sweep.outputs}
        | {"matrices": count * (1 + tiling.split), "tiles": total, "segments": rows.segments}
        | {"reach": rows.reach}
        | {"planes": (plane, sweep.padding[0], sweep.source[0], sweep.dilation[0])}
        | rows.divisors
        | {"size": sweep.target, "marks_apart": repair.marks_for(rows, tiling.width).shape[1]},
        {
            "FILTER": rows.filter,
            "TAIL": tiling.tail,
            "BULK_STORE": bulk,
            "FLATTEN": tiling.flatten,
            "STAGGER": tiling.stagger,
        }
        | {"PLANAR": not products and "nhwc" not in problem.result.layouts}
        | {"EPILOGUE": Epilogue(*(Activation() if products else problem.activation))},
        divisors={"inputs": 8, "outputs": 8},
    )
    return (lambda *tensors: run(*tensors, *[None] * len(last))) if products else run


def with_descriptors(
    kernel: Any,
    device: torch.device,
    tiles: int,
    tiling: Tiling,
    tensors: Mapping[str, torch.dtype | None],
    scalars: Mapping[str, launch.Scalar],
    constants: Mapping[str, Any],
    **options: Any,
) -> Callable[..., None]:
    """As `launch.prepare`, for a kernel whose blocks stay. It allocates their descriptors."""
    scratch = descriptors(device, tiling)
    shape = {"BLOCK_M": tiling.rows, "BLOCK_N": tiling.columns, "BLOCK_K": tiling.depth}
    run = launch.prepare(
        kernel,
        device,
        (min(tiles, scratch.shape[0]),),
        tensors,
        scalars,
        {**constants, **shape, "SPLIT": tiling.split, "SPECIALISE": tiling.specialised},
        warps=tiling.warps,
        stages=tiling.stages,
        descriptors=_DESCRIPTORS,
        **options,
    )
    return lambda *tensors: run(*tensors, scratch.empty(device))


def descriptors(device: torch.device, tiling: Tiling) -> Operand:
    """The memory for those of as many blocks as run at once."""
    blocks = tiling.resident * target.of(device).multiprocessors
    return Operand.packed((blocks, _DESCRIPTORS, launch.DESCRIPTOR_BYTES), "nchw", torch.int8)
