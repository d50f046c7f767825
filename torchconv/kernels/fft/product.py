"""Multiplies the spectra of rows, and sums over channels or blocks.

With one term in a sum, memory bandwidth bounds it. With many, a thread holds a tile of p by q
results, and the L2 cache's bandwidth does.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.fft.blocks import power_of_2
from torchconv.kernels.fft.rows import Product

_FREQUENCIES = 128  # per block, one for each thread


@triton.jit
def _load(spectra: tl.tensor, row: tl.tensor, part: tl.tensor, frequencies: tl.tensor) -> tl.tuple:
    parts = tl.load(spectra + row.to(tl.int64) * frequencies * 2 + part, part // 2 < frequencies, 0)
    pairs = parts.reshape(part.shape[0] // 2, 2, row.shape[1], row.shape[2])
    return tl.split(pairs.permute(0, 2, 3, 1))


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
    frequencies: tl.tensor,
    P: tl.constexpr,
    Q: tl.constexpr,
    F: tl.constexpr,
    SUMS: tl.constexpr,
) -> None:
    _, ps, qs, terms = sizes
    p_tiles, q_tiles, f_tiles = tl.cdiv(ps, P), tl.cdiv(qs, Q), tl.cdiv(frequencies, F)
    block = tl.program_id(0)
    q = block % q_tiles * Q + tl.arange(0, Q)[None, None, :]
    block //= q_tiles
    p = block % p_tiles * P + tl.arange(0, P)[None, :, None]
    block //= p_tiles
    # Real and imaginary parts alternate. Threads spread along this axis, so each has a whole tile.
    part = block % f_tiles * 2 * F + tl.arange(0, 2 * F)[:, None, None]
    group = block // f_tiles

    # What hangs over a tile's end repeats the last, and is not stored.
    is_row = (p < ps) & (q < qs)
    signal_row = group * signal_steps[0] + tl.minimum(p, ps - 1) * signal_steps[1]
    filter_row = group * filter_steps[0] + tl.minimum(q, qs - 1) * filter_steps[1]
    result_row = group * result_steps[0] + p * result_steps[1] + q * result_steps[2]

    if result_exponents is not None:
        top = tl.load(signal_exponents + signal_row) + tl.load(filter_exponents + filter_row)
        if SUMS:
            for start in range(0, terms, F):
                r = tl.minimum(start + tl.arange(0, F)[:, None, None], terms - 1)
                some = tl.load(signal_exponents + signal_row + r * signal_steps[2])
                some += tl.load(filter_exponents + filter_row + r * filter_steps[2])
                top = tl.maximum(top, tl.max(some, 0, keep_dims=True))
        tl.store(result_exponents + result_row, top, is_row & (block % f_tiles == 0))

    dtype: tl.constexpr = result.dtype.element_ty
    re, im = tl.zeros([F, P, Q], dtype), tl.zeros([F, P, Q], dtype)
    for term in tl.range(terms if SUMS else 1, num_stages=1):
        x_row, w_row = signal_row + term * signal_steps[2], filter_row + term * filter_steps[2]
        x_re, x_im = _load(signal, x_row, part, frequencies)
        w_re, w_im = _load(filter, w_row, part, frequencies)
        if SUMS and result_exponents is not None:
            exponent = tl.load(signal_exponents + x_row) + tl.load(filter_exponents + w_row)
            weight = power_of_2(exponent - top)
            re += weight * (x_re * w_re + x_im * w_im)
            im += weight * (x_im * w_re - x_re * w_im)
        else:
            re, im = re + x_re * w_re + x_im * w_im, im + x_im * w_re - x_re * w_im

    result += result_row.to(tl.int64) * frequencies * 2 + part
    parts = tl.join(re, im).permute(0, 3, 1, 2).reshape(2 * F, P, Q)
    tl.store(result, parts, is_row & (part // 2 < frequencies))


def prepare(
    device: torch.device,
    product: Product,
    frequencies: int,
    tile: tuple[int, int],
    sums: bool,
    dtype: torch.dtype,
    scaled: bool,
) -> Callable[..., None]:
    """A function of the signal's, the filter's and the result's spectra, each with its exponents.

    Without `sums`, there is one term.
    """
    groups, ps, qs, _ = product.sizes
    tiles = map(cdiv, (ps, qs, frequencies), (*tile, _FREQUENCIES))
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
            "frequencies": frequencies,
        },
        {"P": tile[0], "Q": tile[1], "F": _FREQUENCIES, "SUMS": sums},
    )
