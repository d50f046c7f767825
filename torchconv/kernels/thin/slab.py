"""Gathers what a window gains when it moves one step down the height or the depth.

That slab has a stride's worth of rows, each with every channel and every tap of the other two axes.
As in window.py, each thread loads just the elements that a tensor core wants from it: four threads
share a position, and take turns along its slab. A slab is kept as 32-bit words, since the compiler
would give each 16-bit value a register of its own.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.kernels.common.products import rounded
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.thin import pieces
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
    run: Shape  # the taps along the width, and the channels, that are numbered consecutively
    pitch: int  # elements in such a run, with those that round it up
    loaded: int  # elements in a load
    word: int  # elements in a register
    vector: int  # the larger of those two
    columns: int  # elements, rounded up

    @property
    def turns(self) -> int:
        return next_power_of_2(self.columns // (4 * self.loaded))

    @property
    def in_whole_turns(self) -> bool:
        """If so, one pointer serves all of a run's loads."""
        return self.pitch % (4 * self.loaded) == 0


def describe(layer: Layer) -> Slab:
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
    if filter.thin > 8 or (channels_last and filter.dilation[2] > 1):
        run = (1, filter.thin)
    else:
        run = (size[2], filter.thin if channels_last else 1)
    length = run[0] * run[1]
    runs, least = filter.thin * rows * size[1] * size[2] // length, max(16, 4 * loaded)
    pitch = cdiv(length, 4 * loaded) * 4 * loaded
    columns = cdiv(runs * (pitch if length >= 32 else length), least) * least
    return Slab(
        axes=axes,
        size=size,
        stride=tuple(filter.stride[a] for a in axes),
        dilation=tuple(filter.dilation[a] for a in axes),
        checked=checked,
        count=cdiv(filter.size[axis], rows),
        lead=-filter.size[axis] % rows,
        channels=filter.thin,
        channels_last=channels_last,
        run=run,
        pitch=pitch if runs * pitch <= columns else length,
        loaded=loaded,
        word=word,
        vector=max(loaded, word),
        columns=columns,
    )


@triton.jit
def _locate(turn: tl.tensor, within: tl.tensor, S: tl.constexpr) -> tuple:
    """The channel and taps of an element of a turn, and whether it exists."""
    first = turn * (4 * S.loaded)
    # Where it can be, the run is found from the turn alone, which the compiler knows.
    run = (first if S.in_whole_turns else first + within) // S.pitch
    along = first + within - run * S.pitch
    tap, channel = along // S.run[1], along % S.run[1]
    if S.run[1] < S.channels:
        channel, run = run % S.channels, run // S.channels
    if S.run[0] < S.size[2]:
        tap, channel, run = run % S.size[2], along, run // S.size[2]
    row = run // S.size[1]
    return channel, (row, run % S.size[1], tap), (along < S.run[0] * S.run[1]) & (row < S.size[0])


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
def _bit(tap: tl.tensor, AXIS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    BEFORE: tl.constexpr = (AXIS > 0) * S.size[0] + (AXIS > 1) * S.checked[1] * S.size[1]
    return (S.checked[AXIS] << BEFORE) << tap


@triton.jit
def _beyond(at: tl.tensor, size: tl.tensor, AXIS: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """Each tap has a bit, set where it falls outside, so that a load needs one test."""
    bits = at * 0
    if S.checked[AXIS]:
        for tap in tl.static_range(tl.constexpr(S.size[AXIS])):
            outside = (at + tap * S.dilation[AXIS]).to(tl.uint32) >= size.to(tl.uint32)
            bits |= outside.to(tl.int32) << tap
    return bits * _bit(0, AXIS, S)


@triton.jit
def find(position: tl.tensor, geometry: tl.tuple, S: tl.constexpr) -> tuple:
    """Where the windows at a strip's positions start in row 0, and their taps that fall outside.

    Offsets and strides count loads.
    """
    size, strides, padding, planes, width = geometry
    plane = position // width % planes * S.stride[1] - padding[1]
    x = position % width * S.stride[2] - padding[2]
    corner = position // width // planes * strides[0] + plane * strides[3]
    corner += x * (S.channels // S.loaded if S.channels_last else 1)
    return corner, _beyond(plane, size[1], 1, S) | _beyond(x, size[2], 2, S)


@triton.jit
def gather(
    thin: tl.tensor,
    found: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    strides: tl.tuple,
    S: tl.constexpr,
) -> tl.tensor:
    """Starts loading the slab at `row`, for `as_words`."""
    corner, outside = found[0] + row * strides[2], found[1] | _beyond(row, rows, 0, S)
    turn, lane = tl.arange(0, S.turns)[:, None, None], tl.arange(0, 4)[None, None, :]
    channel, taps, exists = _locate(turn, lane * S.loaded, S)
    bits = _bit(taps[0], 0, S) | _bit(taps[1], 1, S) | _bit(taps[2], 2, S)
    mask = (outside | 1 << 30) & tl.where(exists, bits, 1 << 30) == 0

    STEP_X: tl.constexpr = S.dilation[2] * (S.channels // S.loaded if S.channels_last else 1)
    if S.in_whole_turns:
        corner += lane * (1 if S.channels_last else strides[1] if S.run[1] > 1 else STEP_X)
        channel, taps, _ = _locate(turn, 0, S)
    far = taps[0] * strides[2] + taps[1] * S.dilation[1] * strides[3]
    near = taps[2] * STEP_X
    if S.channels_last:
        near += channel // S.loaded
    else:
        far += channel * strides[1]
    # Constants that are added last, in 64 bits, become part of the instruction.
    index = corner.to(tl.int64) + far + near if S.in_whole_turns else corner + (far + near)

    if S.word == 2:
        thin = thin.to(tl.pointer_type(tl.uint16 if S.loaded == 1 else tl.int32))
    UNITS: tl.constexpr = S.vector // S.word
    pointer = thin + (index.to(tl.int64).ravel() * UNITS)[:, None] + tl.arange(0, UNITS)
    return tl.load(pointer, mask.ravel()[:, None], 0)


@triton.jit
def samples(
    first: tl.tensor, total: tl.tensor, geometry: tl.tuple, BLOCK: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """An offset for each thread, spread evenly over a strip's slabs at row 0."""
    _, strides, padding, _, _ = geometry
    APART: tl.constexpr = 8 * S.word if S.channels_last else 1
    RUNS: tl.constexpr = S.size[0] * ((S.channels - 1) // APART + 1)
    thread = tl.arange(0, 128)
    position = first + tl.minimum(thread // RUNS * RUNS * BLOCK // 127, BLOCK - 1)
    corner, _ = find(tl.minimum(position, total - 1), geometry, S)
    corner += thread % S.size[0] * strides[2] + padding[1] * strides[3]
    channel = thread % RUNS // S.size[0] * APART
    if S.channels_last:
        return corner * S.loaded + padding[2] * S.channels + channel
    else:
        return corner + padding[2] + channel * strides[1]


@triton.jit
def _in_pairs(values: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Words from the 16-bit values of two turns."""
    low, high = values.reshape(values.numel // (8 * BLOCK), 2, 4 * BLOCK).permute(0, 2, 1).split()
    return (low.to(tl.int32) | high.to(tl.int32) << 16).reshape(low.numel, 1)


@triton.jit
def as_words(loaded: tl.tensor, BLOCK: tl.constexpr, FORM: tl.constexpr, S: tl.constexpr) -> tuple:
    """In pieces, for `window.as_matrix`."""
    words = _in_pairs(loaded, BLOCK) if S.loaded < S.word else rounded(loaded, FORM)
    return pieces.stacked((words,), S.columns * BLOCK // S.vector)


@triton.jit
def zeros(BLOCK: tl.constexpr, S: tl.constexpr) -> tuple:
    words = ()  # type: tuple
    for chunk in tl.static_range(pieces.count(S.columns)):
        words += (
            tl.full(
                (
                    pieces.size(S.columns * BLOCK // S.vector, chunk),
                    tl.constexpr(S.vector // S.word),
                ),
                0,
                tl.int32 if S.word == 2 else tl.float32,
            ),
        )
    return words


@triton.jit
def without_lead(
    words: tl.tensor, CHUNK: tl.constexpr, BLOCK: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """Zeroes the rows before the window, where a NaN times a zero weight would be NaN."""
    index = pieces.indexes(S.columns * BLOCK // S.vector, CHUNK)[:, None]
    first = (index // (4 * BLOCK) * 4 * S.vector) + index % 4 * S.loaded
    LEAD: tl.constexpr = (
        S.lead * S.size[1] * S.size[2] * S.channels // (S.run[0] * S.run[1]) * S.pitch
    )
    if S.loaded < S.word:
        words &= tl.where(first >= LEAD, -1, tl.where(first + 4 >= LEAD, -0x10000, 0))
    else:
        words = tl.where(first >= LEAD, words, 0)
    return words
