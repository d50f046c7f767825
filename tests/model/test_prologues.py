"""The pass that moves padding and upsampling into a fused graph's convolutions."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.model.capture.nets import graphs
from tests.model.checks import Operators, assert_same, fusions, with_statistics
from tests.reference import in_layout
from torchconv.model import upsampling
from torchconv.problem import LAYOUTS


class Net(nn.Module):
    def __init__(self, function, rank=2):
        super().__init__()
        conv = getattr(nn, f"Conv{rank}d")
        self.a, self.valid, self.down = conv(8, 8, 3, padding=1), conv(8, 8, 3), conv(8, 8, 3, 2)
        self.grouped, self.back = (
            conv(8, 8, 3, padding="same", groups=2),
            nn.ConvTranspose2d(8, 8, 3),
        )
        self.norm, self.gain = nn.BatchNorm2d(8), nn.Parameter(torch.rand(8, 1, 1) + 0.5)
        self.function = function
        with_statistics(self)

    def forward(self, x):
        return self.function(self, x)


def fuse(model, x):
    """Padding and upsampling are absorbed at the first call."""
    fused = torchconv.fuse(model)
    fused(x)
    assert graphs(fused) and "not captured" not in repr(fused)
    return fused


def up(x, factor=2):
    return F.interpolate(x, scale_factor=factor)


def changing(before):
    def function(s, x):
        x = x * 2
        y = before(x)
        x[0].add_(1)
        return s.a(y) + x.sum()

    return function


def changes_a_cast(s, x):
    wide = x.to(torch.float64)
    wide.mul_(2)
    return s.a(up(wide).to(torch.float32))


CASES = {
    "causal": (lambda s, x: s.valid(F.pad(x, [1, 1, 2, 0])) + x, ["valid + padding + residual"]),
    "twice": (
        lambda s, x: s.a(F.pad(F.pad(x, (1, 0)), pad=(0, 2, 1, 1), value=0.0)),
        ["a + padding"],
    ),
    "strided": (lambda s, x: s.norm(s.down(F.pad(x, (0, 1, 0, 1)))), ["down + padding + norm"]),
    "nothing": (lambda s, x: s.grouped(F.pad(x, (0, 0, 0, 0), "reflect")), ["grouped"]),
    "upsampled": (
        lambda s, x: (s.norm(s.a(up(x))) + x.repeat(1, 1, 2, 2)).relu(),
        ["a + upsampling + norm + residual + relu"],
    ),
    "epilogue": (
        lambda s, x: (up(x, (1.0, 3.0)) + s.grouped(up(x, [1, 3]))).relu(),
        ["grouped + upsampling + residual + relu"],
    ),
    "broadcast": (
        lambda s, x: x.mean((2, 3), True) + s.a(up(x)),
        ["a + upsampling"],
    ),
    "scaled": (lambda s, x: s.a(up(x)) * s.gain, ["a + upsampling + constant"]),
    "casts": (lambda s, x: s.a(up(x.to(torch.float64)).to(torch.float32)), ["a + upsampling"]),
    "both": (lambda s, x: s.valid(F.pad(up(x), [1] * 4)), ["valid + upsampling + padding"]),
    "displaced": (lambda s, x: s.valid(up(s.a(x))).flatten(1), ["a", "valid + upsampling"]),
}
LEFT = {
    "ones": lambda s, x: s.a(F.pad(x, (1, 1), value=1)),
    "replicated": lambda s, x: s.a(F.pad(x, (1, 1, 1, 1), "replicate")),
    "cropped": lambda s, x: s.a(F.pad(x, (-1, 1))),
    "batch": lambda s, x: s.a(F.pad(x, (0, 0, 0, 0, 0, 0, 1, 0))),
    "same": lambda s, x: s.grouped(F.pad(x, (1, 0))),
    "transposed": lambda s, x: s.back(F.pad(x, (1, 0))).sum() + s.back(up(x)),
    "shared": lambda s, x: s.a(y := F.pad(x, (1, 0))).sum() * y.sum() * s.a(z := up(x)) * z,
    "rounded": lambda s, x: s.a(up(x.to(torch.bfloat16)).to(torch.float32)),
    "bilinear": lambda s, x: s.a(F.interpolate(x, scale_factor=2, mode="bilinear")),
    "to_a_size": lambda s, x: s.a(F.interpolate(x, (10, 12))),
    "strided": lambda s, x: s.down(up(x)),
    "changed_after_padding": changing(lambda x: F.pad(x, (1, 0))),
    "changed_after_upsampling": changing(up),
    "changes_a_cast": changes_a_cast,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_absorbed(name, layout):
    function, expected = CASES[name]
    model = Net(function)
    fused = fuse(model, torch.randn(2, 8, 5, 6))
    assert fusions(fused) == expected
    x = in_layout(torch.randn(3, 8, 7, 4), layout)
    with torchconv.record() as calls:
        assert_same(fused(x), model(x))
    assert [call.transposed for call in calls] == ["upsampling" in step for step in expected]
    if "upsampling" not in expected[-1]:
        with Operators() as operators:
            fused(x)
        assert not [name for name in operators.names if "pad" in name]


@pytest.mark.parametrize("name", LEFT)
@torch.no_grad()
def test_left_alone(name):
    model, x = Net(LEFT[name]), torch.randn(2, 8, 5, 6)
    fused = fuse(model, x)
    assert fusions(fused) and not any("padding" in s or "upsampling" in s for s in fusions(fused))
    assert_same(fused(x), model(x))


@torch.no_grad()
def test_padding_by_a_size_is_absorbed_while_that_stays_the_same():
    model = Net(lambda s, x: s.a(F.pad(x, (x.size(0), 1))))
    fused = fuse(model, torch.randn(2, 8, 5, 6))
    assert fusions(fused) == ["a + padding"]
    for x in map(torch.randn, [(batch, 8, 5, 6) for batch in (3, 4, 5)]):
        assert_same(fused(x), model(x))
    assert fusions(fused) == ["a"] and "the latest of 2 graphs" in repr(fused)


@pytest.mark.parametrize("rank", [1, 3])
@torch.no_grad()
def test_other_ranks(rank):
    model = Net(lambda s, x: s.valid(F.pad(s.a(up(x)), [2, 0] * rank)), rank)
    x = torch.randn(2, 8, *[4] * rank)
    fused = fuse(model, x)
    assert fusions(fused) == ["a + upsampling", "valid + padding"]
    assert_same(fused(x), model(x))


@pytest.mark.parametrize("name", ["epilogue", "scaled"])
@torch.no_grad()
def test_a_small_or_pinned_call_is_not_folded(name, monkeypatch):
    model, x = Net(CASES[name][0]), torch.randn(2, 8, 5, 6)
    fused = fuse(model, x)
    with torchconv.record() as calls:
        with torchconv.options(algorithm="aten"):
            assert_same(fused(x), model(x))
        monkeypatch.setattr(upsampling, "pays", lambda *_: False)
        assert_same(fused(x), model(x))
    assert [call.transposed for call in calls] == [False, False]
    assert fused(x[:0]).shape == model(x[:0]).shape


@torch.no_grad()
def test_autocast(monkeypatch):
    monkeypatch.setattr(upsampling, "pays", lambda *_: True)
    model, x = Net(CASES["scaled"][0]), torch.randn(2, 8, 5, 6)
    fused = fuse(model, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(fused(x), model(x), 2 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.gpu
@pytest.mark.parametrize("pays", [False, True])
@torch.no_grad()
def test_on_a_gpu(pays, monkeypatch):
    monkeypatch.setattr(upsampling, "pays", lambda *_: pays)
    model = Net(lambda s, x: s.down(F.pad(s.a(up(x)).relu(), (0, 1, 0, 1)))).cuda().half()
    x = in_layout(torch.randn(2, 8, 5, 6).cuda().half(), "nhwc")
    with torchconv.options(search="heuristic"):
        fused = fuse(model, x)
        with torchconv.record() as calls:
            assert_same(fused(x), model(x), 4 * torch.finfo(torch.float16).eps)
    found = [(call.transposed, call.padding) for call in calls]
    assert found == [(pays, (1, 1)), (False, ((0, 1), (0, 1)))]
