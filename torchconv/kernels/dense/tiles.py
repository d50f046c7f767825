"""What the two kernels for the matrix products share: where a tile lies, and its epilogue."""

import triton
import triton.language as tl

from torchconv.kernels.dense import repair
from torchconv.kernels.dense.rows import locate, offset_of, position, write
from torchconv.kernels.dense.scales import inverse

# Below this, what its factors lost to underflow outweighs what they lost to rounding.
LEAST_SUM = tl.constexpr(4.0)
# Brings a sum back into float16's range.
SHRINK = tl.constexpr(2.0**-18)


@triton.jit
def find(
    tile: tl.tensor,
    outputs: tl.tensor,
    segments: tl.tuple,
    planes: tl.tuple,
    FILTER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple:
    """Its product, its first row and column, how many of its rows hold results, and its taps."""
    count, length, apart = segments
    down, across = tl.cdiv(length, BLOCK_M), tl.cdiv(outputs, WIDTH)
    line = tile // across
    first, segment, product = line % down * BLOCK_M, line // down % count, line // down // count
    near, far = 0, FILTER[0]
    if FILTER[0] > 1:
        # The taps that meet nothing but planes of padding are left out, as for a first frame.
        plane, before, depth, dilation = planes
        nearest, farthest = first // plane, (tl.minimum(first + BLOCK_M, length) - 1) // plane
        near = tl.minimum(tl.cdiv(tl.maximum(before - farthest, 0), dilation), FILTER[0])
        far = tl.minimum(tl.cdiv(tl.maximum(before + depth - nearest, 0), dilation), FILTER[0])
    layer = FILTER[1] * FILTER[2]
    taps = near * layer, tl.maximum(far - near, 0) * layer
    return product, segment * apart + first, tile % across * WIDTH, length - first, taps[0], taps[1]


@triton.jit
def sources(
    product: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    tap: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    reach: tl.tuple,
    FILTER: tl.constexpr,
) -> tuple:
    """The rows of the image's copy and of the weight's at which a tile's tap starts."""
    taps = FILTER[0] * FILTER[1] * FILTER[2]
    return product * rows + row + offset_of(tap, reach, FILTER), (
        product * taps + tap
    ) * outputs + column


@triton.jit
def places(
    row: tl.tensor,
    counts: tl.tensor,
    sample_scales: tl.tensor,
    by_depth: tl.tuple,
    by_height: tl.tuple,
    by_width: tl.tuple,
    size: tl.tuple,
) -> tuple:
    """Each row's sample, position, whether it has a result, and what undoes its scale."""
    sample, d, h, w = locate(row, by_depth, by_height, by_width)
    place, inside = position(d, h, w, size)
    inside &= counts
    return sample, place, inside, inverse(tl.load(sample_scales + sample, inside, 1.0))


@triton.jit
def deliver(
    total: tl.tensor,
    rows: tl.tuple,
    channel: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    outputs: tl.tensor,
    size: tl.tuple,
    PLANAR: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> tl.tensor:
    """`rows` are from `places`. Returns each one's doubts."""
    sample, place, inside, unscale = rows
    counts = tl.load(scales + outputs + channel, channel < outputs, 0.0) != 0
    doubts = tl.sum(repair.doubts(total, LEAST_SUM, counts[None, :]), 1)
    scale = tl.load(scales + channel, channel < outputs, 1.0)
    value = total * inverse(scale)[None, :] * unscale[:, None]
    write(
        value,
        bias,
        residual,
        result,
        sample,
        place,
        inside,
        channel,
        outputs,
        size,
        PLANAR,
        EPILOGUE,
    )
    whole = repair.is_half(doubts, tl.sum(counts.to(tl.float32), 0))
    return tl.where(whole, repair.ENOUGH, doubts)
