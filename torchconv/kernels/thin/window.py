"""Gathers the thin tensor's windows as a matrix: a row for each wide position, a column for each
tap and thin channel.

Triton hands out a load's elements to threads in order, last axis first. The loads here are shaped
so that each thread receives just the elements that a tensor core wants from it, and the reshapes
that follow cost nothing. Only the speed depends on that. The order of the columns is free, so long
as the weights follow it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.kernels.common import routines
from torchconv.kernels.common.arithmetic import divide, reciprocal
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.thin import pad
from torchconv.kernels.thin.layer import Layer
from torchconv.problem import Routine, Shape

WARPS = 4


@dataclass(frozen=True)
class Window:
    """How a window's elements are numbered and loaded."""

    padded: bool  # whether it is gathered from a padded copy
    channels: int  # with those that padding added
    channels_last: bool  # whether the elements of one tap are numbered consecutively
    vector: int  # elements in a load
    word: int  # elements in a register
    checked: tuple[bool, ...]  # for each axis, whether a tap can fall outside the tensor
    columns: int  # elements, rounded up
    chunks: tuple[tuple[int, int], ...]  # the start and size of each matrix. Sizes are powers of 2.


@dataclass(frozen=True)
class Source:
    """Where a kernel gathers from: the thin tensor itself, or a padded copy."""

    window: Window
    scalars: dict[str, Shape]
    around: Callable[[Routine], Routine]  # puts the copy, if any, before a kernel's routine
    workspace_bytes: int


def describe(layer: Layer, padded: bool) -> Window:
    filter, itemsize = layer.filter, layer.dtype.itemsize
    channels = next_power_of_2(filter.thin) if padded else filter.thin
    vector = min(channels, 16 // itemsize) if padded else 1
    least = max(16, 4 * vector)
    columns = cdiv(channels * filter.taps, least) * least
    chunks, start = [], 0
    while start < columns:
        size = min(1 << (columns - start).bit_length() - 1, layer.form.split or 128)
        chunks.append((start, size))
        start += size
    return Window(
        padded=padded,
        channels=channels,
        channels_last=padded or layer.thin_strides[1] == 1,
        vector=vector,
        word=4 // itemsize,
        checked=tuple(not padded and padding > 0 for padding in layer.padding),
        columns=columns,
        chunks=tuple(chunks),
    )


def source(layer: Layer, window: Window, name: str = "source") -> Source:
    """`name` says which of the inputs is the thin tensor."""
    padded = window.padded
    if sum(k for k, checked in zip(layer.filter.size, window.checked, strict=True) if checked) > 31:
        raise Refusal("its filter is too long to track which taps fall in the padding")
    copy = pad.padded(layer)
    # They count vectors, which is how the compiler learns that those are aligned.
    strides = (
        tuple(max(n // window.vector, 1) for n in copy.strides) if padded else layer.thin_strides
    )
    scalars = {
        "size": layer.thin_size,
        "strides": strides,
        "padding": (0, 0, 0) if padded else layer.padding,
        "rows": reciprocal(layer.wide_size[1]),
        "columns": reciprocal(layer.wide_size[2]),
    }
    if not padded:
        return Source(window, scalars, lambda routine: routine, 0)
    around = partial(
        routines.on_copy, name=name, fill=pad.prepare(layer), copy=copy, device=layer.device
    )
    return Source(window, scalars, around, copy.nbytes)


@triton.jit
def _locate(element: tl.tensor, F: tl.constexpr, W: tl.constexpr) -> tuple:
    """An element's channel and tap, and whether it exists. Those that don't repeat the first."""
    exists = element < W.channels * F.taps
    element = tl.where(exists, element, 0)
    if W.channels_last:
        channel, tap = element % W.channels, element // W.channels
    else:
        channel, tap = element // F.taps, element % F.taps
    line = tap // F.size[2]
    taps = (line // F.size[1], line % F.size[1], tap % F.size[2])
    return channel, taps, exists & (channel < F.thin)


@triton.jit
def weight_offsets(column: tl.tensor, F: tl.constexpr, W: tl.constexpr) -> tuple:
    """Where each column lies in wide channel 0 of the weight, and whether it does."""
    lane = column // W.word % 4
    held = column // (4 * W.word) * W.word + column % W.word
    element = (held // W.vector * 4 + lane) * W.vector + held % W.vector
    channel, taps, exists = _locate(element, F, W)
    offset = F.weight_start + channel * F.weight_strides[1]
    for axis in tl.static_range(3):
        offset += taps[axis] * F.weight_strides[2 + axis]
    return offset, exists


@triton.jit
def slots(BLOCK: tl.constexpr) -> tl.tensor:
    """A matrix's rows, in the order that gives each thread the ones that it holds in a product."""
    slot = tl.arange(0, BLOCK)[None, :, None]
    return (slot & ~56) | (slot & 24) << 1 | (slot & 32) >> 2


@triton.jit
def gather(
    thin: tl.tensor,
    sample: tl.tensor,
    first: tl.tensor,
    left: tl.tensor,
    positions: tl.tensor,
    geometry: tl.tuple,
    BLOCK: tl.constexpr,
    F: tl.constexpr,
    W: tl.constexpr,
) -> tuple:
    """Loads each chunk of BLOCK windows, from column `left` on, for `as_matrix`.

    Rows beyond either end of the sample repeat that end.
    """
    sizes, strides, padding, rows, columns = geometry
    position = tl.minimum(tl.maximum(first + slots(BLOCK), 0), positions - 1)
    line, x = divide(position, columns)
    z, y = divide(line, rows)
    place = (z, y, x)

    # Each tap along each axis has a bit, set where it falls outside, so a load needs one test.
    corner = sample * strides[0] + tl.zeros_like(position)
    outside = tl.zeros_like(position)
    for axis in tl.static_range(3):
        at = place[axis] * F.stride[axis] - padding[axis]
        corner += at * strides[2 + axis]
        if W.checked[axis]:
            outside <<= F.size[axis]
            for tap in tl.static_range(tl.constexpr(F.size[axis])):
                beyond = (at + tap * F.dilation[axis]).to(tl.uint32) >= sizes[axis].to(tl.uint32)
                outside |= tl.where(beyond, 1 << tap, 0)

    # Pairs of 16-bit values are loaded as words, or the compiler would part and rejoin them.
    PAIRED: tl.constexpr = W.word == 2 and W.vector > 1
    UNITS: tl.constexpr = W.vector // 2 if PAIRED else W.vector
    if PAIRED:
        thin = thin.to(tl.pointer_type(tl.int32))
    loaded = ()  # type: tuple
    for chunk in tl.static_range(len(W.chunks)):
        turn = tl.arange(0, W.chunks[chunk][1] // (4 * W.vector))[:, None, None]
        lane = tl.arange(0, 4)[None, None, :]
        channel, taps, _ = _locate(left + W.chunks[chunk][0] + (turn * 4 + lane) * W.vector, F, W)
        offset = channel // W.vector * strides[1]
        bits = tl.zeros_like(offset)
        for axis in tl.static_range(3):
            offset += taps[axis] * F.dilation[axis] * strides[2 + axis]
            if W.checked[axis]:
                bits = bits << F.size[axis] | 1 << taps[axis]
        index = (corner + offset).ravel().to(tl.int64) * UNITS
        pointer = thin + index[:, None] + tl.arange(0, UNITS)
        if W.checked[0] or W.checked[1] or W.checked[2]:
            loaded += (tl.load(pointer, (outside & bits == 0).ravel()[:, None], 0.0),)
        else:
            loaded += (tl.load(pointer),)
    return loaded


@triton.jit
def as_matrix(
    loaded: tl.tensor, dtype: tl.constexpr, BLOCK: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    if loaded.dtype == tl.int32:
        loaded = tl.join(loaded.to(tl.int16), (loaded >> 16).to(tl.int16)).to(dtype, bitcast=True)
    HELD: tl.constexpr = loaded.numel // (4 * BLOCK)
    by_thread = loaded.reshape(HELD // W.vector, 4 * BLOCK, W.vector).permute(1, 0, 2)
    by_thread = by_thread.reshape(BLOCK // 64, 2, 4, 8, 4, HELD // W.word, W.word)
    return by_thread.permute(0, 2, 1, 3, 5, 4, 6).reshape(BLOCK, 4 * HELD)
