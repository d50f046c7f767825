"""The matrix products on Hopper, in Gluon: one warp loads tiles, and eight multiply them.

Tiles are handed out in waves. Those of a last wave that would leave blocks idle are shared out by
their steps, as in stream-K. A block first adds up its part of a tile that a later block ends, and
leaves that in memory. The tile that it ends itself comes last, when the other parts are there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from torchconv.kernels.common.products import slices
from torchconv.kernels.dense import repair, tiles
from torchconv.kernels.dense.tiles import SHRINK

MOST_SHARERS = gl.constexpr(4)  # blocks for each tile that is shared, on average
REGISTERS = 168  # for each of 12 warps, before those that load hand theirs over
_LOADER_REGISTERS = gl.constexpr(40)
# As if there had been a step 0, whose buffer those that multiply still hold.
_FIRST_STEP = gl.constexpr(1)
_PIECE = gl.constexpr(32)  # columns that go through the epilogue at once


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
    chunks, done = gl.cdiv(inputs, BLOCK_K), _FIRST_STEP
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
    channel = (column + _along(total, 1))[None, :]
    index = (row + _along(total, 0))[:, None] * outputs + channel
    gl.store(products + index, total * SHRINK, channel < outputs)


@gluon.jit
def _pieces(sums: gl.tuple, WIDTH: gl.constexpr) -> tuple:
    pieces = ()  # type: tuple
    for at in gl.static_range(len(sums)):
        pieces += slices(sums[at], 1, WIDTH)
    return pieces


@gluon.jit
def _send(
    sums: gl.tuple, products: tma.tensor_descriptor, corner: gl.tuple, buffers: gl.tuple
) -> None:
    """Starts to store float16 products, through two buffers by turns. The second one goes last."""
    WIDTH: gl.constexpr = buffers[0].shape[1]
    pieces = _pieces(sums, WIDTH)
    for at in gl.static_range(len(pieces)):
        piece, buffer = (pieces[at] * SHRINK).to(gl.float16), buffers[(len(pieces) - at) % 2]
        tma.store_wait(1 if at else 0)
        gl.thread_barrier()
        buffer.store(piece)
        fence_async_shared()
        gl.thread_barrier()
        tma.async_copy_shared_to_global(products, [corner[0], corner[1] + at * WIDTH], buffer)


@gluon.jit
def _begin(
    steps: gl.tensor, done: gl.tensor, buffers: gl.tuple, TAIL: gl.constexpr, SENDS: gl.constexpr
) -> tuple:
    """Sums whose last step is still under way.

    A buffer is released a step late, so that the tensor cores always have work waiting. That of a
    tile's last step is thus ours until the next tile begins, and `_send` may use it.
    """
    left, right, right_tail, full, empty = buffers
    STAGES: gl.constexpr = left.shape[0]
    BLOCK_M: gl.constexpr = left.shape[1]
    BLOCK_N: gl.constexpr = right.shape[1]
    total = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, _sums(BLOCK_N))
    if TAIL:
        tail = gl.zeros([BLOCK_M, TAIL], gl.float32, _sums(TAIL))
    for step in range(_here(done), _here(done + steps)):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        x = left.index(stage)
        begun = warpgroup_mma(x, right.index(stage).permute((1, 0)), total, is_async=True)
        if TAIL:
            too = warpgroup_mma(x, right_tail.index(stage).permute((1, 0)), tail, is_async=True)
            total, tail = warpgroup_mma_wait(2, (begun, too))
        else:
            total = warpgroup_mma_wait(1, (begun,))
        if SENDS:
            tma.store_wait(1)
        gl.thread_barrier()
        mbarrier.arrive(empty.index((step - 1) % STAGES))
    return (total, tail) if TAIL else (total,)


@gluon.jit
def _ended(begun: gl.tuple) -> tuple:
    if len(begun) > 1:
        return warpgroup_mma_wait(0, begun)
    else:
        return (warpgroup_mma_wait(0, begun),)


@gluon.jit
def _here(value: gl.tensor) -> gl.tensor:
    """Keeps the compiler from putting off its computation, or taking it for unused."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def _job(
    turn: gl.tensor,
    sizes: gl.tuple,
    segments: gl.tuple,
    planes: gl.tuple,
    FILTER: gl.constexpr,
    TILE: gl.constexpr,
) -> list:
    """Its steps, its share of a tile and the share that follows, the first block with a part of
    that tile, and where it lies."""
    _, inputs, outputs, _matrices, count = sizes
    tile, start, stop, whole = _work(turn, count)
    _product, row, column, height, _near, taps = tiles.find(
        tile, outputs, segments, planes, FILTER, TILE[0], TILE[1]
    )
    every, left = taps * gl.cdiv(inputs, TILE[2]), _shares(count)[1]
    steps = gl.where(stop > start, every * stop // whole - every * start // whole, 0)
    block = gl.program_id(0)
    earliest = gl.where(start > 0, (block * left - start) // gl.maximum(left, 1), block)
    line = tile // gl.cdiv(outputs, TILE[1])
    job = steps, stop - start, whole - stop, earliest, line, row, column // TILE[1], height
    return [_here(value) for value in job]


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
    _, _inputs, outputs, _matrices, count = sizes
    by_depth, by_height, by_width, size, marks_apart = frame
    left = buffers[0]
    BLOCK_M: gl.constexpr = left.shape[1]
    BLOCK_N: gl.constexpr = buffers[1].shape[1]
    TILE: gl.constexpr = (BLOCK_M, BLOCK_N + TAIL, left.shape[2])
    AREA: gl.constexpr = BLOCK_M * (BLOCK_N + TAIL)
    SENDS: gl.constexpr = marks is None and result.dtype.element_ty == gl.float16
    if SENDS:
        spare = gl.allocate_shared_memory(gl.float16, [BLOCK_M, TILE[2]], left.layout)
        shape = [count // gl.cdiv(outputs, TILE[1]) * BLOCK_M, outputs]
        products = tma.make_tensor_descriptor(result, shape, [outputs, 1], spare.shape, left.layout)
    block, done = gl.program_id(0), _FIRST_STEP
    job = _job(block * 0, sizes, segments, planes, FILTER, TILE)
    for turn in range(count // gl.num_programs(0) + 2):
        steps, share, rest, earliest, line, row, across, height = job
        column = across * TILE[1]
        begun = _begin(steps, done, buffers, TAIL, SENDS)
        # Here the tensor cores are still busy, which hides its divisions.
        job = _job(turn + 1, sizes, segments, planes, FILTER, TILE)
        done += steps
        if (share > 0) & (rest > 0):
            sums = _ended(begun)
            for at in gl.static_range(len(sums)):
                own = partial + block * AREA + at * BLOCK_M * BLOCK_N
                gl.store(own + _as_it_lies(sums[at]), sums[at])
            gl.thread_barrier()
            gl.atomic_xchg(flags + block, 1, sem="release")
        elif share > 0:
            sums = _ended(begun)
            for other in range(_here(earliest), block):
                while gl.atomic_add(flags + other, 0, sem="acquire") == 0:
                    pass
                added = ()  # type: tuple
                for at in gl.static_range(len(sums)):
                    theirs = partial + other * AREA + at * BLOCK_M * BLOCK_N
                    added += (
                        sums[at] + gl.load(theirs + _as_it_lies(sums[at]), cache_modifier=".cg"),
                    )
                sums = added
            if SENDS:
                held = left.index((done - 1) % left.shape[0])
                _send(sums, products, (line * BLOCK_M, column), (held, spare))
            elif marks is None:
                for at in gl.static_range(len(sums)):
                    _keep(sums[at], result, line * BLOCK_M, column + at * BLOCK_N, outputs)
            else:
                pieces = _pieces(sums, _PIECE)
                down = _along(pieces[0], 0)
                places = tiles.places(
                    row + down, down < height, sample_scales, by_depth, by_height, by_width, size
                )
                doubts = gl.zeros_like(down, dtype=gl.float32)
                for at in gl.static_range(len(pieces)):
                    doubts += tiles.deliver(
                        pieces[at],
                        places,
                        column + at * _PIECE + _along(pieces[at], 1),
                        scales,
                        bias,
                        residual,
                        result,
                        outputs,
                        size,
                        PLANAR,
                        EPILOGUE,
                    )
                first, mark = across * marks_apart, repair.counted(doubts)
                repair.mark(marks, first, places[0], places[1], places[2], size, mark)
    if SENDS:
        tma.store_wait(0)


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
    mbarrier.arrive(full.index(0))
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
