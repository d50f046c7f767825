"""Gives our convolution to other people's subclasses of nn.Conv*d."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from torchconv.frontend import classes
from torchconv.frontend.rerouting import METHODS, Rerouting
from torchconv.frontend.rerouting import Reverted as Reverted  # Pickles of 0.1 name it here.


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


def hides_a_patch(theirs: type[nn.Module]) -> bool:
    """Whether our class would override a method that someone has put in PyTorch's."""
    name = "forward" if issubclass(theirs, nn.modules.conv._ConvTransposeNd) else "_conv_forward"
    code = getattr(getattr(theirs, name), "__code__", None)
    return code is None or code.co_filename != nn.Conv2d.extra_repr.__code__.co_filename
