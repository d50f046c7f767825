"""The rule that folds a nearest upsampling, and what the torch.compile backend absorbs."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import torchconv
from tests.model.checks import assert_same
from tests.reference import in_layout, relative_error
from torchconv.frontend.dispatch import convolve
from torchconv.frontend.gradients import layout_of
from torchconv.model import upsampling
from torchconv.problem import LAYOUTS

pytestmark = pytest.mark.usefixtures("no_tf32")


def folded(x, w, factors, padding=1, groups=1):
    call = upsampling.transposed((len(factors), 1, padding, 1, groups, None), w, factors, "")
    return convolve(*upsampling.operands(x, w, factors, groups), None, None, call, None, "")


def unfolded(x, w, factors, padding=1, groups=1):
    large = F.interpolate(x, scale_factor=factors)
    return getattr(F, f"conv{len(factors)}d")(large, w, None, 1, padding, 1, groups)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("factors", "filter", "padding", "groups"),
    [
        ((2,), (3,), 1, 1),
        ((8,), (7,), "same", 2),
        ((2, 2), (3, 3), 1, 1),
        ((2, 2), (3, 3), 0, 4),
        ((3, 2), (5, 2), (4, 1), 2),
        ((1, 2, 2), (3, 3, 3), 1, 1),
        ((2, 2, 2), (1, 3, 3), (0, 1, 1), 2),
    ],
)
def test_results_and_gradients_are_exact(factors, filter, padding, groups, layout):
    shapes = (2, 4, *(3, 4, 5)[: len(factors)]), (8, 4 // groups, *filter)
    x, w = (in_layout(torch.randint(-3, 4, s).double(), layout).requires_grad_() for s in shapes)
    found, expected = (
        (y := f(x, w, factors, padding, groups), *torch.autograd.grad(y.square().sum(), (x, w)))
        for f in (folded, unfolded)
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert layout_of(upsampling.operands(x, w, factors, groups)[1]) == layout


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_pytorch_repeats_for_every_factor_that_is_taken(mode):
    x = torch.arange(2.0**15).view(1, 1, -1)
    taken = [f for f in range(64) if upsampling.factors_of((x, None, f, mode), {}, 1)]
    assert taken == [*range(2, 9)]
    for factor in taken:
        assert torch.equal(F.interpolate(x, None, factor, mode), x.repeat_interleave(factor, -1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_taps_are_rounded_once(dtype):
    x, w = torch.randn(1, 8, 4, 4).to(dtype), torch.randn(8, 8, 3, 3).to(dtype)
    exact = upsampling.operands(x.double(), w.double(), (2, 2), 1)[1]
    assert torch.equal(upsampling.operands(x, w, (2, 2), 1)[1], exact.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_errors_stay_within_twice_pytorchs(dtype, device, without_inductor, monkeypatch):
    if device.type == "cuda":
        monkeypatch.setattr(upsampling, "pays", lambda *_: True)
    shapes = (2, 32, 9, 8), (32, 32, 3, 3), (2, 32, 18, 16)
    *tensors, grad = (torch.randn(shape, device=device).to(dtype) for shape in shapes)

    def run(function, dtype):
        given = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        result = function(*given, (2, 2))
        return result, *torch.autograd.grad(result, given, grad.to(dtype))

    torch.compiler.reset()
    with torchconv.options(search="heuristic"), torchconv.record() as calls:
        ours = run(torch.compile(unfolded, backend="torchconv", fullgraph=True), dtype)
    assert calls[0].transposed == (device.type == "cuda")
    for mine, stock, exact in zip(
        ours, run(unfolded, dtype), run(unfolded, torch.float64), strict=True
    ):
        assert relative_error(mine, exact) < 2 * relative_error(stock, exact)


@pytest.mark.parametrize("autocast", [False, True])
def test_sums_of_taps_do_not_overflow_float16(autocast, device):
    x, w = torch.rand(1, 2, 4, 4, device=device) / 16, torch.randn(3, 2, 3, 3, device=device)
    w[0, 1] = 60000
    given = (x, w) if autocast else (x.half(), w.half())
    with torch.autocast(device.type, torch.float16, enabled=autocast):
        result = folded(*given, (2, 2))
    exact = unfolded(x.double(), w.double(), (2, 2))
    assert all(relative_error(result[:, k], exact[:, k]) < 2e-3 for k in range(3))


def test_an_infinity_reaches_the_same_results():
    x, w = torch.randn(1, 2, 6, 6).double(), torch.randn(3, 2, 3, 3).double()
    x[0, 1, 2, 3] = torch.inf
    assert torch.equal(folded(x, w, (2, 2)).isfinite(), unfolded(x, w, (2, 2)).isfinite())


def test_on_a_gpu_it_takes_an_input_that_outweighs_the_weight():
    with FakeTensorMode():
        weight = torch.empty(512, 512, 3, 3, dtype=torch.bfloat16, device="cuda")
    assert upsampling.pays((1, 512, 128, 128), weight, (2, 2), 8)
    assert not upsampling.pays((1, 512, 16, 16), weight, (2, 2), 2)


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.valid = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3)
        self.down, self.up = nn.Conv2d(8, 8, 3, 2), nn.Upsample(scale_factor=2)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def changes_the_source(s, x):
    x = x * 2
    padded, large = F.pad(x, (2, 0)), s.up(x)
    x.add_(1)
    return s.valid(padded).sum() + s.a(large)


def changes_the_result(s, x):
    return s.a(s.up(x).add_(1)).sum() + s.valid(F.pad(x, (2, 0)).add_(1))


# The function, and for each pass its padding or that it is transposed.
CASES = {
    "layer": (lambda s, x: s.a(s.up(x)).relu(), ["transposed"]),
    "casts": (
        lambda s, x: s.a(F.interpolate(x.double(), None, (2.0, 2.0), "nearest-exact").type_as(x)),
        ["transposed"],
    ),
    "padded_between": (lambda s, x: s.valid(F.pad(s.up(x), [1] * 4)), ["transposed"]),
    "unevenly_between": (lambda s, x: s.valid(F.pad(s.up(x), (1, 0))), [((0, 0), (1, 0))]),
    "downsampling": (lambda s, x: s.down(F.pad(x, (0, 1, 0, 1), value=0)), [((0, 1), (0, 1))]),
    "added": (lambda s, x: s.a(F.pad(x, (1, 1, 0, 0, 0, 0))), [(1, 2)]),
    "changes_the_source": (changes_the_source, [((0, 0), (2, 0)), "transposed"]),
    "changes_the_result": (changes_the_result, [(1, 1), (0, 0)]),
    "used_twice": (lambda s, x: s.a(y := s.up(x)) + y, [(1, 1)]),
    "strided": (lambda s, x: s.down(s.up(x)), [(0, 0)]),
    "bilinear": (lambda s, x: s.a(F.interpolate(x, None, 2, "bilinear")), [(1, 1)]),
    "fraction": (lambda s, x: s.a(F.interpolate(x, scale_factor=2.5)), [(1, 1)]),
    "ones": (lambda s, x: s.valid(F.pad(x, (1, 0), value=1)), [(0, 0)]),
    "reflected": (lambda s, x: s.valid(F.pad(x, (1, 0, 0, 0), "reflect")), [(0, 0)]),
    "cropped": (lambda s, x: s.valid(F.pad(x, (1, -1))), [(0, 0)]),
    "channels": (lambda s, x: s.valid(F.pad(x[:, 1:], (1, 0, 0, 0, 1, 0))), [(0, 0)]),
}


def described(calls):
    forward = (call for call in calls if call.direction == "forward")
    return ["transposed" if call.transposed else call.padding for call in forward]


def assert_compiles(model, x, expected):
    torch.compiler.reset()
    results = []
    for module in (torch.compile(model, backend="torchconv", fullgraph=True), model):
        with torchconv.record() as calls:
            result = module(x)
        leaves = [x, *model.parameters()]
        gradients = torch.autograd.grad(result.square().sum(), leaves, allow_unused=True)
        results.append((result, torch.cat([g.flatten() for g in gradients if g is not None])))
        if module is not model:
            assert described(calls) == expected
    assert_same(*results)


@pytest.fixture
def without_inductor(monkeypatch):
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, __: graph)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_what_the_backend_absorbs(name, layout, without_inductor):
    function, expected = CASES[name]
    x = in_layout(torch.randn(2, 8, 5, 6), layout).requires_grad_()
    assert_compiles(Net(function), x, expected)


def test_a_converted_model_with_changing_sizes(without_inductor):
    model = torchconv.convert(Net(lambda s, x: s.down(F.pad(s.a(s.up(x)), (0, 1, 0, 1)))))
    model.a._activation = ("leaky_relu", 0.1)
    x = torch.randn(2, 8, 5, 6, requires_grad=True)
    torch._dynamo.mark_dynamic(x, (0, 2, 3))
    assert_compiles(model, x, ["transposed", ((0, 1), (0, 1))])


def test_a_pinned_convolution_is_left_as_it_is(without_inductor):
    model = Net(lambda s, x: s.down(F.pad(s.a(s.up(x)), (0, 1, 0, 1))))
    with torchconv.options(algorithm="aten"):
        assert_compiles(model, torch.randn(2, 8, 5, 6, requires_grad=True), [(1, 1), (0, 0)])


def test_through_inductor(device, monkeypatch):
    monkeypatch.setattr(upsampling, "pays", lambda *_: True)
    model = Net(lambda s, x: s.down(F.pad(changes_the_source(s, x), (0, 1, 0, 1)))).to(device)
    x = torch.randn(2, 8, 5, 6, device=device, requires_grad=True)
    with torchconv.options(search="heuristic"):
        assert_compiles(model, x, [((0, 0), (2, 0)), "transposed", ((0, 1), (0, 1))])


@torch.no_grad()
def test_the_layers_of_diffusers(without_inductor):
    diffusers = pytest.importorskip("diffusers")
    from diffusers.models.autoencoders import autoencoder_kl_wan as wan

    plain = diffusers.models.upsampling.Upsample2D(8, use_conv=True)
    video = nn.Sequential(wan.WanResample(8, "upsample2d"), wan.WanCausalConv3d(4, 4, 3, padding=1))
    for model, x, expected in (
        (plain, torch.randn(2, 8, 5, 6), ["transposed"]),
        (video, torch.randn(1, 8, 2, 5, 6), ["transposed", ((2, 0), (1, 1), (1, 1))]),
    ):
        torch.compiler.reset()
        with torchconv.record() as calls:
            found = torch.compile(model, backend="torchconv", fullgraph=True)(x)
        assert described(calls) == expected
        assert_same(found, model(x))
