"""Makes a copy of a model whose convolutions run in 8 bits."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor, nn

from torchconv import tuning
from torchconv.config import Options
from torchconv.model import entries
from torchconv.model.convert import Model
from torchconv.model.fusion import building, effects, tracing
from torchconv.model.fusion.folding import Folder
from torchconv.model.fusion.fuse import converted_copy
from torchconv.model.quantization import capturing, rewriting, speed
from torchconv.model.quantization.calibration import Calibration, detached
from torchconv.model.quantization.rewriting import Rewritten
from torchconv.model.quantization.steps import Layer
from torchconv.model.quantization.weights import Weights
from torchconv.problem import EIGHT_BIT
from torchconv.quantized import checks

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Below this range, a scale's reciprocal would not fit in float32.
_LEAST_RANGE = 1e-30
# A longer sum of int8 products could overflow int32.
_MOST_TERMS = 2**17 - 1


@overload
def convert(
    model: Model,
    calibration_batches: Iterable[Any] | None,
    dtype: torch.dtype = ...,
    *,
    max_error: float = ...,
    only_if_faster: bool = ...,
    exclude: str | Iterable[str] | None = ...,
    overrides: Mapping[str, Options] | None = ...,
    **options: Unpack[Options],
) -> Model: ...
@overload
def convert(
    model: Callable[..., Any],
    calibration_batches: Iterable[Any] | None,
    dtype: torch.dtype = ...,
    **keywords: Any,
) -> Any: ...
def convert(  # type: ignore[misc]
    model: Any,
    calibration_batches: Iterable[Any] | None,
    dtype: torch.dtype = torch.int8,
    *,
    max_error: float = 0.1,
    only_if_faster: bool = True,
    exclude: str | Iterable[str] | None = None,
    overrides: Mapping[str, Options] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Returns a fused copy of `model` for inference, with convolutions in int8 or float8_e4m3fn.

    A batch is the model's argument, a tuple or list of its arguments, or a dict of its keywords.
    With None for the batches, the copy is not calibrated, and is there to load the `state_dict` of
    one that was. Given a method, such as `vae.decode`, it calibrates through that, and returns the
    copy of the method's module.

    A layer keeps the model's dtype if 8 bits give its result a relative error over `max_error`, or,
    with `only_if_faster`, if they slow the model down on the first batch. `decisions` tells which
    did. The other arguments are `torchconv.fuse`'s.
    """
    if dtype not in EIGHT_BIT:
        raise ValueError(f"dtype={dtype!r} must be torch.int8 or torch.float8_e4m3fn")
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real):
        raise TypeError(f"max_error must be a number, not {type(max_error).__name__}")
    if not max_error >= 0:
        raise ValueError(f"max_error={max_error} must be 0 or more")
    batches = _listed(calibration_batches)
    module, entry = entries.method_of(model)
    copy, selected, promised = converted_copy(module, exclude, overrides, options)
    with torch.inference_mode(False), torch.no_grad(), tuning.waiting():
        building.evaluate_weights(copy, selected)
        scope = tracing.Scope(copy, selected, promised)
        # As `max_error` does, this judges a layer's result as a whole.
        folder = Folder(copy, per_channel=False)
        found = building.graphs(scope, folder, lone_layers=True)
        rewritten = rewriting.rewrite([trace for _, trace, _ in found], scope.options)
        for layer in copy.modules():
            if isinstance(layer, nn.modules.conv._ConvNd) and layer not in rewritten.weights:
                vars(layer).update(_account(layer, scope, rewritten))
        waiting = capturing.install(scope, found)
        if batches:
            changing = {p for p in copy.parameters() if effects.memory(p) in scope.changing}
            calibration = Calibration(
                copy, rewritten.steps, batches, folder.sources, changing, entry
            )
            _calibrate(calibration, rewritten.weights, dtype, max_error)
            if only_if_faster:
                speed.keep_only_faster(calibration)
            calibration.try_eight_bits()
        for layer, weights in rewritten.weights.items():
            weights.settle(layer)
    for captures in waiting:
        captures.starts = True
    return copy.requires_grad_(False)


def _account(layer: nn.Module, scope: tracing.Scope, rewritten: Rewritten) -> dict[str, Any]:
    """What `decisions` reads from a layer that has no `Weights` of its own."""
    if layer not in scope.options:
        return {"_not_quantized": "it is excluded"}
    weight = layer._parameters.get("weight")
    # Graphs read a tied weight from one of the layers that hold it.
    owner = layer if weight is None else scope.owners[id(weight)][0]
    if owner in rewritten.weights:
        return {"_tied_weights": rewritten.weights[owner]}
    untraced = "it is not a traced call on a fixed weight"
    return {"_not_quantized": rewritten.refused.get(owner, untraced)}


def _listed(batches: Iterable[Any] | None) -> list[Any]:
    if batches is None:
        return []
    if isinstance(batches, (Tensor, Mapping, str)) or not isinstance(batches, Iterable):
        raise TypeError(
            f"calibration_batches must be an iterable of batches, such as [images], and not "
            f"a {type(batches).__name__}"
        )
    # A loader may fill the same memory for each batch.
    listed = list(batches if type(batches) in (list, tuple) else map(detached, batches))
    if not listed:
        raise ValueError("calibration_batches is empty. To load a state_dict instead, pass None.")
    return listed


def _calibrate(
    calibration: Calibration, layers: Mapping[Any, Weights], dtype: torch.dtype, max_error: float
) -> None:
    for weights in layers.values():
        if weights.weight.is_cuda and torch.version.hip is None:
            checks.require_hardware(dtype, weights.weight.device)
    statistics = calibration.statistics()
    steps = {step.weights: step for step in calibration.steps if isinstance(step, Layer)}
    for layer, weights in layers.items():
        step, seen = steps[weights], statistics.get(weights, {})
        for name, values in seen.items():
            if not values.ranges.isfinite().all():
                raise ValueError(
                    f"in calibration, the {name} of {step.convolution.name} held inf or NaN"
                )
        seen = {name: v for name, v in seen.items() if v.ranges.max() >= _LEAST_RANGE}
        if step.convolution.spelled[5] is not None:
            weights.findings.reason = "it is transposed"
        elif weights.weight.dtype == torch.float64:
            weights.findings.reason = "8 bits cannot give float64"
        elif dtype == torch.int8 and weights.weight[0].numel() > _MOST_TERMS:
            weights.findings.reason = "its sums could overflow int32"
        elif weights not in statistics:
            weights.findings.reason = "calibration did not reach it in a traced module"
        elif "input" not in seen:
            weights.findings.reason = "its input was zero throughout calibration"
        else:
            weights.calibrate(layer.weight, dtype, seen["input"], seen.get("residual"))
    for weights, error in calibration.errors().items():
        within = error <= max_error
        weights.findings.error = error
        weights.findings.reason = "" if within else f"its error is over {max_error:g}"
        weights.run_in(dtype if within else None)
