"""How tensors are cut into rows, each of which is transformed whole. It needs no Triton."""

from __future__ import annotations

import math
from typing import NamedTuple

from torchconv.problem import Shape

MOST_RADIX = 32


class Axis(NamedTuple):
    """Element i of the tensor lies at i * step, with zeros between elements and around them."""

    size: int  # of the elements that count
    step: int
    start: int  # of the first block
    hop: int  # from one block to the next
    extent: int  # of a block. Zeros fill the rest of its transform.
    blocks: int
    length: int  # of its transform


class Rows(NamedTuple):
    """Some blocks of a tensor. Rows go by sample, then by block, then by channel."""

    shape: Shape  # of the whole tensor
    samples: range
    channels: range
    axes: tuple[Axis, ...]
    radix: int  # how many complex rows each is folded into, along its last axis
    reversed: bool = False

    @property
    def lengths(self) -> Shape:
        return tuple(axis.length for axis in self.axes)

    @property
    def folded(self) -> Shape:
        """The lengths of each complex row."""
        return *self.lengths[:-1], self.lengths[-1] // (2 * self.radix)

    @property
    def number(self) -> int:
        return len(self.samples) * math.prod(axis.blocks for axis in self.axes) * len(self.channels)


class Product(NamedTuple):
    """result[g, p, q] is the sum over r of signal[g, p, r] correlated with filter[g, q, r].

    All but `sizes` count the rows from one index to the next.
    """

    sizes: tuple[int, int, int, int]  # g, p, q, r
    signal: tuple[int, int, int]
    filter: tuple[int, int, int]
    result: tuple[int, int, int]
