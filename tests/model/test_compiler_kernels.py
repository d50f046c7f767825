"""The compile backend's rewrites that give norms, chains and casts to operators of ours."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import remove_noop_ops
from torch.utils.checkpoint import checkpoint

import torchconv
from tests.model.checks import assert_same
from tests.reference import in_layout, relative_error
from torchconv.frontend import memory_ops
from torchconv.memory_problem import ChainProblem, Settings
from torchconv.model import compiler
from torchconv.model.compiler import chains, nodes, norms
from torchconv.problem import LAYOUTS, Activation
from torchconv.runtime.memory_passes import MemoryPass, MemorySite

pytestmark = pytest.mark.usefixtures("no_tf32", "with_norms")


@pytest.fixture(autouse=True)
def small_tensors(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(norms, "LEAST_ELEMENTS", 1)
    monkeypatch.setattr(norms, "LEAST_POPULATION", 2)
    monkeypatch.setattr(chains, "LEAST_ELEMENTS", 1)


@pytest.fixture
def graphs(monkeypatch):
    """Our rewrites without Inductor's code, run in eager, which checks every view."""
    found = []

    def optimise(module, *_):
        remove_noop_ops(module.graph)
        compiler.optimise(module.graph)
        module.graph.eliminate_dead_code()
        module.graph.lint()
        module.recompile()
        found.append([*module.graph.nodes])
        return module

    backend = aot_autograd(
        fw_compiler=lambda module, _: module,
        inference_compiler=optimise,
        partition_fn=lambda joint, *rest, **more: min_cut_rematerialization_partition(
            optimise(joint), *rest, **more
        ),
        decompositions=select_decomp_table(),
    )
    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", staticmethod(backend))
    return found


@pytest.fixture
def passes(monkeypatch, in_python):
    """The problem of each norm and chain that runs."""
    found, compute = [], MemorySite.compute
    spy = lambda *call: found.append(call[0].problem(call[1])) or compute(*call)  # noqa: E731
    monkeypatch.setattr(MemorySite, "compute", spy)
    return found


def describe(problem):
    if isinstance(problem, ChainProblem):
        words = [op[0] for op in problem.chain.ops]
        words += ["cat"] * (len(problem.chain.pieces) > 1) + ["pad"] * bool(problem.chain.padding)
        return " ".join(words)
    settings = problem.settings
    words = [settings.operation, problem.inputs.residual and "residual", settings.activation.name]
    words += [problem.direction == "grad_input" and "backward"]
    return " ".join(word for word in words if word and word != "none")


def is_channels_last(problem):
    return all("nhwc" in tensor.layouts for tensor in (*problem.factors, problem.result))


def left_to_inductor(graph, least):
    """The operators that compute a tensor of at least so many elements."""
    computed = (n for n in graph if nodes.name_of(n) and not n.target.is_view)
    return [nodes.name_of(n) for n in computed if size_of(n) >= least]


def size_of(node):
    return max(tensor.numel() for tensor in torch.utils._pytree.tree_leaves(node.meta["val"]))


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(3))
        self.wide = nn.Conv2d(16, 8, 1)
        self.m, self.n, self.k = nn.BatchNorm2d(8), nn.BatchNorm2d(8, 0.1, 0.3), nn.BatchNorm2d(8)
        self.group, self.instance = nn.GroupNorm(2, 8), nn.InstanceNorm2d(8, affine=True)
        self.gain, self.function = nn.Parameter(torch.randn(8, 1, 1)), function
        for norm in (self.m, self.n, self.k, self.group, self.instance):
            nn.init.uniform_(norm.weight, 0.5, 1.5)
            nn.init.normal_(norm.bias)

    def forward(self, x):
        return self.function(self, x)


def images(device="cpu", shape=(3, 8, 9, 8)):
    return torch.randn(shape, device=device)


def compiled(model, **settings):
    """A copy, compiled in place."""
    model = copy.deepcopy(model)
    model.compile(backend="torchconv", fullgraph=True, **settings)
    return model


def step(model, x, autocast=None):
    """The result, the gradients in one tensor, and the buffers."""
    x = x.clone().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=bool(autocast)):
        result = model(x)
    leaves = [x, *(p for p in model.parameters() if p.requires_grad)]
    grad = torch.arange(result.numel(), device=x.device).sin().view(result.shape)
    gradients = torch.autograd.grad(result, leaves, grad.to(result), allow_unused=True)
    flat = torch.cat([g.flatten() for g in gradients if g is not None])
    return result.detach().clone(), flat, [buffer.clone() for buffer in model.buffers()]


def assert_as_precise(*steps):
    """Takes our step, PyTorch's in the same precision, and one in float32."""
    flat = (
        (result, grads, torch.cat([*map(torch.flatten, rest)])) for result, grads, rest in steps
    )
    for mine, theirs, right in zip(*flat, strict=True):
        assert mine.dtype == theirs.dtype
        assert relative_error(mine, right) <= 2 * relative_error(theirs, right)


def block(s, x):
    y = s.m(s.a(x.sin())).relu_()
    z = s.n(s.b(y))
    z += s.k(s.c(y))
    return s.a(F.relu(z, inplace=True)).cos()


def changes_its_input(s, x):
    y = s.a(x)
    z = s.b(s.instance(y.transpose(2, 3).contiguous().transpose(2, 3)))
    return z + y.mul_(2)


def changes_the_residual(s, x):
    y, residual = s.m(s.a(x)), x * 2
    residual.add_(s.m.running_mean[:, None, None])
    return s.b((y + residual).relu())


def activates_without_gradients(s, x):
    y = s.m(s.a(x))
    with torch.no_grad():
        y.relu_()
    return s.b(y)


def both(*names):
    return [*names, *(f"{name} backward" for name in reversed(names))]


BLOCK = ["batch_norm relu", "batch_norm", "batch_norm residual relu"]
BLOCK += ["batch_norm backward", "batch_norm backward", "batch_norm relu backward"]
TRAINING = {
    "block": (block, BLOCK),
    "group": (
        lambda s, x: s.b(F.dropout(F.silu(s.group(s.a(x))), 0.0)),
        both("group_norm silu"),
    ),
    "instance": (
        lambda s, x: s.b(F.leaky_relu(s.instance(s.a(x)), 0.2, True)),
        both("instance_norm leaky_relu"),
    ),
    "no_parameters": (
        lambda s, x: s.b(F.gelu(F.instance_norm(s.a(x)))),
        both("instance_norm gelu"),
    ),
    "untracked": (
        lambda s, x: s.b(F.batch_norm(s.a(x), None, None, s.m.weight, training=True)),
        both("batch_norm"),
    ),
    "twice": (
        lambda s, x: s.c(s.m(s.b(s.m(s.a(x)).relu()))),
        both("batch_norm relu", "batch_norm"),
    ),
    "used_twice": (lambda s, x: s.b(y := s.m(s.a(x))) + y.relu(), both("batch_norm")),
    "silu_after_residual": (
        lambda s, x: s.b(F.silu(s.group(s.a(x)) + x)),
        ["group_norm residual", "group_norm backward"],
    ),
    "residual_after_relu": (lambda s, x: s.b(s.m(s.a(x)).relu() + x), both("batch_norm relu")),
    "alpha": (lambda s, x: s.b(torch.add(s.m(s.a(x)), x, alpha=2)), both("batch_norm")),
    "viewed": (
        lambda s, x: (s.m(s.a(x)) + x).view(3, -1),
        ["batch_norm residual", "batch_norm backward"],
    ),
    "changes_its_input": (changes_its_input, both("instance_norm")),
    "changes_the_residual": (changes_the_residual, both("batch_norm")),
    "skip": (
        lambda s, x: s.wide(torch.cat([s.b(y := s.instance(s.a(x))), y], 1)),
        ["instance_norm", "cat", "instance_norm backward"],
    ),
    "checkpoint": (
        lambda s, x: checkpoint(lambda y: s.b(s.group(s.a(y)).relu()), x, use_reentrant=False),
        ["group_norm relu", *both("group_norm relu")],
    ),
    "checkpoint_that_tracks": (
        lambda s, x: checkpoint(lambda y: s.b(s.m(s.a(y))), x, use_reentrant=False),
        [],
    ),
    "activation_without_gradients": (activates_without_gradients, both("batch_norm")),
    "unknown_activation": (lambda s, x: s.b(F.mish(s.m(s.a(x)))), []),
    "running": (lambda s, x: s.b(F.batch_norm(s.a(x), s.m.running_mean, s.m.running_var)), []),
    "float64": (lambda s, x: s.b(F.group_norm(s.a(x).double(), 2).float()), []),
}


@pytest.mark.parametrize("name", TRAINING)
def test_training(graphs, passes, name):
    function, expected = TRAINING[name]
    model = Net(function)
    ours = compiled(model)
    for _ in range(2):
        x = images()
        passes.clear()
        found, wanted = step(ours, x), step(model, x)
        assert [*map(describe, passes)] == expected
        assert_same(found[:2], wanted[:2], 1e-4)
        # Inductor too leaves a checkpoint's statistics at one update, where eager makes two.
        if name != "checkpoint_that_tracks":
            assert_same(found[2], wanted[2])


@pytest.mark.parametrize("name", ["block", "group", "instance", "skip"])
def test_training_leaves_no_pass_between_convolutions(graphs, passes, name):
    function = TRAINING[name][0]
    step(compiled(Net(lambda s, x: function(s, s.c(x)).sum())), x := images())
    assert all(map(is_channels_last, passes))
    forward = [n for n in graphs[0] if n.meta.get("partitioner_tag") != "is_backward"]
    assert {*left_to_inductor(forward, x.numel())} <= {"sin", "cos"}
    assert "add" not in left_to_inductor(forward, 1)  # of `num_batches_tracked`


@pytest.mark.parametrize("frozen", ["weight", "bias", "both"])
def test_parameters_without_gradients(graphs, passes, frozen):
    model = Net(TRAINING["group"][0])
    model.group.weight.requires_grad_(frozen == "bias")
    model.group.bias.requires_grad_(frozen == "weight")
    assert_same(step(compiled(model), x := images()), step(model, x), 1e-4)
    assert bool(passes[1].outputs.grad_weight) == (frozen != "both")


def test_a_norm_without_convolutions_keeps_its_layout(graphs, passes):
    model = Net(lambda s, x: s.m(x).relu())
    for layout in LAYOUTS:
        x = in_layout(images(), layout)
        assert_same(step(compiled(model), x), step(copy.deepcopy(model), x), 1e-4)
        assert passes[-2].result.layouts == (layout,)


def test_small_norms_and_forward_mode_are_left_to_inductor(graphs, passes, monkeypatch):
    def with_tangent(s, x):
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(x, x.cos())
            return torch.autograd.forward_ad.unpack_dual(F.instance_norm(dual)).tangent

    model, x = Net(with_tangent), images()
    with torch.no_grad():
        assert_same(compiled(model)(x), model(x), 1e-4)
    monkeypatch.setattr(norms, "LEAST_ELEMENTS", x.numel() + 1)
    step(compiled(Net(block)), x)
    assert not passes


def test_a_norm_of_an_unbatched_tensor_may_be_inside_vmap(graphs):
    model = Net(lambda s, x: torch.vmap(lambda gain: (s.group(x) + x) * gain)(s.gain).sum(0))
    assert_same(step(compiled(model), x := images()), step(model, x), 1e-4)


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="Dynamo can't trace a gradient"
)
def test_a_gradient_penalty_in_the_graph_has_its_derivative(graphs):
    def penalty(s, x):
        total = TRAINING["group"][0](s, x).sin().sum()
        return torch.autograd.grad(total, x, create_graph=True)[0].square()

    model, x = Net(penalty), images()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        assert_same(step(compiled(model), x), step(model, x), 1e-4)


class Tagged(torch.Tensor):
    pass


class Unseen(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize(("kind", "grad_outside"), [(Tagged, True), (Unseen, False)])
def test_the_input_may_be_of_a_subclass(graphs, kind, grad_outside):
    def function(s, x):
        with torch.enable_grad():
            return TRAINING["group"][0](s, x)

    def outcome(model):
        with torch.set_grad_enabled(grad_outside):
            y = model(x)
        return y, *torch.autograd.grad(y.sin().sum(), x)

    model, x = Net(function), images().as_subclass(kind).requires_grad_()
    found, wanted = outcome(compiled(model)), outcome(model)
    assert type(found[0]) is type(wanted[0])
    assert_same(found, wanted, 1e-4)


def test_an_instance_norm_may_have_any_count_of_channels(graphs):
    function, x = lambda x: F.instance_norm(x).relu(), images()
    torch._dynamo.mark_dynamic(x, 1)
    assert_same(torch.compile(function, backend="torchconv")(x), function(x))


def test_training_with_dynamic_shapes(graphs, passes):
    model = Net(lambda s, x: TRAINING["group"][0](s, block(s, x)))
    ours = compiled(model, dynamic=True)
    for repeat, x in enumerate((images(shape=(3, 8, 9, 7)), images(shape=(5, 8, 6, 11)))):
        with torch.compiler.set_stance("fail_on_recompile" if repeat else "default"):
            assert_same(step(ours, x), step(model, x), 1e-4)
    assert [*map(describe, passes)] == 2 * [*BLOCK[:3], *both("group_norm silu"), *BLOCK[3:]]


def test_a_group_norm_takes_in_autocasts_casts(graphs, passes):
    def as_on_a_gpu(x, groups, weight=None, bias=None, eps=1e-5, _=True):
        with torch.autocast("cpu", enabled=False):
            return torch.group_norm(x.float(), groups, weight, bias, eps)

    model, x = Net(TRAINING["group"][0]), images()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("group_norm", as_on_a_gpu, "AutocastCPU")
        with torch.autocast("cpu"):
            assert model.group(x.bfloat16()).dtype == torch.float32
        found, stock = (step(m, x, torch.bfloat16) for m in (compiled(model), model))
    assert_as_precise(found, stock, step(model, x))
    assert [*map(describe, passes)] == both("group_norm silu")
    assert {t.dtype for p in passes for t in (*p.factors, p.result)} == {torch.bfloat16}


@pytest.mark.parametrize(
    "setting",
    [
        {"activation_memory_budget": 0.1},
        {"aggressive_recomputation": True},
        {"ban_recompute_not_in_allowlist": False, "ban_recompute_materialized_backward": False},
    ],
)
def test_saving_memory_lets_a_model_run_twice_before_backward(graphs, passes, setting):
    model, x = Net(mixed), images()
    ours = compiled(model)
    with torch._functorch.config.patch(setting):
        for net in (ours, model):
            (net(x) * net(x.cos())).sum().backward()
    assert_same([*ours.buffers()], [*model.buffers()])
    assert_same(ours.a.weight.grad, model.a.weight.grad, 1e-4)
    assert {p.settings.operation for p in passes} == {"group_norm", "instance_norm", "chain"}


def test_one_call_casts_the_weights_and_one_their_gradients(graphs):
    function = lambda s, x: s.wide(s.a(s.b(s.c(x).tanh()).tanh()).repeat(1, 2, 1, 1)).tanh()  # noqa: E731
    model, x = Net(function).to(memory_format=torch.channels_last), images()
    exact = step(copy.deepcopy(model), x)
    found, stock = (step(m, x, torch.bfloat16) for m in (compiled(model), model))
    assert_as_precise(found, stock, exact)
    calls = [node for node in graphs[0] if node.target is memory_ops.CAST_ALL]
    assert [node.args[1] for node in calls] == [torch.bfloat16, torch.float32]


def rms(s, y):
    return F.silu(F.normalize(y.float(), dim=1).to(y.dtype) * 3 * s.gain + 0.5)


def snake(s, y):
    return y + (s.gain + 1e-9).reciprocal() * torch.sin(s.gain * y).pow(2)


def causal(s, x):
    """Rows stand for a video's frames."""
    y = rms(s, s.a(x))
    cache = y[:, :, -2:].clone()
    return s.b(torch.cat([x[:, :, :2], y], 2)), cache


def caches_before_its_cache_is_there(s, x):
    y = rms(s, s.a(x))
    early = s.c(y)
    return s.b(torch.cat([early[:, :, :2], y], 2))


def returns_views(s, x):
    y = rms(s, s.a(x))
    return s.b(torch.cat([x, y], 2)), y[:, :, 1:], y[:, :, -1]


RMS = "pow channel_sum pow maximum div mul mul add silu"
GROUP = "group_norm channels mul channels add"
INFERENCE = {
    "group": (lambda s, x: s.b(F.silu(s.group((s.a(x) + x) / 1.0))), ["group_norm silu"]),
    "rms": (lambda s, x: s.b(rms(s, s.a(x))), [RMS]),
    "rms_of_the_input": (lambda s, x: s.b(rms(s, x)), [RMS]),
    "snake": (lambda s, x: s.b(snake(s, s.a(x))), ["mul sin pow mul add"]),
    "causal": (causal, [f"{RMS} cat"]),
    "late_cache": (caches_before_its_cache_is_there, [RMS]),
    "returns_views": (returns_views, [f"{RMS} cat"]),
    "modulated": (
        lambda s, x: s.b(F.leaky_relu(s.group(s.a(x)) * x[:, :, :1] + s.gain, 0.3)),
        [f"{GROUP} mul add leaky_relu"],
    ),
    "norm_into_a_concatenation": (
        lambda s, x: s.wide(torch.cat([s.group(s.a(x)).relu(), x], 1)),
        [f"{GROUP} maximum cat"],
    ),
    "padded": (
        lambda s, x: torch.conv_transpose2d(F.pad(s.a(x).cos(), (1, 0, 0, 2)), s.b.weight),
        ["cos pad"],
    ),
    "mean": (
        lambda s, x: s.b((y := s.a(x)) - y.mean(1, keepdim=True)),
        ["channel_mean sub"],
    ),
    "sum_of_an_expansion": (
        lambda s, x: s.b((y := s.a(x)) * y[:, :1].expand_as(y).sum(1, keepdim=True)),
        ["channel_sum mul"],
    ),
    "sum_over_rows": (lambda s, x: s.b((y := s.a(x)) * y.sum(2, keepdim=True)), []),
    "concatenation": (lambda s, x: s.wide(torch.cat([s.a(x), x], 1)), ["cat"]),
    "concatenation_of_inductors": (lambda s, x: s.wide(torch.cat([s.a(x), x.tanh()], 1)), []),
    "quick_in_inductor": (lambda s, x: s.b(s.a(x).tanh() * x), []),
    "unknown_before": (lambda s, x: s.b(s.a(x).atan().sin()), []),
    "unknown_after": (lambda s, x: s.b(s.a(x).sin().atan()), []),
    "scaled_difference": (lambda s, x: s.b(torch.sub(s.a(x).sin(), x, alpha=2)), []),
    "float64": (lambda s, x: s.b(s.a(x).double().sin().float()), []),
}


@pytest.mark.parametrize("name", INFERENCE)
@torch.no_grad()
def test_inference(graphs, passes, name):
    function, expected = INFERENCE[name]
    model, x = Net(function), images()
    found = compiled(model)(x)
    assert [*map(describe, passes)] == expected
    assert_same(found, model(x))


@pytest.mark.parametrize("name", ["group", "rms", "snake", "causal", "modulated"])
@torch.no_grad()
def test_inference_leaves_no_pass_between_convolutions(graphs, name):
    model = Net(INFERENCE[name][0]).to(memory_format=torch.channels_last)
    x = in_layout(images(shape=(1, 8, 12, 8)), "nhwc")
    assert_same(compiled(model)(x), model(x))
    assert not left_to_inductor(graphs[0], x.numel())


@torch.no_grad()
def test_a_chain_with_dynamic_shapes(graphs, passes):
    model = Net(lambda s, x: s.c(snake(s, s.b(rms(s, s.a(x))))))
    ours = compiled(model, dynamic=True)
    for repeat, x in enumerate((images(shape=(3, 8, 9, 7)), images(shape=(5, 8, 6, 11)))):
        with torch.compiler.set_stance("fail_on_recompile" if repeat else "default"):
            assert_same(ours(x), model(x))
    assert len(passes) == 4


@pytest.mark.parametrize("activation", ["none", "relu"])
@pytest.mark.parametrize("operation", ["batch_norm", "instance_norm", "group_norm"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_operators_keep_to_their_registrations(layout, operation, activation):
    groups = 2 if operation == "group_norm" else 8
    settings = Settings(operation, groups, True, 0.1, 1e-5, Activation(activation))
    spec = MemoryPass("forward", settings, layout, "float32", "")
    x, (weight, bias, mean, variance) = images(), (torch.rand(8) for _ in range(4))
    check = partial(torch.library.opcheck, test_utils=("test_schema", "test_faketensor"))
    check(memory_ops.NORM, (x, weight, bias, x.cos(), spec.text()))
    if operation == "batch_norm":
        running = mean, variance, torch.tensor(0)
        check(memory_ops.TRACKING_NORM, (x, weight, bias, None, *running, spec.text()))
    _, *moments = memory_ops.NORM(x, weight, bias, None, spec.text())
    spec = spec._replace(direction="grad_input", with_parameters=activation == "relu")
    check(memory_ops.NORM_BACKWARD, (x, weight, bias, x.cos(), *moments, spec.text()))


def test_a_warm_backward_may_give_no_gradients_of_parameters(path):
    spec = MemoryPass("forward", Settings("instance_norm", 8, True, 0, 1e-5), "nchw", "float32", "")
    x, grad = images().requires_grad_(), images()
    (wanted,) = torch.autograd.grad(F.instance_norm(x), x, grad)
    with torch.no_grad():
        _, *moments = memory_ops.NORM(x, None, None, None, spec.text())
        text = spec._replace(direction="grad_input").text()
        for _ in range(4):
            found = memory_ops.NORM_BACKWARD(x, None, None, grad, *moments, text)
            assert_same(found, (wanted, None, None))


def mixed(s, x):
    y = s.c(F.silu(s.group(block(s, x))))
    return s.wide(torch.cat([F.leaky_relu(s.instance(y), 0.2), y], 1))


MIXED = [*BLOCK[:3], "group_norm silu", "instance_norm leaky_relu", "cat"]
MIXED += ["instance_norm leaky_relu backward", "group_norm silu backward", *BLOCK[3:]]


@pytest.mark.usefixtures("poisoned")
def test_our_kernels_compute_a_training_step(kernel_device, only, graphs, passes):
    only("memory")
    model, x = Net(mixed).to(kernel_device), images(kernel_device)
    with torchconv.options(algorithm="aten"):
        assert_same(step(compiled(model), x), step(model, x), 1e-4)
    assert [*map(describe, passes)] == MIXED


@pytest.mark.usefixtures("poisoned")
@pytest.mark.parametrize("name", ["causal", "modulated"])
@torch.no_grad()
def test_our_kernels_compute_a_chain(kernel_device, only, graphs, passes, name):
    only("memory")
    function, expected = INFERENCE[name]
    model, x = Net(function).to(kernel_device), images(kernel_device)
    with torchconv.options(algorithm="aten"):
        assert_same(compiled(model)(x), model(x), 1e-4)
    assert [*map(describe, passes)] == expected


def test_inductor_saves_a_copy_of_an_input_that_the_graph_changes(passes):
    def function(s, x):
        y = s.instance(x[1:])
        x.mul_(x)
        return y

    model, x = Net(function), in_layout(images(), "nhwc")
    ours, grad = compiled(model), images()[1:]
    for net in (ours, model):
        net(x.clone()).backward(grad)
    assert_same(ours.instance.weight.grad, model.instance.weight.grad, 1e-4)
    assert [*map(describe, passes)] == both("instance_norm")


def test_inductor_trains_without_python_once_warm(device, monkeypatch, path):
    model = Net(mixed).to(device, memory_format=torch.channels_last)
    dtype = torch.float16 if device.type == "cuda" else torch.bfloat16
    ours, stock, ran, compute = compiled(model), copy.deepcopy(model), [], MemorySite.compute
    spy = lambda *call: ran.append(call[0].problem(call[1])) or compute(*call)  # noqa: E731
    monkeypatch.setattr(MemorySite, "compute", spy)
    with torchconv.options(search="heuristic"):
        for _ in range(4):
            ran.clear()
            x = images(device, (4, 8, 24, 24))
            assert_as_precise(step(ours, x, dtype), step(stock, x, dtype), step(model, x))
    if path == "python":
        assert sorted(map(describe, ran)) == sorted(MIXED)
        assert all(p.result.dtype == dtype for p in ran if "group" in describe(p))
    else:
        # On a CPU a chain has only PyTorch's plan, which is never replayed.
        assert [*map(describe, ran)] == ["cat"] * (device.type == "cpu")


@torch._inductor.config.patch(freezing=True)
@torch.inference_mode()
def test_inductor_infers_with_our_kernels(device, passes):
    def function(s, x):
        y, cache = causal(s, s.c(F.silu(s.group(s.c(x)))))
        return s.c(snake(s, y)), cache

    model, x = Net(function).to(device), images(device)
    with torchconv.options(search="heuristic"):
        assert_same(compiled(model)(x), model(x), 1e-4)
    assert [*map(describe, passes)] == ["group_norm silu", f"{RMS} cat", "mul sin pow mul add"]


@pytest.mark.gpu
def test_training_in_cuda_graphs(passes):
    model, ran = Net(mixed).cuda(), []
    ours = compiled(model, mode="reduce-overhead")
    with torchconv.options(search="heuristic"):
        for _ in range(5):
            torch.compiler.cudagraph_mark_step_begin()
            x = images("cuda")
            assert_same(step(ours, x), step(model, x), 1e-4)
            ran.append(sorted(map(describe, passes)))
            passes.clear()
    # Replays don't come through Python.
    assert (ran[0], ran[-1]) == (sorted(MIXED), [])
