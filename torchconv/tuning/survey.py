"""Gathers the backends' candidates for a problem and builds them into plans."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torchconv.backends import (
    BACKENDS,
    EIGHT_BIT_BACKENDS,
    MEMORY_BACKENDS,
    OWN_KERNELS,
    UNEVEN_BACKENDS,
    fft,
    rules,
    uneven,
)
from torchconv.backends.measuring import Measuring
from torchconv.backends.protocol import Backend, Candidate, Effort, Plan, backend_name
from torchconv.errors import OverLimit, Refusal, cudnn_refusal
from torchconv.jit import extension
from torchconv.memory_problem import MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import Layout, Problem
from torchconv.tuning import trials

_logger = logging.getLogger("torchconv")


@dataclass(frozen=True)
class Choice:
    backend: str
    name: str
    layout: Layout
    plan: Plan
    loses_precision: bool
    precision: str  # the policy's, once it was settled
    # Test data did not fit, and the caller's could show nothing. It serves that one call.
    unproven: bool = False


class Offer(NamedTuple):
    backend: str
    candidate: Candidate
    place: int  # in its backend's list


class Survey:
    """The candidates for one problem under one policy, and the reasons why some can't run."""

    def __init__(self, problem: Problem, policy: Policy) -> None:
        self._library_errors = (extension.load().LibraryError,) if problem.on_gpu else ()
        self.problem, self.policy = problem, policy
        self.refusals: list[tuple[str, Refusal]] = []
        self.out_of_memory: str | None = None

    def offers(self, effort: Effort, own_kernels: bool = False) -> list[Offer]:
        """The candidates within `effort`, likeliest first. A pin is looked for everywhere."""
        pinned = self.policy.algorithm
        offers: list[Offer] = []
        eligible = backends_for(self.problem)
        eligible = [one for one in eligible if not own_kernels or one.NAME in OWN_KERNELS]
        only_fft = not pinned and fft.dominates(self.problem, self.policy)
        if only_fft and effort < Effort.EXHAUSTIVE:
            eligible = [one for one in eligible if one.NAME in (fft.NAME, "split")]
        for backend in [backend_of(pinned, eligible)] if pinned else eligible:
            try:
                if backend not in eligible and backend in UNEVEN_BACKENDS:
                    raise Refusal("it is for uneven padding of floating-point tensors")
                if backend not in eligible:
                    raise Refusal(f"it has no {self.policy.precision} form")
                found = backend.candidates(
                    self.problem, self.policy, Effort.EXHAUSTIVE if pinned else effort
                )
                offers += [Offer(backend.NAME, one, place) for place, one in enumerate(found)]
            except Refusal as refusal:
                self._refuse(pinned or backend.NAME, refusal)
        if not pinned:
            if only_fft:
                offers = [*map(_as_last_resort_unless_fft, offers)]
            within = [offer for offer in offers if offer.candidate.effort <= effort]
            return sorted(within, key=lambda offer: (offer.candidate.effort, offer.place))
        named = [offer for offer in offers if offer.candidate.name == pinned]
        if offers and not named:
            names = ", ".join(dict.fromkeys(offer.candidate.name for offer in offers))
            self._refuse(pinned, Refusal(f"for this problem its backend has {names}"))
        return named

    def rounds(self, effort: Effort) -> Iterator[list[Offer]]:
        """What a search of `effort` may use, then what each wider one adds, should that fail."""
        if self.policy.algorithm:
            yield self.offers(effort)
            return
        for wider in list(Effort)[effort:]:
            yield [
                offer
                for offer in self.offers(wider)
                if self._admits(offer) and (wider == effort or offer.candidate.effort == wider)
            ]

    def build(self, offer: Offer, limit: float = math.inf) -> Choice | None:
        candidate, began = offer.candidate, time.perf_counter()
        try:
            if candidate.loses_precision:
                rules.require_transforms(self.policy)
            plan = candidate.build()
            _logger.debug("built %s in %.3f s", candidate.name, time.perf_counter() - began)
        except Refusal as refusal:
            self._refuse(f"{candidate.name} in {candidate.layout}", refusal)
            return None
        traits = candidate.loses_precision, self.policy.precision
        choice = Choice(offer.backend, candidate.name, candidate.layout, plan, *traits)
        return choice if self.is_within(choice, limit) else None

    def is_within(self, choice: Choice, limit: float) -> bool:
        wanted = choice.plan.workspace_bytes or 0
        if wanted > limit:
            self._refuse(f"{choice.name} in {choice.layout}", OverLimit(wanted, int(limit)))
        return wanted <= limit

    def build_all(self, offers: Sequence[Offer], limit: float = math.inf) -> list[Choice]:
        """Builds side by side, since cuDNN and Triton compile kernels with the GIL released."""
        if not self.problem.on_gpu or len(offers) < 2:
            built = [self.build(offer, limit) for offer in offers]
        else:
            pool = ThreadPoolExecutor(min(len(offers), os.cpu_count() or 1, 12), "torchconv")
            try:
                built = list(pool.map(lambda offer: self.build(offer, limit), offers))
            finally:
                pool.shutdown(cancel_futures=True)
        return [choice for choice in built if choice]

    def named(self, algorithm: str, layout: Layout) -> Offer | None:
        """The candidate that a search once chose, if it still exists and keeps to the policy."""
        if self.policy.algorithm not in (None, algorithm):
            return None
        try:
            offers = Survey(self.problem, replace(self.policy, algorithm=algorithm)).offers(
                Effort.EXHAUSTIVE
            )
        except ValueError as error:  # A name from another release.
            offers = []
            self._refuse(algorithm, Refusal(str(error)))
        return next((o for o in offers if self._admits(o) and o.candidate.layout == layout), None)

    def likeliest(self, limit: float = math.inf) -> Iterator[Choice]:
        """The plans that build, in an order that rests on no timing and so never changes."""
        offers = (offer for round in self.rounds(Effort.HEURISTIC) for offer in round)
        return filter(None, (self.build(offer, limit) for offer in offers))

    @contextlib.contextmanager
    def trying(self, choice: Choice) -> Iterator[None]:
        """Notes why a trial run of a plan failed, and lets the search go on."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self.policy.deterministic:
                raise  # Another plan would give other bits.
            self.out_of_memory = str(error)
            error.__traceback__ = None  # A cycle, which holds what the plan had allocated.
        except (Refusal, *self._library_errors) as error:
            # cuDNN checks some things only when it runs a plan, before it launches anything.
            self._refuse(f"{choice.name} in {choice.layout}", cudnn_refusal(error))
            error.__traceback__ = None

    def workspace_limit(self) -> float:
        problem, policy = self.problem, self.policy
        if policy.workspace_limit is not None:
            return policy.workspace_limit
        if policy.algorithm or not problem.on_gpu:
            return math.inf
        free = None if policy.deterministic else trials.free_bytes(problem.device)
        return self._fixed_limit() if free is None else max(free - problem.result.nbytes, 0) // 2

    def was_cramped(self) -> bool:
        """Whether a plan was lost to a shortage of memory that another process may not have."""
        wants = [refusal.wanted for _, refusal in self.refusals if isinstance(refusal, OverLimit)]
        automatic = self.policy.workspace_limit is None and self.problem.on_gpu
        modest = automatic and any(wanted <= self._fixed_limit() for wanted in wants)
        return modest or self.out_of_memory is not None

    def _admits(self, offer: Offer) -> bool:
        asked = self.policy.algorithm or self.policy.transforms
        return bool(asked) or not offer.candidate.loses_precision

    def _refuse(self, label: str, refusal: Refusal) -> None:
        # A traceback would keep every caller's tensors alive until the next garbage collection.
        refusal.__traceback__ = refusal.__cause__ = refusal.__context__ = None
        self.refusals.append((label, refusal))

    def _fixed_limit(self) -> int:
        return torch.cuda.get_device_properties(self.problem.device).total_memory // 8


def _as_last_resort_unless_fft(offer: Offer) -> Offer:
    if f"{fft.NAME}:" in offer.candidate.name:  # It may be split.
        return offer
    return offer._replace(candidate=replace(offer.candidate, effort=Effort.EXHAUSTIVE))


def backends_for(problem: Problem) -> Sequence[Backend]:
    if isinstance(problem, MemoryProblem):
        return MEMORY_BACKENDS
    if problem.quantized:
        return EIGHT_BIT_BACKENDS
    if problem.mean:
        return [*map(Measuring, backends_for(problem.unmeasured()))]
    if problem.geometry.uneven:
        return [*(uneven.adapted(backend, problem) for backend in BACKENDS), *UNEVEN_BACKENDS]
    return BACKENDS


def backend_of(algorithm: str, eligible: Sequence[Backend] = ()) -> Backend:
    known = (*BACKENDS, *UNEVEN_BACKENDS, *EIGHT_BIT_BACKENDS, *eligible)
    by_name = {backend.NAME: backend for backend in known}
    prefix = backend_name(algorithm)
    if prefix not in by_name:
        raise ValueError(
            f"algorithm={algorithm!r} names no backend. The backends are {', '.join(by_name)}."
        )
    return by_name[prefix]
