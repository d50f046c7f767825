"""Makes the choice for a problem once: from what is remembered, or else by a search."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from torchconv.backends import aten
from torchconv.backends.protocol import Effort
from torchconv.errors import BehindPytorch
from torchconv.jit import needs
from torchconv.memory_problem import ChainProblem, MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import ALIGNMENT, Inputs, Problem
from torchconv.tuning import advice, entries, measure, precision, predictor, store, trials, verify
from torchconv.tuning.memo import Memo
from torchconv.tuning.survey import Choice, Survey

_logger = logging.getLogger("torchconv")
chosen: Memo[Choice] = Memo()
_stand_ins: Memo[Choice] = Memo()
# Each remembered plan that has passed a whole check here, with the kind of size that it passed on.
_passed: Memo[bool] = Memo()

Check = Callable[[Problem, Policy, Choice], None]


def choose(problem: Problem, policy: Policy, inputs: Inputs) -> tuple[Choice, bool]:
    """The plan to run, and whether it is final.

    Candidates are timed on `inputs`, which are only read. While a CUDA graph is being captured
    nothing may be timed, so a likely plan stands in until a later call can search.
    """
    key = problem, policy
    choice = chosen.get(key)
    if choice is not None:
        return choice, True
    if trials.capturing(problem):
        choice = _stand_ins.get(key) or _decide(problem, precision.settle(*key), None)
        return _stand_ins.put(key, choice), False
    began = time.perf_counter()
    # A thread that has waited here finds the other's choice, so both run what is remembered.
    with measure.lock:
        choice = chosen.get(key) or _decide(problem, precision.settle(*key), inputs)
        if not choice.unproven:
            chosen.put(key, choice)
    seconds = time.perf_counter() - began
    _logger.debug("chose %s in %s for %s in %.3f s", choice.name, choice.layout, problem, seconds)
    return choice, not choice.unproven


def choose_again(problem: Problem, policy: Policy, inputs: Inputs) -> Choice | None:
    """A new choice for one that has run out of memory, or None if none may take its place."""
    if policy.algorithm or policy.deterministic or trials.capturing(problem):
        return None
    choice = _search(problem, precision.settle(problem, policy), inputs, lasting=False)
    return choice if choice.unproven else chosen.put((problem, policy), choice)


def reconsider() -> None:
    chosen.clear()
    _stand_ins.clear()


def _decide(problem: Problem, policy: Policy, inputs: Inputs | None) -> Choice:
    return recall(problem, policy, inputs) or _search(problem, policy, inputs)


def recall(
    problem: Problem, policy: Policy, inputs: Inputs | None, patient: bool = True
) -> Choice | None:
    """The first remembered choice that builds, keeps to the policy and is right.

    Unless it is `patient`, it waits only for the kernels of a choice that the user has loaded.
    """
    for lead in store.leads(entries.Question.of(problem, policy), policy):
        survey, entry = Survey(problem, policy), lead.entry
        with contextlib.nullcontext() if patient or lead.loaded else needs.noting() as noted:
            offer = survey.named(entry.algorithm, entry.layout)
            choice = offer and survey.build(offer, survey.workspace_limit())
        if noted and noted.missing:
            return None
        if choice := choice and checked_again(survey, choice, inputs, lead):
            return choice
        _logger.debug("passed over %s for %s: %s", entry.algorithm, problem, survey.refusals)
    return None


def checked_again(
    survey: Survey, choice: Choice, inputs: Inputs | None, lead: store.Lead
) -> Choice | None:
    own, entry = choice.plan.own_kernels, lead.entry
    # Our kernels take other paths by what divides a size, so each such kind is checked once.
    # A chain's name already tells its paths.
    by_size = own and not isinstance(survey.problem, ChainProblem)
    divisors = [math.gcd(size, ALIGNMENT) for size in survey.problem.sizes if by_size]
    kind = entry.key, entry.algorithm, entry.layout, survey.policy, *divisors
    if lead.checked or _passed.get(kind):
        # A library picks its kernel anew for each size, and in each process.
        return choice if own else _checked(survey, choice, inputs, verify.spot_check)
    right = _checked(survey, choice, inputs, verify.check)
    _passed.put(kind, bool(right) and not survey.out_of_memory)
    return right


def _search(
    problem: Problem, policy: Policy, inputs: Inputs | None, lasting: bool = True
) -> Choice:
    """Without `inputs` nothing is timed. Only a `lasting` choice goes into the cache."""
    policy = replace(policy, search="quick") if policy.search == "auto" else policy
    survey = Survey(problem, policy)
    limit = survey.workspace_limit()
    if inputs is None or not measure.is_allowed(policy):
        choice = first_right(survey, _untimed(survey, limit), inputs)
    else:
        choice = first_right(survey, _fastest(survey, limit, inputs), inputs)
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
        return _decide(problem, replace(policy, algorithm=None), inputs)
    if policy.workspace_limit is None and (least := advice.least_workspace(survey)):
        # The automatic limit is only an estimate of what is free.
        return _search(problem, replace(policy, workspace_limit=least), inputs, lasting=False)
    permitted = precision.as_permitted(problem, policy)
    if permitted and (policy.algorithm or policy.tensor_cores):
        # To insist on what can only round is to ask for rounding.
        return _decide(problem, permitted, inputs)
    if any(isinstance(refusal, BehindPytorch) for _, refusal in survey.refusals):
        # The options rule out PyTorch's own call, and nothing else is as precise.
        return _decide(problem, replace(policy, auto_precision=False), inputs)
    raise advice.unsupported(survey)


def _untimed(survey: Survey, limit: float) -> Iterator[Choice]:
    problem, policy = survey.problem, survey.policy
    if policy.algorithm or not predictor.knows(problem.device):
        return survey.likeliest(limit)
    offers = predictor.ranked(problem, policy, next(survey.rounds(Effort.QUICK)))
    if policy.deterministic:
        # What PyTorch runs depends on free memory.
        offers.sort(key=lambda offer: offer.backend == aten.NAME)
    predicted = filter(None, (survey.build(offer, limit) for offer in offers))
    return itertools.chain(predicted, survey.likeliest(limit))


def _fastest(survey: Survey, limit: float, inputs: Inputs) -> Iterator[Choice]:
    for offers in survey.rounds(Effort[survey.policy.search.upper()]):
        choices = survey.build_all(offers, limit)
        yield from choices if len(choices) < 2 else measure.rank(survey, choices, inputs)


def first_right(survey: Survey, ranking: Iterable[Choice], inputs: Inputs | None) -> Choice | None:
    return next(filter(None, (_checked(survey, c, inputs, verify.check) for c in ranking)), None)


def _checked(survey: Survey, choice: Choice, inputs: Inputs | None, check: Check) -> Choice | None:
    with survey.trying(choice):
        try:
            check(survey.problem, survey.policy, choice)
            return choice
        except torch.OutOfMemoryError as error:
            if inputs is None or isinstance(survey.problem, MemoryProblem):
                raise
            survey.out_of_memory = str(error)
        # Outside the handler, whose traceback holds on to the test data.
        proven = verify.check_on(inputs, survey.problem, survey.policy, choice)
        return replace(choice, unproven=not proven)
    return None
