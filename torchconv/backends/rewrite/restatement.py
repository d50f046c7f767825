"""What every rewrite produces."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torchconv.backends.protocol import Plan
from torchconv.problem import Layout, Problem


class Restatement(NamedTuple):
    """Another problem, and how a plan for it becomes a plan for the original."""

    problem: Problem
    wrap: Callable[[Plan], Plan]  # The plan that it returns counts only the rewrite's own scratch.
    layout: Layout = "nhwc"
