"""Checks and times one contender on one workload.

Each contender has a process of its own, since PyTorch's plan cache ignores `cudnn.benchmark`.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchconv
from benchmarks import timing
from benchmarks.workloads import MODES, Workload
from torchconv.problem import LAYOUTS, Layout

STOCK = ("default", "cudnn.benchmark")
CONTENDERS = (*STOCK, "torchconv")

Samples = list[Tensor]
_SAMPLED = 2**16


def set_up(contender: str) -> None:
    torch.backends.cudnn.benchmark = contender == "cudnn.benchmark"
    torch.backends.cudnn.benchmark_limit = 0
    torch.cuda.init()


def _call(
    ours: bool,
    workload: Workload,
    mode: str,
    layout: Layout,
    tensors: Sequence[Tensor],
    **options: Any,
) -> timing.Call:
    x, w, b, grad = (t.detach() for t in tensors)
    geometry = workload.geometry
    if geometry.rank == 1 and layout == "nhwc":
        # PyTorch's conv1d knows no channels-last, so it gets the same memory as a 2D problem.
        if ours:
            options["layout"] = layout
        else:
            geometry = geometry.lifted(2)
            x, w, grad = (t.movedim(1, -1).unsqueeze(1).movedim(-1, 1) for t in (x, w, grad))
    steps = (geometry.stride, geometry.padding, geometry.dilation, geometry.groups)
    conv = getattr(torchconv if ours else F, f"conv{geometry.rank}d")
    if mode == "forward":
        return partial(conv, x, w, None, *steps, **options)
    if mode == "bias_relu" and ours:
        return partial(conv, x, w, b, *steps, activation="relu", **options)
    if mode == "bias_relu":
        return lambda: conv(x, w, b, *steps).relu_()
    y = conv(x.requires_grad_(), w.requires_grad_(), None, *steps, **options)
    return partial(torch.autograd.grad, y, (x, w), grad, retain_graph=True)


def _sample(results: Any) -> Samples:
    """The first and last element of each result, and the same random others in any layout."""
    samples = []
    for result in results if isinstance(results, tuple) else [results]:
        generator = torch.Generator("cuda").manual_seed(0)
        index = torch.randint(result.numel(), (_SAMPLED,), device="cuda", generator=generator)
        index[0], index[1] = 0, result.numel() - 1
        samples.append(result.take(index).float().cpu())
    return samples


def reference(workload: Workload) -> dict[str, Samples]:
    """Samples of each mode's results in full float32, from PyTorch."""
    tensors = [t.float() for t in workload.tensors("nchw")]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        samples = {m: _sample(_call(False, workload, m, "nchw", tensors)()) for m in MODES}
    del tensors
    torch.cuda.empty_cache()
    return samples


def _check_and_time(
    calls: Sequence[timing.Call], expected: Samples, dtype: torch.dtype
) -> dict[str, Any]:
    """A wrong result gets no time."""
    began = time.perf_counter()
    results = calls[0]()
    torch.cuda.synchronize()
    first_call = time.perf_counter() - began
    pairs = zip(_sample(results), expected, strict=True)
    error = torch.stack([(found - want).norm() / want.norm() for found, want in pairs]).max().item()
    del results
    # TF32 has float16's precision.
    right = error <= 2 * torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps
    return {
        "us": timing.gpu_us(calls) if right else None,
        "error": error,
        "first_call_s": first_call,
    }


def _rotation(workload: Workload, layout: Layout) -> list[list[Tensor]]:
    """Enough sets of tensors that each has left the L2 cache before its next turn."""
    cache = torch.cuda.get_device_properties().L2_cache_size
    count = min(math.ceil(2 * cache / workload.nbytes) + 1, 32)
    return [workload.tensors(layout, seed) for seed in range(count)]


def measure(
    contender: str, workload: Workload, expected: dict[str, Samples]
) -> list[dict[str, Any]]:
    rows = []
    for layout in LAYOUTS:
        sets = _rotation(workload, layout)
        for mode in MODES:
            with torchconv.record() as ran:
                calls = [_call(contender not in STOCK, workload, mode, layout, t) for t in sets]
                row = _check_and_time(calls, expected[mode], workload.dtype)
            row |= {
                "workload": workload.name,
                "kind": workload.kind,
                "mode": mode,
                "contender": contender,
                "layout": layout,
                "floor_us": workload.floor_us(mode),
                "plans": {call.direction: f"{call.algorithm} in {call.layout}" for call in ran},
            }
            rows.append(row)
    del sets, calls
    torch.cuda.empty_cache()
    return rows


def precisions(workload: Workload) -> dict[str, float | None]:
    """GPU time on float32 NCHW tensors under each precision, casts and copies included."""
    workload = Workload(workload.name, workload.kind, workload.geometry, torch.float32)
    expected, sets = reference(workload)["forward"], _rotation(workload, "nchw")
    times = {}
    for precision, layout in (("float32", "auto"), ("tf32", "auto"), ("float16", "nhwc")):
        options: dict[str, Any] = {"precision": precision, "layout": layout}
        steps = (workload.geometry.stride, workload.geometry.padding, workload.geometry.dilation)
        calls = [partial(torchconv.conv2d, x, w, None, *steps, **options) for x, w, *_ in sets]
        label = f"precision={precision}, layout={layout}"
        times[label] = _check_and_time(calls, expected, torch.float32)["us"]
    return times


def host_times(workload: Workload) -> dict[str, dict[str, float]]:
    """Host time of a warm eager call with a bias, with and without gradients."""
    times = {}
    steps = (workload.geometry.stride, workload.geometry.padding, workload.geometry.dilation)
    for layout in LAYOUTS:
        x, w, b, _ = workload.tensors(layout)
        for label, weight in ((layout, w), (f"{layout}, training", w.detach().requires_grad_())):
            calls = [partial(conv, x, weight, b, *steps) for conv in (F.conv2d, torchconv.conv2d)]
            times[label] = dict(zip(("stock", "torchconv"), timing.host_us(*calls), strict=True))
    return times
