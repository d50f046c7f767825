"""Folds in modules that only a capture can follow."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import torchconv
from tests.model.capture.nets import Net, check, compare, graphs, net
from tests.model.checks import Operators, assert_same, fusions, pickled, with_statistics

pytestmark = pytest.mark.usefixtures("no_tf32")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Block(Net):
    def body(self, x):
        return (self.batch(self.a(x)) + x).relu()


def operators(fused):
    x = torch.randn(2, 8, 6, 5).to(fused.gain, memory_format=torch.channels_last)
    fused(x)
    with Operators() as ran:
        fused(x)
    return ran.names


def size(model):
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_batch_norm_goes_into_the_weight(device, dtype):
    model = with_statistics(Block()).to(device, dtype)
    fused = torchconv.fuse(model, search="heuristic")
    compare(model, fused, tolerance=max(1e-5, 4 * torch.finfo(dtype).eps))
    assert fused._region is None and fusions(fused) == ["a + batch + residual + relu"]
    assert operators(fused) == ["run_pass"]
    assert size(fused) == size(model) + 2 * 8  # a scale and a shift
    state = fused.state_dict()
    assert list(state) == list(model.state_dict())
    torch.testing.assert_close(state, model.state_dict())


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda s, x: s.batch(s.a(x)) * s.gain / 3 + x, "a + batch + constant + residual"),
        (lambda s, x: s.b(x) * s.row[:, None, None] + s.gain.sqrt(), "b + constant"),
        (lambda s, x: s.batch(s.bare(F.pad(x, (1, 0)))), "bare + padding + batch"),
        (lambda s, x: s.batch(s.a(F.interpolate(x, scale_factor=2))), "a + upsampling + batch"),
        (lambda s, x: s.batch(y := s.a(x))[..., : y.shape[2]], "a + batch"),
        (lambda s, x: s.batch(y := s.a(x)) * y, "a"),
        (lambda s, x: s.batch(s.a(x).sin()), "a"),
        (lambda s, x: s.batch(s.a(x)) * s.a(x), "a"),
        (lambda s, x: s.a(x) * 1e-3, "a"),
    ],
)
def test_what_is_folded(body, expected):
    fused = check(body)
    assert fusions(fused)[0] == expected
    assert "copy_" not in operators(fused) or "upsampling" in expected
    assert size(fused) <= size(net(body)) + 2 * 8


@pytest.mark.parametrize(
    "other",
    [
        lambda s, y: y,
        lambda s, y: s.batch(y) * 3,
        lambda s, y: s.batch(y) * s.row[:, None, None],
        lambda s, y: s.batch(y) + s.gain,
        lambda s, y: s.batch(y) * s.gain + y,
        lambda s, y: F.batch_norm(y, s.row, s.row, s.batch.weight, s.batch.bias) * s.gain,
    ],
)
def test_a_real_call_that_goes_another_way(other):
    def body(s, x):
        return s.batch(s.a(x)) * s.gain if x.shape[2] > 8 else other(s, s.a(x))

    fused = check(body, count=2)
    assert ["fused: a + batch + constant" in graph.summary for graph in graphs(fused)] == [0, 1]


def test_a_real_call_that_uses_the_weight_another_way():
    def body(s, x):
        convolve = F.conv2d if x.shape[2] > 8 else F.conv_transpose2d
        return s.batch(convolve(x, s.a.weight, s.a.bias))

    assert "fused_weight" in check(body, count=2).a._parameters


def test_a_constant_still_widens_the_result_under_autocast():
    model = Block()
    model.batch = FrozenBatchNorm2d(8)
    nn.init.uniform_(model.batch.running_var, 0.5, 2)
    fused = torchconv.fuse(model.eval())
    with torch.autocast("cpu"):
        compare(model, fused, tolerance=0.02)
    assert fusions(fused)[0] == "a + batch"


def trains(model):
    model.batch.train()(torch.arange(32.0).view(1, 8, 2, 2))
    model.batch.eval()


def moves_while_it_trains(model):
    model.batch.train().cpu()(torch.arange(32.0).view(1, 8, 2, 2))
    model.batch.eval()


def has_a_shallow_copy_of_the_layer(model):
    model.a = copy.copy(model.a)
    model.a._parameters = model.a._parameters | {"weight": nn.Parameter(torch.ones(8, 8, 3, 3))}


def loads_the_norm(model):
    model.batch.load_state_dict({k: v + 1 for k, v in model.batch.state_dict().items()})


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.batch.running_mean.add_(1),
        lambda m: m.a.weight.neg_(),
        lambda m: m.a.bias.neg_(),
        lambda m: setattr(m.a, "bias", None),
        lambda m: setattr(m.a, "weight", nn.Parameter(-m.a.weight)),
        lambda m: setattr(m.batch, "eps", 1.0),
        lambda m: setattr(m, "batch", nn.BatchNorm2d(8).eval()),
        lambda m: m.a.register_forward_hook(lambda *call: -call[2]),
        trains,
        moves_while_it_trains,
        has_a_shallow_copy_of_the_layer,
        loads_the_norm,
    ],
)
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_fold_does_not_go_stale(change, is_warm):
    model = with_statistics(Block())
    fused = torchconv.fuse(model)
    if is_warm:
        assert operators(fused) == ["run_pass"]
    change(model), change(fused)
    compare(model, fused)


def test_a_tensor_that_the_model_changes_is_not_folded():
    class Parent(nn.Sequential):
        def forward(self, x):
            self[0].batch.running_mean.data.add_(1)
            return self[0](x)

    model, x = with_statistics(Parent(Block())), torch.randn(2, 8, 6, 5)
    fused = torchconv.fuse(model)
    for _ in range(2):
        assert_same(fused(x), model(x))


def loaded(fused):
    other = torchconv.fuse(with_statistics(Block()))
    operators(other)
    other.load_state_dict(fused.state_dict())
    return other


def read(fused):
    return fused.a.weight is not None and fused


@pytest.mark.parametrize(
    "again", [pickled, copy.deepcopy, torchconv.fuse, loaded, read, lambda m: m.double().float()]
)
def test_it_stays_folded(again):
    model = with_statistics(Block())
    fused = torchconv.fuse(model)
    operators(fused)
    compare(model, fused := again(fused))
    assert operators(fused) == ["run_pass"]


def test_calls_that_are_not_captured_and_revert():
    model, x = with_statistics(Block()), torch.randn(2, 8, 6, 5)
    fused = torchconv.fuse(model)
    assert_same(fused.a(x), model.a(x))
    assert_same(torch.compile(fused, backend="aot_eager", fullgraph=True)(x), model(x))
    with torch.enable_grad():
        x.requires_grad_()
        assert_same(*(torch.autograd.grad(one(x).square().sum(), x) for one in (fused, model)))
    for ours, theirs in zip(torchconv.revert(fused).modules(), model.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert vars(ours).keys() - {"_is_torch_compile"} == vars(theirs).keys()
    compare(model, fused)


def test_a_module_that_does_not_take_the_made_up_input_keeps_its_weights(caplog):
    with caplog.at_level(logging.INFO, "torchconv"):
        fused = check(lambda s, x: s.batch(s.a(x)) if x.shape[2] < 10 else 1 / 0)
    assert "finds no folds in the model: division by zero" in caplog.text
    assert dict(fused.named_parameters()).keys() == dict(Net().named_parameters()).keys()


def test_a_module_that_exits_on_the_made_up_input_is_fused():
    def body(self, x):
        if x.shape[2] > 9:
            raise SystemExit("too large")
        return self.batch(self.a(x))

    assert graphs(check(body))


def test_a_made_up_input_that_does_not_fit_logs_no_error(caplog, monkeypatch):
    log = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(log, "handlers", [caplog.handler])
    check(lambda s, x: torch.stack([s.batch(s.a(x)), x[..., :5]]))
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
