"""The shapes that are timed, their tensors, and the least time that the hardware allows."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchconv.problem import Geometry, Layout, Operand

# An H100's measured ceilings: 16-bit matrix products (TF32 runs at half that), and a copy.
PEAK_FLOPS, PEAK_BYTES_PER_SECOND = 800e12, 3e12

# "bias_relu" is a forward pass with both; "backward" computes the input and weight gradients.
MODES = ("forward", "backward", "bias_relu")

# "more" holds shapes from other models, "hard" those on which PyTorch is known to be slow, and
# "float32" those that it may well not round to TF32.
SUITES = ("main", "more", "hard", "float32")


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    geometry: Geometry  # of a transposed convolution: its output is this one's input
    dtype: torch.dtype
    suite: str = "main"
    transposed: bool = False
    deterministic: bool = False

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * sum(map(math.prod, self.geometry.shapes("forward").values()))

    def floor_us(self, mode: str) -> float:
        flops = PEAK_FLOPS / (2 if self.dtype == torch.float32 else 1)
        seconds = max(self.geometry.flops / flops, self.nbytes / PEAK_BYTES_PER_SECOND)
        return seconds * 1e6 * (2 if mode == "backward" else 1)

    def tensors(self, layout: Layout, seed: int = 0) -> list[Tensor]:
        """Input, weight, bias and output gradient. A seed gives the same values in any process."""
        generator = torch.Generator("cuda").manual_seed(seed)
        geometry = self.geometry
        input, output = (geometry.input, geometry.output)[:: -1 if self.transposed else 1]
        shapes = (input, geometry.weight, output[1:2], output)
        values = [torch.randn(shape, device="cuda", generator=generator) for shape in shapes]
        values[1] /= math.sqrt(math.prod(geometry.weight[1:]))
        return [
            Operand.packed(v.shape, layout, self.dtype).empty(v.device).copy_(v) for v in values
        ]


def load() -> dict[str, Workload]:
    """Every suite's workloads."""
    return {
        **read("workloads.json", "main"),
        **read("more_workloads.json", "more"),
        **read("hard_cases.json", "hard", kind="slow"),
        **read("float32_workloads.json", "float32"),
    }


def read(file: str, suite: str, kind: str | None = None) -> dict[str, Workload]:
    entries = json.loads(Path(__file__).with_name(file).read_text())
    return {e["name"]: _workload(e, suite) for e in entries if kind in (None, e["kind"])}


def _workload(entry: dict[str, Any], suite: str) -> Workload:
    x, w, *steps = (tuple(entry[key]) for key in ("x", "w", "stride", "padding", "dilation"))
    transposed, groups = entry.get("transposed", False), entry["groups"]
    if transposed:
        axes = zip(x[2:], w[2:], *steps, strict=True)
        x = (
            x[0],
            w[1] * groups,
            *((n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in axes),
        )
    geometry = Geometry(x, w, steps[0], steps[1], steps[2], groups)
    dtype, deterministic = getattr(torch, entry["dtype"]), "deterministic" in entry["name"]
    return Workload(entry["name"], entry["kind"], geometry, dtype, suite, transposed, deterministic)
