import pytest
import torch
import torch.nn.functional as F

import torchconv

BAD_CALLS = [
    ({"input": (2, 5, 8, 8)}, RuntimeError, r"input has shape \(2, 5, 8, 8\).*takes 4 channels"),
    ({"input": (8, 8)}, RuntimeError, r"input has shape \(8, 8\)"),
    ({"input": (2, 4, 2, 8)}, RuntimeError, r"input of shape \(2, 4, 2, 8\) is too small"),
    ({"input": (2, 4, 0, 8)}, RuntimeError, r"input has shape \(2, 4, 0, 8\)"),
    ({"input": None}, TypeError, "input must be a Tensor, not NoneType"),
    ({"weight": [1.0]}, TypeError, "weight must be a Tensor, not list"),
    ({"weight": (6, 4, 3)}, RuntimeError, r"weight has shape \(6, 4, 3\)"),
    ({"weight": (6, 4, 0, 3)}, RuntimeError, r"weight has shape \(6, 4, 0, 3\)"),
    ({"bias": (5,)}, RuntimeError, r"bias has shape \(5,\).*6 output channels"),
    ({"residual": (2, 6, 8, 8)}, RuntimeError, r"residual has shape \(2, 6, 8, 8\)"),
    ({"stride": 0}, RuntimeError, r"stride=\(0, 0\)"),
    ({"stride": [1, 1, 1]}, RuntimeError, r"stride=\(1, 1, 1\)"),
    ({"stride": 1.5}, TypeError, "stride=1.5"),
    ({"stride": 2**40}, RuntimeError, "stride=.1099511627776"),
    ({"padding": -1}, RuntimeError, r"padding=\(-1, -1\)"),
    ({"padding": "full"}, RuntimeError, "padding='full'"),
    ({"padding": "same", "stride": 2}, RuntimeError, r"stride=\(2, 2\)"),
    ({"dilation": 0}, RuntimeError, r"dilation=\(0, 0\)"),
    ({"groups": 0}, RuntimeError, "groups=0"),
    ({"groups": 4}, RuntimeError, "groups=4"),
    ({"activation": "tanh"}, ValueError, "activation='tanh'.*relu6"),
    ({"activation": torch.nn.Tanh()}, ValueError, r"activation=Tanh\(\)"),
]


def arguments(device, **changes):
    given = {"input": (2, 4, 8, 8), "weight": (6, 4, 3, 3)} | changes
    return {
        name: torch.randn(value, device=device) if isinstance(value, tuple) else value
        for name, value in given.items()
    }


@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS)
def test_a_bad_argument_is_named_and_the_next_call_works(device, changes, error, message):
    with pytest.raises(error, match=message):
        torchconv.conv2d(**arguments(device, **changes))
    good = arguments(device)
    result = torchconv.conv2d(**good, search="heuristic")
    torch.testing.assert_close(result, F.conv2d(**good), atol=2e-2, rtol=0)


@pytest.mark.parametrize("name", ["weight", "bias", "residual"])
def test_a_warm_call_still_checks_dtypes_and_devices(device, name):
    good = arguments(device, bias=(6,), residual=(2, 6, 6, 6))
    torchconv.conv2d(**good, search="heuristic")
    elsewhere = "cpu" if device.type == "cuda" else "meta"
    for change, message in [(torch.float64, "has dtype torch.float64"), (elsewhere, "is on")]:
        with pytest.raises(RuntimeError, match=f"{name} {message}"):
            torchconv.conv2d(**good | {name: good[name].to(change)}, search="heuristic")


def test_sparse_tensors():
    good = arguments("cpu")
    with pytest.raises(RuntimeError, match=r"input .* torch\.sparse_coo"):
        torchconv.conv2d(good["input"].to_sparse(), good["weight"])


def test_output_padding_beyond_the_stride():
    with pytest.raises(RuntimeError, match=r"output_padding=\(2,\)"):
        torchconv.conv_transpose1d(torch.ones(1, 1, 4), torch.ones(1, 1, 3), None, 2, 0, 2)


@pytest.mark.gpu
def test_integers_on_a_gpu():
    with pytest.raises(RuntimeError, match=r"input has dtype torch\.int32"):
        torchconv.conv2d(**{name: t.int() for name, t in arguments("cuda").items()})


def test_a_stride_held_in_a_tensor_may_change():
    good, stride = arguments("cpu"), torch.tensor(1)
    assert torchconv.conv2d(**good, stride=stride).shape[-1] == 6
    assert torchconv.conv2d(**good, stride=stride.add_(1)).shape[-1] == 3
