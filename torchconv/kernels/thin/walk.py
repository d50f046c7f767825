"""Shares out the wide tensor's tiles among blocks that stay resident and keep their channels.

A tile is a run of one sample's positions. In NCHW, a channel's positions start on a vector's
boundary only if their number allows. Where it doesn't, channels fall into a few classes by how far
past a boundary they start. A block can then take channels of one class, and start its tiles that
much earlier, so that it still moves whole vectors.
"""

from __future__ import annotations

from dataclasses import dataclass

import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common.arithmetic import divide, reciprocal
from torchconv.kernels.common.sizes import cdiv
from torchconv.kernels.thin.layer import Layer


@dataclass(frozen=True)
class Tile:
    positions: int
    channels: int
    classes: int = 1


@dataclass(frozen=True)
class Walk:
    walkers: int  # blocks with the same channels
    blocks: int
    scalars: dict[str, launch.Scalar]
    divisors: dict[str, int]


def classes(layer: Layer) -> int:
    return 1 if layer.filter.channels_last else 8 // launch.divisor(layer.positions, most=8)


def plan(layer: Layer, tile: Tile, blocks: int, consecutive: bool = False) -> Walk:
    """At most `blocks` blocks, which take tiles in turn, or each a `consecutive` run of them."""
    tiles = cdiv(layer.positions + (7 if tile.classes > 1 else 0), tile.positions)
    groups = tile.classes * cdiv(layer.filter.wide, tile.classes * tile.channels)
    total = layer.batch * tiles
    run = cdiv(total, max(blocks // groups, 1))
    walkers = cdiv(total, run)
    scalars: dict[str, launch.Scalar] = {
        "positions": layer.positions,
        "total": total,
        "pitch": run if consecutive else 1,
        "span": run if consecutive else total,
        "step": 1 if consecutive else walkers,
        "tiles": reciprocal(tiles),
    }
    divisor = 1 if layer.filter.channels_last else 8 // classes(layer)
    return Walk(walkers, walkers * groups, scalars, {"positions": divisor})


@triton.jit
def share(block: tl.tensor, F: tl.constexpr, T: tl.constexpr) -> tuple:
    """This block's class, its channels, and its rank among the blocks that have those."""
    GROUPS: tl.constexpr = ((F.wide - 1) // (T.classes * T.channels) + 1) * T.classes
    group = block % GROUPS
    channel = group // T.classes * T.channels + tl.arange(0, T.channels)
    if T.classes > 1:
        channel = channel * T.classes + group % T.classes
    return group % T.classes, channel, block // GROUPS


@triton.jit
def find(
    index: tl.tensor, tiles: tl.tuple, positions: tl.tensor, kind: tl.tensor, T: tl.constexpr
) -> tuple:
    """A tile's sample and first position, for channels of class `kind`. That may be negative."""
    sample, tile = divide(index, tiles)
    first = tile * T.positions
    if T.classes > 1:
        first -= kind * positions % 8
    return sample, first


@triton.jit
def offsets(
    sample: tl.tensor,
    channel: tl.tensor,
    first: tl.tensor,
    along: tl.tensor,
    positions: tl.tensor,
    F: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    if F.channels_last:
        found = (sample * positions + first + along) * F.wide + channel
    else:
        start = (sample * F.wide + channel) * positions + first
        if T.classes > 1:
            start = (start >> 3) * 8  # It is unchanged, but now the compiler knows.
        found = start + along
    return found
