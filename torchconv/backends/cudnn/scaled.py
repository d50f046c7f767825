"""cuDNN's graph engines on int8 and float8 operands, in NHWC and with the epilogue fused."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torchconv.backends import rules, staging
from torchconv.backends.cudnn import binding, graph
from torchconv.backends.protocol import Candidate, Effort
from torchconv.errors import Refusal
from torchconv.policy import Policy
from torchconv.problem import ALIGNMENT, Problem


def candidates(problem: Problem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    rules.require_eight_bit_arithmetic(problem, policy, tensor_cores=True)
    if "nhwc" not in policy.layouts(problem):
        raise Refusal("cuDNN convolves 8-bit tensors only in NHWC")
    if problem.activation.name == "hardswish":
        raise Refusal("cuDNN cannot fuse hardswish")
    scaled = _ScaledGraph(problem, policy, "nhwc", fused=True)
    if policy.algorithm is None:
        yield from scaled.candidates(effort, favoured=True)
        return
    fused, config = graph.parse_name(policy.algorithm)
    if not fused:
        raise Refusal("cuDNN's 8-bit plans have names that start with 'cudnn:fused_eng'")
    yield Candidate(policy.algorithm, "nhwc", Effort.HEURISTIC, partial(scaled.build, config))


class _ScaledGraph(graph.Graph):
    def _inner_problem(self) -> Problem:
        inner = super()._inner_problem()
        if inner.geometry.groups > 1:
            return inner
        narrowest = min(t.dtype.itemsize for t in (inner.result, inner.residual) if t)
        return staging.padded(inner, ALIGNMENT, ALIGNMENT // narrowest)

    def _epilogue(self) -> Any:
        inner, epilogue = self.inner, super()._epilogue()
        scales = (inner.scale, inner.residual_scale, inner.out_scale)
        dtypes = (
            self.policy.accumulate,
            (inner.residual or inner.result).dtype,
            inner.result.dtype,
        )
        epilogue.scaling = self.module.Scaling(
            *(scale.numel if scale else 0 for scale in scales), *map(binding.data_type, dtypes)
        )
        return epilogue

    def _slow_to_try(self, config: graph.Config, notes: Any) -> bool:
        return config not in self._mode_a[:4]

    def _safe(self) -> bool:
        return True

    def _has_whole_vectors(self) -> bool:
        return True
