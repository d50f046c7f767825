"""Hands problems and tensors to the extension, and turns cuDNN's errors into refusals."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from torchconv.backends import rules, staging
from torchconv.backends.protocol import Plan
from torchconv.errors import Refusal, cudnn_refusal
from torchconv.jit import extension
from torchconv.policy import Policy
from torchconv.problem import Layout, Problem, packed_strides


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
    convolution = module.Convolution(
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
    if geometry.uneven:
        if not hasattr(convolution, "uneven"):
            raise Refusal("the extension was built before it took uneven padding")
        convolution.uneven = geometry.uneven
    return convolution


def data_type(dtype: torch.dtype | str) -> Any:
    return getattr(extension.load().DataType, str(dtype).removeprefix("torch."))


def plan(problem: Problem, inner: Problem, native: Any, **traits: Any) -> Plan:
    """A plan for `problem` around one of the extension's plans for `inner`."""
    routine = extension.routine(native, problem.device)
    return staging.plan(problem, inner, routine, native.workspace_bytes, **traits)
