"""Rewrites a weight as the dense, channels-last weight of bundled groups.

A bundle's groups lie on the diagonal, with zeros between them. For an input gradient, the filter is
also mirrored and its channels change sides. The launch costs more than the copy, unless the filter
is long.
"""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from torchconv.jit import launch
from torchconv.kernels.common import products
from torchconv.kernels.common.sizes import cdiv
from torchconv.problem import Operand

_SIDE = 16


@triton.jit
def _bundle(
    weight: tl.tensor,
    bundled: tl.tensor,
    GROUPS: tl.constexpr,
    BUNDLE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TAPS: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    INPUT_STRIDE: tl.constexpr,
    TAP_STRIDE: tl.constexpr,
    MIRROR: tl.constexpr,
    FORM: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None, None]
    tap = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :, None]
    column = tl.program_id(2) * SIDE + tl.arange(0, SIDE)[None, None, :]
    mask = (row < GROUPS * OUTPUTS) & (tap < TAPS) & (column < BUNDLE * INPUTS)
    group = row // OUTPUTS
    index = group * (OUTPUTS * INPUTS * TAPS) + row % OUTPUTS * OUTPUT_STRIDE + tap * TAP_STRIDE
    if BUNDLE == 1:
        values = tl.load(weight + index + column * INPUT_STRIDE, mask)
    else:
        diagonal = column // INPUTS == group % BUNDLE
        values = tl.load(weight + index + column % INPUTS * INPUT_STRIDE, mask & diagonal, 0.0)
    if MIRROR:
        tap = TAPS - 1 - tap
    bundled = bundled + (row * TAPS + tap) * (BUNDLE * INPUTS) + column
    products.store(bundled, values, mask, GROUPS * OUTPUTS * TAPS * BUNDLE * INPUTS, FORM)


def prepare(
    device: torch.device,
    weight: Operand,
    groups: int,
    bundle: int,
    mirror: bool,
    form: products.Form,
) -> Callable[..., None]:
    """A function of (weight, bundled). The latter has `bundle * form.parts` times the elements."""
    outputs, inputs, taps = weight.shape[0] // groups, weight.shape[1], math.prod(weight.shape[2:])
    input_stride, tap_stride = (1, inputs) if "nhwc" in weight.layouts else (taps, 1)
    output_stride = inputs * taps
    if mirror:
        outputs, inputs, output_stride, input_stride = inputs, outputs, input_stride, output_stride
    return launch.prepare(
        _bundle,
        device,
        [cdiv(size, _SIDE) for size in (groups * outputs, taps, bundle * inputs)],
        {"weight": weight.dtype, "bundled": weight.dtype},
        {},
        {
            "GROUPS": groups,
            "BUNDLE": bundle,
            "OUTPUTS": outputs,
            "INPUTS": inputs,
            "TAPS": taps,
            "OUTPUT_STRIDE": output_stride,
            "INPUT_STRIDE": input_stride,
            "TAP_STRIDE": tap_stride,
            "MIRROR": mirror,
            "FORM": form,
            "SIDE": _SIDE,
        },
        warps=16,
    )
