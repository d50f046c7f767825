"""Products of floating-point tiles on tensor cores, which read 11 of a float32 value's 24 bits.

Under precision="tf32" an operand is rounded to those. Under "float32" it is split into a high and
a low part, and three products of the parts stand for one. The second operand, which a kernel
may keep, is a tuple: one tile, or the two parts of each slice along the axis that is summed.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl

from torchconv.problem import Problem

_HALF = tl.constexpr(0x1000)  # of TF32's last place
_TF32_BITS = tl.constexpr(-0x2000)
_ONE_AND_SIGN = tl.constexpr(-0x40800000)
_LARGEST_TF32 = tl.constexpr((2 - 2**-10) * 2.0**127)
_SHORT_SUM = 128  # terms


@dataclass(frozen=True)
class Form:
    """How operands are multiplied. By default as they are, which suits 16 bits."""

    rounds: bool = False
    # Whether rounding also clears the low bits, or leaves it to the tensor cores to ignore them.
    clears: bool = True
    split: int = 0  # the terms in a slice of a split operand

    @staticmethod
    def of(problem: Problem, precision: str) -> "Form":
        if precision != "float32":
            return Form(rounds=precision == "tf32")
        # Tensor cores truncate as they add, which on data of one sign loses in proportion to a
        # slice's length. FMAs lose in proportion to the root of the whole sum's, and less in a
        # weight gradient, which PyTorch adds up in many parts.
        geometry = problem.geometry
        terms = math.prod(geometry.weight[1:])
        if problem.direction == "grad_input":
            terms = terms * geometry.weight[0] // (geometry.input[1] * math.prod(geometry.stride))
        return Form(split=16 if terms < _SHORT_SUM or problem.direction == "grad_weight" else 32)

    @property
    def parts(self) -> int:
        return 2 if self.split else 1


@triton.jit
def rounded(x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """Tensor cores would truncate a float32 operand, which doubles its error."""
    if FORM.rounds:
        bits = x.to(tl.int32, bitcast=True) + _HALF
        if FORM.clears:
            bits &= _TF32_BITS
            x = tl.where(x == x, bits.to(tl.float32, bitcast=True), x)
        else:
            nearest = bits.to(tl.float32, bitcast=True)
            x = tl.where(tl.abs(x) < float("inf"), nearest, x)
    return x


@triton.jit
def _parts(x: tl.tensor) -> tuple:
    """Two TF32 values whose sum is x, but for its last bit.

    An infinity or a NaN goes into the low part, beside a high part of 1 or -1. It then meets only
    the other operand's high part, which has that operand's sign and is zero only below 2e-41.
    """
    # The largest values are truncated, since rounding would take them to infinity.
    half = tl.where(tl.abs(x) < _LARGEST_TF32, _HALF, 0)
    kept = tl.where(tl.abs(x) < float("inf"), _TF32_BITS, _ONE_AND_SIGN)
    high = ((x.to(tl.int32, bitcast=True) + half) & kept).to(tl.float32, bitcast=True)
    low = ((x - high).to(tl.int32, bitcast=True) + half) & _TF32_BITS
    return high, low.to(tl.float32, bitcast=True)


@triton.jit
def slices(x: tl.tensor, AXIS: tl.constexpr, LENGTH: tl.constexpr) -> tuple:
    if x.shape[AXIS] <= LENGTH:
        return (x,)
    else:
        if AXIS == 0:
            head, tail = x.reshape(2, x.shape[0] // 2, x.shape[1]).permute(1, 2, 0).split()
        else:
            head, tail = x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()
        return slices(head, AXIS, LENGTH) + slices(tail, AXIS, LENGTH)


@triton.jit
def operand(x: tl.tensor, FORM: tl.constexpr) -> tuple:
    """A product's second operand, from a tile that has been through `rounded`."""
    if FORM.split:
        pieces, found = slices(x, 0, FORM.split), ()  # type: tuple, tuple
        for at in tl.static_range(len(pieces)):
            found += _parts(pieces[at])
        return found
    else:
        return (x,)


@triton.jit
def transposed(tiles: tl.tuple) -> list:
    return [tile.T for tile in tiles]


@triton.jit
def store(
    pointer: tl.tensor, x: tl.tensor, mask: tl.tensor, apart: tl.tensor, FORM: tl.constexpr
) -> None:
    """Rounds or splits a weight beforehand. Its low parts lie `apart` behind the high ones."""
    if FORM.split:
        high, low = _parts(x)
        tl.store(pointer, high, mask)
        tl.store(pointer + apart, low, mask)
    else:
        tl.store(pointer, rounded(x, FORM), mask)


@triton.jit
def load(
    pointer: tl.tensor, mask: tl.tensor, apart: tl.tensor, AXIS: tl.constexpr, FORM: tl.constexpr
) -> tuple:
    """The operand that `store` left. If it is one slice, it can go straight to shared memory."""
    if FORM.split:
        high = slices(tl.load(pointer, mask, 0.0), AXIS, FORM.split)
        low = slices(tl.load(pointer + apart, mask, 0.0), AXIS, FORM.split)
        found = ()  # type: tuple
        for at in tl.static_range(len(high)):
            found += (high[at], low[at])
        return found
    else:
        return (tl.load(pointer, mask, 0.0),)


@triton.jit
def product(a: tl.tensor, b: tl.tuple, total: tl.tensor) -> tl.tensor:
    """total + a @ b, where `a` has been through `rounded` and `b` is an operand."""
    if len(b) == 1:
        total = tl.dot(a, b[0], total, input_precision="tf32")
    else:
        pieces = slices(a, 1, b[0].shape[0])
        for at in tl.static_range(len(pieces)):
            high, low = _parts(pieces[at])
            # Tensor cores truncate to the largest addend's last place, so the large ones come last.
            part = tl.dot(low, b[2 * at], input_precision="tf32")
            part = tl.dot(high, b[2 * at + 1], part, input_precision="tf32")
            total += tl.dot(high, b[2 * at], part, input_precision="tf32")
    return total
