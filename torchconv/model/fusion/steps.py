"""What a fused graph calls as it runs. Pickles refer to these by name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv import _torch, activations, config
from torchconv.frontend import arguments, memory_calls, norm_layers
from torchconv.frontend.dispatch import Spelled, convolve
from torchconv.problem import Activation, Shape


@dataclass(eq=False)
class Convolution:
    name: str
    spelled: Spelled
    activation: Activation
    options: str
    promised: str | None  # the layout that the original was told to return
    norms: list[str] = field(default_factory=list)  # the names of those in the weight
    folded: list[str] = field(default_factory=list)  # those, and whatever else is in it
    # How the model added the residual, if it did that itself, and which operand the residual was.
    add: Callable[[Any, Any], Any] | None = None
    residual_first: bool = False
    weight_was: bool | None = None  # whether it was channels-last, before it was folded

    @property
    def is_floating(self) -> bool:
        """Whether autocast rounds its weight."""
        return True

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Any) -> Tensor:
        if self.norms and input.dim() != weight.dim():
            raise RuntimeError(f"{self.name} needs a batch dimension, as it holds a batch norm")
        options = config.moved(self.options)
        if self.add is None or self._fits(input, weight, residual):
            return convolve(input, weight, bias, residual, self.spelled, self.activation, options)
        result = convolve(input, weight, bias, None, self.spelled, None, options)
        return self.finish(result, residual)

    def finish(self, result: Tensor, residual: Any) -> Tensor:
        """Does what the epilogue would have, after a convolution that ran without it."""
        if self.add or residual is not None:
            operands = (residual, result) if self.residual_first else (result, residual)
            result = (self.add or torch.add)(*operands)
        return activations.apply(self.activation, result)

    def _fits(self, input: Tensor, weight: Tensor, residual: Any) -> bool:
        """Whether adding it neither broadcasts nor promotes."""
        return (
            isinstance(residual, Tensor)
            and residual.dtype == result_dtype(input)
            and residual.shape == self.result_shape(input, weight)
        )

    def result_shape(self, input: Tensor, weight: Tensor) -> tuple[int, ...]:
        if torch.compiler.is_compiling():
            call = arguments.parse(*self.spelled, Activation(), "")
            return arguments.check_shapes(input, weight, None, None, call)
        return convolved_shape(input.shape, weight.shape, self.spelled)

    def __str__(self) -> str:
        residual = ["residual"] if self.add else []
        activation = [] if self.activation.name == "none" else [self.activation.name]
        return " + ".join([self.name, *self.folded, *residual, *activation])


@dataclass(eq=False)
class ScaledConvolution(Convolution):
    """Holds arithmetic with tensors, which adds a batch dimension and undoes autocast's dtype."""

    constant_rank: int = 0

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None, residual: Any) -> Tensor:
        batched = input.dim() == weight.dim()
        if (batched and not _torch.has_autocast()) or (self.norms and not batched):
            return super().__call__(input, weight, bias, residual)
        result = convolve(input, weight, bias, None, self.spelled, None, config.moved(self.options))
        result = result.to(torch.promote_types(result.dtype, weight.dtype))
        return self.finish(result[None] if self.constant_rank > result.dim() else result, residual)


def result_dtype(input: Tensor) -> torch.dtype:
    """Of a convolution."""
    if _torch.has_autocast() and input.is_floating_point() and input.dtype != torch.float64:
        kind = input.device.type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else input.dtype
    return input.dtype


@functools.lru_cache(maxsize=1024)
def convolved_shape(input: Shape, weight: Shape, spelled: Spelled) -> tuple[int, ...]:
    first, second = (torch.empty(shape, device="meta") for shape in (input, weight))
    return arguments.check(first, second, None, None, arguments.parse(*spelled, Activation(), ""))


@dataclass(eq=False)
class Padding:
    function: Callable[..., Tensor]
    layers: tuple[Any, ...]  # its arguments after the input

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.function(input, *self.layers, *args, **kwargs)


@dataclass(eq=False)
class GroupNorm:
    """On a displaced tensor, which stays channels-last where our kernel can run."""

    activation: Activation
    options: str = ""

    def __call__(
        self, input: Tensor, was: bool, groups: int, weight: Any, bias: Any, eps: float
    ) -> Tensor:
        if memory_calls.is_ours(input):
            rest = (groups, weight, bias, eps, self.activation)
            options = _keeping_layout(self.options)
            if (result := norm_layers.group_norm(options, input, *rest)) is not None:
                return result
        return self.plainly(restore(input, was), was, groups, weight, bias, eps)

    def plainly(self, input: Tensor, _: bool, *arguments: Any) -> Tensor:
        result = F.group_norm(input, *arguments)
        return activations.apply(self.activation, result, inplace=not result.requires_grad)


@functools.lru_cache(maxsize=256)
def _keeping_layout(options: str) -> str:
    return config.merge(options, config.encode({"layout": "nhwc"}))


def after_group_norm(input: Tensor, was: bool) -> bool:
    """Only on a CPU does PyTorch's keep its input's layout."""
    return was and input.is_cpu and input.dim() > 3


def is_channels_last(tensor: Tensor) -> bool:
    """As a convolution judges its input."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if torch.compiler.is_compiling():
        return _torch.suggest_memory_format(tensor) == formats.get(tensor.dim())
    return tensor.dim() in formats and torch.ops.aten.is_strides_like_format(
        tensor, formats[tensor.dim()]
    )


def combine(first: Any, first_was: bool | None, second: Any, second_was: bool | None) -> bool:
    """Whether an elementwise result was channels-last in the original model.

    The first operand that shows a layout decides. `..._was` is None where its strides are its own.
    """
    for operand, was in ((first, first_was), (second, second_was)):
        shape = operand.shape if isinstance(operand, Tensor) else torch.Size()
        if len(shape) > 2 and shape[1] > 1 and shape[2:].numel() > 1:
            return operand.stride(1) == 1 if was is None else was
    return bool(first_was or second_was)


def join(tensors: list[Tensor], were: list[bool | None]) -> bool:
    """As `combine`, for a concatenation."""
    pairs = zip(tensors, were, strict=True)
    return all(is_channels_last(tensor) if was is None else was for tensor, was in pairs)


def restore(tensor: Tensor, was_channels_last: bool) -> Tensor:
    """Gives a tensor the strides that it had in the original model."""
    if was_channels_last or tensor.is_contiguous():
        return tensor
    # A sequence's length keeps changing, and a small one's copy takes less time than planning it.
    if memory_calls.is_ours(tensor) and (tensor.dim() > 3 or tensor.nbytes > 2**25):
        result = memory_calls.run(tensor, None, None, None, None, None, ("copy",), "")
        if result is not None:
            return result
    return tensor.contiguous()
