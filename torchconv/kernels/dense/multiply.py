"""The matrix products, all in one launch. The tensor cores bound it.

Each block stays for many tiles, and loads by tensor descriptors. Without a transform it applies the
epilogue itself. Winograd's products are stored for `finish`, since keeping them in registers takes
tiles so small that the pass over memory costs less. `hopper` has a faster kernel for that GPU.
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
from torchconv.kernels.dense import repair, tiles
from torchconv.kernels.dense.pack import LOW
from torchconv.kernels.dense.rows import Rows
from torchconv.kernels.dense.tiles import SHRINK
from torchconv.kernels.dense.tilings import Tiling
from torchconv.problem import Activation, Operand, Problem

_DESCRIPTORS = 4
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
    count: tl.tensor,
    segments: tl.tuple,
    reach: tl.tuple,
    planes: tl.tuple,
    by_depth: tl.tuple,
    by_height: tl.tuple,
    by_width: tl.tuple,
    size: tl.tuple,
    marks_apart: tl.tensor,
    FILTER: tl.constexpr,
    PLANAR: tl.constexpr,
    EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    filter_rows = FILTER[0] * FILTER[1] * FILTER[2] * outputs
    a = tl.make_tensor_descriptor(image, [matrices * rows, inputs], [inputs, 1], [BLOCK_M, BLOCK_K])
    b = tl.make_tensor_descriptor(
        filters, [matrices * filter_rows, inputs], [inputs, 1], [BLOCK_N, BLOCK_K]
    )
    across, chunks, at = tl.cdiv(outputs, BLOCK_N), tl.cdiv(inputs, BLOCK_K), tl.arange(0, BLOCK_M)
    for tile in range(tl.program_id(0), count, tl.num_programs(0)):
        product, row, column, height, near, taps = tiles.find(
            tile, outputs, segments, planes, FILTER, BLOCK_M, BLOCK_N
        )
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if SPLIT:
            rest = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(taps * chunks):
            tap, k = near + step // chunks, step % chunks * BLOCK_K
            m, n = tiles.sources(product, row, column, tap, rows, outputs, reach, FILTER)
            x, w = a.load([m, k]), b.load([n, k])
            if SPLIT:
                low, w_low = a.load([m + rows, k]), b.load([n + filter_rows, k])
                total, rest = split_step(x, low, w.T, w_low.T, total, rest)
            else:
                total = tl.dot(x, w.T, total)
        if SPLIT:
            total = (total + rest) * (1 / LOW)
        if marks is None:
            channel = column + tl.arange(0, BLOCK_N)[None, :]
            index = (tile // across * BLOCK_M + at)[:, None] * outputs + channel
            tl.store(result + index, total * SHRINK, channel < outputs)
        else:
            own = tiles.places(
                row + at, at < height, sample_scales, by_depth, by_height, by_width, size
            )
            pieces, doubts = slices(total, 1, _PIECE), tl.zeros((BLOCK_M,), tl.float32)
            for piece in tl.static_range(len(pieces)):
                channel = column + piece * _PIECE + tl.arange(0, _PIECE)
                doubts += tiles.deliver(
                    pieces[piece],
                    own,
                    channel,
                    scales,
                    bias,
                    residual,
                    result,
                    outputs,
                    size,
                    PLANAR,
                    EPILOGUE,
                )
            block = tile % across * marks_apart
            repair.mark(marks, block, own[0], own[1], own[2], size, repair.counted(doubts))


def rows_of_products(rows: Rows, tiling: Tiling) -> int:
    """Those that a segment of one product takes where they are stored: whole tiles."""
    return cdiv(rows.segments[1], tiling.rows) * tiling.rows


def prepare(
    problem: Problem, rows: Rows, tiling: Tiling, products: Operand | None
) -> Callable[..., None]:
    """Takes cleared flags, the two copies and the products. Without products it takes the result,
    the weight's scales, the image's, the bias, the residual and the marks."""
    sweep, device, matrices = rows.sweep, problem.device, products.shape[0] if products else 1
    down = matrices * rows.segments[0] * cdiv(rows.segments[1], tiling.rows)
    count, plane = down * cdiv(sweep.outputs, tiling.width), rows.pitch[1] * rows.pitch[2]
    last: dict[str, Any] = {"scales": torch.float32, "sample_scales": torch.float32}
    last |= {name: (t := getattr(problem, name)) and t.dtype for name in ("bias", "residual")}
    last |= {"marks": torch.int8}
    tensors: dict[str, Any] = {
        "image": torch.float16,
        "filters": torch.float16,
        "result": (products or problem.result).dtype,
    }
    tensors |= dict.fromkeys(last) if products else last
    scalars: dict[str, Any] = {"rows": rows.total, "inputs": sweep.inputs, "outputs": sweep.outputs}
    scalars |= {"matrices": matrices * (1 + tiling.split), "count": count}
    scalars |= {"segments": rows.segments, "reach": rows.reach}
    scalars |= {"planes": (plane, sweep.padding[0], sweep.source[0], sweep.dilation[0])}
    scalars |= {**rows.divisors, "size": sweep.target}
    scalars |= {"marks_apart": repair.marks_for(rows, tiling.width).shape[1]}
    constants = {
        "FILTER": rows.filter,
        "PLANAR": not products and "nhwc" not in problem.result.layouts,
    }
    constants |= {"EPILOGUE": Epilogue(*(Activation() if products else problem.activation))}
    absent = [None] * len(last) if products else []
    if not tiling.specialised:
        constants |= {"SPLIT": tiling.split}
        run = with_descriptors(_multiply, device, count, tiling, tensors, scalars, constants)
        return lambda flags, *given: run(*given, *absent)

    from torchconv.kernels.dense import hopper

    tensors |= {"partial": torch.float32, "flags": torch.int32}
    constants |= {"TAIL": tiling.tail, "STAGES": tiling.stages}
    partial, blocks = scratch(device, tiling)[1], count * hopper.MOST_SHARERS.value
    run = with_descriptors(
        hopper.multiply, device, blocks, tiling, tensors, scalars, constants, hopper.REGISTERS
    )
    return lambda flags, *given: run(*given, *absent, partial.empty(device), flags)


def with_descriptors(
    kernel: Any,
    device: torch.device,
    most_blocks: int,
    tiling: Tiling,
    tensors: Mapping[str, torch.dtype | None],
    scalars: Mapping[str, launch.Scalar],
    constants: Mapping[str, Any],
    registers: int | None = None,
) -> Callable[..., None]:
    """As `launch.prepare`, for a kernel whose blocks stay. It allocates their descriptors."""
    descriptors = scratch(device, tiling)[0]
    run = launch.prepare(
        kernel,
        device,
        (min(most_blocks, descriptors.shape[0]),),
        tensors,
        scalars,
        {**constants, "BLOCK_M": tiling.rows, "BLOCK_N": tiling.columns, "BLOCK_K": tiling.depth},
        divisors={"inputs": 8, "outputs": 8},
        warps=tiling.warps,
        stages=tiling.stages,
        registers=registers,
        descriptors=_DESCRIPTORS,
    )
    return lambda *tensors: run(*tensors, descriptors.empty(device))


def scratch(device: torch.device, tiling: Tiling) -> list[Operand]:
    """For each block that runs at once, its descriptors and, on Hopper, a tile of partial sums."""
    blocks = tiling.resident * target.of(device).multiprocessors
    descriptors = Operand.packed(
        (blocks, _DESCRIPTORS, launch.DESCRIPTOR_BYTES), "nchw", torch.int8
    )
    partial = Operand.packed((blocks, tiling.rows, tiling.width), "nchw", torch.float32)
    return [descriptors, partial][: 1 + tiling.specialised]
