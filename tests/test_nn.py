import copy
import pickle

import pytest
import torch
from torch import nn

import torchconv

NAMES = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


def pair(name, *args, **kwargs):
    theirs, ours = (getattr(library, name)(*args, **kwargs) for library in (nn, torchconv))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


@pytest.mark.parametrize("name", NAMES)
def test_is_a_subclass_with_the_same_state_and_result(device, no_tf32, name):
    ours, theirs = pair(name, 4, 6, 3, stride=2, padding=1, groups=2, device=device)
    x = torch.randn(2, 4, *[7] * int(name[-2]), device=device)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    with torchconv.record() as calls:
        torch.testing.assert_close(ours(x), theirs(x))
    assert len(calls) == 1


def step(layer, x):
    """The result and the parameters' gradients."""
    result = layer(x)
    return result, torch.autograd.grad(result.sin().sum(), list(layer.parameters()))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", [1, "same", "valid"])
@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_padding_modes(device, rank, mode, padding):
    settings = {"padding": padding, "padding_mode": mode, "device": device, "dtype": torch.float64}
    ours, theirs = pair(f"Conv{rank}d", 2, 3, (4, 3, 2)[:rank], **settings)
    x = torch.randn(2, 2, *[6] * rank, device=device, dtype=torch.float64)
    with torchconv.options(search="heuristic"), torchconv.record() as calls:
        torch.testing.assert_close(step(ours, x), step(theirs, x))
    assert len(calls) == 2


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


CHANGES = {
    "weight_norm": nn.utils.parametrizations.weight_norm,
    "old_weight_norm": nn.utils.weight_norm,
    "spectral_norm": nn.utils.parametrizations.spectral_norm,
    "parametrised": lambda m: nn.utils.parametrize.register_parametrization(m, "weight", Halved()),
    "parametrised_copy": lambda m: copy.deepcopy(nn.utils.parametrizations.weight_norm(m)),
    "channels_last": lambda m: m.to(memory_format=torch.channels_last),
    "there_and_back": lambda m: m.to(torch.float16).to(torch.float64),
}


@pytest.mark.filterwarnings("ignore:`torch.nn.utils.weight_norm` is deprecated")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["Conv2d", "ConvTranspose2d"])
def test_survives_a_change_after_its_first_call(device, name, change):
    def changed(layer):
        layer(torch.randn(2, 4, 6, 6))
        torch.manual_seed(0)
        return CHANGES[change](layer.to(device, torch.float64))

    ours, theirs = map(changed, pair(name, 4, 6, 3))
    x = torch.randn(2, 4, 6, 6, device=device, dtype=torch.float64)
    with torchconv.options(search="heuristic"), torchconv.record() as calls:
        torch.testing.assert_close(step(ours, x), step(theirs, x))
        assert len(calls) == 2
        assert ours(x).stride() == theirs(x).stride()


def test_output_size():
    ours, theirs = pair("ConvTranspose2d", 2, 3, 3, stride=2)
    x = torch.randn(2, 2, 4, 4)
    torch.testing.assert_close(ours(x, output_size=[10, 9]), theirs(x, output_size=[10, 9]))


def test_its_options_win_over_the_threads():
    with torchconv.options(layout="nchw"):
        assert not torchconv.Conv2d(4, 4, 3, layout="nhwc")(torch.randn(2, 4, 6, 6)).is_contiguous()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_activation_and_options(duplicate):
    layer = torchconv.Conv2d(4, 4, 3, activation=nn.LeakyReLU(0.5), layout="NHWC")
    x = torch.randn(2, 4, 6, 6)
    expected = nn.functional.leaky_relu(nn.functional.conv2d(x, layer.weight, layer.bias), 0.5)
    torch.testing.assert_close(duplicate(layer)(x), expected)
    assert repr(duplicate(layer)).endswith("activation='leaky_relu(0.5)', layout='nhwc')")


def test_a_model_pickled_by_release_0_1_still_runs(request):
    saved = torch.load(request.path.with_name("data") / "model_0_1.pt", weights_only=False)
    result = saved["model"](saved["input"])
    torch.testing.assert_close(result, saved["output"])
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_bad_options_fail_at_construction():
    with pytest.raises(ValueError, match="layout='hw'"):
        torchconv.Conv2d(4, 4, 3, layout="hw")


def test_skip_init():
    assert nn.utils.skip_init(torchconv.Conv2d, 4, 4, 3, layout="nhwc").weight.is_cpu
