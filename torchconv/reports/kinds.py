"""Sorts the events of PyTorch's profiler into kinds of work."""

from __future__ import annotations

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

CONVOLUTIONS, NORMS, ELEMENTWISE = "convolutions", "norms", "activations, elementwise"
PADDING, CONCATENATION, UPSAMPLING = "padding", "concatenation", "upsampling"
COPIES, PRODUCTS, OTHER = "layout copies, casts", "matrix products, attention", "other"

# The first that matches an operator's name, less its "_backward" and the underscores around it.
_OPERATORS = {
    CONVOLUTIONS: r"conv(olution|\dd|_)",
    NORMS: r"_norm(_|$)|^norm$",
    PADDING: r"(^|_)pad(\dd|_nd|_circular)?$",
    CONCATENATION: r"^(cat|concat|concatenate|[hvd]?stack)$",
    UPSAMPLING: r"upsample|pixel_shuffle",
    COPIES: r"^(contiguous|clone|copy|to|to_copy|type_as|reshape|flatten)$",
    PRODUCTS: r"^(linear|matmul|b?mm|addb?mm|baddbmm|einsum)$|attention",
    # Those that PyTorch does not tag as pointwise.
    ELEMENTWISE: r"elu|^glu$|hard(swish|sigmoid|tanh)|mish|softplus|sigmoid|threshold|dropout",
}
# The first that matches the module of one of our kernels. The others are parts of convolutions.
_MODULES = {
    NORMS: r"\.norm\b",
    UPSAMPLING: r"\.upsample$",
    CONVOLUTIONS: r"\.patches$",
    COPIES: r"\.copy\b",
    ELEMENTWISE: r"\.(quantize|elementwise)\b",
}
_LIBRARY_TRANSPOSES = r"nchwToNhwc|nhwcToNchw|tensorTransform"
_LIBRARY_KERNELS = r"(?i)cudnn|cublas|cutlass|xmma|nvjet|gem[mv]|conv|fprop|[dw]grad|winograd|fft"


class Work(NamedTuple):
    kind: str
    name: str  # of PyTorch's operator, or else of the kernel
    time_us: float


def of(events: Iterable[Any], on_gpu: bool) -> Iterator[Work]:
    """Each kernel's time goes to the outermost operator that launched it. A CPU has no kernels."""
    operators, kernels = [], []
    for event in events:
        if event.device_type() != torch.autograd.DeviceType.CPU:
            kernels += [] if event.is_user_annotation() else [event]
        elif event.name().startswith("aten::"):
            operators.append(event)
    callers: dict[int, str] = {}  # by the id of each operator inside them
    running: dict[int, tuple[str, int]] = {}  # on each thread, with its end
    for event in sorted(operators, key=lambda event: (event.start_ns(), -event.end_ns())):
        name, end = running.get(event.start_thread_id(), ("", 0))
        if event.start_ns() >= end:
            name = event.name().removeprefix("aten::")
            running[event.start_thread_id()] = name, event.end_ns()
            if not on_gpu:
                yield Work(of_operator(name), name, event.duration_ns() / 1e3)
        callers[event.correlation_id()] = name
    ours = _our_kernels()
    for event in kernels:
        kernel, caller = event.name(), callers.get(event.linked_correlation_id())
        if re.search(_LIBRARY_TRANSPOSES, kernel):
            kind, name = COPIES, "cuDNN's transposes"
        elif kernel in ours:
            kind, name = ours[kernel], "torchconv"
        elif kernel.startswith("chain_"):  # Generated, and so in no module.
            kind, name = ELEMENTWISE, "torchconv"
        elif caller:
            kind, name = of_operator(caller), caller
        elif re.search(_LIBRARY_KERNELS, kernel):  # We call cuDNN and cuBLAS with no operator.
            kind, name = CONVOLUTIONS, "torchconv"
        else:
            kind, name = OTHER, kernel[:32]
        yield Work(kind, name, event.duration_ns() / 1e3)


@functools.cache
def of_operator(name: str) -> str:
    name = name.replace("_backward", "").strip("_")
    for kind, pattern in _OPERATORS.items():
        if re.search(pattern, name):
            return kind
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return ELEMENTWISE if any(torch.Tag.pointwise in one.tags for one in overloads) else OTHER


def _our_kernels() -> dict[str, str]:
    """The kind of each Triton function that has been imported, by the name that the GPU gives."""
    found: dict[str, set[str]] = defaultdict(set)
    for path, module in [*sys.modules.items()]:
        if path.startswith("torchconv.kernels."):
            kind = next((k for k, where in _MODULES.items() if re.search(where, path)), None)
            for name, value in vars(module).items():
                if getattr(getattr(value, "fn", None), "__module__", None) == path:
                    found[name].add(kind or CONVOLUTIONS)
    return {name: kinds.pop() if len(kinds) == 1 else CONVOLUTIONS for name, kinds in found.items()}
