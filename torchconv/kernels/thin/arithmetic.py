"""Division by a number that the host knows."""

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
