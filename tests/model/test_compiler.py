import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.utils.checkpoint import checkpoint

import torchconv
from tests.model.checks import assert_same, with_statistics
from torchconv.model import compiler
from torchconv.runtime.passes import Site

pytestmark = pytest.mark.usefixtures("no_tf32")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def problems(monkeypatch, in_python):
    """Every pass that runs."""
    found, run = [], Site.run
    monkeypatch.setattr(Site, "run", lambda *a: found.append(Site.problem(*a)) or run(*a))
    return found


def epilogues(problems):
    parts = ((p.bias and "bias", p.residual and "residual", p.activation.name) for p in problems)
    return [" ".join(name for name in names if name and name != "none") for names in parts]


def needs_no_copy(problem):
    tensors = (*problem.factors, problem.result, problem.residual)
    return all("nhwc" in tensor.layouts for tensor in tensors if tensor)


def without_codegen(model, **settings):
    """Our pass on Inductor's decompositions, run in eager, which checks every view."""

    def optimise(module, *_):
        compiler.optimise(module.graph)
        module.graph.lint()
        module.recompile()
        return module

    def partition(joint, *args, **kwargs):
        return min_cut_rematerialization_partition(optimise(joint), *args, **kwargs)

    backend = aot_autograd(
        fw_compiler=lambda module, _: module,
        inference_compiler=optimise,
        partition_fn=partition,
        decompositions=select_decomp_table(),
    )
    converted = torchconv.convert(copy.deepcopy(model))
    return torch.compile(converted, backend=backend, fullgraph=True, **settings)


class Net(nn.Module):
    def __init__(self, function=None):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.up = nn.ConvTranspose2d(8, 4, 2, stride=2)
        self.m, self.n, self.k = nn.BatchNorm2d(8), nn.BatchNorm2d(8), nn.BatchNorm2d(4)
        self.gain, self.function = nn.Parameter(torch.randn(8, 1, 1)), function
        with_statistics(self)

    def forward(self, x):
        if self.function:
            return self.function(self, x)
        y = self.m(self.a(x * 2)).relu()
        z = self.n(self.b(y))
        z += y
        return F.conv2d(z.relu_(), self.a.weight, stride=2).view(len(x), -1).tanh()


def images(device="cpu", batch=4):
    return torch.randn(batch, 8, 7, 6, device=device)


def with_gradients(model, x):
    x = x.clone().requires_grad_()
    result = model(x)
    leaves = [x, *model.parameters()]
    gradients = torch.autograd.grad(result.square().sum(), leaves, allow_unused=True)
    return result, torch.cat([g.flatten() for g in gradients if g is not None])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_recognises_every_activation(problems, dtype):
    known = [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.3), nn.GELU(), nn.GELU("tanh")]
    known += [nn.SiLU(), nn.Hardswish(), nn.Hardtanh(0, 5), nn.Mish()]
    model = Net(lambda s, x: [act(s.m(s.a(x + i))) for i, act in enumerate(known)]).to(dtype)
    x = 9 * images().to(dtype)
    assert_same(without_codegen(model)(x), model(x), max(1e-5, 2 * torch.finfo(dtype).eps))
    names = ["relu", "relu6", "leaky_relu", "gelu", "gelu_tanh", "silu", "hardswish"]
    assert epilogues(problems)[:7] == [f"bias {name}" for name in names]


def mutates(self, x):
    y = self.a(x)
    x.mul_(2)
    y.view(-1).add_(1)
    return self.b(y) + x


CASES = {
    "block": (None, ["bias relu", "bias residual relu"]),
    "used_twice": (lambda s, x: ((y := s.b(x)).relu(), y), [""]),
    "alpha": (lambda s, x: torch.add(s.b(x), x, alpha=2), [""]),
    "wider": (lambda s, x: s.b(x) + x.double(), [""]),
    "rounded": (lambda s, x: s.b(x).bfloat16().float() + x, [""]),
    "broadcast": (lambda s, x: s.b(x) + x[:1], [""]),
    "subtracted": (lambda s, x: s.gain - s.b(x), [""]),
    "scaled": (lambda s, x: s.gain * (s.a(x) - s.gain) + x, ["bias residual"]),
    "scaled_after_residual": (lambda s, x: s.gain * (s.b(x) + x), ["residual"]),
    "transposed": (lambda s, x: s.k(s.up(x)).relu(), ["bias relu"]),
    "views": (lambda s, x: ((y := s.b(x)).permute(0, 2, 3, 1), y[:, 1::2], y.view(-1)), [""]),
    "as_strided": (lambda s, x: s.b(x).as_strided((5, 5), (3, 2), 1) * 2, [""]),
    "as_strided_view": (lambda s, x: s.b(x)[1:, 2:].as_strided((5, 5), (3, 2)) * 2, [""]),
    "bits": (lambda s, x: s.b(x).view(torch.int16)[..., 1::2] >> 15, [""]),
    "bits_of_a_column": (lambda s, x: s.b(x[..., :1]).view(torch.int16)[..., 1] >> 15, [""]),
    "bits_of_a_pixel": (lambda s, x: s.b(x[..., :1, :1]).view(torch.int16)[..., 1] >> 15, [""]),
    "bits_of_a_slice": (lambda s, x: s.b(x)[:, 0, 0, :1].view(torch.int16)[..., 1] >> 15, [""]),
    "bits_of_a_channel": (
        lambda s, x: torchconv.conv2d(x, s.b.weight[:1]).view(torch.int64) >> 63,
        [""],
    ),
    "mutates": (mutates, ["bias", "residual"]),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_inference(problems, name):
    model, x = Net(CASES[name][0]), images()
    tolerance = 1e-2 if name == "rounded" else 1e-5
    result = without_codegen(model)(x.clone())
    assert epilogues(problems) == CASES[name][1]
    assert_same(result, model(x), tolerance)


@pytest.mark.parametrize(
    "function",
    [
        None,
        lambda s, x: s.up(F.interpolate(F.silu(F.group_norm(s.a(x.sin()), 2)), scale_factor=2)) * 2,
        lambda s, x: s.up(F.adaptive_avg_pool2d(s.a(x.sin()), 1)).cos(),
        lambda s, x: checkpoint(lambda y: s.b(s.a(y).relu()), x.sin(), use_reentrant=False).cos(),
    ],
    ids=["block", "decoder", "pooled", "checkpoint"],
)
def test_training_stays_channels_last(problems, function):
    model, x = Net(function).train(), images()
    assert_same(with_gradients(without_codegen(model), x), with_gradients(model, x), 1e-4)
    assert all(needs_no_copy(p) for p in problems if p.direction != "grad_weight")
    assert all(any("nhwc" in t.layouts for t in p.factors) for p in problems)


def grouped(y):
    return y.view(len(y), 2, 4, -1)


def rows(y):
    return y.view(len(y), 8, 3, 14).flatten(2)


# Each with whether any arithmetic is left on flattened positions in the forward pass.
FLATTENED = {
    "group_norm": (lambda s, y: F.group_norm(y, 2, s.m.weight, s.m.bias), False),
    "per_group": (lambda s, y: (grouped(y) * s.gain[:2]).view_as(y), False),
    "per_channel": (lambda s, y: torch.sub(s.gain[:, 0], y.flatten(2), alpha=3).view_as(y), False),
    "scalar": (lambda s, y: (grouped(y.half()) * s.gain.sum()).view_as(y).float(), False),
    "summed": (lambda s, y: (grouped(y) * 2).sum(-1, True, dtype=torch.float64), False),
    "summed_over_groups": (lambda s, y: (grouped(y) * 2).sum([1, 3]), True),
    "per_position": (lambda s, y: (grouped(y) * torch.arange(42)).view_as(y), True),
    "broadcast": (lambda s, y: (grouped(y) * grouped(y[:1].cos())).view_as(y), True),
    "two_shapes": (lambda s, y: (y.flatten(2) * rows(y.view(4, 8, 3, 14).cos())).view_as(y), True),
    "viewed_otherwise": (lambda s, y: (grouped(y) * 2).view(4, 8, 6, 7), True),
    "strided": (lambda s, y: (grouped(y) * 2).view_as(y).as_strided((5, 5), (3, 2), 1), True),
}


@pytest.mark.parametrize("name", FLATTENED)
def test_arithmetic_on_flattened_positions(monkeypatch, problems, name):
    function, remains = FLATTENED[name]
    model, x = Net(lambda s, x: function(s, s.a(x.sin())).sin()).train(), images()
    flat, optimise = [], compiler.optimise

    def spy(graph):
        optimise(graph)
        arithmetic = (n for n in graph.nodes if str(n.target)[5:8] in ("add", "sub", "mul"))
        flat.extend(n for n in arithmetic if n.meta["val"].shape[-1:] in ((42,), (7,)))

    monkeypatch.setattr(compiler, "optimise", spy)
    tolerance = 1e-2 if name == "scalar" else 1e-4
    with torch.no_grad():
        assert_same(without_codegen(model)(x), model(x), tolerance)
    assert bool(flat) == remains
    assert_same(with_gradients(without_codegen(model), x), with_gradients(model, x), tolerance)
    assert not flat or name != "group_norm"
    assert [p.direction for p in problems] == ["forward", "forward", "grad_input", "grad_weight"]


def test_dynamic_shapes(problems):
    model = Net()
    compiled = without_codegen(model, dynamic=True)
    for repeat, x in enumerate((images(batch=3), torch.randn(5, 8, 11, 9))):
        with torch.compiler.set_stance("fail_on_recompile" if repeat else "default"):
            assert_same(with_gradients(compiled, x), with_gradients(model, x), 1e-4)
    assert needs_no_copy(problems[0])


@pytest.mark.parametrize("route", ["backend", "converted"])
@torch.no_grad()
def test_inductor_inference(device, problems, route):
    model, x = Net().to(device), images(device)
    if route == "backend":
        compiled = torch.compile(model, backend="torchconv", fullgraph=True)
    else:
        compiled = torch.compile(torchconv.convert(copy.deepcopy(model)), fullgraph=True)
    with torchconv.options(search="heuristic"):
        assert_same(compiled(x), model(x))
    # `convert` leaves the functional call alone.
    expected = ["bias relu", "bias residual relu", ""][: 3 if route == "backend" else 2]
    assert epilogues(problems) == expected
    assert all(map(needs_no_copy, problems))


def test_inductor_training(device, problems):
    model, x = Net().to(device).train(), images(device)
    compiled = torch.compile(copy.deepcopy(model), backend="torchconv", fullgraph=True)
    with torchconv.options(search="heuristic"):
        assert_same(with_gradients(compiled, x), with_gradients(model, x), 1e-4)
    assert len(problems) == 9
    assert all(needs_no_copy(p) for p in problems if p.direction != "grad_weight")


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y[2:],
        lambda y: torch.cat([y, y.cos()]).split(2)[0],
        lambda y: y.cos(),
    ],
    ids=["sliced", "split", "whole"],
)
@torch.no_grad()
def test_inductor_reads_memory_in_its_original_order(device, problems, function):
    model = Net(lambda s, x: function(s.a(x.sin())).as_strided((5, 5), (3, 2), 1).sin()).to(device)
    x, compiled = images(device), torch.compile(model, backend="torchconv", fullgraph=True)
    with torchconv.options(search="heuristic"):
        assert_same(compiled(x), model(x))
    assert epilogues(problems) == ["bias"]


def test_inductor_writes_a_gradient_once_for_both_of_its_passes(device, monkeypatch, in_python):
    model = Net(lambda s, x: s.b(F.silu(F.group_norm(s.a(x.sin()), 2))).cos()).to(device)
    x, gradients, run = images(device), {}, Site.run

    def spy(site, inputs):
        gradients.setdefault(site.spec.direction, []).append(inputs.factors[0].data_ptr())
        return run(site, inputs)

    monkeypatch.setattr(Site, "run", spy)
    compiled = torch.compile(copy.deepcopy(model), backend="torchconv", fullgraph=True)
    with torchconv.options(search="heuristic"):
        assert_same(with_gradients(compiled, x), with_gradients(model, x), 1e-4)
    assert len(gradients["grad_input"]) == 2
    assert gradients["grad_input"] == gradients["grad_weight"]


@torch._inductor.config.patch(freezing=True)
@torch.no_grad()
def test_frozen_and_in_cuda_graphs(device, problems):
    on_gpu = device.type == "cuda"
    dtype, tolerance = (torch.float16, 2e-2) if on_gpu else (torch.float32, 1e-4)
    model = Net().to(device, dtype)
    frozen = copy.deepcopy(model)
    compiled = torch.compile(frozen, backend="torchconv", mode="reduce-overhead")
    for _ in range(4):
        x = images(device).to(dtype)
        assert_same(compiled(x).clone(), model(x), tolerance)
        # Unless it is frozen, the next call would fold this in.
        frozen.m.running_mean.data.add_(1)
    # Once to warm up and once to capture. Replays don't come through Python.
    assert epilogues(problems) == ["bias relu", "bias residual relu", ""] * (2 if on_gpu else 4)


class Block(nn.Conv1d):
    def forward(self, x):
        return super().forward(x).relu()


class BlockWithAClosure(nn.Conv1d):
    def forward(self, x):
        return (lambda: F.conv1d(x, self.weight, self.bias))().relu()


class Broken(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = block(x)
            torch._dynamo.graph_break()
        return x


@torch._dynamo.config.patch(recompile_limit=2)
@torch.no_grad()
@pytest.mark.parametrize(
    ("block", "freezing", "graphs"),
    [(Block, True, 3), (BlockWithAClosure, True, 3), (Block, False, 1)],
)
def test_every_block_is_compiled_after_a_graph_break(block, freezing, graphs):
    model, x = Broken(*(block(4, 4, 3, padding=1) for _ in range(3))), torch.randn(2, 4, 16)
    expected, before = model(x), torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled = torch.compile(model, backend="torchconv", dynamic=False)
    with torch._inductor.config.patch(freezing=freezing), torchconv.record() as calls:
        assert_same(compiled(x), expected)
    assert len(calls) == 3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - before == graphs


@torch._inductor.config.patch(freezing=True)
@torch.no_grad()
def test_copies_that_share_frozen_weights_share_a_graph():
    model, x = Block(4, 4, 3), torch.randn(2, 4, 16)
    expected, compiled = model(x), torch.compile(Block.forward, backend="torchconv")
    with torchconv.record() as calls:
        assert_same(compiled(model, x), expected)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(compiled(copy.copy(model), x), expected)
    assert len(calls) == 2


@torch.no_grad()
def test_the_backend_guards_on_options():
    compiled = torch.compile(lambda x, w: F.conv1d(x, w), backend="torchconv")
    x, w = torch.randn(2, 4, 9), torch.randn(4, 4, 3)
    assert_same(compiled(x, w), F.conv1d(x, w))
    with torchconv.options(algorithm="no:such"), pytest.raises(ValueError, match="no backend"):
        compiled(x, w)


@torch.no_grad()
def test_the_backend_routes_an_exported_program(monkeypatch):
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper, "__call__", lambda _, graph, inputs: graph
    )
    model = Net(lambda s, x: s.up(F.conv2d(s.a(x), s.a.weight, padding="same")))
    exported = torch.export.export(model, (x := images(),)).module()
    with torchconv.record() as calls:
        assert_same(torch.compile(exported, backend="torchconv")(x), model(x))
    assert len(calls) == 3


@pytest.mark.parametrize("first", ["torchconv", "torch._dynamo"])
def test_the_backend_is_known_without_loading_dynamo(first):
    script = f"""
import sys, {first}, torchconv, torch
assert ("torch._dynamo" in sys.modules) == {first != "torchconv"}
torch.compile(abs, backend="torchconv")
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=Path(torchconv.__path__[0]).parent
    )
