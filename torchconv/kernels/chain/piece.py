"""The kernel of one launch of a chain, with its arguments."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch

from torchconv.jit import generated, launch, target
from torchconv.kernels.chain import functions, launches, source
from torchconv.kernels.common.arithmetic import reciprocal
from torchconv.kernels.common.sizes import cdiv
from torchconv.memory_problem import ChainProblem

# A block goes round again, which repays what it computes first, if each multiprocessor still gets
# this many.
_BLOCKS, _MOST_ROUNDS = 48, 4


class Piece:
    """One launch. It takes its `tensors`, the mean and rstd of its `norms`, and the result."""

    def __init__(self, problem: ChainProblem, plan: launches.Launch) -> None:
        form, self._warps, self._device = plan.form, plan.warps, problem.device
        self.tensors, self.norms = plan.tensors, plan.norms
        self._kernel = generated.kernel(functions.__name__, source.write(form))
        operands = [problem.inputs[value] for value in plan.tensors]
        dtypes = [*(t.dtype for t in operands), *[torch.float32] * 2 * len(plan.norms)]
        dtypes.append(problem.dtype)
        norms = [problem.norms[value] for value in plan.norms]
        groups = [norm.settings.groups * (norm.sizes[0] > 1) for norm in norms]
        pixels = math.prod(plan.extents)
        scalars = [
            *plan.strides[:-1],
            *(
                x
                for n, norm in zip(groups, norms, strict=True)
                for x in (n, reciprocal(norm.group))
            ),
            *(plan.strides[-1], plan.starts, plan.channels, pixels),
            *map(reciprocal, plan.extents[1:]),
            *plan.paddings,
        ]
        names = self._kernel.arg_names
        self._dtypes = dict(zip(names, dtypes, strict=False))
        self._scalars: Any = dict(zip(names[len(dtypes) :], scalars, strict=True))
        self._divisors = {
            **{
                f"tensor{at}": t.dtype.itemsize
                for at, t in enumerate(operands)
                if not t.addressable
            },
            **{f"strides{at}": divisor for at, divisor in enumerate(plan.divisors[:-1])},
            **{f"groups{at}": math.gcd(4, norm.settings.groups) for at, norm in enumerate(norms)},
            **dict.fromkeys(("strides", "starts"), plan.divisors[-1]),
            "channels": math.gcd(8, plan.channels),
            "pixels": plan.pixel_divisor,
        }
        across, tiles = cdiv(plan.channels, form.columns * form.segments), cdiv(pixels, form.rows)
        plenty = _BLOCKS * target.of(problem.device).multiprocessors
        rounds = min(max(across * tiles * plan.samples // plenty, 1), _MOST_ROUNDS)
        self._grid = across, min(cdiv(tiles, rounds), launches.MOST_ROW_BLOCKS), plan.samples

    @property
    def digest(self) -> int:
        """Of all that its machine code depends on, but for the dtypes."""
        return zlib.crc32(f"{self._kernel.__name__}{self._divisors}{self._warps}".encode())

    def prepare(self) -> Callable[..., None]:
        arguments: Any = self._kernel, self._device, self._grid, self._dtypes, self._scalars, {}
        return launch.prepare(*arguments, divisors=self._divisors, warps=self._warps, stages=1)
