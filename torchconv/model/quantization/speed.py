"""Takes layers out of 8 bits where the model is faster for it.

A layer's time depends on its neighbours: the first of a run of 8-bit layers has to quantize its
input, and the last writes twice the bytes. So a choice is judged by the total time of the steps,
each timed with the operands that it gets under that choice.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Any

from torch import Tensor

from torchconv import config
from torchconv.backends.protocol import Plan
from torchconv.errors import UnsupportedError
from torchconv.model.quantization.calibration import Calibration, keep
from torchconv.model.quantization.steps import Layer, MaxPool, Quantized, Step
from torchconv.model.quantization.weights import Weights
from torchconv.policy import TorchFlags
from torchconv.problem import Inputs, Outputs
from torchconv.tuning import measure

# Tensor cores multiply 8-bit channels 16 or more at a time.
_LEAST_CHANNELS = 16
_ROUNDS, _CALLS = 3, 4
_NEVER = 1.0  # the seconds counted for a layer that no plan can run, far more than any takes

Seconds = dict[Weights | None, float]  # by layer. None has what belongs to no layer.


def keep_only_faster(calibration: Calibration) -> None:
    layers = [step for step in calibration.steps if isinstance(step, Layer) and step.weights.dtype]
    if layers and all(map(_may_time, layers)):
        _Search(calibration, layers).run()
        return
    for weights in dict.fromkeys(layer.weights for layer in layers):
        if min(weights.qdata.shape[:2]) < _LEAST_CHANNELS:
            weights.run_in(None)
            weights.findings.reason = "it has too few channels to gain (not timed)"


def _may_time(layer: Layer) -> bool:
    """A CPU has only a reference for 8 bits, whose time says nothing."""
    options = config.decode(config.inherit(layer.convolution.options))
    deterministic = options.get("deterministic", "auto")
    if deterministic == "auto":
        deterministic = TorchFlags.read().deterministic
    return (
        layer.weights.qdata.is_cuda and options.get("search") != "heuristic" and not deterministic
    )


class _Refused(Exception):
    """A layer cannot run in 8 bits, so the search starts again without it."""


class _Search:
    def __init__(self, calibration: Calibration, layers: list[Layer]) -> None:
        self._calibration = calibration
        self._dtypes = {layer.weights: layer.weights.dtype for layer in layers}
        self._times: dict[Hashable, float] = {}
        self._neighbours: dict[Weights, list[Weights]] = defaultdict(list)
        for step in calibration.steps:
            members = [reader for reader, _ in step.readers]
            members += [step.weights] if isinstance(step, Layer) else []
            for member in members:
                self._neighbours[member] += members

    def run(self) -> None:
        while True:
            with contextlib.suppress(_Refused):
                return self._descend()

    def _descend(self) -> None:
        chosen = list(self._dtypes)
        floating, current = self._time([]), self._time(chosen)
        while True:
            for weights in chosen:
                weights.findings.quantized_us = current[weights] * 1e6
                runs = floating[weights] < _NEVER
                weights.findings.float_us = floating[weights] * 1e6 if runs else None
            for group in self._doubtful(chosen, current, floating):
                rest = [weights for weights in chosen if weights not in group]
                if sum((times := self._time(rest)).values()) < sum(current.values()):
                    chosen, current = rest, times
                    break
            else:
                break
        self._choose(chosen)
        for weights in self._dtypes.keys() - set(chosen):
            weights.findings.reason = "the model is faster that way"

    def _doubtful(
        self, chosen: list[Weights], current: Seconds, floating: Seconds
    ) -> Iterator[list[Weights]]:
        """The groups to try without. Trying one takes searches for its neighbours' new plans."""

        def loss(group: list[Weights]) -> float:
            return sum(current[weights] - floating[weights] for weights in group)

        slower = [weights for weights in chosen if loss([weights]) > 0]
        groups = [*self._runs(chosen), *self._runs(slower), *([weights] for weights in slower)]
        return (group for group in sorted(groups, key=loss, reverse=True) if loss(group) > 0)

    def _runs(self, layers: list[Weights]) -> Iterator[list[Weights]]:
        """Splits them into groups that pass activations to each other."""
        left = dict.fromkeys(layers, True)
        while left:
            group = [left.popitem()[0]]
            for member in group:
                group += [other for other in self._neighbours[member] if left.pop(other, False)]
            yield group

    def _choose(self, chosen: Collection[Weights]) -> None:
        for weights, dtype in self._dtypes.items():
            weights.run_in(dtype if weights in chosen else None)

    def _time(self, chosen: Collection[Weights]) -> Seconds:
        times: Seconds = defaultdict(float)

        def watch(step: Step, *operands: Any) -> Any:
            try:
                result = step.run(*operands)
                key = (_work(step), *map(_kind, (*operands, result)))
                if key not in self._times:
                    self._times[key] = 0 if result is operands[0] else seconds(step, operands)
            except UnsupportedError as error:
                result = keep(step, error, *operands)
                times[step.weights] += _NEVER  # type: ignore[attr-defined]
                return result
            # Pooling or quantizing for layers is part of what they cost.
            owners: Any = [step.weights] if isinstance(step, Layer) else dict(step.readers)
            for owner in owners or [None]:
                times[owner] += self._times[key] / max(len(owners), 1)
            return result

        self._choose(set(chosen))
        self._calibration.run(watch, self._calibration.batches[:1])
        if refused := [weights for weights in chosen if weights.dtype is None]:
            self._dtypes = {w: dtype for w, dtype in self._dtypes.items() if w not in refused}
            raise _Refused
        return times


def _work(step: Step) -> Hashable:
    """Steps that do the same work share a time, so that noise does not tell them apart."""
    if isinstance(step, Layer):
        fused, weight = step.convolution, step.weights.stored
        return fused.spelled, fused.activation, fused.options, _kind(weight)
    return step.window if isinstance(step, MaxPool) else None


def _kind(value: Any) -> Hashable:
    value = value.data if isinstance(value, Quantized) else value
    return (value.shape, value.stride(), value.dtype) if isinstance(value, Tensor) else None


def seconds(step: Step, operands: tuple[Any, ...]) -> float:
    """For a step that has run on them once, and so has its plan."""
    input = operands[0].data if isinstance(operands[0], Quantized) else operands[0]
    plan, sets = Plan(lambda _: Outputs(step.run(*operands)), None), [Inputs(input)] * _CALLS
    with measure.lock:
        host = measure.time_plan(plan, sets[:1]).host
        return min(measure.time_plan(plan, sets, host).cost() for _ in range(_ROUNDS))
