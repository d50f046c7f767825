"""The tiles of the matrix products, and of the passes over memory around them."""

from __future__ import annotations

import math
from typing import NamedTuple

from torchconv.jit import interpreted, versions
from torchconv.jit.target import Target
from torchconv.kernels.dense.winograd import Steps


class Tiling(NamedTuple):
    rows: int
    columns: int
    tail: int = 0  # more columns, since a product's are a power of two
    depth: int = 64
    stages: int = 3
    warps: int = 8
    resident: int = 1  # blocks on a multiprocessor
    specialised: bool = False  # whether it is for `hopper`, as one with a tail is
    split: bool = False

    @property
    def width(self) -> int:
        return self.columns + self.tail

    def __str__(self) -> str:
        return f"{self.rows}x{self.width}"


def _is_roomy(gpu: Target) -> bool:
    return gpu.shared_bytes >= 220 * 1024


def of_sweeps(gpu: Target, inputs: int, split: bool) -> list[Tiling]:
    found = [Tiling(128, 128, split=True) if split else Tiling(128, 128, warps=4, resident=2)]
    # Gluon is still changing, and a fault in such a kernel could hang the GPU.
    is_tested = gpu.capability == 90 and versions.triton().startswith("3.6.")
    if is_tested and not (split or interpreted()):
        found[:0] = (
            Tiling(256, 128, *rest, specialised=True) for rest in ((0, 64, 4), (64, 64, 3))
        )
    if not _is_roomy(gpu):
        return [one._replace(depth=32) for one in found]
    if inputs % 64 in range(1, 33) and inputs < 256:
        return [one._replace(depth=32, stages=2 * one.stages) for one in found]
    return found


def of_weight_gradients(gpu: Target, inputs: int, split: bool) -> list[Tiling]:
    if split:
        tiling = Tiling(128, 128, split=True)
    elif _is_roomy(gpu) and -inputs % 256 < 128:
        tiling = Tiling(128, 256, stages=4)
    else:
        tiling = Tiling(128, 128, warps=4, resident=2)
    return [tiling if _is_roomy(gpu) else tiling._replace(depth=32)]


class Copy(NamedTuple):
    """A block takes `rows`, and walks along them by `channels`."""

    rows: int
    channels: int
    warps: int = 4

    @property
    def constants(self) -> dict[str, int]:
        return {"ROWS": self.rows, "CHANNELS": self.channels}


def of_copies(channels: int, planar: bool, steps: Steps, packs: bool) -> Copy:
    """A thread holds some channels of a whole window."""
    if planar:
        return Copy(32, 64, warps=8)
    if steps[1] > 1:
        width = max(math.gcd(channels, 128), 64)
        return Copy(256 // width, width) if packs else Copy(8, 64)
    width = max(math.gcd(channels, 128), 32)
    return Copy((1024 if steps[0] > 1 else 2048) // width, width)
