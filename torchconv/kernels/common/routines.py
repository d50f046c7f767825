"""Turns the launch of a kernel, which takes its tensors in order, into a routine."""

from collections.abc import Callable
from operator import attrgetter

from torchconv.problem import Routine

CONVOLUTION = ("source", "weight", "bias", "residual")
CORRELATION = ("grad", "source")


def of(launch: Callable[..., None], names: tuple[str, ...] = CONVOLUTION) -> Routine:
    """For a kernel that takes the inputs of these names, and then the result."""
    read = attrgetter(*names)
    return lambda inputs, outputs: launch(*read(inputs), outputs.result)
