"""What the kernels of this package share: the epilogue and the widths of a tile."""

import triton
import triton.language as tl

from torchconv.kernels.common.epilogue import activate


@triton.jit
def within(position: tl.tensor, size: tl.tensor) -> tl.tensor:
    """0 <= position < size, in one comparison."""
    return position.to(tl.uint32) < tl.cast(size, tl.uint32)


@triton.jit
def deliver(
    total: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    target: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
) -> None:
    """`bias` holds values, and `residual` is a pointer."""
    if bias is not None:
        total += bias.to(tl.float32)
    if residual is not None:
        total += tl.load(residual + index, mask).to(tl.float32)
    tl.store(target + index, activate(total, ACTIVATION, SLOPE), mask)


def widths(columns: int, most: int) -> tuple[int, int]:
    """A tile's width and its tail's, which may be 0. Each must be a power of two of 16 or more.

    With a tail, widths such as 48, 96 and 192 waste nothing.
    """
    whole = min(max(triton.next_power_of_2(columns), 16), most)
    tail = max(triton.next_power_of_2(max(columns - whole // 2, 1)), 16)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)
