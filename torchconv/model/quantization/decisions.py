"""The account of which layers run in 8 bits, and why the others do not."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from torchconv.model import selection
from torchconv.model.quantization.weights import Findings, Quantizable
from torchconv.problem import EIGHT_BIT
from torchconv.text import console, wording


@dataclass(frozen=True)
class Decision:
    name: str
    dtype: torch.dtype
    reason: str  # why it is not in 8 bits, or ""
    # None where they were not measured.
    error: float | None
    quantized_us: float | None
    float_us: float | None


class Decisions(list[Decision]):
    """Prints as a table."""

    def __repr__(self) -> str:
        table = console.table("layer", "dtype", ">error", ">8-bit us", ">float us", "kept because")
        for layer in self:
            figures = (layer.error, ".3f"), (layer.quantized_us, ".1f"), (layer.float_us, ".1f")
            cells = ("" if value is None else format(value, form) for value, form in figures)
            table.add_row(layer.name or "(model)", wording.dtype(layer.dtype), *cells, layer.reason)
        count = sum(layer.dtype in EIGHT_BIT for layer in self)
        return f"{console.as_text(table, None)}\n\n{count} of {len(self)} layers run in 8 bits."


def decisions(model: nn.Module) -> Decisions:
    """What `convert` decided for each convolution layer in `model`. Print it for a table."""
    selection.check_model(model)
    found = Decisions()
    for name, module in model.named_modules():
        layer: Any = module
        tied = vars(module).get("_tied_weights")
        if weights := layer.quantized if isinstance(module, Quantizable) else tied:
            findings, dtype = weights.findings, weights.stored.dtype
        elif isinstance(module, nn.modules.conv._ConvNd):
            reason = vars(module).get("_not_quantized", "it has not been through `convert`")
            findings, dtype = Findings(reason), layer.weight.dtype
        else:
            continue
        found.append(Decision(name, dtype, **asdict(findings)))
    return found
