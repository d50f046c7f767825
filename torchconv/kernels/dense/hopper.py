"""The matrix products on Hopper, in Gluon: one warp loads tiles, and eight multiply them.

Tiles are handed out in waves. Those of a last wave that would leave blocks idle are shared out by
their steps, as in stream-K. A block first adds up its part of a tile that a later block ends, and
leaves that in memory. The tile that it ends itself comes last, when the other parts are there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from torchconv.kernels.dense import repair, tiles
from torchconv.kernels.dense.tiles import SHRINK

MOST_SHARERS = gl.constexpr(4)  # blocks for each tile that is shared, on average
REGISTERS = 168  # for each of 12 warps, before those that load hand theirs over
_LOADER_REGISTERS = gl.constexpr(40)


@gluon.jit
def _shares(count: gl.tensor) -> tuple:
    """The waves of whole tiles, the tiles that are left, and the blocks that share those."""
    blocks = gl.num_programs(0)
    left = count % blocks
    # Sharing costs about a tenth of a tile.
    sharers = gl.where(left * 8 > blocks * 7, left, gl.minimum(blocks, left * MOST_SHARERS))
    return count // blocks, left, gl.maximum(sharers, 1)


@gluon.jit
def _work(turn: gl.tensor, count: gl.tensor) -> tuple:
    """A tile, and from where to where this block takes it, of `whole`. That may be nothing."""
    block, blocks = gl.program_id(0), gl.num_programs(0)
    waves, left, whole = _shares(count)
    tile, start, stop = (turn - 1) * blocks + block, whole * 0, whole + 0
    if (turn == 0) | (turn > waves):
        first = gl.minimum(block, whole) * left
        last = gl.minimum(block + 1, whole) * left
        shared = gl.where(turn == 0, last, first) // whole
        tile, start = waves * blocks + shared, gl.maximum(first - shared * whole, 0)
        stop = gl.minimum(last - shared * whole, whole)
        stop = gl.where((turn == 0) | (stop == whole), stop, start)
    return tile, start, stop, whole


@gluon.jit
def _load(
    tensors: gl.tuple,
    buffers: gl.tuple,
    sizes: gl.tuple,
    segments: gl.tuple,
    reach: gl.tuple,
    planes: gl.tuple,
    FILTER: gl.constexpr,
    TAIL: gl.constexpr,
) -> None:
    image, filters = tensors
    left, right, right_tail, full, empty = buffers
    rows, inputs, outputs, matrices, count = sizes
    STAGES: gl.constexpr = left.shape[0]
    BLOCK_M: gl.constexpr = left.shape[1]
    BLOCK_K: gl.constexpr = left.shape[2]
    BLOCK_N: gl.constexpr = right.shape[1]
    height = matrices * FILTER[0] * FILTER[1] * FILTER[2] * outputs
    a = tma.make_tensor_descriptor(
        image, [matrices * rows, inputs], [inputs, 1], [BLOCK_M, BLOCK_K], left.layout
    )
    b = tma.make_tensor_descriptor(
        filters, [height, inputs], [inputs, 1], [BLOCK_N, BLOCK_K], left.layout
    )
    if TAIL:
        b_tail = tma.make_tensor_descriptor(
            filters, [height, inputs], [inputs, 1], [TAIL, BLOCK_K], left.layout
        )
    chunks, done = gl.cdiv(inputs, BLOCK_K), 0
    for turn in range(count // gl.num_programs(0) + 2):
        tile, start, stop, whole = _work(turn, count)
        product, row, column, _, near, taps = tiles.find(
            tile, outputs, segments, planes, FILTER, BLOCK_M, BLOCK_N + TAIL
        )
        for step in range(taps * chunks * start // whole, taps * chunks * stop // whole):
            tap, k = near + step // chunks, step % chunks * BLOCK_K
            m, n = tiles.sources(product, row, column, tap, rows, outputs, reach, FILTER)
            stage = done % STAGES
            mbarrier.wait(empty.index(stage), (done // STAGES & 1) ^ 1)
            filled = full.index(stage)
            mbarrier.expect(filled, 2 * (BLOCK_M + BLOCK_N + TAIL) * BLOCK_K)
            tma.async_copy_global_to_shared(a, [m, k], filled, left.index(stage))
            tma.async_copy_global_to_shared(b, [n, k], filled, right.index(stage))
            if TAIL:
                tma.async_copy_global_to_shared(
                    b_tail, [n + BLOCK_N, k], filled, right_tail.index(stage)
                )
            done += 1


@gluon.constexpr_function
def _sums(columns: int) -> object:
    return gl.NVMMADistributedLayout([3, 0], [8, 1], [16, columns, 16])


@gluon.constexpr_function
def _in_vectors(rows: int, columns: int) -> object:
    """Eight columns in each thread, which an exchange within a warp makes of the sums' layout."""
    more = [[0, n] for n in (32, 64) if n < columns] + [[128, 0]] * (rows > 128)
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0], [64, 0]]
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *more]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, columns])


@gluon.jit
def _along(tile: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, tile.shape[AXIS], gl.SliceLayout(1 - AXIS, tile.type.layout))


@gluon.jit
def _as_it_lies(tile: gl.tensor) -> gl.tensor:
    """Indexes for partial sums, which a warp writes and reads in whole lines."""
    row, column = _along(tile, 0)[:, None], _along(tile, 1)[None, :]
    return row * 8 + column // 8 * (8 * tile.shape[0]) + column % 8


@gluon.jit
def _keep(
    total: gl.tensor, products: gl.tensor, row: gl.tensor, column: gl.tensor, outputs: gl.tensor
) -> None:
    tile = (total * SHRINK).to(products.dtype.element_ty)
    if tile.dtype == gl.float16:
        tile = gl.convert_layout(tile, _in_vectors(tile.shape[0], tile.shape[1]))
    channel = (column + _along(tile, 1))[None, :]
    gl.store(
        products + (row + _along(tile, 0))[:, None] * outputs + channel, tile, channel < outputs
    )


@gluon.jit
def _add_up(steps: gl.tensor, done: gl.tensor, buffers: gl.tuple, TAIL: gl.constexpr) -> tuple:
    """A buffer is released a step late, so that the tensor cores always have work waiting."""
    left, right, right_tail, full, empty = buffers
    STAGES: gl.constexpr = left.shape[0]
    BLOCK_M: gl.constexpr = left.shape[1]
    BLOCK_N: gl.constexpr = right.shape[1]
    total = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, _sums(BLOCK_N))
    if TAIL:
        tail = gl.zeros([BLOCK_M, TAIL], gl.float32, _sums(TAIL))
    for step in range(done, done + steps):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        x = left.index(stage)
        begun = warpgroup_mma(x, right.index(stage).permute((1, 0)), total, is_async=True)
        if TAIL:
            too = warpgroup_mma(x, right_tail.index(stage).permute((1, 0)), tail, is_async=True)
            total, tail = warpgroup_mma_wait(2, (begun, too))
        else:
            total = warpgroup_mma_wait(1, (begun,))
        gl.thread_barrier()
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=step > done)
    sums = warpgroup_mma_wait(0, (total, tail)) if TAIL else (warpgroup_mma_wait(0, (total,)),)
    gl.thread_barrier()
    mbarrier.arrive(empty.index((done + steps + STAGES - 1) % STAGES), pred=steps > 0)
    return sums


@gluon.jit
def _compute(
    tensors: gl.tuple,
    scales: gl.tensor,
    sample_scales: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    marks: gl.tensor,
    buffers: gl.tuple,
    sizes: gl.tuple,
    segments: gl.tuple,
    planes: gl.tuple,
    frame: gl.tuple,
    FILTER: gl.constexpr,
    PLANAR: gl.constexpr,
    EPILOGUE: gl.constexpr,
    TAIL: gl.constexpr,
) -> None:
    result, partial, flags = tensors
    _, inputs, outputs, _matrices, count = sizes
    by_depth, by_height, by_width, size, marks_apart = frame
    BLOCK_M: gl.constexpr = buffers[0].shape[1]
    BLOCK_N: gl.constexpr = buffers[1].shape[1]
    AREA: gl.constexpr = BLOCK_M * (BLOCK_N + TAIL)
    block, chunks, done = gl.program_id(0), gl.cdiv(inputs, buffers[0].shape[2]), 0
    across = gl.cdiv(outputs, BLOCK_N + TAIL)
    waves, left, _whole = _shares(count)
    for turn in range(waves + 2):
        tile, start, stop, whole = _work(turn, count)
        if stop > start:
            _product, row, column, height, _near, taps = tiles.find(
                tile, outputs, segments, planes, FILTER, BLOCK_M, BLOCK_N + TAIL
            )
            steps = taps * chunks * stop // whole - taps * chunks * start // whole
            sums = _add_up(steps, done, buffers, TAIL)
            done += steps
            if stop < whole:
                for at in gl.static_range(len(sums)):
                    gl.store(
                        partial + block * AREA + at * BLOCK_M * BLOCK_N + _as_it_lies(sums[at]),
                        sums[at],
                    )
                gl.thread_barrier()
                gl.atomic_xchg(flags + block, 1, sem="release")
            else:
                earliest = gl.where(start > 0, (block * left - start) // gl.maximum(left, 1), block)
                for other in range(earliest, block):
                    while gl.atomic_add(flags + other, 0, sem="acquire") == 0:
                        pass
                    added = ()  # type: tuple
                    for at in gl.static_range(len(sums)):
                        theirs = partial + other * AREA + at * BLOCK_M * BLOCK_N
                        added += (
                            sums[at]
                            + gl.load(theirs + _as_it_lies(sums[at]), cache_modifier=".cg"),
                        )
                    sums = added
                if marks is None:
                    for at in gl.static_range(len(sums)):
                        _keep(
                            sums[at],
                            result,
                            tile // across * BLOCK_M,
                            column + at * BLOCK_N,
                            outputs,
                        )
                else:
                    doubts = gl.zeros_like(_along(sums[0], 0), dtype=gl.float32)
                    for at in gl.static_range(len(sums)):
                        line, channel = (
                            _along(sums[at], 0),
                            column + at * BLOCK_N + _along(sums[at], 1),
                        )
                        own = tiles.places(
                            row + line,
                            line < height,
                            sample_scales,
                            by_depth,
                            by_height,
                            by_width,
                            size,
                        )
                        own_doubts = tiles.deliver(
                            sums[at],
                            own,
                            channel,
                            scales,
                            bias,
                            residual,
                            result,
                            outputs,
                            size,
                            PLANAR,
                            EPILOGUE,
                        )
                        doubts += gl.convert_layout(own_doubts, doubts.type.layout)
                    doubts = gl.convert_layout(doubts, line.type.layout)
                    repair.mark(
                        marks,
                        tile % across * marks_apart,
                        own[0],
                        own[1],
                        own[2],
                        size,
                        repair.counted(doubts),
                    )


@gluon.jit
def multiply(
    image: gl.tensor,
    filters: gl.tensor,
    result: gl.tensor,
    scales: gl.tensor,
    sample_scales: gl.tensor,
    bias: gl.tensor,
    residual: gl.tensor,
    marks: gl.tensor,
    partial: gl.tensor,
    flags: gl.tensor,
    rows: gl.tensor,
    inputs: gl.tensor,
    outputs: gl.tensor,
    matrices: gl.tensor,
    count: gl.tensor,
    segments: gl.tuple,
    reach: gl.tuple,
    planes: gl.tuple,
    by_depth: gl.tuple,
    by_height: gl.tuple,
    by_width: gl.tuple,
    size: gl.tuple,
    marks_apart: gl.tensor,
    FILTER: gl.constexpr,
    PLANAR: gl.constexpr,
    EPILOGUE: gl.constexpr,
    BLOCK_M: gl.constexpr,
    BLOCK_N: gl.constexpr,
    BLOCK_K: gl.constexpr,
    TAIL: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(2 * BLOCK_K, 16)
    left = gl.allocate_shared_memory(gl.float16, [STAGES, BLOCK_M, BLOCK_K], LAYOUT)
    right = gl.allocate_shared_memory(gl.float16, [STAGES, BLOCK_N, BLOCK_K], LAYOUT)
    right_tail = (
        gl.allocate_shared_memory(gl.float16, [STAGES, TAIL, BLOCK_K], LAYOUT) if TAIL else right
    )
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), 1)
    buffers, sizes = (
        (left, right, right_tail, full, empty),
        (rows, inputs, outputs, matrices, count),
    )
    frame = by_depth, by_height, by_width, size, marks_apart
    gl.warp_specialize(
        [
            (
                _compute,
                (
                    (result, partial, flags),
                    scales,
                    sample_scales,
                    bias,
                    residual,
                    marks,
                    buffers,
                    sizes,
                    segments,
                    planes,
                    frame,
                    FILTER,
                    PLANAR,
                    EPILOGUE,
                    TAIL,
                ),
            ),
            (_load, ((image, filters), buffers, sizes, segments, reach, planes, FILTER, TAIL)),
        ],
        [1],
        [_LOADER_REGISTERS],
    )
