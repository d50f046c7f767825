"""Turns a real row into short complex ones, and back, in a thread's registers.

Read a row of length L as a polynomial modulo x^L + 1. What wraps around changes its sign, which
does no harm, as that is zeros or is thrown away. Real coefficients are fixed by their remainder
modulo x^(L/2) - i, whose real parts are the row's first half and whose imaginary parts are its
second. Butterflies split each remainder modulo x^2n - c^2 in those modulo x^n - c and x^n + c.
A twist, x -> x * c^(1/n), then makes each of them cyclic, as cuFFT takes it.

So spectra multiply point by point, and cuFFT gets rows that it can transform in one pass.
Each line of a tile is one thread's, and a complex tile is a tuple of its two parts.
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
def fold(values: tl.tensor, share: tl.tensor, RADIX: tl.constexpr) -> tl.tuple:
    """2R values, each L / 2R after the last, give one point of each of R = `RADIX` complex rows.

    `share` says how far along those rows that is, from 0 to 1.
    """
    return _times(_split(_halves(values), 0), _twists(share, RADIX))


@triton.jit
def unfold(points: tl.tuple, share: tl.tensor, RADIX: tl.constexpr) -> tl.tensor:
    """Undoes `fold`, but for a factor of R."""
    re, im = _merged(_times(points, _twists(-share, RADIX)), 0)
    return _beside(re, im)


@triton.jit
def _split(points: tl.tuple, NODE: tl.constexpr) -> tl.tuple:
    if points[0].shape[1] > 1:
        a_re, b_re = _halves(points[0])
        a_im, b_im = _halves(points[1])
        COS: tl.constexpr = _ROOTS[NODE][0]
        SIN: tl.constexpr = _ROOTS[NODE][1]
        re, im = b_re * COS - b_im * SIN, b_im * COS + b_re * SIN
        low = _split((a_re + re, a_im + im), 2 * NODE + 1)
        high = _split((a_re - re, a_im - im), 2 * NODE + 2)
        points = _beside(low[0], high[0]), _beside(low[1], high[1])
    return points


@triton.jit
def _merged(points: tl.tuple, NODE: tl.constexpr) -> tl.tuple:
    if points[0].shape[1] > 1:
        a_re, b_re = _halves(points[0])
        a_im, b_im = _halves(points[1])
        a_re, a_im = _merged((a_re, a_im), 2 * NODE + 1)
        b_re, b_im = _merged((b_re, b_im), 2 * NODE + 2)
        COS: tl.constexpr = _ROOTS[NODE][0]
        SIN: tl.constexpr = _ROOTS[NODE][1]
        re, im = a_re - b_re, a_im - b_im
        re, im = re * COS + im * SIN, im * COS - re * SIN
        points = _beside(a_re + b_re, re), _beside(a_im + b_im, im)
    return points


@triton.jit
def _twists(share: tl.tensor, RADIX: tl.constexpr) -> tl.tuple:
    """A row's c has the angle pi / 2R, and pi / 2^b more for each bit b of its number."""
    twists = _turn(share * (_PI / 2 / RADIX))
    for bit in tl.static_range(RADIX.bit_length() - 1):
        more = _turn(share * (_PI / 2 ** max(bit, 1)))
        further = _times(twists, _times(more, more) if bit == 0 else more)
        twists = _beside(twists[0], further[0]), _beside(twists[1], further[1])
    return twists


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


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    return tl.split(tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def _beside(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])
