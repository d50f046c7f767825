import copy
import pickle

import pytest
import torch
from torch import nn

import torchconv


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


def test_a_subclass_keeps_its_own_behaviour():
    class Doubled(nn.Conv1d):
        def forward(self, x):
            return 2 * super().forward(x)

    layer, x = Doubled(2, 2, 3), torch.randn(1, 2, 5)
    expected = layer(x)
    torch.testing.assert_close(torchconv.convert(layer)(x), expected)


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
