"""Throughput on tensors of 2 GiB and more, against the same layer at a tenth of the size.

Run it as `python -m benchmarks.large`. Every result is checked against float64 before it is timed.
"""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import torchconv
from benchmarks import timing, workloads
from benchmarks.workloads import Workload
from torchconv.problem import (
    DIRECTIONS,
    LAYOUTS,
    Direction,
    Inputs,
    Layout,
    Operand,
    Problem,
    Shape,
    user_direction,
)
from torchconv.tuning import oracle

LIMIT = 2 << 30

# What one element may be off by, as a share of its own size plus a typical one's. On a GPU float32
# multiplies in TF32.
_TOLERANCES = {torch.float64: 1e-13, torch.float32: 4e-3, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# Tensor cores truncate as they add, which shows in sums of millions of terms.
_TRUNCATION_PER_TERM, _MOST_TRUNCATION = 2**-30, 5e-3
_MOST_PRODUCTS, _MOST_SAMPLES, _LEAST_SAMPLES = 2**27, 4096, 8


class Layer:
    """A workload's tensors, with its three passes as a user calls them."""

    def __init__(self, workload: Workload, layout: Layout, device: torch.device) -> None:
        geometry = workload.geometry
        self.workload, self._device = workload, device
        # Scaled so that even a weight gradient of a billion terms fits float16.
        self._terms = math.prod(geometry.output) // geometry.output[1]
        generator = torch.Generator(device).manual_seed(0)

        def normal(shape: Shape, spread: float) -> Tensor:
            memory = torch.empty(math.prod(shape), dtype=workload.dtype, device=device)
            strides = Operand.packed(shape, layout, workload.dtype).strides
            return memory.normal_(0, spread, generator=generator).as_strided(shape, strides)

        sides = (geometry.input, geometry.output)[:: -1 if workload.transposed else 1]
        self.input, self.grad = (normal(shape, self._terms**-0.25) for shape in sides)
        self.weight = normal(geometry.weight, math.prod(geometry.weight[1:]) ** -0.5)

    def call(self, direction: Direction, **options: Any) -> Callable[[], Tensor]:
        geometry = self.workload.geometry
        name = f"conv{'_transpose' if self.workload.transposed else ''}{geometry.rank}d"
        for key in ("stride", "padding", "dilation", "groups"):
            options[key] = getattr(geometry, key)
        if self.workload.deterministic:
            options["deterministic"] = True
        convolve, operands = getattr(torchconv, name), [self.input.detach(), self.weight.detach()]
        if direction == "forward":
            return lambda: convolve(*operands, **options)
        wanted = operands[direction == "grad_weight"].requires_grad_()
        output = convolve(*operands, **options)
        return lambda: torch.autograd.grad(output, wanted, self.grad, retain_graph=True)[0]

    def error(self, direction: Direction, call: Callable[[], Tensor]) -> float:
        """The worst sampled element's error over what is allowed, so 1 or less if it is right."""
        far_end = self.grad.movedim(1, -1)[(-1,) * (self.grad.dim() - 1)]
        kept = far_end.clone()
        if direction == "grad_weight":
            far_end *= math.sqrt(self._terms)  # It then weighs as much as all the other terms.
        problem, inputs = self._problem(direction)
        terms = math.prod(oracle.reduction_shape(problem))
        positions = _positions(problem.result.shape, terms).to(self._device)
        exact, _ = oracle.values(problem, inputs, positions)
        # The allocator hands this block on to the result, where an unwritten element then shows.
        problem.result.empty(self._device).fill_(math.nan)
        result = call()
        far_end.copy_(kept)
        if result.shape != problem.result.shape or not result.amax().isfinite():
            return math.inf
        typical = 1 if direction == "grad_weight" else exact.square().mean().sqrt()
        tolerance = _TOLERANCES[self.workload.dtype]
        if self.workload.dtype != torch.float64:
            tolerance += min(terms * _TRUNCATION_PER_TERM, _MOST_TRUNCATION)
        errors = (result[tuple(positions)] - exact).abs() / (exact.abs() + typical)
        return errors.max().item() / tolerance

    def _problem(self, direction: Direction) -> tuple[Problem, Inputs]:
        workload = self.workload
        input, output = (self.input, self.grad)[:: -1 if workload.transposed else 1]
        inner = user_direction(direction, workload.transposed)
        inputs, result = {
            "forward": (Inputs(input, self.weight), output),
            "grad_input": (Inputs(output, self.weight), input),
            "grad_weight": (Inputs(input, grad=output), self.weight),
        }[inner]
        packed = Operand.packed(result.shape, "nchw", result.dtype)
        problem = Problem(inner, workload.geometry, self._device, packed, *inputs.map(Operand.of))
        return problem, inputs


def _positions(shape: Shape, terms: int) -> Tensor:
    """Random elements, and lines through the very last one, which cross every seam of a split."""
    count = min(max(_MOST_PRODUCTS // terms, _LEAST_SAMPLES), _MOST_SAMPLES)
    sizes, generator = torch.tensor(shape)[:, None], torch.Generator().manual_seed(0)
    draws = torch.rand(len(shape), count, generator=generator, dtype=torch.float64)
    found = [(draws * sizes).long(), sizes * 0, sizes - 1]
    for dim, size in enumerate(shape):
        if size * terms <= _MOST_PRODUCTS:
            found.append((sizes - 1).repeat(1, size))
            found[-1][dim] = torch.arange(size)
    return torch.cat(found, 1).unique(dim=1)


def scratch_bytes(call: Callable[[], Tensor]) -> int:
    """What a warm call asks of the allocator at its peak, beside its result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - result.nbytes


def a_tenth(workload: Workload) -> Workload:
    """With a tenth of the batch, or of the outermost long axis."""
    shape = list(workload.geometry.input)
    dim = next(dim for dim, size in enumerate(shape) if dim != 1 and size >= 50)
    shape[dim] = round(shape[dim] / 10)
    return replace(workload, geometry=replace(workload.geometry, input=tuple(shape)))


class Result(NamedTuple):
    direction: Direction
    algorithm: str
    first_call_seconds: float
    milliseconds: float  # NaN for a wrong result
    flops_per_second: float
    scratch_bytes: int


def measure(workload: Workload, layout: Layout, **options: Any) -> Iterator[Result]:
    layer = Layer(workload, layout, torch.device("cuda", torch.cuda.current_device()))
    for direction in DIRECTIONS:
        with torchconv.record() as calls:
            call, began = layer.call(direction, **options), time.perf_counter()
            call()
        torch.cuda.synchronize()
        first_call, algorithm = time.perf_counter() - began, calls[-1].algorithm
        right = layer.error(direction, call) <= 1
        milliseconds = timing.gpu_us([call]) / 1e3 if right else math.nan
        rate = workload.geometry.flops / milliseconds * 1e3
        yield Result(direction, algorithm, first_call, milliseconds, rate, scratch_bytes(call))


def main() -> int:
    cases = workloads.read("hard_cases.json", "hard", kind="large")
    parser = argparse.ArgumentParser("python -m benchmarks.large", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    parser.add_argument("--layout", choices=LAYOUTS, default="nchw", help="of the tensors")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU")
    torchconv.set_options(search="quick")

    print(
        "| Case | Pass | Limit | ms | A tenth, ms | Throughput | Scratch, MiB | First call, s "
        "| Algorithm | A tenth's |\n| --- | --- | --- | --: | --: | --: | --: | --: | --- | --- |"
    )
    tenths: dict[str, list[Result]] = {}
    failed = False
    for limit in (LIMIT, "auto"):
        for name in arguments.only:
            if name not in tenths:
                tenths[name] = list(measure(a_tenth(cases[name]), arguments.layout))
            results = measure(cases[name], arguments.layout, workspace_limit=limit)
            for whole, tenth in zip(results, tenths[name], strict=True):
                share = whole.flops_per_second / tenth.flops_per_second
                failed |= math.isnan(share) or (limit == LIMIT and whole.scratch_bytes > LIMIT)
                print(
                    f"| {name} | {whole.direction} | {'2 GiB' if limit == LIMIT else limit} "
                    f"| {whole.milliseconds:.2f} | {tenth.milliseconds:.2f} "
                    f"| {'wrong' if math.isnan(share) else f'{share:.0%}'} "
                    f"| {whole.scratch_bytes >> 20:,} | {whole.first_call_seconds:.1f} "
                    f"| `{whole.algorithm}` | `{tenth.algorithm}` |",
                    flush=True,
                )
            torch.cuda.empty_cache()
    return failed


if __name__ == "__main__":
    sys.exit(main())
