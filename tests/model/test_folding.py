import pytest
import torch
import torch.nn.functional as F
from timm.layers import ScaledStdConv2d, StdConv2d
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import torchconv
from tests.model.checks import Operators, assert_same, fusions, pickled, with_statistics
from tests.model.test_fuse import Block, check, images, net


def operators(fused, x):
    fused(x)
    with Operators() as ran:
        fused(x)
    return ran.names


def frozen():
    model = with_statistics(Block())
    for name in ("m", "n"):
        norm = FrozenBatchNorm2d(8)
        norm.load_state_dict(getattr(model, name).state_dict())
        setattr(model, name, norm.eval())
    return model


def test_frozen_batch_norm():
    model, x = frozen(), images()
    fused = pickled(check(model, x))
    assert fusions(fused)[:2] == ["a + m + relu", "b + n + residual + relu"]
    assert operators(fused, x) == ["run_pass", "run_pass", "clone"]
    assert_same(torchconv.revert(fused)(x), model(x))


def test_frozen_batch_norm_still_broadcasts_and_promotes():
    check(frozen(), images()[0])
    with torch.autocast("cpu"):
        check(frozen(), images(), tolerance=0.02)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda s, x: (s.m(s.a(x)) * 0.2 + x).relu(), "a + m + constant + residual + relu"),
        (lambda s, x: s.m(s.gain * (s.b(x) - s.gain[:1]) / 3 + 1), "b + constant + m"),
        (lambda s, x: s.a(x).mul_(s.n.bias[:, None, None]), "a + constant"),
        (lambda s, x: s.gain - s.a(x), "a"),
        (lambda s, x: s.a(x) * s.n.bias[:5], "a"),
        (lambda s, x: s.a(x) * s.gain.view(8, 1, 1, 1, 1), "a"),
        (lambda s, x: (s.gain.view(-1).add_(1), s.a(x) * s.gain)[1], "a"),
        (lambda s, x: (gain := s.gain * 2, gain.add_(1), s.a(x) * gain)[2], "a"),
    ],
)
def test_arithmetic_with_constants(forward, expected):
    assert fusions(check(net(forward), images()))[0] == expected


@pytest.mark.parametrize(
    "bias", [lambda s: s.a.bias[s.order], lambda s: s.a.bias * (s.mask + s.mask[s.order])]
)
def test_indexes_and_masks_keep_their_dtype(bias):
    model = net(lambda s, x: s.m(F.conv2d(x, s.a.weight, bias(s))))
    model.register_buffer("order", torch.arange(8).flip(0))
    model.register_buffer("mask", torch.arange(8) < 6)
    assert fusions(check(model, images())) == ["convolution + m"]


@pytest.mark.parametrize("kind", [StdConv2d, ScaledStdConv2d])
def test_a_standardised_weight_is_worked_out_once(kind):
    model, x = with_statistics(nn.Sequential(kind(8, 8, 3), nn.BatchNorm2d(8))), images()
    fused = check(model, x)
    assert operators(fused, x) == ["run_pass", "clone"]
    assert_same(fused[0](x), model[0](x))


def test_a_fold_that_would_underflow_is_left_out():
    model = net(lambda s, x: F.relu(s.b(x) * 1e-6)).half()
    assert fusions(check(model, 1e4 * images().half(), tolerance=2e-3))[0] == "b"


def test_a_model_without_memory():
    fused = torchconv.fuse(Block().to("meta"))
    assert fusions(fused)[0] == "a + m + relu"
