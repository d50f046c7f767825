"""Which tilings suit a problem, likeliest first. Batch and spatial sizes change only the order."""

import torch

from torchconv.jit import launch, target
from torchconv.kernels.common.sizes import next_power_of_2
from torchconv.kernels.eight_bit import gemm, pointwise
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.problem import Problem

_MOST_STREAMED = 256  # input channels
_SHORT_WINDOW = 1152


def for_pointwise(sweep: Sweep) -> list[pointwise.Tiling]:
    fits = sweep.bundles == 1 and sweep.inputs <= _MOST_STREAMED
    if not (fits and gemm.is_pointwise(sweep) and launch.divisor(sweep.inputs, sweep.outputs) >= 8):
        return []
    # Each tile of columns reads the input again, which counts only if that has many channels.
    return [pointwise.Tiling(columns=_side(sweep.outputs, 128 if sweep.inputs > 128 else 64))]


def for_gemm(problem: Problem, sweep: Sweep) -> list[gemm.Tiling]:
    int8 = problem.dtype == torch.int8
    # Three stages leave room for a third block, whose products fill the pauses of the others:
    # a short window's start and end, and float8's additions at every step.
    stages = 4 if int8 and sweep.taps * sweep.inputs > _SHORT_WINDOW else 3
    large = gemm.Tiling(128, 128) if sweep.outputs > 64 else gemm.Tiling(256, 64, 64, stages=4)
    medium = gemm.Tiling(*((64, 128) if sweep.outputs > 64 else (128, 64)), stages=stages)
    tilings = [medium, gemm.Tiling(64, 64, stages=stages)]
    # A large tile leaves no registers for float8's second sum, and few for a residual.
    if int8 and launch.divisor(sweep.inputs, sweep.outputs) == 16:
        tilings.insert(1 if problem.residual else 0, large)
    distinct = {tiling[:2]: tiling for tiling in (_fitted(one, sweep) for one in tilings)}
    processors = target.of(problem.device).multiprocessors
    return sorted(distinct.values(), key=lambda one: -min(gemm.blocks(sweep, one), processors))


def _fitted(tiling: gemm.Tiling, sweep: Sweep) -> gemm.Tiling:
    """No larger than the problem, nor than a thread can address where its vectors are short."""
    loaded, stored = launch.divisor(sweep.inputs), launch.divisor(sweep.outputs)
    rows, columns, step, stages = tiling
    if min(loaded, stored) < 4:
        rows, columns = min(rows, 64), min(columns, 64)
    if loaded < 16:
        step = min(step, 64 if loaded >= 4 else 32)
    step = max(_side(sweep.taps * sweep.inputs, step), 32)
    return gemm.Tiling(rows, _side(sweep.outputs, columns), step, stages)


def _side(size: int, most: int) -> int:
    return min(max(next_power_of_2(size), 16), most)
