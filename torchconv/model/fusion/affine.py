"""Reads what follows a convolution as a scale and a shift for each channel.

That is batch norm, and arithmetic with constants: a frozen batch norm, a layer scale, a number.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from torchconv.model.fusion import operations
from torchconv.model.fusion.constants import Constants, Place


@dataclass
class Link:
    node: fx.Node
    kind: str
    operands: tuple[Any, ...]  # constants
    rank: int = 0  # of the operand, if it can broadcast or promote the result


def chain(node: fx.Node, constants: Constants, weight: Tensor, channels: int) -> list[Link]:
    links: list[Link] = []
    while len(node.users) == 1:
        user = next(iter(node.users))
        read = _norm if user.target is F.batch_norm else _arithmetic
        if not (link := read(node, user, constants, weight, channels)):
            break
        links.append(link)
        node = user
    return links


def _norm(
    node: fx.Node, user: fx.Node, constants: Constants, weight: Tensor, channels: int
) -> Link | None:
    keywords = ("running_mean", "running_var", "weight", "bias")
    operands = (*(operations.argument(user, *at) for at in enumerate(keywords, 1)),)
    operands += (user.kwargs["eps"],)
    if user.kwargs["training"] is not False or None in operands[:2] or not constants.has(operands):
        return None
    fits = constants.value(operands[0], weight.dtype).shape == (channels,)
    return Link(user, "batch_norm", operands) if fits else None


def _arithmetic(
    node: fx.Node, user: fx.Node, constants: Constants, weight: Tensor, channels: int
) -> Link | None:
    kind = operations.name(user)
    if kind is None or kind not in operations.BINARY or len(user.args) != 2 or user.kwargs:
        return None
    first = user.args[0] is node
    operand = user.args[1 if first else 0]
    if not constants.has(operand) or not (first or kind in ("add", "mul")):
        return None
    if type(operand) in (int, float):
        return Link(user, kind, (operand,))
    sources = [getattr(*place) for place in constants.sources(operand)]
    if not sources or any((t.dtype, t.device) != (weight.dtype, weight.device) for t in sources):
        return None
    shape = constants.value(operand, weight.dtype).shape
    padded = (1,) * (weight.dim() - len(shape)) + shape
    if padded not in [(1, size, *[1] * (weight.dim() - 2)) for size in (1, channels)]:
        return None
    return Link(user, kind, (operand,), 0 if operations.is_in_place(user) else len(shape))


def spelled(convolution: Any, links: list[Link]) -> tuple[str, list[Place]]:
    """A text that is the same in another capture or process, and the tensors that it reads."""
    places: list[Place] = []

    def spell(node: fx.Node) -> Any:
        if node.op == "get_attr":
            places.append(node.meta["tensor"])
            return Tensor
        name = getattr(node.target, "__name__", node.target)
        return name, fx.map_arg((node.args, dict(node.kwargs)), spell)

    groups, output_padding = convolution.target.spelled[4:]
    parts = (
        groups,
        output_padding is None,
        convolution.args[2],
        [(x.kind, x.operands) for x in links],
    )
    return str(fx.map_arg(parts, spell)), places


def compose(
    links: list[Link], constants: Constants, shift: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The scale of the weight, and what becomes of `shift`, the convolution's bias."""
    scale = torch.ones_like(shift)
    for link in links:
        values = constants.value(link.operands, dtype)
        value = values[0].flatten() if isinstance(values[0], Tensor) else values[0]
        if link.kind == "batch_norm":
            mean, variance, gamma, beta, eps = values
            factor = (variance + eps).rsqrt() * (1 if gamma is None else gamma)
            scale, shift = scale * factor, (shift - mean) * factor + (0 if beta is None else beta)
        elif link.kind in ("add", "sub"):
            shift = shift + value if link.kind == "add" else shift - value
        elif link.kind == "mul":
            scale, shift = scale * value, shift * value
        else:
            scale, shift = scale / value, shift / value
    return scale, shift
