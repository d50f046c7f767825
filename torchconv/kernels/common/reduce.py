"""Adds up float32 partial sums in a fixed order, and applies the epilogue.

A block takes a few neighbouring sums through all the parts, a tile at a time. A small result's
parts are still in L2, so latency bounds it. Memory bandwidth bounds a large one.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import launch
from torchconv.kernels.common import routines
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.sizes import cdiv
from torchconv.problem import Inputs, Operand, Outputs, Problem, Routine


@triton.jit
def sum_parts(
    partials: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """The sums at `index` over all the parts, of `size` elements each. It loads PARTS at once."""
    totals = tl.zeros((PARTS, index.shape[0]), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        present = part < parts if mask is None else (part < parts) & mask
        totals += tl.load(partials + part * size + index, present, 0.0)
    return tl.sum(totals, 0)


@triton.jit
def _add_up(
    partials: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    parts: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    run: tl.tensor,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    SUMS: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * SUMS + tl.arange(0, SUMS)
    total = sum_parts(partials, index, index < size, parts, size, PARTS)
    if bias is not None:
        bias = tl.load(bias + index % CHANNELS)
    cell = index // run
    place = (cell % columns * rows + cell // columns) * run + index % run
    deliver(total, bias, residual, target, place, index < size, EPILOGUE)


class Tile(NamedTuple):
    """What a block loads at once."""

    parts: int
    sums: int
    warps: int
    vector: int  # divides a part's size


def first_pass(problem: Problem) -> Problem:
    """What a kernel that writes partial sums is prepared for."""
    return replace(problem.without_epilogue(), result=replace(problem.result, dtype=torch.float32))


def second_pass(problem: Problem, numel: int) -> Problem:
    """What the kernel that adds them up is prepared for. They are its source."""
    return replace(problem, source=Operand.packed((numel,), "nchw", torch.float32))


def after(
    multiply: Routine, problem: Problem, parts: int, tile: Tile, columns: int, run: int
) -> tuple[Routine, int]:
    """Follows a routine that writes partial sums with their sum. Also gives their bytes.

    A part lies as [rows, columns, run], and the result as [columns, rows, run]. With a bias, a run
    is made of whole positions in NHWC.
    """
    size, rows = problem.result.numel, problem.result.numel // (columns * run)
    if parts * size > 2**30:
        raise Refusal("its partial sums' indexes have 32 bits")
    adding, channels = second_pass(problem, parts * size), problem.bias.numel if problem.bias else 1
    add_up = routines.prepare(
        _add_up,
        adding,
        [cdiv(size, tile.sums)],
        {"parts": parts, "size": size, "rows": rows, "columns": columns, "run": run},
        {"CHANNELS": channels, "PARTS": tile.parts, "SUMS": tile.sums},
        reads=("source", "bias", "residual"),
        divisors={"size": tile.vector, "run": launch.divisor(run, most=tile.vector)},
        warps=tile.warps,
    )
    return in_two_passes(multiply, add_up, adding)


def in_two_passes(multiply: Routine, add_up: Routine, adding: Problem) -> tuple[Routine, int]:
    """`adding` is the `second_pass`. Also gives the bytes of the partial sums."""
    empty, device = adding.source.empty, adding.device

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        partials = empty(device)
        multiply(Inputs(inputs.source, inputs.weight, inputs.grad), Outputs(partials))
        add_up(Inputs(partials, None, None, inputs.bias, inputs.residual), outputs)

    return routine, adding.source.nbytes
