"""Cuts a problem into pieces of one shape, so that one plan serves them all.

A cut gives a piece's size along any of the batch, the groups and the spatial axes. Each piece then
has a window on every tensor. A window may hang over its tensor's ends, where it reads zeros and
writes nothing. That stands in for the padding, and lets the last piece be as long as the others.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torchconv.errors import Refusal
from torchconv.problem import ALIGNMENT, Geometry, Inputs, Layout, Operand, Problem, Shape

BATCH, GROUPS = 0, 1  # The spatial axes follow, as in a tensor.
MOST_PIECES = 4096


class _Span(NamedTuple):
    """Along one dimension, piece i covers `length` elements from `start + i * step`."""

    axis: int
    start: int
    step: int
    length: int


@dataclass(frozen=True)
class Window:
    """Where the pieces lie in one tensor."""

    whole: Operand
    spans: Mapping[int, _Span]  # by dimension, for those that are cut

    @property
    def shape(self) -> Shape:
        sizes = enumerate(self.whole.shape)
        return tuple(self.spans[dim].length if dim in self.spans else size for dim, size in sizes)

    @property
    def layouts(self) -> tuple[Layout, ...]:
        """The layouts in which a piece is packed where it lies."""
        return replace(self.whole, shape=self.shape).layouts

    def corner(self, piece: Mapping[int, int]) -> Shape:
        """Where a piece begins, given its number along each axis."""
        spans = (self.spans.get(dim) for dim in range(len(self.whole.shape)))
        return tuple(span.start + piece[span.axis] * span.step if span else 0 for span in spans)

    def is_usable(self, dim: int, start: int) -> bool:
        """Whether a piece that begins there is aligned, and within the tensor along `dim`."""
        aligned = start * self.whole.strides[dim] * self.whole.dtype.itemsize % ALIGNMENT == 0
        return aligned and 0 <= start <= self.whole.shape[dim] - self.spans[dim].length

    def copied_share(self, counts: Mapping[int, int]) -> float:
        """The share of the pieces that cannot be used where they lie."""
        if self.spans and not self.layouts:
            return 1.0
        usable = 1.0
        for dim, (axis, start, step, _) in self.spans.items():
            starts = range(start, start + counts[axis] * step, step)
            usable *= sum(self.is_usable(dim, at) for at in starts) / len(starts)
        return 1 - usable


class Cut:
    """`sizes` counts samples, groups, and steps of the filter along the spatial axes."""

    def __init__(self, problem: Problem, sizes: Mapping[int, int]) -> None:
        whole, lengths = problem.geometry, extents(problem)
        self.problem = problem
        self.sizes = {axis: size for axis, size in sorted(sizes.items()) if size < lengths[axis]}
        self.counts = {axis: -(-lengths[axis] // size) for axis, size in self.sizes.items()}

        inputs, weights, outputs, padding = {}, {}, {}, list(whole.padding)
        for axis, size in self.sizes.items():
            if axis == BATCH:
                inputs[axis] = outputs[axis] = _Span(axis, 0, size, size)
            elif axis == GROUPS:
                reads, writes = size * whole.weight[1], size * whole.weight[0] // whole.groups
                inputs[axis] = _Span(axis, 0, reads, reads)
                outputs[axis] = weights[0] = _Span(axis, 0, writes, writes)
            else:
                inputs[axis], outputs[axis], padding[axis - 2] = _spatial(problem, axis, size)

        source, result = {
            "forward": (inputs, outputs),
            "grad_input": (outputs, inputs),
            "grad_weight": (inputs, weights),
        }[problem.direction]
        channels = {0: result[GROUPS]} if GROUPS in result else {}
        spans = Inputs(source, weight=weights, grad=outputs, bias=channels, residual=result)
        self.inputs, self.result = problem.inputs.map(Window, spans), Window(problem.result, result)
        self.geometry = Geometry(
            tuple(inputs[dim].length if dim in inputs else n for dim, n in enumerate(whole.input)),
            (weights[0].length if weights else whole.weight[0], *whole.weight[1:]),
            whole.stride,
            tuple(padding),
            whole.dilation,
            self.sizes.get(GROUPS, whole.groups),
        )

    @staticmethod
    def named(problem: Problem, name: str) -> Cut:
        letters = _letters(problem)
        parts = name.split("_")
        if not all(re.fullmatch(rf"[{letters}][1-9]\d{{0,17}}", part) for part in parts):
            raise Refusal(f"a cut gives a piece's size along some of {letters!r}, as in 'n1_w64'")
        cut = Cut(problem, {letters.index(part[0]): int(part[1:]) for part in parts})
        if cut.count > MOST_PIECES:
            raise Refusal(f"it makes {cut.count:,} pieces, and {MOST_PIECES:,} are allowed")
        return cut

    @property
    def name(self) -> str:
        letters = _letters(self.problem)
        return "_".join(f"{letters[axis]}{size}" for axis, size in self.sizes.items())

    @property
    def count(self) -> int:
        return math.prod(self.counts.values())

    @property
    def windows(self) -> list[Window]:
        return [window for window in (*self.inputs, self.result) if window]

    @property
    def sums(self) -> bool:
        """Whether several pieces add to one element of the result."""
        return self.problem.direction == "grad_weight" and bool(self.sizes.keys() - {GROUPS})

    def pieces(self) -> Iterator[dict[int, int]]:
        """Each piece's number along each axis."""
        for numbers in itertools.product(*map(range, self.counts.values())):
            yield dict(zip(self.counts, numbers, strict=True))


def extents(problem: Problem) -> Shape:
    """How much there is to cut along each axis."""
    geometry = problem.geometry
    steps: Sequence[int] = geometry.output[2:]
    if problem.direction == "grad_input":
        axes = enumerate(zip(geometry.input[2:], geometry.stride, strict=True))
        steps = [-((_reach(geometry, axis)[0] - n) // s) for axis, (n, s) in axes]
    return (geometry.input[0], geometry.groups, *steps)


def _spatial(problem: Problem, axis: int, size: int) -> tuple[_Span, _Span, int]:
    """The spans of the input and the output, and a piece's own padding."""
    geometry = problem.geometry
    stride, padding = geometry.stride[axis - 2], geometry.padding[axis - 2]
    span, step = _filter_span(geometry, axis - 2), size * stride
    if problem.direction != "grad_input":
        # The pieces share out the output, and read a halo of the input.
        return _Span(axis, -padding, step, step - stride + span), _Span(axis, 0, size, size), 0
    # They share out the input, and read every output that it went into.
    start, own = _reach(geometry, axis - 2)
    read = _Span(
        axis, (start - own + padding) // stride, size, size + (2 * own - span) // stride + 1
    )
    return _Span(axis, start, step, step), read, own


def _reach(geometry: Geometry, axis: int) -> tuple[int, int]:
    """Where an input gradient's first piece starts, and the least padding that makes it complete.

    The padding brings in the outputs on both sides whose filters reach into the piece. The start
    keeps the piece's outputs in step with the whole's.
    """
    stride, span = geometry.stride[axis], _filter_span(geometry, axis)
    paddings = range(max(span - stride, 0), span)
    own = next(p for p in paddings if (2 * p - span) // stride >= (p - 1) // stride)
    return -((geometry.padding[axis] - own) % stride), own


def _filter_span(geometry: Geometry, axis: int) -> int:
    return geometry.dilation[axis] * (geometry.filter[axis] - 1) + 1


def _letters(problem: Problem) -> str:
    return "ng" + "dhw"[-problem.geometry.rank :]
