"""How the norms' kernels walk a tensor.

A *set* is what has statistics of its own: a sample or, in a batch norm, the whole batch. Its rows
are positions and its columns channels, in either layout. A block keeps to some columns of one set,
and takes every `runs`-th tile down them, so that the blocks together read memory in order.
"""

import math
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from torchconv.errors import Refusal
from torchconv.jit import launch, target
from torchconv.kernels.common.arithmetic import divide, reciprocal
from torchconv.kernels.common.sizes import cdiv
from torchconv.memory_problem import MemoryProblem

WARPS = 8
_ELEMENTS = 2048  # of a tile: 16 bytes a thread
# Blocks of the small kernel between two passes take this many groups, and partial sums of each.
GROUPS, CHUNK = 4, 256
# A small batch norm does without that kernel, whose launch takes the host longer than it takes the
# GPU. Each block then adds up this many partial sums of a kind, which has to stay cheap. So there
# are few runs, and they may take only so many tiles each unless they fill the GPU.
_SMALL_BYTES, _PARTIALS, _TILES = 40 * 2**20, 4096, 16


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    planar: bool  # whether the tensor is channels-first
    # Whether its rows run through the planes of several samples, and how many are then contiguous.
    spans: bool
    vector: int
    grouped: bool


@triton.jit
def locate(
    row: tl.tensor, column: tl.tensor, channels: tl.tensor, rows: tl.tensor, plane: tl.tuple,
    TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile's indexes within its set."""
    if TILE.spans:
        VECTOR: tl.constexpr = TILE.vector
        sample, position = divide(row, plane)
        row = tl.multiple_of(sample * plane[0] * channels + position, VECTOR)
        start = tl.multiple_of(column * plane[0], VECTOR)
        index = tl.max_contiguous(row, VECTOR)[:, None] + start[None, :]
    elif TILE.planar:
        index = row[:, None] + column[None, :] * rows
    else:
        index = row[:, None] * channels + column[None, :]
    return index


@triton.jit
def block(channels: tl.tensor, runs: tl.tensor, number: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A block's set, run and columns."""
    across = tl.cdiv(channels, TILE.columns)
    if TILE.planar:
        run, place = number % runs, number // runs % across
    else:
        run, place = number // across % runs, number % across
    return number // (across * runs), run, place * TILE.columns + tl.arange(0, TILE.columns)


@triton.jit
def moments(
    mean: tl.tensor, spread: tl.tensor, set: tl.tensor, column: tl.tensor, channels: tl.tensor,
    group: tl.tensor, eps: tl.tensor, MEASURED: tl.constexpr, TILE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each column's mean and reciprocal deviation, and where they lie."""
    place = set * channels + column
    if TILE.grouped:
        place //= group
    mean = tl.load(mean + place, column < channels, 0.0).to(tl.float32)
    spread = tl.load(spread + place, column < channels, 1.0).to(tl.float32)
    return mean, spread if MEASURED else inverse_deviation(spread, eps), place


@triton.jit
def zeros(TILE: tl.constexpr) -> tl.tensor:
    return tl.full((TILE.rows, TILE.columns), 0, tl.float32)


@triton.jit
def inverse_deviation(variance: tl.tensor, eps: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, tl.sqrt_rn(variance + eps))


class Walk:
    """The tiles of one problem."""

    def __init__(self, problem: MemoryProblem) -> None:
        batch, self.channels, *spatial = problem.sizes
        plane, self.device = math.prod(spatial), problem.device
        self.sets = 1 if problem.settings.spans_batch else batch
        self.rows = plane * batch // self.sets
        if problem.source.numel >= 2**31 - 2**27:
            raise Refusal("its indexes have 32 bits")
        planar = plane > 1 and "nchw" in problem.result.layouts
        vector = 8 if (plane if planar else self.channels) % 8 == 0 else 1
        if planar:
            vector = max(vector, 4 * (plane % 4 == 0))
            columns = 1 if self.rows >= 8192 else 4 if self.rows >= 512 else 32
        else:
            # The widest that wastes at most a quarter of the threads.
            fitting = (n for n in (64, 32) if 4 * self.channels >= 3 * n * cdiv(self.channels, n))
            columns = next(fitting, 16 if self.channels > 4 else 4)
        spans = planar and problem.settings.spans_batch
        shape = _ELEMENTS // columns, columns
        self.tile = Tile(*shape, planar, spans, vector if spans else 1, problem.group > 1)
        self.across = cdiv(self.channels, columns)
        self.divisors = {"rows" if planar else "channels": vector}
        self._plane = reciprocal(plane if spans else 1)
        settings, multiprocessors = problem.settings, target.of(problem.device).multiprocessors
        most = min(_PARTIALS // columns, 256)
        is_small = (
            settings.operation == "batch_norm"
            and settings.measures
            and problem.source.nbytes <= _SMALL_BYTES
            and (most * self.across >= 3 * multiprocessors or self.rows <= most * _TILES * shape[0])
        )
        self.parts = most if is_small else 0  # the most runs of a norm that takes two launches
        derives = problem.direction != "forward" and settings.activation.name != "none"
        # How many blocks the registers have room for. Without vectors a limit would make it spill.
        self._slots = (3 if planar or is_small or derives else 4) * multiprocessors
        self._registers = 80 if derives and vector == 8 and not planar else None

    def layout_of_partials(self, runs: int, kinds: int, by_run: bool) -> tuple[int, int, int]:
        """The strides of channels, of runs and of the `kinds` of sum. Its reader's are short."""
        return (1, kinds * self.channels, self.channels) if by_run else (runs * kinds, kinds, 1)

    def runs_to_sum(self, unroll: int) -> int:
        """One wave of blocks if that fills the GPU evenly, and else several."""
        fewest = self.across * self.sets
        runs = self._slots // fewest if 4 * fewest <= self._slots else cdiv(4 * self._slots, fewest)
        return min(runs, cdiv(self.rows, unroll * self.tile.rows))

    def runs_to_map(self, unroll: int) -> int:
        """A block goes round twice if there are plenty, which repays loading its coefficients."""
        steps = cdiv(self.rows, unroll * self.tile.rows)
        return cdiv(steps, 2) if steps * self.across * self.sets > 16 * self._slots else steps

    def prepare(
        self, kernel: Any, runs: int, tensors: Any, scalars: Any, constants: dict[str, Any]
    ) -> Any:
        """For a kernel whose scalars start with `channels`, `rows`, `plane` and `runs`."""
        sizes = {"channels": self.channels, "rows": self.rows, "plane": self._plane, "runs": runs}
        return launch.prepare(
            kernel,
            self.device,
            [self.across * runs * self.sets],
            {name: operand and operand.dtype for name, operand in tensors.items()},
            sizes | scalars,
            constants | {"TILE": self.tile},
            divisors=self.divisors,
            warps=WARPS,
            registers=self._registers,
        )
