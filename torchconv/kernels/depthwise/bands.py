"""Casts a depthwise convolution of stride 1 in NCHW as matrix products, one for each channel.

The target is cut into patches of a few rows by up to 64 columns. A patch is its window of the
source times a banded matrix, which holds the filter's rows along its diagonals and is the same for
every patch. Patches of several rows make that product wider, so that each load serves more of it.

The zeros outside the band are multiplied too, so a NaN or an infinity in the source turns every
patch whose window holds it into NaN.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import launch
from torchconv.kernels.common.arithmetic import small_quotient
from torchconv.kernels.common.sizes import cdiv
from torchconv.problem import Problem


class Tile(NamedTuple):
    """What a block takes on."""

    patches: int
    rows: int  # of a patch
    columns: int  # of a patch
    chunk: int  # how many of a window's columns are loaded at once
    warps: int
    stages: int

    @property
    def kind(self) -> str:
        return "banded"

    @property
    def kernel(self) -> Tile:
        """What two configurations have in common if they share their machine code."""
        return self

    def __str__(self) -> str:
        return f"{self.patches}x{self.rows}x{self.columns}k{self.chunk}"


class Cut(NamedTuple):
    """The arguments that the banded kernels share."""

    scalars: dict[str, int]
    constants: dict[str, int]
    divisors: dict[str, int]


def cut(problem: Problem, tile: Tile) -> Cut:
    geometry = problem.geometry.lifted(2)
    source, target, padding = geometry.input, geometry.output, geometry.padding
    if problem.direction == "grad_input":
        source, target = target, source
        padding = tuple(k - 1 - p for k, p in zip(geometry.filter, padding, strict=True))
    across = cdiv(target[3], tile.columns)
    abreast = target[0] * across
    patches = abreast * cdiv(target[2], tile.rows)
    if (patches + tile.patches) * abreast >= 2**31:
        raise Refusal("its indexes have 32 bits")

    first, end = -padding[1] // 8 * 8, tile.columns + geometry.filter[1] - 1 - padding[1]
    if across == 1:
        first, end = max(first, 0), min(end, source[3])
    scalars = {
        "channels": geometry.groups,
        "patches": patches,
        "abreast": abreast,
        "across": across,
        "source_rows": source[2],
        "source_columns": source[3],
        "target_rows": target[2],
        "target_columns": target[3],
        "row_padding": padding[0],
        "column_padding": padding[1],
        "first_column": first,
    }
    constants = {
        "FILTER_ROWS": geometry.filter[0],
        "PATCHES": tile.patches,
        "ROWS": tile.rows,
        "COLUMNS": tile.columns,
        "CHUNK": tile.chunk,
        "CHUNKS": max(cdiv(end - first, tile.chunk), 1),
    }
    divisors = {
        "source_columns": launch.divisor(source[3], most=8),
        "target_columns": launch.divisor(target[3], most=8),
        "first_column": 8,
    }
    return Cut(scalars, constants, divisors)


@triton.jit
def locate(
    patch: tl.tensor,
    abreast: tl.tensor,
    across: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """A patch's sample, first row and first column.

    Patches at one height are numbered together, so that a block can skip rows of padding.
    """
    height = small_quotient(patch, abreast)
    patch -= height * abreast
    sample = small_quotient(patch, across)
    return sample, height * ROWS, (patch - sample * across) * COLUMNS
