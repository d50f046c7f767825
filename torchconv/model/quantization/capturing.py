"""Has a quantized copy capture the modules that could not be traced whole.

A capture takes an 8-bit layer in as a plain convolution, so that the rewrites of a fused copy
apply. The 8-bit steps are put back last, and then find their readers across the modules' edges.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from torchconv.model.fusion import building, region, tracing
from torchconv.model.fusion.capture import dry_run, entry
from torchconv.model.fusion.steps import Convolution
from torchconv.model.quantization import rewriting
from torchconv.model.quantization.steps import Entry, Layer, MaxPool
from torchconv.model.quantization.weights import Weights


class QuantizedRegion(region.Region):
    """Pickles name this class."""

    compiles = True

    def plain(self, value: Any, convolve: Callable[..., Tensor]) -> Any:
        if isinstance(value, Layer):
            return functools.partial(_convolve, convolve, value)
        if isinstance(value, MaxPool):
            return value.window.pool
        if isinstance(value, Entry):
            return lambda input: input
        return super().plain(value, convolve)

    @staticmethod
    def finish(graph: fx.Graph) -> None:
        owners = {}
        for node in graph.nodes:
            place = isinstance(node.target, Convolution) and node.args[1].meta.get("tensor")
            if place and isinstance(place[0], Weights) and place[1] == "qdata":
                owners[node], node.meta["is_step"] = place[0], True
        rewriting.put_steps(graph, owners, is_captured=True)
        for node in graph.find_nodes(op="get_attr"):
            if not node.users:
                graph.erase_node(node)


def _convolve(convolve: Callable[..., Tensor], layer: Layer, input: Tensor, residual: Any) -> Any:
    """A graph holds only while the tensors that it read do, so a load that decides anew ends it."""
    step, weights = layer.convolution, layer.weights
    if weights.dtype is None:
        return convolve(step, input, weights.weight, weights.bias, residual)
    # In 8 bits, a folded constant does not widen the result.
    plain = Convolution(**{x.name: getattr(step, x.name) for x in dataclasses.fields(Convolution)})
    return convolve(plain, input, weights.qdata, None, residual)


class QuantizedCaptures(entry.Captures):
    """Unless it `starts` captures, it only lets one from further out take the module in.

    Pickles name this class.
    """

    choices, starts = "_quantized_with", False

    def call(self, module: Any, python: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.starts or dry_run.thread.run:
            return super().call(module, python, args, kwargs)
        return python(module, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"starts": self.starts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.starts = state.pop("starts")
        super().__setstate__(state)


def install(scope: tracing.Scope, found: building.Found) -> list[QuantizedCaptures]:
    """Gives those that are to start captures once calibration, which watches traced steps, is over.

    A module that was traced whole gains too little to repay a capture's checks at each call.
    """
    for module in scope.names:
        choice = scope.options.get(module), scope.promised.get(module)
        vars(module)[QuantizedCaptures.choices] = choice
    entry.install(scope, None, QuantizedCaptures)
    starting = {m: vars(m)["_captures"] for m in scope.names if "_captures" in vars(m)}
    for module, trace, _ in found:
        vars(module).setdefault("_captures", QuantizedCaptures(module, scope.names[module], None))
        if not any(node.target in scope.options for node in trace.graph.nodes):
            starting.pop(module, None)
    region.install(found, QuantizedRegion)
    return [*starting.values()]
