import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.reports.conftest import FLOPS
from torchconv.reports import timing
from torchconv.tuning.measure import Timing

pytestmark = pytest.mark.usefixtures("fixed_rates")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.Dropout())
        self.twice = nn.Conv2d(8, 8, 1, bias=False)
        self.up = nn.ConvTranspose2d(8, 8, 2, stride=2)
        self.taps = nn.Parameter(torch.randn(8, 8, 1))

    def forward(self, x, gain=1):
        x = self.up(self.twice(self.twice(self.stem(x))))
        return F.conv1d(gain * x.flatten(2), self.taps)


NAMES = ["stem.0", "twice", "twice", "up", "Net"]


def test_a_row_for_each_convolution_with_the_choice_that_runs(device):
    # cuDNN alone, which compiles nothing.
    model = torchconv.convert(Net().to(device), exclude="up", search="heuristic")
    x = torch.randn(2, 8, 4, 4, device=device)
    with torchconv.options(search="heuristic"):
        profile = torchconv.profile(model, x, gain=2)
    assert [row.name for row in profile.rows] == NAMES
    assert [row.converted for row in profile.rows[:4]] == [True, True, True, False]
    with torchconv.record() as calls:
        model(x)
    assert [row.algorithm for row in profile.rows[:3]] == [call.algorithm for call in calls[:3]]
    up = profile.rows[3].convolution
    assert (up.transposed, up.output_shape, up.epilogue) == (True, (2, 8, 8, 8), ("bias",))
    assert sum(row.share for row in profile.rows) == pytest.approx(1)
    assert json.loads(profile.to_json())["rows"][3]["name"] == "up"


def test_the_figures(monkeypatch):
    monkeypatch.setattr(timing, "steady", lambda _, sets: Timing(sets[0][1].numel() * 1e-6, 0.0))
    monkeypatch.setattr(timing, "pytorch_us", lambda *_: 73728.0)
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.Conv2d(64, 192, 3))
    profile = torchconv.profile(model, torch.randn(1, 64, 12, 12))
    first, second = profile.rows
    assert (first.share, first.speedup, second.share) == pytest.approx((0.25, 2, 0.75))
    assert first.times_floor == pytest.approx(36864e-6 / (2 * 36864 * 100 / FLOPS))
    lines = [line.split() for line in profile.text(top=1).splitlines()]
    assert lines[1][:5] == ["1", "192x64x3x3", "75.0%", "111", "ms"]
    assert "Not converted: 2" in profile._repr_html_()


def test_leaves_the_model_and_the_random_state_alone(capsys):
    model, x = Net(), torch.randn(2, 8, 4, 4)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    torchconv.profile(model, x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
    assert type(model.twice) is nn.Conv2d
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("converted", [False, True])
def test_under_autocast_and_inference_mode(converted):
    model = torchconv.convert(Net()) if converted else Net()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        profile = torchconv.profile(model, torch.randn(2, 8, 4, 4))
    assert [(row.name, row.convolution.dtype) for row in profile.rows] == [
        (name, "bfloat16") for name in NAMES
    ]


def test_restores_rebound_and_sparse_buffers():
    class Counting(nn.Conv1d):
        def forward(self, x):
            self.state, self.calls = self.state + 1, self.calls + 1
            self.sparse.mul_(2)
            return super().forward(x)

    model, state = Counting(2, 2, 1), torch.zeros(1)
    model.calls = 0
    model.register_buffer("state", state)
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    torchconv.profile(model, torch.randn(1, 2, 4))
    assert (model.state is state, state.item(), model.calls) == (True, 0, 0)
    assert torch.equal(model.sparse.to_dense(), torch.eye(2))


def test_a_compiled_model_runs_eagerly():
    model = torch.compile(torchconv.convert(Net()), backend="eager")
    profile = torchconv.profile(model, torch.randn(2, 8, 4, 4))
    assert [row.name for row in profile.rows[:2]] == ["_orig_mod.stem.0", "_orig_mod.twice"]


def test_a_fused_model_stays_fused():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1))
    profile = torchconv.profile(torchconv.fuse(model), torch.randn(2, 8, 4, 4))
    found = [(row.name, row.convolution.epilogue) for row in profile.rows]
    assert found == [("0", ("bias", "relu")), ("3", ("bias",))]


def test_bad_input():
    with pytest.raises(ValueError, match="Linear ran no convolution"):
        torchconv.profile(nn.Linear(2, 2), torch.ones(2))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        torchconv.profile(F.relu, torch.ones(2))
