"""Our own GPU kernels, in Triton. Call `require` before importing a module from here."""

from __future__ import annotations

import importlib.util

import torch

from torchconv.errors import Refusal
from torchconv.jit import interpreted, needs, target
from torchconv.problem import EIGHT_BIT

DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def can_copy(source: torch.dtype, result: torch.dtype) -> bool:
    """8-bit values are moved, but not converted."""
    return {source, result} <= {*DTYPES} or source == result in EIGHT_BIT


def require(device: torch.device) -> None:
    """Raises Refusal unless Triton kernels can run on `device`."""
    if needs.thread.barred:
        raise Refusal("its kernels may not be compiled yet")
    if importlib.util.find_spec("triton") is None:
        raise Refusal("it needs Triton, which is not installed")
    if interpreted() and device.type == "cpu":
        return
    if device.type != "cuda" or torch.version.hip or interpreted():
        raise Refusal("it needs an NVIDIA GPU, and TRITON_INTERPRET unset")
    if not target.of(device).has_async_copies:
        raise Refusal("it needs a GPU of compute capability 8.0 or later")
