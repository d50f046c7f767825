"""Checks a plan against float64 before its first use.

cuDNN and cuBLAS accept some problems that their kernels get wrong, and some kernels round operands
or partial sums without saying so. Only running them shows which.
"""

from __future__ import annotations

import math
import warnings
import zlib

import torch
from torch import Tensor

from torchconv import rounding
from torchconv.backends import aten
from torchconv.backends.protocol import Plan
from torchconv.errors import BehindPytorch, Refusal, WrongResultWarning
from torchconv.memory_problem import ChainProblem, MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import EIGHT_BIT, Inputs, Outputs, Problem
from torchconv.tuning import (
    bounds,
    chain_check,
    float_data,
    memory_check,
    oracle,
    precision,
    quantized_data,
    statistics_check,
    trials,
)
from torchconv.tuning.bounds import Error
from torchconv.tuning.float_data import Kind
from torchconv.tuning.survey import Choice

_MOST_SAMPLES = 512
# For a whole check and for a spot check: the fewest samples, and the products that they may take.
_THOROUGH, _SPOT = (16, 2**24), (4, 2**21)
# From this many distinct samples on, chance no longer has a part in the measured error.
_ENOUGH_SAMPLES = 64
# An engine that rounds float32 to TF32 without saying so stays below this, and is not wrong.
_LEAST_WRONG = 3e-3


def check(problem: Problem, policy: Policy, choice: Choice) -> None:
    """Raises Refusal if the plan is less precise than it should be, and warns if it is wrong."""
    if isinstance(problem, MemoryProblem):
        return _check_memory(problem, choice)
    _check(problem, policy, choice, _kinds(problem, policy, choice), _THOROUGH)


def spot_check(problem: Problem, policy: Policy, choice: Choice) -> None:
    """As `check` at a fraction of its cost, for a plan that has passed that at another size."""
    if isinstance(problem, MemoryProblem):
        return _check_memory(problem, choice)
    _check(problem, policy, choice, [Kind.SIGNS], _SPOT)


def _check_memory(problem: MemoryProblem, choice: Choice) -> None:
    if choice.plan.is_pytorchs:
        return
    if isinstance(problem, ChainProblem):
        excess = chain_check.excess(problem, choice.plan, choice.name)
    else:
        excess = memory_check.excess(problem, choice.plan, choice.name)
    _require_within(problem, choice.name, excess, "its error on test data")


def _check_statistics(problem: Problem, name: str, inputs: Inputs, result: Tensor) -> None:
    excess = statistics_check.excess(problem, inputs, result)
    _require_within(problem, name, excess, "the error of its statistics")


def _require_within(problem: Problem | MemoryProblem, name: str, excess: float, what: str) -> None:
    if not excess <= 1:
        words = f"{what} is {excess:.3g} times what is allowed"
        message = f"torchconv will not use {name} for {problem}: {words}"
        warnings.warn(message, WrongResultWarning, stacklevel=2)
        raise Refusal(f"it gave a wrong result: {words}")


def check_on(inputs: Inputs, problem: Problem, policy: Policy, choice: Choice) -> bool:
    """For when test data does not fit. The caller's shows a wrong plan, but not a sloppy one.

    Returns False if it could show nothing, as zeros and infinities can't.
    """
    with trials.apart(problem):
        positions = _positions(problem, _SPOT, 0)
        exact, terms = oracle.values(problem, inputs, positions)
        result = choice.plan.run(inputs).result
        found = result[tuple(positions)].double()
    # Real data can cancel, so the error is set against the size that the terms have.
    scale = max(exact.norm().item(), 0 if problem.quantized else terms.norm().item())
    if not (0 < scale < math.inf and terms.any()) or found.isinf().any():
        return False
    size = _beyond_rounding(found, exact, problem).norm().item() / scale
    _judge_roughly(problem, policy, choice, Error(None, size, 1.0, len(exact)))
    if choice.plan.measures:
        with trials.apart(problem):
            if not (result.amax() - result.amin()).isfinite():
                return False
            _check_statistics(problem, choice.name, inputs, result)
    return True


def relative_error(problem: Problem, policy: Policy, choice: Choice) -> float:
    """On random signs, at sampled positions. NaN if any element of the result is not finite.

    A quantized problem's error leaves out the rounding of its result, which would hide the rest.
    """
    with trials.apart(problem):
        return _Trial(problem, policy, choice, Kind.SIGNS, _THOROUGH).error(choice.plan).size


def _check(
    problem: Problem, policy: Policy, choice: Choice, kinds: list[Kind], effort: tuple[int, int]
) -> None:
    if choice.plan.is_pytorchs:
        _check_pytorchs(problem, policy, choice)
        if choice.plan.measures:
            with trials.apart(problem):
                _Trial(problem, policy, choice, Kind.ONE_SIGN, _SPOT).error(choice.plan)
        return
    comparable = _is_held_to_pytorch(problem, policy)
    for kind in kinds:
        with trials.apart(problem):
            trial = _Trial(problem, policy, choice, kind, effort)
            error = trial.error(choice.plan)
            certain = _judge(problem, policy, choice, error)
            for plan in aten.users_calls(problem, policy) if comparable and not certain else ():
                theirs = trial.error(plan).size
                # A false alarm in a spot check would cost a search.
                if error.size > 2 * theirs * (_chance(error) if effort == _SPOT else 1):
                    raise BehindPytorch(f"{_words(error)}, and PyTorch's is {theirs:.1e}")
            del trial


def _kinds(problem: Problem, policy: Policy, choice: Choice) -> list[Kind]:
    if choice.loses_precision or policy.accumulate == "float16":
        return [Kind.SIGNS]  # They are known to fail the others, and were asked for.
    # Eight bits have no room for a large mean or for outliers.
    return [Kind.SIGNS, Kind.ONE_SIGN] if problem.quantized else list(Kind)


def _check_pytorchs(problem: Problem, policy: Policy, choice: Choice) -> None:
    """Its own call is taken as it is, but where we know that it can be far off."""
    pointwise = problem.direction == "grad_weight" and max(problem.geometry.filter) == 1
    may_drop_terms = pointwise and problem.on_gpu and policy.dtype.itemsize == 2
    if precision.as_permitted(problem, policy) or (may_drop_terms and not policy.algorithm):
        with trials.apart(problem):
            trial = _Trial(problem, policy, choice, Kind.SIGNS, (_THOROUGH[0], _SPOT[1]))
            error = trial.error(choice.plan)
        _, direct, loose = bounds.of(problem, policy, choice.plan, error)
        if not error.size <= (loose if policy.algorithm else min(4 * direct, loose)):
            raise Refusal(_words(error))


def _is_held_to_pytorch(problem: Problem, policy: Policy) -> bool:
    asked = policy.algorithm or policy.tensor_cores or policy.accumulate == "float16"
    free = policy.auto_precision and not (asked or problem.quantized)
    return free and trials.may_call_pytorch(problem, policy)


def _judge(problem: Problem, policy: Policy, choice: Choice, error: Error) -> bool:
    """Raises Refusal, or returns whether the error is surely within twice PyTorch's."""
    certain, direct, loose = bounds.of(problem, policy, choice.plan, error)
    # A pin asks for the algorithm as it is, with whatever hard data does to it.
    hard = error.kind is not Kind.SIGNS and not problem.quantized
    as_it_is = choice.loses_precision or (
        policy.algorithm and (hard or choice.backend == aten.NAME)
    )
    _require(problem, choice, error, loose if as_it_is else direct * _chance(error), loose)
    return error.size <= certain


def _judge_roughly(problem: Problem, policy: Policy, choice: Choice, error: Error) -> None:
    """The caller's data may be harder than ours, and its operands may have to be rounded."""
    _, direct, loose = bounds.of(problem, policy, choice.plan, error)
    asked = choice.loses_precision or policy.algorithm or not policy.auto_precision
    _require(problem, choice, error, loose if asked else 3 * direct, loose)


def _require(problem: Problem, choice: Choice, error: Error, bound: float, loose: float) -> None:
    if not error.size <= max(10 * loose, _LEAST_WRONG * (choice.precision == "float32")):
        warnings.warn(
            f"torchconv will not use {choice.name} in {choice.layout} for {problem}: "
            + _words(error),
            WrongResultWarning,
            stacklevel=2,
        )
        raise Refusal(f"it gave a wrong result: {_words(error)}")
    if error.size > min(bound, loose):
        raise Refusal(f"{_words(error)}, and {min(bound, loose):.1e} is allowed")


def _chance(error: Error) -> float:
    """By what factor an error may be overstated, for lack of samples."""
    return 1 + 4 / math.sqrt(error.samples) if error.samples < _ENOUGH_SAMPLES else 1


def _words(error: Error) -> str:
    data = f"test data with {error.kind.value}" if error.kind else "your tensors"
    return f"its relative error on {data} is {error.size:.1e}"


class _Trial:
    """Generated operands, and the exact result at some positions."""

    def __init__(
        self, problem: Problem, policy: Policy, choice: Choice, kind: Kind, effort: tuple[int, int]
    ) -> None:
        # Each plan gets data of its own, so that no memory still holds the right answer.
        seed = zlib.crc32(f"{choice.name} {choice.layout} {kind.name}".encode())
        self._problem, self._kind, self._name = problem, kind, choice.name
        self._inputs = (
            quantized_data.operands(problem, seed, kind is Kind.ONE_SIGN)
            if problem.quantized
            else float_data.operands(problem, policy.dtype, kind, seed)
        )
        # Padding keeps a large mean from cancelling at the borders.
        positions = _positions(problem, effort, seed, borders=kind is not Kind.LARGE_MEAN)
        self._index = tuple(positions)
        self._exact, self._terms = (
            part.cpu() for part in oracle.values(problem, self._inputs, positions)
        )

    def error(self, plan: Plan) -> Error:
        """Of its result. Raises Refusal if that is finite, and its statistics are wrong."""
        problem, exact = self._problem, self._exact
        if problem.result.dtype in EIGHT_BIT:
            # int8 has no NaN, so an unwritten element shows by keeping whatever it held.
            result, again = (self._run_over(value, plan) for value in (0, 1))
            whole = torch.equal(result.view(torch.int8), again.view(torch.int8))
        else:
            result = self._run_over(math.nan, plan)
            whole = math.isfinite(result.amax().item())
        if whole and plan.measures:
            _check_statistics(problem, self._name, self._inputs, result)
        found = result[self._index].cpu().double()
        if problem.quantized:
            errors, weights = _beyond_rounding(found, exact, problem), torch.ones_like(exact)
            usual = quantized_data.spread(result.dtype)
        else:
            # The few sums that hold an outlier must not outweigh the rest.
            errors, weights, usual = found - exact, 1 / self._terms.clamp(min=2), 1.0
        error, size, terms, count = (
            (torch.stack([errors, exact, self._terms, torch.ones_like(exact)]) * weights)
            .norm(dim=1)
            .tolist()
        )
        # Padding or an activation can leave next to nothing of a result.
        size = max(size, 0.1 * usual * count)
        samples = min(len(exact), problem.result.numel)
        return Error(self._kind, error / size if whole else math.nan, terms / size, samples)

    def _run_over(self, value: float, plan: Plan) -> Tensor:
        """The plan's result, in memory that held `value`."""
        device = self._problem.device
        result = self._problem.result.empty(device).fill_(value)
        for moment in (self._inputs.mean, self._inputs.rstd) if plan.measures else ():
            moment.fill_(value)
        # Some engines read scratch memory that they never wrote. These bytes are NaN in any format.
        torch.full((plan.workspace_bytes or 0,), 0xFF, dtype=torch.uint8, device=device)
        if plan.write:
            plan.write(self._inputs, Outputs(result))
            return result
        del result  # The allocator tends to hand this block to the plan.
        return plan.run(self._inputs).result


def _beyond_rounding(found: Tensor, exact: Tensor, problem: Problem) -> Tensor:
    """How much further each element is from the truth than the nearest value of its dtype."""
    nearest = rounding.saturate(exact, problem.result.dtype)
    return ((found - exact).abs() - (nearest.double() - exact).abs()).clamp(min=0)


def _positions(
    problem: Problem, effort: tuple[int, int], seed: int, borders: bool = True
) -> Tensor:
    """Random elements, a quarter of them on borders, with the very first and the very last."""
    fewest, products = effort
    terms, shape = math.prod(oracle.reduction_shape(problem)), problem.result.shape
    count = min(max(products // terms, fewest), _MOST_SAMPLES, 4 * problem.result.numel)
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(2, len(shape), count, generator=generator, dtype=torch.float64, device="cpu")
    sizes = torch.tensor(shape, device="cpu")[:, None]
    positions = (draws[0] * sizes).long()
    if borders:
        edges, near = (part[:, : max(count // 4, 2)] for part in (draws[1], positions))
        edges[:, 0], edges[:, 1] = 0, 1
        near.copy_(torch.where(edges < 0.3, 0, torch.where(edges > 0.7, sizes - 1, near)))
    return positions.to(problem.device)
