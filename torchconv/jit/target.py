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
    registers: int = 65536  # of one multiprocessor

    @property
    def has_tf32(self) -> bool:
        return self.capability >= 80

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 80

    @property
    def has_async_copies(self) -> bool:
        return self.capability >= 80

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89

    @property
    def has_async_products(self) -> bool:
        """Whether tensor cores read shared memory by themselves, and so keep a buffer occupied."""
        return 90 <= self.capability < 120

    @property
    def stages_float8_sums(self) -> bool:
        """Whether Triton obeys `max_num_imprecise_acc`."""
        return self.capability == 90

    @property
    def tensor_memory_columns(self) -> int:
        """Each holds 128 float32 sums. A GPU that has none keeps its sums in registers."""
        return 512 if 100 <= self.capability < 120 else 0


# Triton's interpreter gets an H100's tilings, and so few blocks that each takes several tiles.
_INTERPRETER = Target(90, 2, 227 * 1024)


@functools.cache
def of(device: torch.device) -> Target:
    """Call it as `target.of`, so that a test can describe a GPU that isn't there."""
    if device.type != "cuda":
        return _INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)
    capability = 10 * gpu.major + gpu.minor
    return Target(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)
