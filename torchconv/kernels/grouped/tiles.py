"""The widths of a tile."""

from torchconv.kernels.common.sizes import next_power_of_2


def widths(columns: int, most: int) -> tuple[int, int]:
    """A tile's width and its tail's, which may be 0. Each must be a power of two of 16 or more.

    With a tail, widths such as 48, 96 and 192 waste nothing.
    """
    whole = min(max(next_power_of_2(columns), 16), most)
    tail = max(next_power_of_2(max(columns - whole // 2, 1)), 16)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)
