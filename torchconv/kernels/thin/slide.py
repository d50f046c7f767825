"""An implicit GEMM whose windows slide down the height or the depth, and load only what is new.

It is for a forward pass, or an input gradient without stride, whose weights fit in shared memory.
Channel counts may be odd and either tensor may have either layout. A block takes a strip of
positions. At each step it loads one slab straight into registers, and there it also keeps either
the window's earlier slabs or the sums of the windows that are still open. Few blocks fit on a
multiprocessor, so the latency of loads bounds it, before memory bandwidth or the tensor cores.

With kept sums, and a stride that doesn't divide the filter, the rows just above a window meet zero
weights. A NaN or an infinity there reaches that window too.

A kernel that measures its result ends its strips with each sample. What one block takes of a strip
is a run, whose moments stay in registers until its end.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from torchconv import kernels
from torchconv.jit import launch
from torchconv.kernels.common import moments, routines
from torchconv.kernels.common.epilogue import deliver
from torchconv.kernels.common.pipeline import prefetch
from torchconv.kernels.common.products import operand, product, rounded
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.thin import pieces, slab, window
from torchconv.kernels.thin.layer import Layer
from torchconv.kernels.thin.slab import Slab
from torchconv.kernels.thin.window import as_matrix
from torchconv.problem import Operand, Problem, Routine

_LANES = tl.constexpr(32)  # threads that hold different positions of one channel


@dataclass(frozen=True)
class Tile:
    """A step multiplies `positions` by `depth` inputs with `depth` by `breadth` weights."""

    slab: Slab
    positions: int
    channels: int
    keeps_sums: bool
    arranged: bool  # whether a pass beforehand makes that matrix of the weights

    @property
    def depth(self) -> int:
        return self.slab.columns * (1 if self.keeps_sums else self.slab.count)

    @property
    def breadth(self) -> int:
        return self.channels * (self.slab.count if self.keeps_sums else 1)


@triton.jit
def _weights(
    weight: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Elements of a group of channels' matrix, transposed."""
    if T.keeps_sums:
        ahead, row = pieces.copy_of(row, T.channels, S.count)
        at = S.count - 1 - ahead
    else:
        at, column = pieces.copy_of(column, S.columns, S.count)
    channel = group * T.channels + row
    offset, exists = slab.weight_offsets(at, column, F, S)
    pointer = weight + (channel * F.weight_strides[0] + offset)
    return rounded(tl.load(pointer, exists & (channel < F.wide), 0.0), FORM)


@triton.jit
def _arrange(
    weight: tl.tensor,
    arranged: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    row, column = index // T.depth, index % T.depth
    tl.store(
        arranged + index, _weights(weight, row // T.breadth, row % T.breadth, column, F, S, T, FORM)
    )


@triton.jit
def _matrix(
    weight: tl.tensor,
    group: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
    FORM: tl.constexpr,
) -> tuple:
    found = ()  # type: tuple
    for n in tl.static_range(pieces.count(T.breadth)):
        row = pieces.indexes(T.breadth, n)[:, None]
        for k in tl.static_range(pieces.count(T.depth)):
            column = pieces.indexes(T.depth, k)[None, :]
            if T.arranged:
                values = tl.load(weight + (group * T.breadth + row) * T.depth + column)
            else:
                values = _weights(weight, group, row, column, F, S, T, FORM)
            found += (operand(values.T, FORM),)
    return found


@triton.jit
def _with_slabs(kept: tl.tuple, words: tl.tuple, S: tl.constexpr, T: tl.constexpr) -> tuple:
    """The whole window, and the slabs that the next one shares."""
    KEPT: tl.constexpr = S.count - 1
    whole, shared = (), ()  # type: tuple, tuple
    for chunk in tl.static_range(pieces.count(S.columns)):
        oldest = kept[chunk * KEPT]
        if S.lead > 0:
            oldest = slab.without_lead(oldest, chunk, T.positions, S)
        later = kept[chunk * KEPT + 1 : (chunk + 1) * KEPT]
        later += (words[chunk],)
        whole += (oldest,)
        whole += later
        shared += later
    return pieces.stacked(whole, T.depth * T.positions // S.vector), shared


@triton.jit
def _advance(sums: tl.tuple, S: tl.constexpr, T: tl.constexpr) -> tuple:
    """The window that is complete, and the others with a new one behind them."""
    sums = [each.T for each in sums]
    complete, later = (), ()  # type: tuple, tuple
    for part in tl.static_range(pieces.count(T.channels)):
        for at in tl.static_range(tl.constexpr(S.count)):
            piece = pieces.rows(
                sums,
                S.count * pieces.start(T.channels, part) + at * pieces.size(T.channels, part),
                pieces.size(T.channels, part),
            )
            if at == 0:
                complete += (piece.T,)
            else:
                later += (piece,)
        later += (tl.full(piece.shape, 0, tl.float32),)
    return complete, [each.T for each in pieces.stacked(later, T.breadth)]


@triton.jit
def _multiply(
    inputs: tl.tuple, matrix: tl.tuple, sums: tl.tuple, S: tl.constexpr, T: tl.constexpr
) -> tuple:
    inputs = [as_matrix(each, matrix[0][0].dtype, T.positions, S) for each in inputs]
    results = ()  # type: tuple
    for n in tl.static_range(pieces.count(T.breadth)):
        result = sums[n]
        for k in tl.static_range(pieces.count(T.depth)):
            result = product(inputs[k], matrix[n * pieces.count(T.depth) + k], result)
        results += (result,)
    return results


@triton.jit
def _deliver(
    results: tl.tuple,
    channels: tl.tuple,
    shifts: tl.tuple,
    residual: tl.tensor,
    wide: tl.tensor,
    place: tl.tensor,
    step: tl.tensor,
    exists: tl.tensor,
    F: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tuple:
    stored = ()  # type: tuple
    for part in tl.static_range(len(results)):
        index = place + channels[part] * (1 if F.channels_last else step)
        mask, bias = exists & (channels[part] < F.wide), shifts[part] if len(shifts) > 0 else None
        stored += (deliver(results[part], bias, residual, wide, index, mask, EPILOGUE),)
    return stored


@triton.jit
def _accumulate(running: tl.tuple, stored: tl.tuple, count: tl.tensor) -> tuple:
    """Adds the first `count` positions. Those that one thread holds share their moments."""
    BLOCK: tl.constexpr = stored[0].shape[0]
    updated = ()  # type: tuple
    for part in tl.static_range(len(stored)):
        found, x = running[part], stored[part]
        x = x.reshape(BLOCK // 16, 2, 8, x.shape[1]).permute(1, 0, 2, 3).reshape(x.shape)
        for start in tl.static_range(0, BLOCK, _LANES):
            row = start + tl.arange(0, _LANES)[:, None]
            position = row % (BLOCK // 2) // 8 * 16 + row // (BLOCK // 2) * 8 + row % 8
            found = moments.add(found, pieces.rows((x,), start, _LANES), position < count)
        updated += (found,)
    return updated


@triton.jit
def _slide(
    thin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    wide: tl.tensor,
    partials: tl.tensor,
    numel: tl.tensor,
    size: tl.tuple,
    strides: tl.tuple,
    padding: tl.tuple,
    height: tl.tensor,
    planes: tl.tensor,
    width: tl.tensor,
    line: tl.tensor,
    total: tl.tensor,
    span: tl.tensor,
    period: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
    FORM: tl.constexpr,
    AHEAD: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = T.positions
    GROUPS: tl.constexpr = (F.wide - 1) // T.channels + 1
    KEPT: tl.constexpr = S.count - 1
    geometry = (size, strides, padding, planes, width)
    group, start = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS * span
    matrix = _matrix(weight, group, F, S, T, FORM)
    channels, shifts = (), ()  # type: tuple, tuple
    for part in tl.static_range(pieces.count(T.channels)):
        channels += (group * T.channels + pieces.indexes(T.channels, part)[None, :],)
        if bias is not None:
            shifts += (tl.load(bias + channels[part], channels[part] < F.wide).to(tl.float32),)

    # A strip runs on into the next plane and sample, so that no width wastes part of it.
    reached, last = (start + span - 1) // period, (total - 1) // BLOCK
    if partials is not None:
        across = tl.cdiv(planes * width, BLOCK)
        last = total // (planes * width) * across - 1
    strips = tl.minimum(reached, last) + 1
    for strip in range(start // period, strips):
        top = tl.maximum(start - strip * period, 0)
        bottom = tl.minimum(start + span - strip * period, height)
        first, end, running = strip * BLOCK, total, ()  # type: tl.tensor, tl.tensor, tuple
        if partials is not None:
            sample = strip // across
            first = sample * planes * width + strip % across * BLOCK
            end = (sample + 1) * planes * width
            for part in tl.static_range(len(channels)):
                zeros = tl.full((_LANES, channels[part].shape[1]), 0, tl.float32)
                running += ((tl.full((_LANES, 1), 0, tl.float32), zeros, zeros),)
        found = slab.find(tl.minimum(first + window.slots(BLOCK), end - 1), geometry, S)
        if AHEAD > 0:
            samples = slab.samples(first, end, geometry, BLOCK, S)

        # The result has `line` positions between one step and the next.
        position = first + tl.arange(0, BLOCK)[:, None]
        if F.channels_last:
            place = (position // line * height * line + position % line) * F.wide
        else:
            lines = planes * width // line
            place = (position // line // lines * F.wide * lines + position // line % lines) * height
            place = place * line + position % line
        pitch = line * (F.wide if F.channels_last else 1)

        words = slab.zeros(BLOCK, S)
        sums, kept = (), ()  # type: tuple, tuple
        for n in tl.static_range(pieces.count(T.breadth)):
            sums += (tl.full((BLOCK, pieces.size(T.breadth, n)), 0, tl.float32),)
        if not T.keeps_sums:
            for piece in tl.static_range(len(words) * KEPT):
                kept += (words[piece // KEPT],)

        for row in range(top - S.count, bottom):
            at = (row + S.count) * S.stride[0] - padding[0] - S.lead
            loaded = slab.gather(
                thin, found, at, tl.where(row + 1 < bottom, size[0], 0), strides, S
            )
            if AHEAD > 0:
                later = at + tl.minimum(AHEAD, bottom - row - 2) * S.stride[0]
                index = samples + later * strides[2] * S.loaded
                prefetch(thin + tl.maximum(tl.minimum(index, numel - 1), 0))
            inputs = words
            if not T.keeps_sums:
                inputs, kept = _with_slabs(kept, words, S, T)
            # The branch also keeps the assembler from putting off the loads until they are needed.
            if row >= top - KEPT * T.keeps_sums:
                results = _multiply(inputs, matrix, sums, S, T)
                if T.keeps_sums:
                    results, sums = _advance(results, S, T)
                stored = _deliver(
                    results, channels, shifts, residual, wide,
                    place + row * pitch, height * planes * width, (position < end) & (row >= top),
                    F, EPILOGUE,
                )  # fmt: skip
                if partials is not None:
                    running = _accumulate(running, stored, tl.where(row >= top, end - first, 0))
            words = slab.as_words(loaded, BLOCK, FORM, S)

        if partials is not None:
            # A strip has room for one block more than the fewest that can share it.
            room, turn = tl.cdiv(period, span) + 1, start // span - strip * period // span
            for part in tl.static_range(len(channels)):
                channel = group * T.channels + pieces.indexes(T.channels, part)
                run = ((sample * F.wide + channel) * across + strip % across) * room + turn
                moments.of_steps(running[part], partials + run * 4, channel < F.wide)
                is_spare = (channel < F.wide) & (bottom == height) & (turn + 1 < room)
                for field in tl.static_range(3):
                    tl.store(partials + (run + 1) * 4 + field, 0.0, is_spare)


class Tiling(NamedTuple):
    tile: Tile
    blocks: int  # for each multiprocessor
    ahead: int  # steps by which a prefetch into L2 leads


def _share(strips: int, height: int, blocks: int, slack: float) -> tuple[int, int]:
    """How many steps each block takes, and how many a strip counts as.

    Memory is faster when neighbouring strips keep abreast, but blocks may then be left idle.
    """
    even = cdiv(strips * height, blocks)
    if strips > blocks:
        span, period = cdiv(strips, blocks) * height, height
    else:
        span = cdiv(height, blocks // strips)
        period = cdiv(height, span) * span
    return (span, period) if span <= slack * even + 1 else (even, height)


def prepare(
    layer: Layer, problem: Problem, tiling: Tiling, measures: bool = False
) -> tuple[Routine, int, int]:
    """A routine, the bytes that it allocates, and its runs. One that `measures` writes NHWC."""
    filter, tile, shape, dtype = layer.filter, tiling.tile, tiling.tile.slab, layer.dtype
    size, padding, (height, planes, width), strides = (
        tuple(values[axis] for axis in shape.axes)
        for values in (layer.thin_size, layer.padding, layer.wide_size, layer.thin_strides[2:])
    )
    total, groups = layer.batch * planes * width, cdiv(filter.wide, tile.channels)
    across = cdiv(planes * width, tile.positions) if measures else 0
    strips = layer.batch * across if measures else cdiv(total, tile.positions)
    blocks = max(layer.gpu.multiprocessors * tiling.blocks // groups, 1)
    # In NCHW, neighbours also share the cache lines that they write.
    span, period = _share(strips, height, blocks, 1.25 if filter.channels_last else 2)
    aligned = 1 if filter.channels_last else launch.divisor(width, most=8)
    constants = {"F": filter, "S": shape, "T": tile, "FORM": layer.form}
    routine = routines.prepare(
        _slide,
        problem,
        [groups * cdiv(strips * period, span)],
        {
            "numel": problem.source.numel,
            "size": size,
            "strides": tuple(n // shape.loaded for n in (*layer.thin_strides[:2], *strides[:2])),
            "padding": padding,
            "height": height,
            "planes": planes,
            "width": width,
            "line": width * (planes if shape.axes[0] == 0 else 1),
            "total": total,
            "span": span,
            "period": period,
        },
        {**constants, "AHEAD": 0 if kernels.interpreted() else tiling.ahead},
        measures=measures,
        divisors=dict.fromkeys(("width", "line", "total"), aligned),
        warps=window.WARPS,
        stages=1,
        registers=min(512 // tiling.blocks // 8 * 8, 255),
    )
    runs = across * (cdiv(period, span) + 1) if measures else 0
    if not tile.arranged:
        return routine, 0, runs

    arranged = Operand.packed((groups * tile.breadth, tile.depth), "nchw", dtype)
    tensors, device = {"weight": dtype, "arranged": dtype}, layer.device
    arrange = launch.prepare(_arrange, device, [arranged.numel // 256], tensors, {}, constants)
    return routines.on_copy(routine, "weight", arrange, arranged, device), arranged.nbytes, runs
