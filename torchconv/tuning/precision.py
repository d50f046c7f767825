"""Finds out whether `precision="auto"` may round to TF32.

PyTorch's flag only permits rounding. Its depthwise kernels, and the engines that cuDNN suggests for
many small layers, multiply in full float32 all the same, and programs have come to depend on that.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

import torch

from torchconv.backends import aten, rules, staging, uneven
from torchconv.backends.cudnn.graph import Graph
from torchconv.backends.protocol import Plan
from torchconv.errors import Refusal
from torchconv.jit import extension, target
from torchconv.policy import Policy
from torchconv.problem import LAYOUTS, Layout, Problem
from torchconv.tuning import trials
from torchconv.tuning.memo import Memo

# Just short of halfway to TF32's next value, so that rounding and truncating both leave 1.
_PROBE = 1 + 2**-11 - 2**-16

_settled: Memo[Policy] = Memo()


def settle(problem: Problem, policy: Policy) -> Policy:
    """`policy`, with full float32 in TF32's place wherever nothing may or can round."""
    if policy.precision != "tf32":
        return policy
    key = problem, policy
    return _settled.get(key) or _settled.put(key, _settle(problem, policy))


def as_permitted(problem: Problem, policy: Policy) -> Policy | None:
    """The policy that `settle` made this one from, if the GPU can round at all."""
    settled = policy.auto_precision and policy.precision == "float32" and problem.on_gpu
    permitted = settled and policy.torch_flags.tf32 and policy.tensor_cores is not False
    if permitted and target.of(problem.device).has_tf32:
        return replace(policy, precision="tf32")
    return None


def rounds(problem: Problem, plan: Plan) -> bool:
    """Whether a float32 plan without an epilogue drops the bits that TF32 lacks.

    Each element of the result is 0 or one product of `_PROBE` and 1, so that no sum blurs it.
    """
    with trials.apart(problem):
        inputs = problem.inputs.map(lambda operand: trials.memory(operand, problem.device))
        single = inputs.weight if inputs.grad is None else inputs.grad
        trials.span(inputs.source).fill_(_PROBE)
        trials.span(single).zero_()
        # The middle of a filter, or of an image, is the least likely to meet only padding.
        single[(0, 0, *(size // 2 for size in single.shape[2:]))].fill_(1)
        product = plan.run(inputs).result.amax().item()
    # An expanded operand repeats its 1, and so the product.
    return 0.5 < product < 256 and abs(product / round(product) - _PROBE) > 2**-13


def _settle(problem: Problem, policy: Policy) -> Policy:
    full = replace(policy, precision="float32", auto_precision=True)
    if not target.of(problem.device).has_tf32:
        return full
    if not policy.auto_precision:
        return policy
    outputs, inputs = problem.geometry.weight[:2]
    if inputs == 1 and (problem.geometry.groups > 1 or outputs == 1):
        return full  # It is depthwise.
    return policy if _pytorch_rounds(problem.without_epilogue(), policy) else full


def _pytorch_rounds(problem: Problem, policy: Policy) -> bool:
    if trials.may_call_pytorch(problem, policy):
        with contextlib.suppress(torch.OutOfMemoryError):
            return all(rounds(problem, plan) for plan in aten.users_calls(problem, policy))
    layouts = LAYOUTS if policy.moved else (aten.own_layout(problem),)
    return policy.torch_flags.cudnn and all(_engine_rounds(problem, policy, way) for way in layouts)


def _engine_rounds(problem: Problem, policy: Policy, layout: Layout) -> bool:
    """Asks cuDNN what it would suggest to PyTorch."""
    problem = staging.inner_problem(uneven.evened(problem), layout, torch.float32, fused=False)
    stock = Policy.resolve({}, problem, policy.torch_flags)
    candidate = Graph(problem, stock, layout, fused=False).pytorchs_on_tensor_cores()
    if candidate is None or max(problem.geometry.filter) > 1:
        return candidate is not None
    # For a 1x1 filter it leaves the choice of kernel to cuBLAS, which may not use tensor cores.
    if rules.is_large(problem, policy):
        return False
    limit = math.inf if policy.workspace_limit is None else policy.workspace_limit
    try:
        plan = candidate.build()
        return (plan.workspace_bytes or 0) <= limit and rounds(problem, plan)
    except torch.OutOfMemoryError:
        if policy.deterministic:
            raise  # Another precision would give other bits.
        return False
    except (Refusal, extension.load().LibraryError):
        return False
