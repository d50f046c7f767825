"""Fits a loop that loads two tiles and multiplies them into the target's shared memory.

Triton decides what a kernel takes. This bounds it from above, as tests/kernels/targets.py checks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from torchconv.jit.target import Target
from torchconv.kernels.common.products import Form

RESERVE = 1024  # bytes, for barriers and alignment


class Loop(NamedTuple):
    """A step multiplies `rows` by `depth` elements with `depth` by `columns`."""

    rows: int
    columns: int
    depth: int
    stages: int
    itemsize: int
    form: Form
    stored: bool  # whether the second operand has been through `products.store`

    def shared_bytes(self, gpu: Target) -> int:
        left, right = (n * self.depth * self.itemsize for n in (self.rows, self.columns))
        parts = self.form.parts
        stage = left + right * (parts if self.stored else 1)
        if gpu.has_async_products:
            current = stage if self.stored else parts * stage
        elif self.itemsize == 4:
            # What is rounded or split in registers may change its layout through shared memory.
            current = parts * (left if self.stored else max(left, right))
            current += (parts - 1) * (0 if self.stored else min(left, right))
        else:
            current = 0
        return (self.stages - 1) * stage + current + RESERVE

    def fitted(self, gpu: Target) -> "Loop":
        """Three stages are worth more than long steps, and those more than a fourth stage."""
        loop = self
        while loop.shared_bytes(gpu) > gpu.shared_bytes and (loop.depth > 16 or loop.stages > 2):
            if loop.stages > 3 or loop.depth == 16:
                loop = loop._replace(stages=loop.stages - 1)
            else:
                loop = loop._replace(depth=loop.depth // 2)
        return loop


@triton.jit
def prefetch(pointer: tl.tensor) -> None:
    """Into L2, where shared memory has no room for a longer pipeline."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointer], tl.int32, False, 1
    )
