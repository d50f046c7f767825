"""Teaches `torch.utils.flop_counter` what a pass costs."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from torchconv import _torch


def register(operator: Any, count: Callable[..., int]) -> None:
    """Called under dispatch modes. Importing the counter up front would import Triton too."""
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return
    # A counter that is already open has its own copy of the registry.
    counters = (getattr(mode, "counter", None) for mode in _torch.dispatch_modes())
    for holder in (module, *counters):
        if holder is module or isinstance(holder, module.FlopCounterMode):
            holder.flop_registry.setdefault(operator, count)


def of_quantized_pass(input: Tensor, weight: Tensor, *_: Any, out_val: Tensor) -> int:
    return of_pass(input, weight, None, None, "forward", out_val=out_val)


def of_pass(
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
