"""How a depthwise weight gradient's partial sums are added up."""

from torchconv.jit import launch
from torchconv.kernels.common import reduce
from torchconv.problem import Problem, Routine

_ELEMENTS = 4096  # that a block loads at once


def after(first_pass: Routine, problem: Problem, parts: int) -> tuple[Routine, int]:
    """For a routine that writes them as [parts, taps, channels]."""
    size, channels = problem.result.numel, problem.result.shape[0]
    sums = 8 if size < 8192 and parts > 64 else 32 if parts > 32 else 128
    tile = reduce.Tile(_ELEMENTS // sums, sums, warps=8, vector=launch.divisor(channels, most=4))
    return reduce.after(first_pass, problem, parts, tile, columns=channels, run=1)
