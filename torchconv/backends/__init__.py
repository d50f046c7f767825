"""The backends. A new one is a module that follows `protocol.Backend`, and a line in this list."""

from torchconv.backends import aten, cudnn
from torchconv.backends.protocol import Backend

# Among equally likely candidates, an earlier backend's is taken when nothing is timed.
BACKENDS: list[Backend] = [
    cudnn,
    aten,
]
