"""Makes routines of kernels, which take their tensors in order."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch

from torchconv.jit import launch
from torchconv.kernels.common.epilogue import Epilogue
from torchconv.problem import Inputs, Operand, Outputs, Problem, Routine


def prepare(
    kernel: Any,
    problem: Problem,
    grid: Sequence[int],
    scalars: Mapping[str, launch.Scalar],
    constants: Mapping[str, Any],
    *,
    reads: Sequence[str] = ("source", "weight", "bias", "residual"),
    measures: bool = False,
    **options: Any,
) -> Routine:
    """As `launch.prepare`, for a kernel that takes the inputs that it `reads`, then the result.

    Their dtypes are the problem's, and so is the kernel's EPILOGUE if it has one. It may go on with
    `partials`, which are absent unless it `measures`.
    """
    read = attrgetter(*reads)
    operands = zip(kernel.arg_names, (*read(problem), problem.result), strict=False)
    tensors = {name: operand and operand.dtype for name, operand in operands}
    if "EPILOGUE" in kernel.arg_names:
        constants = {**constants, "EPILOGUE": Epilogue(*problem.activation)}
    if "partials" in kernel.arg_names[len(tensors) :]:
        tensors["partials"] = torch.float32 if measures else None
    run = launch.prepare(kernel, problem.device, grid, tensors, scalars, constants, **options)
    if len(tensors) > len(reads) + 1:
        return lambda inputs, outputs: run(*read(inputs), *outputs)
    return lambda inputs, outputs: run(*read(inputs), outputs.result)


def on_copy(
    routine: Routine, name: str, fill: Callable[..., None], copy: Operand, device: torch.device
) -> Routine:
    """Gives `routine`, for the input of this name, what `fill(input, copy)` makes of it."""
    place = Inputs._fields.index(name)

    def preceded(inputs: Inputs, outputs: Outputs) -> None:
        tensors = [*inputs]
        tensors[place] = copy.empty(device)
        fill(inputs[place], tensors[place])
        routine(Inputs._make(tensors), outputs)

    return preceded
