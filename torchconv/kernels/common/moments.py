"""An epilogue's share of a norm's statistics.

The *partials* hold four floats for each sample, channel and run, in that order: a count, a mean, a
variance and one that is unused. A *run* is any set of positions, and may be empty. All sums are of
differences from a mean, so a large one costs no precision.
"""

import triton
import triton.language as tl


@triton.jit
def add(moments: tl.tuple, x: tl.tensor, exists: tl.tensor) -> tl.tuple:
    """One step of Welford's method for each element, on its count, mean and sum of squares."""
    counts, means, squares = moments
    counts += exists.to(tl.float32)
    share = 1.0 / tl.maximum(counts, 1.0)
    difference = tl.where(exists, x.to(tl.float32) - means, 0.0)
    return counts, means + difference * share, squares + difference * (1.0 - share) * difference


@triton.jit
def of_steps(moments: tl.tuple, partials: tl.tensor, mask: tl.tensor) -> None:
    """Makes a run of each column of what `add` has gathered. `partials` points to those."""
    counts, means, squares = moments
    count = tl.sum(counts, 0)
    rough = tl.sum(counts * means, 0) / tl.maximum(count, 1.0)
    between = tl.where(counts > 0, means - rough[None, :], 0.0)
    _store(count, rough, counts * between, squares + counts * between * between, partials, mask)


@triton.jit
def of_tile(
    x: tl.tensor, exists: tl.tensor, count: tl.tensor, partials: tl.tensor, mask: tl.tensor
) -> None:
    """The same for one tile, which holds 0 where nothing `exists`. Each column has a `count`."""
    x = x.to(tl.float32)
    rough = tl.sum(x, 0) / tl.maximum(count, 1.0)
    between = tl.where(exists, x - rough[None, :], 0.0)
    _store(count, rough, between, between * between, partials, mask)


@triton.jit
def _store(
    count: tl.tensor, rough: tl.tensor, differences: tl.tensor, squares: tl.tensor,
    partials: tl.tensor, mask: tl.tensor,
) -> None:  # fmt: skip
    """The differences from a rough mean take back its rounding."""
    share = 1.0 / tl.maximum(count, 1.0)
    rest = tl.sum(differences, 0) * share
    tl.store(partials, count, mask)
    tl.store(partials + 1, rough + rest, mask)
    tl.store(partials + 2, tl.sum(squares, 0) * share - rest * rest, mask)
