"""Plans for a layer whose sizes keep changing.

A library takes milliseconds to plan each new size, and the plan then needs a check. Our kernels
take sizes at run time. So such a layer gets some, checked once, and a new size runs on those until
it has come up often enough to repay a plan of its own.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

from torchconv.backends import fft, rules
from torchconv.backends.protocol import Backend, Effort, Plan
from torchconv.errors import Refusal
from torchconv.jit import needs
from torchconv.memory_problem import MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import Inputs, Layout, Problem, Shape, user_direction
from torchconv.tuning import choosing, deferred, measure, predictor, store, survey, trials
from torchconv.tuning.background import Job, Need, Steps
from torchconv.tuning.formulas import Formula, input_for, resized
from torchconv.tuning.memo import Memo
from torchconv.tuning.survey import Choice, Offer, Survey

# What a library's plan for a new size costs, with its check.
PLANNING_SECONDS = 3e-3
# What a call loses on the host while it can't be replayed.
_HOST_SECONDS = 30e-6
# Sequences nearly always vary in length. An image's layer may just serve each level of a pyramid.
_SIZES_THAT_SHOW_CHANGE = {1: 1, 2: 8, 3: 8}
_MOST_LESSONS = 8
# A size that is new gets at most so many calls before it counts as one that keeps coming.
_FIRST_CALLS = 16
_URGENCY = 0.01


class _Way(NamedTuple):
    backend: Backend
    name: str
    layout: Layout
    policy: Policy
    loss: float  # the most seconds that the best plan can save, for each of `least_seconds`

    def calls(self, least_seconds: float) -> int:
        """For how many a plan of this kind loses less than the best one would cost."""
        return int(PLANNING_SECONDS / (self.loss * least_seconds + _HOST_SECONDS))

    def choice(self, plan: Plan) -> Choice:
        return Choice(self.backend.NAME, self.name, self.layout, plan, False, self.policy.precision)


class Found(NamedTuple):
    choice: Choice
    calls: int  # that it is good for
    is_brief: bool  # whether the size is new, and `take_served` will tell of it


class Layer:
    def __init__(self, problem: Problem, policy: Policy) -> None:
        self.problem, self.policy = problem, policy  # of its first size
        self.sizes = self.lessons = 0
        self.job: Job | None = None
        self.ways: dict[tuple[str, Layout], _Way] = {}
        self.formulas: list[tuple[_Way, Formula]] = []
        # Those that have passed the check, by all but their divisors.
        self._kernels: dict[Any, list[Any]] = {}
        self.supply = cache(self._supply)

    def at_once(self, inputs: Inputs) -> tuple[Found, Shape] | None:
        """As `find` for a size that it has never met, but with no problem posed. Also gives the
        result's shape. `inputs` have the ranks, dtypes, device and alignment of its first ones."""
        for way, formula in self.formulas:
            if sized := formula.for_inputs(inputs):
                size, calls = (id(self), *sized.input), way.calls(sized.least_seconds)
                if _met.get(size) is not None or store.may_have(sized.input) or not calls:
                    return None
                _met.put(size, self)
                return Found(way.choice(sized.plan), min(calls, _FIRST_CALLS), True), sized.result
        return None

    def describes(self, problem: Problem) -> bool:
        """Whether its sizes alone tell the problem, down to strides that only PyTorch reads."""
        return resized(self.problem, problem.sizes) == problem

    def add(self, kernel: Any) -> None:
        self._kernels.setdefault(_code(kernel), []).append(kernel)
        self.supply.cache_clear()

    def _supply(self, wanted: Any) -> Any:
        """A kernel that counts on smaller divisors is right for larger ones."""
        divisors = dict(wanted.divisors)
        known = self._kernels.get(_code(wanted), ())
        valid = (one for one in known if not any(divisors[name] % n for name, n in one.divisors))
        return max(valid, key=lambda one: math.prod(n for _, n in one.divisors), default=None)


def _code(kernel: Any) -> Hashable:
    return (
        kernel.name,
        kernel.signature,
        kernel.constants,
        kernel.warps,
        kernel.stages,
        kernel.registers,
    )


_layers: Memo[Layer] = Memo()
# A weight's copy is the same at every size, and an input's in all the layers of a stage.
_copies: Memo[Any] = Memo(128)
# The sizes that layers have met, as numbers, which the garbage collector leaves alone. One that has
# yet to get a plan of its own leads to its layer.
_met: Memo[Layer | Literal[False]] = Memo()


def layer_of(problem: Problem, policy: Policy) -> Layer | None:
    """The one whose formulas answer for calls like this one."""
    layer = _layers.get(_key(problem, policy))
    return layer if layer and layer.describes(problem) else None


def find(problem: Problem, policy: Policy) -> Found | None:
    """For a problem that is new: a plan at little cost."""
    if isinstance(problem, MemoryProblem) or fft.leads(problem, policy):
        return None  # It borrows the choice for another size, which costs as little.
    key = _key(problem, policy)
    layer = _layers.get(key) or _layers.put(key, Layer(problem, policy))
    layer.sizes += 1
    size = id(layer), *problem.sizes
    is_first = _met.get(size) is None
    _met.put(size, False)
    if rules.is_large(problem, policy) or (layer.ways and store.may_have(problem.sizes)):
        return None
    for way in [*layer.ways.values()]:
        calls, is_plain = way.calls(predictor.least_seconds(problem)), layer.describes(problem)
        if is_plain:
            calls = min(calls, _FIRST_CALLS) if is_first else calls - _FIRST_CALLS
        if calls <= 0:
            return None
        with contextlib.suppress(Refusal):
            choice = way.choice(_build(layer, way, problem, _copies))
            _met.put(size, is_plain and layer)
            return Found(choice, calls, is_plain and is_first)
    changes = layer.sizes >= _SIZES_THAT_SHOW_CHANGE[problem.geometry.rank]
    if changes and layer.lessons < _MOST_LESSONS and (layer.job is None or layer.job.done):
        layer.lessons += 1
        layer.job = deferred.submit(Job(problem, policy, partial(_learn, layer), _URGENCY))
    elif layer.job:
        layer.job.calls += round(1 / _URGENCY)  # Sizes do change, so it is as urgent as any.
    return None


def take_served() -> list[tuple[Problem, Policy]]:
    """The problems that have been served since this was last called."""
    served = [(size, layer) for size, layer in _met.items() if layer]
    for size, _ in served:
        _met.put(size, False)
    return [(resized(layer.problem, size[1:]), layer.policy) for size, layer in served]


def _key(problem: Problem, policy: Policy) -> Hashable:
    geometry = problem.geometry
    tensors = (t and (t.dtype, t.layouts) for t in (*problem.inputs, problem.result))
    padding = geometry.spelled_padding
    steps = geometry.weight, geometry.stride, padding, geometry.dilation, geometry.groups
    # A transposed layer's output padding shows only in its sizes.
    axes = zip(geometry.input[2:], geometry.output[2:], geometry.stride, strict=True)
    rest = problem.transposed and tuple(input - output * step for input, output, step in axes)
    epilogue = problem.activation, problem.mean and (problem.mean.shape[1], problem.eps)
    return problem.direction, problem.device, *epilogue, policy, rest, *steps, *tensors


def _build(layer: Layer, way: _Way, problem: Problem, copies: Memo[Any] | None = None) -> Plan:
    """Raises Refusal."""
    with needs.noting(layer.supply, copies) as noted:
        for candidate in way.backend.candidates(problem, way.policy, Effort.EXHAUSTIVE):
            if (candidate.name, candidate.layout) == (way.name, way.layout):
                plan, limit = candidate.build(), way.policy.workspace_limit
                if not noted.missing and (limit is None or (plan.workspace_bytes or 0) <= limit):
                    return plan
    raise Refusal("it has no checked kernels for this size, or is over the workspace limit")


def _write_formulas(layer: Layer, way: _Way, problem: Problem) -> Steps:
    """One for each way in which powers of two can divide the sizes, where planning asks that."""

    def build(unknown: Problem) -> Plan:
        if rules.is_large(unknown, way.policy) or _key(unknown, layer.policy) != key:
            raise Refusal("it is another layer's size")
        return _build(layer, way, unknown)

    if problem.quantized or user_direction(problem.direction, problem.transposed) != "forward":
        return
    key, (batch, _, *spatial) = _key(problem, layer.policy), problem.source.shape
    for extra in range(16):
        sizes = (batch, *(size + extra for size in spatial))
        if not any(formula.covers(sizes) for _, formula in layer.formulas):
            yield Need.THREAD
            try:
                formula = Formula(resized(problem, input_for(problem, sizes)), build)
            except Refusal:
                continue
            except (TypeError, AttributeError):
                return  # Its sizes are planned one by one.
            layer.formulas.append((way, formula))


def _learn(layer: Layer, job: Job) -> Steps:
    """Checks the likeliest of our plans at this size, and at odd ones, whose kernels take any."""
    problem, policy = job.problem, job.policy
    if policy.auto_precision and policy.precision == "tf32":
        # To find out whether PyTorch rounds at a size would cost what its plan does.
        policy = replace(policy, precision="float32")
    sizes = problem.geometry.input
    offers = predictor.ranked(problem, policy, _offers(problem, policy))
    # A name that is offered only to fill the GPU with a small input would miss most sizes.
    lasting = {
        _name(offer)
        for offer in _offers(resized(problem, (*sizes[:-1], sizes[-1] + 2**15)), policy)
    }
    for offer in sorted(offers, key=lambda offer: _name(offer) not in lasting)[:2]:
        if choice := (yield from _admit(layer, job, Survey(problem, policy), offer)):
            yield Need.TRIAL
            with trials.apart(problem):
                sets = [deferred.operands(problem)]
                host = measure.time_plan(choice.plan, sets).host
                seconds = min(measure.time_plan(choice.plan, sets, host).device for _ in range(3))
                del sets
            loss = max(seconds / predictor.least_seconds(problem) - 1, 0)
            backend = survey.backend_of(choice.name, survey.backends_for(problem))
            pinned = replace(policy, algorithm=choice.name)
            way = layer.ways[_name(offer)] = _Way(backend, *_name(offer), pinned, loss)
            for odd in _odd_sized(problem):
                yield Need.THREAD
                for same in (one for one in _offers(odd, policy) if _name(one) == _name(offer)):
                    yield from _admit(layer, job, Survey(odd, policy), same)
            return (yield from _write_formulas(layer, way, problem))
        yield Need.THREAD
    layer.lessons += _MOST_LESSONS * (not layer.ways)


def _admit(layer: Layer, job: Job, trial: Survey, offer: Offer) -> Steps:
    """Adds the offer's kernels to the layer's, if its plan passes the check."""
    if not (yield from deferred.build(job, trial, [offer])):
        return None
    with needs.noting() as noted:
        choice = trial.build(offer)
    if not (choice and choice.plan.own_kernels):
        return None
    yield Need.TRIAL
    if trial.is_within(choice, trial.workspace_limit()) and choosing.first_right(
        trial, [choice], None
    ):
        for kernel in noted.used:
            layer.add(kernel)
        return choice
    return None


def _offers(problem: Problem, policy: Policy) -> list[Offer]:
    return Survey(problem, policy).offers(Effort.EXHAUSTIVE, own_kernels=True)


def _name(offer: Offer) -> tuple[str, Layout]:
    return offer.candidate.name, offer.candidate.layout


def _odd_sized(problem: Problem) -> list[Problem]:
    """The layer with its input as odd as it can be, and with its output. One may do for both."""
    geometry = problem.geometry
    inputs, outputs = [], []
    axes = zip(geometry.input[2:], geometry.output[2:], geometry.stride, strict=True)
    for size, output, stride in axes:
        # The input of a transposed layer's geometry is its result, which grows by whole strides.
        step = stride if problem.transposed else 1
        outputs.append(size + stride * (1 - output % 2))
        inputs.append(min(outputs[-1], outputs[-1] + step, key=lambda n: n & -n))
    shapes = dict.fromkeys((*geometry.input[:2], *sizes) for sizes in (outputs, inputs))
    return [resized(problem, shape) for shape in shapes]
