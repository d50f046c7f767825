"""An implicit GEMM whose windows slide down the height or the depth, and load only what is new.

It is for a forward pass, or an input gradient without stride, whose weights fit in shared memory.
Channel counts may be odd and either tensor may have either layout. A block takes a strip of
positions. At each step it loads one slab straight into registers, and there it also keeps either
the window's earlier slabs or the sums of the windows that are still open. Writing the result bounds
it where inputs are few, and the tensor cores elsewhere.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchconv import kernels
from torchconv.kernels import launch
from torchconv.kernels.epilogue import activate
from torchconv.kernels.thin import pieces, slab, window
from torchconv.kernels.thin.arithmetic import rounded
from torchconv.kernels.thin.layer import Layer
from torchconv.kernels.thin.slab import as_words, find, gather, weight_offsets, without_lead
from torchconv.kernels.thin.window import as_matrix
from torchconv.problem import Operand, Problem


@dataclass(frozen=True)
class Tile:
    """A step multiplies `positions` by `depth` inputs with `depth` by `breadth` weights."""

    positions: int
    channels: int
    keeps_sums: bool
    depth: int  # a slab's columns, or without `keeps_sums` a window's
    breadth: int  # the channels, with `keeps_sums` those of every open window
    arranged: bool  # whether the weights come as that matrix
    early: bool  # whether the next slab is asked for before the products, or after

    @staticmethod
    def of(
        shape: slab.Slab, positions: int, channels: int, keeps_sums: bool, arranged: bool, early
    ) -> "Tile":
        depth = shape.columns * (1 if keeps_sums else shape.count)
        breadth = channels * (shape.count if keeps_sums else 1)
        return Tile(positions, channels, keeps_sums, depth, breadth, arranged, early)


@triton.jit
def _weights(
    weight: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Elements of a group of channels' matrix, transposed."""
    if T.keeps_sums:
        ahead, row = pieces.copy_of(row, T.channels, S.count)
        at = S.count - 1 - ahead
    else:
        at, column = pieces.copy_of(column, S.columns, S.count)
    channel = group * T.channels + row
    offset, exists = weight_offsets(at, column, F, S)
    pointer = weight + (channel * F.weight_strides[0] + offset)
    return rounded(tl.load(pointer, exists & (channel < F.wide), 0.0), F.tf32)


@triton.jit
def _arrange(
    weight: tl.tensor, arranged: tl.tensor, F: tl.constexpr, S: tl.constexpr, T: tl.constexpr
) -> None:
    index = tl.program_id(0) * 128 + tl.arange(0, 128)
    row, column = index // T.depth, index % T.depth
    tl.store(arranged + index, _weights(weight, row // T.breadth, row % T.breadth, column, F, S, T))


@triton.jit
def _matrix(
    weight: tl.tensor, group: tl.tensor, F: tl.constexpr, S: tl.constexpr, T: tl.constexpr
) -> tuple:
    found = ()  # type: tuple
    for n in tl.static_range(pieces.count(T.breadth)):
        row = pieces.indexes(T.breadth, n)[:, None]
        for k in tl.static_range(pieces.count(T.depth)):
            column = pieces.indexes(T.depth, k)[None, :]
            if T.arranged:
                found += (tl.load(weight + (group * T.breadth + row) * T.depth + column).T,)
            else:
                found += (_weights(weight, group, row, column, F, S, T).T,)
    return found


@triton.jit
def _with_slabs(kept: tl.tuple, words: tl.tuple, S: tl.constexpr, T: tl.constexpr) -> tuple:
    """The whole window, and the slabs that the next one shares."""
    KEPT: tl.constexpr = S.count - 1
    whole, shared = (), ()  # type: tuple, tuple
    for chunk in tl.static_range(pieces.count(S.columns)):
        oldest = kept[chunk * KEPT]
        if S.lead > 0:
            oldest = without_lead(oldest, chunk, T.positions, S)
        later = kept[chunk * KEPT + 1 : (chunk + 1) * KEPT] + (words[chunk],)
        whole, shared = whole + (oldest,) + later, shared + later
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
        later += (tl.zeros_like(piece),)
    return complete, [each.T for each in pieces.stacked(later, T.breadth)]


@triton.jit
def _multiply(
    inputs: tl.tuple, matrix: tl.tuple, sums: tl.tuple, S: tl.constexpr, T: tl.constexpr
) -> tuple:
    inputs = [as_matrix(each, matrix[0].dtype, T.positions, S) for each in inputs]
    results = ()  # type: tuple
    for n in tl.static_range(pieces.count(T.breadth)):
        result = sums[n]
        for k in tl.static_range(pieces.count(T.depth)):
            result = tl.dot(inputs[k], matrix[n * pieces.count(T.depth) + k], result)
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
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    for part in tl.static_range(len(results)):
        result, target = results[part], place + channels[part] * (1 if F.channels_last else step)
        mask = exists & (channels[part] < F.wide)
        if len(shifts) > 0:
            result += shifts[part]
        if residual is not None:
            result += tl.load(residual + target, mask).to(tl.float32)
        tl.store(wide + target, activate(result, ACTIVATION, SLOPE), mask)


@triton.jit
def _slide(
    thin: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    wide: tl.tensor,
    size: tl.tuple,
    strides: tl.tuple,
    padding: tl.tuple,
    height: tl.tensor,
    planes: tl.tensor,
    width: tl.tensor,
    line: tl.tensor,
    total: tl.tensor,
    span: tl.tensor,
    F: tl.constexpr,
    S: tl.constexpr,
    T: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = T.positions
    GROUPS: tl.constexpr = (F.wide - 1) // T.channels + 1
    KEPT: tl.constexpr = S.count - 1
    group, start = tl.program_id(0) % GROUPS, tl.program_id(0) // GROUPS * span
    matrix = _matrix(weight, group, F, S, T)
    channels, shifts = (), ()  # type: tuple, tuple
    for part in tl.static_range(pieces.count(T.channels)):
        channels += (group * T.channels + pieces.indexes(T.channels, part)[None, :],)
        if bias is not None:
            shifts += (tl.load(bias + channels[part], channels[part] < F.wide).to(tl.float32),)

    # A strip runs on into the next plane and sample, so that no width wastes part of it.
    strips = tl.minimum(tl.cdiv(start + span, height), tl.cdiv(total, BLOCK))
    for strip in range(start // height, strips):
        top = tl.maximum(start - strip * height, 0)
        bottom = tl.minimum(start + span - strip * height, height)
        position = tl.minimum(strip * BLOCK + window.slots(BLOCK), total - 1)
        corner, outside = find(position, planes, width, size, strides, padding, S)

        # The result has `line` positions between one step and the next.
        position = strip * BLOCK + tl.arange(0, BLOCK)[:, None]
        if F.channels_last:
            place, pitch = (
                (position // line * height * line + position % line) * F.wide,
                line * F.wide,
            )
        else:
            lines = planes * width // line
            place = (position // line // lines * F.wide * lines + position // line % lines) * height
            place, pitch = place * line + position % line, line

        words = slab.empty(BLOCK, S)
        sums, kept = (), ()  # type: tuple, tuple
        for n in tl.static_range(pieces.count(T.breadth)):
            sums += (tl.zeros((BLOCK, pieces.size(T.breadth, n)), tl.float32),)
        if not T.keeps_sums:
            for piece in tl.static_range(len(words) * KEPT):
                kept += (words[piece // KEPT],)

        for row in range(top - S.count, bottom):
            at = (row + S.count) * S.stride[0] - padding[0] - S.lead
            end = tl.where(row + 1 < bottom, size[0], 0)
            if T.early:
                loaded = gather(thin, corner, outside, at, end, strides, S)
            inputs = words
            if not T.keeps_sums:
                inputs, kept = _with_slabs(kept, words, S, T)
            if T.early == 2:
                if row >= top:
                    _deliver(
                        _multiply(inputs, matrix, sums, S, T), channels, shifts, residual, wide,
                        place + row * pitch, height * planes * width, position < total,
                        F, ACTIVATION, SLOPE,
                    )  # fmt: skip
            else:
                results = _multiply(inputs, matrix, sums, S, T)
                if T.keeps_sums:
                    results, sums = _advance(results, S, T)
                if not T.early:
                    loaded = gather(thin, corner, outside, at, end, strides, S)
                _deliver(
                    results, channels, shifts, residual, wide,
                    place + row * pitch, height * planes * width, (position < total) & (row >= top),
                    F, ACTIVATION, SLOPE,
                )  # fmt: skip
            words = as_words(loaded, F.tf32, S)


class Tiling(NamedTuple):
    slab: slab.Slab
    tile: Tile
    blocks: int  # for each multiprocessor
    registers: int | None = None
    span: int = 0


def _span(strips: int, height: int, count: int, blocks: int) -> int:
    """How many steps a block takes. It pays for `count` more on entering a strip."""
    even = triton.cdiv(strips * height, blocks)
    whole = (n for n in range(even, even + count + 1) if height % n == 0 or n % height == 0)
    return next(whole, even)


def prepare(layer: Layer, problem: Problem, tiling: Tiling) -> tuple[Callable[..., None], int]:
    """A routine, and the bytes that it allocates."""
    filter, shape, tile, dtype = layer.filter, tiling.slab, tiling.tile, layer.dtype
    size, padding, wide, strides = (
        tuple(values[axis] for axis in shape.axes)
        for values in (layer.thin_size, layer.padding, layer.wide_size, layer.thin_strides[2:])
    )
    strides = tuple(n // shape.loaded for n in (*layer.thin_strides[:2], *strides[:2]))
    total, group = layer.batch * wide[1] * wide[2], tile.channels
    groups = triton.cdiv(filter.wide, group)
    strips = triton.cdiv(total, tile.positions)
    blocks = max(kernels.multiprocessors(layer.device) * tiling.blocks // groups, 1)
    span = tiling.span or _span(strips, wide[0], shape.count, blocks)
    line = wide[2] * (wide[1] if shape.axes[0] == 0 else 1)
    aligned = 1 if filter.channels_last else launch.divisor(wide[2], most=8)
    run = launch.prepare(
        _slide,
        layer.device,
        [groups * triton.cdiv(strips * wide[0], span)],
        {
            "thin": dtype,
            "weight": dtype,
            "bias": problem.bias and problem.bias.dtype,
            "residual": problem.residual and problem.residual.dtype,
            "wide": problem.result.dtype,
        },
        {
            "size": size,
            "strides": strides,
            "padding": padding,
            "height": wide[0],
            "planes": wide[1],
            "width": wide[2],
            "line": line,
            "total": total,
            "span": span,
        },
        {
            "F": filter,
            "S": shape,
            "T": tile,
            "ACTIVATION": problem.activation.name,
            "SLOPE": problem.activation.slope,
        },
        divisors=dict.fromkeys(("width", "line", "total"), aligned),
        warps=window.WARPS,
        stages=1,
        registers=tiling.registers,
    )
    if not tile.arranged:
        return run, 0

    arranged = Operand.packed((groups * group, shape.count * shape.columns), "nchw", dtype)
    tensors, device = {"weight": dtype, "arranged": dtype}, layer.device
    arrange = launch.prepare(
        _arrange, device, [arranged.numel // 128], tensors, {}, {"F": filter, "S": shape, "T": tile}
    )

    def routine(thin: Tensor, weight: Tensor, *others: Tensor | None) -> None:
        columns = arranged.empty(device)
        arrange(weight, columns)
        run(thin, columns, *others)

    return routine, arranged.nbytes
