"""Turns a real row into short complex ones, and back, in a thread's registers.

Read a row of length L as a polynomial modulo x^L + 1. What wraps around changes its sign, which
does no harm, as that is zeros or is thrown away. Real coefficients are fixed by their remainder
modulo x^(L/2) - i, whose real parts are the row's first half and whose imaginary parts are its
second. Butterflies split each remainder modulo x^2n - c^2 in those modulo x^n - c and x^n + c.
A twist, x -> x * c^(1/n), then makes each of them cyclic, as cuFFT takes it.

So spectra multiply point by point, and cuFFT gets rows that it can transform in one pass.
A complex number is a tuple of its two parts.
"""

import math

import triton
import triton.language as tl

from torchconv.kernels.fft.rows import MOST_RADIX


def _roots() -> tuple[tuple[float, float], ...]:
    """The c of each split. Those that follow split n are 2n + 1 and 2n + 2."""
    angles = [math.pi / 4]
    for parent in range(MOST_RADIX // 2 - 1):
        angles += [angles[parent] / 2, (angles[parent] + math.pi) / 2]
    return tuple((math.cos(angle), math.sin(angle)) for angle in angles)


_ROOTS, _PI = tl.constexpr(_roots()), tl.constexpr(math.pi)
_TAYLOR = tl.constexpr(tuple((-1) ** (n // 2) / math.factorial(n) for n in range(22)))


@triton.jit
def fold(values: tl.tuple, share: tl.tensor) -> tl.tuple:
    """2R values, each L / 2R after the last, give one point of each of R complex rows.

    `share` says how far along those rows that is, from 0 to 1.
    """
    RADIX: tl.constexpr = len(values) // 2
    points: tl.tuple = ()
    for i in tl.static_range(RADIX):
        points += ((values[i], values[RADIX + i]),)
    return _twisted(_split(points, 0), share)


@triton.jit
def unfold(points: tl.tuple, share: tl.tensor) -> tl.tuple:
    """Undoes `fold`, but for a factor of R."""
    points = _merged(_twisted(points, -share), 0)
    values: tl.tuple = ()
    for part in tl.static_range(2):
        for i in tl.static_range(len(points)):
            values += (points[i][part],)
    return values


@triton.jit
def _split(points: tl.tuple, NODE: tl.constexpr) -> tl.tuple:
    HALF: tl.constexpr = len(points) // 2
    if HALF > 0:
        COS: tl.constexpr = _ROOTS[NODE][0]
        SIN: tl.constexpr = _ROOTS[NODE][1]
        low: tl.tuple = ()
        high: tl.tuple = ()
        for i in tl.static_range(HALF):
            a_re, a_im = points[i]
            b_re, b_im = points[HALF + i]
            re, im = b_re * COS - b_im * SIN, b_im * COS + b_re * SIN
            low += ((a_re + re, a_im + im),)
            high += ((a_re - re, a_im - im),)
        points = _split(low, 2 * NODE + 1) + _split(high, 2 * NODE + 2)
    return points


@triton.jit
def _merged(points: tl.tuple, NODE: tl.constexpr) -> tl.tuple:
    HALF: tl.constexpr = len(points) // 2
    if HALF > 0:
        COS: tl.constexpr = _ROOTS[NODE][0]
        SIN: tl.constexpr = _ROOTS[NODE][1]
        low, high = _merged(points[:HALF], 2 * NODE + 1), _merged(points[HALF:], 2 * NODE + 2)
        first: tl.tuple = ()
        second: tl.tuple = ()
        for i in tl.static_range(HALF):
            a_re, a_im = low[i]
            b_re, b_im = high[i]
            re, im = a_re - b_re, a_im - b_im
            first += ((a_re + b_re, a_im + b_im),)
            second += ((re * COS + im * SIN, im * COS - re * SIN),)
        points = first + second
    return points


@triton.jit
def _twisted(points: tl.tuple, share: tl.tensor) -> tl.tuple:
    """A row's c has the angle pi / 2R, and pi / 2^b more for each bit b of its number."""
    RADIX: tl.constexpr = len(points)
    twists = (_turn(share * (_PI / 2 / RADIX)),)
    for bit in tl.static_range(RADIX.bit_length() - 1):
        more = _turn(share * (_PI / 2 ** max(bit, 1)))
        if bit == 0:
            more = _times(more, more)
        for i in tl.static_range(2**bit):
            twists += (_times(twists[i], more),)
    twisted: tl.tuple = ()
    for i in tl.static_range(RADIX):
        twisted += (_times(points[i], twists[i]),)
    return twisted


@triton.jit
def _turn(angle: tl.tensor) -> tl.tuple:
    """Cosine and sine, up to a right angle. Triton's own have branches, for larger ones."""
    TERMS: tl.constexpr = 11 if angle.dtype == tl.float64 else 7
    square, cos, sin = angle * angle, tl.zeros_like(angle), tl.zeros_like(angle)
    for n in tl.static_range(TERMS - 1, -1, -1):
        cos, sin = cos * square + _TAYLOR[2 * n], sin * square + _TAYLOR[2 * n + 1]
    return cos, sin * angle


@triton.jit
def _times(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
