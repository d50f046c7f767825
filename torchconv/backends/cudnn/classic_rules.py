"""Why cuDNN refuses a classic algorithm, by the tables in its API reference.

cuDNN itself answers only NOT_SUPPORTED. Where cuDNN 9.19 runs what its tables rule out, the rules
follow the library. Other versions may differ, so they explain a refusal and never make one.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchconv.policy import Policy
from torchconv.problem import Geometry, Layout, Problem

_UNIMPLEMENTED = {("forward", "direct"), ("grad_weight", "winograd")}
_IN_NHWC = ("implicit_gemm", "implicit_precomp_gemm", "algo_0", "algo_1")
_IN_3D = (*_IN_NHWC, "algo_3", "fft_tiling")
_IN_NHWC_3D = ("implicit_precomp_gemm", "algo_1")
_IN_TRUE_HALF = ("implicit_gemm", "implicit_precomp_gemm", "algo_1", "winograd_nonfused")


def broken(problem: Problem, policy: Policy, layout: Layout, name: str) -> list[str]:
    """The rules that the problem breaks. The layout counts only if the other one would do."""
    geometry, weight_gradient = problem.geometry, problem.direction == "grad_weight"
    if (problem.direction, name) in _UNIMPLEMENTED:
        return ["cuDNN names it, but has never implemented it"]
    if geometry.rank == 3 and (name not in _IN_3D or (weight_gradient and name == "fft_tiling")):
        return ["it has no 3D form"]
    causes = [*_of_shape(geometry, name, weight_gradient), *_of_arithmetic(problem, policy, name)]
    return causes or (_of_nhwc(problem, policy, name) if layout == "nhwc" else [])


def _of_nhwc(problem: Problem, policy: Policy, name: str) -> list[str]:
    volume = problem.geometry.rank == 3
    if name not in (_IN_NHWC_3D if volume else _IN_NHWC):
        return ["it needs NCHW"]
    if policy.precision == "float64" and (volume or problem.direction != "forward"):
        return ["it needs NCHW in float64"]
    if policy.accumulate == "float16" and problem.direction == "grad_weight" and not volume:
        return ["it needs NCHW to accumulate in float16"]
    return []


def _of_shape(geometry: Geometry, name: str, weight_gradient: bool) -> Iterator[str]:
    transforms = name.startswith(("fft", "winograd"))
    if name == "fft_tiling" and geometry.rank == 2 and not weight_gradient:
        if geometry.stride not in ((1, 1), (2, 2)):
            yield "it needs stride 1, or 2 on both axes"
    elif transforms and max(geometry.stride) > 1:
        yield "it needs stride 1"
    if max(geometry.dilation) > 1 and (transforms or (name == "algo_3" and geometry.rank < 3)):
        yield "it needs dilation 1"

    filter = geometry.filter
    if name == "winograd" and filter != (3, 3):
        yield "it needs a 3x3 filter"
    if name == "winograd_nonfused" and filter not in ((3, 3), (5, 5)):
        yield "it needs a 3x3 or 5x5 filter"
    if name.startswith("fft") and any(
        p >= k for p, k in zip(geometry.padding, filter, strict=True)
    ):
        yield "it needs less padding than the filter's size"
    padded = (n + 2 * p for n, p in zip(geometry.input[2:], geometry.padding, strict=True))
    if name == "fft" and max(padded) > 256:
        yield "it needs a padded input of at most 256 a side"
    if name == "fft_tiling":
        most = 256 if _is_a_line(geometry) else 32 if geometry.rank == 2 else 16
        if weight_gradient and not _is_a_line(geometry):
            yield "it has only a 1D form"
        elif max(filter) > most:
            yield f"it needs a filter of at most {most} a side"


def _of_arithmetic(problem: Problem, policy: Policy, name: str) -> Iterator[str]:
    geometry = problem.geometry
    if policy.accumulate == "float16":
        if geometry.rank == 3 and name != "algo_1":
            yield "it cannot accumulate in float16 in 3D"
        elif name not in _IN_TRUE_HALF and (problem.direction, name) != ("grad_input", "algo_0"):
            yield "it cannot accumulate in float16"
        elif name == "winograd_nonfused" and geometry.filter == (5, 5):
            yield "it cannot accumulate in float16 with a 5x5 filter"
    if policy.precision == "bfloat16" and name in ("fft", "fft_tiling", "winograd"):
        yield "it has no bfloat16 form"
    planar = name == "fft_tiling" and geometry.rank == 2 and 1 not in geometry.filter
    if policy.precision == "float64" and (planar or name == "fft" or name.startswith("winograd")):
        yield "it has no float64 form"


def _is_a_line(geometry: Geometry) -> bool:
    return geometry.rank == 1 or (geometry.rank == 2 and 1 in geometry.input[2:])
