"""Whatever a model's Python does, a fused copy does too, by a graph or without one."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import math
import os
import random
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.model.capture.nets import SHAPES, Net, check, compare, graphs, lines, net
from tests.model.checks import assert_same, fusions, pickled
from torchconv.model.fusion import steps
from torchconv.model.fusion.capture import chains, dry_run, entry

Pair = collections.namedtuple("Pair", "first second")
VARIABLE = contextvars.ContextVar("variable", default=1.0)
SETTINGS = {"gain": 1.0}


@dataclasses.dataclass
class Output:
    sample: torch.Tensor
    size: torch.Size


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 2


def with_blocks(self, x):
    try:
        with torch.no_grad():
            return self.a(x)
    finally:
        x = None


def in_a_context(self, x):
    token = VARIABLE.set(3.0)
    y = self.a(x) * VARIABLE.get()
    VARIABLE.reset(token)
    return y


def with_locals(self, x):
    table, parts = {}, [*self.a(x).chunk(2, 1)]
    parts.extend(part + 1 for part in parts[:1])
    table["all"], table["again"] = parts, parts
    return table


def into_zeros(self, x):
    y = torch.zeros(x.shape[0], 16, *x.shape[2:])
    y[:, :8] = self.a(x)
    return self.b(y[:, 4:12])


FOLLOWED = {
    "grad mode": lambda s, x: s.a(x) * (2 if torch.is_grad_enabled() else 3),
    "types": lambda s, x: s.a(x) + (type(x) is torch.Tensor),
    "a size's class": lambda s, x: s.a(x) + isinstance(x.size(2), int),
    "dtype": lambda s, x: s.a(x.to(next(s.parameters()).dtype)) * ("32" in str(x.dtype)),
    "sizes": lambda s, x: (
        s.a(x).view(x.size(0), -1) * x.shape[-1] ** -0.5 + math.ceil(x.numel() / 7)
    ),
    "factories": lambda s, x: s.a(x) + torch.arange(x.shape[3]) + x.new_ones(x.shape[2], 1),
    "a buffer as a number": lambda s, x: s.bare(F.pad(x, (s.steps, 0, 0, int(s.steps)))),
    "a new module": lambda s, x: nn.Upsample(scale_factor=3)(s.a(x)),
    "a custom function": lambda s, x: Doubling.apply(s.a(x)),
    "records": lambda s, x: Pair(Output(s.a(x), x.shape).sample, x.shape[2] * 2),
    "keywords": lambda s, x: torch.clone(input=torch.flatten(input=s.a(x), start_dim=1)),
    "blocks": with_blocks,
    "context": in_a_context,
    "locals": with_locals,
    "item stores": into_zeros,
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_one_graph_serves_every_size(name):
    check(FOLLOWED[name])


SPECIFIC = {
    "a branch": lambda s, x: s.a(x) if x.shape[2] > 7 else s.b(x),
    "a branch on a result": lambda s, x: s.b(y) if (y := s.bare(x)).shape[2] > 5 else y,
    "a loop": lambda s, x: sum(s.a(x) * i for i in range(x.shape[2])),
    "a count of pieces": lambda s, x: [s.a(piece) for piece in x.split(3, 2)],
    "a length": lambda s, x: s.a(x) * len(x),
    "text": lambda s, x: (s.a(x), f"{x.shape[2]}"),
    "a key": lambda s, x: s.a(x) * {6: 2, 9: 3}[x.shape[2]],
    "NumPy": lambda s, x: s.a(x) * np.sqrt(np.prod(x.shape[2:])),
}


@pytest.mark.parametrize("name", SPECIFIC)
def test_what_python_learns_from_a_size_is_checked(name):
    check(SPECIFIC[name], count=2)


def test_a_rank_that_depends_on_a_size():
    model = net(lambda s, x: (y := s.bare(x).squeeze()) * y.dim())
    compare(model, fused := torchconv.fuse(model), [(2, 8, 3, 5), (2, 8, 4, 5), (2, 8, 3, 5)])
    assert graphs(fused)


def counts(self, x):
    self.factor += 1
    return self.a(x) * self.factor


def appends(self, x):
    self.seen.append(self.a(x))
    return sum(y.mean() for y in self.seen)


def sorts(self, x):
    self.seen += [len(self.seen)]
    self.seen.sort(reverse=True)
    return self.a(x) * self.seen[0]


def under_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = x @ x.mT
    return self.a(y.float())


def swallows(self, x):
    try:
        factor = self.a(x).sum().item()
    except BaseException:
        factor = 1
    return self.a(x) * (factor > 0)


LEFT = {
    "an attribute": (counts, "sets the attribute factor"),
    "a list": (appends, "changes a container"),
    "a list in place": (sorts, "changes a container"),
    "a buffer": (lambda s, x: s.a(x) * s.steps.add_(1), "in place"),
    "the input": (lambda s, x: s.a(x.relu_()), "in place"),
    "a view of the input": (lambda s, x: s.a(x) + x[0].mul_(2), "in place"),
    "statistics": (
        lambda s, x: (
            F.batch_norm(s.a(x), s.batch.running_mean, s.batch.running_var, training=True)
            + s.batch.running_mean.sum()
        ),
        "in place",
    ),
    "a value": (lambda s, x: s.a(x) if x.mean() > 0 else s.b(x), "depends on a tensor's values"),
    "a mask": (lambda s, x: s.a(x)[x > 0], "depends on a tensor's values"),
    "noise": (lambda s, x: s.a(x) + torch.randn(x.shape), "random"),
    "dropout": (lambda s, x: F.dropout(s.a(x)), "random"),
    "the time": (lambda s, x: s.a(x) * (time.time() > 0), "calls time"),
    "autocast": (under_autocast, "autocast"),
    "a handler": (swallows, "depends on a tensor's values"),
    "an array": (lambda s, x: s.a(x) + torch.from_numpy(np.ones(1, "f")), "compiled code calls"),
    "a size's type": (lambda s, x: s.a(x) * (type(x.size(2)) is int), "size's type"),
    "a shape in place": (lambda s, x: s.a(x).unsqueeze_(0), "reshapes a tensor in place"),
    "a shape for `new`": (lambda s, x: (s.a(x), x.new(x.size()).zero_()), "gives `new` a shape"),
    "its own list": (lambda s, x: (s.a(x), s.seen), "that the model holds"),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_a_graph_would_get_wrong_stays_python(name):
    body, reason = LEFT[name]
    assert reason in lines(check(body, count=0))[0]


@pytest.mark.parametrize("draw", [random.random, lambda: np.random.rand()])
def test_a_capture_draws_no_random_number(draw):
    model, x, found = net(lambda s, x: s.a(x) * draw()), torch.randn(SHAPES[0]), []
    for one in (torchconv.fuse(model), model):
        random.seed(0), np.random.seed(0)
        found.append([one(x).detach() for _ in range(3)])
    assert_same(*found)


def test_effects_outside_the_model_happen_once_a_call(capsys):
    log, counter, total = [], itertools.count(), 0

    def rebinds(self, x):
        nonlocal total
        total += 1
        return self.a(x)

    bodies = [lambda s, x: log.append(1) or s.a(x), lambda s, x: s.a(x) * (next(counter) >= 0)]
    for body in (*bodies, rebinds, lambda s, x: print("line") or s.a(x)):
        check(body, count=0)
    calls = 2 * len(SHAPES)
    assert (len(log), next(counter), total) == (calls,) * 3
    assert capsys.readouterr().out == "line\n" * calls


def test_a_cache_that_fills_once_is_captured_afterwards():
    def body(self, x):
        if not self.table:
            self.table["mean"] = self.a(x).mean()
        return self.b(x) - self.table["mean"]

    assert type(check(body).table["mean"]) is torch.Tensor


def test_a_cache_outside_the_model_gets_no_stand_in():
    @functools.cache
    def ramp(width):
        return torch.arange(width), (width, 0)

    check(lambda s, x: F.pad(s.a(x) + ramp(x.shape[3])[0], ramp(x.shape[3])[1]), count=2)
    assert ramp(5)[0].tolist() == [0, 1, 2, 3, 4] and F.pad(torch.ones(1), ramp(5)[1]).numel() == 6


def test_an_object_behind_a_cached_getter_is_followed():
    @functools.cache
    def settings():
        return {"gain": 2.0}

    model = net(lambda s, x: s.a(x) * settings()["gain"])
    fused = torchconv.fuse(model)
    for gain in (2.0, 3.0):
        settings()["gain"] = gain
        compare(model, fused)
        assert graphs(fused)


def test_a_cached_filter_that_a_convolution_made_is_real():
    @functools.cache
    def blur(taps):
        box = torch.ones(1, 1, taps, taps)
        return F.conv2d(box, box, padding=1).expand(8, 1, -1, -1)

    check(lambda s, x: F.conv2d(s.a(x), blur(2), groups=8))
    assert blur(2)[0, 0, 1].tolist() == [2, 4, 2]


def test_a_warm_call_frees_a_caches_old_tensors_as_it_goes(monkeypatch, in_python):
    def body(self, x, cache):
        y = self.a(x + cache[0])
        cache[0] = y.clone()
        return self.b(y)

    model, x, alive = net(body), torch.randn(SHAPES[0]), []
    fused, mine, theirs = torchconv.fuse(model), [x + 1], [x + 1]
    convolve = steps.convolve
    monkeypatch.setattr(
        steps, "convolve", lambda *a: alive.append(old() is not None) or convolve(*a)
    )
    for _ in range(2):
        old = weakref.ref(mine[0])
        assert_same((fused(x, mine), mine), (model(x, theirs), theirs))
    assert alive == [True, True, False, False]


CHANGES = {
    "an attribute": lambda m: setattr(m, "factor", 5.0),
    "a child's attribute": lambda m: setattr(m.a, "padding", (2, 2)),
    "a child": lambda m: setattr(m, "group", nn.Tanh()),
    "a parameter": lambda m: setattr(m, "gain", nn.Parameter(torch.ones(8, 1, 1))),
    "a parameter's data": lambda m: m.a.weight.data.mul_(2),
    "a parameter's shape": lambda m: setattr(m.gain, "data", torch.ones(3, 1, 1, 1, 1)),
    "a bias": lambda m: setattr(m.a, "bias", None),
    "a buffer's value": lambda m: m.steps.fill_(0),
    "a container": lambda m: m.table.update(shift=1),
    "a hook": lambda m: m.a.register_forward_hook(lambda *call: call[2] * 2),
    "a layer's mode": lambda m: m.batch.train(),
    "the dtype": lambda m: m.double(),
    "a global": lambda m: SETTINGS.update(gain=4.0),
    "the environment": lambda m: os.environ.update(TORCHCONV_TEST_GAIN="3"),
    "a context variable": lambda m: VARIABLE.set(2.0),
    "a flag": lambda m: setattr(torch.backends.cudnn, "benchmark", True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_the_capture_is_seen(name, monkeypatch):
    def body(self, x):
        y = self.batch(self.group(self.a(x))) * self.factor * self.gain * self.gain.dim()
        y = y * SETTINGS["gain"] * float(os.getenv("TORCHCONV_TEST_GAIN")) * VARIABLE.get()
        return y + self.table.get("shift", 0) + bool(self.steps) + torch.backends.cudnn.benchmark

    monkeypatch.setitem(SETTINGS, "gain", 1.0)
    monkeypatch.setenv("TORCHCONV_TEST_GAIN", "1")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    model = net(body)
    fused = torchconv.fuse(model)
    compare(model, fused)
    assert len(graphs(fused)) == 1

    def changed():
        CHANGES[name](model), CHANGES[name](fused)
        compare(model, fused)

    contextvars.copy_context().run(changed)


def test_lists_among_the_arguments_are_filled_as_the_model_fills_them():
    def body(self, x, cache, place):
        earlier, y = cache[place[0]], self.a(x)
        cache[place[0]], place[0] = y[:, :, -2:].clone(), place[0] + 1
        return self.b(y if earlier is None else torch.cat([earlier, y], 2)), cache

    model, found = net(body), []
    fused, inputs = torchconv.fuse(model), [*map(torch.randn, [SHAPES[0]] * 3)]
    for one in (fused, model):
        cache = [None, "unused"]
        with torch.no_grad():
            calls = [(one(x, cache, place=(place := [0])), place) for x in inputs]
        assert all(result[1] is cache for result, _ in calls)
        found.append(calls)
    assert_same(*found)
    assert len(graphs(fused)) == 2


def test_the_same_tensor_twice_is_another_call():
    model = net(lambda s, x, y: s.a(x) + (y if y is not x else 0))
    fused, x, y = torchconv.fuse(model), *map(torch.randn, SHAPES[:2])
    with torch.no_grad():
        assert_same([fused(x, y), fused(x, x)], [model(x, y), model(x, x)])
    assert len(graphs(fused)) == 2


def test_a_dataclass_is_made_anew_for_each_call():
    model, x = net(lambda s, x: Output(s.a(x), x.shape)), torch.randn(SHAPES[0])
    fused = torchconv.fuse(model)
    first, second = fused(x), fused(-x)
    assert graphs(fused) and type(first) is Output and type(first.size) is torch.Size
    assert_same([vars(first), vars(second)], [vars(model(x)), vars(model(-x))])


def test_a_bad_call_gets_the_models_error_and_spoils_nothing():
    def body(self, x):
        if x.shape[2] > 20:
            raise ValueError("too tall")
        return self.a(x)

    fused = check(body)
    with pytest.raises(ValueError, match="too tall"):
        fused(torch.randn(2, 8, 21, 5))
    with pytest.raises(RuntimeError, match="channels"):
        fused(torch.randn(2, 7, 6, 5))
    compare(fused, fused)
    assert len(graphs(fused)) == 1


def test_a_call_that_needs_a_gradient_gets_it():
    def body(self, x):
        with torch.no_grad():
            gate = self.b(x).sigmoid()
        return self.a(x) * gate

    model, x = net(body), torch.randn(SHAPES[0], requires_grad=True)
    fused = torchconv.fuse(model)
    fused(x.detach())
    assert graphs(fused)
    assert_same(*(torch.autograd.grad(one(x).sum(), x) for one in (fused, model)))


def test_captures_are_bounded():
    model = net(lambda s, x, number: s.a(x) * number)
    fused, x = torchconv.fuse(model), torch.randn(SHAPES[0])
    for number in range(entry.MOST_CAPTURES + 3):
        assert_same(fused(x, number), model(x, number).detach())
    assert len(graphs(fused)) == entry.MOST_CAPTURES


def test_children_are_captured_where_their_parent_is_not():
    class Outer(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (x.sum().item() != 0)

    fused = torchconv.fuse(Outer(net(lambda s, x: s.a(x).relu())))
    fused(torch.randn(SHAPES[0]))
    assert "not captured: what item gives" in repr(fused) and fusions(fused) == ["0.a + relu"]


def test_an_excluded_layer_stays_pytorchs():
    fused = check(lambda s, x: s.b(s.a(x).relu()).relu(), exclude="b")
    with torchconv.record() as calls:
        fused(torch.randn(SHAPES[0]))
    assert len(calls) == 1 and "left: 1 x conv2d (excluded)" in lines(fused)


class Plain(Net):
    def body(self, x):
        return self.b(self.group(self.a(x))) if x.shape[2] > 1 else x


def test_copies_pickles_and_loads_capture_again():
    model, other = Plain().eval(), Plain().eval()
    compare(model, fused := torchconv.fuse(model))
    for again in (copy.deepcopy(fused), pickled(fused)):
        assert not graphs(again)
        compare(model, again)
        assert graphs(again)
    fused.load_state_dict(other.state_dict())
    compare(other, fused)
    assert graphs(fused) and type(torchconv.revert(fused)) is Plain


def test_a_graph_keeps_no_input_or_result_alive():
    fused, x = torchconv.fuse(Plain().eval()), torch.randn(SHAPES[0])
    gc.disable()
    try:
        seen = [weakref.ref(x), weakref.ref(fused(x))]
        del x
        assert graphs(fused) and [ref() for ref in seen] == [None, None]
    finally:
        gc.enable()


def test_threads_make_the_first_call_together():
    model, barrier = Plain().eval(), threading.Barrier(4)
    fused, inputs = torchconv.fuse(model), [*map(torch.randn, SHAPES)]
    with ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda x: (barrier.wait(60), fused(x))[1], inputs)]
    assert_same(results, [model(x).detach() for x in inputs])
    assert len(graphs(fused)) == 1


def test_a_rewrite_that_fails_leaves_the_call_to_python(monkeypatch):
    monkeypatch.setattr(chains, "absorb", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in lines(check(lambda s, x: s.a(x), count=0))[0]


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_a_collective_is_made_once_a_call():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def body(self, x):
        y = self.a(x)
        torch.distributed.all_gather(parts := [torch.zeros_like(y), torch.zeros_like(y)], y)
        return parts

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        assert "other processes" in lines(check(body, count=0))[0]
    finally:
        torch.distributed.destroy_process_group()


def test_a_model_may_switch_gradients_off_for_good():
    fused = torchconv.fuse(net(lambda s, x: (torch.set_grad_enabled(False), s.a(x))[1]))
    for _ in range(2):
        with torch.enable_grad():
            fused(torch.randn(SHAPES[0]))
            assert not torch.is_grad_enabled()


def test_a_shape_that_the_model_puts_together_is_each_calls_own():
    def body(self, x):
        shapes = torch.Size([x.shape[2], 3]), self.row.shape + x.shape[2:], (1,) + x.shape  # noqa: RUF005
        return self.a(x), shapes

    model, x = net(body), torch.randn(SHAPES[2])
    for ours, theirs in zip(check(body)(x)[1], model(x)[1], strict=True):
        assert [*map(type, (ours, *ours))] == [*map(type, (theirs, *theirs))]


def test_a_record_that_cannot_be_made_anew_stays_python():
    record = dataclasses.make_dataclass("Record", ["sample"], bases=(list,))
    model, x = net(lambda s, x: record(s.a(x))), torch.randn(SHAPES[0])
    assert_same(torchconv.fuse(model)(x).sample, model(x).sample.detach())


@pytest.mark.parametrize("home", [lambda: None, type("Cache", (), {}), torch.ones(1)])
def test_a_cache_on_a_function_a_class_or_a_tensor_gets_no_stand_in(home):
    def body(self, x):
        if not hasattr(home, "first"):
            home.first = x.mean()
        return self.a(x) - home.first

    check(body, count=0)
    assert not home.first.is_meta


def test_a_model_may_move_itself_at_every_call(monkeypatch):
    model, tries, run = net(lambda s, x: s.to(x.device).a(x)), [], dry_run.DryRun.run
    fused = torchconv.fuse(model)
    monkeypatch.setattr(dry_run.DryRun, "run", lambda *call: tries.append(1) or run(*call))
    compare(model, fused, SHAPES * entry.MOST_CAPTURES)
    assert 0 < len(tries) <= entry.MOST_CAPTURES


BEND = torch.sin


EDITS = {
    "a layer in a nested list": lambda m, _: m.stage.layers.__setitem__(0, nn.Sigmoid()),
    "a child that no code names": lambda m, _: setattr(m.stage, "end", nn.Sigmoid()),
    "a new attribute of a child": lambda m, _: setattr(m.group, "gain", 2),
    "a missing weight": lambda m, _: setattr(m.stage.norm, "weight", nn.Parameter(m.row.data)),
    "a new class attribute": lambda m, _: setattr(type(m), "late", 3),
    "a longer list": lambda m, _: m.stage.layers.append(nn.Sigmoid()),
    "another parameter": lambda m, _: m.shifts.append(torch.ones(1)),
    "a new buffer": lambda m, _: m.register_buffer("late", torch.tensor(3.0)),
    "a layer that is called directly": lambda m, _: setattr(m.leaky, "negative_slope", 0.7),
    "a layer's class": lambda m, _: setattr(m.stage.layers[0], "__class__", nn.Sigmoid),
    "a method": lambda m, patch: patch.setattr(Net, "forward", lambda s, x: x),
    "a function": lambda m, patch: patch.setitem(globals(), "BEND", torch.cos),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_the_structure_or_the_code_is_seen(name, monkeypatch):
    def body(self, x):
        y = self.stage.norm(self.leaky.forward(BEND(self.a(x)))) * getattr(self.group, "gain", 1)
        y = [*self.stage.children()][-1](y)
        for layer in self.stage.layers:
            y = layer(y)
        return (y + sum(self.shifts)) * getattr(self, "late", 1)

    model = net(body)
    model.stage, model.leaky, model.shifts = nn.Module(), nn.LeakyReLU(), nn.ParameterList()
    model.stage.layers = nn.ModuleList([nn.Tanh()])
    model.stage.norm, model.stage.end = nn.GroupNorm(1, 8, affine=False), nn.Tanh()
    compare(model, fused := torchconv.fuse(model))
    assert len(graphs(fused)) == 1
    EDITS[name](model, monkeypatch), EDITS[name](fused, monkeypatch)
    compare(model, fused)


def test_a_transformer_encoder_still_zeroes_its_padding():
    def body(self, x):
        y = self.a(x).flatten(2).mT
        mask = (torch.arange(y.shape[1]) > 20).expand(y.shape[0], -1)
        return self.encoder(y, src_key_padding_mask=mask)

    model, layer = net(body), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model.encoder = nn.TransformerEncoder(layer, 1).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls nested tensors a prototype.
        compare(model, torchconv.fuse(model))


def test_no_call_compares_the_fields_of_a_dataclass():
    def body(self, x):
        names = [field.name for field in Output.__dataclass_fields__.values()]
        return dict.fromkeys(names, self.a(x))

    assert "name" not in graphs(check(body))[0].premises._objects._view._labels
