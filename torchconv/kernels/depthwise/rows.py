"""Finds a block's strips (see strips.py) and moves their rows between memory and registers.

Triton cannot shift a tensor within registers, so a thread's row is a tuple of [threads, 1] tensors,
one for each element, and shifting is indexing the tuple. A column's channels are neighbours in it.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from torchconv.kernels.common.arithmetic import unsigned_divmod, within
from torchconv.kernels.depthwise import words


@triton.jit
def locate(
    neighbours: tl.tensor,
    counts: tl.tuple,
    sizes: tl.tuple,
    source_pitches: tl.tuple,
    target_pitches: tl.tuple,
    STRIP: tl.constexpr,
) -> tl.tuple:
    """Each strip's channel, and its views of the source and of the target.

    Consecutive strips take `neighbours` positions of one channel, then those of the next. Strips
    beyond the last position see no rows.
    """
    positions, channels, tiles, segments, segment = counts
    source_depth, source_rows, source_columns, target_depth, target_rows, target_columns = sizes
    strip = tl.program_id(0) * STRIP.per_block + tl.arange(0, STRIP.per_block)[:, None]
    if STRIP.channels_last and not STRIP.stacked:
        position, channel = unsigned_divmod(strip, channels)
    else:
        group, neighbour = unsigned_divmod(strip, neighbours)
        part, channel = unsigned_divmod(group, channels)
        position = part * neighbours + neighbour
    live = position < positions
    line, tile = unsigned_divmod(position, tiles)
    plane, nth = unsigned_divmod(line, segments)
    batch, depth = unsigned_divmod(plane, target_depth)
    down, across = 0, 0
    if STRIP.row_phases > 1:
        nth, down = unsigned_divmod(nth, STRIP.row_phases)
        source_rows = tl.cdiv(source_rows - down, STRIP.row_phases)
        target_rows = tl.cdiv(target_rows - down, STRIP.row_phases)
    if STRIP.column_phases > 1:
        tile, across = unsigned_divmod(tile, STRIP.column_phases)
        source_columns = tl.cdiv(source_columns - across, STRIP.column_phases)
        target_columns = tl.cdiv(target_columns - across, STRIP.column_phases)

    column = tile * STRIP.source_columns
    offset = _origin(source_pitches, batch, channel // STRIP.sharing, down, across, column, STRIP)
    planes = _planes(offset, live, depth, source_depth, source_rows, source_pitches[2], STRIP)
    row = nth * segment * STRIP.source_rows + STRIP.first_row
    of_source = (planes, row, source_pitches[3] * STRIP.row_phases, column, source_columns)

    column = tile * STRIP.target_columns
    row, row_pitch = nth * segment * STRIP.target_rows, target_pitches[3] * STRIP.row_phases
    offset = _origin(target_pitches, batch, channel, down, across, column, STRIP)
    offset += depth * target_pitches[2] + row * row_pitch
    own_rows = tl.minimum(target_rows - row, segment * STRIP.target_rows)
    own_rows = tl.where(live & (own_rows > 0), own_rows, 0)
    return channel, of_source, (offset, own_rows, row_pitch, column, target_columns)


@triton.jit
def _origin(
    pitches: tl.tuple,
    batch: tl.tensor,
    channel: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    column: tl.tensor,
    STRIP: tl.constexpr,
) -> tl.tensor:
    """A strip's offset in the first plane and the first row of its phase."""
    offset = batch * pitches[0] + channel * pitches[1] + down * pitches[3]
    return offset + (column * STRIP.column_phases + across) * STRIP.column_pitch


@triton.jit
def _planes(
    offset: tl.tensor,
    live: tl.tensor,
    depth: tl.tensor,
    source_depth: tl.tensor,
    source_rows: tl.tensor,
    pitch: tl.tensor,
    STRIP: tl.constexpr,
) -> tl.tuple:
    """For each tap in depth, the offset of the source's plane and its rows: none in the padding."""
    planes = ()
    for tap in tl.static_range(STRIP.depth_taps):
        if STRIP.transposed:
            scaled = depth + (STRIP.depth_padding - tap * STRIP.depth_dilation)
            plane = scaled // STRIP.depth_stride
            inside = live & (plane * STRIP.depth_stride == scaled)
        else:
            plane = depth * STRIP.depth_stride + (tap * STRIP.depth_dilation - STRIP.depth_padding)
            inside = live
        rows = tl.where(inside & within(plane, source_depth), source_rows, 0)
        planes += ((offset + plane * pitch, rows),)
    return planes


@triton.jit
def run(
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    RUN: tl.constexpr,
    GRAIN: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tuple:
    """Where one vector of a row lies, and its mask. A row that is absent has no `columns`.

    A thread moves its own vector if that is aligned, and gets one pointer. Otherwise there is a
    pointer for each element, and Triton shares the elements among the threads.
    """
    FIRST: tl.constexpr = RUN[0]
    LENGTH: tl.constexpr = RUN[1]
    row += FIRST * STRIP.column_phases * STRIP.column_pitch
    if LENGTH <= GRAIN:
        mask = within(column + FIRST // GRAIN * GRAIN, columns)
    else:
        column += FIRST + tl.arange(0, LENGTH)[None, :] // GRAIN * GRAIN
        mask = within(tl.max_constancy(column, (1, GRAIN)), columns)
    if STRIP.stacked or LENGTH > GRAIN:
        row += tl.arange(0, LENGTH)[None, :]
    return row, mask


@triton.jit
def target_run(
    row: tl.tensor, column: tl.tensor, columns: tl.tensor, NTH: tl.constexpr, STRIP: tl.constexpr
) -> tl.tuple:
    return run(row, column, columns, STRIP.target_runs[NTH], STRIP.target_grain, STRIP)


@triton.jit
def load_source(
    source: tl.tensor, view: tl.tuple, step: tl.tensor, end_step: tl.tensor, STRIP: tl.constexpr
) -> tl.tuple:
    """The vectors of each row that a step reads, plane by plane, as they lie in memory."""
    planes, first_row, row_pitch, column, columns = view
    rows = ()
    for tap in tl.static_range(STRIP.depth_taps):
        for i in tl.static_range(STRIP.source_rows):
            row = first_row + (step * STRIP.source_rows + i)
            pointers = source + (planes[tap][0] + row * row_pitch)
            present = tl.where((step < end_step) & within(row, planes[tap][1]), columns, 0)
            rows += (
                _load_row(pointers, column, present, STRIP.source_runs, STRIP.source_grain, STRIP),
            )
    return rows


@triton.jit
def load_target(target: tl.tensor, view: tl.tuple, row: tl.tensor, STRIP: tl.constexpr) -> tl.tuple:
    origin, own_rows, row_pitch, column, columns = view
    pointers = target + (origin + row * row_pitch)
    present = tl.where(within(row, own_rows), columns, 0)
    return _load_row(pointers, column, present, STRIP.target_runs, STRIP.target_grain, STRIP)


@triton.jit
def _load_row(
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    RUNS: tl.constexpr,
    GRAIN: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tuple:
    vectors = ()
    for i in tl.static_range(len(RUNS)):
        pointers, mask = run(row, column, columns, RUNS[i], GRAIN, STRIP)
        if pointers.shape[1] == 1:
            vectors += (words.load(pointers, mask, RUNS[i][1] * STRIP.channels),)
        else:
            vectors += ((tl.load(pointers, mask, 0),),)
    return vectors


@triton.jit
def store_target(
    target: tl.tensor, view: tl.tuple, row: tl.tensor, elements: tl.tuple, STRIP: tl.constexpr
) -> None:
    origin, own_rows, row_pitch, column, columns = view
    target += origin + row * row_pitch
    present = tl.where(within(row, own_rows), columns, 0)
    LENGTH: tl.constexpr = STRIP.target_runs[0][1] * STRIP.channels
    for i in tl.static_range(len(STRIP.target_runs)):
        pointers, mask = target_run(target, column, present, i, STRIP)
        if pointers.shape[1] == 1:
            words.store(pointers, elements[i * LENGTH : (i + 1) * LENGTH], mask)
        else:
            tl.store(pointers, _pack(elements, i * LENGTH, LENGTH, 1), mask)


@triton.jit
def widen(vectors: tl.tuple, RUNS: tl.constexpr, STRIP: tl.constexpr) -> tl.tuple:
    """The elements of a loaded row, in float32."""
    elements = ()
    for i in tl.static_range(len(vectors)):
        if vectors[i][0].shape[1] == 1:
            elements += words.widen(vectors[i], RUNS[i][1] * STRIP.channels, STRIP.dtype)
        else:
            elements += _unpack(vectors[i][0].to(tl.float32))
    return elements


@triton.jit
def _unpack(tile: tl.tensor) -> tl.tuple:
    """The columns of a [threads, n] tensor."""
    parts = (tile,)
    for _ in tl.static_range(_log2(tile.shape[1])):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = parts[i].reshape(tile.shape[0], parts[i].shape[1] // 2, 2).split()
            evens += (even,)
            odds += (odd,)
        parts = evens + odds
    return parts


@triton.jit
def _pack(
    columns: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Every STEPth of `columns` from FIRST on, as a [threads, COUNT] tensor."""
    if COUNT == 1:
        return columns[FIRST]
    else:
        evens = _pack(columns, FIRST, COUNT // 2, 2 * STEP)
        odds = _pack(columns, FIRST + STEP, COUNT // 2, 2 * STEP)
        return tl.join(evens, odds).reshape(evens.shape[0], COUNT)


@triton.jit
def repeat(values: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """values * COUNT, which Triton's interpreter cannot do."""
    repeated = ()
    for _ in tl.static_range(COUNT):
        repeated += values
    return repeated


@triton.jit
def repeat_row(row: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """(row,) * COUNT.

    Triton tells a function's instances apart by their flattened arguments, so `repeat` would
    confuse `(row,)` with `row`.
    """
    repeated = ()
    for _ in tl.static_range(COUNT):
        repeated += (row,)
    return repeated


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1
