"""The search of `search="auto"`, as the steps of a job."""

from __future__ import annotations

import importlib
from collections.abc import Generator, Sequence
from typing import Any

import torch

from torchconv import kernels
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit import interpreted, needs, workers
from torchconv.memory_problem import ChainProblem, MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import Inputs, Problem
from torchconv.tuning import (
    background,
    chain_check,
    choosing,
    entries,
    float_data,
    measure,
    memory_check,
    predictor,
    quantized_data,
    store,
    trials,
)
from torchconv.tuning.background import Job, Need, Steps
from torchconv.tuning.memo import Memo
from torchconv.tuning.survey import Choice, Offer, Survey

# By layer and policy.
_searches: Memo[list[tuple[entries.Question, Job]]] = Memo()


def search_for(problem: Problem, policy: Policy) -> Job:
    """The job under way that will settle this size too, or else a new one. `policy` is settled."""
    question = entries.Question.of(problem, policy)
    key = question.layer, policy
    running = [(asked, job) for asked, job in _searches.get(key) or () if not job.done]
    if job := next((job for asked, job in running if asked.is_near(question)), None):
        job.calls += 1
        return job
    job = submit(Job(problem, policy, _search), will_compile=True)
    _searches.put(key, [*running, (question, job)])
    return job


def is_searching() -> bool:
    """Whether some problem still waits for its plan. Other jobs prepare for sizes yet to come."""
    return any(not job.done for searches in _searches.values() for _, job in searches)


def submit(job: Job, will_compile: bool = False) -> Job:
    try:
        kernels.require(job.problem.device)
    except Refusal:
        return background.submit(job)
    if will_compile and not interpreted():
        workers.start()
    # Not left to our thread: two threads that import Triton at once can each get half of it.
    importlib.import_module("torchconv.jit.launch")
    return background.submit(job)


def build(job: Job, survey: Survey, offers: Sequence[Offer]) -> Generator[Any, None, list[Choice]]:
    """Orders all the kernels that they lack before it waits for any."""
    built: dict[int, Choice | None] = {}
    left = dict(enumerate(offers))
    while left:
        orders = []
        for place, offer in [*left.items()]:
            with needs.noting() as noted:
                choice = survey.build(offer)
            if noted.missing:
                from torchconv.jit import launch

                priority = job.worth / (1 + place)
                orders += [launch.order(one, job.problem.device, priority) for one in noted.missing]
            else:
                built[place] = choice
                del left[place]
            yield Need.THREAD
        yield orders
    return [choice for _, choice in sorted(built.items()) if choice]


def operands(problem: Problem) -> Inputs:
    if isinstance(problem, ChainProblem):
        return chain_check.operands(problem)
    if isinstance(problem, MemoryProblem):
        return memory_check.operands(problem)
    if problem.quantized:
        return quantized_data.operands(problem, seed=0)
    return float_data.operands(problem, problem.dtype, float_data.Kind.SIGNS, seed=0)


def _search(job: Job) -> Steps:
    problem, policy = job.problem, job.policy
    question, tried = entries.Question.of(problem, policy), set[Any]()
    if choice := (yield from _recall(job, question, tried)):
        return choice
    survey = Survey(problem, policy)
    offers = next(survey.rounds(Effort.QUICK))
    yield Need.THREAD
    for some in predictor.shortlist(problem, policy, offers, job.is_minor):
        choices = yield from build(job, survey, some)
        # Another process may have got there first.
        if choice := (yield from _recall(job, question, tried)):
            return choice
        yield Need.TRIAL
        limit = survey.workspace_limit()
        choices = [choice for choice in choices if survey.is_within(choice, limit)]
        if len(choices) > 1:
            with trials.apart(problem):
                choices = measure.rank(survey, choices, operands(problem))
            yield Need.TRIAL
        if choice := choosing.first_right(survey, iter(choices), None):
            # One that was loaded or searched for meanwhile must not be overwritten.
            if other := (yield from _recall(job, question, tried)):
                return other
            entry = entries.answer(question, choice.name, choice.layout, policy.search)
            store.remember(entry, lasting=not survey.was_cramped())
            return choice
        if survey.out_of_memory:
            raise torch.OutOfMemoryError(survey.out_of_memory)
        yield Need.THREAD
    return None


def _recall(job: Job, question: entries.Question, tried: set[Any]) -> Steps:
    for lead in store.leads(question, job.policy):
        if (name := (lead.entry.algorithm, lead.entry.layout)) in tried:
            continue
        tried.add(name)
        yield Need.THREAD
        survey = Survey(job.problem, job.policy)
        offer = survey.named(*name)
        for choice in (yield from build(job, survey, [offer] if offer else [])):
            yield Need.TRIAL
            fits = survey.is_within(choice, survey.workspace_limit())
            if fits and choosing.checked_again(survey, choice, None, lead):
                return choice
            if survey.out_of_memory:
                raise torch.OutOfMemoryError(survey.out_of_memory)
            yield Need.THREAD
    return None
