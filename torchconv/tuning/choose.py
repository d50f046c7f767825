"""Makes the choice for a problem once, and remembers it."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch

from torchconv.backends.protocol import Effort
from torchconv.memo import Memo
from torchconv.policy import Policy
from torchconv.problem import Problem
from torchconv.tuning import advice, measure
from torchconv.tuning.survey import Choice, Survey

_logger = logging.getLogger("torchconv")
_choices: Memo[Choice] = Memo()


def choose(problem: Problem, policy: Policy, operands: measure.Operands) -> tuple[Choice, bool]:
    """The plan to run, and whether it is final.

    Candidates are timed on `operands`, which are only read. While a CUDA graph is being captured
    nothing may be timed, so the likeliest plan stands in until a later call can search.
    """
    choice = _choices.get((problem, policy))
    if choice is not None:
        return choice, True
    timed = policy.search != "heuristic" and not policy.deterministic
    postponed = timed and problem.on_gpu and torch.cuda.is_current_stream_capturing()
    choice = _search(problem, policy, operands if timed and not postponed else None)
    if not postponed:
        _logger.debug("chose %s in %s for %s", choice.name, choice.layout, problem)
        _choices.put((problem, policy), choice)
    return choice, not postponed


def _search(problem: Problem, policy: Policy, operands: measure.Operands | None) -> Choice:
    survey = Survey(problem, policy)
    limit = survey.workspace_limit()
    choice = survey.first(limit) if operands is None else _fastest(survey, limit, operands)
    if choice is not None:
        return choice
    if not problem.on_gpu and policy.algorithm:
        # A model that is pinned for a GPU still runs on a laptop.
        return _search(problem, replace(policy, algorithm=None), operands)
    if policy.workspace_limit is None and (least := advice.least_workspace(survey)):
        # The automatic limit is only an estimate of what is free.
        return _search(problem, replace(policy, workspace_limit=least), operands)
    raise advice.unsupported(survey)


def _fastest(survey: Survey, limit: float, operands: measure.Operands) -> Choice | None:
    out_of_memory = None
    for offers in survey.rounds(Effort[survey.policy.search.upper()]):
        choices = survey.build_all(offers, limit)
        if len(choices) == 1 and not survey.problem.on_gpu:
            return choices[0]
        try:
            if fastest := measure.fastest(survey, choices, operands):
                return fastest
        except torch.OutOfMemoryError as error:
            out_of_memory = error
    if out_of_memory:
        raise out_of_memory
    return None
