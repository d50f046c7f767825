"""The checks that backends share."""

from __future__ import annotations

import math

from torchconv import kernels
from torchconv.errors import Refusal
from torchconv.policy import Policy, default_accumulate, default_precision
from torchconv.problem import Problem

# By kind of device, the size from which a tensor is large. Some of cuDNN's engines, and some of
# PyTorch's own kernels, count a tensor's bytes in 32 bits.
LARGE_BYTES = {"cuda": 2**31}
# What our kernels index. It leaves room for the offsets of a tile that hangs over a tensor's end.
MOST_ELEMENTS = 2**31 - 2**27
# This many products of -128 and -128 overflow int32.
_TOO_MANY_INT8_TERMS = 2**17


def is_large(problem: Problem, policy: Policy) -> bool:
    threshold = LARGE_BYTES.get(problem.device.type, 2**63)
    if problem.quantized:
        tensors = (*problem.factors, problem.result, problem.residual)
        return any(tensor and tensor.nbytes >= threshold for tensor in tensors)
    return any(count * policy.dtype.itemsize >= threshold for count in _elements(problem))


def require_arithmetic(problem: Problem, policy: Policy, tensor_cores: bool) -> None:
    """For a routine on 16- or 32-bit floats that accumulates in float32.

    `tensor_cores` says whether it multiplies on them. They round float32 operands to TF32.
    """
    _require_floats(problem, policy)
    _require_cores(problem, policy, tensor_cores)


def require_own_products(problem: Problem, policy: Policy) -> None:
    """For our kernels on tensor cores, which keep float32's precision by splitting operands."""
    _require_floats(problem, policy)
    if policy.tensor_cores is False:
        raise Refusal("it uses tensor cores")


def require_eight_bit_arithmetic(problem: Problem, policy: Policy, tensor_cores: bool) -> None:
    """For a routine that adds int8 products in int32, and float8 products in float32."""
    require_own_precision(problem, policy)
    terms = math.prod(problem.geometry.weight[1:])
    if policy.accumulate == "int32" and terms >= _TOO_MANY_INT8_TERMS:
        raise Refusal(f"a sum of {terms:,} products can overflow int32")
    _require_cores(problem, policy, tensor_cores)


def require_own_precision(problem: Problem, policy: Policy) -> None:
    """8-bit operands are multiplied as they are."""
    precision = default_precision(problem, tf32=False)
    accumulate = default_accumulate(precision)
    if (policy.precision, policy.accumulate) != (precision, accumulate):
        raise Refusal(f"{precision} is multiplied in {precision} and accumulated in {accumulate}")


def _require_floats(problem: Problem, policy: Policy) -> None:
    if policy.dtype not in kernels.DTYPES or not problem.dtype.is_floating_point:
        raise Refusal(f"it has no {policy.precision} form")
    if policy.accumulate != "float32":
        raise Refusal("it accumulates in float32")


def _require_cores(problem: Problem, policy: Policy, tensor_cores: bool) -> None:
    if tensor_cores and not policy.may_use_tensor_cores and problem.on_gpu:
        raise Refusal("it uses tensor cores")
    if policy.tensor_cores and not tensor_cores:
        raise Refusal("it does not use tensor cores")


def require_transforms(policy: Policy) -> None:
    if policy.transforms is False:
        raise Refusal("it is an FFT or a Winograd transform")


def require_32_bit_indexes(problem: Problem) -> None:
    if any(count > MOST_ELEMENTS for count in _elements(problem)):
        raise Refusal("its indexes have 32 bits")


def _elements(problem: Problem) -> list[int]:
    return [tensor.numel for tensor in (*problem.factors, problem.result)]
