"""Operators that stand in for the functions in TorchScript, which cannot compile them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torchconv import _torch
from torchconv.frontend import ops
from torchconv.frontend.dispatch import convolve
from torchconv.problem import Activation

_Function = TypeVar("_Function", bound=Callable[..., Tensor])

_TENSORS = "Tensor input, Tensor weight, Tensor? bias=None"
_KEYWORDS = (
    "Tensor? residual=None, str? activation=None, str? algorithm=None, str? search=None, "
    "str? layout=None, str? precision=None, str? accumulate=None, bool? tensor_cores=None, "
    "str? workspace_limit=None, bool? deterministic=None, bool? transforms=None"
)


def _define(name: str, parameters: str, body: Callable[..., Tensor]) -> None:
    ops.library.define(f"{name}({parameters}) -> Tensor")
    ops.library.impl(name, body, "CompositeImplicitAutograd")


def scriptable(function: _Function) -> _Function:
    """Has TorchScript call an operator of the same name, which calls `function`."""
    name = function.__name__
    sizes = f"int[{name[-2]}]"
    if "transpose" in name:
        paddings = {"": f"{sizes} padding=0"}
        rest = f"{sizes} output_padding=0, int groups=1, {sizes} dilation=1, *"
    else:
        paddings = {"": f"{sizes} padding=0", ".padding": 'str padding="valid"'}
        rest = f"{sizes} dilation=1, int groups=1, *"
    overloads = {overload: f"{padding}, {rest}" for overload, padding in paddings.items()}
    # These come last, and so take only the calls that none of the others does.
    for overload, padding in ((".mode", paddings[""]), (".pairs", "Any? padding=None")):
        overloads[overload] = f'{padding}, {rest}, str padding_mode="zeros"'
    for overload, steps in overloads.items():
        _define(name + overload, f"{_TENSORS}, {sizes} stride=1, {steps}, {_KEYWORDS}", function)
    _torch.register_script_builtin(function, f"torchconv::{name}")
    return function


def _layer(input: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, groups, output_padding, activation, slope, options = rest
    spelled = (len(stride), stride, padding, dilation, groups, output_padding)
    return convolve(input, weight, bias, None, spelled, Activation(activation, slope), options)


for _name, _padding in (("layer", "int[]"), ("layer.padding", "str"), ("layer.pairs", "Any")):
    _define(
        _name,
        f"Tensor input, Tensor weight, Tensor? bias, int[] stride, {_padding} padding, "
        "int[] dilation, int groups, int[]? output_padding, str activation, float slope, "
        "str options",
        _layer,
    )
layer = torch.ops.torchconv.layer
