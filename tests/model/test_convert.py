import copy
import functools
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.model.checks import assert_same, fusions, pickled, with_statistics


def make_model():
    block = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.ConvTranspose2d(4, 4, 3))
    model = nn.Sequential()
    model.stem, model.block, model.head = nn.Conv2d(3, 4, 3), block, nn.Conv2d(4, 2, 3)
    return model


def layouts(model):
    with torchconv.record() as calls:
        model(torch.randn(2, 3, 9, 9))
    return [call.layout for call in calls]


def test_changes_the_model_in_place_and_keeps_everything_else():
    model, x, hooked = make_model().eval(), torch.randn(2, 3, 9, 9), []
    expected, parameters = model(x), dict(model.named_parameters())
    model.stem.register_forward_hook(lambda *_: hooked.append(True))
    assert torchconv.convert(model) is model
    torch.testing.assert_close(model(x), expected)
    assert hooked and not model.stem.training
    assert list(model.state_dict()) == list(parameters)
    assert all(parameter is parameters[name] for name, parameter in model.named_parameters())
    assert len(layouts(model)) == 4


def test_a_lone_layer():
    assert type(torchconv.convert(nn.Conv1d(1, 1, 1))) is torchconv.Conv1d


@pytest.mark.parametrize(("exclude", "count"), [("stem", 3), (["block"], 2), (["*.0", "h*"], 2)])
def test_exclude(exclude, count):
    assert len(layouts(torchconv.convert(make_model(), exclude=exclude))) == count


def test_overrides_win_and_converting_again_adds_options():
    model = torchconv.convert(
        make_model(), overrides={"block.2": {"layout": "nchw"}}, layout="nhwc"
    )
    assert layouts(model) == ["nhwc", "nhwc", "nchw", "nhwc"]
    assert layouts(torchconv.convert(model, search="heuristic")) == ["nhwc", "nhwc", "nchw", "nhwc"]


@pytest.mark.parametrize(
    "arguments",
    [{"exclude": "steam"}, {"overrides": {"head": {"layout": "x"}}}, {"precision": "int4"}],
)
def test_a_bad_argument_leaves_the_model_as_it_was(arguments):
    model = make_model()
    with pytest.raises(ValueError, match=r"'steam'|'x'|'int4'"):
        torchconv.convert(model, **arguments)
    assert layouts(model) == []


def test_a_layers_own_options_win():
    model = make_model()
    model.head = torchconv.Conv2d(4, 2, 3, layout="nchw")
    assert layouts(torchconv.convert(model, layout="nhwc")) == ["nhwc", "nhwc", "nhwc", "nchw"]


def test_a_parametrised_layer_is_converted_and_its_copies_are_not():
    original = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3))
    layer, x = torchconv.convert(copy.deepcopy(original)), torch.randn(2, 2, 6)
    with torchconv.record() as calls:
        torch.testing.assert_close(layer(x), original(x))
    assert len(calls) == 1
    assert list(layer.state_dict()) == list(original.state_dict())
    assert type(nn.utils.parametrize.remove_parametrizations(layer, "weight")) is torchconv.Conv1d


@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_a_lazy_layer_is_ours_from_its_first_call(name):
    layer = torchconv.convert(getattr(nn, f"Lazy{name}")(4, 3), layout="nhwc")
    layer = pickle.loads(pickle.dumps(layer))
    assert layouts(layer) == ["nhwc"]
    assert type(layer) is getattr(torchconv, name)


def test_an_earlier_optimiser_and_tied_weights_still_work():
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Conv1d(2, 2, 3))
    model[1].weight = model[0].weight
    models, x = (model, copy.deepcopy(model)), torch.randn(2, 2, 9)
    optimisers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in models]
    torchconv.convert(model)
    for one, optimiser in zip(models, optimisers, strict=True):
        one(x).square().sum().backward()
        optimiser.step()
    assert model[1].weight is model[0].weight
    torch.testing.assert_close(model.state_dict(), models[1].state_dict())


class Causal(nn.Conv3d):
    def forward(self, x, past=2):
        return super().forward(F.pad(x, (0, 0, 0, 0, past, 0)))


class Standardised(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=[1, 2])


class Cropped(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x)[..., 1:]


class Doubled(nn.ConvTranspose1d):
    def forward(self, x):
        return 2 * F.conv_transpose1d(x, self.weight, None, 2, 1, 1)


class Renamed(nn.Conv1d):
    pass


SUBCLASSES = [Causal, Standardised, Cropped, Doubled, Renamed]


def layer_and_input(subclass, device="cpu"):
    layer = subclass(4, 4, 3, device=device)
    return layer, torch.randn(2, 4, *[6] * len(layer.kernel_size), device=device)


@pytest.mark.usefixtures("no_tf32")
@pytest.mark.parametrize("subclass", SUBCLASSES)
def test_a_subclass_keeps_its_behaviour_and_gets_our_convolution(device, subclass):
    layer, x = layer_and_input(subclass, device)
    expected = layer(x)
    torchconv.convert(torchconv.convert(layer, search="heuristic"), layout="nhwc")
    for one in (layer, copy.deepcopy(layer), pickled(layer)):
        with torchconv.record() as calls:
            torch.testing.assert_close(one(x), expected)
        assert [call.layout for call in calls] == ["nhwc"]
        assert isinstance(one, subclass)
    assert type(torchconv.revert(layer)) is subclass


@pytest.mark.parametrize("subclass", SUBCLASSES)
def test_a_subclass_compiles_in_one_graph_and_fuses(subclass):
    layer, x = layer_and_input(subclass)
    model = with_statistics(nn.Sequential(layer, getattr(nn, f"BatchNorm{x.dim() - 2}d")(4)))
    expected, fused = model(x), torchconv.fuse(model)
    assert fusions(fused) == ["0 + 1" if subclass is not Cropped else "0"]
    for one in (fused, torch.compile(torchconv.convert(model), backend="eager", fullgraph=True)):
        with torchconv.record() as calls:
            assert_same(one(x), expected)
        assert len(calls) == 1


def test_a_subclass_can_still_be_scripted():
    layer, x = layer_and_input(Standardised)
    expected = layer(x)
    torch.testing.assert_close(torch.jit.script(torchconv.convert(layer))(x), expected)


def test_an_excluded_layer_inside_a_subclass():
    class Adapted(nn.Conv1d):
        def forward(self, x):
            return F.conv1d(x, self.weight) + self.adapter(x)

    layer, x = layer_and_input(Adapted)
    layer.adapter = nn.Conv1d(4, 1, 3)
    with torchconv.record() as calls:
        torchconv.convert(layer, exclude="adapter")(x)
    assert [call.weight_shape for call in calls] == [(4, 4, 3)]


def test_a_subclass_that_uses_one_of_our_names_is_left_alone():
    layer, _ = layer_and_input(Renamed)
    layer._activation = nn.Tanh()
    assert type(torchconv.convert(layer)) is Renamed


def wrapped_around(layer, x, weight, bias):
    return F.conv2d(F.pad(x, (1, 1, 0, 0), mode="circular"), weight, bias, padding=(1, 0))


def own_forward(layer, x):
    return wrapped_around(layer, x, layer.weight, layer.bias)


PATCHES = {
    "method": lambda m: ("_conv_forward", types.MethodType(wrapped_around, m)),
    "partial": lambda m: ("_conv_forward", functools.partial(wrapped_around, m)),
    "saved_method": lambda m: ("_conv_forward", lambda x, *rest, f=m._conv_forward: f(-x, *rest)),
    "forward": lambda m: ("forward", types.MethodType(own_forward, m)),
    "closure": lambda m: ("forward", lambda x: own_forward(m, x)),
}


@pytest.mark.parametrize("kind", [nn.Conv2d, torchconv.Conv2d, type("Mine", (nn.Conv2d,), {})])
@pytest.mark.parametrize("patch", PATCHES)
def test_a_layer_that_was_patched_gets_our_convolution(patch, kind):
    layer, x = layer_and_input(kind)
    setattr(layer, *PATCHES[patch](layer))
    model = with_statistics(nn.Sequential(layer, nn.BatchNorm2d(4)))
    expected, fused = model(x), torchconv.fuse(model, layout="nchw")
    torchconv.convert(torchconv.convert(model), layout="nhwc")
    for one, layout in ((fused, "nchw"), (model, "nhwc")):
        with torchconv.record() as calls:
            torch.testing.assert_close(one(x), expected)
        assert [call.layout for call in calls] == [layout]
    assert type(torchconv.revert(model)[0]) is (nn.Conv2d if kind is torchconv.Conv2d else kind)
    if (patch, kind) != ("saved_method", torchconv.Conv2d):
        torch.testing.assert_close(model(x), expected)


@pytest.mark.filterwarnings("ignore:.*runs unfused")
@pytest.mark.parametrize("make", [torchconv.convert, torchconv.fuse])
@pytest.mark.parametrize("patch", PATCHES)
def test_a_layer_that_is_patched_later_gets_our_convolution(patch, make):
    layer, x = layer_and_input(nn.Conv2d)
    model = with_statistics(nn.Sequential(layer, nn.BatchNorm2d(4)))
    ours = make(copy.deepcopy(model))
    for one in (model, ours):
        setattr(one[0], *PATCHES[patch](one[0]))
    with torchconv.record() as calls:
        torch.testing.assert_close(ours(x), model(x))
    assert len(calls) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_hook_that_assigns_the_weight_compiles():
    layer, x = layer_and_input(nn.Conv2d)
    expected = nn.utils.weight_norm(layer)(x)
    model = torchconv.convert(nn.Sequential(layer))
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)


def test_a_patch_of_pytorchs_class_is_not_overridden(monkeypatch):
    monkeypatch.setattr(nn.Conv2d, "_conv_forward", wrapped_around)
    layer, x = layer_and_input(nn.Conv2d)
    model = nn.Sequential(layer).eval()
    expected = model(x)
    assert_same(torchconv.fuse(model)(x), expected)
    assert_same(torchconv.convert(model)(x), expected)
