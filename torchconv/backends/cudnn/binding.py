"""Hands problems and tensors to the extension, and turns cuDNN's errors into refusals."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchconv import extension
from torchconv.backends import rules, staging
from torchconv.backends.protocol import Coefficients, Plan
from torchconv.errors import Refusal, cudnn_refusal
from torchconv.policy import Policy
from torchconv.problem import Layout, Operand, Problem, packed_strides


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except extension.load().LibraryError as error:
        # Its traceback is a cycle, which would keep the callers' tensors alive.
        raise cudnn_refusal(error.with_traceback(None)) from None


def require_small(problem: Problem, policy: Policy) -> None:
    if rules.is_large(problem, policy):
        raise Refusal("some of cuDNN's engines index wrongly in tensors of 2 GiB or more")


def describe(problem: Problem, policy: Policy, layout: Layout) -> Any:
    """The extension's form of the convolution, with every tensor packed in `layout`."""
    module = extension.load()
    geometry = problem.geometry.lifted(2)
    shapes = (geometry.input, geometry.weight, geometry.output)
    return module.Convolution(
        problem.device.index,
        getattr(module.Direction, problem.direction),
        *(module.Tensor(shape, packed_strides(shape, layout)) for shape in shapes),
        geometry.stride,
        geometry.padding,
        geometry.dilation,
        geometry.groups,
        layout == "nhwc",
        data_type(policy.dtype),
        data_type(policy.accumulate),
    )


def data_type(dtype: torch.dtype | str) -> Any:
    return getattr(extension.load().DataType, str(dtype).removeprefix("torch."))


def plan(problem: Problem, inner: Problem, native: Any, **traits: bool | None) -> Plan:
    """A plan for `problem` around one of the extension's plans for `inner`."""
    run, workspace_bytes = native.run, native.workspace_bytes
    device, index, stream = problem.device, problem.device.index, extension.current_stream
    scratch = Operand((workspace_bytes,), (1,), torch.uint8)

    def routine(
        first: Tensor, second: Tensor, bias: Tensor | None, residual: Tensor | None, result: Tensor
    ) -> None:
        address = 0
        if workspace_bytes:
            # Freed on return. The allocator hands it out again only in this stream's order.
            workspace = scratch.empty(device)
            address = workspace.data_ptr()
        run(
            stream(index),
            first.data_ptr(),
            second.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if residual is None else residual.data_ptr(),
            result.data_ptr(),
            address,
        )

    def scaled(
        first: Tensor, second: Tensor, terms: Coefficients, residual: Tensor | None, result: Tensor
    ) -> None:
        workspace = scratch.empty(device) if workspace_bytes else None
        tensors = (first, second, *terms, residual, result, workspace)
        native.run_scaled(stream(index), *[0 if t is None else t.data_ptr() for t in tensors])

    return staging.plan(
        problem, inner, scaled if problem.quantized else routine, workspace_bytes, **traits
    )
