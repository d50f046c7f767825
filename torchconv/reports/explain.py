"""`explain`: every candidate for one pass, what a call would choose, and what would be faster."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torchconv import config, functional, quantized, tuning
from torchconv.config import Options
from torchconv.errors import UnsupportedError
from torchconv.frontend.arguments import Padding, Sizes
from torchconv.problem import DIRECTIONS, EIGHT_BIT, Inputs, Layout, Operand
from torchconv.reports import floor, interception, shapes, timing
from torchconv.reports.candidates import Census
from torchconv.reports.gains import Adviser
from torchconv.reports.interception import Task
from torchconv.reports.results import Advice, Convolution, Report
from torchconv.text import wording
from torchconv.tuning import measure

if TYPE_CHECKING:
    from typing_extensions import Unpack

TensorOrShape = Tensor | Sequence[int] | str

_logger = logging.getLogger("torchconv")


def explain(
    input: TensorOrShape,
    weight: TensorOrShape,
    bias: TensorOrShape | bool | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    direction: str = "forward",
    transposed: bool = False,
    output_padding: Sizes = 0,
    residual: TensorOrShape | bool | None = None,
    activation: str | nn.Module | None = None,
    scale: TensorOrShape | float | None = None,
    residual_scale: TensorOrShape | float | None = None,
    out_scale: TensorOrShape | float | None = None,
    out_dtype: torch.dtype | str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    advice: bool = True,
    **options: Unpack[Options],
) -> Report:
    """Times and checks every candidate for one pass of a convolution, or says why it can't run.

    It takes `conv2d`'s arguments at any rank. A shape may stand for any tensor, and True for `bias`
    or `residual`. Such tensors are made in `dtype` (float32), on `device` (the GPU, if any) and in
    the `layout` option (NCHW). `direction` is "forward", "grad_input" or "grad_weight".

    With int8 or float8 tensors it explains `quantized.conv`, and takes its scales and `out_dtype`.

    `advice=False` skips measuring other layouts, dtypes and channel counts. With
    `search="heuristic"` the candidates are ranked and none is timed.
    """
    if direction not in DIRECTIONS:
        valid = ", ".join(map(repr, DIRECTIONS))
        raise ValueError(f"direction={direction!r} is not valid. Use one of {valid}.")
    if output_padding not in (0, (0,)) and not transposed:
        raise ValueError(f"output_padding={output_padding!r} needs transposed=True")
    layout = config.decode(config.inherit(config.encode(options))).get("layout")
    make = _maker(
        [input, weight, bias, residual], dtype, device, "nhwc" if layout == "nhwc" else "nchw"
    )
    x, w = make("input", input), make("weight", weight)
    if not 3 <= w.dim() <= 5:
        raise ValueError(f"weight has shape {tuple(w.shape)}, but needs 3, 4 or 5 dimensions")

    function = getattr(functional, f"conv{'_transpose' if transposed else ''}{w.dim() - 2}d")
    keywords: dict[str, Any] = {"output_padding": output_padding} if transposed else {}
    scaling = _scaling(
        make, out_dtype, scale=scale, residual_scale=residual_scale, out_scale=out_scale
    )
    kinds = {"bias": x.dtype, "residual": x.dtype}
    if x.dtype in EIGHT_BIT:
        if transposed or direction != "forward":
            raise ValueError(f"{x.dtype} has only the forward pass, and no transposed convolution")
        function = quantized.conv
        kinds = {"bias": torch.float32, "residual": scaling.get("out_dtype", torch.float32)}
    elif scaling:
        raise ValueError(f"{next(iter(scaling))} is for int8 and float8 tensors, and not {x.dtype}")
    keywords |= {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    convolve = partial(function, **keywords, **options)

    if direction != "forward":
        return _report(*_last_pass(lambda: _gradient(convolve, x, w, direction)), advice)
    if bias is True or residual is True:
        output = _last_pass(lambda: convolve(x, w))[0].problem.result.shape
        bias = output[1:2] if bias is True else bias
        residual = output[w.dim() - x.dim() :] if residual is True else residual
    b, r = (
        None if given is None or given is False else make(name, given, kinds[name])
        for name, given in (("bias", bias), ("residual", residual))
    )
    epilogue = {"residual": r, "activation": activation, **scaling}
    return _report(*_last_pass(lambda: convolve(x, w, b, **epilogue)), advice)


def _scaling(
    make: Callable[..., Tensor], out_dtype: torch.dtype | str | None, **scales: Any
) -> dict[str, Any]:
    """Those of `quantized.conv`'s own keywords that were given."""
    keywords = {name: scale for name, scale in scales.items() if scale is not None}
    for name, scale in keywords.items():
        if isinstance(scale, Sequence):
            keywords[name] = make(name, scale, torch.float32).fill_(1)
    return keywords | ({} if out_dtype is None else {"out_dtype": shapes.parse_dtype(out_dtype)})


def _maker(
    given: Sequence[object],
    dtype: torch.dtype | str | None,
    device: torch.device | str | int | None,
    layout: Layout,
) -> Callable[..., Tensor]:
    """A function that passes a tensor on, and makes one like it from a shape."""
    model = next((value for value in given if isinstance(value, Tensor)), None)
    kind = torch.float32 if dtype is None else shapes.parse_dtype(dtype)
    default = "cuda" if torch.cuda.is_available() else "cpu"
    place = torch.device(default if device is None else device)
    if model is not None:
        elsewhere = place.type != model.device.type or place.index not in (None, model.device.index)
        if (dtype is not None and kind != model.dtype) or (device is not None and elsewhere):
            raise ValueError(
                f"dtype={dtype!r} and device={device!r} are for shapes, and a tensor is "
                f"{model.dtype} on {model.device}. Convert the tensors, or give only shapes."
            )
        kind, place = model.dtype, model.device
    interception.require_measurable(kind, place)

    def make(name: str, value: Any, kind: torch.dtype = kind) -> Tensor:
        if isinstance(value, Tensor):
            return value
        operand = Operand.packed(shapes.parse_shape(name, value), layout, kind)
        return interception.generate(operand, place)

    return make


def _gradient(convolve: Callable[..., Tensor], x: Tensor, w: Tensor, direction: str) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        x, w = (t.clone() if t.is_inference() else t.detach() for t in (x, w))
        wanted = (x if direction == "grad_input" else w).requires_grad_()
        result = convolve(x, w)
        grad = interception.generate(Operand.of(result), result.device)
        torch.autograd.grad(result, wanted, grad)


def _last_pass(call: Callable[[], object]) -> tuple[Task, Inputs]:
    found = interception.passes_of(call)
    if not found:
        raise ValueError("a tensor is empty, so there is nothing to compute or to explain")
    return found[-1]


@torch.no_grad()
def _report(task: Task, inputs: Inputs, advise: bool) -> Report:
    problem, policy = task.problem, task.policy
    advice: list[Advice] = []
    _logger.info("choosing a plan for %s", problem)
    try:
        chosen, _ = tuning.choose(problem, policy, inputs)
    except (UnsupportedError, torch.OutOfMemoryError) as error:
        chosen = None
        advice.append(Advice("unsupported", str(error)))

    policy = replace(policy, precision=chosen.precision) if chosen else policy
    sets = [] if policy.search == "heuristic" else measure.rotation(inputs)
    census = Census(problem, policy, chosen, sets)
    least = floor.floor(problem, policy) if sets else None
    pytorch_us = timing.pytorch_us(task, sets) if sets else None
    if advise and census.chosen_timing:
        advice += Adviser(task, census, census.chosen_timing, least).advise()
    return Report(
        convolution=Convolution.of(problem, policy),
        device=wording.device(problem.device),
        options=task.options,
        chosen=census.chosen,
        pytorch_time_us=pytorch_us,
        floor_us=least.time_us if least else None,
        bound=least.bound if least else None,
        advice=advice,
        candidates=census.candidates,
        absent_backends=census.absent_backends,
    )
