"""A subclass's `forward` runs as a copy, whose activation joins the norm where none can tell."""

import contextlib
import copy
import linecache
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchconv
from tests.model.test_norms import Tagged, assert_close, operations, sample, step
from tests.reference import relative_error
from torchconv.frontend import norm_layers, redirecting
from torchconv.runtime.memory_passes import MemorySite

pytestmark = pytest.mark.usefixtures("with_norms")


class Base(nn.BatchNorm2d):
    def __init__(self):
        super().__init__(4)
        self.drop, self.act = nn.Identity(), nn.SiLU()
        self.bias.data.normal_()

    def rest(self):
        return self.running_mean, self.running_var, self.weight, self.bias, self.training


class Steps(Base):
    def forward(self, x):
        self.num_batches_tracked.add_(1)
        x = F.batch_norm(x, *self.rest(), eps=0.01)
        x = self.drop(x)
        x = self.act(x)
        return x


class Nested(Base):
    __gain = 2.0

    def forward(self, x, shift=1.0, *, power=2):
        x = x**power * self.__gain + shift
        return self.act(self.drop(F.batch_norm(x, *super().rest())))


class Reused(Base):
    def forward(self, x):
        x = F.batch_norm(x, *self.rest())
        y = self.act(x)
        return y + x


class Discarded(Base):
    def forward(self, x):
        x = F.batch_norm(x, *self.rest())
        y = self.act(x)  # noqa: F841
        return x


class Kept(Base):
    def forward(self, x):
        y = self.last = F.batch_norm(x, *self.rest())
        return self.act(y)


class Enclosed(Base):
    def forward(self, x):
        self.read = lambda: y
        y = F.batch_norm(x, *self.rest())
        return self.act(y)


class Guarded(Base):
    def forward(self, x):
        with contextlib.nullcontext():
            x = F.batch_norm(x, *self.rest())
        return self.act(x)


class Rebound(Base):
    def forward(self, x):
        rest, self = self.rest(), nn.ModuleDict({"act": nn.Tanh()})
        return self.act(F.batch_norm(x, *rest))


class Twice(Base):
    def forward(self, x):
        return self.act(self.act(F.batch_norm(x, *self.rest())))


class Called(Steps):
    def __call__(self, x):
        return super().__call__(x) * 2


def flipped_batch_norm(*arguments):
    return -F.batch_norm(*arguments)


class Helped(Base):
    def forward(self, x):
        return self.act(flipped_batch_norm(x, *self.rest()))


def is_fused(layer, x):
    """Whether our node is the last."""
    return "Backward0" not in type(layer(x).grad_fn).__name__


def pair(make, device="cpu"):
    stock = make().to(device)
    return torchconv.convert(copy.deepcopy(stock), layout="nhwc"), stock


@pytest.mark.parametrize("make", [Steps, Nested])
def test_an_activation_that_ends_the_method_joins_the_norm(device, path, make, monkeypatch):
    monkeypatch.delattr(norm_layers, "_Reroute")
    ours, stock = pair(make, device)
    for training in (True, False):
        for _ in range(4):
            x = sample(device)
            assert_close(step(ours.train(training), x), step(stock.train(training), x))
        assert is_fused(pickle.loads(pickle.dumps(ours)), x)
    with torch.inference_mode():
        assert_close(ours(x), stock(x))
    assert ours.forward.__func__ is make.forward and type(torchconv.revert(ours)) is make


@pytest.mark.parametrize("path", ["native"], indirect=True)
def test_its_warm_step_is_replayed_on_any_thread(kernel_device, only, path, monkeypatch):
    only("memory")
    (ours, _), x = pair(Steps, kernel_device), sample(kernel_device)
    for _ in range(4):
        expected = step(ours, x)[:4]
    monkeypatch.delattr(MemorySite, "compute")
    with ThreadPoolExecutor(1) as pool:
        assert all(map(torch.equal, pool.submit(step, ours, x).result(), expected))


@pytest.mark.parametrize(
    "make", [Reused, Discarded, Kept, Enclosed, Guarded, Rebound, Twice, Called, Helped]
)
def test_any_other_method_keeps_its_meaning_and_our_norm(make):
    (ours, stock), x = pair(make), sample("cpu")
    assert_close(step(ours, x), step(stock, x))
    if make is Kept:
        assert_close(ours.last, stock.last)
    if make is Enclosed:
        assert_close(ours.read(), stock.read())
    assert operations(ours, x) == ["batch_norm"]


def test_a_base_classs_norm_is_ours_beside_a_call_of_its_own():
    class Enlarged(Steps):
        def forward(self, x):
            return F.interpolate(super().forward(x), scale_factor=2)

    (ours, stock), x = pair(Enlarged), sample("cpu")
    assert_close(step(ours, x), step(stock, x))
    assert operations(ours, x) == ["batch_norm", "upsample"]


@pytest.mark.usefixtures("both_paths")
def test_a_call_in_training_mode_may_come_before_an_earlier_calls_backward():
    (ours, stock), x = pair(Steps), sample("cpu")
    expected, y = step(stock.eval(), x)[1:4], ours.eval()(x)
    assert is_fused(ours, x)
    ours.train()(3 * x + 5)
    assert_close(torch.autograd.grad(y.sin().sum(), [x, *ours.parameters()]), expected)


def doubled(_, __, result):
    return 2 * result


CHANGES = {
    "a hook": lambda m, _: m.register_forward_hook(doubled),
    "a hook on the activation": lambda m, _: m.act.register_forward_hook(doubled),
    "a hook before it": lambda m, _: m.act.register_forward_pre_hook(lambda _, x: -x[0]),
    "a hook between": lambda m, _: m.drop.register_forward_hook(doubled),
    "a backward hook": lambda m, _: m.act.register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "a backward pre-hook": lambda m, _: m.act.register_full_backward_pre_hook(
        lambda _, g: (-g[0],)
    ),
    "another forward": lambda m, _: setattr(m, "forward", torch.mul(2, m.bias[:, None, None]).mul),
    "the activation's": lambda m, _: setattr(m.act, "forward", torch.sin),
    "another activation": lambda m, _: setattr(m, "act", nn.Tanh()),
    "a subclass": lambda m, _: setattr(m, "act", type("S", (nn.SiLU,), {"forward": torch.sin})()),
    "other bounds": lambda m, _: (setattr(m, "act", nn.ReLU6()), setattr(m.act, "max_val", 1.0)),
    "something between": lambda m, _: setattr(m, "drop", nn.Softplus()),
    "a patched class": lambda _, patch: patch.setattr(nn.SiLU, "forward", lambda _, x: x.sin()),
    "a patched identity": lambda _, patch: patch.setattr(nn.Identity, "forward", lambda _, x: -x),
    "a patched function": lambda _, patch: patch.setattr(F, "silu", F.elu),
    "a patched call": lambda _, patch: patch.setattr(nn.SiLU, "__call__", lambda _, x: -x),
    "a patched norm": lambda _, patch: patch.setattr(F, "batch_norm", lambda x, *_, **__: 3 * x),
    "reloaded code": lambda _, patch: patch.setattr(
        Steps.forward, "__code__", Reused.forward.__code__
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_warm_layer_is_heeded(change, monkeypatch):
    def outcome(layer):
        return (y := layer(x)), torch.autograd.grad(y.sin().sum(), x)

    (ours, stock), x = pair(Steps), sample("cpu")
    for _ in range(3):
        before = outcome(ours)
    assert is_fused(ours, x)
    for layer in (ours, stock):
        CHANGES[change](layer, monkeypatch)
    assert_close(outcome(ours), expected := outcome(stock))
    assert not torch.allclose(before[1][0], expected[1][0], atol=1e-2)


def test_a_global_hook_sees_every_module():
    (ours, _), seen = pair(Steps), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        ours(sample("cpu"))
    assert seen == [ours.drop, ours.act, ours]


def test_a_tensor_subclass_sees_the_activation():
    class Seeing(Tagged):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    seen = []
    pair(Steps)[0](sample("cpu").as_subclass(Seeing))
    assert F.silu in seen


@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("act", [nn.SiLU, nn.ReLU, nn.GELU, nn.Hardswish, nn.LeakyReLU])
def test_second_derivatives(act):
    def penalty(layer, x):
        layer.act = act()
        (grad,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, *layer.parameters()])

    (ours, stock), x = pair(Steps), sample("cpu")
    assert max(map(relative_error, penalty(ours, x), penalty(stock.double(), x.double()))) < 1e-4
    assert is_fused(ours, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_hook_may_go_before_a_checkpoint_runs_it_again(reentrant):
    (ours, stock), x = pair(Steps), sample("cpu")
    for layer in (ours, stock):
        with layer.act.register_forward_hook(lambda *_: None):
            y = checkpoint(layer, x, use_reentrant=reentrant)
        y.sin().sum().backward()
    assert_close(ours.bias.grad, stock.bias.grad)


def test_an_error_is_pytorchs_and_points_at_the_layers_own_line():
    with pytest.raises(ValueError, match="more than 1 value per channel") as caught:
        pair(Steps)[0](torch.ones(1, 4, 1, 1))
    lines = [frame.line for frame in traceback.extract_tb(caught.tb) if frame.name == "forward"]
    assert lines == ["x = F.batch_norm(x, *self.rest(), eps=0.01)"]


@pytest.mark.parametrize("now", ["def f(self, x):\n    return norm(-x)\n", "def f(", "", None])
def test_only_the_source_of_the_running_code_is_used(tmp_path, now):
    source, file, scope = "def f(self, x):\n    return norm(x)\n", tmp_path / "f.py", {"norm": abs}
    exec(compile(source, file, "exec"), scope)
    file.write_text(source if now is None else now)
    linecache.checkcache()
    found = redirecting.redirected(scope["f"], ("norm",), lambda *call: call)
    assert found(1, 2) == (1, (), abs, 2) if now is None else found is None


@pytest.mark.gpu
@pytest.mark.usefixtures("both_paths")
@pytest.mark.parametrize("backend", ["memory", "aten"])
def test_autocast_gives_pytorchs_dtypes_and_no_more_error(only, backend):
    only(backend)
    (ours, stock), x = pair(Steps, "cuda"), sample("cuda").bfloat16()
    exact = step(copy.deepcopy(stock).double(), x.double())
    with torch.autocast("cuda", torch.bfloat16):
        found, expected = step(ours, x), step(stock, x)
        assert is_fused(ours, x)
    for mine, theirs, right in zip(found[:2], expected, exact, strict=False):
        assert mine.dtype == theirs.dtype
        assert relative_error(mine, right) <= 2 * relative_error(theirs, right) + 1e-5


def test_timms_layer_is_fused_and_still_scripts_and_compiles():
    layers = pytest.importorskip("timm.layers")
    (ours, stock), x = pair(lambda: layers.BatchNormAct2d(4, act_layer=nn.SiLU)), sample("cpu")
    assert_close(step(ours, x), step(stock, x))
    assert is_fused(ours, x)
    for other in (torch.jit.script(ours), torch.compile(ours, backend="eager", fullgraph=True)):
        assert_close(other(x), stock(x))
