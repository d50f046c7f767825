"""Restates a problem as one that another backend runs faster.

A name gives the rewrite, the inner backend, and which of that backend's likeliest candidates runs,
as in `rewrite:pad_cudnn` and `rewrite:pad_cudnn_2`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from torchconv.backends import cudnn, grouped, rules
from torchconv.backends.protocol import Backend, Candidate, Effort, Plan
from torchconv.backends.rewrite import folding, padding, views
from torchconv.backends.rewrite.restatement import Restatement
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Problem

NAME = "rewrite"

Restate = Callable[[Problem, torch.dtype], Restatement]

_RANKS = 4


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    rewrites = list(_rewrites(problem, policy))
    if not rewrites:
        raise Refusal("none of its rewrites fits this shape and layout")
    if not problem.first.dtype.is_floating_point:
        raise Refusal(f"it has no form for {problem.first.dtype}")
    rules.require_32_bit_indexes(problem)
    found, refusals = [], []
    for name, restate, backend, likely in rewrites:
        restated = restate(problem, policy.dtype)
        try:
            inner = _likeliest(backend, restated.problem, policy)
        except Refusal as refusal:
            refusals.append(refusal)
            continue
        for rank, candidate in enumerate(inner):
            suffix = f"_{rank + 1}" if rank else ""
            needed = Effort.QUICK if rank < likely else Effort.EXHAUSTIVE
            build = partial(_build, restated, candidate)
            full_name = f"{NAME}:{name}_{backend.NAME}{suffix}"
            found.append(Candidate(full_name, restated.layout, needed, build))
    if refusals and not found:
        raise refusals[0]
    yield from found


def _rewrites(problem: Problem, policy: Policy) -> Iterator[tuple[str, Restate, Backend, int]]:
    """Each with the backend that runs it, and how many of its candidates a quick search times."""
    layouts = policy.layouts(problem)
    if view := views.patch_rows(problem.geometry, layouts[0]):
        restate = partial(views.restate, view=view, layout=layouts[0])
        yield "patch", restate, cudnn, 2
        yield "patch", restate, grouped, 2
    if "nhwc" not in layouts:
        return
    if padding.applies(problem, result_too=True):
        yield "pad", partial(padding.restate, result_too=True), cudnn, 2
    if padding.applies(problem, result_too=False):
        yield "pad", partial(padding.restate, result_too=False), grouped, 2
    for fold in (2, 4):
        if folding.applies(problem, fold):
            yield f"fold{fold}", partial(folding.restate, fold=fold), cudnn, 2
    if view := views.undilated(problem.geometry):
        yield "undilate", partial(views.restate, view=view, layout="nhwc"), cudnn, 1


def _likeliest(backend: Backend, problem: Problem, policy: Policy) -> list[Candidate]:
    rules.require_32_bit_indexes(problem)
    unpinned = replace(policy, algorithm=None, layout="nhwc")
    likely = (
        candidate
        for candidate in backend.candidates(problem, unpinned, Effort.QUICK)
        if candidate.effort <= Effort.QUICK and not candidate.loses_precision
    )
    return list(itertools.islice(likely, _RANKS))


def _build(restated: Restatement, candidate: Candidate) -> Plan:
    inner = candidate.build()
    outer = restated.wrap(inner)
    if inner.workspace_bytes is None:
        return Plan(outer.run, None)
    return Plan(outer.run, inner.workspace_bytes + (outer.workspace_bytes or 0))
