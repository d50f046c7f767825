"""Gathers what a window gains when it moves one step down the height or the depth.

That slab has a stride's worth of rows, each with every channel and every tap of the other two axes.
As in window.py, each thread loads just the elements that a tensor core wants from it. A slab is
kept as 32-bit words, since the compiler would give each 16-bit value a register of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.kernels.thin import pieces
from torchconv.kernels.thin.arithmetic import rounded
from torchconv.kernels.thin.layer import Layer
from torchconv.problem import Shape


@dataclass(frozen=True)
class Slab:
    """Spatial tuples give the axis that windows move down, then the other one, then the width."""

    axes: Shape
    size: Shape  # in taps
    stride: Shape
    dilation: Shape
    checked: tuple[bool, ...]  # whether a tap can fall outside the tensor
    count: int  # slabs in a window
    lead: int  # rows of the first that lie before the window
    channels: int
    channels_last: bool
    by_channel: bool  # whether elements are numbered along the channels first, or the width
    pitch: int  # elements in such a run, with those that round it up
    loaded: int  # elements in a load
    word: int  # elements in a register
    vector: int  # the larger of those two
    columns: int  # elements, rounded up


def describe(layer: Layer, by_channel: bool | None = None) -> Slab:
    filter, word = layer.filter, 4 // layer.dtype.itemsize
    movable = [a for a in (1, 0) if filter.dilation[a] == 1 and filter.size[a] > filter.stride[a]]
    if not movable:
        raise Refusal("its windows share no rows")
    axis = min(movable, key=lambda a: filter.stride[a] / filter.size[a])
    axes, rows = (axis, 1 - axis, 2), filter.stride[axis]
    size = (rows, filter.size[1 - axis], filter.size[2])
    checked = (True, layer.padding[1 - axis] > 0, layer.padding[2] > 0)
    if sum(taps for taps, check in zip(size, checked, strict=True) if check) > 30:
        raise Refusal("its filter is too long to track which taps fall in the padding")

    channels_last = layer.thin_strides[1] == 1 and layer.thin_strides[4] == filter.thin
    loaded = min(filter.thin & -filter.thin, 4 * word) if channels_last else 1
    if by_channel is None:
        by_channel = filter.thin > (1 if channels_last else 8)
    run = filter.thin if by_channel else size[2]
    runs = filter.thin * size[0] * size[1] * size[2] // run
    least = max(16, 4 * loaded)
    columns = triton.cdiv(runs * run, least) * least
    # If runs fill whole turns of four threads, one pointer and one mask serve many loads.
    pitch = triton.cdiv(run, 4 * loaded) * 4 * loaded
    if run >= 16 or (not by_channel and filter.thin > 8):
        columns = triton.cdiv(runs * pitch, least) * least
    return Slab(
        axes=axes,
        size=size,
        stride=tuple(filter.stride[a] for a in axes),
        dilation=tuple(filter.dilation[a] for a in axes),
        checked=checked,
        count=triton.cdiv(filter.size[axis], rows),
        lead=-filter.size[axis] % rows,
        channels=filter.thin,
        channels_last=channels_last,
        by_channel=by_channel,
        pitch=pitch if runs * pitch <= columns else run,
        loaded=loaded,
        word=word,
        vector=max(loaded, word),
        columns=columns,
    )


@triton.jit
def _locate(turn: tl.tensor, within: tl.tensor, S: tl.constexpr) -> tuple:
    """The channel and taps of an element of one turn of loads, and whether it exists."""
    first = turn * (4 * S.loaded)
    # Where it can be, the run is found from the turn alone, which the compiler knows.
    run = (first if S.pitch % (4 * S.loaded) == 0 else first + within) // S.pitch
    along = first + within - run * S.pitch
    if S.by_channel:
        channel, tap, line = along, run % S.size[2], run // S.size[2]
    else:
        channel, tap, line = run % S.channels, along, run // S.channels
    row = line // S.size[1]
    exists = (channel < S.channels) & (tap < S.size[2]) & (row < S.size[0])
    return channel, (row, line % S.size[1], tap), exists


@triton.jit
def weight_offsets(slab: tl.tensor, column: tl.tensor, F: tl.constexpr, S: tl.constexpr) -> tuple:
    """Where a column of a window's slab lies in wide channel 0 of the weight, and if it does."""
    held = column // (4 * S.word) * S.word + column % S.word
    within = column // S.word % 4 * S.loaded + held % S.loaded
    channel, taps, exists = _locate(held // S.loaded, within, S)
    row = slab * S.size[0] + taps[0] - S.lead
    offset = F.weight_start + channel * F.weight_strides[1] + row * F.weight_strides[2 + S.axes[0]]
    offset += taps[1] * F.weight_strides[2 + S.axes[1]] + taps[2] * F.weight_strides[4]
    return offset, exists & (row >= 0)


@triton.jit
def _beyond(at: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Each tap has a bit, set where it falls outside, so that a load needs one test."""
    bits = tl.zeros_like(at)
    if S.checked[AXIS]:
        for tap in tl.static_range(tl.constexpr(S.size[AXIS])):
            outside = (at + tap * S.dilation[AXIS]).to(tl.uint32) >= size.to(tl.uint32)
            bits |= tl.where(outside, _bit(tap, AXIS, S), 0)
    return bits


@triton.jit
def _bit(tap: tl.tensor, AXIS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    BEFORE: tl.constexpr = (AXIS > 0) * S.size[0] + (AXIS > 1) * S.checked[1] * S.size[1]
    return (S.checked[AXIS] << BEFORE) << tap


@triton.jit
def _load(
    thin: tl.tensor,
    corner: tl.tensor,
    outside: tl.tensor,
    turn: tl.tensor,
    strides: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    UNITS: tl.constexpr = S.vector // S.word
    within = tl.arange(0, 4)[None, None, :] * S.loaded
    channel, taps, exists = _locate(turn, within, S)
    bits = _bit(taps[0], 0, S) | _bit(taps[1], 1, S) | _bit(taps[2], 2, S)
    mask = (outside | 1 << 30) & tl.where(exists, bits, 1 << 30) == 0

    # Strides count loads. What differs among threads is added first, and constants last.
    step_c = 1 if S.channels_last else strides[1]
    STEP_X: tl.constexpr = S.dilation[2] * (S.channels // S.loaded if S.channels_last else 1)
    if S.pitch % (4 * S.loaded) == 0:
        corner += within // S.loaded * (step_c if S.by_channel else STEP_X)
        channel, taps, _ = _locate(turn, 0, S)
    far = taps[0] * strides[2] + taps[1] * S.dilation[1] * strides[3]
    near = taps[2] * STEP_X
    if S.channels_last:
        near += channel // S.loaded
    else:
        far += channel * step_c
    if S.pitch % (4 * S.loaded) == 0:
        index = corner.to(tl.int64) + far + near
    else:
        index = (corner + (far + near)).to(tl.int64)
    pointer = thin + (index.ravel() * UNITS)[:, None] + tl.arange(0, UNITS)
    return tl.load(pointer, mask.ravel()[:, None], 0)


@triton.jit
def find(
    position: tl.tensor,
    planes: tl.tensor,
    width: tl.tensor,
    size: tl.tuple,
    strides: tl.tuple,
    padding: tl.tuple,
    S: tl.constexpr,
) -> tuple:
    """Where the windows at a strip's positions start in row 0, and their taps that fall outside."""
    plane = position // width % planes * S.stride[1] - padding[1]
    x = position % width * S.stride[2] - padding[2]
    corner = position // width // planes * strides[0] + plane * strides[3]
    corner += x * (S.channels // S.loaded if S.channels_last else 1)
    return corner, _beyond(plane, size[1], 1, S) | _beyond(x, size[2], 2, S)


@triton.jit
def gather(
    thin: tl.tensor,
    corner: tl.tensor,
    outside: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    strides: tl.tuple,
    S: tl.constexpr,
) -> tuple:
    """Starts loading the slab at `row`, for `as_words`. Offsets and strides count loads."""
    corner, outside = corner + row * strides[2], outside | _beyond(row, rows, 0, S)
    if S.word == 2:
        thin = thin.to(tl.pointer_type(tl.uint16 if S.loaded == 1 else tl.int32))
    loaded = ()  # type: tuple
    for chunk in tl.static_range(pieces.count(S.columns)):
        turn = _turns(chunk, S)
        loaded += (_load(thin, corner, outside, turn, strides, S),)
        if S.loaded < S.word:
            loaded += (_load(thin, corner, outside, turn + 1, strides, S),)
    return loaded


@triton.jit
def _turns(CHUNK: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The first turn of loads for each of a chunk's vectors."""
    vector = pieces.indexes(S.columns // (4 * S.vector), CHUNK)
    return (vector * (S.vector // S.loaded))[:, None, None]


@triton.jit
def empty(BLOCK: tl.constexpr, S: tl.constexpr) -> tuple:
    words = ()  # type: tuple
    for chunk in tl.static_range(pieces.count(S.columns)):
        vector = pieces.indexes(S.columns * BLOCK // S.vector, chunk)[:, None]
        zeros = tl.zeros_like(vector + tl.arange(0, S.vector // S.word))
        words += (zeros.to(tl.int32 if S.word == 2 else tl.float32),)
    return words


@triton.jit
def as_words(loaded: tl.tuple, TF32: tl.constexpr, S: tl.constexpr) -> tuple:
    words = ()  # type: tuple
    for chunk in tl.static_range(pieces.count(S.columns)):
        if S.loaded < S.word:
            words += (loaded[2 * chunk].to(tl.int32) | loaded[2 * chunk + 1].to(tl.int32) << 16,)
        else:
            words += (rounded(loaded[chunk], TF32),)
    return words


@triton.jit
def without_lead(words: tl.tensor, CHUNK: tl.constexpr, BLOCK: tl.constexpr, S: tl.constexpr):
    """Zeroes the rows before the window, where a NaN times a zero weight would be NaN."""
    turn, within = _turns(CHUNK, S), tl.arange(0, 4 * BLOCK).reshape(1, BLOCK, 4) % 4 * S.loaded
    kept = _locate(turn, within, S)[1][0] + 0 * within >= S.lead
    if S.loaded < S.word:
        upper = _locate(turn + 1, within, S)[1][0] + 0 * within >= S.lead
        words &= (tl.where(kept, 0xFFFF, 0) | tl.where(upper, -0x10000, 0)).ravel()[:, None]
    else:
        words = tl.where(kept.ravel()[:, None], words, 0)
    return words
