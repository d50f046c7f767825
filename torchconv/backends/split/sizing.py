"""Picks the cut that moves the fewest bytes, among those whose pieces are small enough."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator

import torch

from torchconv.backends import rules
from torchconv.backends.split.cuts import BATCH, GROUPS, MOST_PIECES, Cut, extents
from torchconv.problem import Problem

# A GPU idles for some 10 us as one piece drains and the next ramps up, in which it moves this much.
_BYTES_PER_PIECE = 32 << 20
# Cutting the last axis leaves short, misaligned rows, which copy more slowly.
_SHORT_ROWS = 1.25
# Past this many times the fewest pieces that fit, more of them save nothing.
_MOST_SURPLUS = 8
_VECTOR = 8


def footprint(cut: Cut, dtype: torch.dtype) -> int:
    """The scratch memory of a piece, should each of its tensors be copied and cast to `dtype`."""
    total = 4 * cut.result.whole.numel if cut.sums else 0
    for window in cut.windows:
        own = window.whole.dtype
        total += math.prod(window.shape) * (own.itemsize + (dtype.itemsize if dtype != own else 0))
    return total


@functools.lru_cache(maxsize=16)
def within(problem: Problem, dtype: torch.dtype, budget: int) -> Cut | None:
    """Samples stay whole if one fits, as they need no halo and are seldom copied."""
    fewest = footprint(Cut(problem, {}), dtype) / max(budget, 1)
    if fewest > MOST_PIECES:
        return None
    most = min(math.ceil(fewest) * _MOST_SURPLUS, MOST_PIECES)
    for cuts in (_by_batch(problem, most), _within_samples(problem, most)):
        if fitting := [cut for cut in cuts if footprint(cut, dtype) <= budget]:
            return min(fitting, key=_cost)
    return None


def in_place(problem: Problem) -> Cut | None:
    """The fewest pieces that are used where they lie, and that our kernels can index."""
    batch, groups = extents(problem)[:2]
    sizes = [{BATCH: size} for size in _divisors(batch, MOST_PIECES)]
    sizes += [{BATCH: 1, GROUPS: size} for size in _divisors(groups, MOST_PIECES // batch)]
    for cut in (Cut(problem, size) for size in sizes):
        small = all(math.prod(window.shape) <= rules.MOST_ELEMENTS for window in cut.windows)
        if cut.count > 1 and small and is_in_place(cut):
            return cut
    return None


def is_in_place(cut: Cut) -> bool:
    """Whether nothing is copied but the likes of a bias or a group's weight."""
    return _copied_bytes(cut) < 0.01 * footprint(cut, cut.problem.dtype)


def _copied_bytes(cut: Cut) -> float:
    """For the average piece."""
    return sum(
        math.prod(window.shape) * window.whole.dtype.itemsize * window.copied_share(cut.counts)
        for window in cut.windows
    )


def _cost(cut: Cut) -> float:
    rank = cut.geometry.rank
    copies = 2 * _copied_bytes(cut) * (_SHORT_ROWS if rank > 1 and rank + 1 in cut.sizes else 1)
    return cut.count * (footprint(cut, cut.problem.dtype) + copies + _BYTES_PER_PIECE)


def _by_batch(problem: Problem, most: int) -> Iterator[Cut]:
    batch = extents(problem)[BATCH]
    sizes = dict.fromkeys(-(-batch // count) for count in range(2, min(batch, most) + 1))
    return (Cut(problem, {BATCH: size}) for size in sizes)


def _within_samples(problem: Problem, most: int) -> Iterator[Cut]:
    batch, *lengths = extents(problem)
    most = min(max(most // batch, _MOST_SURPLUS), MOST_PIECES // batch)
    choices = [_divisors(lengths[0], most), *(_halvings(n, most) for n in lengths[1:])]
    for sizes in itertools.product(*choices):
        if 1 < math.prod(-(-n // size) for n, size in zip(lengths, sizes, strict=True)) <= most:
            yield Cut(problem, dict(enumerate((1, *sizes))))


def _divisors(length: int, most: int) -> list[int]:
    """The sizes of up to `most` equal parts, largest first."""
    return [length // count for count in range(1, min(length, most) + 1) if length % count == 0]


def _halvings(length: int, most: int) -> list[int]:
    """Long ones are rounded up to whole vectors, so that every piece starts aligned."""
    sizes = (-(-length // 2**times) for times in range(most.bit_length()))
    return list(dict.fromkeys(n + -n % _VECTOR if n >= 32 * _VECTOR else n for n in sizes))
