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
from torchconv.model.fusion.capture import sizes, strides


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
    if (images := _as_images(tensor, order)) is not None:
        return steps.restore(images, False).as_strided(shape, wanted)
    return tensor.new_empty_strided(shape, wanted).copy_(tensor)


def _as_images(tensor: Tensor, order: Sequence[int]) -> Tensor | None:
    """A view that is channels-last, and would lie in that order if it were made contiguous.

    The axes that go before its innermost one are the batch, as a video's frames may be.
    """
    innermost = [axis for axis in order if tensor.stride(axis) == 1 and tensor.shape[axis] > 1]
    # A last axis tends to change its length, and a copy is compiled for its count of channels.
    if len(innermost) != 1 or innermost[0] in (order[0], order[-1], tensor.dim() - 1):
        return None
    place, moved = order.index(innermost[0]), tensor.permute(*order)
    if tensor.dim() - place > 4 or not moved.movedim(place, -1).is_contiguous():
        return None
    return moved.flatten(0, place - 1)


def unjoined(joined: Tensor, axis: int, shapes: Sequence[Sequence[int]]) -> Tensor:
    """The stack of the pieces of a concatenation, which had these shapes."""
    sizes.check([*map(tuple, shapes)], [tuple(shapes[0])] * len(shapes))
    return joined.unflatten(axis, (len(shapes), shapes[0][axis]))


def channels_first(tensor: Tensor, rank: int) -> Tensor:
    """Of one that broadcasts against a tensor whose last axis is its channels."""
    return tensor[(None,) * (rank - tensor.dim())].movedim(-1, 1)


def channels_last(tensor: Tensor) -> Tensor:
    return torch.movedim(tensor, 1, -1)


def last_piece(joined: Tensor, axis: int, others: Sequence[Tensor]) -> Tensor:
    start = sum(other.shape[axis] for other in others)
    return joined.narrow(axis, start, joined.shape[axis] - start)
