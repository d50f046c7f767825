"""cuDNN's graph engines, told the padding of each end, so that they need no padded copy.

Not every engine takes that. So these are a family of their own, as in `cudnn_uneven:eng28_k2=1`,
which has to beat `cudnn` on a copy in a timed search.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from torchconv.backends import cudnn
from torchconv.backends.cudnn import graph
from torchconv.backends.protocol import Candidate, Effort
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import Problem

NAME = "cudnn_uneven"

_QUICK = 4  # in the likelier layout, each with the epilogue and without


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    if not problem.on_gpu:
        raise Refusal("it needs an NVIDIA GPU")
    cudnn.check(problem, policy)
    if effort == Effort.HEURISTIC:
        return
    pinned = policy.algorithm and policy.algorithm.replace(NAME, cudnn.NAME, 1)
    # Tensor cores read channels-last, whatever the tensors are.
    likelier, taken = policy.layout or "nhwc", Counter[bool]()
    for candidate in graph.candidates(problem, replace(policy, algorithm=pinned), effort):
        fused, needed = "fused_" in candidate.name, Effort.EXHAUSTIVE
        likely = candidate.effort <= Effort.QUICK and candidate.layout == likelier
        if likely and not (candidate.loses_precision or candidate.stalls) and taken[fused] < _QUICK:
            needed = Effort.QUICK
            taken[fused] += 1
        yield replace(candidate, name=candidate.name.replace(cudnn.NAME, NAME, 1), effort=needed)
