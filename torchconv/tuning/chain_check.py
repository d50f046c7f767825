"""Test data for a chain, and the check of its plan against float64.

Pixels have nothing to do with each other once the statistics are known, so some are checked whole:
those at the ends of each axis, at the seams of its pieces and of its padding, and a few at random.
"""

from __future__ import annotations

import itertools
import math
import random
import zlib
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv.backends.memory.chains import Parts
from torchconv.backends.protocol import Plan
from torchconv.memory_problem import ChainInputs, ChainProblem, MemoryOutputs
from torchconv.tuning import trials

# The error that float32 arithmetic may leave, relative to the size of a value.
_NOISE = 2e-5
# A chain may have poles, near which no arithmetic is precise. This share of the values may be off.
_OUTLIERS = 0.002
# As bits, a NaN in every float type, and not one that arithmetic makes.
_UNWRITTEN = -2


def operands(problem: ChainProblem, seed: int = 0) -> ChainInputs:
    generator = torch.Generator(problem.device).manual_seed(seed)
    inputs = ChainInputs(trials.memory(operand, problem.device) for operand in problem.inputs)
    for tensor in inputs:
        trials.span(tensor).normal_(0.5, 1, generator=generator)
    return inputs


def excess(problem: ChainProblem, plan: Plan, name: str) -> float:
    """The error over what is allowed. Infinite if an element was left unwritten."""
    seed = zlib.crc32(name.encode())
    picks = [_picks(problem, axis, random.Random(seed)) for axis in range(len(problem.sizes))]
    with trials.apart(problem):
        inputs = operands(problem, seed)
        exact = _expected(problem, inputs, picks, torch.float64)
        if exact.isnan().double().mean() > 0.4:  # It takes roots or logarithms.
            for tensor in inputs:
                trials.span(tensor).abs_()
            exact = _expected(problem, inputs, picks, torch.float64)
        pytorchs = _expected(problem, inputs, picks, torch.float32)
        result = problem.result.empty(problem.device)
        bits = trials.span(result).view(torch.int16 if result.itemsize == 2 else torch.int32)
        bits.fill_(_UNWRITTEN)
        plan.write(inputs, MemoryOutputs(result))  # type: ignore[misc, arg-type]
        if (bits == _UNWRITTEN).any():
            return math.inf
        found = _take([[*pick] for pick in picks], result)
        return _ratio(problem, found, exact, pytorchs)


def _picks(problem: ChainProblem, axis: int, rng: random.Random) -> dict[int, int]:
    """Some places in the result, each with its place in the concatenation, or -1 for a zero."""
    chain, extent = problem.chain, problem.sizes[axis]
    if axis == 1:
        return {place: place for place in range(extent)}
    before, after = chain.padding[axis - 2] if axis and chain.padding else (0, 0)
    places = torch.arange(1, extent - before - after + 1, dtype=torch.float64, device="cpu")
    if before or after:
        places = F.pad(places[None], (before, after), chain.mode)[0]
    sizes = [problem.shapes[piece][axis] for piece in chain.pieces if axis == chain.axis]
    seams = [0, *itertools.accumulate(sizes, initial=before), extent - after, extent]
    count = (0, 64, 8, 3)[len(problem.sizes) - 2] if axis else 1
    chosen = {*rng.choices(range(extent), k=count), *seams, *(seam - 1 for seam in seams)}
    return {place: int(places[place]) - 1 for place in sorted(chosen) if 0 <= place < extent}


def _take(places: list[Any], tensor: Tensor) -> Tensor:
    """The channels stay, as does an axis that is broadcast."""
    axes = [axis for axis in range(tensor.dim()) if axis != 1 and tensor.shape[axis] > 1]
    indexes = [places[axis] if axis in axes else range(n) for axis, n in enumerate(tensor.shape)]
    return tensor[_grid(indexes, tensor.device)]


def _grid(indexes: list[Any], device: torch.device) -> tuple[Tensor, ...]:
    return torch.meshgrid(*(torch.tensor(some, device=device) for some in indexes), indexing="ij")


def _expected(
    problem: ChainProblem, inputs: ChainInputs, picks: list[dict[int, int]], dtype: torch.dtype
) -> Tensor:
    chain, parts, offset = problem.chain, Parts(problem, inputs, dtype), 0
    expected = torch.zeros([*map(len, picks)], dtype=torch.float64, device=problem.device)
    for piece in chain.pieces:
        shape, own = problem.shapes[piece], []
        for axis, pick in enumerate(picks):
            local = (place - offset * (axis == chain.axis) for place in pick.values())
            own.append({at: place for at, place in enumerate(local) if 0 <= place < shape[axis]})
        part = parts.of(piece, partial(_take, [[*its.values()] for its in own]))
        expected[_grid([[*its] for its in own], problem.device)] = part.double()
        offset += shape[chain.axis]
    return expected


def _ratio(problem: ChainProblem, found: Tensor, exact: Tensor, pytorchs: Tensor) -> float:
    info, names = torch.finfo(found.dtype), {op[0] for op in problem.chain.ops}
    # Where a chain rounds on its way, a value near a tie may go either way.
    ties = [2 * torch.finfo(getattr(torch, n)).eps for n in names & {"float16", "bfloat16"}]
    size = exact.abs()
    typical = size.where(size.isfinite() & (size > 0), math.nan).nanmedian().nan_to_num(0)
    allowed = (size * info.eps).clamp(min=info.smallest_normal * info.eps)
    allowed += max([_NOISE, *ties]) * (size + typical) + 8 * (pytorchs - exact).abs()
    ratios = ((found - exact).abs() / allowed).nan_to_num(math.inf, math.inf)
    for right in (exact, pytorchs):
        ratios[(found == right.to(found.dtype)) | (found.isnan() & right.isnan())] = 0
    return ratios.flatten().sort().values[-1 - int(_OUTLIERS * ratios.numel())].item()
