"""Adds a zero `F.pad` to the padding of the convolution after it, for `fuse` and torch.compile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torchconv import config
from torchconv.frontend import arguments
from torchconv.frontend.dispatch import Spelled
from torchconv.problem import Activation


def merged(args: Sequence[Any], kwargs: Any, spelled: Spelled, options: str) -> Spelled | None:
    """The call that takes the place of `F.pad(*args, **kwargs)` and of `spelled`, if one may."""
    given = dict(zip(("input", "pad", "mode", "value"), args, strict=False)) | kwargs
    amounts, call = given["pad"], arguments.parse(*spelled, Activation(), "")
    if not isinstance(amounts, (tuple, list)) or any(type(n) is not int or n < 0 for n in amounts):
        return None
    if not any(amounts):
        return spelled
    if given.get("mode", "constant") != "constant" or given.get("value") not in (None, 0):
        return None
    rank, flat = call.rank, call.flat_padding
    if flat is None or call.output_padding is not None or any(amounts[2 * rank :]):
        return None
    if "algorithm" in config.decode(options):
        return None  # It may not take the padding.
    added = [*amounts, *[0] * 2 * rank][: 2 * rank]
    axes = zip(flat[:rank], added[::2][::-1], flat[-rank:], added[1::2][::-1], strict=True)
    pairs = tuple((before + more, after + further) for before, more, after, further in axes)
    return rank, call.stride, pairs, call.dilation, call.groups, None
