"""Mix-ins that decide whose convolution a layer with methods of its own calls."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchconv.frontend import arguments, calls, classes, lowering
from torchconv.frontend.dispatch import convolve
from torchconv.problem import Activation

METHODS = ("forward", "_conv_forward")


class Rerouting:
    """For a layer that calls torch.nn.functional itself. TorchScript still finds its `forward`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Reroute(self):
            return super().__call__(*args, **kwargs)  # type: ignore[misc]


class Patched(Rerouting):
    """For a layer that has been given a method of its own."""


def reroute_if_patched(layer: nn.Module) -> None:
    is_patched = any(name in vars(layer) for name in METHODS)
    if is_patched and not isinstance(layer, (Rerouting, Reverted)):
        classes.add(layer, Patched)


class _Reroute(TorchFunctionMode):
    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in calls.CONVOLUTIONS:
            input, weight, bias, spelled = calls.read(func, args, kwargs or {})
            # A layer inside this one that still calls PyTorch has been excluded.
            inner = (child.parameters() for child in self.layer._modules.values() if child)
            if not any(weight is other for parameters in inner for other in parameters):
                return convolve(input, weight, bias, None, spelled, None, self.layer._options)
        return func(*args, **kwargs or {})


class Reverted:
    """For a user's subclass of one of our layers, which has no class to go back to."""

    def _convolve(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None, *ends: Any) -> Any:
        padding, output_padding = ends
        steps = (self.stride, padding, self.dilation, self.groups, output_padding)
        activation = Activation(*self._activation)
        call = arguments.parse(len(self.kernel_size), *steps, activation, "")
        return lowering.with_pytorch(input, weight, bias, None, call)
