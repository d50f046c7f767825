"""What a backend is: a source of candidates, each of which builds a plan or refuses."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torchconv.policy import Policy
from torchconv.problem import Inputs, Layout, Outputs, Problem, Routine

# Allocates its outputs. The tensors match the problem's operands.
Run = Callable[[Inputs], Outputs]


class Effort(enum.IntEnum):
    """The kinds of search. Each takes in the candidates of those before it."""

    HEURISTIC = 0
    QUICK = 1
    EXHAUSTIVE = 2


class Excerpt(NamedTuple):
    """A typical part of a long plan, which is quicker to time. Its result is of no use."""

    run: Run
    share: float  # of the whole plan's work


@dataclass(frozen=True)
class Plan:
    run: Run
    # All scratch memory at its peak, casts and layout copies included. None when unknown.
    workspace_bytes: int | None
    # As `run`, into outputs that the caller brings. Without it, such a caller has to copy.
    write: Routine | None = None
    excerpt: Excerpt | None = None
    # For reports. None when unknown.
    tensor_cores: bool | None = None
    deterministic: bool | None = None
    # Whether it may truncate to TF32 where others round, because PyTorch would run this very plan.
    may_truncate: bool = False
    # Whether its sums are our kernels', whose code is the same at every size. A library picks its
    # kernel anew for each size, so that a check at one proves nothing about the next.
    own_kernels: bool = False
    # Whether it is the very call that the user would have made to PyTorch, which needs no check.
    is_pytorchs: bool = False
    # Of each sample and channel, if `write` fills `Outputs.partials`. See `measuring.py`.
    runs: int = 0
    # Whether kernels of ours take its result's statistics, which then need a check of their own.
    measures: bool = False


@dataclass(frozen=True)
class Candidate:
    """One way to run a problem. Its name and layout identify it."""

    name: str  # what `algorithm=` pins
    layout: Layout  # what it computes in
    effort: Effort  # the least search that tries it
    # Raises Refusal unless it can honour the whole policy; tuning checks the workspace limit.
    # Several builds run at once on other threads, so none may allocate or launch on the device.
    build: Callable[[], Plan]
    # An FFT or Winograd with over twice a direct sum's error. It needs a pin or `transforms=True`.
    loses_precision: bool = False
    # cuDNN compiles it for a second inside this process, and our kernels nearly always beat it.
    stalls: bool = False


class Backend(Protocol):
    """A module with these two names.

    It gets only evenly padded problems, unless it has a function `takes_uneven(geometry)` too.
    It is never asked for statistics, but may offer them with a function `measuring`.
    """

    NAME: str

    def candidates(self, problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
        """Yields at least the candidates within `effort`, likeliest first.

        Raises Refusal if the backend has none for this problem. Only layouts from
        `policy.layouts` are offered.
        """
        ...


def backend_name(algorithm: str) -> str:
    """The backend that a name belongs to. A bare name is cuDNN's, unless it is "aten"."""
    return algorithm.partition(":")[0] if ":" in algorithm or algorithm == "aten" else "cudnn"
