"""Winograd's F(m, 3): m results of a filter of 3 taps from m + 2 products, in place of 3m."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Matrix = tuple[tuple[float, ...], ...]

# By m, the points beside 0 and infinity. Each is taken with both signs. These magnify rounding
# errors about as little as any: 2.3 and 4.5 times.
_POINTS = {4: (0.75, 1.5), 6: (0.5, 1.0, 2.0)}


class Transform(NamedTuple):
    """The sum of result[i] * filter[r] * image[i + r] over i and r, as one term for each product:

        factor * (its row of `result`) * (its row of `filter`) * (its row of `image`)

    A pass transforms its two factors by their matrices, and multiplies. No row is longer than 1.
    """

    image: Matrix
    filter: Matrix
    result: Matrix
    factors: tuple[float, ...]

    @property
    def step(self) -> int:
        return len(self.result[0])

    @property
    def products(self) -> int:
        return len(self.factors)

    def back(self, matrix: Matrix) -> Matrix:
        """From the products to the tensor whose matrix this is."""
        columns = zip(*matrix, strict=True)
        return tuple(tuple(f * x for f, x in zip(self.factors, c, strict=True)) for c in columns)

    def gains(self, matrix: Matrix) -> tuple[float, ...]:
        """How much of each product's variance reaches that tensor's average element."""
        return tuple(f * f * x for f, x in zip(self.factors, mean_squares(matrix), strict=True))


DIRECT = Transform(((1.0,),), ((1.0,),), ((1.0,),), (1.0,))


def mean_squares(matrix: Matrix) -> tuple[float, ...]:
    return tuple(sum(x * x for x in row) / len(row) for row in matrix)


@functools.cache
def transform(step: int) -> Transform:
    if step == 1:
        return DIRECT
    points = [0.0, *(sign * point for point in _POINTS[step] for sign in (1, -1))]
    terms = []
    for point in points:
        others = [other for other in points if other != point]
        powers = [point**power for power in range(max(step, 3))]
        rows = [*_with_roots(others), 0.0], powers[:3], powers[:step]
        terms.append(_shortened(rows, 1 / math.prod(point - other for other in others)))
    terms.append(_shortened((_with_roots(points), [0, 0, 1], [0] * (step - 1) + [1]), 1.0))
    return Transform(*zip(*terms, strict=True))


def _with_roots(roots: Iterable[float]) -> list[float]:
    """A polynomial's coefficients, from the constant one up."""
    found = [1.0]
    for root in roots:
        found = [low - root * own for low, own in zip([0, *found], [*found, 0], strict=True)]
    return found


def _shortened(rows: Sequence[Sequence[float]], factor: float) -> tuple:
    """By powers of two, which round nothing."""
    lengths = [2.0 ** math.ceil(math.log2(math.hypot(*row))) for row in rows]
    shorter = (tuple(x / length for x in row) for row, length in zip(rows, lengths, strict=True))
    return *shorter, factor * math.prod(lengths)
