"""What every rewrite produces."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from torchconv.backends.protocol import Plan
from torchconv.problem import Direction, Geometry, Layout, Operand, Problem


class Restatement(NamedTuple):
    """Another problem, and how a plan for it becomes a plan for the original."""

    problem: Problem
    wrap: Callable[[Plan], Plan]  # The plan that it returns counts only the rewrite's own scratch.
    layout: Layout = "nhwc"


def channels_last(
    direction: Direction, geometry: Geometry, device: torch.device, dtype: torch.dtype
) -> Problem:
    operands = [Operand.packed(shape, "nhwc", dtype) for shape in geometry.shapes(direction)]
    return Problem(direction, geometry, device, operands[0], operands[1], operands[2])
