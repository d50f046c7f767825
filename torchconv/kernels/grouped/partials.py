"""Adds float32 partial results in a fixed order, and applies the epilogue to a channels-last sum.

Memory bandwidth bounds it, or for a weight gradient the launch.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.grouped.tiles import deliver
from torchconv.problem import Problem


@triton.jit
def _add(
    partials: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    splits: tl.tensor,
    numel: tl.tensor,
    batch: tl.tensor,
    line: tl.tensor,
    CHANNELS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros((SPLITS, BLOCK), tl.float32)
    for first in range(0, splits, SPLITS):
        split = first + tl.arange(0, SPLITS)[:, None]
        mask = (split < splits) & (index < numel)[None, :]
        totals += tl.load(partials + split * numel + index[None, :], mask, 0.0)
    exists = index < numel
    if bias is not None:
        bias = tl.load(bias + index % CHANNELS)
    # The partial sums have the lines of all samples interleaved.
    lines = index // line
    index = (lines % batch * (numel // (batch * line)) + lines // batch) * line + index % line
    deliver(tl.sum(totals, 0), bias, residual, target, index, exists, ACTIVATION, SLOPE)


def prepare(problem: Problem, splits: int) -> Callable[..., None]:
    """A function of (partials, bias, residual, result)."""
    result = problem.result
    weight = problem.direction == "grad_weight"
    # A small weight has too few elements to occupy the GPU, and many partial sums of each.
    at_once, block = (32, 64) if weight and result.numel < 2**16 else (4, 512)
    batch = 1 if weight else result.shape[0]
    line = result.numel if weight else result.shape[1] * result.shape[-1]
    vector = launch.divisor(result.numel if weight else result.shape[1], most=4)
    return launch.prepare(
        _add,
        problem.device,
        [triton.cdiv(result.numel, block)],
        {
            "partials": torch.float32,
            "bias": problem.bias.dtype if problem.bias else None,
            "residual": problem.residual.dtype if problem.residual else None,
            "target": result.dtype,
        },
        {"splits": splits, "numel": result.numel, "batch": batch, "line": line},
        {
            "CHANNELS": result.shape[1] if problem.bias else 1,
            "SPLITS": at_once,
            "BLOCK": block,
            "ACTIVATION": problem.activation.name,
            "SLOPE": problem.activation.slope,
        },
        divisors={"numel": vector, "line": vector},
    )
