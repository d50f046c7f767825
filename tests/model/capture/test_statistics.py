"""A captured graph passes a convolution's statistics to the norm that reads its result."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.model.capture.nets import SHAPES, check, net
from tests.model.checks import assert_same, fusions
from torchconv.backends.memory import chains
from torchconv.frontend import measured
from torchconv.runtime.memory_passes import ChainSite

pytestmark = pytest.mark.usefixtures("with_norms", "no_tf32")


@pytest.fixture
def given(monkeypatch, in_python):
    """Gains, for each chain that runs, how many of its norms were given their statistics."""
    counts, outputs = [], ChainSite.outputs

    def spy(site, *tensors):
        counts.append(len(site.spec.chain.measured))
        return outputs(site, *tensors)

    monkeypatch.setattr(ChainSite, "outputs", spy)
    return counts


def two_norms(self, x):
    return self.b(F.silu(self.group(self.a(x)) + self.instance((self.b(x) + x).relu())))


def test_the_chain_measures_nothing(kernel_device, given, monkeypatch):
    monkeypatch.setattr(chains, "_measuring", None)
    fused = check(two_norms, device=kernel_device, search="heuristic")
    assert fusions(fused)[:2] == ["a + statistics", "b + residual + relu + statistics"]
    assert given and set(given) == {2}


def written_between(self, x):
    y = self.a(x)
    y[:, :, 0] = 5
    return self.group(y)


def read_by_two(self, x):
    y = self.a(x)
    return self.b(self.group(y) * self.instance(y) + F.group_norm(y, 2, eps=0.5)), y


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (written_between, 0),
        (read_by_two, 1),
        (lambda s, x: s.group(s.a(x)[:, :, 1:]), 0),
        (lambda s, x: s.group(s.a(x) + x.mean(2, keepdim=True)), 0),
        (lambda s, x: s.instance(s.bare(F.pad(x, (2, 0, 1, 1)))), 1),
        (lambda s, x: s.instance(F.conv_transpose2d(x, s.a.weight, stride=2)), 1),
    ],
)
def test_only_those_of_the_very_tensor_are_passed(body, count, given):
    check(body)
    assert max(given) == count


def test_the_chain_measures_where_the_convolution_declines(given, monkeypatch):
    monkeypatch.setattr(measured, "convolve", lambda *_: None)
    check(two_norms)
    assert set(given) == {0}


@torch.no_grad()
def test_under_autocast_it_replays(kernel_device, monkeypatch):
    model = net(lambda s, x: s.b(s.instance(s.a(x)))).to(kernel_device)
    fused = torchconv.fuse(model, search="heuristic")
    x = torch.randn(SHAPES[0], device=kernel_device)
    with torch.autocast(kernel_device.type, torch.float16):
        for _ in range(5):
            fused(x)
        monkeypatch.setattr(measured, "sites", None)  # Python would now raise, and so be passed by.
        taken, convolve = [], measured.convolve
        monkeypatch.setattr(measured, "convolve", lambda *a: taken.append(y := convolve(*a)) or y)
        assert_same(fused(x * 3), model(x * 3), 1e-2)
    assert [y.dtype for y in taken] == [torch.float16]


class Block(nn.Sequential):
    def forward(self, x):
        assert x.dim() == 5
        return super().forward(x)


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.usefixtures("in_background")
@torch.no_grad()
def test_a_tuned_model_at_changing_sizes(cuda_graphs, monkeypatch):
    """One is searched for in the background, and the other is held to an epilogue."""
    taken, convolve = [], measured.convolve

    def spy(*arguments):
        taken.append((result := convolve(*arguments)) is not None)
        return result

    monkeypatch.setattr(measured, "convolve", spy)
    norm = nn.InstanceNorm3d(32, affine=True)
    model = Block(nn.Conv3d(1, 32, 3, padding=1), norm, nn.LeakyReLU()).eval().half().cuda()
    pinned = {"algorithm": "thin:sliding_statistics", "layout": "nhwc"} if cuda_graphs else {}
    fused, wide = torchconv.fuse(model, cuda_graphs=cuda_graphs, **pinned), deepcopy(model).float()
    for _ in range(3):
        for size in [(2, 1, 6, 10, 24), (3, 1, 7, 11, 19)] * 2:
            x = torch.randn(size, device="cuda").mul(1 + len(taken) % 3).half()
            assert (fused(x) - (exact := wide(x.float()))).norm() < 2e-3 * exact.norm()
        torchconv.finish_tuning()
    assert taken and all(taken)
    assert "0 + statistics" in fusions(fused)
    assert ("2 shapes replay as a CUDA graph" in repr(fused)) == cuda_graphs
