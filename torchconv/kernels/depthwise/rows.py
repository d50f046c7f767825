"""Finds a block's strips (see strips.py) and moves their rows between memory and registers.

Triton cannot shift a tensor within registers, so a thread's row is a tuple of [threads, 1] tensors,
one for each element, and shifting is indexing the tuple. A column's channels are neighbours in it.
"""

# Tuples grow as loops unroll, and Triton takes an annotated variable for a constant.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl


@triton.jit
def locate(
    counts: tl.tuple,
    source_sizes: tl.tuple,
    source_pitches: tl.tuple,
    target_sizes: tl.tuple,
    target_pitches: tl.tuple,
    STRIP: tl.constexpr,
) -> tl.tuple:
    """Each strip's channel, and its views of the source and of the target.

    Consecutive strips take `neighbours` positions of one channel, then those of the next. Strips
    beyond the last position see no rows.
    """
    neighbours, positions, channels, tiles, segments, segment = counts
    strip = tl.program_id(0) * STRIP.per_block + tl.arange(0, STRIP.per_block)[:, None]
    if STRIP.channels_last:
        position, channel = _divmod(strip, channels)
    else:
        group, neighbour = _divmod(strip, neighbours)
        part, channel = _divmod(group, channels)
        position = part * neighbours + neighbour
    live = position < positions
    line, tile = _divmod(position, tiles)
    plane, nth = _divmod(line, segments)
    batch, depth = _divmod(plane, target_sizes[0])

    column = tile * STRIP.source_columns
    offset = _origin(source_pitches, batch, channel, column, STRIP)
    planes = _planes(offset, live, depth, source_sizes, source_pitches[2], STRIP)
    row = nth * segment * STRIP.source_rows + STRIP.first_row
    of_source = (planes, row, source_pitches[3], column, source_sizes[2])

    column = tile * STRIP.target_columns
    row = nth * segment * STRIP.target_rows
    offset = _origin(target_pitches, batch, channel, column, STRIP)
    offset += depth * target_pitches[2] + row * target_pitches[3]
    own_rows = tl.where(live, tl.minimum(target_sizes[1] - row, segment * STRIP.target_rows), 0)
    return channel, of_source, (offset, own_rows, target_pitches[3], column, target_sizes[2])


@triton.jit
def _divmod(n: tl.tensor, d: tl.tensor) -> tl.tuple:
    quotient = (n.to(tl.uint32) // d.to(tl.uint32)).to(tl.int32)
    return quotient, n - quotient * d


@triton.jit
def _origin(
    pitches: tl.tuple, batch: tl.tensor, channel: tl.tensor, column: tl.tensor, STRIP: tl.constexpr
) -> tl.tensor:
    """A strip's offset in the first row of the first plane."""
    return batch * pitches[0] + channel * pitches[1] + column * STRIP.column_pitch


@triton.jit
def _planes(
    offset: tl.tensor,
    live: tl.tensor,
    depth: tl.tensor,
    sizes: tl.tuple,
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
        rows = tl.where(inside & below(plane, sizes[0]), sizes[1], 0)
        planes += ((offset + plane * pitch, rows),)
    return planes


@triton.jit
def below(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= index < size, in one comparison."""
    return tl.cast(index, tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def run(
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    RUN: tl.constexpr,
    GRAIN: tl.constexpr,
    STRIP: tl.constexpr,
    IN_WORDS: tl.constexpr = False,
) -> tl.tuple:
    """The pointers and mask of one vector of a row. A row that is absent has no `columns`."""
    FIRST: tl.constexpr = RUN[0]
    LENGTH: tl.constexpr = RUN[1]
    row += FIRST * STRIP.column_pitch
    if LENGTH <= GRAIN:
        mask = below(column + FIRST // GRAIN * GRAIN, columns)
        return vector(row, LENGTH * STRIP.channels, IN_WORDS), mask
    else:
        column += FIRST + tl.arange(0, LENGTH)[None, :] // GRAIN * GRAIN
        return vector(row, LENGTH, False), below(tl.max_constancy(column, (1, GRAIN)), columns)


@triton.jit
def target_run(
    row: tl.tensor, column: tl.tensor, columns: tl.tensor, NTH: tl.constexpr, STRIP: tl.constexpr
) -> tl.tuple:
    return run(row, column, columns, STRIP.target_runs[NTH], STRIP.target_grain, STRIP)


@triton.jit
def vector(start: tl.tensor, LENGTH: tl.constexpr, IN_WORDS: tl.constexpr) -> tl.tensor:
    """Pointers to LENGTH elements, or to the 32-bit words that hold them in pairs.

    The compiler takes pairs apart to carry them round a loop, and so waits for their load.
    """
    if LENGTH == 1:
        return start
    elif IN_WORDS and start.dtype.element_ty.primitive_bitwidth == 16:
        return vector(start.to(tl.pointer_type(tl.int32)), LENGTH // 2, False)
    else:
        return start + tl.arange(0, LENGTH)[None, :]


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
            present = tl.where((step < end_step) & below(row, planes[tap][1]), columns, 0)
            rows += (
                load_row(pointers, column, present, STRIP.source_runs, STRIP.source_grain, STRIP),
            )
    return rows


@triton.jit
def load_target(target: tl.tensor, view: tl.tuple, row: tl.tensor, STRIP: tl.constexpr) -> tl.tuple:
    origin, own_rows, row_pitch, column, columns = view
    pointers = target + (origin + row * row_pitch)
    present = tl.where(below(row, own_rows), columns, 0)
    return load_row(pointers, column, present, STRIP.target_runs, STRIP.target_grain, STRIP)


@triton.jit
def load_row(
    row: tl.tensor,
    column: tl.tensor,
    columns: tl.tensor,
    RUNS: tl.constexpr,
    GRAIN: tl.constexpr,
    STRIP: tl.constexpr,
) -> tl.tuple:
    vectors = ()
    for i in tl.static_range(len(RUNS)):
        pointers, mask = run(row, column, columns, RUNS[i], GRAIN, STRIP, not STRIP.stacked)
        vectors += (tl.load(pointers, mask, 0),)
    return vectors


@triton.jit
def widen(vectors: tl.tuple, STRIP: tl.constexpr) -> tl.tuple:
    """The elements of loaded vectors, in float32."""
    elements = ()
    for i in tl.static_range(len(vectors)):
        parts = unpack(vectors[i])
        for j in tl.static_range(len(parts)):
            if parts[j].dtype == tl.int32:
                elements += _halves(parts[j], STRIP)
            else:
                elements += (parts[j].to(tl.float32),)
    return elements


@triton.jit
def _halves(word: tl.tensor, STRIP: tl.constexpr) -> tl.tuple:
    if STRIP.bfloat16:
        low, high = word << 16, word & -0x10000
        return low.to(tl.float32, bitcast=True), high.to(tl.float32, bitcast=True)
    else:
        low = word.to(tl.int16).to(tl.float16, bitcast=True)
        high = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True)
        return low.to(tl.float32), high.to(tl.float32)


@triton.jit
def unpack(tile: tl.tensor) -> tl.tuple:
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
def pack(
    columns: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Every STEPth of `columns` from FIRST on, as a [threads, COUNT] tensor."""
    if COUNT == 1:
        return columns[FIRST]
    else:
        evens = pack(columns, FIRST, COUNT // 2, 2 * STEP)
        odds = pack(columns, FIRST + STEP, COUNT // 2, 2 * STEP)
        return tl.join(evens, odds).reshape(evens.shape[0], COUNT)


@triton.jit
def repeat(values: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    """values * COUNT, which Triton's interpreter cannot do."""
    repeated = ()
    for _ in tl.static_range(COUNT):
        repeated += values
    return repeated


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1
