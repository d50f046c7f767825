"""What a captured graph fuses, and that neither memory nor layout gives it away."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.model.capture.nets import SHAPES, check, graphs, lines, net
from tests.model.checks import assert_same, fusions
from torchconv.frontend import memory_calls
from torchconv.model.fusion import steps
from torchconv.model.fusion.capture import steps as captured_steps
from torchconv.model.fusion.capture import strides, trimming, vocabulary
from torchconv.runtime.memory_passes import ChainSite

pytestmark = pytest.mark.usefixtures("with_norms", "no_tf32")


@pytest.fixture
def runs_a_chain(monkeypatch):
    """Fails if every chain was declined, and so evaluated by PyTorch."""
    ran, outputs = [], ChainSite.outputs
    monkeypatch.setattr(ChainSite, "outputs", lambda *call: ran.append(1) or outputs(*call))
    yield
    assert ran


def last(y):
    return y.permute(0, 2, 3, 1)


def by_hand(s, y):
    mean = y.mean(1, keepdim=True)
    variance = (y - mean).pow(2).mean(1, keepdim=True)
    return s.row[:, None, None] * ((y - mean) / torch.sqrt(variance + 1e-6))


def moved(s, y):
    y = y.movedim(1, -1)
    return F.silu((y * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 1e-5) * s.row).movedim(-1, 1))


def snake(s, y):
    shape = y.shape
    y = y.reshape(shape[0], shape[1], shape[2], -1)
    return (y + (s.gain + 1e-9).reciprocal() * torch.sin(s.gain * y).pow(2)).reshape(shape)


def in_place(s, y):
    y = s.instance(y)
    y += s.gain
    return F.leaky_relu(y, 0.2, inplace=True)


# Each lies between two convolutions, and has to become one step.
CHAINS = {
    "snake": snake,
    "in place": in_place,
    "layer norm by hand": by_hand,
    "moved RMS norm": moved,
    "group norm": lambda s, y: F.silu(s.group(y)),
    "batch norm": lambda s, y: F.mish(s.batch(y.abs())),
    "gate": lambda s, y: (p := y.repeat(1, 2, 1, 1).chunk(2, 1))[0].tanh() * p[1].sigmoid(),
    "normalize": lambda s, y: F.normalize(y.float(), dim=1) * 8**0.5 * s.gain,
    "norm": lambda s, y: y / (y.norm(dim=1, keepdim=True) + y.var(1, False, keepdim=True)),
    "layer norm": lambda s, y: F.gelu(F.layer_norm(last(y), (8,), s.row)).permute(0, 3, 1, 2),
    "RMS norm": lambda s, y: F.rms_norm(last(y), (8,), s.row, 1e-6).permute(0, 3, 1, 2).relu(),
    "reflection": lambda s, y: F.pad(F.elu(y), (2, 0, 1, 1), "reflect"),
    "circle": lambda s, y: F.pad(F.prelu(y, s.row), (1, 2, 0, 1), "circular"),
    "join": lambda s, y: F.pad(torch.cat([y.cos(), y], 2), (1, 1, 1, 0), "replicate"),
    "reversed": lambda s, y: 1 / (3 - y.clamp(max=1)) + torch.sub(y, s.gain, alpha=2).square(),
    "limits": lambda s, y: F.relu6(y.neg()) + F.hardtanh(y) * y.clamp_min(0.1).clamp_max(0.5).log(),
    "extremes": lambda s, y: torch.maximum(y.erf(), torch.minimum(y.exp(), s.gain)).log1p(),
    "soft": lambda s, y: F.softplus(y, 2) ** 1.5 + F.hardswish(y) * F.hardsigmoid(y.sum(1, True)),
    "tanh GELU": lambda s, y: F.gelu(y * y, approximate="tanh") - 2 ** y.abs().sqrt(),
}


@pytest.mark.parametrize("name", CHAINS)
def test_what_lies_between_convolutions_is_one_step(name, kernel_device):
    between, device = CHAINS[name], kernel_device
    fused = check(lambda s, x: s.b(between(s, s.a(x))), device=device, search="heuristic")
    left = [line for line in lines(fused) if line.startswith("left") and "repeat" not in line]
    assert len(fusions(fused)) == 3 and not left, lines(fused)
    with torchconv.record(everything=True) as calls:
        fused(torch.randn(SHAPES[0], device=device))
    assert [call.backend for call in calls if call.operation == "chain"] == ["memory"]


@pytest.mark.parametrize(
    "between",
    [
        lambda s, y: y.div(2, rounding_mode="floor").sin(),
        lambda s, y: (y * (y > 0)).sin() + torch.arange(y.shape[3]),
        lambda s, y: (y - y.mean(2, keepdim=True)) * y.var(1, keepdim=True),
        lambda s, y: F.pad(y.sin(), (1, 1), value=2.0).cos(),
        lambda s, y: F.pad(y.sin(), (-1, 1, 0, 0)).double().cos().float(),
        lambda s, y: F.layer_norm(y, y.shape[3:]).sin(),
        lambda s, y: F.normalize(y, p=1).sin() * y.mean(1).mean(0),
    ],
)
def test_near_misses_keep_their_meaning(between):
    check(lambda s, x: s.b(between(s, s.a(x))))


def test_every_name_in_the_vocabulary_is_pytorchs():
    assert all(any(hasattr(x, name) for x in (F, torch.Tensor)) for name in vocabulary._RULES)


@pytest.mark.usefixtures("runs_a_chain")
def test_a_rounding_that_the_model_asks_for_is_kept():
    fused = check(lambda s, x: (y := s.b(x.round()).round()).mul(1.003).bfloat16().float() - y)
    assert any("to" in line.split() for line in fusions(fused))


def test_questions_and_idle_operations_stop_no_fusion():
    def body(self, x):
        y = self.bare(F.pad(x, (2, 0, 1, 1)).contiguous())
        if (margin := (x.shape[3] - y.shape[3]) // 2) > 0:
            x = x[..., margin:-margin]
        y = ((x + y.clone()) / 1.0).relu().type_as(x)
        return self.a(F.interpolate(y, scale_factor=2.0))

    expected = ["bare + padding + residual + relu", "a + upsampling"]
    assert fusions(check(body)) == expected


@pytest.mark.usefixtures("runs_a_chain")
def test_cached_frames_are_read_from_the_concatenation():
    def body(self, x, cache):
        y = F.silu(self.group(self.a(x)))
        kept = y[:, :, -2:].clone()
        y, cache[0] = self.b(torch.cat([cache[0], y], 2)), kept
        return y

    model, x, frames = net(body), torch.randn(SHAPES[0]), torch.randn(2, 8, 2, 5)
    fused, mine, theirs = torchconv.fuse(model), [frames], [frames]
    with torch.no_grad():
        for _ in range(2):
            assert_same((fused(x, mine), mine), (model(x, theirs), theirs))
    assert lines(fused) == ["fused: a", "fused: group + silu + cat", "fused: b"]
    assert mine[0].untyped_storage().nbytes() == frames.nbytes


def test_a_slice_that_took_everything_is_checked():
    fused = check(lambda s, x: s.b(s.a(x).sin()[:, :, : 12 - x.shape[2]].cos()), count=2)
    assert graphs(fused)[0].summary == ["fused: a", "fused: sin + cos", "fused: b"]


@pytest.mark.usefixtures("runs_a_chain")
def test_a_stack_that_interleaves_stays_channels_last(monkeypatch):
    class Doubling(nn.Module):
        def __init__(self):
            super().__init__()
            self.split, self.merge = nn.Conv3d(4, 8, 1), nn.Conv3d(4, 4, 1)

        def forward(self, x):
            y = self.split(x).view(x.shape[0], 2, *x.shape[1:])
            return self.merge(torch.stack((y[:, 0], y[:, 1]), 3).flatten(2, 3))

    model, inputs, convolve = Doubling().eval().requires_grad_(False), [], steps.convolve
    fused = torchconv.fuse(model, layout="nhwc")
    monkeypatch.setattr(steps, "convolve", lambda *a: inputs.append(a[0]) or convolve(*a))
    for shape in ((1, 4, 2, 3, 5), (1, 4, 3, 4, 2)):
        assert_same(fused(x := torch.randn(shape)), model(x))
        assert inputs[-1].movedim(1, -1).is_contiguous()
    assert fusions(fused) == ["split", "cat", "merge"] and len(graphs(fused)) == 1


@torch.no_grad()
def test_a_stack_of_unequal_pieces_still_raises():
    def body(self, x, rest):
        return torch.stack([self.a(x), *rest], 3)

    fused, pieces = torchconv.fuse(net(body)), [torch.randn(2, 8, 3, n) for n in (4, 4, 4, 3, 5)]
    assert fused(pieces[0], pieces[1:3]).shape == (2, 8, 3, 3, 4) and graphs(fused)
    with pytest.raises(RuntimeError, match="equal size"):
        fused(pieces[0], pieces[3:])


@pytest.mark.parametrize("frames", [1, 2, 3])
@torch.no_grad()
def test_taps_that_meet_only_padding_are_left_out(frames, device, monkeypatch):
    model = net(lambda s, x: (s.bare(F.pad(x, (1, 1, 2, 0))) + x).relu()).to(device)
    fused, taps, convolve = torchconv.fuse(model, search="heuristic"), [], steps.convolve
    monkeypatch.setattr(steps, "convolve", lambda *a: taps.append(a[1].shape[2]) or convolve(*a))
    for count in (frames, 5):
        assert_same(fused(x := torch.randn(2, 8, count, 5, device=device)), model(x), 1e-4)
    assert taps == [frames, 3] and fusions(fused) == ["bare + padding + residual + relu"]


def test_every_trimmed_filter_gives_the_same_sums():
    sizes, trimmed = (
        itertools.product((1, 2, 4), (1, 2, 3, 4), (1, 2, 3), (1, 2), range(7), range(7)),
        0,
    )
    for size, taps, stride, dilation, *sides in sizes:
        x, w = (torch.randint(1, 9, (1, 1, n)).double() for n in (size, taps))
        if found := trimming._live_taps(
            x.shape, w.shape, (1, stride, ((*sides,),), dilation, 1, None)
        ):
            (index, spelled), trimmed = found, trimmed + 1
            ours = F.conv1d(F.pad(x, spelled[2][0]), w[index], None, stride, 0, dilation)
            assert torch.equal(ours, F.conv1d(F.pad(x, sides), w, None, stride, 0, dilation))
    assert trimmed > 100


@pytest.mark.parametrize("shape", [(2, 3, 4, 5, 6), (1, 3, 2, 1, 4), (2, 1, 3, 4)])
def test_restore_gives_any_order(shape):
    values, orders = torch.randn(shape), [*itertools.permutations(range(len(shape)))]
    for own, wanted in itertools.product(orders[::7], orders):
        x = torch.empty_strided(shape, strides.packed(shape, own)).copy_(values)
        found = captured_steps.restore(x, wanted, copies=True)
        assert torch.equal(found, values) and strides.lies_as(found, strides.packed(shape, wanted))
        assert found.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("batch", [1, 2])
def test_frames_are_restored_as_a_batch_of_images(batch, device):
    x = torch.randn(batch, 3, 4, 5, 8, device=device).movedim(-1, 1)
    with torchconv.record(everything=True) as calls:
        found = captured_steps.restore(x, (0, 2, 1, 3, 4))
    assert torch.equal(found, x) and found.transpose(1, 2).is_contiguous()
    assert [call.operation for call in calls] == ["copy"]


def through_a_view(self, x):
    y = self.a(x)
    before = y.sin() * 2
    y.view(len(y), -1)[:, :7] = 1
    return self.b(y) + before


def through_a_reshape(self, x):
    y = self.a(x)
    y.flatten(1).mul_(2)  # A copy in channels-last.
    return y


def after_a_copy(self, x):
    y = self.a(x)
    kept, same = y.clone(), y * 1
    y.relu_()
    return kept + same + y


def with_an_alias_alive(self, x):
    y = self.a(x)
    half = y[:, :4]
    y.relu_()
    return half * 2


def before_the_sum(self, x):
    z = self.b(x)
    y = self.a(z)
    z[0] = 0
    return y + z


SHARING = [through_a_view, through_a_reshape, after_a_copy, with_an_alias_alive, before_the_sum]
SHARING += [lambda s, x: s.a(x).as_strided((2, 3), (7, 1)), lambda s, x: s.a(x).view(torch.int16)]
SHARING += [lambda s, x: s.a(x) * s.a(x).is_contiguous()]


@pytest.mark.parametrize("body", SHARING)
def test_shared_memory_and_strides_are_the_models(body):
    model = net(body)
    fused = torchconv.fuse(model)
    for layout in (torch.contiguous_format, torch.channels_last)[: 1 + (body in SHARING[1:5])]:
        x = torch.randn(SHAPES[0]).contiguous(memory_format=layout)
        assert_same(fused(x), model(x).detach())
    assert graphs(fused) and "not captured" not in repr(fused)


def test_results_share_memory_as_the_models_do():
    def body(self, x):
        y = self.a(x)
        return y, y[:, 1], y.clone(), x, x * 1, x.clone(), self.gain

    def sharing(results):
        starts = [result.untyped_storage().data_ptr() for result in results]
        return [starts.index(start) for start in starts]

    model, x = net(body), torch.randn(SHAPES[0])
    fused = check(body)
    assert sharing(fused(x)) == sharing(model(x)) and fused(x)[3] is x


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.usefixtures("runs_a_chain")
def test_other_ranks(rank, device):
    class Block(nn.Sequential):
        def forward(self, x):
            y = self[0](x).transpose(1, -1) if x.shape[1] == 4 else x
            return self[2](F.elu(self[1](F.layer_norm(y, (8,)).sin().transpose(1, -1))))

    conv = getattr(nn, f"Conv{rank}d")
    model = Block(conv(4, 8, 3), nn.GroupNorm(2, 8), conv(8, 4, 1)).to(device).eval()
    fused, x = torchconv.fuse(model), torch.randn(2, 4, *(7, 6, 5)[:rank], device=device)
    assert_same(fused(x), model(x).detach(), 1e-4)
    assert "1 + elu" in fusions(fused)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.usefixtures("runs_a_chain")
@torch.no_grad()
def test_in_16_bits_it_is_as_accurate_as_the_original(autocast, device):
    model = net(lambda s, x: s.b(snake(s, F.silu(s.group(s.a(x))))) + by_hand(s, x)).to(device)
    x = torch.randn(4, 8, 32, 32, device=device).bfloat16().float()
    exact = model.bfloat16().float()(x)
    if not autocast:
        model, x = copy.deepcopy(model).bfloat16(), x.bfloat16()
    fused = torchconv.fuse(model)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        ours, theirs = fused(x), model(x)
    assert graphs(fused) and (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
    assert (ours - exact).norm() < 1.2 * (theirs - exact).norm()


@pytest.mark.gpu
@torch.no_grad()
def test_cuda_graphs_replay_a_captured_model():
    model = net(lambda s, x: [s.b(F.silu(s.group(s.a(x)))) if x.shape[2] < 7 else s.a(x)]).cuda()
    fused = torchconv.fuse(model, cuda_graphs=True)
    inputs = [torch.randn(shape, device="cuda") for shape in SHAPES * 4]
    assert_same([*map(fused, inputs)], [*map(model, inputs)], 1e-4)
    assert "replays as a CUDA graph" in repr(fused)
    for one in (model, fused):
        one.a.weight.data.mul_(2)
    assert_same([*map(fused, inputs)], [*map(model, inputs)], 1e-4)


def test_cuda_graphs_say_why_they_are_not_used_on_a_cpu():
    assert lines(check(lambda s, x: s.a(x), cuda_graphs=True))[0].startswith("no CUDA graph, as")


def into_the_join(self, x):
    y = self.a(x).sin()
    joined, kept = torch.cat([x, y], 2), y[:, :, -2:].clone()
    joined[:, :, -1] = 0
    return self.b(joined), kept.cos()


def into_an_idle_padding(self, x):
    y = F.pad(x, (0, 0, 0, 0))
    y[0] = 0
    return self.b(y) + x


@pytest.mark.parametrize("body", [into_the_join, into_an_idle_padding])
@torch.no_grad()
def test_a_write_to_a_copy_stays_in_the_copy(body, monkeypatch):
    monkeypatch.setattr(memory_calls, "chain", lambda *_: None)  # As where no kernel takes it.
    model, x = net(body), torch.randn(SHAPES[0]).contiguous(memory_format=torch.channels_last)
    fused = torchconv.fuse(model)
    assert_same(fused(x.clone()), model(x))
    assert graphs(fused)


@torch.no_grad()
def test_autocast_widens_no_operation_that_was_in_place(device):
    model = net(lambda s, x: (s.a(x).exp_(), s.b(x).pow_(2))).to(device)
    fused, x = torchconv.fuse(model), torch.randn(SHAPES[0], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        assert [y.dtype for y in fused(x)] == [y.dtype for y in model(x)]
    assert "left: 1 x exp_ (changed in place)" in lines(fused)
