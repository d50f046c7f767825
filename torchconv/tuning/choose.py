"""Makes the choice for a problem once, and remembers it."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import replace

import torch

from torchconv.backends import aten
from torchconv.backends.protocol import Effort
from torchconv.memo import Memo
from torchconv.policy import Policy
from torchconv.problem import Problem
from torchconv.tuning import advice, measure, verify
from torchconv.tuning.survey import Choice, Survey

_logger = logging.getLogger("torchconv")
_choices: Memo[Choice] = Memo()
# A captured graph launches a plan's kernels for as long as it lives, so these are kept too.
_stand_ins: Memo[Choice] = Memo()


def choose(problem: Problem, policy: Policy, operands: measure.Operands) -> tuple[Choice, bool]:
    """The plan to run, and whether it is final.

    Candidates are timed on `operands`, which are only read. While a CUDA graph is being captured
    nothing may be timed or checked, so the likeliest plan stands in until a later call can search.
    """
    choice = _choices.get((problem, policy))
    if choice is not None:
        return choice, True
    if problem.on_gpu and torch.cuda.is_current_stream_capturing():
        choice = _stand_ins.get((problem, policy)) or _search(problem, policy, None)
        return _stand_ins.put((problem, policy), choice), False
    choice = _search(problem, policy, operands)
    _logger.debug("chose %s in %s for %s", choice.name, choice.layout, problem)
    return _choices.put((problem, policy), choice), True


def choose_again(problem: Problem, policy: Policy, operands: measure.Operands) -> Choice | None:
    """A new choice for one that has run out of memory, or None if none may take its place."""
    capturing = problem.on_gpu and torch.cuda.is_current_stream_capturing()
    if policy.algorithm or policy.deterministic or capturing:
        return None
    return _choices.put((problem, policy), _search(problem, policy, operands))


def _search(problem: Problem, policy: Policy, operands: measure.Operands | None) -> Choice:
    """With no `operands`, nothing is run."""
    survey = Survey(problem, policy)
    limit = survey.workspace_limit()
    if operands is None or policy.search == "heuristic" or policy.deterministic:
        ranking = survey.likeliest(limit)
    else:
        ranking = _fastest(survey, limit, operands)
    for choice in ranking:
        if operands is None or choice.backend == aten.NAME or _is_right(survey, choice):
            return choice

    if survey.out_of_memory:
        raise torch.OutOfMemoryError(survey.out_of_memory)
    if not problem.on_gpu and policy.algorithm:
        # A model that is pinned for a GPU still runs on a laptop.
        return _search(problem, replace(policy, algorithm=None), operands)
    if policy.workspace_limit is None and (least := advice.least_workspace(survey)):
        # The automatic limit is only an estimate of what is free.
        return _search(problem, replace(policy, workspace_limit=least), operands)
    raise advice.unsupported(survey)


def _fastest(survey: Survey, limit: float, operands: measure.Operands) -> Iterator[Choice]:
    for offers in survey.rounds(Effort[survey.policy.search.upper()]):
        choices = survey.build_all(offers, limit)
        yield from choices if len(choices) < 2 else measure.rank(survey, choices, operands)


def _is_right(survey: Survey, choice: Choice) -> bool:
    with survey.trying(choice):
        verify.check(survey.problem, survey.policy, choice)
        return True
    return False
