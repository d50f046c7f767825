"""Lets every backend serve a problem whose padding differs between the ends of an axis.

One that says `takes_uneven(geometry)` gets the problem as it is. Any other gets an evenly padded
one, whose input is a copy with the rest of the zeros. Its candidates keep their names.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from torchconv.backends import transfer
from torchconv.backends.protocol import Backend, Candidate, Effort, Plan, Run
from torchconv.policy import Policy
from torchconv.problem import Geometry, Inputs, Operand, Outputs, Problem, Shape


def adapted(backend: Backend, problem: Problem) -> Backend:
    takes = getattr(backend, "takes_uneven", None)
    return backend if takes and takes(problem.geometry) else _OnCopy(backend)


def has_taps_where_uneven(geometry: Geometry) -> bool:
    """Enough for a kernel that masks by the tensors' sizes, but not along an axis with one tap."""
    axes = zip(geometry.filter, geometry.padding, geometry.padding_after, strict=True)
    return all(taps > 1 or before == after for taps, before, after in axes)


class _OnCopy:
    def __init__(self, backend: Backend) -> None:
        self.NAME, self._backend = backend.NAME, backend

    def candidates(self, problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
        for candidate in self._backend.candidates(evened(problem), policy, effort):
            yield replace(candidate, build=partial(_build, problem, candidate))


def _build(problem: Problem, candidate: Candidate) -> Plan:
    return around(problem, candidate.build())


def evened(problem: Problem) -> Problem:
    """With the padding that both ends share. The rest is part of its input."""
    geometry = problem.geometry
    if not geometry.uneven:
        return problem
    axes = zip(geometry.input[2:], geometry.padding, geometry.uneven, strict=True)
    shape = (*geometry.input[:2], *(n + abs(before - after) for n, before, after in axes))
    shared = tuple(map(min, geometry.padding, geometry.uneven))
    geometry = replace(geometry, input=shape, padding=shared, uneven=())
    if problem.direction == "grad_input":
        result = _like(problem.result, shape)
        return replace(problem.without_epilogue(), geometry=geometry, result=result)
    return replace(problem, geometry=geometry, source=_like(problem.source, shape))


def _like(operand: Operand, shape: Shape) -> Operand:
    is_last = operand.strides[1] < operand.strides[-1]
    return Operand.packed(shape, "nhwc" if is_last else "nchw", operand.dtype)


def around(problem: Problem, plan: Plan) -> Plan:
    """A plan for `problem`, from one for `evened(problem)`."""
    inner, geometry = evened(problem), problem.geometry
    starts = map(operator.sub, geometry.padding, inner.geometry.padding)
    spans = zip(starts, geometry.input[2:], strict=True)
    box = (slice(None), slice(None), *(slice(start, start + size) for start, size in spans))
    if problem.direction == "grad_input":
        copy, wrap = inner.result, _cropping(problem, inner.result, box)
    else:
        copy, wrap = inner.source, _padding(problem, inner.source, box)
    scratch = plan.workspace_bytes
    return replace(
        plan,
        run=wrap(plan.run),
        workspace_bytes=None if scratch is None else scratch + copy.nbytes,
        write=None,
        excerpt=plan.excerpt and plan.excerpt._replace(run=wrap(plan.excerpt.run)),
    )


def _padding(problem: Problem, padded: Operand, box: tuple[slice, ...]) -> Callable[[Run], Run]:
    margins = [
        (*[slice(None)] * dim, margin)
        for dim in range(2, len(box))
        for margin in (slice(0, box[dim].start), slice(box[dim].stop, padded.shape[dim]))
        if margin.start < margin.stop
    ]

    def pad(source: Tensor) -> Tensor:
        copy = padded.empty(problem.device)
        for margin in margins:
            copy[margin].zero_()
        copy[box].copy_(source)
        return copy

    return lambda run: lambda inputs: run(inputs._replace(source=pad(inputs.source)))


def _cropping(problem: Problem, padded: Operand, box: tuple[slice, ...]) -> Callable[[Run], Run]:
    inside = Operand(problem.result.shape, padded.strides, padded.dtype, addressable=False)
    epilogue = transfer.Epilogue(problem.bias, problem.residual, problem.activation)
    deliver = transfer.prepare(problem.device, inside, problem.result, epilogue)

    def cropped(run: Run, inputs: Inputs) -> Outputs:
        whole = run(Inputs(inputs.source, inputs.weight)).result
        result = problem.result.empty(problem.device)
        deliver(whole[box], inputs.bias, inputs.residual, result)
        return Outputs(result)

    return lambda run: partial(cropped, run)
