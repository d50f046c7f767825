"""Where a plan is tried out: on memory of its own, unseen by the caller's program."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch
from torchconv.backends import fft, rules
from torchconv.jit import extension
from torchconv.memory_problem import MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import Operand, Problem


def capturing(problem: Problem | MemoryProblem) -> bool:
    if not problem.on_gpu:
        return False
    with torch.cuda.device(problem.device):
        return torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def apart(problem: Problem | MemoryProblem) -> Iterator[None]:
    """Outside autograd, autocast, a CUDA graph's capture, and the vmap of batched gradients."""
    vmap = _torch.DispatchKeySet(_torch.dispatch_key("VmapMode"))  # It forbids random data.
    with torch.no_grad(), _torch.without_autocast(), _torch.without_dispatch_keys(vmap):
        if not capturing(problem):
            yield
            return
        with extension.load().RelaxedCapture(), torch.cuda.stream(_idle_stream(problem.device)):
            yield


def fit(problem: Problem | MemoryProblem) -> bool:
    """Whether a plan can be timed and checked, and leave as much memory again to the program."""
    if not problem.on_gpu:
        return True
    tensors = sum(operand.nbytes for operand in problem.inputs if operand)
    # PyTorch's result and a staged copy of each, and the indexes of the sums in float64.
    wanted = 2 * tensors + 3 * problem.result.nbytes + 2**27
    free = free_bytes(problem.device)
    return free is None or 2 * wanted <= free


def free_bytes(device: torch.device) -> int | None:
    """None under a pluggable allocator: it keeps no statistics, and may hold all that is free."""
    free, _ = torch.cuda.mem_get_info(device)
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(device)
    except RuntimeError:
        return None
    return (
        free + stats["reserved_bytes"]["all"]["current"] - stats["active_bytes"]["all"]["current"]
    )


def may_call_pytorch(problem: Problem, policy: Policy) -> bool:
    """Whether PyTorch's own convolution may run merely to be compared with."""
    if policy.workspace_limit not in (None, math.inf) or rules.is_large(problem, policy):
        return False
    if fft.dominates(problem, policy):
        return False  # It could take seconds.
    if policy.deterministic:
        return False  # What it runs depends on free memory, and may depend on timing.
    # Its search by timing waits for the whole GPU, which would end a capture.
    return not (torch.backends.cudnn.benchmark and capturing(problem))


def memory(operand: Operand, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """An unwritten tensor that lies as the operand does."""
    dtype = dtype or operand.dtype
    start = 0 if operand.addressable else 1
    whole = torch.empty(start + _extent(operand.shape, operand.strides), dtype=dtype, device=device)
    return whole.as_strided(operand.shape, operand.strides, start)


def span(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last. Unlike the tensor, it can be filled."""
    return tensor.as_strided((_extent(tensor.shape, tensor.stride()),), (1,))


def _extent(shape: Any, strides: Any) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands its streams out in turn, so the capture may be using any one of them."""
    for place in range(32):
        with torch.cuda.stream(_stream(device, place)):
            if not torch.cuda.is_current_stream_capturing():
                break
    return _stream(device, place)


@functools.cache  # Freed memory serves only the stream that allocated it.
def _stream(device: torch.device, place: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)
