"""Checks a plan against float64 before its first use.

cuDNN accepts some problems that its engines get wrong, and some engines round partial sums without
saying so. Only running them shows which.
"""

from __future__ import annotations

import contextlib
import math
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from torchconv import rounding
from torchconv.errors import Refusal, WrongResultWarning
from torchconv.policy import Policy
from torchconv.problem import EIGHT_BIT, Operand, Problem
from torchconv.tuning import oracle, quantized_data
from torchconv.tuning.measure import Operands
from torchconv.tuning.survey import Choice

# The relative error that rounding to each format leaves in normally distributed values. TF32
# rounds both operands, and the others the result.
_ROUNDING = {
    "float64": 1e-14,  # with room for the oracle's own
    "float32": 2.6e-8,
    "tf32": 2.9e-4,
    "float16": 2.1e-4,
    "bfloat16": 1.7e-3,
}
# What FFT and Winograd may reach. A larger error is a fault whatever the plan.
_TRANSFORM_BOUNDS = {
    "float64": 1e-13,
    "float32": 1e-4,
    "tf32": 1e-2,
    "float16": 1e-2,
    "bfloat16": 8e-2,
}
# What a quantized plan may add to the rounding of its result. int8 sums are exact, which leaves a
# float32 epilogue. Hopper's tensor cores keep about 14 bits of a float8 sum.
_QUANTIZED_BOUNDS = {"int8": 2e-6, "float8_e4m3fn": 2e-3}
_TRUE_HALF_BOUND = 2e-2
_TRUNCATED_TF32 = 1e-3  # Truncating both operands leaves 8e-4.
_MOST_TRUNCATION = 5e-3

_MOST_SAMPLES, _LEAST_SAMPLES, _MOST_PRODUCTS = 512, 16, 2**26
# Fewer distinct samples tell a wrong result from a right one, but not one rounding from two.
_SAMPLES_TO_JUDGE_ROUNDING = 64


def check(problem: Problem, policy: Policy, choice: Choice) -> None:
    judge(problem, policy, choice, relative_error(problem, policy, choice))


@torch.no_grad()
def check_on(operands: Sequence[Any], problem: Problem, policy: Policy, choice: Choice) -> None:
    """For when test data does not fit. The caller's shows a wrong plan, but not a sloppy one."""
    first, second, bias, residual = operands
    assert first is not None and second is not None
    terms, samples = _counts(problem)
    with _plainly():
        positions = _positions(problem.result.shape, samples, 0).to(problem.device)
        exact = oracle.values(problem, operands, positions)
        found = choice.plan.run(first, second, bias, residual)[tuple(positions)]
    scale = exact.norm().item()
    if problem.quantized:
        errors = _beyond_rounding(found, exact)
    else:
        # Real data can cancel, so the error is set against the size that the terms have.
        wide = torch.promote_types(first.dtype, torch.float32)
        sizes = [vector_norm(t, dtype=wide).item() / math.sqrt(t.numel()) for t in (first, second)]
        errors, scale = found - exact, scale + math.sqrt(samples * terms) * math.prod(sizes)
    if 0 < scale < math.inf and not found.double().isinf().any():
        error = errors.norm().item() / scale
        judge(problem, policy, replace(choice, loses_precision=True), error)


def relative_error(problem: Problem, policy: Policy, choice: Choice) -> float:
    """On generated data, at sampled positions. NaN if any element of the result is not finite.

    A quantized problem's error leaves out the rounding of its result, which would hide the rest.
    """
    with _plainly():
        return _measure(problem, policy, choice, *_counts(problem))


def judge(problem: Problem, policy: Policy, choice: Choice, error: float) -> None:
    """Raises Refusal if the plan is less precise than it should be, and warns if it is wrong."""
    terms, samples = _counts(problem)
    usual, loose = _bounds(problem, policy, terms)
    if not error <= 10 * loose:
        warnings.warn(
            f"torchconv will not use {choice.name} in {choice.layout} for {problem}: on test "
            f"data its relative error was {error:.1e}",
            WrongResultWarning,
            stacklevel=2,
        )
        raise Refusal(f"it gave a wrong result on test data (relative error {error:.1e})")
    judged = min(samples, problem.result.numel) >= _SAMPLES_TO_JUDGE_ROUNDING
    bound = usual if judged and not choice.loses_precision else loose
    if choice.plan.may_truncate:
        bound = max(bound, _TRUNCATED_TF32)
    if error > bound:
        raise Refusal(f"its relative error on test data is {error:.1e}, and {bound:.1e} is allowed")


def _bounds(problem: Problem, policy: Policy, terms: int) -> tuple[float, float]:
    """The error of a direct sum, and the most that any right plan may have."""
    if problem.quantized:
        return _QUANTIZED_BOUNDS[policy.precision], max(_QUANTIZED_BOUNDS.values())
    if policy.accumulate == "float16":
        # Half-precision partial sums lose more the longer they are.
        bound = max(_TRUE_HALF_BOUND, 2**-11 * math.sqrt(terms))
        return bound, bound
    result_format = str(problem.result.dtype).removeprefix("torch.")
    coarsest = max(policy.precision, result_format, key=_ROUNDING.__getitem__)
    usual = _usual_error(problem, policy, coarsest, terms)
    return usual, max(_TRANSFORM_BOUNDS[coarsest], usual)


def _plainly() -> contextlib.ExitStack:
    """Outside autograd, autocast, and the vmap of batched gradients, which forbids random data."""
    state: Any = torch._C
    stack, vmap = (
        contextlib.ExitStack(),
        state.DispatchKeySet(state._parse_dispatch_key("VmapMode")),
    )
    stack.enter_context(torch.no_grad())
    stack.enter_context(state._DisableAutocast())
    stack.enter_context(state._ExcludeDispatchKeyGuard(vmap))
    return stack


def _counts(problem: Problem) -> tuple[int, int]:
    """The terms in one element's sum, and the elements to compare."""
    terms = math.prod(oracle.reduction_shape(problem))
    return terms, min(max(_MOST_PRODUCTS // terms, _LEAST_SAMPLES), _MOST_SAMPLES)


def _usual_error(problem: Problem, policy: Policy, coarsest: str, terms: int) -> float:
    """A little under twice PyTorch's error, which rounds again for each step of an epilogue."""
    single = policy.accumulate == "float32"
    # What adding the terms one after another loses. Any other order loses less.
    summing = 0.28 * 2**-24 * math.sqrt(terms) if single else 0
    error = math.hypot(_ROUNDING[coarsest], summing) * (3.2 if problem.has_epilogue else 1.8)
    # Tensor cores truncate as they add, so their error grows with the length of the sum itself.
    truncating = single and problem.on_gpu and policy.may_use_tensor_cores
    return error + (min(2**-30 * terms, _MOST_TRUNCATION) if truncating else 0)


def _measure(problem: Problem, policy: Policy, choice: Choice, terms: int, samples: int) -> float:
    # Each plan gets data of its own, so that no memory still holds the right answer.
    seed = zlib.crc32(f"{choice.name} {choice.layout}".encode())
    positions = _positions(problem.result.shape, samples, seed).to(problem.device)
    if problem.quantized:
        return _measure_quantized(problem, choice, positions, seed)
    generator = torch.Generator(problem.device).manual_seed(seed)

    def generate(operand: Operand, spread: float) -> Tensor:
        span = 1 + sum((n - 1) * s for n, s in zip(operand.shape, operand.strides, strict=True))
        memory = torch.empty(span, dtype=policy.dtype, device=problem.device)
        memory = memory.normal_(0, spread, generator=generator).to(operand.dtype)
        return memory.as_strided(operand.shape, operand.strides)

    first, second = (generate(operand, terms**-0.25) for operand in (problem.first, problem.second))
    bias, residual = (t and generate(t, 0.5) for t in (problem.bias, problem.residual))
    exact = oracle.values(problem, (first, second, bias, residual), positions)
    result = _run_over(math.nan, problem, choice, (first, second, bias, residual))
    # Results are of size 1, except where padding or an activation leaves next to nothing.
    scale = exact.norm().clamp(min=0.1 * math.sqrt(samples))
    return torch.where(
        result.amax().isfinite(), (result[tuple(positions)] - exact).norm() / scale, math.nan
    ).item()


def _measure_quantized(problem: Problem, choice: Choice, positions: Tensor, seed: int) -> float:
    operands = quantized_data.operands(problem, seed)
    exact = oracle.values(problem, operands, positions)
    if problem.result.dtype in EIGHT_BIT:
        # int8 has no NaN, so an unwritten element shows by keeping whatever it held.
        result, again = (_run_over(value, problem, choice, operands) for value in (0, 1))
        whole = torch.equal(result.view(torch.int8), again.view(torch.int8))
    else:
        result = _run_over(math.nan, problem, choice, operands)
        whole = bool(result.amax().isfinite())
    least = 0.1 * quantized_data.spread(result.dtype) * math.sqrt(len(exact))
    errors = _beyond_rounding(result[tuple(positions)], exact)
    return (errors.norm() / exact.norm().clamp(min=least)).item() if whole else math.nan


def _beyond_rounding(found: Tensor, exact: Tensor) -> Tensor:
    """How much further each element is from the truth than the nearest value of its dtype."""
    nearest = rounding.saturate(exact, found.dtype)
    return ((found.double() - exact).abs() - (nearest.double() - exact).abs()).clamp(min=0)


def _run_over(value: float, problem: Problem, choice: Choice, operands: Operands) -> Tensor:
    """The plan's result, in memory that held `value`."""
    result = problem.result.empty(problem.device).fill_(value)
    # Some engines read scratch memory that they never wrote. These bytes are NaN in any format.
    torch.full((choice.plan.workspace_bytes or 0,), 0xFF, dtype=torch.uint8, device=problem.device)
    if choice.plan.write:
        choice.plan.write(*operands, result)
        return result
    del result  # The allocator tends to hand this block to the plan.
    return choice.plan.run(*operands)


def _positions(shape: tuple[int, ...], count: int, seed: int) -> Tensor:
    """Random elements, a quarter of them on borders, with the very first and the very last."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(2, len(shape), count, generator=generator, dtype=torch.float64, device="cpu")
    sizes = torch.tensor(shape, device="cpu")[:, None]
    positions = (draws[0] * sizes).long()
    edges = draws[1, :, : count // 4]
    edges[:, 0], edges[:, 1] = 0, 1
    near = positions[:, : count // 4]
    near.copy_(torch.where(edges < 0.3, 0, torch.where(edges > 0.7, sizes - 1, near)))
    return positions
