"""The backends. A new one is a module that follows `protocol.Backend`, and a line in this list."""

from torchconv.backends import aten, cudnn, depthwise, grouped, matmul, rewrite, split, thin
from torchconv.backends.protocol import Backend

# Among equally likely candidates, an earlier backend's is taken when nothing is timed.
BACKENDS: list[Backend] = [
    cudnn,
    matmul,
    depthwise,
    thin,
    grouped,
    rewrite,
    aten,
]
BACKENDS.append(split.Split(BACKENDS))
