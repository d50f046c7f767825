"""Teaches `torch.utils.flop_counter` what a pass costs."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def register() -> None:
    """Called under dispatch modes. Importing the counter up front would import Triton too."""
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return
    # A counter that is already open has its own copy of the registry.
    counters = (getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack())
    for holder in (module, *counters):
        if holder is module or isinstance(holder, module.FlopCounterMode):
            holder.flop_registry.setdefault(torch.ops.torchconv.run_pass, _count)


def _count(
    first: Tensor,
    second: Tensor,
    bias: Any,
    residual: Any,
    direction: str,
    *_: Any,
    out_val: Tensor,
) -> int:
    output = out_val if direction == "forward" else first
    weight = out_val if direction == "grad_weight" else second
    return 2 * math.prod(output.shape) * math.prod(weight.shape[1:])
