"""Arithmetic on indexes, in fewer instructions than the plain forms take."""

import triton
import triton.language as tl


def reciprocal(divisor: int) -> tuple[int, int, int]:
    """The kernel argument that `divide` needs."""
    shift = (divisor - 1).bit_length()
    magic = -(-(1 << 31 + shift) // divisor)
    # Its top bit is set, and scalars travel as signed integers.
    return divisor, magic - 2**32, shift


@triton.jit
def divide(n: tl.tensor, by: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """divmod for 0 <= n < 2**31, in four instructions rather than twenty."""
    divisor, magic, shift = by
    high = tl.umulhi(tl.cast(n, tl.uint32) * 2, magic.to(tl.uint32, bitcast=True))
    quotient = high.to(tl.int32) >> shift
    return quotient, n - quotient * divisor


@triton.jit
def unsigned_divmod(n: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Without signs it takes half the instructions."""
    quotient = (n.to(tl.uint32) // tl.cast(d, tl.uint32)).to(tl.int32)
    return quotient, n - quotient * d


@triton.jit
def small_quotient(n: tl.tensor, d: tl.tensor) -> tl.tensor:
    """n // d where n * d < 2 ** 31, in one instruction once the reciprocal is known."""
    reciprocal = (0x7FFFFFFF // d).to(tl.uint32) + 1
    return tl.umulhi(n.to(tl.uint32) * 2, reciprocal).to(tl.int32)


@triton.jit
def within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size, in one comparison."""
    return tl.cast(index, tl.uint32) < tl.cast(size, tl.uint32)
