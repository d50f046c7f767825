"""Builds, times and checks every candidate for a problem."""

from __future__ import annotations

import contextlib
import logging
import math
import time
import warnings
from collections.abc import Sequence
from dataclasses import replace

import torch

from torchconv.backends import aten, cudnn
from torchconv.backends.protocol import Effort, Plan
from torchconv.errors import OverLimit, Refusal, WrongResultWarning
from torchconv.policy import Policy
from torchconv.problem import Inputs, Problem
from torchconv.reports import timing
from torchconv.reports.results import Candidate
from torchconv.spelling import CLASSIC_ALGORITHMS
from torchconv.tuning import verify
from torchconv.tuning.measure import Timing
from torchconv.tuning.survey import Choice, Survey

_logger = logging.getLogger("torchconv")
# The slowest plans take seconds on a large problem. Once measuring has taken this long, only the
# likeliest of each backend in each layout are measured, unless the search is exhaustive.
_SECONDS = 15.0
# Half of what rounding both operands to TF32 leaves.
_TF32_ERROR = 1.5e-4


class Census:
    """Every candidate, whatever is pinned. With no `sets` of operands, none of them runs."""

    def __init__(
        self, problem: Problem, policy: Policy, chosen: Choice | None, sets: Sequence[Inputs]
    ) -> None:
        self._survey = survey = Survey(problem, replace(policy, algorithm=None))
        self._sets = sets
        self.chosen: Candidate | None = None
        self.chosen_timing: Timing | None = None

        offers = survey.offers(Effort.EXHAUSTIVE)
        self.absent_backends = {name: str(refusal) for name, refusal in survey.refusals}
        found = {(row.name, row.layout): row for row in self._of_absent_backends()}
        _logger.info("building %d candidates", len(offers))
        built = survey.build_all(offers, survey.workspace_limit())
        refusals = dict(survey.refusals)
        for offer in offers:
            name, layout = offer.candidate.name, offer.candidate.layout
            if refusal := refusals.get(f"{name} in {layout}"):
                found[name, layout] = _refused(
                    Candidate(name, offer.backend, layout, False), refusal
                )

        # The chosen plan stands for its namesake. A pin may be over the automatic limit.
        others = [
            c for c in built if not chosen or (c.name, c.layout) != (chosen.name, chosen.layout)
        ]
        rows = self._measure_all([chosen, *others] if chosen else others, chosen)
        self.chosen = rows[0] if chosen else None
        for row in rows:
            found.pop((row.name, row.layout), None)
        self.candidates = sorted([*rows, *found.values()], key=_rank)

    def _of_absent_backends(self) -> list[Candidate]:
        """The names that people know, and so look for, whatever the problem."""
        problem, policy = self._survey.problem, self._survey.policy
        if problem.quantized:
            return []
        names = {cudnn.NAME: CLASSIC_ALGORITHMS[problem.direction], aten.NAME: (aten.NAME,)}
        return [
            Candidate(name, backend, policy.layouts(problem)[0], False, reason)
            for backend, reason in self.absent_backends.items()
            for name in names.get(backend, ())
        ]

    def _measure_all(self, choices: Sequence[Choice], chosen: Choice | None) -> list[Candidate]:
        exhaustive = self._survey.policy.search == "exhaustive"
        deadline = math.inf if exhaustive else time.perf_counter() + _SECONDS
        rows: list[Candidate] = []
        for done, choice in enumerate(choices):
            row = self._describe(choice)
            represented = any((r.backend, r.layout) == (row.backend, row.layout) for r in rows)
            if self._sets and not (represented and time.perf_counter() > deadline):
                progress = {"progress": (done, len(choices))}
                _logger.info("timing %s in %s", choice.name, choice.layout, extra=progress)
                row = self._measure(choice, row, choice is chosen)
            rows.append(row)
        return rows

    def _describe(self, choice: Choice) -> Candidate:
        problem, policy, plan = self._survey.problem, self._survey.policy, choice.plan
        return Candidate(
            choice.name,
            choice.backend,
            choice.layout,
            supported=True,
            workspace_bytes=plan.workspace_bytes,
            tensor_cores=uses_tensor_cores(problem, policy, choice, None),
            deterministic=policy.deterministic or not problem.on_gpu or plan.deterministic,
            pinned_only=choice.loses_precision and not policy.transforms,
        )

    def _measure(self, choice: Choice, row: Candidate, is_chosen: bool) -> Candidate:
        survey = self._survey
        risky = choice.backend == aten.NAME and timing.pytorch_may_fault(
            survey.problem, survey.policy
        )
        if risky and not is_chosen:
            return row
        earlier = len(survey.refusals)
        # A deterministic survey passes a lack of memory on, since it must not choose otherwise.
        with contextlib.suppress(torch.OutOfMemoryError), survey.trying(choice):
            if not is_chosen and self._promises_to_be_slow(choice):
                return row
            measured = timing.steady(choice.plan, self._sets)
            row = replace(row, time_us=measured.device * 1e6)
            if is_chosen:
                self.chosen_timing = measured
            elif measured.device > timing.SLOW_SECONDS:
                return row
            error = verify.relative_error(survey.problem, survey.policy, choice)
            if math.isfinite(error):
                cores = uses_tensor_cores(survey.problem, survey.policy, choice, error)
                row = replace(row, relative_error=error, tensor_cores=cores)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", WrongResultWarning)  # The row says so.
                if not is_chosen:
                    verify.check(survey.problem, survey.policy, choice)
            return row
        if len(survey.refusals) > earlier:
            return _refused(row, survey.refusals[-1][1])
        # Where it ran and only the test data didn't fit, its error stays unknown.
        return row if row.time_us else _refused(row, Refusal("it ran out of memory"))

    def _promises_to_be_slow(self, choice: Choice) -> bool:
        excerpt = choice.plan.excerpt
        if excerpt is None or self._survey.policy.search == "exhaustive":
            return False
        part = timing.steady(Plan(excerpt.run, None), self._sets)
        return max(part) / excerpt.share > timing.SLOW_SECONDS


def uses_tensor_cores(
    problem: Problem, policy: Policy, choice: Choice, error: float | None
) -> bool | None:
    if not (problem.on_gpu and policy.may_use_tensor_cores):
        return bool(problem.on_gpu and choice.plan.own_kernels and choice.plan.tensor_cores)
    if policy.tensor_cores or choice.plan.tensor_cores:
        return True
    if policy.precision != "tf32":
        return choice.plan.tensor_cores
    # cuBLAS and cuDNN both have TF32 kernels that deny it. Their rounding gives them away.
    if error is None or choice.loses_precision or problem.result.dtype != torch.float32:
        return None
    return True if error > _TF32_ERROR else False if error < _TF32_ERROR / 10 else None


def _refused(row: Candidate, refusal: Refusal) -> Candidate:
    wanted = refusal.wanted if isinstance(refusal, OverLimit) else row.workspace_bytes
    return replace(row, supported=False, reason=str(refusal), time_us=None, workspace_bytes=wanted)


def _rank(row: Candidate) -> tuple[bool, float]:
    return not row.supported, row.time_us or math.inf
