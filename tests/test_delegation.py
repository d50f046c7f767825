import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchconv
from torchconv import arguments, delegation, lowering, tuning
from torchconv.problem import Activation

LAST = {"memory_format": torch.channels_last}


@pytest.fixture(autouse=True)
def on_a_cpu_too(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(delegation, "_goes_to_cudnn", lambda _: True)


def images(device, dtype=torch.bfloat16):
    return torch.randn(2, 16, 6, 6).to(device, dtype, **LAST).requires_grad_()


def layer_on(device, **keywords):
    return torchconv.Conv2d(16, 16, 3, device=device, dtype=torch.bfloat16, **keywords)


def is_pytorchs(result):
    return type(result.grad_fn).__name__ == "ConvolutionBackward0"


def suits(
    device, input=(64, 64, 28, 28), weight=(64, 64, 3, 3), bias=False, dtype=torch.half, **given
):
    """On tensors that are never touched, so that large ones cost nothing."""
    layout = given.pop("layout", LAST)
    x, w = (torch.empty(shape, device=device, dtype=dtype, **layout) for shape in (input, weight))
    b = w.new_empty(weight[0]) if bias else None
    steps = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1, "output_padding": None} | given
    call = arguments.parse(2, *steps.values(), Activation(), "")
    return delegation.suits(lowering.single_pass(x, w, b, None, call), x, w, b, call)


@pytest.mark.parametrize(
    ("expected", "layer"),
    [
        (True, {}),
        (True, {"weight": (256, 64, 1, 1), "stride": 2, "bias": True}),
        (True, {"weight": (64, 1, 3, 3), "groups": 64}),
        (False, {"dtype": torch.float32}),
        (False, {"layout": {}}),
        (False, {"weight": (64, 64, 5, 5), "stride": 2}),
        (False, {"dilation": 2}),
        (False, {"stride": 3}),
        (False, {"output_padding": 0}),
        (False, {"weight": (64, 16, 3, 3), "groups": 4}),
        (False, {"weight": (128, 1, 3, 3), "groups": 64}),
        (False, {"weight": (60, 64, 3, 3)}),
        (False, {"input": (64, 3, 28, 28), "weight": (64, 3, 3, 3)}),
        (False, {"weight": (512, 64, 3, 3)}),
        (False, {"input": (64, 64, 112, 112), "weight": (64, 64, 1, 1)}),
        (False, {"input": (64, 64, 56, 56), "weight": (64, 1, 3, 3), "groups": 64}),
        (False, {"weight": (256, 64, 1, 1), "bias": True}),
    ],
)
def test_the_rule(device, expected, layer):
    assert suits(device, **layer) is expected


@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("channels_last_weight", [True, False])
def test_a_layer_that_trains_is_pytorchs_and_searches_nothing(
    device, autocast, channels_last_weight
):
    dtype = torch.float32 if autocast else torch.bfloat16
    stock = nn.Conv2d(16, 24, 3, 2, 1, device=device, dtype=dtype)
    stock = stock.to(**LAST) if channels_last_weight else stock
    ours, x = torchconv.convert(copy.deepcopy(stock), layout="nhwc"), images(device, dtype=dtype)

    def step(layer):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            y = layer(x)
        assert is_pytorchs(y)
        return y, *torch.autograd.grad(y.square().sum(), (x, *layer.parameters()))

    with mock.patch.object(tuning, "choose", side_effect=AssertionError):
        for _ in range(2):
            torch.testing.assert_close(step(ours), step(stock), check_stride=True)


def test_so_is_a_frozen_layer_that_a_gradient_passes_through(device):
    assert is_pytorchs(layer_on(device).requires_grad_(False)(images(device)))


def test_so_is_a_subclass_that_calls_the_function_itself(device):
    class Padded(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight, self.bias, padding=1)

    layer = torchconv.convert(Padded(16, 16, 3, device=device, dtype=torch.bfloat16))
    with torchconv.record() as calls:
        assert is_pytorchs(layer(images(device)))
    assert [call.padding for call in calls] == [(1, 1)]


def test_everything_else_runs_its_chosen_plan(device):
    layer, x = layer_on(device), images(device)
    assert is_pytorchs(layer(x))
    assert not is_pytorchs(torchconv.conv2d(x, layer.weight, layer.bias))
    assert not is_pytorchs(layer_on(device, search="quick")(x))
    with torchconv.options(search="heuristic"):
        assert not is_pytorchs(layer(x))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert not is_pytorchs(layer(x))
    assert layer_on(device, activation="relu")(x).min() == 0
    assert layer_on(device, layout="nchw")(x).is_contiguous()
    with torch.no_grad(), mock.patch.object(delegation, "run", side_effect=AssertionError):
        assert layer(x).shape == (2, 16, 4, 4)


def test_record_lists_the_passes_that_ran_as_it_does_for_aten(device):
    layer, x = layer_on(device, stride=2), images(device)

    def passes(**options):
        with torchconv.record() as calls, torchconv.options(layout="nhwc", **options):
            y = layer(x)
        assert is_pytorchs(y) != bool(options)
        for wanted in (x, layer.weight, (x, layer.weight)):
            torch.autograd.grad(y.sum(), wanted, retain_graph=True)
        return calls

    calls = passes()
    assert [call.direction for call in calls] == ["forward", *["grad_input", "grad_weight"] * 2]
    assert calls == passes(algorithm=dict.fromkeys((call.direction for call in calls), "aten"))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recorded_forward_can_be_recomputed_outside_the_record(device, reentrant):
    layer, x = layer_on(device), images(device)
    layer(x).sum().backward()
    expected, x.grad, layer.weight.grad = (x.grad, layer.weight.grad), None, None
    with torchconv.record():
        y = checkpoint(layer, x, use_reentrant=reentrant)
    y.sum().backward()
    torch.testing.assert_close((x.grad, layer.weight.grad), expected)
