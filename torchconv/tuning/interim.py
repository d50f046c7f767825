"""`search="auto"`: a new problem runs at once on an interim plan, until its own is found."""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from torchconv.backends import aten, fft, rules
from torchconv.jit import needs
from torchconv.memory_problem import MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import Inputs, Problem
from torchconv.text import progress, wording
from torchconv.tuning import (
    any_size,
    background,
    choosing,
    deferred,
    measure,
    precision,
    trials,
)
from torchconv.tuning.memo import Memo
from torchconv.tuning.survey import Choice, Survey


@dataclass
class Interim:
    """A plan that serves until its job is done or, if it has none, for a number of calls."""

    problem: Problem
    policy: Policy
    choice: Choice | None  # None once it has been dropped
    job: background.Job | None = None
    calls: int = 0

    def serve(self) -> Choice | None:
        """The plan for one more call, if it still serves. Tuning gets its turn on the GPU here."""
        if _is_final_wanted(self.problem.on_gpu):
            return None
        if self.job is None:
            self.calls -= 1
            return self.choice if self.calls > 0 else None
        self.job.calls += 1
        background.take_turn()
        return None if self.job.done else self.choice

    @property
    def is_searching(self) -> bool:
        return self.job is not None and not self.job.done


class Brief:
    """The same for a size that may never come again. Nothing but its site keeps it."""

    def __init__(self, choice: Choice, calls: int, on_gpu: bool) -> None:
        self._choice, self._calls, self._on_gpu, self._finishes = choice, calls, on_gpu, _finishes

    def serve(self) -> Choice | None:
        self._calls -= 1
        is_over = self._calls < 0 or self._finishes != _finishes or _is_final_wanted(self._on_gpu)
        return None if is_over else self._choice


def _is_final_wanted(on_gpu: bool) -> bool:
    return bool(_waits) or (on_gpu and torch.cuda.is_current_stream_capturing())


class Answer(NamedTuple):
    choice: Choice
    final: bool
    interim: Interim | Brief | None = None  # With none and not final, ask again at the next call.


_interims: Memo[Interim] = Memo()
_finishes = 0
_waits: list[None] = []


def start(problem: Problem, policy: Policy, inputs: Inputs) -> Answer:
    """As `choose`, but under `search="auto"` it waits for no search and no compiler."""
    key = problem, policy
    if policy.search != "auto" or choosing.chosen.get(key) or trials.capturing(problem):
        return Answer(*choosing.choose(problem, policy, inputs))
    if _waits:
        return Answer(*choosing.choose(problem, replace(policy, search="quick"), inputs))
    with measure.lock:
        interim = _interims.get(key)
        if not (interim and interim.choice) and (found := any_size.find(problem, policy)):
            if found.is_brief:
                brief = Brief(found.choice, found.calls - 1, problem.on_gpu)
                return Answer(found.choice, False, brief)
            interim = _interims.put(key, Interim(problem, policy, found.choice, calls=found.calls))
        if interim and interim.choice and (interim.is_searching or interim.calls > 0):
            return Answer(interim.choice, False, interim)
        answer = _advance(problem, policy, interim, inputs)
    if answer is None:
        return Answer(*choosing.choose(problem, policy, inputs))
    # Sizes that never come again would give no other turn.
    background.take_turn()
    return answer


def _advance(
    problem: Problem, policy: Policy, interim: Interim | None, inputs: Inputs | None
) -> Answer | None:
    """Takes a choice that has been made, or else sees that one will be. None if it has to wait."""
    key, settled = (problem, policy), precision.settle(problem, policy)
    choice, job = choosing.chosen.get(key), interim and interim.job
    if not choice and interim and job and (job.problem, job.policy) == (problem, settled):
        choice = interim.choice if job.failed else job.result
        if choice is None:  # A search that waits tries harder, and words the error.
            _interims.discard(key)
            return None
    choice = choice or choosing.recall(problem, settled, inputs, patient=False)
    _interims.discard(key)
    serving = None
    if interim:
        serving, interim.choice = interim.choice, None  # Every site that holds it will ask again.
    if choice and not choice.unproven:
        return Answer(choosing.chosen.put(key, choice), True)
    choice = serving or choice or _at_hand(problem, settled, inputs)
    if choice is None or choice.unproven:
        return Answer(choice, False) if choice else None
    interim = Interim(problem, policy, choice, deferred.search_for(problem, settled))
    return Answer(choice, False, _interims.put(key, interim))


def _at_hand(problem: Problem, policy: Policy, inputs: Inputs | None) -> Choice | None:
    """PyTorch's plan or, where that is slow or can't keep to the policy, a library's likeliest."""
    survey = Survey(problem, policy)
    if isinstance(problem, MemoryProblem):
        offer = survey.named(aten.NAME, problem.result.layouts[-1])
        return offer and survey.build(offer)

    def choices() -> Iterator[Choice]:
        name = "reference:float64" if problem.quantized else aten.NAME
        layouts = sorted(policy.layouts(problem), key=lambda way: way != aten.own_layout(problem))
        ways = [(survey, layout) for layout in layouts]
        if name == aten.NAME and aten.stalls(problem, policy, layouts[0]):
            ways.insert(0, (Survey(problem, replace(policy, layout=None)), "nchw"))
        if rules.is_large(problem, policy) or fft.leads(problem, policy):
            ways = []
        for among, layout in ways:
            if choice := (offer := among.named(name, layout)) and among.build(offer):
                # On copies in another layout or dtype, it is still a call that users make.
                plan = replace(choice.plan, is_pytorchs=name == aten.NAME)
                yield replace(choice, plan=plan, layout=policy.layout or layout)
        yield from survey.likeliest(survey.workspace_limit())

    with needs.no_kernels():
        return choosing.first_right(survey, choices(), inputs)


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Meanwhile, on every thread, `search="auto"` waits for its choice as a quick search does."""
    _waits.append(None)
    try:
        yield
    finally:
        _waits.pop()


def finish() -> None:
    global _finishes
    most, _finishes = 0, _finishes + 1

    def report(left: int) -> None:
        nonlocal most
        most = max(most, left)
        if update:
            update("tuning convolutions", most - left, most)

    def due() -> list[Interim]:
        return [interim for interim in _interims.values() if not interim.is_searching]

    with measure.lock:
        for key in any_size.take_served():
            if not choosing.chosen.get(key):
                _interims.put_if_absent(key, Interim(*key, None))
    pending = [*background.jobs(), *_interims.values()]
    if any(trials.capturing(one.problem) for one in pending):  # type: ignore[attr-defined]
        raise RuntimeError("tuning can't finish while a CUDA graph is being captured")
    with progress.bar() if pending else contextlib.nullcontext() as update:
        while True:
            for interim in due():
                with measure.lock, interim.policy.torch_flags.applied():
                    _advance(interim.problem, interim.policy, interim, None)
            unfit = background.finish(report)
            if not due():
                break
    if most:
        gc.collect()  # Tuning has made one due, which would otherwise stall some later call.
    if unfit:
        passes = wording.count(len(unfit), "pass", "passes")
        warnings.warn(
            f"There is too little free memory to tune {passes}, such as {unfit[0].problem}. "
            "Free some, and call torchconv.finish_tuning() again.",
            RuntimeWarning,
            stacklevel=3,
        )


def finishes() -> int:
    """How often `finish` has been called."""
    return _finishes


def reconsider() -> None:
    """Has each problem's next call look at the store again."""
    choosing.reconsider()
    _interims.clear()
