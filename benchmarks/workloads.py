"""The shapes that are timed, their tensors, and the least time that the hardware allows."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchconv.problem import Geometry, Layout, Operand

# An H100's measured ceilings: 16-bit matrix products (TF32 runs at half that), and a copy.
PEAK_FLOPS, PEAK_BYTES_PER_SECOND = 800e12, 3e12

# "bias_relu" is a forward pass with both; "backward" computes the input and weight gradients.
MODES = ("forward", "backward", "bias_relu")

# "more" holds shapes from other models, "hard" those on which PyTorch is known to be slow,
# "float32" those that it may well not round to TF32, and "dense" those that arithmetic bounds.
SUITES = ("main", "more", "hard", "float32", "dense")

DENSE_KINDS = {
    "bfloat16_3d": "bfloat16 3x3x3, 192 channels or more",
    "bfloat16_2d": "bfloat16 3x3, 512 channels, large images",
    "float32": "float32 with default flags, 128 channels or more",
    "no_tf32": "The same with TF32 off",
    "long_filters": "Filters of 4,000 taps or more, over plain `torch.fft`",
}


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    geometry: Geometry  # of a transposed convolution: its output is this one's input
    dtype: torch.dtype
    suite: str = "main"
    transposed: bool = False
    deterministic: bool = False
    tf32: bool = True  # PyTorch's flag, for both sides

    @property
    def has_long_filter(self) -> bool:
        return self.kind == "long_filters"

    @property
    def most_error(self) -> float:
        """Beyond this relative error a result is wrong. TF32 has float16's precision."""
        if self.dtype == torch.float32 and (self.has_long_filter or not self.tf32):
            return 1e-4
        return 2 * torch.finfo(torch.float16 if self.dtype == torch.float32 else self.dtype).eps

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * sum(map(math.prod, self.geometry.shapes("forward").values()))

    def floor_us(self, mode: str) -> float:
        flops = PEAK_FLOPS / (2 if self.dtype == torch.float32 else 1)
        operations = 0 if self.has_long_filter else self.geometry.flops
        seconds = max(operations / flops, self.nbytes / PEAK_BYTES_PER_SECOND)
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
    """Every suite's workloads but those of "dense", which are too large to try every plan on."""
    return {
        **read("workloads.json", "main"),
        **read("more_workloads.json", "more"),
        **read("hard_cases.json", "hard", kind="slow"),
        **read("float32_workloads.json", "float32"),
    }


def dense() -> dict[str, Workload]:
    found = [*read("dense_workloads.json", "dense").values()]
    found += [
        replace(
            one, name=f"{one.name.removesuffix('_float32')}_no_tf32", kind="no_tf32", tf32=False
        )
        for one in found
        if one.kind == "float32"
    ]
    return {one.name: one for kind in DENSE_KINDS for one in found if one.kind == kind}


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
    after = tuple(entry.get("padding_after", ()))
    geometry = Geometry(x, w, steps[0], steps[1], steps[2], groups, after)
    dtype, deterministic = getattr(torch, entry["dtype"]), "deterministic" in entry["name"]
    return Workload(entry["name"], entry["kind"], geometry, dtype, suite, transposed, deterministic)
