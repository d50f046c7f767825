"""The backends. A new one is a module that follows `protocol.Backend`, and a line in a list."""

from typing import Any

from torchconv.backends import (
    aten,
    cudnn,
    dense,
    depthwise,
    eight_bit,
    fft,
    grouped,
    matmul,
    memory,
    reference,
    rewrite,
    split,
    thin,
)
from torchconv.backends.cudnn import uneven_graph
from torchconv.backends.memory import pytorchs
from torchconv.backends.protocol import Backend

# Among equally likely candidates, an earlier backend's is taken when nothing is timed.
BACKENDS: list[Backend] = [
    fft,
    cudnn,
    matmul,
    depthwise,
    thin,
    grouped,
    rewrite,
    dense,
    aten,
]
BACKENDS.append(split.Split(BACKENDS))

# Unevenly padded problems go to these too.
UNEVEN_BACKENDS: list[Backend] = [uneven_graph]

# Quantized problems go to these alone.
EIGHT_BIT_BACKENDS: list[Backend] = [
    eight_bit,
    cudnn,
    reference,
]

# The passes between convolutions go to these.
MEMORY_BACKENDS: list[Any] = [memory, pytorchs]

# Those whose plans all say `own_kernels`.
OWN_KERNELS = {backend.NAME for backend in (depthwise, thin, grouped, eight_bit)}
