"""Runs the suite `dense`: large dense layers, and long filters beside plain `torch.fft`.

A pass takes milliseconds, so the contenders work side by side and take turns on the GPU, and
results are checked against single sums in float64.
"""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torchconv
from benchmarks import contenders, plain_fft, timing, turns
from benchmarks.contenders import FFT
from benchmarks.workloads import Workload
from torchconv.policy import TorchFlags
from torchconv.problem import LAYOUTS, Direction, Inputs, Layout, Problem
from torchconv.tuning import memo, oracle

_PASSES: dict[str, tuple[Direction, ...]] = {
    "forward": ("forward",),
    "backward": ("grad_input", "grad_weight"),
}
_SAMPLED = 256
_MOST_TUNERS = 10

# Positions in a result, with a row for each dimension, and the exact values there.
Exact = tuple[Tensor, Tensor]


def layouts(contender: str, workload: Workload, thorough: bool = False) -> tuple[Layout, ...]:
    """Unless `thorough`, a search leaves out NCHW where tensor cores would transpose it anyway."""
    if not contenders.takes(contender, workload):
        return ()
    if workload.has_long_filter:
        return ("nchw",)
    return LAYOUTS if thorough or contender == "default" or not workload.tf32 else ("nhwc",)


def run(
    chosen: Sequence[Workload], names: Sequence[str], modes: Sequence[str], thorough: bool
) -> Iterator[dict[str, Any]]:
    """Yields results as they come."""
    modes = [mode for mode in modes if mode in _PASSES]
    work = {n: own for n in names if (own := [w for w in chosen if layouts(n, w, thorough)])}
    if not (work and modes):
        return
    tuners = min(os.cpu_count() or 1, _MOST_TUNERS)
    sizes = {
        name: min(len(own), tuners if name == "torchconv" else 1) for name, own in work.items()
    }
    spawn, began = multiprocessing.get_context("spawn"), time.perf_counter()
    shared = spawn.Lock(), spawn.Barrier(sum(sizes.values())), thorough
    with contextlib.ExitStack() as stack:
        jobs = {}
        for name, own in work.items():
            pool = ProcessPoolExecutor(sizes[name], spawn, _set_up, (name, *shared))
            stack.enter_context(pool)
            for one in own:
                ways = layouts(name, one, thorough)
                jobs[pool.submit(_in_turn, name, one, ways, modes)] = f"{one.name}, {name}"
        try:
            for job in as_completed(jobs):
                yield {"rows": job.result()}
                seconds = time.perf_counter() - began
                print(f"{jobs[job]}: done after {seconds:.0f} s", file=sys.stderr, flush=True)
        except BrokenProcessPool:
            # The one that died may have held the turn, for which the others would wait for ever.
            for process in spawn.active_children():
                process.kill()
            raise


def _set_up(contender: str, gpu: Any, everyone: Any, thorough: bool) -> None:
    contenders.set_up(contender, None)
    torch.backends.cudnn.benchmark_limit = 0 if thorough else 10
    turns.share(gpu)
    turns.leave_while_planning()
    # Libraries take seconds to load, which need not come out of a turn.
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.ones(8, 8, 3, 3, device="cuda", dtype=dtype, requires_grad=True)
        F.conv2d(x, x).sum().backward()
    torch.fft.rfft(torch.ones(8, device="cuda"))
    torch.cuda.synchronize()
    everyone.wait()


def _in_turn(
    contender: str, workload: Workload, ways: Sequence[Layout], modes: Sequence[str]
) -> list[dict[str, Any]]:
    with turns.turn(), TorchFlags(workload.tf32, workload.deterministic).applied():
        rows = [row for layout in ways for row in _measure(contender, workload, layout, modes)]
        memo.clear_all()  # The next workload would borrow these choices.
        torch.cuda.empty_cache()
    return rows


def _measure(
    contender: str, workload: Workload, layout: Layout, modes: Sequence[str]
) -> Iterator[dict[str, Any]]:
    sets = contenders.rotation(workload, layout)
    for mode in modes:
        expected = [exact(workload, direction, sets[0]) for direction in _PASSES[mode]]
        try:
            if contender == FFT:
                found = _best_fft(workload, mode, sets, expected)
            else:
                with torchconv.record() as ran:
                    calls = [contenders.call(contender, workload, mode, layout, t) for t in sets]
                    found = _judged(workload, calls, calls[0](), expected)
                found["plans"] = {one.direction: f"{one.algorithm} in {one.layout}" for one in ran}
                del calls
        except Exception:  # It counts as wrong, and the others go on.
            traceback.print_exc()
            found = {"us": None, "error": math.nan, "plans": {}}
        yield found | contenders.labels(contender, workload, mode, layout)


def _best_fft(
    workload: Workload, mode: str, sets: Sequence[Sequence[Tensor]], expected: Sequence[Exact]
) -> dict[str, Any]:
    found: list[dict[str, Any]] = []
    for lengths in plain_fft.lengths(workload.geometry):
        calls = [plain_fft.call(workload.geometry, lengths, mode, tensors) for tensors in sets]
        plans = dict.fromkeys(_PASSES[mode], "x".join(map(str, lengths)))
        results = plain_fft.as_torchs(calls[0]())
        found.append(_judged(workload, calls, results, expected) | {"plans": plans})
    return min(found, key=lambda row: row["us"] or math.inf)


def exact(workload: Workload, direction: Direction, tensors: Sequence[Tensor]) -> Exact:
    """At the first and the last element of a pass's result, and the same random others."""
    x, w, _, grad = tensors
    problem = Problem.packed(direction, workload.geometry, x.device, "nchw", workload.dtype)
    factors = {"forward": (x, w), "grad_input": (grad, w), "grad_weight": (grad, x)}[direction]
    generator = torch.Generator().manual_seed(0)
    shape = problem.result.shape
    positions = torch.stack([torch.randint(n, (_SAMPLED,), generator=generator) for n in shape])
    positions[:, 0], positions[:, 1] = 0, torch.tensor(shape) - 1
    positions = positions.to(x.device)
    return positions, oracle.values(problem, Inputs.of(direction, *factors), positions)[0]


def error(results: Any, expected: Sequence[Exact]) -> float:
    """The largest relative one among the results. NaN if any element is not finite."""
    errors = []
    for result, (positions, values) in zip(
        results if isinstance(results, tuple) else [results], expected, strict=True
    ):
        # PyTorch gets a 1D channels-last problem in 2D.
        result = result.detach().squeeze(2) if result.dim() > len(positions) else result.detach()
        relative = (result[tuple(positions)] - values).norm() / values.norm()
        errors.append(relative.where(result.isfinite().all(), math.nan))
    return torch.stack(errors).max().item()


def _judged(
    workload: Workload, calls: Sequence[timing.Call], results: Any, expected: Sequence[Exact]
) -> dict[str, Any]:
    """A wrong result gets no time."""
    found = error(results, expected)
    return {"us": timing.gpu_us(calls) if found <= workload.most_error else None, "error": found}
