"""The tiles of the matrix products, and of the passes over memory around them."""

from __future__ import annotations

import math
from typing import NamedTuple

from torchconv.jit import versions
from torchconv.jit.target import Target


class Tiling(NamedTuple):
    rows: int
    columns: int
    tail: int = 0  # more columns, since a product's are a power of two
    depth: int = 64
    stages: int = 3
    warps: int = 8
    resident: int = 1  # blocks on a multiprocessor
    # Whether some warps only load. Triton then adds two groups of `warps` that multiply.
    specialised: bool = False
    split: bool = False
    stores_in_bulk: bool = False
    flatten: bool = False
    stagger: int = 0

    @property
    def width(self) -> int:
        return self.columns + self.tail

    def __str__(self) -> str:
        return f"{self.rows}x{self.width}"


def _is_roomy(gpu: Target) -> bool:
    return gpu.shared_bytes >= 220 * 1024


def of_sweeps(gpu: Target, inputs: int, split: bool, stored: bool) -> list[Tiling]:
    """`stored` is whether the products go to memory as they are."""
    small = Tiling(128, 128, warps=4, resident=2)
    is_short = inputs % 64 in range(1, 33) and inputs < 256
    if split:
        found = [Tiling(128, 128, split=True)]
    elif _is_roomy(gpu):
        # Specialised warps gain a tenth. That pass of Triton's can't take the epilogue, and a fault
        # in it could hang the GPU, so it is used only where it has been tested.
        tested = (
            stored
            and not is_short
            and gpu.capability == 90
            and versions.triton().startswith("3.6.")
        )
        large = Tiling(256, 128, warps=4 if tested else 8, specialised=tested, stages=4)
        found = [large._replace(tail=64, stages=3), large, small]
    else:
        found = [small]
    if is_short:
        return [one._replace(depth=32, stages=one.stages + 2 * _is_roomy(gpu)) for one in found]
    return found if _is_roomy(gpu) else [one._replace(depth=32) for one in found]


def of_weight_gradients(gpu: Target, inputs: int, split: bool) -> Tiling:
    if split:
        tiling = Tiling(128, 128, split=True)
    elif _is_roomy(gpu) and -inputs % 256 < 128:
        tiling = Tiling(128, 256, stages=4)
    else:
        tiling = Tiling(128, 128, warps=4, resident=2)
    return tiling if _is_roomy(gpu) else tiling._replace(depth=32)


class Copy(NamedTuple):
    """A block takes `rows`, and walks along them by `channels`."""

    rows: int
    channels: int
    warps: int = 4

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "CHANNELS": self.channels}


def of_copies(channels: int, planar: bool, step: int) -> Copy:
    if planar:
        return Copy(32, 64, warps=8)
    width = max(math.gcd(channels, 128), 32)
    return Copy((1024 if step > 1 else 2048) // width, width)
