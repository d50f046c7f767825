"""cuDNN's classic algorithms. The graph API reaches the same kernels, so these serve pins."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from torchconv.backends import staging
from torchconv.backends.cudnn import binding, classic_rules
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal, cudnn_refusal
from torchconv.jit import extension, target
from torchconv.policy import Policy
from torchconv.problem import Layout, Problem
from torchconv.spelling import CLASSIC_ALGORITHMS

# The classic API reports neither of these; they are from cuDNN's reference.
_USE_ATOMICS = ("algo_0", "algo_3")
_USE_TENSOR_CORES = ("implicit_precomp_gemm", "algo_1")


def candidates(problem: Problem, policy: Policy) -> Iterator[Candidate]:
    names = CLASSIC_ALGORITHMS[problem.direction]
    if policy.algorithm not in (None, *names):
        raise Refusal(f"the classic algorithms for this pass are {', '.join(names)}")
    for layout in policy.layouts(problem):
        for name in names:
            build = partial(_build, problem, policy, layout, name)
            transforms = name.startswith(("fft", "winograd"))
            yield Candidate(name, layout, Effort.EXHAUSTIVE, build, loses_precision=transforms)


def _build(problem: Problem, policy: Policy, layout: Layout, name: str) -> Plan:
    if policy.deterministic and name in _USE_ATOMICS:
        raise Refusal("it is not deterministic")
    partial_sums_in_result = name == "algo_0" and problem.direction == "grad_input"
    if partial_sums_in_result and policy.dtype.itemsize == 2 and policy.accumulate != "float16":
        raise Refusal(f"it adds partial sums in {policy.precision}")
    doubt = _doubt_of_tensor_cores(problem, policy, name)
    if policy.tensor_cores and doubt:
        raise Refusal(doubt)
    module = extension.load()
    try:
        native = module.ClassicPlan(
            binding.describe(problem, policy, layout),
            CLASSIC_ALGORITHMS[problem.direction].index(name),
            policy.may_use_tensor_cores,
        )
    except module.LibraryError as error:
        causes = classic_rules.broken(problem, policy, layout, name)
        raise (Refusal("; ".join(causes)) if causes else cudnn_refusal(error)) from error
    inner = staging.inner_problem(problem, layout, policy.dtype, fused=False)
    tensor_cores = (None if doubt else True) if policy.may_use_tensor_cores else False
    return binding.plan(
        problem, inner, native, tensor_cores=tensor_cores, deterministic=name not in _USE_ATOMICS
    )


def _doubt_of_tensor_cores(problem: Problem, policy: Policy, name: str) -> str | None:
    if name not in _USE_TENSOR_CORES or policy.precision == "float64":
        return "cuDNN does not promise that it uses tensor cores"
    outputs, inputs = problem.geometry.weight[:2]
    if problem.geometry.groups > 1 or inputs % 8 or outputs % 8:
        return "it is sure to use tensor cores only on ungrouped multiples of 8 channels"
    if policy.precision == "tf32" and not target.of(problem.device).has_tf32:
        return f"this GPU has no tensor cores for {policy.precision}"
    return None
