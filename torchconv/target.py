"""The GPU that plans are made for, as one plain value."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Target:
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80


@functools.cache
def of(device: torch.device) -> Target:
    """Call it as `target.of`, so that a test can describe a GPU that isn't there."""
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    return Target(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
