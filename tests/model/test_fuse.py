import copy
import gc
import inspect
import logging
import operator
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_map_only

import torchconv
from tests.model.checks import Operators, assert_same, fusions, pickled, with_statistics

pytestmark = pytest.mark.usefixtures("no_tf32")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1, bias=False)
        self.m, self.n = nn.BatchNorm2d(8), nn.BatchNorm2d(8)
        self.inner = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.gain = nn.Parameter(torch.randn(8, 1, 1))
        self.seen, self.count, self.kinds, self.source = [], 0, set(), np.random.RandomState(0)


class Block(Net):
    def forward(self, x, scale=None):
        y = self.n(self.b(F.relu(self.m(self.a(x)), inplace=True)))
        y += x
        return y.relu_() if scale is None else y * scale


def net(forward):
    return with_statistics(type("Net", (Net,), {"forward": forward})())


def images(device="cpu", layout=torch.contiguous_format):
    return torch.randn(2, 8, 6, 5, device=device).contiguous(memory_format=layout)


@torch.no_grad()
def check(model, *inputs, tolerance=1e-5, **arguments):
    """Compares results, and what became of the inputs."""
    fused, mine = torchconv.fuse(model, **arguments), copy.deepcopy(inputs)
    with torchconv.record() as calls, warnings.catch_warnings():
        warnings.filterwarnings("error", ".*runs unfused")
        ours = fused(*mine)
    assert calls
    assert_same((ours, mine), (model(*inputs), inputs), tolerance)
    return fused


def test_a_residual_block_is_two_passes_and_a_copy(device):
    model, x = with_statistics(Block()).to(device), images(device)
    fused = check(model, x)
    assert fusions(fused)[:2] == ["a + m + relu", "b + n + residual + relu"]
    assert not any(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
    with Operators() as ran, torchconv.record() as calls:
        fused(x)
    assert ran.names == ["run_pass", "run_pass", "clone"]
    assert len(calls) == 2


def test_the_original_is_untouched():
    model, x = with_statistics(Block()).train(), images()
    text, state = repr(model), copy.deepcopy(model.state_dict())
    fused = torchconv.fuse(model)
    assert model.training and repr(model) == text and type(model.a) is nn.Conv2d
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert_same(fused(x), model.eval()(x))
    with pytest.raises(RuntimeError, match="for inference"):
        fused.train()


def test_weights_are_not_held_twice():
    model = with_statistics(nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)))
    sizes = [
        sum(t.numel() for t in m.state_dict().values()) for m in (model, torchconv.fuse(model))
    ]
    assert sizes[1] < 1.01 * sizes[0]


ACTIVATIONS = {
    "relu": [nn.ReLU(True), torch.relu, torch.relu_, lambda x: x.relu()],
    "relu6": [nn.ReLU6(), F.relu6, nn.Hardtanh(0, 6)],
    "leaky_relu": [nn.LeakyReLU(0.3), F.leaky_relu, lambda x: F.leaky_relu_(x, 0.2)],
    "gelu": [nn.GELU()],
    "gelu_tanh": [nn.GELU("tanh")],
    "silu": [nn.SiLU()],
    "hardswish": [nn.Hardswish()],
    None: [nn.Hardtanh(), nn.ELU(), nn.PReLU()],
}


@pytest.mark.parametrize(("name", "act"), [(k, f) for k, v in ACTIVATIONS.items() for f in v])
def test_activations(name, act):
    model = net(lambda self, x: self.act(self.a(x)))
    model.act = act
    assert fusions(check(model.eval(), 9 * images()))[0] == (f"a + {name}" if name else "a")


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_every_kind_of_layer(device, kind, rank):
    layer = getattr(nn, f"{kind}{rank}d")(4, 6, 3, stride=2, groups=2)
    model = nn.Sequential(layer, getattr(nn, f"BatchNorm{rank}d")(6, affine=rank != 2), nn.SiLU())
    x = torch.randn(2, 4, *[7] * rank, device=device)
    fused = check(with_statistics(model).to(device), x, search="heuristic")
    assert fusions(fused) == ["0 + 1 + silu"]


def used_twice(self, x):
    y = self.a(x)
    return self.m(y).relu() + y, y


def changed_in_place_later(self, x):
    y = self.a(x)
    alias = y
    y += self.b(x)
    y.view(2, 8, -1).mul_(2)
    return self.b(alias), alias


def changed_through_a_view(self, x):
    y = self.a(x)
    flat = y.flatten(1)
    y.relu_()
    return flat


def added_into_the_input(self, x):
    x += self.a(x)
    return x.relu()


def input_changes_before_the_addition(self, x):
    y = self.a(x)
    x.mul_(3)
    return y + x


def residual_changes_after_the_convolution(self, x):
    skip = self.b(x)
    y = self.a(x)
    skip.tanh_()
    return y + skip


def augments_a_number(self, x):
    n = m = x.shape[1]
    n += 1
    return self.a(x) * n + m


def changes_its_weight(self, x):
    self.a.weight.mul_(0.5)
    return self.m(self.a(x))


def reshapes_in_place(self, x):
    y, z = self.a(x), self.b(x)
    shape = y.shape
    y.unsqueeze_(0), x.unsqueeze_(0)
    return y.view(shape) * y.dim() * z.dim()


def dense(self, x):
    features = [x]
    for layer in (self.a, self.b):
        features.append(layer(features[-1]))
    return torch.cat(features, 1), torch.cat(features[1:], 1)


TRACEABLE = {
    f.__name__: f
    for f in (
        used_twice,
        changed_in_place_later,
        changed_through_a_view,
        added_into_the_input,
        input_changes_before_the_addition,
        residual_changes_after_the_convolution,
        augments_a_number,
        changes_its_weight,
        reshapes_in_place,
        dense,
    )
} | {
    "permuted": lambda s, x: s.a(x).permute(0, 2, 3, 1),
    "layer_norm": lambda s, x: F.layer_norm(s.a(x).permute(0, 2, 3, 1), [8]).permute(0, 3, 1, 2),
    "group_norm": lambda s, x: (y := s.a(x)) + s.b(F.group_norm(y, 2)),
    "pooled": lambda s, x: F.interpolate(F.max_pool2d(F.pad(s.a(x), [1] * 4), 2), scale_factor=2),
    "gated": lambda s, x: s.b(x.mean((2, 3), keepdim=True)).sigmoid() * s.a(x) * s.gain,
    "residual_first": lambda s, x: x.contiguous(memory_format=torch.channels_last) + s.a(x),
    "broadcast_residual": lambda s, x: (s.a(x) + s.gain).relu(),
    "broadcast_result": lambda s, x: (s.b(x[:, :, :1, :1]) + x).relu(),
    "wider_residual": lambda s, x: (s.a(x) + x.double()).relu(),
    "wider_residual_in_place": lambda s, x: operator.iadd(s.a(x), x.double()).relu(),
    "number_as_residual": lambda s, x: (s.a(x) + x.shape[0]).relu(),
    "alpha": lambda s, x: torch.add(s.a(x), x, alpha=2) + s.b(x).add(x, alpha=3),
    "added_to_itself": lambda s, x: (y := s.a(x)) + y,
    "norm_after_residual": lambda s, x: s.m(s.a(x) + x),
    "norm_after_activation": lambda s, x: s.m(s.a(x).relu()) + s.b(x).relu().relu(),
    "shared_layer": lambda s, x: s.m(s.a(x)) * s.n(s.a(x)) * s.a(x),
    "shared_norm": lambda s, x: s.m(s.a(x)) * s.m(s.b(x)) * s.m(x),
    "functional": lambda s, x: s.m(F.conv2d(x, s.a.weight, s.n.bias, padding="same")),
    "weight_both_ways": lambda s, x: s.n(F.conv_transpose2d(s.m(s.b(x)), s.b.weight)),
    "computed_weight": lambda s, x: s.m(F.conv2d(s.b(x), s.a.weight.tanh())),
    "weight_from_a_layer": lambda s, x: F.conv2d(x, s.a(x), padding=1),
    "computed_bias": lambda s, x: s.m(F.conv2d(x, s.a.weight, x.mean((0, 2, 3)))),
    "negative_base": lambda s, x: (-2) ** x.dim() * s.a(x),
    "nested_outputs": lambda s, x: {"y": [s.a(x), None], "size": x.shape},
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", TRACEABLE)
def test_values_and_strides(name, layout):
    fused = check(net(TRACEABLE[name]), images(layout=layout))
    assert fused._region is not None


def test_a_3d_max_pool_over_the_channels_of_images():
    fused = check(net(lambda s, x: F.max_pool3d(s.a(x), (2, 1, 1))), images())
    assert "not captured" not in repr(fused)
    fused(images().requires_grad_())  # The traced graph serves this one.


@pytest.mark.parametrize("layout", [None, "nhwc"])
def test_view_still_works(layout):
    check(net(lambda s, x: s.b(s.a(x)).view(x.size(0), -1)), images(), layout=layout)


def test_a_channels_last_model_returns_channels_last():
    check(with_statistics(Block()).to(memory_format=torch.channels_last), images())
    check(torchconv.convert(with_statistics(Block()), layout="nhwc"), images())


def branches_on_data(self, x):
    return self.inner(x) if x.sum() > 0 else -self.inner(x)


def asks_for_a_type(self, x):
    return self.inner(x) if isinstance(x, torch.Tensor) else self.a(x)


def asks_over_several_lines(self, x):
    plain = isinstance(
        x,
        torch.Tensor,
    )
    return self.inner(x) if plain else self.a(x)


def asks_about_a_parameter(self, x):
    plain = isinstance(self.gain, torch.Tensor)
    return self.inner(x) if plain else self.a(x)


def compares_parameters(self, x):
    tied = self.gain is self.gain
    return self.inner(x) if tied else self.a(x)


def asks_about_a_list(self, x):
    inputs = [x]
    plain = all(map(torch.is_tensor, inputs))
    return self.inner(x) if plain else self.a(x)


def asks_as_torchscript_does(self, x):
    return self.inner(x) if torch.jit.isinstance(x, torch.Tensor) else self.a(x)


def asks_for_a_gradient(self, x):
    return self.inner(x) if x.grad is None else self.a(x)


def maps_a_tree(self, x):
    return tree_map_only(torch.Tensor, torch.neg, [self.inner(x)])


def copies(self, x):
    return copy.deepcopy(x) + self.inner(x)


def formats_a_size(self, x):
    return self.inner(x) if f"{x.shape[1]}" == "8" else self.a(x)


def fills_a_set(self, x):
    self.kinds.add(len(self.kinds))
    return self.inner(x) * len(self.kinds)


def extends_an_alias(self, x):
    seen = self.seen
    seen += [1]
    return self.inner(x) * len(seen)


def draws_in_numpy(self, x):
    return self.inner(x) * self.source.rand()


def asks_for_a_dtype(self, x):
    return self.inner(x) if x.dtype is torch.float32 else self.a(x)


def looks_up_a_size(self, x):
    return self.inner(x) if x.dim() in {4, 5} else self.a(x)


def counts(self, x):
    self.count += 1
    return self.inner(x) * self.count


def collects(self, x):
    seen = self.seen
    seen.append(1)
    return self.inner(x) * len(seen)


def draws_in_python(self, x):
    return self.inner(x) * random.random()


def draws_in_torch(self, x):
    return self.inner(x) + torch.randn(5)


def asks_for_grad_mode(self, x):
    return self.inner(x) * (2 if torch.is_grad_enabled() else 3)


def switches_autocast(self, x):
    with torch.autocast("cpu"):
        y = self.b(x)
    return self.inner(x), y.dtype


@torch.autocast("cpu", enabled=False)
def is_decorated(self, x):
    return self.inner(x)


@pytest.mark.parametrize(
    "forward",
    [
        branches_on_data,
        asks_for_a_type,
        asks_over_several_lines,
        asks_about_a_parameter,
        compares_parameters,
        asks_about_a_list,
        asks_as_torchscript_does,
        asks_for_a_gradient,
        maps_a_tree,
        copies,
        formats_a_size,
        fills_a_set,
        extends_an_alias,
        draws_in_numpy,
        asks_for_a_dtype,
        looks_up_a_size,
        counts,
        collects,
        draws_in_python,
        draws_in_torch,
        asks_for_grad_mode,
        switches_autocast,
        is_decorated,
    ],
)
def test_python_that_tracing_would_freeze_still_runs(forward, caplog):
    model, x = net(forward), images()
    with caplog.at_level(logging.INFO, "torchconv"):
        fused = torchconv.fuse(model)
    assert "cannot trace the model" in caplog.text
    assert fusions(fused) == ["inner.0 + inner.1 + relu"]
    for seed, sign in enumerate((1, -1)):
        results = []
        for module in (fused, model):
            random.seed(seed), torch.manual_seed(seed)
            results.append(module(sign * x))
        assert_same(*results)


class Sometimes(nn.Module):
    def forward(self, x):
        return x.view(x.shape).neg_() if x.sum() > 0 else None


def test_a_child_that_cannot_be_traced_stays_a_call():
    model = net(lambda s, x: s.n(s.b(s.child(s.m(s.a(x)).abs()))))
    model.child = Sometimes()
    assert fusions(check(model.eval(), images()))[:2] == ["a + m", "b + n"]


def test_children_of_other_kinds():
    scripted, traced = torch.jit.script(nn.Conv2d(8, 8, 1)), torch.fx.symbolic_trace(Block().inner)
    others = [scripted, traced, nn.InstanceNorm2d(8), nn.Flatten(2), nn.LSTM(30, 4)]
    model = with_statistics(nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), *others))
    assert fusions(check(model, images()))[0] == "0 + 1"
    assert all(type(weight) is nn.Parameter for weight in torchconv.fuse(model)[-1]._flat_weights)


def test_a_layers_own_activation_and_padding_mode():
    first = torchconv.Conv2d(8, 8, 3, padding=1, padding_mode="reflect", activation="relu")
    model = nn.Sequential(first, nn.BatchNorm2d(8), nn.Conv2d(8, 8, 2, padding="same"), nn.ReLU())
    assert fusions(check(with_statistics(model), images())) == ["0 + relu", "2 + relu"]


def test_an_input_without_a_batch():
    model, x = net(lambda s, x: s.b(s.a(x).relu()) + x), images()[0]
    check(model, x)
    fused = torchconv.fuse(nn.Sequential(nn.Conv1d(8, 8, 1), nn.BatchNorm1d(8)))
    with pytest.raises(RuntimeError, match="needs a batch dimension"):
        fused(torch.randn(8, 8))


def test_a_graph_module():
    model = torch.fx.symbolic_trace(with_statistics(Block().inner))
    fused, x = check(model, images()), images()
    assert_same(copy.deepcopy(fused)(x), model(x))
    assert_same(pickled(fused)(x), model(x))


def test_a_child_that_may_return_none():
    def forward(self, x):
        mask = self.child(x)
        return self.a(x) if mask is None else self.b(x)

    model = net(forward)
    model.child = Sometimes()
    check(model.eval(), -images().abs())


def test_other_arguments_than_those_traced():
    model, x = with_statistics(Block()), images()
    fused = torchconv.fuse(model)
    assert isinstance(fused, Block)
    assert inspect.signature(fused.forward) == inspect.signature(model.forward)
    assert_same(fused(x, 2.0), model(x, 2.0))
    assert_same(fused(x, scale=x), model(x, scale=x))
    with Operators() as ran:
        result = fused(scale=None, x=x)
    assert_same(result, model(x))
    assert not any("batch_norm" in name for name in ran.names)
    optional = net(lambda s, x, y: s.a(x) if y is None else s.b(y))
    check(optional, x, None), check(optional, x, -x)


@pytest.mark.parametrize("gamma", [1.0, 0.0])
def test_layers_called_from_outside_the_graph_compute_what_they_did(gamma):
    model, x = with_statistics(Block()), images()
    model.m.weight.data[0] = gamma
    fused = check(model, x)
    for name in ("a", "m", "b", "inner"):
        assert_same(getattr(fused, name)(x), getattr(model, name)(x))
    assert_same(fused.inner[:2](x), model.inner[:2](x))


@pytest.mark.parametrize("name", ["", "a", "m"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.filterwarnings("ignore:.*runs unfused")
def test_hooks(name, when):
    model, x, seen = with_statistics(Block()), images(), []

    def hook(module, args, output):
        seen.append(output.clone())
        return output + 1

    fused = torchconv.fuse(model)
    model.get_submodule(name).register_forward_hook(hook)
    if when == "before":
        fused = torchconv.fuse(model)
    else:
        fused.get_submodule(name).register_forward_hook(hook)
    assert_same(fused(x), model(x))
    assert_same(*seen)


def test_a_layer_replaced_after_fusing():
    model, x = with_statistics(Block()), images()
    fused = pickled(torchconv.fuse(model))
    model.n = fused.n = nn.Identity()
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same(fused(x), model(x))


@pytest.mark.parametrize("container", [nn.ModuleList, lambda layers: nn.Sequential(*layers)])
def test_a_layer_replaced_in_a_container_that_is_looped_over(container):
    model, x = net(lambda s, x: [layer(x) for layer in s.layers]), images()
    model.layers = container([nn.Conv2d(8, 8, 1), nn.ReLU()]).eval()
    fused = check(model, x)
    model.layers[1] = fused.layers[1] = nn.Tanh()
    with pytest.warns(UserWarning, match="runs unfused"):
        assert_same(fused(x), model(x))


def test_branches_added_into_one_another():
    def forward(self, x):
        y = self.m(x)
        y += self.a(x)
        y += self.b(x)
        return y.relu_()

    assert fusions(check(net(forward), images()))[:2] == ["a + residual", "b + residual + relu"]


@pytest.mark.parametrize("kind", ["training", "no_statistics"])
def test_a_norm_that_uses_the_batch_is_not_folded(kind):
    model = net(lambda s, x: s.n(s.b(s.m(s.a(x)))))
    model.m = nn.BatchNorm2d(8, track_running_stats=kind == "training").train(kind == "training")
    fused = check(model, images())
    assert fusions(fused)[:2] == ["a", "b + n"]
    torch.testing.assert_close(fused.m.state_dict(), model.m.state_dict())


def test_tied_weights():
    model = net(lambda s, x: s.m(s.a(x)) * s.inner(x))
    model.inner[0].weight = model.a.weight
    check(model, images())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "normalise",
    [
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_weight_norm(normalise):
    model = nn.Sequential(normalise(nn.Conv1d(4, 4, 3)), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 3))
    assert fusions(check(with_statistics(model), torch.randn(2, 4, 9))) == ["0 + 1", "2"]


def test_a_model_that_holds_results_with_gradients():
    model = with_statistics(Block())
    model.seen.append(model(images()))
    check(model, images())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_models_are_folded_in_float32(dtype):
    model = with_statistics(nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8))).to(dtype)
    wide = copy.deepcopy(model).float()
    exact = nn.utils.fuse_conv_bn_eval(*wide)
    layer = check(model, images().to(dtype), tolerance=4 * torch.finfo(dtype).eps)[0]
    # Rounded once, so within half a unit in the last place.
    half_unit = 0.51 * torch.finfo(dtype).eps
    torch.testing.assert_close(layer.fused_weight.float(), exact.weight, rtol=half_unit, atol=1e-7)


def test_a_fold_that_would_overflow_is_left_out():
    model = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)).eval().half()
    model[0].weight.data.fill_(100), model[1].weight.data.fill_(1000)
    assert fusions(check(model, images().half() / 1000, tolerance=2e-3)) == ["0"]


def test_under_autocast_a_float32_residual_stays_float32(device):
    model = net(lambda s, x: s.b(y := s.m(s.a(x)) + x) + y.bfloat16()).to(device)
    with torch.autocast(device.type, torch.bfloat16):
        check(model, images(device), tolerance=0.02, search="heuristic")
        check(net(lambda s, x: s.a(x) + x), images(), tolerance=0.02)


@pytest.mark.filterwarnings("error:.*runs unfused")
@pytest.mark.parametrize("duplicate", [pickled, copy.deepcopy, torchconv.fuse])
def test_copies_stay_fused_and_follow_a_cast(duplicate):
    model, x = with_statistics(Block()), images().double()
    fused = torchconv.fuse(model)
    other = duplicate(fused).double()
    with Operators() as ran:
        result = other(x)
    assert_same(result, model.double()(x))
    assert not any("batch_norm" in name for name in ran.names)
    assert fused(x.float()).dtype == torch.float32


def test_compiles_and_exports():
    model, x = with_statistics(Block()), images()
    fused = torchconv.fuse(model)
    assert_same(torch.compile(fused, backend="aot_eager", fullgraph=True)(x), model(x))
    assert_same(torch.export.export(fused, (x,)).module()(x), model(x))


def test_reverts():
    model, x = with_statistics(Block()), images()
    plain = torchconv.revert(torchconv.fuse(model))
    assert [type(module) for module in plain.modules()] == list(map(type, model.modules()))
    assert list(plain.state_dict()) == list(model.state_dict())
    assert_same(plain(x), model(x))


def test_exclude_overrides_and_options():
    model, x = net(lambda s, x: s.inner(s.b(s.m(s.a(x))))), images()
    with torchconv.options(algorithm="no:such"):
        fused = torchconv.fuse(model, exclude="inner", overrides={"b": {"layout": "nchw"}})
    with torchconv.record() as calls:
        assert_same(fused(x), model(x))
    assert [call.layout for call in calls] == ["nhwc", "nchw"]
    assert type(fused.inner[1]) is nn.BatchNorm2d


@pytest.mark.parametrize(
    ("model", "error"), [(len, "must be a torch.nn.Module"), (nn.LazyConv1d(1, 1), "run it once")]
)
def test_bad_models(model, error):
    with pytest.raises((TypeError, ValueError), match=error):
        torchconv.fuse(model)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_fused_on_the_cpu_and_captured_on_the_gpu(dtype):
    model, x = with_statistics(Block()), images("cuda").to(dtype)
    fused = torchconv.fuse(model, workspace_limit="1GiB").to("cuda", dtype)
    fused(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = fused(x)
    x.normal_()
    graph.replay()
    assert_same(result, model.to("cuda", dtype)(x), max(1e-5, 4 * torch.finfo(dtype).eps))


def test_a_finaliser_is_not_taken_for_the_models_code():
    class Litter:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            if littering:
                Litter()

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    littering, thresholds = True, gc.get_threshold()
    gc.set_threshold(1)
    Litter()
    try:
        fused = torchconv.fuse(model)
    finally:
        littering = False
        gc.set_threshold(*thresholds)
    assert fusions(fused) == ["0 + relu"] and gc.isenabled()
