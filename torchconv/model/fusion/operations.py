"""What is known about the functions and tensor methods in a graph. Of any other, nothing is."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from torchconv import _torch
from torchconv.model.fusion.steps import Convolution, Padding
from torchconv.problem import EIGHT_BIT, Activation

LITERALS = (int, float, complex, str, slice, type(None), type(...), torch.Size)
LITERALS += (torch.dtype, torch.device, torch.memory_format)  # type: ignore[assignment]

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
AUGMENTED = {getattr(operator, f"i{name}") for name in _OPERATORS.split()}

# A result has the layout of the first operand, on every device.
UNARY = {"relu", "relu6", "leaky_relu", "gelu", "silu", "hardswish", "hardtanh", "hardsigmoid"}
UNARY |= {"sigmoid", "tanh", "elu", "mish", "softplus", "neg", "abs", "exp", "batch_norm"}
UNARY |= {"max_pool2d", "max_pool3d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate"}
UNARY |= {"same_padding"}
BINARY = {"add", "sub", "mul", "div", "truediv"}
# A result is new, and has the same strides whatever the layout of the operand.
BLIND = {"layer_norm", "linear", "mean", "sum", "size", "dim", "numel"}
# A result is new.
FRESH = {"group_norm", "instance_norm", "softmax", "avg_pool3d", "adaptive_avg_pool3d", "pad"}

_KNOWN = UNARY | BINARY | BLIND | FRESH | {"cat", "permute", "transpose"}
_NAMES = {
    getattr(library, spelled): name
    for library in (torch, F, operator)
    for name in _KNOWN
    for spelled in (name, f"{name}_", f"i{name}")
    if hasattr(library, spelled) and (library is F or name != "batch_norm")
}
_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}


def name(node: fx.Node) -> str | None:
    """Of a known operation, however it is spelled, in place or not."""
    if not node.args or "out" in node.kwargs:
        return None
    if node.op == "call_method":
        spelled = str(node.target).removesuffix("_")
        return spelled if spelled in _KNOWN and node.target != "transpose_" else None
    if isinstance(node.target, Padding):
        return "same_padding"
    if node.target is getattr:
        return "size" if node.args[1] in ("shape", "ndim", "dtype", "device") else None
    return _NAMES.get(node.target) if node.op == "call_function" else None


def is_in_place(node: fx.Node) -> bool:
    """For a known operation. The functions that take `inplace` always hand it on as a keyword."""
    spelled = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return node.target in AUGMENTED or spelled.endswith("_") or bool(node.kwargs.get("inplace"))


def is_pure(node: fx.Node) -> bool:
    if "writes" in node.meta:  # A capture has seen what it does.
        return not node.meta["writes"]
    if node.op == "get_attr" or isinstance(node.target, Convolution):
        return True
    if node.target in (operator.eq, _torch.assertion):
        return True
    return name(node) is not None and not is_in_place(node)


def has_8_bits(convolution: Any) -> bool:
    """For one in a captured graph."""
    return convolution.args[1].meta["val"].dtype in EIGHT_BIT


def between(node: fx.Node, end: fx.Node | None = None) -> Iterator[fx.Node]:
    """The nodes after `node` and before `end`, or all that follow it."""
    while (node := node.next) is not end and node.op != "root":
        yield node


def passes_through(target: Any, args: Any, kwargs: Any) -> bool:
    """Whether the call returns its first argument itself."""
    if target in _DROPOUTS:
        return kwargs.get("training") is False
    where = getattr(target, "__module__", None), getattr(target, "__name__", None)
    if where == ("torchvision.ops.stochastic_depth", "stochastic_depth"):
        return len(args) == 4 and args[3] is False
    return False


def argument(node: fx.Node, index: int, keyword: str, default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(keyword, default)


def activation(node: fx.Node) -> Activation | None:
    kind = name(node)
    if len(node.all_input_nodes) != 1:
        return None
    if kind in ("relu", "relu6", "silu", "hardswish"):
        return Activation(kind)
    if kind == "leaky_relu":
        return Activation(kind, float(argument(node, 1, "negative_slope", 0.01)))
    if kind == "gelu":
        forms = {"none": Activation("gelu"), "tanh": Activation("gelu_tanh")}
        return forms.get(argument(node, 1, "approximate", "none"))
    if kind == "hardtanh" and (argument(node, 1, "min_val"), argument(node, 2, "max_val")) == (
        0,
        6,
    ):
        return Activation("relu6")
    return None
