"""The checks that backends other than cuDNN and aten share."""

from __future__ import annotations

from torchconv import kernels
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Problem


def require_arithmetic(problem: Problem, policy: Policy, tensor_cores: bool) -> None:
    """For a routine on 16- or 32-bit floats that accumulates in float32.

    `tensor_cores` says whether it multiplies on them. They round float32 operands to TF32.
    """
    if policy.dtype not in kernels.DTYPES or not problem.first.dtype.is_floating_point:
        raise Refusal(f"it has no {policy.precision} form")
    if policy.accumulate != "float32":
        raise Refusal("it accumulates in float32")
    if tensor_cores and not policy.may_use_tensor_cores and problem.on_gpu:
        raise Refusal("it uses tensor cores")
    if policy.tensor_cores and not tensor_cores:
        raise Refusal("it does not use tensor cores")


def require_32_bit_indexes(problem: Problem) -> None:
    """Leaves room for the offsets of a tile that hangs over a tensor's end."""
    if max(t.numel for t in (problem.first, problem.second, problem.result)) > 2**31 - 2**27:
        raise Refusal("its indexes have 32 bits")
