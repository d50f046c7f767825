"""Adds up a depthwise weight gradient's partial sums in a fixed order.

They are float32, laid out as [parts, taps, channels]. A block takes a few neighbouring sums through
all the parts. They are still in L2, so its latency is the bound.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import launch
from torchconv.problem import Inputs, Outputs, Problem, Routine

_ELEMENTS = 4096  # that a block loads at once


class TwoPasses(NamedTuple):
    routine: Routine
    workspace_bytes: int


@triton.jit
def _add_up(
    partials: tl.tensor,
    grad_weight: tl.tensor,
    parts: tl.tensor,
    taps: tl.tensor,
    channels: tl.tensor,
    PARTS: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    size = taps * channels
    index = tl.program_id(0) * SUMS + tl.arange(0, SUMS)
    total = tl.zeros((PARTS, SUMS), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        total += tl.load(partials + part * size + index, (part < parts) & (index < size), 0.0)
    target = grad_weight + index % channels * taps + index // channels
    tl.store(target, tl.sum(total, 0), index < size)


def after(first_pass: Callable[..., None], problem: Problem, parts: int) -> TwoPasses:
    """`first_pass` is a function of (grad_output, input, partial sums)."""
    size, channels, device = problem.result.numel, problem.result.shape[0], problem.device
    if parts * size > 2**30:
        raise Refusal("its partial sums' indexes have 32 bits")
    sums = 8 if size < 8192 and parts > 64 else 32 if parts > 32 else 128
    add_up = launch.prepare(
        _add_up,
        device,
        [triton.cdiv(size, sums)],
        {"partials": torch.float32, "grad_weight": problem.result.dtype},
        {"parts": parts, "taps": size // channels, "channels": channels},
        {"PARTS": _ELEMENTS // sums, "SUMS": sums},
        divisors={"channels": launch.divisor(channels, most=4)},
        warps=8,
    )

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        partials = torch.empty(parts * size, dtype=torch.float32, device=device)
        first_pass(inputs.grad, inputs.source, partials)
        add_up(partials, outputs.result)

    return TwoPasses(routine, 4 * parts * size)
