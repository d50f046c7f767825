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


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_modes(mode):
    ours, theirs = pair("Conv2d", 2, 3, (3, 2), padding="same", padding_mode=mode)
    x = torch.randn(2, 2, 6, 6)
    torch.testing.assert_close(ours(x), theirs(x))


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
