"""Winograd's F(m, 3): m results of a filter of 3 taps from m + 2 products, in place of 3m."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Matrix = Sequence[Sequence[float]]
Steps = tuple[int, int]  # m along the height and the width. An axis with 1 is not transformed.
# Each adds a value to a list, and the last ones are the answer. Its terms are an index into that
# list and a factor, by turns, since Triton takes no deeper tuples.
Sums = tuple[tuple[float, ...], ...]

DIRECT = (1, 1)
# By m, the points beside 0 and infinity. Each is taken with both signs. These magnify rounding
# errors about as little as any: 2.2 and 4.5 times.
_POINTS = {4: (2 / 3, 1.5), 6: (0.5, 1.0, 2.0)}


class Side(NamedTuple):
    """One tensor's matrix, which has a row for each product. No row is longer than 1."""

    window: Steps  # the values that it takes, line by line
    forth: Sums
    back: Sums  # from the products to that window
    squares: tuple[float, ...]  # each row's mean
    gains: tuple[float, ...]  # how much of each product's variance reaches an average value


class Transform(NamedTuple):
    """The sum of result[i] * filter[r] * image[i + r] over i and r, as one term for each product:

        factor * (its row of `result`) * (its row of `filter`) * (its row of `image`)

    A pass takes its two factors `forth`, multiplies them, and takes the products `back`.
    """

    image: Side
    filter: Side
    result: Side

    @property
    def steps(self) -> Steps:
        return self.result.window

    @property
    def products(self) -> int:
        return len(self.image.squares)


@functools.cache
def transform(steps: Steps) -> Transform:
    *matrices, factors = zip(*map(_along_one_axis, steps), strict=True)
    return Transform(*(_side(both, factors) for both in matrices))


def _along_one_axis(step: int) -> tuple:
    """The three matrices and the factors."""
    if step == 1:
        return [[1.0]], [[1.0]], [[1.0]], [1.0]
    points = [0.0, *(sign * point for point in _POINTS[step] for sign in (1, -1))]
    terms = []
    for point in points:
        others = [other for other in points if other != point]
        powers = [point**power for power in range(step)]
        rows = [*_with_roots(others), 0.0], powers[:3], powers
        terms.append(_shortened(rows, 1 / math.prod(point - other for other in others)))
    terms.append(_shortened((_with_roots(points), [0, 0, 1], [0] * (step - 1) + [1]), 1.0))
    return tuple(zip(*terms, strict=True))


def _with_roots(roots: Iterable[float]) -> list[float]:
    """A polynomial's coefficients, from the constant one up."""
    found = [1.0]
    for root in roots:
        found = [low - root * own for low, own in zip([0, *found], [*found, 0], strict=True)]
    return [round(value, 14) for value in found]  # Those that cancel have to be zeros.


def _shortened(rows: Matrix, factor: float) -> tuple:
    """By powers of two, which round nothing."""
    lengths = [2.0 ** math.ceil(math.log2(math.hypot(*row))) for row in rows]
    shorter = (tuple(x / length for x in row) for row, length in zip(rows, lengths, strict=True))
    return *shorter, factor * math.prod(lengths)


def _side(matrices: Sequence[Matrix], factors: Sequence[Sequence[float]]) -> Side:
    forth: list[list[Matrix]] = []
    back: list[list[Matrix]] = []
    for matrix, own in zip(matrices, factors, strict=True):
        halves, butterflies = _factorised(matrix)
        forth.append([halves, butterflies])
        scaled = ([f * x for x in row] for f, row in zip(own, halves, strict=True))
        back.append([butterflies, [*zip(*scaled, strict=True)]])
    squares = _outer([sum(x * x for x in row) / len(row) for row in one] for one in matrices)
    gains = tuple(f * f * x for f, x in zip(_outer(factors), squares, strict=True))
    window = len(matrices[0][0]), len(matrices[1][0])
    return Side(window, _nested(*forth), _nested(*back), squares, gains)


def _factorised(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """The rows of a point and its negative are the sum and difference of an even and an odd half.

    Gives those halves, and the symmetric matrix that adds and subtracts them.
    """
    halves = [[*row] for row in matrix]
    butterflies = [[float(i == j) for j in range(len(matrix))] for i in range(len(matrix))]
    for at in range(1, len(matrix) - 1, 2):
        for odd in (0, 1):
            halves[at + odd] = [x * (k % 2 == odd) for k, x in enumerate(matrix[at])]
            butterflies[at + odd][at : at + 2] = 1.0, 1.0 - 2 * odd
    return halves, butterflies


def _nested(down: list[Matrix], across: list[Matrix]) -> Sums:
    """Each line goes through `across`, and then each column through `down`."""
    height, width = len(down[0][0]), len(across[-1])
    stages = [
        [(row, line * len(row), 1) for line in range(height) for row in matrix]
        for matrix in across * (width > 1)
    ] + [
        [(row, column, width) for row in matrix for column in range(width)]
        for matrix in down * (height > 1)
    ]
    sums: list[tuple[float, ...]] = []
    start, given = 0, height * len(across[0][0])
    for stage in stages:
        sums += (_terms(row, start + first, apart) for row, first, apart in stage)
        start = given + len(sums) - len(stage)
    return tuple(sums) or ((0, 1.0),)


def _terms(row: Sequence[float], first: int, apart: int) -> tuple[float, ...]:
    """A 1 comes first, where it saves a multiplication."""
    terms = ((first + at * apart, float(x)) for at, x in enumerate(row) if x)
    return tuple(itertools.chain(*sorted(terms, key=lambda term: term[1] != 1)))


def _outer(vectors: Iterable[Sequence[float]]) -> tuple[float, ...]:
    return tuple(map(math.prod, itertools.product(*vectors)))
