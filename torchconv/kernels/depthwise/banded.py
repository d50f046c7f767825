"""Depthwise forward and input gradient on tensor cores, for large filters of stride 1 in NCHW.

A block multiplies some patches' windows by their channel's banded matrix (see bands.py). That is
never stored whole. Its columns are shifts of the filter's rows, so a first kernel writes each row
at 8 shifts, among which every column is an aligned run. Loads from L2 bound the speed.
"""

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import launch, target
from torchconv.kernels.common import products, routines
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.pipeline import Loop
from torchconv.kernels.common.products import Form, product, rounded
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.depthwise import bands
from torchconv.problem import Operand, Problem, Routine

_BLOCK = 1024


@triton.jit
def _shift(
    weight: tl.tensor,
    shifted: tl.tensor,
    size: tl.tensor,
    FILTER_ROWS: tl.constexpr,
    FILTER_COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    FLIP: tl.constexpr,
    BLOCK: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """`shifted` is [parts, channels, FILTER_ROWS, 8, SPAN]."""
    TAPS: tl.constexpr = FILTER_ROWS * FILTER_COLUMNS
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row, column = index // (8 * SPAN), index % SPAN - index // SPAN % 8
    tap = row % FILTER_ROWS * FILTER_COLUMNS + column
    if FLIP:
        tap = -tap + (TAPS - 1)
    mask = (index < size) & (column >= 0) & (column < FILTER_COLUMNS)
    value = tl.load(weight + row // FILTER_ROWS * TAPS + tap, mask, 0.0)
    products.store(shifted + index, value, index < size, size, FORM)


@triton.jit
def _convolve(
    source: tl.tensor,
    shifted: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    channels: tl.tensor,
    patches: tl.tensor,
    abreast: tl.tensor,
    across: tl.tensor,
    source_rows: tl.tensor,
    source_columns: tl.tensor,
    target_rows: tl.tensor,
    target_columns: tl.tensor,
    row_padding: tl.tensor,
    column_padding: tl.tensor,
    first_column: tl.tensor,
    FILTER_ROWS: tl.constexpr,
    PATCHES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPAN: tl.constexpr,
    FORM: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    blocks = tl.cdiv(patches, PATCHES)
    channel, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * PATCHES
    patch = first + tl.arange(0, PATCHES)[:, None]
    sample, top, left = bands.locate(patch, abreast, across, ROWS, COLUMNS)
    plane = sample * channels + channel
    window_top = tl.where(patch < patches, top - row_padding, source_rows)
    window_column = left + first_column + tl.arange(0, CHUNK)[None, :]
    window = source + ((plane * source_rows + window_top) * source_columns + window_column)

    row = tl.arange(0, ROWS * COLUMNS)[None, :] // COLUMNS
    column = tl.arange(0, ROWS * COLUMNS)[None, :] % COLUMNS
    start = column - column_padding
    along = first_column + tl.arange(0, CHUNK)[:, None] - (start >> 3) * 8
    band = shifted + (((channel * FILTER_ROWS - row) * 8 + (start & 7)) * SPAN + along)
    size = channels * (FILTER_ROWS * 8 * SPAN)

    last = tl.minimum(first + PATCHES, patches) - 1
    begin = tl.maximum(row_padding - last // abreast * ROWS, 0)
    end = tl.minimum(source_rows + row_padding - first // abreast * ROWS, FILTER_ROWS + ROWS - 1)
    total = tl.zeros((PATCHES, ROWS * COLUMNS), tl.float32)
    for step in range(begin * CHUNKS, end * CHUNKS):
        down, right = step // CHUNKS, step % CHUNKS * CHUNK
        mask = (window_top + down >= 0) & (window_top + down < source_rows)
        mask &= (window_column + right >= 0) & (window_column + right < source_columns)
        x = tl.load(window + (down * source_columns + right), mask, 0.0)
        in_band = (down - row >= 0) & (down - row < FILTER_ROWS)
        in_band &= (along + right >= 0) & (along + right < SPAN)
        w = products.load(band + (down * (8 * SPAN) + right), in_band, size, 0, FORM)
        total = product(rounded(x, FORM), w, total)

    index = (plane * target_rows + top + row) * target_columns + left + column
    inside = (patch < patches) & (top + row < target_rows) & (left + column < target_columns)
    if bias is not None:
        bias = tl.load(bias + channel)
    deliver(total, bias, residual, target, index, inside, EPILOGUE)


def _fitted(tile: bands.Tile, problem: Problem, form: Form) -> bands.Tile:
    if form.split:
        # Lower patches leave registers for the second set of sums.
        tile = tile._replace(rows=max(tile.rows // 2, 1), chunk=min(tile.chunk, form.split))
    sides = tile.patches, tile.rows * tile.columns, tile.chunk
    loop = Loop(*sides, tile.stages, problem.dtype.itemsize, form, stored=True)
    loop = loop.fitted(target.of(problem.device))
    return tile._replace(chunk=loop.depth, stages=loop.stages)


def prepare(problem: Problem, tile: bands.Tile, form: Form) -> tuple[Routine, int]:
    """A routine for NCHW, and its scratch bytes."""
    tile = _fitted(tile, problem, form)
    scalars, constants, divisors = bands.cut(problem, tile)
    channels, _, filter_rows, filter_columns = problem.geometry.lifted(2).weight
    device, dtype = problem.device, problem.weight.dtype
    span = cdiv(filter_columns + 7, 8) * 8
    size = channels * filter_rows * 8 * span
    if form.parts * size > 2**30:
        raise Refusal("its indexes have 32 bits")
    shift = launch.prepare(
        _shift,
        device,
        [cdiv(size, _BLOCK)],
        {"weight": dtype, "shifted": dtype},
        {"size": size},
        {
            "FILTER_ROWS": filter_rows,
            "FILTER_COLUMNS": filter_columns,
            "SPAN": span,
            "FLIP": problem.direction == "grad_input",
            "BLOCK": _BLOCK,
            "FORM": form,
        },
        divisors={"size": 16},
    )
    convolve = routines.prepare(
        _convolve,
        problem,
        [channels * cdiv(scalars["patches"], tile.patches)],
        scalars,
        {**constants, "SPAN": span, "FORM": form},
        divisors=divisors,
        warps=tile.warps,
        stages=tile.stages,
    )
    shifted = Operand.packed((form.parts * size,), "nchw", dtype)
    return routines.on_copy(convolve, "weight", shift, shifted, device), shifted.nbytes
