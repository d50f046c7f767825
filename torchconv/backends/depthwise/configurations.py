"""Which kernels and tile sizes are worth timing for a depthwise problem."""

from __future__ import annotations

import math
from functools import partial

import torch

from torchconv.jit.launch import divisor
from torchconv.kernels.common.products import Form
from torchconv.kernels.depthwise import strips
from torchconv.kernels.depthwise.bands import Tile
from torchconv.kernels.depthwise.strips import Shape
from torchconv.problem import Layout, Problem

_SMALL = 9  # taps, up to which FMAs keep up with memory
LARGE = 49  # taps, beyond which a banded matrix is full enough for large tiles


def likeliest_first(problem: Problem, layout: Layout, form: Form) -> list[Shape | Tile]:
    """For a problem whose tensors are packed in `layout`."""
    shapes = _nhwc(problem) if layout == "nhwc" else _nchw(problem)
    fitting = [shape for shape in dict.fromkeys(shapes) if strips.fits(problem, shape)]
    direct = [shape for shape in fitting if not shape.stacked]
    if math.prod(problem.geometry.filter) <= LARGE:
        # Twice the bytes leave FMAs time enough, so TF32 would lose precision for nothing.
        return [*direct] if problem.dtype == torch.float32 else [*fitting]
    if layout == "nhwc":
        # Just one, so that a quick search also reaches tensor cores through a change of layout.
        return [*direct[:1]]
    stacked = [shape for shape in fitting if shape.stacked]
    banded = _banded(problem)
    if problem.direction == "grad_weight" and problem.dtype == torch.float32:
        stacked = []  # Its window of rows would take twice the registers.
    # In 1D these are two cuts for one kernel.
    cuts = stacked[: 2 if problem.geometry.rank == 1 else 1]
    if form.split:
        # Three products of a band that is mostly zeros take longer than FMAs, where those fit.
        return [*direct[:1], *banded[:1], *cuts, *banded[1:]]
    if problem.direction == "grad_weight" and problem.geometry.rank == 1:
        return [*banded, *direct[:1], *stacked[:1]]
    return [*cuts, *banded, *direct[:1]]


def _nhwc(problem: Problem) -> list[Shape]:
    geometry, weight = problem.geometry, problem.direction == "grad_weight"
    small = math.prod(geometry.filter) <= _SMALL

    def shape(channels: int, columns: int, ahead: int, strips: int) -> Shape:
        if geometry.rank > 1 and problem.direction != "grad_input":
            ahead = math.ceil(ahead / geometry.stride[-2])  # A step loads that many rows.
        most = min(channels, 16 // problem.dtype.itemsize)
        return Shape("nhwc", columns, ahead, strips, channels=divisor(geometry.groups, most=most))

    if geometry.rank == 1 and small:
        return [shape(4, 1, 8, 512), shape(4, 1, 8, 256)]
    if geometry.rank == 1:
        return [shape(2, 1, 4 if weight else 8, 256), shape(1, 1, 8, 256)]
    strided = max(geometry.stride) > 1
    # Every strip of a weight gradient writes its own sums, so it takes few.
    if small and weight:
        return [shape(4, 4, 2, 256), shape(4, 4, 2, 128)]
    if small:
        return [shape(4, 2, 3, 4096 if strided else 256), shape(4, 4, 2, 512), shape(4, 4, 2, 4096)]
    if strided:
        return [shape(2, 4, 2, 256), shape(2, 2, 3, 256), shape(1, 4, 2, 384)]
    paired, single = shape(2, 4, 2, 256 if weight else 384), shape(1, 4, 2, 384)
    if geometry.rank == 3:
        return [paired, single]
    # One channel leaves registers for a wide strip, which loads less for each product.
    width = geometry.input[-1] if problem.direction == "grad_input" else geometry.output[-1]
    return [paired, shape(1, 7 if width % 7 == 0 else 8, 1, 256), single]


def _nchw(problem: Problem) -> list[Shape]:
    geometry, weight = problem.geometry, problem.direction == "grad_weight"
    small = math.prod(geometry.filter) <= _SMALL
    shape = partial(Shape, "nchw")
    if geometry.rank == 1 and small:
        return [shape(8, 2, 1024), shape(4, 4, 2048)]
    if geometry.rank == 1:
        return [
            shape(32, 3, 128, stacked=16),
            shape(32, 3, 384, stacked=16),
            shape(16, 1, 384),
            shape(4, 2, 512),
        ]
    # Short rows that are not aligned are moved a word at a time, whatever a strip's width.
    narrow = 2 if geometry.input[-1] < 32 and geometry.input[-1] % 4 else 4
    if small and weight:
        return [shape(8, 3, 512), shape(narrow, 4, 256), shape(narrow, 4, 1024)]
    if small:
        return [shape(8, 3, 4096), shape(8, 3, 512), shape(narrow, 4, 4096), shape(narrow, 4, 512)]
    stacked, lighter = shape(8, 4, 384, stacked=32), shape(8, 4, 384, stacked=16)
    if max(geometry.stride) > 1:
        return [shape(4, 2, 512), shape(8, 1, 512), stacked, lighter]
    if geometry.rank == 3:
        return [shape(8, 2, 384), shape(4, 2, 512), stacked, lighter]
    return [stacked, shape(8, 2, 384), lighter, shape(4, 2, 512)]


def _banded(problem: Problem) -> list[Tile]:
    geometry = problem.geometry.lifted(2)
    if geometry.rank > 2 or {*geometry.stride, *geometry.dilation} != {1}:
        return []
    if geometry.weight[0] > geometry.groups:
        return []
    weight = problem.direction == "grad_weight"
    if geometry.filter[0] == 1:
        return [Tile(32, 1, 64, 64, 4, 3) if weight else Tile(128, 1, 64, 32, 4, 3)]
    # A patch takes whole rows where it can. Otherwise narrow ones waste less of their window.
    width = max(geometry.input[3], geometry.output[3])
    columns = 16 if width <= 16 else 64 if 32 < width <= 64 else 32
    if weight:
        aligned = divisor(geometry.input[3], geometry.output[3]) >= 8
        if aligned and columns > 16 and problem.dtype != torch.float32:
            return [Tile(32, 128 // columns, columns, columns, 4, 4)]
        # Narrow loads and many diagonals take registers, which a thread gains from fewer sums.
        return [Tile(32, 1 if columns == 64 else 2, columns, columns, 4, 3)]
    chunk = min(columns, 128 // problem.dtype.itemsize)
    return [
        Tile(128, 256 // columns, columns, chunk, 8, 4),
        Tile(128, 128 // columns, columns, chunk, 4, 3),
    ]
