"""Test data in 8 bits, and what a quantized convolution should make of it, in float64."""

import math

import torch
import torch.nn.functional as F

from tests.reference import ACTIVATIONS, in_layout

INT8, FLOAT8 = DTYPES = (torch.int8, torch.float8_e4m3fn)
LIMITS = {INT8: (-128, 127), FLOAT8: (-448, 448)}
EVERYTHING = ("scale", "bias", "residual", "residual_scale", "out_scale")
# The relative error that docs/quantized.md allows beyond the rounding of the result.
BOUNDS = {INT8: 2e-6, FLOAT8: 2e-3}


def rounded(values, dtype):
    if dtype in LIMITS:
        values = values.clamp(*LIMITS[dtype])
    return (values.round() if dtype == INT8 else values).to(dtype)


def draw(
    case,
    dtype,
    device="cpu",
    layout="nhwc",
    terms=("scale",),
    out_dtype=torch.float32,
    residual_dtype=None,
    per_channel=True,
    activation=None,
):
    """The keywords of `quantized.conv` for a `Case`, with the epilogue's `terms`.

    With an `out_scale`, results spread past relu6's limit and a few 8-bit ones saturate.
    """
    input, weight, bias, like_output = case.tensors(device, layout=layout)
    spread = LIMITS[dtype][1] / 3
    size = LIMITS[out_dtype][1] / 2 if out_dtype in LIMITS else 4
    real = 4 if "out_scale" in terms else size

    def scale(value):
        return value * (0.5 + torch.rand(len(bias) if per_channel else (), device=device))

    stored = spread if "residual_scale" in terms else real / 2
    epilogue = {
        "scale": scale(real / spread**2 / math.sqrt(weight[0].numel())),
        "bias": bias * real / 2,
        "residual": in_layout(rounded(like_output * stored, residual_dtype or dtype), layout),
        "residual_scale": scale(real / 2 / stored),
        "out_scale": scale(real / size),
    }
    return {
        "input": in_layout(rounded(input * spread, dtype), layout),
        "weight": in_layout(rounded(torch.randn_like(weight) * spread, dtype), layout),
        **{name: getattr(case, name) for name in ("stride", "padding", "dilation", "groups")},
        **{name: epilogue[name] for name in terms},
        "out_dtype": out_dtype,
        "activation": activation,
    }


def expected(
    input,
    weight,
    bias=None,
    *,
    scale=1.0,
    out_dtype=None,
    out_scale=1.0,
    residual=None,
    residual_scale=1.0,
    activation=None,
    **steps,
):
    """Takes `quantized.conv`'s arguments. The result is neither rounded nor saturated."""
    rank = weight.dim() - 2

    def by_channel(values):
        return torch.as_tensor(values, dtype=torch.float64, device=input.device).view(
            -1, *[1] * rank
        )

    with torch.backends.cudnn.flags(enabled=False):
        operands = (tensor.double().contiguous() for tensor in (input, weight))
        result = getattr(F, f"conv{rank}d")(*operands, **steps) * by_channel(scale)
    if bias is not None:
        result += by_channel(bias)
    if residual is not None:
        result += residual.double() * by_channel(residual_scale)
    return ACTIVATIONS[activation](result) / by_channel(out_scale)


def assert_right(result, call):
    """Holds `result` to the stated bound, and each element to 20 times that."""
    exact, dtype = expected(**call), call.get("out_dtype", torch.float32)
    assert (result.shape, result.dtype) == (exact.shape, dtype)
    excess = (result.double() - exact).abs() - (rounded(exact, dtype).double() - exact).abs()
    # Only a GPU loses bits of a float8 sum.
    bound = BOUNDS[call["input"].dtype if result.is_cuda else INT8]
    size = exact.square().mean().sqrt()
    assert excess.square().mean().sqrt() <= bound * size
    assert excess.max() <= 20 * bound * size
