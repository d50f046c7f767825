"""A quantized copy captures the modules that could not be traced."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.model.capture.nets import graphs, lines
from tests.model.checks import assert_same, fusions, pickled
from tests.model.quantization.nets import BOUNDS, FLOAT8, INT8, Net, error, images
from tests.model.quantization.test_convert import Lambda, check, conv
from torchconv.quantized import convert

pytestmark = [
    pytest.mark.usefixtures("no_tf32", "no_grad"),
    pytest.mark.filterwarnings("error:.*runs unfused"),
]


class Branching(Lambda):
    def forward(self, x):
        return self.function(self, x) if x.dim() == 4 else None


def one_by_one(m, x):
    return m.last(F.max_pool2d(m.first(m.stem(x)), 2))


def resnet():
    net = Net()
    return Branching(one_by_one, stem=nn.Sequential(*list(net)[:4]), first=net[4], last=net[6])


def assert_captured(model, count=1):
    assert len(graphs(model)) == count and "not captured" not in repr(model), lines(model)


@pytest.mark.parametrize("dtype", [INT8, FLOAT8])
def test_8_bits_cross_between_traced_modules(device, dtype):
    real = torch.float16 if device.type == "cuda" else torch.float32
    model, x = resnet().to(device, real), images(device=device, dtype=real)
    bits = 8 * real.itemsize
    # The first block's residual comes from outside its traced graph, and so is not rounded.
    expected = f"quantize {bits}, 8>8, 8+{bits}>8, pool 8, 8>8, 8>8, 8+8>{bits}"
    converted = check(model, x, expected, dtype, only_if_faster=True, search="heuristic")
    assert_captured(converted)
    name = str(dtype).removeprefix("torch.")
    assert f"last.b + last.b_norm + residual + relu, in {name}" in fusions(converted)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.b(m.a(x).relu_()), "quantize 32, 8>8, 8>32"),
        (lambda m, x: m.b(y := m.a(x)) * y, "quantize 32, 8>32, quantize 32, 8>32"),
        (lambda m, x: m.a(x) * m.b(x), "quantize 32, 8>32, 8>32"),
        (lambda m, x: m.b(F.gelu(m.a(x) + x)), "quantize 32, 8+32>8, 8>32"),
        (lambda m, x: m.b(y := m.a(x)) / y.shape[2], "quantize 32, 8>8, 8>32"),
        (lambda m, x: m.a(x) + x.mean((2, 3), True), "quantize 32, 8>32"),
        (lambda m, x: m.b(F.max_pool2d(m.a(x), 2)).view(2, -1), "quantize 32, 8>8, pool 8, 8>32"),
        (
            lambda m, x: m.a(y := x * 1) * (y[0].mul_(2), m.b(y))[1],
            "quantize 32, 8>32, quantize 32, 8>32",
        ),
        # An 8-bit layer runs as it is written.
        (lambda m, x: m.a(F.pad(x, (1, 0))), "quantize 32, 8>32"),
        (lambda m, x: m.a(F.interpolate(x, scale_factor=2)), "quantize 32, 8>32"),
    ],
)
def test_what_crosses_in_8_bits(function, expected):
    model = Branching(function, a=conv(), b=conv())
    converted = check(model, torch.randn(2, 16, 9, 9), expected)
    other = torch.randn(2, 16, 7, 8)
    assert error(converted(other), model(other)) < 2 * BOUNDS[INT8]
    assert_captured(converted)


@pytest.mark.usefixtures("with_norms")
def test_it_gets_the_rewrites_of_a_fused_copy(kernel_device):
    def function(m, x):
        y = m.b(F.silu(m.norm(m.a(x)))) + x
        return m.thin(F.pad(y, (0, 1, 0, 1)))

    layers = {"a": conv(), "norm": nn.GroupNorm(4, 16), "b": conv(), "thin": conv(16, 3)}
    model = Branching(function, **layers).to(kernel_device)
    x = torch.randn(2, 16, 6, 6, device=kernel_device)
    converted = convert(model, [x], search="heuristic")
    with torchconv.record(everything=True) as calls:
        assert error(converted(x), model(x)) < BOUNDS[INT8]
    expected = ["a, in int8", "norm + silu", "b + residual, in int8", "thin + padding"]
    assert fusions(converted) == expected
    assert [call.backend for call in calls if call.operation == "chain"] == ["memory"]
    assert_captured(converted)


def test_a_layer_rounds_only_the_residual_that_it_was_calibrated_for():
    def function(m, x):
        return torch.cat([m.block(x), m.block.b(x) + m.loud(x)])

    block = Lambda(lambda m, x: m.b(y := m.a(x)) + y, a=conv(), b=conv())
    model, x = Branching(function, block=block, loud=conv()), torch.randn(2, 16, 6, 6)
    model.loud.weight.mul_(50)
    expected = "quantize 32, 8>32, quantize 32, 8+32>32, 8>32, 8+32>32"
    assert_captured(check(model, x, expected))


def test_a_model_that_was_traced_whole_is_not_captured():
    converted = convert(Net(), [x := images()], exclude="0")
    converted(x)
    assert not graphs(converted)


def test_a_graph_follows_loads_casts_and_copies():
    model, x = resnet(), images()
    converted = convert(model, None)
    assert_same(converted(x), model(x))
    for dtype in (INT8, FLOAT8):
        saved = convert(model, [x], dtype)
        converted.load_state_dict(saved.state_dict())
        for one in (converted, pickled(converted), copy.deepcopy(converted)):
            assert torch.equal(one(x), saved(x))
            assert_captured(one)
    with torch.autocast("cpu", torch.bfloat16):
        assert error(converted(x), model(x)) < BOUNDS[FLOAT8]
    assert_captured(converted, 2)
    assert error(converted.bfloat16()(x.bfloat16()), model(x).bfloat16()) < BOUNDS[FLOAT8]
    assert_captured(converted)


def test_a_graph_follows_a_new_weight():
    model, x = Branching(lambda m, x: m.b(m.a(x)), a=conv(), b=conv()), torch.randn(2, 16, 6, 6)
    converted = convert(model, [x])
    converted(x)
    converted.b.weight = model.b.weight = nn.Parameter(-model.b.weight, False)
    with pytest.warns(UserWarning, match="runs unfused"):
        assert error(converted(x), model(x)) < BOUNDS[INT8]


def test_it_compiles_and_reverts():
    torch.compiler.reset()
    model, x = resnet(), images()
    converted = convert(model, [x], search="heuristic")
    expected = converted(x)
    assert_same(torch.compile(converted, fullgraph=True, backend="aot_eager")(x), expected, 0.02)
    pairs = zip(torchconv.revert(converted).modules(), model.modules(), strict=True)
    for ours, theirs in pairs:
        assert type(ours) is type(theirs)
        assert vars(ours).keys() <= {*vars(theirs), "_is_torch_compile"}
