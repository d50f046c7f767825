"""Checks and times one contender on one workload.

Each contender has a process of its own, since PyTorch's plan cache ignores `cudnn.benchmark`.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchconv
from benchmarks import timing, turns
from benchmarks.workloads import Workload
from torchconv.problem import LAYOUTS, Layout

# A later torch can be told whose depthwise kernels to run. cuDNN's get `cudnn.benchmark` too.
DEPTHWISE = {"depthwise_kernel=native": "native", "depthwise_kernel=cudnn": "cudnn"}
STOCK = ("default", "cudnn.benchmark")
FFT = "torch.fft"
COMPILED = "max-autotune"
CONTENDERS = (*STOCK, *DEPTHWISE, FFT, COMPILED, "torchconv")

Samples = list[Tensor]
_SAMPLED = 2**16


def takes(contender: str, workload: Workload) -> bool:
    if workload.has_long_filter:  # PyTorch's own convolution can take seconds a call.
        return contender in (FFT, "torchconv")
    if contender in DEPTHWISE:
        return workload.geometry.is_depthwise and hasattr(torch.backends.cudnn, "depthwise_kernel")
    return contender != FFT and (contender != COMPILED or workload.suite != "dense")


def set_up(contender: str, gpu: Any) -> None:
    """`gpu` is the lock of `turns`."""
    os.environ["TORCHCONV_CACHE"] = "0"
    torchconv.set_options(search="quick")
    cudnn: Any = torch.backends.cudnn
    cudnn.benchmark = contender == "cudnn.benchmark" or DEPTHWISE.get(contender) == "cudnn"
    cudnn.benchmark_limit = 0
    if contender in DEPTHWISE:
        cudnn.depthwise_kernel = DEPTHWISE[contender]
    torch.cuda.init()
    if contender == COMPILED:
        turns.join(gpu)
        turns.include_inductor(compile_threads=1)
        torch._dynamo.config.recompile_limit = 256


def _with_relu(conv: Any, x: Tensor, w: Tensor, b: Tensor, steps: dict[str, Any]) -> Tensor:
    return conv(x, w, b, **steps).relu_()


@cache
def _compiled() -> Any:
    # CUDA graphs would save only host time, which is not counted, and would copy the inputs.
    return torch.compile(
        _with_relu, mode="max-autotune-no-cudagraphs", fullgraph=True, dynamic=False
    )


def call(
    contender: str,
    workload: Workload,
    mode: str,
    layout: Layout,
    tensors: Sequence[Tensor],
    **options: Any,
) -> timing.Call:
    x, w, b, grad = (t.detach() for t in tensors)
    geometry, ours = workload.geometry, contender == "torchconv"
    if geometry.rank == 1 and layout == "nhwc":
        # PyTorch's conv1d knows no channels-last, so it gets the same memory as a 2D problem.
        if ours:
            options["layout"] = layout
        else:
            geometry = geometry.lifted(2)
            x, w, grad = (t.movedim(1, -1).unsqueeze(1).movedim(-1, 1) for t in (x, w, grad))
    steps = {name: getattr(geometry, name) for name in ("stride", "dilation", "groups")}
    steps["padding"] = geometry.spelled_padding
    name = f"conv{'_transpose' if workload.transposed else ''}{geometry.rank}d"
    conv = getattr(torchconv if ours else F, name)
    if mode == "forward":
        return partial(conv, x, w, **steps, **options)
    if mode == "bias_relu" and ours:
        return partial(conv, x, w, b, **steps, activation="relu", **options)
    if mode == "bias_relu":
        return partial(_compiled() if contender == COMPILED else _with_relu, conv, x, w, b, steps)
    y = conv(x.requires_grad_(), w.requires_grad_(), **steps, **options)
    return partial(torch.autograd.grad, y, (x, w), grad, retain_graph=True)


def compile_ahead(workload: Workload) -> None:
    for layout in LAYOUTS:
        call(COMPILED, workload, "bias_relu", layout, workload.tensors(layout))()
    torch.cuda.empty_cache()


def _sample(results: Any) -> Samples:
    """The first and last element of each result, and the same random others in any layout."""
    samples = []
    for result in results if isinstance(results, tuple) else [results]:
        generator = torch.Generator("cuda").manual_seed(0)
        index = torch.randint(result.numel(), (_SAMPLED,), device="cuda", generator=generator)
        index[0], index[1] = 0, result.numel() - 1
        samples.append(result.take(index).float().cpu())
    return samples


def reference(workload: Workload, modes: Sequence[str]) -> dict[str, Samples]:
    """Samples of each mode's results in full float32, from PyTorch."""
    tensors = [t.float() for t in workload.tensors("nchw")]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        samples = {m: _sample(call("default", workload, m, "nchw", tensors)()) for m in modes}
    del tensors
    torch.cuda.empty_cache()
    return samples


def _check_and_time(
    calls: Sequence[timing.Call], expected: Samples, workload: Workload
) -> dict[str, Any]:
    """A wrong result gets no time."""
    began = time.perf_counter()
    results = calls[0]()
    torch.cuda.synchronize()
    first_call = time.perf_counter() - began
    pairs = zip(_sample(results), expected, strict=True)
    error = torch.stack([(found - want).norm() / want.norm() for found, want in pairs]).max().item()
    del results
    return {
        "us": timing.gpu_us(calls) if error <= workload.most_error else None,
        "error": error,
        "first_call_s": first_call,
    }


def rotation(workload: Workload, layout: Layout) -> list[list[Tensor]]:
    """Enough sets of tensors that each has left the L2 cache before its next turn."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    count = min(math.ceil(2 * l2_bytes / workload.nbytes) + 1, 32)
    return [workload.tensors(layout, seed) for seed in range(count)]


def labels(contender: str, workload: Workload, mode: str, layout: Layout) -> dict[str, Any]:
    return {
        "workload": workload.name,
        "suite": workload.suite,
        "kind": workload.kind,
        "mode": mode,
        "contender": contender,
        "layout": layout,
        "floor_us": workload.floor_us(mode),
    }


def measure(
    contender: str, workload: Workload, expected: dict[str, Samples]
) -> list[dict[str, Any]]:
    rows = []
    torch.backends.cudnn.deterministic = workload.deterministic
    for layout in LAYOUTS:
        sets = rotation(workload, layout)
        for mode in expected:
            with torchconv.record() as ran:
                calls = [call(contender, workload, mode, layout, t) for t in sets]
                row = _check_and_time(calls, expected[mode], workload)
            row["plans"] = {one.direction: f"{one.algorithm} in {one.layout}" for one in ran}
            rows.append(row | labels(contender, workload, mode, layout))
    del sets, calls
    torch.cuda.empty_cache()
    return rows


def precisions(workload: Workload) -> dict[str, float | None]:
    """GPU time on float32 NCHW tensors under each precision, casts and copies included."""
    workload = Workload(workload.name, workload.kind, workload.geometry, torch.float32)
    expected, sets = reference(workload, ["forward"])["forward"], rotation(workload, "nchw")
    times = {}
    for precision, layout in (("float32", "auto"), ("tf32", "auto"), ("float16", "nhwc")):
        options: dict[str, Any] = {"precision": precision, "layout": layout}
        steps = (workload.geometry.stride, workload.geometry.padding, workload.geometry.dilation)
        calls = [partial(torchconv.conv2d, x, w, None, *steps, **options) for x, w, *_ in sets]
        label = f"precision={precision}, layout={layout}"
        times[label] = _check_and_time(calls, expected, workload)["us"]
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


# Further measurements, each made on one workload, with their keys in the results.
EXTRAS: dict[str, tuple[str, Any]] = {
    "resnet_3x3_7_b1": ("host", host_times),
    "resnet_3x3_14": ("precisions", precisions),
}
