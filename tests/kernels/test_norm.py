"""The kernels of norms and upsampling, and PyTorch's plans for the same, against float64."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.kernels import offline
from tests.model.checks import assert_same
from tests.reference import in_layout, relative_error
from torchconv.backends import memory
from torchconv.backends.protocol import Effort
from torchconv.frontend import norm_layers
from torchconv.memory_problem import MemoryInputs, Settings
from torchconv.problem import LAYOUTS, Activation, Operand
from torchconv.runtime.memory_passes import MemoryPass, MemorySite
from torchconv.tuning import memory_check

pytestmark = pytest.mark.usefixtures("with_norms")
LARGE = pytest.mark.gpu

LAYERS = [
    (lambda: nn.BatchNorm1d(5), (37, 5)),
    (lambda: nn.BatchNorm1d(3, affine=False), (3, 3, 700)),
    (lambda: nn.BatchNorm1d(8), (2, 8, 21)),
    (lambda: nn.BatchNorm1d(8).eval(), (3, 8, 21)),
    (lambda: nn.BatchNorm3d(8), (3, 8, 2, 3, 4)),
    (lambda: nn.BatchNorm2d(40, momentum=0.3), (3, 40, 4, 6)),
    (lambda: nn.BatchNorm2d(8).eval(), (2, 8, 7, 7)),
    (lambda: nn.BatchNorm3d(1, track_running_stats=False), (2, 1, 5, 30, 30)),
    (lambda: nn.InstanceNorm1d(6), (3, 6, 50)),
    (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), (3, 4, 9, 8)),
    (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True).eval(), (3, 4, 9, 8)),
    (lambda: nn.InstanceNorm3d(16, affine=True), (2, 16, 3, 12, 20)),
    (lambda: nn.GroupNorm(12, 72), (2, 72, 9, 15)),
    (lambda: nn.GroupNorm(1, 300, affine=False), (2, 300, 3)),
    (lambda: nn.GroupNorm(2, 24), (5, 24)),
    *(
        pytest.param(*case, marks=LARGE)
        for case in [
            (lambda: nn.BatchNorm2d(64), (16, 64, 56, 56)),
            (lambda: nn.BatchNorm2d(1152), (32, 1152, 7, 7)),
            (lambda: nn.BatchNorm2d(144).eval(), (32, 144, 14, 14)),
            (lambda: nn.InstanceNorm3d(32, affine=True), (2, 32, 64, 64, 65)),
            (lambda: nn.GroupNorm(32, 128), (2, 128, 301, 256)),
        ]
    ),
]


def train_once(layer, x, grad):
    x = x.detach().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], grad.to(y)), *layer.buffers()


@pytest.mark.usefixtures("poisoned", "both_paths")
@pytest.mark.parametrize("backend", ["memory", "aten"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("make", "shape"), LAYERS)
def test_a_norm_matches_float64(kernel_device, only, make, shape, layout, backend):
    only(backend)
    stock = make().to(kernel_device)
    for tensor in (*stock.parameters(), *stock.buffers()):
        tensor.data.copy_(torch.rand(tensor.shape) + 0.5)
    half = backend == "memory" or kernel_device.type == "cuda"
    half = half and len(shape) > 3 and not isinstance(stock, nn.GroupNorm)
    x = torch.randn(shape) + 3 * torch.randn(shape[1], *[1] * (len(shape) - 2))
    x, grad = (t.to(kernel_device, torch.half if half else torch.float) for t in (x, x.cos() + 1))
    exact = train_once(copy.deepcopy(stock).double(), x.double(), grad)
    # The gradient comes in the other layout for some.
    tensors = in_layout(x, layout), in_layout(grad, LAYOUTS[shape[0] % 2])
    pytorchs = train_once(copy.deepcopy(stock), *tensors)
    found = train_once(torchconv.convert(stock, layout=layout), *tensors)
    for mine, theirs, right in zip(found, pytorchs, exact, strict=True):
        if not right.dim():
            assert mine == right
            continue
        allowed = 4e-4 if mine.dtype == torch.half else 2e-5
        if backend == "aten":
            # In eval mode it rounds each term of the weight's gradient to 16 bits.
            allowed = max(allowed, 1.01 * relative_error(theirs, right))
        assert relative_error(mine, right) < allowed
    assert Operand.of(found[0]).layouts == Operand.of(in_layout(x, layout)).layouts


class Activated(nn.BatchNorm2d):
    def forward(self, x):
        rest = (self.weight, self.bias, self.training, self.momentum, self.eps)
        return self.act(F.batch_norm(x, self.running_mean, self.running_var, *rest))


def activated(channels, act, **settings):
    layer = Activated(channels, **settings)
    layer.act = act
    return layer


def assert_one_pass_each_way(stock, x, layout, names):
    """`names` are the endings of the plans' names."""
    for tensor in (*stock.parameters(), *stock.buffers()):
        tensor.data.copy_(3 * torch.rand(tensor.shape) + 0.5)
    x = in_layout(x, layout)
    exact = train_once(copy.deepcopy(stock).double(), x.double(), grad := x.cos() + 1)
    ours = torchconv.convert(stock, layout=layout)
    for _ in range(3):
        found = train_once(copy.deepcopy(ours), x, grad)
    assert "Backward0" not in type(found[0].grad_fn).__name__  # as in PyTorch's nodes
    for mine, right in zip(found, exact, strict=True):
        allowed = max(2e-5, 0.4 * torch.finfo(mine.dtype).eps) if right.dim() else 0
        assert relative_error(mine, right) < allowed if right.dim() else mine == right
    with torchconv.record(everything=True) as calls:
        train_once(ours, x, grad)
    assert [call.algorithm.endswith(names) for call in calls] == [True, True]


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("backend", ["memory", "aten"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: activated(8, nn.SiLU(inplace=True)),
        lambda: activated(8, nn.SiLU()).eval(),
        lambda: activated(8, nn.ReLU(), affine=False),
        lambda: activated(8, nn.ReLU6()),
        lambda: activated(8, nn.LeakyReLU(0.2)),
        lambda: activated(8, nn.GELU()),
        lambda: activated(8, nn.GELU("tanh")),
        lambda: activated(8, nn.Hardswish()),
    ],
)
def test_a_batch_norm_and_its_activation_match_float64(kernel_device, only, make, backend):
    only(backend)
    stock, x = make().to(kernel_device), torch.randn(3, 8, 5, 7).to(kernel_device) + 1
    name = "aten" if backend == "aten" else "_small" if stock.training else "x16"
    assert_one_pass_each_way(stock, x, "nhwc", name)


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize(
    ("shape", "layout", "dtype", "name"),
    [
        ((3, 72, 10, 10), "nhwc", torch.float16, "_small"),
        ((3, 72, 10, 10), "nhwc", torch.float16, "x32"),
        ((3, 5, 30, 30), "nchw", torch.float32, "_small"),
        ((3, 5, 30, 30), "nchw", torch.float32, "x4"),
        pytest.param((128, 672, 14, 14), "nhwc", torch.bfloat16, "_small", marks=LARGE),
        pytest.param((16, 64, 40, 40), "nhwc", torch.bfloat16, "_small", marks=LARGE),
        pytest.param((32, 144, 56, 56), "nhwc", torch.bfloat16, "x64", marks=LARGE),
    ],
)
def test_several_runs_in_two_launches_and_in_three(
    kernel_device, only, monkeypatch, shape, layout, dtype, name
):
    only("memory")
    if name != "_small":
        monkeypatch.setattr("torchconv.kernels.norm.tiles._SMALL_BYTES", 0)
    x = torch.randn(shape) + torch.arange(shape[0]).view(-1, 1, 1, 1) % 3
    stock = activated(shape[1], nn.SiLU()).to(kernel_device)
    assert_one_pass_each_way(stock, x.to(kernel_device, dtype), layout, name)


def test_the_check_takes_values_at_a_kink_and_an_expanded_gradient(
    kernel_device, only, monkeypatch
):
    def at_the_kink(problem, seed=0):
        inputs = operands(problem, seed)
        if inputs.grad is not None:
            # The sum is 0 in float32, and a little more in float64.
            for tensor, value in zip(inputs[:3], (1 + 2**-23, 1, -1 - 2**-22), strict=True):
                tensor.fill_(value)
            inputs.mean.fill_(-(2**-23 + 2**-30)), inputs.rstd.fill_(1)
        return inputs

    only("memory")
    operands = memory_check.operands
    monkeypatch.setattr(memory_check, "operands", at_the_kink)
    layer = torchconv.convert(activated(8, nn.ReLU()).to(kernel_device))
    x = in_layout(torch.randn(3, 8, 5, 7, device=kernel_device), "nhwc")
    with torchconv.record(everything=True) as calls:
        layer(x).sum().backward()
    assert [call.backend for call in calls] == ["memory", "memory"]


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("operation", ["batch_norm", "instance_norm"])
def test_a_residual_comes_before_the_activation(kernel_device, only, monkeypatch, operation):
    only("memory")
    x, residual = (in_layout(t, "nhwc") for t in torch.randn(2, 3, 8, 5, 7).to(kernel_device))
    settings = Settings(operation, 8, True, 0.1, 1e-5, Activation("relu"))
    site = MemorySite(MemoryPass("forward", settings, "nhwc", "float32", ""))
    expected = getattr(F, operation)(x, None, None, None, None, True).add(residual).relu()
    torch.testing.assert_close(site.compute(MemoryInputs(x, residual=residual)).result, expected)


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("training", [False, True])
def test_pytorchs_plan_adds_up_an_instance_norms_gradients_as_pytorch_does(device, only, training):
    only("aten")
    stock = nn.InstanceNorm2d(4, affine=True, track_running_stats=True).to(device).train(training)
    x, grad = torch.randn(2, 5, 4, 9, 8, device=device)
    expected = train_once(copy.deepcopy(stock), x, grad)[2:4]
    found = train_once(torchconv.convert(stock), x, grad)[2:4]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("poisoned", "both_paths")
@pytest.mark.parametrize("backend", ["memory", "aten"])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((2, 8, 5, 7), {"scale_factor": 2}),
        ((2, 3, 5, 7), {"size": (15, 42)}),
        ((2, 3, 1, 1), {"scale_factor": 8}),
        ((3, 4, 9), {"scale_factor": 4}),
        ((2, 16, 3, 4, 5), {"scale_factor": (1, 2, 4)}),
        ((2, 4, 2, 3, 5), {"scale_factor": (3.0, 2.0, 1.0)}),
        pytest.param((2, 128, 80, 81), {"scale_factor": 2}, marks=LARGE),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_upsampling_is_exact(kernel_device, only, shape, settings, layout, backend):
    only(backend)
    stock = nn.Upsample(**settings)
    x = in_layout(torch.randint(-9, 9, shape).to(kernel_device, torch.half), layout)
    grad = stock(x).random_(-9, 9)
    exact = train_once(stock, x.double(), grad)
    found = train_once(torchconv.convert(stock), x, grad)
    assert all(torch.equal(a.double(), b) for a, b in zip(found, exact, strict=True))
    assert found[0].stride() == exact[0].stride()


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_activation_and_a_mean_far_from_zero(kernel_device, only, dtype):
    only("memory")
    x = torch.randn(2, 72, 9, 15) + torch.randn(2, 72, 1, 1)
    x = in_layout((x + (1000 if dtype == torch.float32 else 10)).to(kernel_device, dtype), "nhwc")
    weight, bias = torch.randn(2, 72).to(x)
    options = '{"layout": "nhwc"}'
    result = norm_layers.group_norm(options, x, 12, weight, bias, 0.1, Activation("silu"))
    exact = F.silu(F.group_norm(x.double().contiguous(), 12, weight.double(), bias.double(), 0.1))
    # In float32 the mean itself is rounded, to 1000 times its epsilon.
    torch.testing.assert_close(result.double(), exact, rtol=torch.finfo(dtype).eps, atol=3e-4)
    assert result.stride(1) == 1


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("positions", "dtype"),
    [(8_001, torch.float32), pytest.param(2**20, torch.float16, marks=LARGE)],
)
def test_outliers_and_large_means_cost_no_precision(kernel_device, only, positions, dtype, layout):
    only("memory")
    x = torch.randn(1, 8, positions)
    for channel, where in enumerate([0, slice(64), positions // 2, -1]):
        x[:, channel, where] = 3001.7
    x[:, 4] += 3000
    x[:, 5, 1:] += 3000
    x[:, 6] += torch.linspace(0, 3000, positions)
    x[:, 7] = 0.1 if dtype == torch.float16 else 2.0**70
    x = in_layout(x.to(kernel_device, dtype), layout)
    wide = x.double().contiguous()
    variance, mean = torch.var_mean(wide, 2, correction=0, keepdim=True)
    exact = (wide - mean) * (variance + 1e-5).rsqrt()
    # What rounding the result costs, and rounding the mean and the variance to float32.
    allowed = torch.finfo(dtype).eps * exact.norm(dim=2) * (1 if dtype == torch.float16 else 4)
    allowed += 2**-23 * (mean * (variance + 1e-5).rsqrt()).expand_as(exact).norm(dim=2)
    result = torchconv.convert(nn.InstanceNorm1d(8), layout=layout)(x)
    assert ((result - exact).norm(dim=2) <= allowed).all()
    assert result[:, 7].abs().max() < 1e-5


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_what_is_not_finite_stays_in_its_group(kernel_device, only, layout, value):
    only("memory")
    x = in_layout(torch.randn(2, 6, 5, 5, device=kernel_device), layout)
    x[1, 2, 3, 3] = value
    stock = nn.GroupNorm(3, 6, device=kernel_device)
    expected = stock(x.contiguous()).isnan()
    assert torch.equal(torchconv.convert(stock, layout=layout)(x).isnan(), expected)


@pytest.mark.usefixtures("no_tf32")
@pytest.mark.parametrize("shape", [(2, 4, 9), (2, 4, 9, 7)])
def test_a_fused_model_uses_it(kernel_device, only, shape):
    only("memory")
    conv = getattr(nn, f"Conv{len(shape) - 2}d")
    model = nn.Sequential(conv(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), conv(8, 8, 3))
    model, x = model.to(kernel_device), torch.randn(shape, device=kernel_device)
    expected, fused = model(x), torchconv.fuse(model, algorithm="aten", layout="nhwc")
    with torchconv.record(everything=True) as calls:
        assert_same(fused(x), expected)
    assert [(call.operation, call.layout) for call in calls][1] == ("chain", "nhwc")


def compile_for_gpus():
    cases = [
        (Settings("batch_norm", 128, True, 0.1, 1e-5), "nchw"),
        (Settings("batch_norm", 128, True, 0.1, 1e-5, Activation("silu")), "nhwc"),
        (Settings("group_norm", 32, True, 0.0, 1e-5), "nhwc"),
        *((Settings("upsample", scales=(2, 2)), layout) for layout in LAYOUTS),
    ]
    with offline.collecting() as found:
        for (settings, layout), way in itertools.product(cases, ("forward", "grad_input")):
            problem = offline.memory_problem(settings, (2, 128, 56, 56), way, layout)
            next(memory.candidates(problem, None, Effort.QUICK)).build()
    offline.compile_all(list(dict.fromkeys(found)), [90])


def test_compiles():
    offline.in_fresh_process(compile_for_gpus)
