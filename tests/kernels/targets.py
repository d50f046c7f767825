"""Compiles the benchmark layers' kernels for GPUs that aren't there, and lists those that are lost.

`python -m tests.kernels.targets [CAPABILITY ...]` makes machine code for every kernel of a quick
search, which takes hours. With `--memory` it stops once a kernel's memory is known.
"""

import argparse
import contextlib
import itertools
import sys
from dataclasses import replace
from typing import NamedTuple

import torch

from benchmarks import workloads
from tests.kernels import offline
from tests.kernels.offline import TARGETS
from torchconv.backends import depthwise, eight_bit, grouped, thin
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, EIGHT_BIT, LAYOUTS, Operand

PRECISIONS = ("16 bits", "tf32", "float32")
LAYERS = workloads.load()


class Use(NamedTuple):
    layer: str
    direction: str
    precision: str
    layout: str
    family: str


def _problems(layer, capability):
    """Each with its precision, and the families that it goes to."""
    half = torch.float16 if layer.dtype == torch.float32 else layer.dtype
    floats = zip(PRECISIONS, (half, torch.float32, torch.float32), strict=True)
    for (precision, dtype), direction, layout in itertools.product(floats, DIRECTIONS, LAYOUTS):
        problem = offline.problem_on_gpu(layer.geometry, direction, dtype, layout)
        yield problem, precision, layout, (thin, grouped, depthwise)
    for dtype in EIGHT_BIT[: 1 + TARGETS[capability].has_float8]:
        problem = offline.problem_on_gpu(layer.geometry, "forward", dtype, "nhwc")
        scale = Operand.packed((1,), "nchw", torch.float32)
        # A residual this wide takes the most memory.
        problem = replace(problem, scale=scale, residual=replace(problem.result, dtype=scale.dtype))
        yield problem, str(dtype).removeprefix("torch."), "nhwc", (eight_bit,)


def choices(capability):
    """For each use, the kernels of a quick search's candidates by their names, likeliest first."""
    found = {}
    with offline.collecting(capability) as kernels:
        for name, layer in LAYERS.items():
            for problem, precision, layout, families in _problems(layer, capability):
                options = {"precision": precision} if problem.dtype == torch.float32 else {}
                policy = Policy.resolve(
                    options, problem, TorchFlags(tf32=True, deterministic=False)
                )
                for family in families:
                    use = Use(name, problem.direction, precision, layout, family.NAME)
                    for candidate in _likeliest(family, problem, policy):
                        kernels.clear()
                        with contextlib.suppress(Refusal):
                            candidate.build()
                            found.setdefault(use, {}).setdefault(candidate.name, []).extend(kernels)
    return found


def _likeliest(family, problem, policy):
    """Those of a quick search, or else the first of an exhaustive one."""
    try:
        found = [*family.candidates(problem, policy, Effort.EXHAUSTIVE)]
    except Refusal:
        return []
    return [candidate for candidate in found if candidate.effort <= Effort.QUICK] or found[:1]


def fault(kernel, capability, machine_code=False):
    """Why the target could not run it, or ""."""
    gpu = TARGETS[capability]
    try:
        shared, columns = offline.memory_of(kernel, capability)
        if shared > gpu.shared_bytes or columns > gpu.tensor_memory_columns:
            return f"{shared:,} bytes of shared memory and {columns} columns of tensor memory"
        if machine_code:
            offline.compile_all([kernel], [capability])
    except Exception as error:
        return repr(error)
    return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", nargs="*", type=int, default=[*TARGETS])
    parser.add_argument("--memory", action="store_true")
    arguments, lost = parser.parse_args(), 0
    for capability in arguments.capabilities:
        uses = {
            kernel: (*use[:-1], name)
            for use, candidates in choices(capability).items()
            for name, kernels in candidates.items()
            for kernel in kernels
        }
        before = lost
        for kernel, use in uses.items():
            if reason := fault(kernel, capability, not arguments.memory):
                lost += 1
                print(f"sm_{capability}", *use, kernel.name, reason, flush=True)
        print(f"sm_{capability} loses {lost - before} of {len(uses)} kernels", flush=True)
    return lost > 0


if __name__ == "__main__":
    sys.exit(main())
