"""Which tilings suit a problem, likeliest first."""

import triton

from torchconv.kernels import launch
from torchconv.kernels.eight_bit import gemm, pointwise
from torchconv.kernels.grouped.sweep import Sweep
from torchconv.problem import Problem


def for_pointwise(problem: Problem, sweep: Sweep) -> list[pointwise.Tiling]:
    vectors = launch.divisor(sweep.inputs, sweep.outputs) >= 8
    if not (gemm.is_pointwise(sweep) and sweep.bundles == 1 and sweep.inputs <= 256 and vectors):
        return []
    return [pointwise.Tiling(columns=_side(sweep.outputs, 128))]


def for_gemm(problem: Problem, sweep: Sweep) -> list[gemm.Tiling]:
    tilings = [gemm.Tiling(), gemm.Tiling(64, 128), gemm.Tiling(64, 64)]
    return list({(t.rows, t.columns): t for t in (_fitted(t, sweep) for t in tilings)}.values())


def _fitted(tiling: gemm.Tiling, sweep: Sweep) -> gemm.Tiling:
    """No larger than the problem, nor than a thread can move without wide vectors."""
    loaded, stored = launch.divisor(sweep.inputs), launch.divisor(sweep.outputs)
    rows, columns, step = tiling[:3]
    if min(loaded, stored) < 4:
        rows, columns = min(rows, 64), min(columns, 64)
    if loaded < 16:
        step = min(step, 64 if loaded >= 4 else 32)
    step = max(_side(sweep.taps * sweep.inputs, step), 32)
    return tiling._replace(rows=rows, columns=_side(sweep.outputs, columns), step=step)


def _side(size: int, most: int) -> int:
    return min(max(triton.next_power_of_2(size), 16), most)
