"""cuDNN, called directly: its classic algorithms and the engines of its graph API."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from torchconv.backends.cudnn import binding, classic, graph, scaled
from torchconv.backends.protocol import Candidate, Effort
from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.policy import Policy, default_accumulate
from torchconv.problem import Problem

NAME = "cudnn"

_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    if not problem.on_gpu:
        raise Refusal("it needs an NVIDIA GPU")
    if problem.quantized:
        yield from scaled.candidates(problem, policy, effort)
        return
    check(problem, policy)
    pinned = policy.algorithm
    if pinned is None or ":" in pinned:
        yield from graph.candidates(problem, policy, effort)
    if pinned is None or ":" not in pinned:
        yield from classic.candidates(problem, policy)


def check(problem: Problem, policy: Policy) -> None:
    if problem.dtype not in _DTYPES:
        raise Refusal(f"cuDNN has no convolution for {problem.dtype}")
    true_half = policy.accumulate == policy.precision == "float16"
    if not true_half and policy.accumulate != default_accumulate(policy.precision):
        raise Refusal(f"cuDNN cannot accumulate {policy.precision} products in {policy.accumulate}")
    if policy.tensor_cores and policy.precision == "float32":
        raise Refusal("tensor cores cannot multiply in full float32")
    if policy.tensor_cores is False and policy.precision == "tf32":
        raise Refusal("TF32 exists only on tensor cores")
    if policy.precision == "bfloat16" and not target.of(problem.device).has_bfloat16:
        raise Refusal("this GPU has no bfloat16")
    binding.require_small(problem, policy)
