"""The shapes that are timed, their tensors, and the least time that the hardware allows."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from torchconv.problem import Geometry, Layout, Operand

# An H100's measured ceilings: 16-bit matrix products (TF32 runs at half that), and a copy.
PEAK_FLOPS, PEAK_BYTES_PER_SECOND = 800e12, 3e12

# "bias_relu" is a forward pass with both; "backward" computes the input and weight gradients.
MODES = ("forward", "backward", "bias_relu")


@dataclass(frozen=True)
class Workload:
    name: str
    kind: str
    geometry: Geometry
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * sum(map(math.prod, self.geometry.shapes("forward")))

    def floor_us(self, mode: str) -> float:
        flops = PEAK_FLOPS / (2 if self.dtype == torch.float32 else 1)
        seconds = max(self.geometry.flops / flops, self.nbytes / PEAK_BYTES_PER_SECOND)
        return seconds * 1e6 * (2 if mode == "backward" else 1)

    def tensors(self, layout: Layout, seed: int = 0) -> list[Tensor]:
        """Input, weight, bias and output gradient. A seed gives the same values in any process."""
        generator = torch.Generator("cuda").manual_seed(seed)
        geometry = self.geometry
        shapes = (geometry.input, geometry.weight, geometry.weight[:1], geometry.output)
        values = [torch.randn(shape, device="cuda", generator=generator) for shape in shapes]
        values[1] /= math.sqrt(math.prod(geometry.weight[1:]))
        return [
            Operand.packed(v.shape, layout, self.dtype).empty(v.device).copy_(v) for v in values
        ]


def load() -> dict[str, Workload]:
    workloads = {}
    for entry in json.loads(Path(__file__).with_name("workloads.json").read_text()):
        x, w, *steps = (tuple(entry[key]) for key in ("x", "w", "stride", "padding", "dilation"))
        geometry = Geometry(x, w, steps[0], steps[1], steps[2], entry["groups"])
        dtype = getattr(torch, entry["dtype"])
        workloads[entry["name"]] = Workload(entry["name"], entry["kind"], geometry, dtype)
    return workloads
