"""Restates a problem as one that another backend runs faster.

A name gives the rewrite, the inner backend, and which of that backend's likeliest candidates runs,
as in `rewrite:pad_cudnn` and `rewrite:pad_cudnn_2`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from torchconv.backends import cudnn, grouped, rules
from torchconv.backends.protocol import Backend, Candidate, Effort, Plan
from torchconv.backends.rewrite import padding, views
from torchconv.backends.rewrite.restatement import Restatement
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Problem

NAME = "rewrite"

Restate = Callable[[Problem, torch.dtype], Restatement]

_RANKS = 2


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    rewrites = list(_rewrites(problem, policy))
    if not rewrites:
        raise Refusal("none of its rewrites fits this shape and layout")
    if not problem.dtype.is_floating_point:
        raise Refusal(f"it has no form for {problem.dtype}")
    rules.require_32_bit_indexes(problem)
    found, refusals = [], []
    for name, restate, backend in rewrites:
        restated = restate(problem, policy.dtype)
        try:
            inner = _likeliest(backend, restated.problem, policy)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        for rank, candidate in enumerate(inner):
            suffix = f"_{rank + 1}" if rank else ""
            build = partial(_build, restated, candidate)
            full_name = f"{NAME}:{name}_{backend.NAME}{suffix}"
            found.append(Candidate(full_name, restated.layout, Effort.QUICK, build))
    if refusals and not found:
        raise refusals[0]
    yield from found


def _rewrites(problem: Problem, policy: Policy) -> Iterator[tuple[str, Restate, Backend]]:
    """Each with the backend that runs it."""
    layouts = policy.layouts(problem)
    patches = views.patch_rows(problem.geometry, layouts[0])
    # An input gradient would take one phase for each row of a patch.
    if patches and problem.direction != "grad_input":
        yield "patch", partial(views.restate, view=patches, layout=layouts[0]), grouped
    if "nhwc" not in layouts:
        return
    if padding.applies(problem, result_too=False):
        yield "pad", partial(padding.restate, result_too=False), grouped
    if padding.applies(problem, result_too=True):
        yield "pad", partial(padding.restate, result_too=True), cudnn
    if view := views.unstrided(problem.geometry, problem.direction):
        yield "unstride", partial(views.restate, view=view, layout="nhwc"), cudnn


def _likeliest(backend: Backend, problem: Problem, policy: Policy) -> list[Candidate]:
    rules.require_32_bit_indexes(problem)
    unpinned = replace(policy, algorithm=None, layout="nhwc")
    found = backend.candidates(problem, unpinned, Effort.QUICK)
    exact = (candidate for candidate in found if not candidate.loses_precision)
    return sorted(exact, key=lambda candidate: candidate.effort > Effort.QUICK)[:_RANKS]


def _build(restated: Restatement, candidate: Candidate) -> Plan:
    inner = candidate.build()
    outer = restated.wrap(inner)
    scratch = inner.workspace_bytes
    return Plan(
        outer.run,
        None if scratch is None else scratch + (outer.workspace_bytes or 0),
        tensor_cores=inner.tensor_cores,
        deterministic=inner.deterministic,
        own_kernels=inner.own_kernels,
    )
