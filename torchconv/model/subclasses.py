"""Gives our convolution to other people's subclasses of nn.Conv*d."""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchconv import arguments, lowering
from torchconv.dispatch import convolve
from torchconv.model import calls, classes
from torchconv.problem import Activation

METHODS = ("forward", "_conv_forward")


def converted(subclass: type[nn.Module], ours: type[nn.Module]) -> type[nn.Module]:
    """`subclass` with `ours` between it and PyTorch's layer, which is where `super()` leads."""
    own = [cls for cls in subclass.__mro__ if cls not in ours.__mro__]
    methods = [vars(cls).get(name) for cls in own for name in METHODS]
    inherits = all(_leaves_it_to_its_base(method) for method in methods if method)
    return classes.mix(subclass, None if inherits else Rerouting, ours)


def _leaves_it_to_its_base(method: Any) -> bool:
    """A wrong guess costs speed and nothing else."""
    code = getattr(inspect.unwrap(method), "__code__", None)
    names = set(code.co_names if code else ())
    others = names - {"_conv_forward"}
    return bool(names & {"super", "_conv_forward"}) and not any("conv" in n.lower() for n in others)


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
        classes.set_class(layer, classes.mix(classes.class_of(layer), Patched))


def hides_a_patch(theirs: type[nn.Module]) -> bool:
    """Whether our class would override a method that someone has put in PyTorch's."""
    name = "forward" if issubclass(theirs, nn.modules.conv._ConvTransposeNd) else "_conv_forward"
    code = getattr(getattr(theirs, name), "__code__", None)
    return code is None or code.co_filename != nn.Conv2d.extra_repr.__code__.co_filename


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
