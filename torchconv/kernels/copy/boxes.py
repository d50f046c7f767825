"""Copies a box out of one tensor into a box of another, in either layout, with 64-bit offsets.

A block takes a tile of rows by columns. The columns are the dimension that is consecutive in the
target. The rows are the one that is consecutive in the source, if that is another. Memory bandwidth
bounds it.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from torchconv import kernels
from torchconv.errors import Refusal
from torchconv.jit import launch
from torchconv.kernels.common.sizes import cdiv
from torchconv.problem import Operand

_ELEMENTS = 4096  # per block


class _Dim(NamedTuple):
    size: int = 1
    source: int = 0  # strides
    target: int = 0


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    size_0: tl.tensor,
    size_1: tl.tensor,
    source_start: tl.tensor,
    source_step: tl.tensor,
    source_0: tl.tensor,
    source_1: tl.tensor,
    source_2: tl.tensor,
    target_start: tl.tensor,
    target_step: tl.tensor,
    target_0: tl.tensor,
    target_1: tl.tensor,
    target_2: tl.tensor,
    TRANSPOSE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A `step` is the stride of the side of the tile that is not consecutive."""
    column_tiles = tl.cdiv(columns, COLUMNS)
    tiles = tl.cdiv(rows, ROWS) * column_tiles
    outer, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    at_0, at_1 = (outer % size_0).to(tl.int64), (outer // size_0 % size_1).to(tl.int64)
    at_2 = (outer // size_0 // size_1).to(tl.int64)
    source += source_start + at_0 * source_0 + at_1 * source_1 + at_2 * source_2
    target += target_start + at_0 * target_0 + at_1 * target_1 + at_2 * target_2

    row = tile // column_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile % column_tiles * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (row < rows) & (column < columns)
    if TRANSPOSE:
        x = tl.load(source + column.to(tl.int64) * source_step + row, mask)
    else:
        x = tl.load(source + row.to(tl.int64) * source_step + column, mask)
    tl.store(target + row.to(tl.int64) * target_step + column, x, mask)


def prepare(
    device: torch.device,
    source: Operand,
    read: Sequence[slice],
    target: Operand,
    written: Sequence[slice],
) -> Callable[..., None]:
    """A function of (source, target) that does `target[written] = source[read]`."""
    if not (source.addressable and target.addressable and source.dtype in kernels.DTYPES):
        raise Refusal("it takes aligned tensors of 16 or 32 bits")
    sizes = [part.stop - part.start for part in read]
    dims = _merged(list(map(_Dim, sizes, source.strides, target.strides)))
    if not dims or 0 in sizes or dims[0].target != 1 or all(dim.source != 1 for dim in dims):
        raise Refusal("it needs consecutive elements on both sides")
    if max(dim.size for dim in dims) > 2**31 - 2 * _ELEMENTS:
        raise Refusal("its tiles are numbered in 32 bits")

    column = dims.pop(0)
    transpose = column.source != 1
    dims += [_Dim()] * (4 - len(dims))
    row = dims.pop([dim.source for dim in dims].index(1) if transpose else 0)
    tile_rows, tile_columns = _tile(row.size, column.size, transpose)

    sides = {
        "source": (
            _offset(source, read),
            column.source if transpose else row.source,
            *(dim.source for dim in dims),
        ),
        "target": (_offset(target, written), row.target, *(dim.target for dim in dims)),
    }
    scalars = {"rows": row.size, "columns": column.size}
    scalars |= {"size_0": dims[0].size, "size_1": dims[1].size}
    divisors = {
        "rows": launch.divisor(row.size, *sides["source"], most=8) if transpose else 1,
        "columns": launch.divisor(column.size, *sides["target"], most=8),
    }
    for side, values in sides.items():
        names = [f"{side}_{part}" for part in ("start", "step", 0, 1, 2)]
        run = row.size if transpose and side == "source" else column.size
        scalars |= dict(zip(names, values, strict=True))
        divisors |= dict.fromkeys(names, launch.divisor(run, *values, most=8))
    tiles = cdiv(row.size, tile_rows) * cdiv(column.size, tile_columns)
    return launch.prepare(
        _copy,
        device,
        [tiles * math.prod(dim.size for dim in dims)],
        {"source": source.dtype, "target": target.dtype},
        scalars,
        {"TRANSPOSE": transpose, "ROWS": tile_rows, "COLUMNS": tile_columns},
        divisors=divisors,
        warps=8,
    )


def _offset(operand: Operand, box: Sequence[slice]) -> int:
    return sum(part.start * stride for part, stride in zip(box, operand.strides, strict=True))


def _merged(dims: Sequence[_Dim]) -> list[_Dim]:
    """The target's fastest first, with those that run on into each other on both sides as one."""
    merged: list[_Dim] = []
    for dim in sorted((dim for dim in dims if dim.size > 1), key=lambda dim: dim.target):
        last = merged[-1] if merged else None
        if last and (dim.source, dim.target) == (last.size * last.source, last.size * last.target):
            merged[-1] = last._replace(size=last.size * dim.size)
        else:
            merged.append(dim)
    return merged


def _tile(rows: int, columns: int, transpose: bool) -> tuple[int, int]:
    """Sides are powers of four, which keeps the kernels few."""

    def side(size: int, most: int) -> int:
        return next(n for n in (4, 16, 64, 256, 1024, _ELEMENTS) if 2 * n > size or n == most)

    if transpose and rows < columns:
        return side(rows, 64), _ELEMENTS // side(rows, 64)
    width = side(columns, 64 if transpose else _ELEMENTS)
    return _ELEMENTS // width, width
