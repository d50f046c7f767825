"""Makes a copy of a model for inference."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from torchconv import config
from torchconv.config import Options
from torchconv.model import norms, selection
from torchconv.model.convert import Model, convert_layer
from torchconv.model.fusion import copying, rebuilding, tracing
from torchconv.model.fusion.replaying import Replayer
from torchconv.model.revert import unfuse

if TYPE_CHECKING:
    from typing_extensions import Unpack


def fuse(
    model: Model,
    exclude: str | Iterable[str] | None = None,
    overrides: Mapping[str, Options] | None = None,
    *,
    cuda_graphs: bool = False,
    **options: Unpack[Options],
) -> Model:
    """Returns a copy of `model` for inference, in eval mode. The arguments are `convert`'s.

    Batch norm is folded into the weights, bias, residual and activation run in the convolution,
    and activations stay channels-last from layer to layer. A first call captures the model's code,
    to fuse what lies between the convolutions. Print the copy to see what was fused.

    With `cuda_graphs`, calls of a shape that has come before replay a CUDA graph.
    """
    fused, selected, promised = converted_copy(model, exclude, overrides, options)
    fused.requires_grad_(False)
    for module, text in selected.items():
        # For the Python that is left. A batch norm has to stay recognisable, to be folded.
        if not isinstance(module, nn.modules.batchnorm._BatchNorm):
            norms.convert_layer(module, text)
    choices = {module: (selected.get(module), promised.get(module)) for module in fused.modules()}
    rebuilding.build(fused, choices, None, Replayer() if cuda_graphs else None)
    return fused


def converted_copy(
    model: Model,
    exclude: str | Iterable[str] | None,
    overrides: Mapping[str, Options] | None,
    options: Options,
) -> tuple[Model, dict[nn.Module, str], dict[nn.Module, Any]]:
    """With its modules' options, and the layouts that they had been told to return before."""
    selection.check_model(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("the model has lazy layers without weights yet: run it once, then fuse it")
    with torch.inference_mode(False), torch.no_grad():
        duplicate = copying.duplicate(model)
        unfuse(duplicate)
    # In a model that is in eval mode, a module in training mode was put there on purpose.
    if duplicate.training:
        duplicate.eval()
    selected = selection.select(duplicate, exclude, overrides, options)
    promised = {module: config.decode(_options(module)).get("layout") for module in selected}
    for module, text in selected.items():
        convert_layer(module, text)
    return duplicate, selected, promised


def _options(module: nn.Module) -> str:
    return getattr(module, "_options", "") if isinstance(module, tracing.Layer) else ""
