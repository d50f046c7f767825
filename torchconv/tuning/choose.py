"""Makes the choice for a problem once: from what is remembered, or else by a search."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import torch

from torchconv.backends import aten
from torchconv.backends.protocol import Effort
from torchconv.memo import Memo
from torchconv.policy import Policy
from torchconv.problem import ALIGNMENT, Problem
from torchconv.tuning import advice, entries, measure, store, verify
from torchconv.tuning.survey import Choice, Survey

_logger = logging.getLogger("torchconv")
_choices: Memo[Choice] = Memo()
# A captured graph launches a plan's kernels for as long as it lives, so these are kept too.
_stand_ins: Memo[Choice] = Memo()
_retired: Memo[Choice] = Memo()
# Each remembered plan that has passed its check here, with the kind of size that it passed on.
_passed: Memo[bool] = Memo()


def choose(problem: Problem, policy: Policy, operands: measure.Operands) -> tuple[Choice, bool]:
    """The plan to run, and whether it is final.

    Candidates are timed on `operands`, which are only read. While a CUDA graph is being captured
    nothing may be timed or checked, so a likely plan stands in until a later call can search.
    """
    key = problem, policy
    choice = _choices.get(key)
    if choice is not None:
        return choice, True
    if _capturing(problem):
        choice = _stand_ins.get(key) or _recall(*key, None) or _search(*key, None)
        return _stand_ins.put(key, choice), False
    began = time.perf_counter()
    # A thread that has waited here finds the other's choice, so both run what is remembered.
    with measure.lock:
        choice = _choices.get(key) or _recall(*key, operands) or _search(*key, operands)
        _choices.put(key, choice)
    seconds = time.perf_counter() - began
    _logger.debug("chose %s in %s for %s in %.3f s", choice.name, choice.layout, problem, seconds)
    return choice, True


def choose_again(problem: Problem, policy: Policy, operands: measure.Operands) -> Choice | None:
    """A new choice for one that has run out of memory, or None if none may take its place."""
    if policy.algorithm or policy.deterministic or _capturing(problem):
        return None
    return _choices.put((problem, policy), _search(problem, policy, operands, lasting=False))


def reconsider() -> None:
    """Has each problem's next call look at the store again."""
    for choice in (*_choices.values(), *_stand_ins.values()):
        _retired.put(choice, choice)
    _choices.clear()
    _stand_ins.clear()


def _capturing(problem: Problem) -> bool:
    return problem.on_gpu and torch.cuda.is_current_stream_capturing()


def _recall(problem: Problem, policy: Policy, operands: measure.Operands | None) -> Choice | None:
    """The first remembered choice that builds, keeps to the policy and is right."""
    for entry, checked in store.leads(entries.Question.of(problem, policy), policy):
        survey = Survey(problem, policy)
        choice = survey.rebuild(entry.algorithm, entry.layout)
        # Kernels take other paths by what divides a size, so each such kind is checked once.
        divisors = tuple(math.gcd(size, ALIGNMENT) for size in problem.geometry.input)
        kind = entry.key, entry.algorithm, entry.layout, divisors
        if choice and (checked or operands is None or _passed.get(kind)):
            return choice
        if choice and operands and _is_right(survey, choice, operands):
            _passed.put(kind, not survey.out_of_memory)
            return choice
        _logger.debug("passed over %s for %s: %s", entry.algorithm, problem, survey.refusals)
    return None


def _search(
    problem: Problem, policy: Policy, operands: measure.Operands | None, lasting: bool = True
) -> Choice:
    """With no `operands`, nothing is run. A choice that is not `lasting` stays out of the cache."""
    survey = Survey(problem, policy)
    limit = survey.workspace_limit()
    if operands is None:
        choice = next(survey.likeliest(limit), None)
    elif not measure.is_allowed(policy):
        choice = _first_right(survey, survey.likeliest(limit), operands)
    else:
        choice = _first_right(survey, _fastest(survey, limit, operands), operands)
        if choice:
            question = entries.Question.of(problem, policy)
            entry = entries.answer(question, choice.name, choice.layout, policy.search)
            store.remember(entry, lasting and not survey.was_cramped())
    if choice:
        return choice

    if survey.out_of_memory:
        raise torch.OutOfMemoryError(survey.out_of_memory)
    if not problem.on_gpu and policy.algorithm:
        # A model that is pinned for a GPU still runs on a laptop.
        unpinned = replace(policy, algorithm=None)
        return _recall(problem, unpinned, operands) or _search(problem, unpinned, operands)
    if policy.workspace_limit is None and (least := advice.least_workspace(survey)):
        # The automatic limit is only an estimate of what is free.
        return _search(problem, replace(policy, workspace_limit=least), operands, lasting=False)
    raise advice.unsupported(survey)


def _fastest(survey: Survey, limit: float, operands: measure.Operands) -> Iterator[Choice]:
    for offers in survey.rounds(Effort[survey.policy.search.upper()]):
        choices = survey.build_all(offers, limit)
        yield from choices if len(choices) < 2 else measure.rank(survey, choices, operands)


def _first_right(
    survey: Survey, ranking: Iterator[Choice], operands: measure.Operands
) -> Choice | None:
    return next((choice for choice in ranking if _is_right(survey, choice, operands)), None)


def _is_right(survey: Survey, choice: Choice, operands: measure.Operands) -> bool:
    if choice.backend == aten.NAME:
        return True
    with survey.trying(choice):
        try:
            verify.check(survey.problem, survey.policy, choice)
            return True
        except torch.OutOfMemoryError as error:
            survey.out_of_memory = str(error)
        # Outside the handler, whose traceback holds on to the test data.
        verify.check_on(operands, survey.problem, survey.policy, choice)
        return True
    return False
