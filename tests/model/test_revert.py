import pytest
import torch
from torch import nn

import torchconv
from tests.model.checks import pickled

ACTIVATIONS = [
    None,
    "relu",
    "relu6",
    "gelu",
    "silu",
    "hardswish",
    nn.LeakyReLU(0.3),
    nn.GELU("tanh"),
]


def exported_operators(model, x):
    graph = torch.export.export(model, (x,)).graph
    return {node.target.namespace for node in graph.nodes if node.op == "call_function"}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_gives_plain_layers_with_their_activations(activation):
    model = nn.Sequential(
        torchconv.Conv2d(3, 4, 3, activation=activation, layout="nhwc"),
        torchconv.ConvTranspose2d(4, 4, 3, activation=activation),
    )
    model[0].register_forward_hook(lambda layer, args, output: output - 1)
    x = 20 * torch.randn(2, 3, 8, 8)
    expected, parameters = model(x), dict(model.named_parameters())
    assert torchconv.revert(torchconv.revert(model)) is model
    assert all(type(module).__module__.startswith("torch.nn") for module in model.modules())
    assert dict(model.named_parameters()) == parameters
    torch.testing.assert_close(model(x), expected)
    torch.testing.assert_close(torchconv.convert(model)(x), expected)


def test_scripts_exports_and_pickles():
    model, x = nn.Sequential(torchconv.Conv1d(3, 4, 3, activation="relu")), torch.randn(2, 3, 8)
    expected = model(x)
    assert exported_operators(torchconv.revert(model), x) == {"aten"}
    for other in (torch.jit.script(model), pickled(model)):
        torch.testing.assert_close(other(x), expected)


def test_a_parametrised_layer():
    layer, x = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 3)), torch.randn(2, 3, 8)
    expected = layer(x)
    with torchconv.record() as calls:
        torch.testing.assert_close(torchconv.revert(torchconv.convert(layer))(x), expected)
    assert not calls


class Mine(torchconv.Conv1d):
    def forward(self, x):
        return super().forward(x) + 1


def test_a_subclass_of_our_layer():
    layer, x = Mine(3, 4, 3, activation="silu"), torch.randn(2, 3, 8)
    expected = layer(x)
    torch.testing.assert_close(torchconv.revert(torchconv.revert(layer))(x), expected)
    assert exported_operators(layer, x) == {"aten"}
    with torchconv.record() as calls:
        torchconv.convert(layer)(x)
    assert len(calls) == 1
