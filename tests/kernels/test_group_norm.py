import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.kernels import offline
from tests.model.checks import assert_same
from tests.reference import in_layout
from torchconv.problem import Activation, Operand


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("shape", "groups", "dtype", "affine"),
    [
        ((2, 72, 9, 15), 12, torch.float16, True),
        ((1, 5, 1500), 5, torch.float32, True),
        ((3, 64, 3, 4, 5), 1, torch.float32, False),
        pytest.param((2, 128, 301, 256), 32, torch.bfloat16, True, marks=pytest.mark.gpu),
    ],
)
def test_matches_float64_far_from_zero(kernel_device, shape, groups, dtype, affine):
    from torchconv.kernels.norm import group_norm

    x = torch.randn(shape) + torch.randn(*shape[:2], *[1] * (len(shape) - 2))
    x = in_layout((x + (1000 if dtype == torch.float32 else 10)).to(kernel_device, dtype), "nhwc")
    tensors = [x, *(torch.randn(shape[1]).to(x) if affine else None for _ in range(2))]
    operands = [None if t is None else Operand.of(t) for t in tensors]
    result = group_norm.prepare(kernel_device, *operands, groups, 0.1, Activation("silu"))(*tensors)
    x, weight, bias = (None if t is None else t.double().contiguous() for t in tensors)
    exact = F.silu(F.group_norm(x, groups, weight, bias, 0.1))
    # In float32 the mean itself is rounded, to 1000 times its epsilon.
    torch.testing.assert_close(result.double(), exact, rtol=torch.finfo(dtype).eps, atol=3e-4)
    assert result.stride(1) == 1


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("positions", "dtype"),
    [(8_001, torch.float32), pytest.param(2**20, torch.float16, marks=pytest.mark.gpu)],
)
def test_outliers_and_large_means_cost_no_precision(kernel_device, positions, dtype):
    from torchconv.kernels.norm import group_norm

    x = torch.randn(1, 8, positions)
    for channel, where in enumerate([0, slice(64), positions // 2, -1]):
        x[:, channel, where] = 3001.7
    x[:, 4] += 3000
    x[:, 5, 1:] += 3000
    x[:, 6] += torch.linspace(0, 3000, positions)
    x[:, 7] = 0.1 if dtype == torch.float16 else 2.0**70
    x = in_layout(x.to(kernel_device, dtype), "nhwc")
    run = group_norm.prepare(kernel_device, Operand.of(x), None, None, 8, 1e-5, Activation())
    wide = x.double().contiguous()
    variance, mean = torch.var_mean(wide, 2, correction=0, keepdim=True)
    exact = (wide - mean) * (variance + 1e-5).rsqrt()
    # What rounding the result costs, and rounding the mean and the variance to float32.
    allowed = torch.finfo(dtype).eps * exact.norm(dim=2) * (1 if dtype == torch.float16 else 4)
    allowed += 2**-23 * (mean * (variance + 1e-5).rsqrt()).expand_as(exact).norm(dim=2)
    result = run(x, None, None)
    assert ((result - exact).norm(dim=2) <= allowed).all()
    assert result[:, 7].abs().max() < 1e-5


@pytest.mark.usefixtures("no_tf32")
@pytest.mark.parametrize("shape", [(2, 4, 9), (2, 4, 9, 7)])
def test_a_fused_model_uses_it(kernel_device, monkeypatch, shape):
    conv = getattr(nn, f"Conv{len(shape) - 2}d")
    model = nn.Sequential(conv(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), conv(8, 8, 3))
    model, x = model.to(kernel_device), torch.randn(shape, device=kernel_device)
    expected, fused = model(x), torchconv.fuse(model, algorithm="aten", layout="nhwc")
    monkeypatch.delattr(F, "group_norm")
    assert_same(fused(x), expected)


def compile_for_gpus():
    from torchconv.kernels.norm import group_norm

    vector = Operand.packed((128,), "nchw", torch.float16)
    input = Operand.packed((2, 128, 512, 512), "nhwc", torch.float16)
    with offline.collecting() as found:
        group_norm.prepare(offline.GPU, input, vector, vector, 32, 1e-6, Activation("silu"))
    offline.compile_all(found)


def test_compiles():
    offline.in_fresh_process(compile_for_gpus)
