"""Recurrent layers, and the paddings that audio codecs work out with tensors."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.model.capture.nets import graphs, lines, net
from tests.model.checks import Operators, assert_same, fusions, pickled
from torchconv.model.fusion.capture import entry, recurrent

pytestmark = [
    pytest.mark.usefixtures("with_norms", "no_tf32"),
    pytest.mark.filterwarnings("error:RNN module weights"),
]


class Listener(nn.Module):
    def __init__(self, layer):
        super().__init__()
        width = layer.input_size
        self.before, self.layer = nn.Conv1d(4, width, 1), layer
        self.after = nn.Conv1d((layer.proj_size or layer.hidden_size) << layer.bidirectional, 4, 1)

    def forward(self, x, state=None):
        order = (0, 2, 1) if self.layer.batch_first else (2, 0, 1)
        y, state = self.layer(self.before(x).permute(order), state)
        return self.after(y.permute(*map(order.index, range(3)))), y, state


LAYERS = {
    "LSTM": lambda: nn.LSTM(6, 5, 2, dropout=0.5),
    "projection": lambda: nn.LSTM(6, 5, bias=False, batch_first=True, proj_size=3),
    "GRU": lambda: nn.GRU(6, 5, 2, batch_first=True, bidirectional=True),
    "RNN": lambda: nn.RNN(6, 5, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_recurrent_layer_is_one_step_at_any_length(name, device):
    model = Listener(LAYERS[name]()).to(device).eval()
    fused = torchconv.fuse(model, search="heuristic")
    for shape in ((2, 4, 9), (3, 4, 5)):
        x = torch.randn(shape, device=device)
        assert_same(fused(x), expected := model(x), 1e-4)
        assert_same(fused(x, expected[2]), model(x, expected[2]), 1e-4)
    assert len(graphs(fused)) == 2 and "not captured" not in repr(fused), lines(fused)


@torch.no_grad()
def test_a_recurrent_layers_weights_and_mode_are_followed():
    model, x = Listener(LAYERS["LSTM"]()).eval(), torch.randn(2, 4, 9)
    fused, weight = torchconv.fuse(model), nn.Parameter(torch.randn(20, 5), False)
    fused(x)
    for one in (model, fused):
        one.layer.weight_hh_l1 = weight
    assert_same([fused(x), fused(x)], [model(x)] * 2)  # The first has the layer list them anew.
    assert graphs(fused)
    found = [(torch.manual_seed(0), one.layer.train(), one(x))[2] for one in (fused, model)]
    assert_same(*found)
    assert "random" in lines(fused)[0]


def test_the_copys_recurrent_layers_are_flattened(monkeypatch):
    model, flattened = Listener(LAYERS["GRU"]()), []
    monkeypatch.setattr(nn.GRU, "flatten_parameters", lambda layer: flattened.append(layer))
    assert [torchconv.fuse(model).layer] == flattened


@pytest.mark.parametrize("batch_first", [False, True])
@torch.no_grad()
def test_a_stack_runs_layer_by_layer_for_the_persistent_kernel(batch_first, device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(recurrent, "_has_persistent_kernel", lambda device: True)
    elif not recurrent._has_persistent_kernel(device):
        pytest.skip("PyTorch has no persistent kernel for this GPU")
    model = Listener(nn.LSTM(128, 256, 2, batch_first=batch_first)).to(device).half().eval()
    x = torch.randn(8, 4, 32, device=device).half()
    state = tuple(torch.randn(2, 2, 8, 256, device=device).half())
    exact = copy.deepcopy(model).float()(x.float(), [part.float() for part in state])
    fused, counts, run = torchconv.fuse(model, search="heuristic"), [], recurrent.Recurrence._run
    fused(x, state)
    monkeypatch.setattr(recurrent.Recurrence, "_run", lambda *a: counts.append(a[-1]) or run(*a))
    results = ((y, z, *last) for y, z, last in (fused(x, state), model(x, state), exact))
    for ours, theirs, wanted in zip(*results, strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        assert (ours - wanted).norm() < 2 * (theirs - wanted).norm()
    assert counts == [1, 1]


@pytest.mark.parametrize(("batch", "by_layers"), [(64, True), (128, False)])
def test_a_stack_with_a_large_state_runs_whole(batch, by_layers, monkeypatch):
    monkeypatch.setattr(recurrent, "_has_persistent_kernel", lambda device: True)
    with torch.device("meta"):
        stack, x = nn.LSTM(1024, 1024, 2).half(), torch.empty(100, batch, 1024).half()
    step = recurrent.Recurrence(torch.lstm, True, 2, 0.0, False, False, False)
    assert step._gains_by_layers(x, [*stack.parameters()]) == by_layers


class Codec(nn.Module):
    """It pads to whole frames, and so by an amount that depends on the length."""

    def __init__(self, persistent=False):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 8, 1), nn.Conv1d(8, 8, 4, stride=2)
        self.register_buffer("margin", torch.tensor(2), persistent=persistent)
        self.register_buffer("hop", torch.tensor(2), persistent=persistent)

    def forward(self, x):
        y = F.elu(self.first(x))
        extra = torch.ceil(y.shape[-1] / self.hop).long() * self.hop - y.shape[-1]
        if y.shape[-1] <= max(self.margin, extra):
            y = F.pad(y, (0, 4))
        y = F.pad(y, (self.margin, extra), "reflect")
        return self.second(y[..., : y.shape[-1]])[..., self.margin - 2 :]


def reads(fused, x):
    fused(x)
    with Operators() as ran:
        fused(x)
    return ran.names.count("ceil")


@pytest.mark.parametrize("persistent", [False, True])
@torch.no_grad()
def test_paddings_that_are_tensors_fuse(persistent):
    model = Codec(persistent).eval()
    fused = torchconv.fuse(model)
    for length in (8, 12):
        assert_same(fused(x := torch.randn(2, 4, length)), model(x))
    assert fusions(fused) == ["first", "elu + pad", "second"] and len(graphs(fused)) == 1
    assert reads(fused, x) == reads(pickled(fused), x) == persistent
    for length in (9, 2, 8, 11):
        assert_same(fused(x := torch.randn(2, 4, length)), model(x))
    assert "not captured" not in repr(fused)


CHANGES = {
    "in place": lambda m: m.margin.add_(1),
    "another tensor": lambda m: setattr(m, "hop", torch.tensor(5)),
    "other data": lambda m: setattr(m.margin, "data", torch.tensor(3)),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_to_a_remembered_number_is_seen(name, mode):
    model, x = Codec().eval(), torch.randn(2, 4, 8)
    fused = torchconv.fuse(model)
    with mode():
        fused.margin, model.margin = torch.tensor(2), torch.tensor(2)
        fused(x)
        CHANGES[name](model), CHANGES[name](fused)
        assert_same(fused(x), model(x))
    assert graphs(fused)


@torch.no_grad()
def test_new_data_cannot_get_the_address_of_a_remembered_number():
    fused = torchconv.fuse(Codec().eval())
    fused(torch.randn(2, 4, 8))
    memory = weakref.ref(fused.margin.untyped_storage())
    fused.margin.data = torch.tensor(3)
    assert memory() is not None


@torch.no_grad()
def test_state_is_read_at_each_call():
    model, x = Codec(persistent=True).eval(), torch.randn(2, 4, 8)
    fused = torchconv.fuse(model)
    fused(x)
    model.margin.data.add_(1), fused.margin.data.add_(1)
    assert_same(fused(x), model(x))


@torch.no_grad()
def test_a_number_that_a_parent_writes_through_data_is_read_at_each_call():
    class Parent(nn.Sequential):
        def forward(self, x):
            self[0].margin.data += 1
            return self[0](x)

    model, x = Parent(Codec()).eval(), torch.randn(2, 4, 16)
    fused = torchconv.fuse(model)
    for _ in range(4):
        assert_same(fused(x), model(x))
    assert graphs(fused[0])


@torch.no_grad()
def test_a_counter_does_not_use_up_the_captures():
    model = net(lambda s, x: s.a(x) if s.calls > 0 else s.b(x))
    model.calls, x = torch.tensor(1), torch.randn(2, 8, 6, 5)
    fused = torchconv.fuse(model)
    for _ in range(entry.MOST_CAPTURES + 1):
        fused.calls.add_(1)
        assert_same(fused(x), model(x))
    assert len(graphs(fused)) == 1 and "not captured" not in repr(fused)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_a_cuda_graph_replays_a_codec_whole(dtype):
    model = nn.Sequential(Codec(), nn.Conv1d(8, 4, 1), Listener(nn.LSTM(128, 256, 2)))
    model = model.to("cuda", dtype).eval()
    exact = copy.deepcopy(model).double()
    fused = torchconv.fuse(model, cuda_graphs=True, search="heuristic")
    for _ in range(5):
        x = torch.randn(8, 4, 64, device="cuda", dtype=dtype)
        ours, theirs, wanted = fused(x)[1], model(x)[1], exact(x.double())[1]
        assert (ours - wanted).norm() < 2 * (theirs - wanted).norm() + 1e-5 * wanted.norm()
    assert "replays as a CUDA graph" in lines(fused)[0]
