"""A scale goes into a weight only where that loses nothing, whoever does the folding."""

import copy

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx

import torchconv
from tests.model.checks import Operators
from tests.model.test_compiler import epilogues, fresh_dynamo, problems, without_codegen
from torchconv.model import scaling

__all__ = ["fresh_dynamo", "problems"]

pytestmark = [pytest.mark.usefixtures("no_tf32"), pytest.mark.filterwarnings("error:.*unfused")]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Scaled(nn.Module):
    def __init__(self, gamma, size=1.0, kind=nn.Conv2d):
        super().__init__()
        self.conv, self.gamma = kind(8, 8, 3, bias=False), nn.Parameter(torch.ones(8, 1, 1))
        self.conv.weight.mul_(size)
        self.gamma[: len(gamma), 0, 0] = torch.tensor(gamma)
        self.eval()

    def forward(self, x):
        return (self.conv(x) * self.gamma).relu()


def assert_as_precise(result, model, x):
    """In every channel."""
    exact = copy.deepcopy(model).double()
    with torch.autocast(x.device.type, enabled=False):
        exact = exact(x.double())
    errors = ((y - exact).transpose(0, 1).flatten(1).norm(dim=1) for y in (result, model(x)))
    assert (next(errors) <= 2 * next(errors)).all()


# The dtype, the first channels' scales, and the sizes of the weight and the input.
UNSAFE = {
    "underflow": (torch.float16, [1e-6] * 8, 1, 1e3),
    "one_channel": (torch.float16, [1e-6], 1, 1e3),
    "overflow": (torch.float16, [1e4], 1e3, 1e-4),
    "bfloat16": (torch.bfloat16, [1e-20], 1e-19, 1e20),
    "float32": (torch.float32, [1e-22], 1e-21, 1e20),
    "float32_overflow": (torch.float32, [1e22], 1e21, 1e-20),
}


def case(name, kind=nn.Conv2d, device="cpu"):
    dtype, gamma, weight, size = UNSAFE[name]
    x = size * torch.randn(2, 8, 12, 12)
    return Scaled(gamma, weight, kind).to(device, dtype), x.to(device, dtype)


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
@pytest.mark.parametrize("name", UNSAFE)
def test_fuse(name, kind):
    model, x = case(name, kind)
    assert_as_precise(torchconv.fuse(model)(x), model, x)
    model.gamma.fill_(2)
    fused = torchconv.fuse(model)
    with Operators() as ran:
        fused(x)
    assert "mul" not in ran.names


@pytest.mark.parametrize("name", ["underflow", "one_channel", "overflow"])
def test_fuse_in_float32_and_run_in_float16(name):
    model, x = case(name)
    fused = torchconv.fuse(model.float())
    with Operators() as ran:
        fused(x.float())
    assert "mul" not in ran.names
    with torch.autocast("cpu", torch.float16):
        assert_as_precise(fused(x), model, x)
    assert_as_precise(fused.half()(x), model.half(), x)


def test_a_quantized_copy_with_a_kept_layer_under_autocast():
    model, x = case("underflow")
    converted = torchconv.quantized.convert(model.float(), [x.float()], max_error=0)
    with torch.autocast("cpu", torch.float16):
        assert_as_precise(converted(x), model, x)


def test_a_channel_that_is_all_but_switched_off_does_not_stop_a_fold():
    weight, scale = torch.randn(2, 64) / 8, torch.tensor([1, 1e-6])
    assert scaling.may_fold(torch.float16, scaling.Fold(weight, scale, torch.ones(2)))
    assert not scaling.may_fold(torch.float16, scaling.Fold(weight, scale, torch.zeros(2)))
    assert not scaling.may_fold(torch.float16, scaling.Fold(weight, scale, torch.full((2,), 1e5)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_rule_at_every_size_of_scale(dtype):
    weight, info = torch.randn(1, 256) ** 5, torch.finfo(dtype)
    for edge in (info.tiny, info.max):
        verdicts = set()
        for power in range(-14, 6):
            scale = torch.tensor([edge * 2.0**power], dtype=torch.float64)
            exact = weight * scale
            fits = bool((exact.to(dtype) - exact).norm() <= info.eps * exact.norm())
            assert scaling.may_fold(dtype, scaling.Fold(weight, scale, torch.zeros(1))) == fits
            verdicts.add(fits)
        assert verdicts == {False, True}


@pytest.mark.parametrize("name", ["underflow", "one_channel", "overflow"])
def test_compiled_float16_follows_a_later_change_to_its_scale(name):
    model, x = case(name)
    state = copy.deepcopy(model.state_dict())
    model.gamma.fill_(1)
    compiled = without_codegen(model)
    compiled(x)
    for one in (model, compiled._orig_mod):
        one.load_state_dict(state)
    assert_as_precise(compiled(x), model, x)


class Several(nn.Module):
    """One graph for all, as Inductor takes seconds for each."""

    def __init__(self, models):
        super().__init__()
        self.models = nn.ModuleList(models)

    def forward(self, inputs):
        return [model(x) for model, x in zip(self.models, inputs, strict=True)]


class General(Scaled):
    def forward(self, x):
        y = torch.convolution(x, self.conv.weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1)
        return (y * self.gamma).relu()


@config.patch(freezing=True)
def test_frozen_weights_are_folded_by_their_values(device, problems, monkeypatch):
    def without_kernels(_, module, inputs):
        """All of Inductor's passes run, but not its C++ compiler, which takes many seconds."""
        inner = lambda graph, *_, **__: make_boxed_func(graph.forward)  # noqa: E731
        return compile_fx(module, inputs, inner_compile=inner)

    if device.type == "cpu":
        monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", without_kernels)
    # On a GPU, the float32 errors of two algorithms can differ by more than a factor of two.
    third = "float32" if device.type == "cpu" else "underflow"
    cases = [case(name, device=device) for name in ("one_channel", "overflow", third)]
    cases.append(case("underflow", nn.ConvTranspose2d, device))
    cases.append((General([1e-6] * 8).to(device).half(), cases[0][1]))
    cases.append((Scaled([0.5, 0.0, -3.0]).to(device).half(), cases[0][1]))
    models, inputs = zip(*cases, strict=True)
    compiled = torch.compile(Several(copy.deepcopy(models)), backend="torchconv", fullgraph=True)
    with torchconv.options(algorithm="aten"):
        results = compiled(inputs)
    for result, (model, x) in zip(results, cases, strict=True):
        assert_as_precise(result, model, x)
    assert sorted(epilogues(problems)) == [""] * 5 + ["relu"]
