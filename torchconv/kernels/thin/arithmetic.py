"""Division by a number that the host knows, and rounding for the tensor cores."""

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
def rounded(x: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """To the nearest TF32 value once tl.dot has dropped the low bits, which is all that it does."""
    if TF32:
        nearest = (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
        x = tl.where(tl.abs(x) < float("inf"), nearest, x)
    return x
