"""Matrices whose height is no power of 2, as tuples of pieces in descending powers of 2.

The pieces that one thread holds stay with that thread, so cutting and stacking cost nothing.
"""

import triton
import triton.language as tl


@triton.constexpr_function
def count(total: int) -> int:
    """The fewest pieces that make up `total`."""
    return total.bit_count()


@triton.constexpr_function
def start(total: int, at: int) -> int:
    first = 0
    for _ in range(at):
        first += 1 << (total - first).bit_length() - 1
    return first


@triton.constexpr_function
def size(total: int, at: int) -> int:
    return start(total, at + 1) - start(total, at)


@triton.jit
def indexes(TOTAL: tl.constexpr, AT: tl.constexpr) -> tl.tensor:
    return tl.arange(start(TOTAL, AT), start(TOTAL, AT + 1))


@triton.jit
def rows(pieces: tl.tuple, START: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """SIZE is a power of 2 that divides START."""
    HEIGHT: tl.constexpr = pieces[0].shape[0]
    WIDTH: tl.constexpr = pieces[0].shape[1]
    if START >= HEIGHT:
        found = rows(pieces[1:], START - HEIGHT, SIZE)
    elif SIZE == HEIGHT:
        found = pieces[0]
    elif SIZE < HEIGHT:
        found = rows(pieces[0].reshape(2, HEIGHT // 2, WIDTH).permute(1, 2, 0).split(), START, SIZE)
    else:
        found = tl.join(rows(pieces, 0, SIZE // 2), rows(pieces, SIZE // 2, SIZE // 2))
        found = found.permute(2, 0, 1).reshape(SIZE, WIDTH)
    return found


@triton.jit
def stacked(pieces: tl.tuple, TOTAL: tl.constexpr) -> tuple:
    """The same TOTAL rows in the fewest pieces."""
    found = ()  # type: tuple
    for at in tl.static_range(count(TOTAL)):
        found += (rows(pieces, start(TOTAL, at), size(TOTAL, at)),)
    return found


@triton.jit
def copy_of(index: tl.tensor, TOTAL: tl.constexpr, COPIES: tl.constexpr) -> tuple:
    """In COPIES matrices whose pieces are sorted together, a row's matrix and its place there."""
    copy, place = index // size(TOTAL, 0), index % size(TOTAL, 0)
    for at in tl.static_range(1, count(TOTAL)):
        rest = index - COPIES * start(TOTAL, at)
        copy = tl.where(rest < 0, copy, rest // size(TOTAL, at))
        place = tl.where(rest < 0, place, rest % size(TOTAL, at) + start(TOTAL, at))
    return copy, place
