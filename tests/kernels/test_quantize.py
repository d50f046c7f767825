import pytest
import torch

from tests.kernels import offline
from tests.reference import in_layout
from torchconv import rounding
from torchconv.model.quantization import steps
from torchconv.model.quantization.steps import Window
from torchconv.problem import Operand

INT8, FLOAT8 = torch.int8, torch.float8_e4m3fn
STEM = Window((3, 3), (2, 2), (1, 1), (1, 1), False)
ODD = Window((2, 1, 3), (1, 2, 2), (1, 0, 1), (2, 1, 1), True)


@pytest.mark.usefixtures("poisoned")
# Triton's interpreter does not round to float8 as a GPU does.
@pytest.mark.parametrize("dtype", [INT8, pytest.param(FLOAT8, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("shape", "layout", "real", "window"),
    [
        ((2, 136, 37), "nhwc", torch.float16, None),
        ((2, 35, 8, 9), "nchw", torch.float32, None),
        ((2, 64, 13, 12), "nhwc", torch.float16, STEM),
        ((2, 64, 13, 12), "nhwc", None, STEM),
        ((2, 5, 4, 6, 8), "nchw", torch.float32, ODD),
    ],
)
def test_has_the_bits_of_pytorchs_operations(kernel_device, dtype, shape, layout, real, window):
    rank, x = len(shape) - 2, (torch.randn(shape) * 300).round() / 2 - 100
    x.view(-1)[[3, 50, 90]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    scale = torch.cat([torch.ones(2), torch.rand(shape[1] - 2) + 0.1]) if real else None
    x = x.to(real) if real else rounding.saturate(x, dtype)
    values = window.pool(x.float()) if window else x.float()
    values = values if scale is None else values * (1 / scale).view(-1, *[1] * rank)

    x = in_layout(x.float(), layout).to(kernel_device, x.dtype)
    scale = scale if scale is None else scale.to(kernel_device)
    result = steps._prepare(x, scale, dtype, rank, window)(x, scale)
    expected = rounding.saturate(values, dtype).float()
    torch.testing.assert_close(result.cpu().float(), expected, rtol=0, atol=0, equal_nan=True)
    assert (result.dtype, result.stride(1)) == (dtype, 1)


def compile_for_gpus():
    from torchconv.kernels.eight_bit import quantize

    source = Operand.packed((64, 64, 112, 112), "nhwc", torch.float16)
    with offline.collecting() as found:
        for dtype in (INT8, FLOAT8):
            target = Operand.packed((64, 64, 56, 56), "nhwc", dtype)
            quantize.prepare(offline.GPU, source, target, True, STEM[:4])
    offline.compile_all(found[:1])
    found[1].compile(90)


def test_compiles():
    offline.in_fresh_process(compile_for_gpus)
