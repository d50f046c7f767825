"""Runs another backend's plan on pieces of a problem that is too large, or over a workspace limit.

A name gives the size of a piece and what runs on it. `split:n8:cudnn:eng62_k2=0` takes 8 samples
at a time, and `split:g1_h512:aten` takes 512 rows of one group. The letters are n, g, d, h and w.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from torchconv.backends import rules
from torchconv.backends.protocol import Backend, Candidate, Effort, Plan, backend_name
from torchconv.backends.split import sizing
from torchconv.backends.split.cuts import Cut
from torchconv.backends.split.pieces import Pieces
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Layout, Problem

# The share of a limit that a piece's tensors may take. The rest is for the inner plan's workspace.
_TENSORS_SHARE = 0.75
# Smaller pieces take longer to launch than to run.
_LEAST_BUDGET = 1 << 20
# How much smaller the pieces are that a large problem falls back on when memory is short.
_SHORTAGE = 8
# cuDNN's many NCHW plans mostly wrap its NHWC ones, so a quick search takes only each list's head.
_QUICK_IN_NCHW = 4


class Split:
    NAME = "split"

    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = tuple(backends)

    def candidates(self, problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
        if policy.algorithm:
            yield from self._pinned(problem, policy, policy.algorithm)
            return
        ranked = []
        for cut, least in _cuts(problem, policy):
            for layout in policy.layouts(problem) if least <= effort else ():
                pieces = Pieces(cut, layout)
                for place, inner in self._for_pieces(pieces, policy, layout, effort):
                    late = layout == "nchw" and place >= _QUICK_IN_NCHW
                    needed = Effort.EXHAUSTIVE if late else max(least, inner.effort)
                    name = f"{self.NAME}:{cut.name}:{inner.name}"
                    outer = replace(_around(pieces, inner, name), effort=needed)
                    ranked.append(((needed, inner.effort, place, layout != "nhwc"), outer))
        yield from (candidate for _, candidate in sorted(ranked, key=lambda pair: pair[0]))

    def _for_pieces(
        self, pieces: Pieces, policy: Policy, layout: Layout, effort: Effort
    ) -> Iterator[tuple[int, Candidate]]:
        """Each with its place in its backend's list."""
        for backend in self._backends:
            with contextlib.suppress(Refusal):
                found = backend.candidates(pieces.problem, _remaining(policy, pieces), effort)
                usable = (one for one in found if one.layout == layout and not one.loses_precision)
                yield from enumerate(sorted(usable, key=lambda one: one.effort))

    def _pinned(self, problem: Problem, policy: Policy, name: str) -> Iterator[Candidate]:
        cut_name, _, inner_name = name.partition(":")[2].partition(":")
        backend = {one.NAME: one for one in self._backends}.get(backend_name(inner_name))
        if not inner_name or backend is None:
            raise Refusal("its names give a cut and another backend's plan, as in 'split:n8:aten'")
        cut, found = Cut.named(problem, cut_name), []
        refusal = Refusal(f"{backend.NAME} has no {inner_name} for such a piece")
        for layout in policy.layouts(problem):
            pieces = Pieces(cut, layout)
            inner_policy = replace(_remaining(policy, pieces), algorithm=inner_name)
            try:
                for inner in backend.candidates(pieces.problem, inner_policy, Effort.EXHAUSTIVE):
                    if (inner.name, inner.layout) == (inner_name, layout):
                        found.append(_around(pieces, inner, name))
            except Refusal as error:
                refusal = error
        if not found:
            raise refusal
        yield from found


def _cuts(problem: Problem, policy: Policy) -> list[tuple[Cut, Effort]]:
    """The cuts worth trying, each with the least search that tries it."""
    limit = math.inf if policy.workspace_limit is None else policy.workspace_limit
    large = rules.is_large(problem, policy)
    if not large and sizing.footprint(Cut(problem, {}), policy.dtype) <= limit:
        raise Refusal("the problem is small enough to run whole")

    usual = _TENSORS_SHARE * rules.LARGE_BYTES.get(problem.device.type, 2**31)
    budget = int(min(usual, _TENSORS_SHARE * limit))
    best = sizing.within(problem, policy.dtype, budget)
    if not large:
        cuts = [(best, Effort.QUICK if budget >= _LEAST_BUDGET else Effort.EXHAUSTIVE)]
    else:
        cuts = [(best, Effort.HEURISTIC)]
        if budget < int(usual):
            # Larger pieces keep to the limit too, given a plan that copies nothing.
            cuts.append((sizing.within(problem, policy.dtype, int(usual)), Effort.QUICK))
        if best is None or not sizing.is_in_place(best):
            cuts.append((sizing.in_place(problem), Effort.QUICK))
        if policy.workspace_limit is None:
            finer = sizing.within(problem, policy.dtype, budget // _SHORTAGE)
            cuts.append((finer, Effort.EXHAUSTIVE))

    distinct: dict[str, tuple[Cut, Effort]] = {}
    for cut, least in cuts:
        if cut:
            distinct.setdefault(cut.name, (cut, least))
    if not distinct:
        raise Refusal("no cut makes its pieces small enough")
    return list(distinct.values())


def _remaining(policy: Policy, pieces: Pieces) -> Policy:
    if policy.workspace_limit is None:
        return policy
    return replace(policy, workspace_limit=max(policy.workspace_limit - pieces.scratch_bytes(), 0))


def _around(pieces: Pieces, inner: Candidate, name: str) -> Candidate:
    return replace(inner, name=name, build=partial(_build, pieces, inner))


def _build(pieces: Pieces, inner: Candidate) -> Plan:
    return pieces.plan(inner.build())
