"""How large a plan's error may be, from the precision and the length of its sums."""

from __future__ import annotations

import math
from typing import NamedTuple

from torchconv.backends.protocol import Plan
from torchconv.policy import Policy
from torchconv.problem import Problem
from torchconv.tuning import oracle
from torchconv.tuning.float_data import Kind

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
# Below this, which of two float32 sums is the better is a matter of their order.
_FLOAT32_NOISE = 1e-6


class Error(NamedTuple):
    """What a plan did on one kind of data. Sizes are relative to that of the result."""

    kind: Kind | None  # None: the caller's data, which may be of one sign
    size: float  # NaN if any element of the result is not finite
    # The root of the sum of the squared terms: 1 for random signs, and more where terms cancel.
    terms: float
    samples: int


class Bounds(NamedTuple):
    certain: float  # within twice PyTorch's error, whichever kernel that runs
    direct: float  # within twice that of a direct sum in the worst order
    loose: float  # the most that any right plan has


def of(problem: Problem, policy: Policy, plan: Plan, error: Error) -> Bounds:
    if problem.quantized:
        bound = _QUANTIZED_BOUNDS[policy.precision]
        return Bounds(bound, bound, max(_QUANTIZED_BOUNDS.values()))
    count = math.prod(oracle.reduction_shape(problem))
    if policy.accumulate == "float16":
        # Half-precision partial sums lose more the longer they are.
        return Bounds(*[max(_TRUE_HALF_BOUND, 2**-11 * math.sqrt(count))] * 3)

    formats = policy.precision, str(problem.result.dtype).removeprefix("torch.")
    coarsest = max(formats, key=_ROUNDING.__getitem__)
    one_sign = error.kind in (Kind.ONE_SIGN, None)
    partial_sums = max(error.terms, 1)
    result = max(_ROUNDING[name] for name in formats if name != "tf32")
    operands = _ROUNDING["tf32"] * error.terms if policy.precision == "tf32" else 0
    # What adding the terms one after another loses. Any other order loses less.
    summing = (0.28 * 2**-24 * math.sqrt(count) + 1e-14) * partial_sums
    if policy.accumulate == "float64":
        summing = _ROUNDING["float64"] * (partial_sums - 1)
    # PyTorch rounds again for each step of an epilogue.
    factor = 3.2 if problem.has_epilogue else 1.8
    direct = factor * math.hypot(result, operands, summing)
    if plan.may_truncate:
        direct = max(direct, _TRUNCATED_TF32 * partial_sums)
    if problem.on_gpu and policy.accumulate == "float32":
        direct += _truncation(policy, plan, one_sign, count) * partial_sums
    certain = math.hypot(factor * result, 1.8 * operands, _FLOAT32_NOISE * partial_sums)
    loose = max(_TRANSFORM_BOUNDS[coarsest] * partial_sums, direct)
    if one_sign and policy.accumulate == "float32":
        # In a long float32 sum, the smaller terms come to leave no trace.
        loose += min(0.1 * (count * 2**-24) ** 2, 0.05)
    return Bounds(min(certain, direct), direct, loose)


def _truncation(policy: Policy, plan: Plan, one_sign: bool, count: int) -> float:
    """Tensor cores truncate as they add, so their error grows with the length of the sum itself."""
    if policy.may_use_tensor_cores:
        return min(2**-30 * count, _MOST_TRUNCATION) * (16 if one_sign else 1)
    # Products of split operands leave the tensor cores after a few dozen terms.
    return 2**-22 if plan.tensor_cores else 0
