"""One batched matrix product on packed tensors: by cuBLASLt on a GPU, and by PyTorch on a CPU.

torch.mm would obey process-wide flags for TF32 and for reduced-precision sums, which are not a
convolution's, and which cannot be changed for one call without other threads seeing it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchconv import _torch
from torchconv.errors import Refusal
from torchconv.jit import extension
from torchconv.policy import Policy
from torchconv.problem import Inputs, Outputs, Problem, Routine


class Matrix(NamedTuple):
    rows: int
    columns: int
    row_major: bool = True
    shared: bool = False  # by the whole batch

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.columns, self.rows, not self.row_major, self.shared)

    @property
    def batch_stride(self) -> int:
        return 0 if self.shared else self.rows * self.columns

    def view(self, tensor: Tensor, batch: int) -> Tensor:
        strides = (self.columns, 1) if self.row_major else (1, self.rows)
        return tensor.as_strided((batch, self.rows, self.columns), (self.batch_stride, *strides))


class Product(NamedTuple):
    """result = left @ right, `batch` times."""

    batch: int
    left: Matrix
    right: Matrix
    result: Matrix


def with_cublas(
    product: Product, problem: Problem, policy: Policy, rank: int, workspace_limit: int
) -> tuple[Routine, int, bool | None]:
    """A routine around cuBLAS's `rank`th suggestion, its bytes, and if it uses tensor cores.

    `problem` gives the dtypes and the epilogue. A bias runs along the result's contiguous side.
    """
    module = extension.load()
    batch, left, right, result = product
    swapped = result.row_major  # cuBLAS writes columns.
    if swapped:
        left, right, result = right.transposed, left.transposed, result.transposed

    def describe(matrix: Matrix, dtype: torch.dtype) -> Any:
        kind = getattr(module.MatrixType, str(dtype).removeprefix("torch."))
        return module.Matrix(*matrix[:3], matrix.batch_stride, kind)

    gemm = module.Gemm(
        problem.device.index,
        batch,
        describe(left, policy.dtype),
        describe(right, policy.dtype),
        describe(result, problem.result.dtype),
        policy.precision == "tf32",
        policy.tensor_cores if policy.may_use_tensor_cores else False,
        problem.bias is not None,
        problem.residual is not None,
        problem.activation.name == "relu",
        swapped,
    )
    try:
        native = module.GemmPlan(gemm, rank, workspace_limit)
    except module.LibraryError as error:
        raise Refusal(f"cuBLAS answers: {error}") from error
    # cuBLAS does not flag Hopper's TF32 kernels, so for those it is not known.
    return (
        extension.routine(native, problem.device),
        native.workspace_bytes,
        native.tensor_cores or (None if policy.precision == "tf32" else False),
    )


def with_torch(product: Product) -> Routine:
    """For float32 and float64 on a CPU. It has no epilogue."""
    batch, left, right, out = product

    def routine(inputs: Inputs, outputs: Outputs) -> None:
        first, second = inputs.factors
        a, b, c = (
            left.view(first, batch),
            right.view(second, batch),
            out.view(outputs.result, batch),
        )
        if _torch.float32_precision("mkldnn", "matmul") in ("none", "ieee"):
            torch.bmm(a, b, out=c)
        else:
            # torch.set_float32_matmul_precision lets oneDNN round float32 operands.
            c.copy_(torch.bmm(a.double(), b.double()))

    return routine
