"""Has Triton's interpreter multiply float32 tiles roughly as Hopper's tensor cores do.

They read 11 bits of each operand. Eight exact products and the running sum are then aligned to the
largest of them, with two bits to spare, and added. Both the alignment and the sum truncate.
"""

from unittest import mock

import numpy as np

_TERMS = 8


def _truncated(values, exponent):
    """To multiples of 2**exponent."""
    return np.ldexp(np.trunc(np.ldexp(values, -exponent)), exponent)


def dot(a, b, total):
    a, b = ((x.view(np.int32) & -0x2000).view(np.float32).astype(float) for x in (a, b))
    for first in range(0, len(b), _TERMS):
        terms = a.T[first : first + _TERMS, :, None] * b[first : first + _TERMS, None, :]
        terms = np.concatenate([terms, total[None]])
        exact = _truncated(terms, np.frexp(np.abs(terms).max(0))[1] - 26).sum(0)
        total = _truncated(exact, np.frexp(exact)[1] - 24).astype(np.float32)
    return total


def simulated():
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    plain = InterpreterBuilder.create_dot

    def create_dot(self, a, b, total, *options):
        if a.data.dtype != np.float32:
            return plain(self, a, b, total, *options)
        with np.errstate(all="ignore"):
            return TensorHandle(dot(a.data, b.data, total.data), total.dtype.scalar)

    return mock.patch.object(InterpreterBuilder, "create_dot", create_dot)
