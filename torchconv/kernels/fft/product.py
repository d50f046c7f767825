"""Multiplies the spectra of rows, and sums over channels or blocks.

A real row is transformed as a complex one of half its length, whose real parts are the even
elements of its last axis and whose imaginary parts are the odd ones. A real transform does the
same, and spends a further pass on telling the two apart. Here that is free: a thread takes a
frequency and its mirror image, which together give the spectra of the even and the odd elements.

With one term in a sum, memory bandwidth bounds it. With many, a thread holds a tile of p by q
results, and the L2 cache's bandwidth does.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.arithmetic import divide, reciprocal
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.fft.blocks import in_two, power_of_2
from torchconv.kernels.fft.rows import Product
from torchconv.problem import Shape

_FREQUENCIES = 128  # per block, one for each thread


@triton.jit
def _halves(row: tl.tensor, here: tl.tensor, mirror: tl.tensor) -> tl.tuple:
    """Twice the spectra of the even and of the odd elements, in real and imaginary parts."""
    part = tl.arange(0, 2)[None, None, None, :]
    re, im = tl.split(tl.load((row + 2 * here)[:, :, :, None] + part))
    mirror_re, mirror_im = tl.split(tl.load((row + 2 * mirror)[:, :, :, None] + part))
    return re + mirror_re, im - mirror_im, im + mirror_im, mirror_re - re


@triton.jit
def _store(row: tl.tensor, at: tl.tensor, re: tl.tensor, im: tl.tensor, mask: tl.tensor) -> None:
    part = tl.arange(0, 2)[None, None, None, :]
    tl.store((row + 2 * at)[:, :, :, None] + part, tl.join(re, im), mask[:, :, :, None])


@triton.jit
def _correlate(
    signal: tl.tensor,
    signal_exponents: tl.tensor,
    filter: tl.tensor,
    filter_exponents: tl.tensor,
    result: tl.tensor,
    result_exponents: tl.tensor,
    sizes: tl.tuple,
    signal_steps: tl.tuple,
    filter_steps: tl.tuple,
    result_steps: tl.tuple,
    points: tl.tuple,
    by_half: tl.tuple,
    by_height: tl.tuple,
    turn: tl.tuple,
    P: tl.constexpr,
    Q: tl.constexpr,
    F: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    _, ps, qs, terms = sizes
    depth, height, width = points
    size, frequencies = depth * height * width, depth * height * by_half[0]
    p_tiles, q_tiles, f_tiles = tl.cdiv(ps, P), tl.cdiv(qs, Q), tl.cdiv(frequencies, F)
    block = tl.program_id(0)
    q = block % q_tiles * Q + tl.arange(0, Q)[None, None, :]
    block //= q_tiles
    p = block % p_tiles * P + tl.arange(0, P)[None, :, None]
    block //= p_tiles
    # Triton spreads its threads along the first axis, so that each has a whole tile.
    f = block % f_tiles * F + tl.arange(0, F)[:, None, None]
    group = block // f_tiles

    # What hangs over a tile's end repeats the last, and is not stored.
    is_row = (p < ps) & (q < qs)
    signal_row = group * signal_steps[0] + tl.minimum(p, ps - 1) * signal_steps[1]
    filter_row = group * filter_steps[0] + tl.minimum(q, qs - 1) * filter_steps[1]
    result_row = group * result_steps[0] + p * result_steps[1] + q * result_steps[2]
    line, x = divide(tl.minimum(f, frequencies - 1), by_half)
    z, y = divide(line, by_height)
    here = line * width + x
    mirror = tl.where(z > 0, depth - z, 0) * height + tl.where(y > 0, height - y, 0)
    mirror = mirror * width + tl.where(x > 0, width - x, 0)
    # An odd result takes its even elements from one place further on.
    dtype: tl.constexpr = result.dtype.element_ty
    angle = x.to(dtype) * turn[0] + x.to(dtype) * turn[1]
    cos, sin = tl.cos(angle), tl.sin(angle)

    if result_exponents is not None:
        top = tl.load(signal_exponents + signal_row) + tl.load(filter_exponents + filter_row)
        if SUMS:
            for start in range(0, terms, F):
                r = tl.minimum(start + tl.arange(0, F)[:, None, None], terms - 1)
                some = tl.load(signal_exponents + signal_row + r * signal_steps[2])
                some += tl.load(filter_exponents + filter_row + r * filter_steps[2])
                top = tl.maximum(top, tl.max(some, 0, keep_dims=True))
        tl.store(result_exponents + result_row, top, is_row & (block % f_tiles == 0))

    even_re, even_im = tl.zeros([F, P, Q], dtype), tl.zeros([F, P, Q], dtype)
    odd_re, odd_im = tl.zeros([F, P, Q], dtype), tl.zeros([F, P, Q], dtype)
    for term in tl.range(terms if SUMS else 1, num_stages=1):
        x_row, w_row = signal_row + term * signal_steps[2], filter_row + term * filter_steps[2]
        xe_re, xe_im, xo_re, xo_im = _halves(signal + x_row.to(tl.int64) * size * 2, here, mirror)
        we_re, we_im, wo_re, wo_im = _halves(filter + w_row.to(tl.int64) * size * 2, here, mirror)
        turned_re, turned_im = wo_re * cos + wo_im * sin, wo_im * cos - wo_re * sin
        weight = 1.0
        if SUMS and result_exponents is not None:
            exponent = tl.load(signal_exponents + x_row) + tl.load(filter_exponents + w_row)
            weight = power_of_2(exponent - top)
        even_re += weight * (xe_re * we_re + xe_im * we_im + xo_re * wo_re + xo_im * wo_im)
        even_im += weight * (xe_im * we_re - xe_re * we_im + xo_im * wo_re - xo_re * wo_im)
        odd_re += weight * (xo_re * we_re + xo_im * we_im + xe_re * turned_re + xe_im * turned_im)
        odd_im += weight * (xo_im * we_re - xo_re * we_im + xe_im * turned_re - xe_re * turned_im)

    row, mask = result + result_row.to(tl.int64) * size * 2, is_row & (f < frequencies)
    _store(row, here, even_re - odd_im, even_im + odd_re, mask)
    # At both ends of the last axis, another thread has the mirror image for its own frequency.
    _store(row, mirror, even_re + odd_im, odd_re - even_im, mask & (x > 0) & (2 * x < width))


def prepare(
    device: torch.device,
    product: Product,
    lengths: Shape,
    tile: tuple[int, int],
    sums: bool,
    dtype: torch.dtype,
    scaled: bool,
) -> Callable[..., None]:
    """A function of the signal's, the filter's and the result's spectra, each with its exponents.

    The result is 4 times too large. Without `sums`, there is one term.
    """
    depth, height, width = (1, 1, *lengths[:-1], lengths[-1] // 2)[-3:]
    half, (groups, ps, qs, _) = width // 2 + 1, product.sizes
    tiles = map(cdiv, (ps, qs, depth * height * half), (*tile, _FREQUENCIES))
    tensors: dict[str, torch.dtype | None] = {}
    for name in ("signal", "filter", "result"):
        tensors |= {name: dtype, f"{name}_exponents": torch.int32 if scaled else None}
    return launch.prepare(
        _correlate,
        device,
        [groups * math.prod(tiles)],
        tensors,
        {
            "sizes": product.sizes,
            "signal_steps": product.signal,
            "filter_steps": product.filter,
            "result_steps": product.result,
            "points": (depth, height, width),
            "by_half": reciprocal(half),
            "by_height": reciprocal(height),
            "turn": in_two(2 * math.pi / width),
        },
        {"P": tile[0], "Q": tile[1], "F": _FREQUENCIES, "SUMS": sums},
    )
