"""Runs a model on the calibration batches, for its activations' ranges and its layers' errors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torchconv.model.quantization.scales import Statistics
from torchconv.model.quantization.steps import Layer, Step, quantize
from torchconv.model.quantization.weights import Weights


@dataclass
class Calibration:
    model: nn.Module
    steps: Sequence[Step]
    batches: Sequence[Any]

    def run(self, watcher: Callable[..., Any], batches: Sequence[Any]) -> None:
        """Has `watcher(step, *operands)` run each step."""
        for step in self.steps:
            step.watcher = watcher
        for batch in batches:
            # A model may change its input, and each batch runs more than once.
            batch = tree_map_only(Tensor, Tensor.clone, batch)
            if isinstance(batch, Mapping):
                self.model(**batch)
            else:
                self.model(*batch if isinstance(batch, (tuple, list)) else [batch])
        for step in self.steps:
            del step.watcher

    def statistics(self) -> dict[Weights, dict[str, Statistics]]:
        """Of the "input" and the "residual" of each layer that ran."""
        found: dict[Weights, dict[str, Statistics]] = defaultdict(dict)

        def watch(step: Step, *operands: Any) -> Any:
            result = step.run(*operands)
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
            result = step.run(*operands)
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
    return step.convolution(operands["input"], weight, bias, operands["residual"])
