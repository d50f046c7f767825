"""Routes a convolution that also takes a group norm's statistics of its result, in inference.

It has no operator. A call that it doesn't take gives None, and the caller makes the usual one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, config, kernels
from torchconv.backends import rules
from torchconv.errors import Refusal
from torchconv.frontend import autocast, dispatch, eager
from torchconv.problem import Operand
from torchconv.runtime import native, sites
from torchconv.runtime.passes import Site


def convolve(*arguments: Any) -> Tensor | None:
    """Takes the input, weight, bias and residual, a `mean` and an `rstd` to fill, as `Problem` has
    them, and then the steps as `Spelled`, the activation, the options and eps."""
    return _CALL.routes[False](*arguments)


def _convolve(*arguments: Any) -> Tensor | None:
    tensors, call = arguments[:6], arguments[6:]
    if not eager.is_plain(*tensors):
        return None
    if torch.is_grad_enabled() and _torch.any_requires_grad(*tensors):
        return None
    taught = None
    if casts := _torch.has_autocast() and autocast.casts(tensors[:4]):
        tensors, taught = (*casts.inputs, *tensors[4:]), ([*casts.kinds, 0, 0], casts.dtype)
    facts = *call, config.thread.options, config.process_options
    if not (site := sites.find(facts, tensors, _site, tensors, *call)):
        return None
    lesson = None if site.is_interim else _CALL.lesson(*arguments)
    return eager.run_below_autograd(site, tensors, lesson, taught)


_CALL = native.Shortcut(_convolve, 6, config.INHERITED)


def _site(tensors: Any, spelled: Any, activation: Any, options: str, eps: float) -> Site | bool:
    """False where the statistics would stand in a plan's way, or no kernel could take them."""
    input, groups = tensors[0], tensors[4].shape[1]
    if input.dtype not in kernels.DTYPES or not eps > 0:
        return False
    try:
        if not input.is_cpu:
            kernels.require(input.device)
    except Refusal:
        return False
    if not (site := dispatch.site_for(tensors, spelled, activation, options, eps)):
        return False
    result = Operand.packed(site.spec.result_shape, site.spec.result_layout, input.dtype)
    is_taken = (
        result.layouts == ("nhwc",)
        and result.shape[1] % groups == 0
        and max(input.nbytes, result.nbytes) < rules.LARGE_BYTES["cuda"]
        and not isinstance(config.decode(site.spec.options).get("workspace_limit"), int)
    )
    return is_taken and site
