"""The checks that backends share."""

from __future__ import annotations

import math

from torchconv import kernels
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Problem

# By kind of device, the size from which a tensor is large. Some of cuDNN's engines, and some of
# PyTorch's own kernels, count a tensor's bytes in 32 bits.
LARGE_BYTES = {"cuda": 2**31}
# What our kernels index. It leaves room for the offsets of a tile that hangs over a tensor's end.
MOST_ELEMENTS = 2**31 - 2**27


def is_large(problem: Problem, policy: Policy) -> bool:
    threshold = LARGE_BYTES.get(problem.device.type, math.inf)
    return _most_elements(problem) * policy.dtype.itemsize >= threshold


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
    if _most_elements(problem) > MOST_ELEMENTS:
        raise Refusal("its indexes have 32 bits")


def _most_elements(problem: Problem) -> int:
    return max(tensor.numel for tensor in (problem.first, problem.second, problem.result))
