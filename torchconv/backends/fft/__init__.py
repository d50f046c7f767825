"""Long filters, as products of Fourier transforms.

`fft:float32` and `fft:float64` run our kernels around cuFFT, in that precision. With `_pow2` they
keep to lengths that are powers of two. `fft:torch` has only PyTorch's operators, in float64. It
serves a CPU, and a GPU until the kernels are compiled. Float32 transforms have to be asked for.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from torchconv import kernels
from torchconv.backends import rules, staging
from torchconv.backends.fft import tiling
from torchconv.backends.fft.steps import WithKernels, WithOperators
from torchconv.backends.fft.tiling import Chunk
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.jit import extension
from torchconv.policy import Policy, default_accumulate
from torchconv.problem import Geometry, Inputs, Operand, Outputs, Problem, Routine

NAME = "fft"

_FEWEST_TAPS = 256
# More operations a second than any direct plan gets from an H100, and how many times fewer it
# gets with few channels in a group.
_DIRECT_RATES = {"tf32": 350e12, "float32": 200e12, "float64": 60e12}
_DIRECT_16_BIT_RATE, _NARROW, _FEW_CHANNELS = 700e12, 3.5, 16
# What any transform costs on that scale: a GPU's dozen launches, and on a CPU the check of a plan,
# which PyTorch's own does not need.
_FIXED_SECONDS = {"cuda": 40e-6, "cpu": 400e-6}
# Of a direct plan's time over a transform's: from where it is timed, and nothing else is. A CPU's
# direct sums are much further from these rates than its transforms are.
_WORTH_TIMING, _DOMINATES = 0.5, {"cuda": 2, "cpu": 1}


class _Kind(NamedTuple):
    name: str
    dtype: torch.dtype
    powers_of_2: bool = False

    def form(self, geometry: Geometry) -> tuple[int, bool, int]:
        """What a tiling depends on: the item size, `powers_of_2` and the radix."""
        radix = 1 if self is _TORCH else tiling.radix_of(geometry)
        return self.dtype.itemsize, self.powers_of_2, radix


_FLOAT32 = _Kind("float32", torch.float32)
_FLOAT64 = _Kind("float64", torch.float64)
_TORCH = _Kind("torch", torch.float64)
_WITH_KERNELS = (
    _FLOAT32,
    _Kind("float32_pow2", torch.float32, powers_of_2=True),
    _FLOAT64,
    _Kind("float64_pow2", torch.float64, powers_of_2=True),
)


def takes_uneven(geometry: Geometry) -> bool:
    return True


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    asked = policy.algorithm or policy.transforms
    if not asked and math.prod(problem.geometry.filter) < _FEWEST_TAPS:
        return  # A refusal would crowd the causes that matter out of an error's message.
    _require(problem, policy)
    if leads(problem, policy):
        usual = Effort.HEURISTIC
    elif problem.on_gpu and _gain(problem, policy, in_bulk=True) > _WORTH_TIMING:
        usual = Effort.QUICK
    elif asked:
        usual = Effort.EXHAUSTIVE
    else:
        raise Refusal("a transform would be slower than direct sums")

    efforts = {_TORCH: usual}
    with contextlib.suppress(Refusal):
        _require_kernels(problem, policy)
        efforts = dict.fromkeys(_WITH_KERNELS, usual)
        efforts[_TORCH] = Effort.EXHAUSTIVE
    for kind in sorted(efforts, key=lambda kind: not _is_admitted(policy, kind)):
        yield Candidate(
            f"{NAME}:{kind.name}",
            policy.layout or "nchw",
            efforts[kind],
            partial(_build, problem, policy, kind),
            loses_precision=_loses_precision(policy, kind),
        )


def leads(problem: Problem, policy: Policy) -> bool:
    """Whether a transform is likely to be the fastest plan that the options allow."""
    return _gain(problem, policy) > 1


def dominates(problem: Problem, policy: Policy) -> bool:
    """Whether a direct plan is so much slower that none should run merely to be compared with."""
    return _gain(problem, policy) > _DOMINATES.get(problem.device.type, 1)


def _gain(problem: Problem, policy: Policy, in_bulk: bool = False) -> float:
    """The least time of a direct plan, over a transform's. 0 where no search would take one.

    `in_bulk` leaves out fixed costs, as a small direct plan is far from its rate too.
    """
    if not isinstance(problem, Problem) or math.prod(problem.geometry.filter) < _FEWEST_TAPS:
        return 0
    try:
        _require(problem, policy)
    except Refusal:
        return 0
    kinds = (_FLOAT32, _FLOAT64) if problem.on_gpu and policy.dtype in kernels.DTYPES else [_TORCH]
    kind = next((kind for kind in kinds if _is_admitted(policy, kind)), None)
    if kind is None:
        return 0
    geometry, itemsize = problem.geometry, kind.dtype.itemsize
    rate = _DIRECT_RATES.get(policy.precision if problem.on_gpu else "float32", _DIRECT_16_BIT_RATE)
    if min(geometry.weight[0] // geometry.groups, geometry.weight[1]) < _FEW_CHANNELS:
        rate /= _NARROW
    if problem.flops / rate < _WORTH_TIMING * tiling.least_seconds(geometry, itemsize):
        return 0  # Ranking a volume's tilings takes milliseconds.
    seconds = tiling.ranked(problem.direction, geometry, *kind.form(geometry))[0].seconds
    seconds += 0 if in_bulk else _FIXED_SECONDS[problem.device.type]
    return problem.flops / rate / seconds


def _require(problem: Problem, policy: Policy) -> None:
    rules.require_transforms(policy)
    if not (problem.on_gpu or problem.device.type == "cpu"):
        raise Refusal("it needs an NVIDIA GPU or a CPU")
    if problem.dtype not in (*kernels.DTYPES, torch.float64):
        raise Refusal(f"it has no {policy.precision} form")
    if policy.accumulate != default_accumulate(policy.precision):
        raise Refusal(f"it never accumulates in {policy.accumulate}")
    if policy.tensor_cores:
        raise Refusal("it does not use tensor cores")


def _require_kernels(problem: Problem, policy: Policy) -> None:
    kernels.require(problem.device)
    if policy.dtype not in kernels.DTYPES:
        raise Refusal(f"it has no {policy.precision} form")


def _loses_precision(policy: Policy, kind: _Kind) -> bool:
    """A transform rounds by the size of its whole block, so it needs many bits to spare.

    In float32, an outlier of a million times the rest leaves more than twice a direct sum's error
    in the results that don't depend on it, even after they are rounded to 16 bits.
    """
    return kind.dtype != torch.float64 or policy.dtype == torch.float64


def _is_admitted(policy: Policy, kind: _Kind) -> bool:
    return bool(policy.transforms) or not _loses_precision(policy, kind)


def _build(problem: Problem, policy: Policy, kind: _Kind) -> Plan:
    inner, wide = _inner_problems(problem, policy, kind)
    limit = math.inf if policy.workspace_limit is None else policy.workspace_limit
    pairs = zip(problem.inputs, inner.inputs, strict=True)
    limit -= sum(want.nbytes for have, want in pairs if want and not have.serves_as(want))
    limit -= wide.result.nbytes * (inner is wide or problem.direction == "grad_weight")

    copies = (WithOperators if kind is _TORCH else WithKernels).COPIES
    form = kind.form(problem.geometry)
    chosen, counts = tiling.fastest(problem.direction, problem.geometry, *form, limit, copies)
    # A weight gradient adds up the chunks of a group.
    adds = problem.direction == "grad_weight" and counts[1:] != chosen.counts[1:]
    inner = wide if adds else inner
    seen = replace(inner, residual=inner.result) if adds else inner
    steps = WithOperators(seen) if kind is _TORCH else WithKernels(seen, kind.dtype)
    return staging.plan(
        problem,
        inner,
        _routine(inner, steps, chosen.chunks(counts), adds),
        chosen.workspace_bytes(counts, copies),
        tensor_cores=False,
        deterministic=True,
        # cuFFT picks its kernels by length, but unlike cuDNN's they are all equally precise.
        own_kernels=kind is not _TORCH,
    )


def _inner_problems(problem: Problem, policy: Policy, kind: _Kind) -> tuple[Problem, Problem]:
    """The one to compute, and one that leaves rounding and the epilogue to a further pass."""
    inner = problem
    if kind is not _TORCH or policy.dtype != problem.dtype:
        inner = staging.inner_problem(problem, "nchw", policy.dtype, fused=True)
    dtype = torch.promote_types(policy.dtype, torch.float32)
    wide = replace(
        inner.without_epilogue(), result=Operand.packed(inner.result.shape, "nchw", dtype)
    )
    return inner if problem.result.serves_as(inner.result) else wide, wide


def _routine(
    problem: Problem, steps: WithKernels | WithOperators, chunks: Iterable[Chunk], adds: bool
) -> Routine:
    work: list[tuple[Any, ...]] = []
    previous = None
    for chunk in chunks:
        of_signal = steps.transform(chunk.signal)
        of_filter = None if chunk.filter == previous else steps.transform(chunk.filter)
        work.append((of_signal, of_filter, steps.multiply(chunk), steps.restore(chunk.result)))
        previous = chunk.filter
    # A length's first transform makes a plan of cuFFT's, which allocates.
    allowing = extension.load().RelaxedCapture if problem.on_gpu else contextlib.nullcontext

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        residual = outputs.result.zero_() if adds else inputs.residual
        filters = None
        with allowing():
            for of_signal, of_filter, multiply, restore in work:
                if of_filter:
                    del filters
                    filters = of_filter(inputs.weight if inputs.grad is None else inputs.grad)
                product = multiply(of_signal(inputs.source), filters)
                restore(product, inputs.bias, residual, outputs.result)
                del product

    return routine
