"""Runs a model on the calibration batches, for its activations' ranges and its layers' errors."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torchconv import _torch, config
from torchconv.errors import UnsupportedError
from torchconv.model.fusion import references
from torchconv.model.fusion.history import Snapshot
from torchconv.model.fusion.sources import Sources
from torchconv.model.quantization.scales import Statistics
from torchconv.model.quantization.steps import Layer, Quantized, Step, quantize
from torchconv.model.quantization.weights import Weights

_DEMANDS = ("algorithm", "precision", "accumulate", "tensor_cores", "workspace_limit")


@dataclass
class Calibration:
    model: nn.Module
    steps: Sequence[Step]
    batches: Sequence[Any]
    folded: Mapping[nn.Module, Collection[str]]  # the tensors that the steps hold as constants
    changing: set[Tensor]  # the parameters that a call may change
    entry: str = "__call__"  # the model's method that takes the batches

    def run(self, watcher: Callable[..., Any], batches: Sequence[Any]) -> None:
        """Has `watcher(step, *operands)` run each step."""
        sources = {module: Sources(module, names) for module, names in self.folded.items()}
        for step in self.steps:
            step.watcher = watcher
        snapshot = self._snapshot()
        for batch in batches:
            # A model may change its input, and each batch runs more than once.
            self._call(detached(batch))
            self._check(sources)
        snapshot.restore()
        for step in self.steps:
            del step.watcher

    def _snapshot(self) -> Snapshot:
        """Without what hooks report to, or fixed parameters, which may take most of the memory."""
        tables = [
            vars(module)[name] for module in self.model.modules() for name in references.HOOKS
        ]
        hooks = {*map(id, tables)}

        def stop(value: Any) -> bool:
            is_fixed = isinstance(value, nn.Parameter) and value not in self.changing
            return is_fixed or id(value) in hooks or isinstance(value, Weights)

        return Snapshot([*tables, *references.reached([self.model], stop=stop)])

    def _check(self, sources: Mapping[nn.Module, Sources]) -> None:
        for path, module in self.model.named_modules():
            if module in sources and (changed := sources[module].changed(module)):
                raise RuntimeError(
                    f"a call of the model changed `{changed[0]}` in {path or 'the model'}, which "
                    "had been taken for a constant. Name that module in `exclude`."
                )

    def try_eight_bits(self) -> None:
        """Takes out of 8 bits the layers that no plan can run, before a user's call meets one."""
        layers = {step.weights for step in self.steps if isinstance(step, Layer)}
        layers = set(filter(_may_be_refused, layers))
        left = None
        # One that leaves changes the operands of its neighbours.
        while (count := sum(weights.dtype is not None for weights in layers)) not in (0, left):
            left = count
            self.run(_run_or_keep, self.batches[:1])

    def _call(self, batch: Any) -> None:
        call = getattr(self.model, self.entry)
        if isinstance(batch, Mapping):
            call(**batch)
            return
        arguments = batch if isinstance(batch, (tuple, list)) else [batch]
        try:
            call(*arguments)
        except TypeError as error:
            if len(arguments) < 2:
                raise
            raise TypeError(
                f"{error}. The model was called with the {len(arguments)} items of a calibration "
                "batch as its arguments. If some are labels, leave those out."
            ) from error

    def statistics(self) -> dict[Weights, dict[str, Statistics]]:
        """Of the "input" and the "residual" of each layer that ran."""
        found: dict[Weights, dict[str, Statistics]] = defaultdict(dict)

        def watch(step: Step, *operands: Any) -> Any:
            result = _run_or_keep(step, *operands)
            if isinstance(step, Layer) and result.numel():
                seen = found[step.weights]
                for name, tensor in _rounded_operands(step, *operands).items():
                    seen[name] = Statistics.of(tensor, step.rank).including(seen.get(name))
            return result

        self.run(watch, self.batches)
        return dict(found)

    def errors(self) -> dict[Weights, float]:
        """What rounding a layer's own operands does to its result, relative to that result.

        The products are not made in 8 bits, which would take a search for plans that may never run.
        """
        squares: dict[Weights, Any] = defaultdict(float)

        def watch(step: Step, *operands: Any) -> Any:
            result = _run_or_keep(step, *operands)
            if isinstance(step, Layer) and step.weights.qdata is not None:
                exact = result.float()
                norms = torch.stack([(_simulate(step, *operands) - exact).norm(), exact.norm()])
                squares[step.weights] += norms.cpu().double() ** 2
            return result

        self.run(watch, self.batches)
        return {
            weights: math.sqrt(error / size) if error else 0.0
            for weights, (error, size) in squares.items()
        }


def _may_be_refused(weights: Weights) -> bool:
    """A CPU has a reference that takes everything."""
    return weights.stored.is_cuda


def _run_or_keep(step: Step, *operands: Any) -> Any:
    try:
        return step.run(*operands)
    except UnsupportedError as error:
        return keep(step, error, *operands)


def keep(step: Step, error: UnsupportedError, *operands: Any) -> Tensor:
    """The result of a layer that was refused. If it was in 8 bits, it stays out of them."""
    if not isinstance(step, Layer):
        raise error
    weights, cause = step.weights, " ".join(str(error).split())
    if weights.dtype is not None:
        weights.run_in(None)
        weights.findings.reason = f"it cannot run in 8 bits: {cause}"
    input, residual = (x.dequantize(step.rank) if isinstance(x, Quantized) else x for x in operands)
    return _convolve(step, input, weights.weight, weights.bias, residual)


def _convolve(step: Layer, *operands: Any) -> Tensor:
    """An option that a layer cannot honour in the model's dtype may not bind it in 8 bits."""
    try:
        return step.convolution(*operands)
    except UnsupportedError:
        options = config.encode(dict.fromkeys(_DEMANDS, "auto"))
        return replace(step.convolution, options=options)(*operands)


def detached(batch: Any) -> Any:
    """A copy that shares no tensor or array with it."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone()
        held = references.reached([leaf], stop=lambda part: isinstance(part, nn.Module))
        if callable(leaf) or not any(isinstance(v, Tensor) or references.is_array(v) for v in held):
            return leaf
        memo = {id(v): copied(v) for v in held if isinstance(v, (Tensor, *references.SHARED))}
        return copy.deepcopy(leaf, memo)

    return _torch.tree_map(copied, batch)


def _rounded_operands(step: Layer, input: Tensor, residual: Any) -> dict[str, Tensor]:
    fits = step.fits(input, residual) and residual.is_floating_point()
    return {"input": input, "residual": residual} if fits else {"input": input}


def _simulate(step: Layer, input: Tensor, residual: Any) -> Tensor:
    weights, operands = step.weights, {"input": input, "residual": residual}
    for name, tensor in _rounded_operands(step, input, residual).items():
        if (scale := getattr(weights, f"{name}_scale")) is not None:
            rounded = quantize(tensor, scale, weights.qdata.dtype, step.rank).dequantize(step.rank)
            operands[name] = torch.empty_like(tensor).copy_(rounded)
    weight = torch.empty_like(weights.weight).copy_(weights.dequantized(weights.scale))
    bias = weights.shift.to(weight.dtype)
    return _convolve(step, operands["input"], weight, bias, operands["residual"])
