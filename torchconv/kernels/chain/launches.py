"""Lays a chain's problem out as launches, without Triton.

Each launch writes one piece, with the padding that borders it. Pieces of one shape that lie side by
side along the channels share a launch, as memory is slow to take a part of each pixel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torchconv.chain import REDUCTIONS
from torchconv.errors import Refusal
from torchconv.kernels.chain.source import Access, Form, Step
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.memory_problem import ChainProblem
from torchconv.problem import Operand, Shape

MOST_ROW_BLOCKS = 65535  # and as many samples, which is what a grid holds
_MOST_SUMMED = 4096  # channels
_MOST_SHARING = 4
_MOST_ELEMENTS = 2**31 - 2**27
# Of the 96 parameters that a launch passes, those that are left for what it reads.
_MOST_PARAMETERS = 70


class Launch(NamedTuple):
    form: Form
    warps: int
    tensors: list[int]
    norms: list[int]  # the values that are group norms
    strides: list[Shape]  # of each tensor, and last of the result
    starts: Shape
    samples: int
    channels: int
    extents: list[int]  # of the pixels' axes, with their padding
    paddings: list[tuple[int, int]]  # before, and the size without any, for the padded ones
    divisors: list[int]  # of `strides`
    pixel_divisor: int


class _Axis(NamedTuple):
    size: int
    before: int
    after: int
    strides: list[int]  # of each tensor, and last of the result

    @property
    def is_padded(self) -> bool:
        return bool(self.before or self.after)


def require(problem: ChainProblem) -> None:
    """Raises Refusal unless `of` can lay it out."""
    chain, shapes = problem.chain, problem.shapes
    for operand in (*problem.inputs, problem.result):
        last = sum((n - 1) * step for n, step in zip(operand.shape, operand.strides, strict=True))
        if max(last, operand.numel) >= _MOST_ELEMENTS:
            raise Refusal("its indexes have 32 bits")
    if problem.sizes[0] > MOST_ROW_BLOCKS:
        raise Refusal(f"it takes at most {MOST_ROW_BLOCKS:,} samples")
    for piece in chain.pieces:
        values = chain.needed(piece)
        widths = {1, *(shapes[value][1] for value in values)}
        if len(widths) > 2:
            raise Refusal("a piece has values with different counts of channels")
        if max(widths) > _MOST_SUMMED and chain.named(REDUCTIONS, values):
            raise Refusal(f"it sums at most {_MOST_SUMMED:,} channels")
        if _parameters(problem, values) > _MOST_PARAMETERS:
            raise Refusal("a piece reads more tensors than a kernel takes")
    if chain.axis > 1 and chain.padding and len(chain.pieces) > 1:
        ends = (shapes[chain.pieces[end]][chain.axis] for end in (0, -1))
        for side, size in zip(chain.padding[chain.axis - 2], ends, strict=True):
            if side >= {"circular": 1, "reflect": size}.get(chain.mode, math.inf):
                raise Refusal("the padding beside one piece is taken from another")


def of(problem: ChainProblem) -> Iterator[Launch]:
    chain, first, offset = problem.chain, 0, 0
    while first < len(chain.pieces):
        last = first
        while _may_share(problem, chain.pieces[first : last + 2], last + 2 - first):
            last += 1
        yield _launch(problem, first, last, offset)
        offset += (last + 1 - first) * problem.shapes[chain.pieces[first]][chain.axis]
        first = last + 1


def _parameters(problem: ChainProblem, values: list[int]) -> int:
    """At most, for reading these."""
    chain, rank = problem.chain, len(problem.sizes)
    tensors = (problem.shapes[value] for value in values if value < chain.count)
    reading = sum(3 + (rank - 2) * (math.prod(shape[2:]) > 1) for shape in tensors)
    return reading + 6 * len(chain.named(["group_norm"], values))


def _may_share(problem: ChainProblem, pieces: Sequence[int], count: int) -> bool:
    chain, shapes = problem.chain, problem.shapes
    if chain.axis != 1 or len(pieces) < count or count > _MOST_SHARING:
        return False
    values = chain.needed(*pieces)
    return (
        len({shapes[piece] for piece in pieces}) == 1
        and {shapes[value][1] for value in values} <= {1, shapes[pieces[0]][1]}
        and _parameters(problem, values) <= _MOST_PARAMETERS
    )


def _launch(problem: ChainProblem, first: int, last: int, offset: int) -> Launch:
    """For the pieces from `first` to `last`, which start at `offset` of the concatenation."""
    chain, result = problem.chain, problem.result
    pieces = chain.pieces[first : last + 1]
    values, shape = chain.needed(*pieces), problem.shapes[pieces[0]]
    tensors = [value for value in values if value < chain.count]
    operands = [*(problem.operands[value] for value in tensors), result]
    strides = [*map(_broadcast_strides, operands[:-1]), result.strides]
    padding = [*(chain.padding or [(0, 0)] * (len(shape) - 2))]
    if chain.axis > 1:
        before, after = padding[chain.axis - 2]
        padding[chain.axis - 2] = before * (first == 0), after * (last == len(chain.pieces) - 1)
        offset += before * (first > 0)
    axes = _merged(
        _Axis(size, before, after, [its[axis] for its in strides])
        for axis, (size, (before, after)) in enumerate(zip(shape[2:], padding, strict=True), 2)
    )
    sizes = [operand.shape for operand in operands[:-1]]
    by_channel = [*(size[1] > 1 for size in sizes), shape[1] > 1]
    by_pixel = [*(math.prod(size[2:]) > 1 for size in sizes), True]
    accesses, passed = [], []
    for at, its in enumerate(strides):
        steps = [axis.strides[at] for axis in axes]
        access = Access(_step(by_channel[at], its[1]), _step(by_pixel[at], steps[-1]))
        steps = {"none": [], "unit": steps[:-1], "strided": steps}[access.pixels]
        passed.append((its[0], *[its[1]] * (access.channels == "strided"), *steps))
        accesses.append(access)

    channels = max(problem.shapes[value][1] for value in values)
    in_vectors = not axes[-1].is_padded and axes[-1].size % 8 == 0
    divisors = [
        _divisor(access, its, channels, in_vectors)
        for access, its in zip(accesses, passed, strict=True)
    ]
    starts = [(offset + at * shape[1]) * result.strides[chain.axis] for at in range(len(pieces))]
    divisors[-1] = math.gcd(divisors[-1], *starts)
    along_pixels = {n for n, its in zip(divisors, accesses, strict=True) if its.pixels == "unit"}
    in_vectors &= along_pixels == {8}
    sums = bool(chain.named(REDUCTIONS, values))
    large = [at for at in range(len(operands)) if by_channel[at] and by_pixel[at]]
    traits = [(operands[at], accesses[at], divisors[at]) for at in large]
    rows, columns, segments, warps = _tile(channels, sums, traits)
    norms = chain.named(["group_norm"], values)
    form = Form(
        chain,
        pieces,
        tuple(accesses[:-1]),
        tuple(problem.norms[value].group > 1 for value in norms),
        accesses[-1],
        tuple(chain.mode if axis.is_padded else None for axis in axes),
        rows,
        columns,
        segments,
        ragged=channels % (columns * segments) > 0,
        whole_vectors=in_vectors and len(axes) > 1 and rows >= 8,
    )
    return Launch(
        form,
        warps,
        tensors,
        norms,
        passed,
        tuple(starts),
        shape[0],
        channels,
        [axis.before + axis.size + axis.after for axis in axes],
        [(axis.before, axis.size) for axis in axes if axis.is_padded],
        divisors,
        8 if in_vectors else 1,
    )


def _divisor(access: Access, strides: Shape, channels: int, in_vectors: bool) -> int:
    if access.channels == "unit":
        return math.gcd(8, channels, *strides)
    # These go by the length, so all or nothing gives a sequence two kernels at most.
    return 8 if access.pixels == "unit" and in_vectors and math.gcd(8, *strides) == 8 else 1


def _broadcast_strides(operand: Operand) -> list[int]:
    return [step * (size > 1) for size, step in zip(operand.shape, operand.strides, strict=True)]


def _step(varies: bool, stride: int) -> Step:
    return "none" if not varies else "unit" if stride == 1 else "strided"


def _merged(axes: Iterator[_Axis]) -> list[_Axis]:
    """As few as walk the same pixels, since each costs a division."""
    merged: list[_Axis] = []
    for axis in axes:
        if merged and merged[-1].size == 1 and not merged[-1].is_padded:
            merged.pop()
        if not merged or axis.is_padded:
            merged.append(axis)
        elif axis.size > 1:
            outer = merged[-1]
            if not outer.is_padded and outer.strides == [n * axis.size for n in axis.strides]:
                axis = axis._replace(size=merged.pop().size * axis.size)
            merged.append(axis)
    return merged


def _tile(channels: int, sums: bool, large: list[tuple[Operand, Access, int]]) -> Shape:
    """Rows, columns, segments and warps. `large` are the full-size tensors, with their divisors."""
    if sums:
        # Each segment costs registers, and a narrow one takes less than memory gives at once.
        whole = next_power_of_2(channels)
        widths = [whole, *(whole // n for n in (4, 8) if whole // n >= 32)]
        columns = min(widths, key=lambda n: n * cdiv(channels, n) * (32 + cdiv(channels, n)))
    else:
        # The widest that wastes at most an eighth of the threads.
        fitting = (n for n in (64, 32) if 8 * channels >= 7 * n * cdiv(channels, n))
        columns = next(fitting, min(next_power_of_2(channels), 16))
    segments = cdiv(channels, columns) if sums else 1
    planar = any(access.channels == "strided" for _, access, _ in large)
    # With a column for every thread, Triton would pass a vector through shared memory at each tile.
    warps = 8 if planar or columns >= 128 else 4
    # A thread has about 64 bytes on their way, unless each element takes an address of its own.
    read = sum(operand.dtype.itemsize for operand, _, _ in large[:-1])
    elements = 32 if read <= 2 else 16 if read <= 8 else 8
    if not (large and all(operand.addressable and n == 8 for operand, _, n in large)):
        elements = min(elements, 16 if planar else 8)
    elements = max(elements // next_power_of_2(segments), 8)
    return max(32 * warps * elements // columns, 1), columns, segments, warps
