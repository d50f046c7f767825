"""What a captured graph calls as it runs, besides convolutions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv import chain
from torchconv.frontend import memory_calls, norm_layers
from torchconv.model.fusion import steps
from torchconv.model.fusion.capture import strides


@dataclass(eq=False)
class Kept:
    """An operation that no rewrite may know."""

    function: Callable[..., Any]
    label: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclass(eq=False)
class Chained:
    chain: chain.Chain
    options: str
    label: str

    def __call__(self, *tensors: Tensor) -> Tensor:
        result = memory_calls.chain(self.chain, tensors, self.options)
        if result is not None:
            return result
        result = chain.evaluate(self.chain, tensors)
        # As from a padding by nothing, which in PyTorch still copies.
        return result.clone() if any(result is tensor for tensor in tensors) else result

    def __str__(self) -> str:
        return self.label


@dataclass(eq=False)
class Upsampling:
    options: str

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        is_ours = memory_calls.is_ours(input)
        result = norm_layers.interpolate(self.options, input, *args, **kwargs) if is_ours else None
        return F.interpolate(input, *args, **kwargs) if result is None else result


def restore(tensor: Tensor, order: Sequence[int], copies: bool = False) -> Tensor:
    """Packs it with its axes in that order, outermost first."""
    shape = tensor.shape
    wanted = strides.packed(shape, order)
    if strides.lies_as(tensor, wanted):
        same = tensor if tensor.stride() == wanted else tensor.as_strided(shape, wanted)
        return same.clone() if copies else same
    if sorted(order) == [*order]:
        return steps.restore(tensor, False)
    if order == (0, 2, 1, 3, 4) and shape[0] == 1:  # The frames were a batch of images.
        return steps.restore(tensor[0].transpose(0, 1), False).transpose(0, 1)[None]
    return tensor.new_empty_strided(shape, wanted).copy_(tensor)


def channels_first(tensor: Tensor, rank: int) -> Tensor:
    """Of one that broadcasts against a tensor whose last axis is its channels."""
    return tensor[(None,) * (rank - tensor.dim())].movedim(-1, 1)


def channels_last(tensor: Tensor) -> Tensor:
    return torch.movedim(tensor, 1, -1)


def last_piece(joined: Tensor, axis: int, others: Sequence[Tensor]) -> Tensor:
    start = sum(other.shape[axis] for other in others)
    return joined.narrow(axis, start, joined.shape[axis] - start)
