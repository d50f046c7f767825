import copy
import importlib
import json
import pkgutil
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.reports.conftest import FLOPS
from torchconv.backends import memory
from torchconv.reports import kinds, timing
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


@dataclass
class Decoded:
    sample: torch.Tensor
    extras: dict


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8)
        self.up, self.head = nn.Upsample(scale_factor=2), nn.Linear(16, 4)

    def decode(self, z):
        x = F.silu(self.norm(self.conv(F.pad(z, (1, 1, 1, 1), mode="reflect"))))
        x = torch.cat([self.up(x)] * 2, 1).permute(0, 2, 3, 1).contiguous()
        return Decoded(x.amax(), {"scores": [self.head(x)]})


KINDS = {
    *(kinds.CONVOLUTIONS, kinds.NORMS, kinds.ELEMENTWISE, kinds.PADDING, kinds.CONCATENATION),
    *(kinds.UPSAMPLING, kinds.COPIES, kinds.PRODUCTS, kinds.OTHER),
}


def parts(profile):
    assert profile.step, profile.notes
    return {part.kind: part for part in profile.step.parts}


@pytest.mark.parametrize("converted", [False, True])
def test_the_whole_step_by_kind(device, converted):
    model, z = Codec().to(device), torch.randn(2, 8, 6, 6, device=device)
    with torchconv.options(search="heuristic"):
        profile = torchconv.profile((torchconv.convert(model) if converted else model).decode, z)
    found, step = parts(profile), profile.step
    assert [row.name for row in profile.rows] == ["conv"]
    assert {kind for kind, part in found.items() if part.forward_us} == KINDS
    backward = {kind for kind, part in found.items() if part.backward_us}
    assert backward >= KINDS - {kinds.PADDING, kinds.CONCATENATION, kinds.COPIES}
    assert kinds.PADDING not in backward
    assert sum(part.share for part in step.parts) == pytest.approx(1)
    assert (step.gpu_us is None, step.host_bound is None) == (device.type == "cpu",) * 2
    assert ("convert" in found[kinds.CONVOLUTIONS].hint) != converted
    assert all(parameter.grad is None for parameter in model.parameters())
    assert "Forward and backward take" in profile.text()
    assert profile.to_dict()["step"]["parts"][0]["kind"] == step.parts[0].kind


@pytest.mark.gpu
def test_our_kernels_count_for_their_kinds(only):
    only(memory.NAME)
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.Upsample(scale_factor=2))
    torchconv.convert(model.cuda().eval(), search="heuristic")
    found = parts(torchconv.profile(model, torch.randn(2, 8, 6, 6, device="cuda")))
    assert (found[kinds.NORMS].largest, found[kinds.UPSAMPLING].largest) == ("torchconv",) * 2
    assert found[kinds.CONVOLUTIONS].forward_us > 0


def test_backward_is_timed_where_a_step_would_have_one():
    def has_backward(model, z):
        return torchconv.profile(model.decode, z).step.with_backward

    model, z = Codec(), torch.randn(2, 8, 6, 6)
    with torch.no_grad():
        assert not has_backward(model, z)
    with torch.autocast("cpu", torch.bfloat16):
        assert has_backward(model, z)
    assert not has_backward(model.eval(), z)
    assert has_backward(model, z.requires_grad_())
    assert z.grad is None


def test_the_step_of_a_fused_model_is_the_fused_one():
    model = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU()).eval()
    x = torch.randn(2, 8, 4, 4)
    assert "fuse, where" in parts(torchconv.profile(model, x))[kinds.NORMS].hint
    assert kinds.NORMS not in parts(torchconv.profile(torchconv.fuse(model), x))


class Pipeline:
    def __init__(self, codec):
        self.codec, self.stem = codec, nn.Conv2d(8, 8, 1)

    def __call__(self, z):
        return self.codec.decode(self.stem(z))


def test_any_entry_point():
    def names(entry, *more):
        return [row.name for row in torchconv.profile(entry, torch.randn(2, 8, 6, 6), *more).rows]

    codec = Codec()
    assert names(lambda z: codec.decode(z).sample) == ["conv"]
    assert names(partial(Codec.decode, codec)) == ["conv"]
    assert names(lambda z, model: model.decode(z), codec) == ["conv"]
    assert names(Pipeline(codec)) == ["stem", "codec.conv"]


def test_inputs_are_left_alone():
    layer, x, cache = nn.Conv1d(2, 2, 1), torch.ones(1, 2, 4), []
    torchconv.profile(lambda x, cache: cache.append(layer(x.mul_(2))), x, cache=cache)
    assert (x.max(), cache) == (1, [])
    assert torchconv.profile(layer, x[..., ::2]).rows[0].convolution.layout is None


def test_what_cannot_be_timed_is_noted():
    layer, x = nn.Conv1d(2, 2, 1), torch.ones(1, 2, 4)
    profile = torchconv.profile(lambda x: layer(x).sigmoid().mul_(2), x)
    assert not profile.step.with_backward
    assert "Backward was not timed. RuntimeError: one of the variables" in profile.text()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True):
        profile = torchconv.profile(layer, x)
    assert (len(profile.rows), profile.step, "another profiler" in profile.text()) == (
        1,
        None,
        True,
    )


def test_a_kernel_counts_for_its_outermost_operator_or_else_by_its_name(kernel_device):
    # All but the one that needs Gluon, since a name that two families share would be misjudged.
    for module in pkgutil.walk_packages(torchconv.kernels.__path__, "torchconv.kernels."):
        if not module.name.endswith("hopper"):
            importlib.import_module(module.name)

    def event(name, device="CUDA", start=0, end=1000, id=0, link=0, is_annotation=False):
        values = {"name": name, "device_type": getattr(torch.autograd.DeviceType, device)}
        values |= {"start_ns": start, "end_ns": end, "duration_ns": end - start}
        values |= {"correlation_id": id, "linked_correlation_id": link, "start_thread_id": 1}
        values |= {"is_user_annotation": is_annotation}
        return SimpleNamespace(**{key: lambda v=value: v for key, value in values.items()})

    host = [
        event("aten::copy_", "CPU", 1, 5, id=2),
        event("aten::group_norm", "CPU", 1, 9, id=1),
        event("aten::silu_backward", "CPU", 9, 12, id=3),
        event("cuLaunchKernel", "CPU", 13, 14, id=2),
        event("a user's range", is_annotation=True),
    ]
    norms = ["_measure", "_combine", "_settle", "_normalise", "_sum", "_propagate"]
    kernels = [
        (event("elementwise_kernel", link=2), kinds.NORMS),
        (event("elementwise_kernel", link=3), kinds.ELEMENTWISE),
        (event("cudnn::nchwToNhwcKernel"), kinds.COPIES),
        (event("sm90_xmma_fprop_implicit_gemm", link=7), kinds.CONVOLUTIONS),
        (event("somebody_elses"), kinds.OTHER),
        *((event(name), kinds.NORMS) for name in norms),
        *((event(name), kinds.COPIES) for name in ("_transpose", "_map", "_copy", "_resize")),
        (event("_repeat"), kinds.UPSAMPLING),
        (event("_slide"), kinds.CONVOLUTIONS),
    ]
    found = kinds.of([*host, *(kernel for kernel, _ in kernels)], on_gpu=True)
    assert [(work.kind, work.time_us) for work in found] == [(kind, 1) for _, kind in kernels]
