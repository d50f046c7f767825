"""Copies give the original's results for models with hooks, helper objects and changing state."""

import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import operator
import threading
import types
import weakref

import numpy as np
import pytest
import timm
import torch
from torch import nn

import torchconv
from tests.model.checks import Operators, assert_same, pickled, with_statistics
from tests.model.quantization.nets import error

pytestmark = pytest.mark.filterwarnings("ignore:.*runs unfused", "ignore::FutureWarning")

SETTINGS = {"factor": 1.0}
LEVEL = 1.0


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def stage():
    return nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU())


def inputs():
    return [size * torch.randn(2, 16, 5, 5) for size in (3, 1, 2)]


def quantize(model, batches):
    return torchconv.quantized.convert(model, batches, only_if_faster=False)


def twins(build):
    def seeded():
        torch.manual_seed(1)
        return with_statistics(build())

    return seeded(), seeded()


def check(build, kind, then=lambda model: model):
    """Over several calls, against an untouched twin. `tail` must gain all the same."""
    (original, twin), batches = twins(build), inputs()
    before = copy.deepcopy(original.state_dict())
    made = then(torchconv.fuse(original) if kind == "fuse" else quantize(original, batches))
    for x in batches:
        with torchconv.record() as calls:
            result = made(x)
        assert error(result, twin(x)) < (1e-5 if kind == "fuse" else 0.06)
        assert kind == "fuse" or calls[-1].precision == "int8"
    with Operators() as ran:
        made.tail(x)
    assert not any("batch_norm" in name for name in ran.names)
    torch.testing.assert_close(original.state_dict(), before, rtol=0, atol=0)
    return original, made


class Store:
    def __init__(self):
        self.outputs = {}

    def __call__(self, module, args, output):
        self.outputs["tap"] = output

    def under(self, key, module, args, output):
        self.outputs[key] = output


class Writer:
    """The model does not hold it, but it writes into the model."""

    def __init__(self, net):
        self.net = net

    def write(self, module, args, output):
        self.net.store.outputs["tap"] = output


def put(outputs, module, args, output):
    outputs["tap"] = output


class Tapped(nn.Module):
    def __init__(self, attach):
        super().__init__()
        self.head, self.tail, self.store = stage(), stage(), Store()
        attach(self, self.head[0])

    def keep(self, module, args, output):
        self.store.outputs["tap"] = output

    def forward(self, x):
        return self.tail(self.head(x) + self.store.outputs.pop("tap"))


def after(make, **keywords):
    return lambda net, layer: layer.register_forward_hook(make(net), **keywords)


def before(make, **keywords):
    return lambda net, layer: layer.register_forward_pre_hook(make(net), **keywords)


def closure_over_a_container(net):
    outputs = net.store.outputs
    return lambda module, args, output: outputs.update(tap=output)


def builtin_method(net):
    update = net.store.outputs.update
    return lambda module, args, output: update(tap=output)


def weak(net):
    reference, proxy = weakref.ref(net), weakref.proxy(net.store)
    return lambda *call: (reference().keep(*call), proxy(*call))[0]


def keyed_by_module(net):
    keys = {net.head[0]: "tap"}
    return lambda module, *rest: net.store.under(keys[module], module, *rest)


def through_a_global(net):
    scope = {"__name__": "script", "model": net, "KEY": "tap"}
    return eval("lambda module, args, output: model.store.outputs.update({KEY: output})", scope)


def replace_forward(net, layer):
    forward = layer.forward

    def tapped(x):
        net.store.outputs["tap"] = forward(x)
        return net.store.outputs["tap"]

    layer.forward = tapped


HOOKS = {
    "method": after(lambda net: net.keep),
    "helper": after(lambda net: net.store),
    "helpers_method": after(lambda net: net.store.__call__),
    "partial_method": after(lambda net: functools.partial(net.store.under, "tap")),
    "partial_function": after(lambda net: functools.partial(put, net.store.outputs)),
    "closure": after(lambda net: lambda *call: net.keep(*call)),
    "default": after(lambda net: lambda m, a, output, to=net.store: to(m, a, output)),
    "outsider": after(lambda net: Writer(net).write),
    "with_kwargs": after(lambda net: lambda m, a, k, y: net.keep(m, a, y) or -y, with_kwargs=True),
    "pre_hook": before(lambda net: lambda m, args: net.keep(m, args, args[0]) or 2 * args[0]),
    "pre_hook_with_kwargs": before(
        lambda net: lambda m, args, k: net.keep(m, args, args[0]) or ((-args[0],), k),
        with_kwargs=True,
    ),
    "replaced_forward": replace_forward,
} | {
    f.__name__: after(f)
    for f in (closure_over_a_container, builtin_method, weak, keyed_by_module, through_a_global)
}


@pytest.mark.parametrize("kind", ["fuse", "quantize"])
@pytest.mark.parametrize("name", HOOKS)
def test_a_hook_works_on_the_copy(name, kind):
    original, _ = check(lambda: Tapped(HOOKS[name]), kind)
    assert not original.store.outputs


def test_a_hook_still_reports_to_a_watcher_outside_the_model():
    class Watcher:
        def __init__(self, model):
            self.model = model

        def see(self, module, args, output):
            self.output = output

    def count(*_):
        nonlocal calls
        calls += len(model)

    model, seen, calls, x = with_statistics(stage()), [], 0, inputs()[0]
    watcher = Watcher(model)
    for hook in (watcher.see, count, lambda *call: seen.append(call[2])):
        model[0].register_forward_hook(hook)
    torchconv.fuse(model)(x)
    assert calls == 3
    assert_same((watcher.output, *seen), (model[0].forward(x),) * 2)


class Probe:
    def __init__(self, layer):
        self.layer, self.calls, self.seen = layer, 0, []
        self.handle = layer.register_forward_hook(self.see)

    def see(self, module, args, output):
        self.calls += module is self.layer
        self.seen.append((module, output))

    def __del__(self):
        self.handle.remove()


def test_a_watcher_that_uses_the_model_still_hears_from_the_copy():
    model, x = with_statistics(stage()), inputs()[0]
    probe = Probe(model[0])
    model(x)
    fused = torchconv.fuse(model)
    fused(x)
    assert [module for module, _ in probe.seen] == [model[0], fused[0]]
    probe.seen = []
    fused(x), torchconv.fuse(fused)(x), pickled(fused)(x)
    assert (probe.calls, len(probe.seen), probe.layer) == (4, 2, model[0])
    del fused
    gc.collect()
    assert model[0]._forward_hooks


def by_module(seen):
    def hook(module, args, output):
        seen[module] = output

    return hook


def note(seen, module, args, output):
    seen.append((module, output))


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (dict, by_module),
        (list, lambda seen: lambda module, *_: seen.append(module)),
        (set, lambda seen: lambda module, args, output, to=seen: to.add(module)),
        (list, lambda seen: functools.partial(note, seen)),
    ],
)
def test_a_record_of_the_originals_modules_is_added_to(kind, make):
    model, seen, x = with_statistics(stage()), kind(), inputs()[0]
    model[0].register_forward_hook(make(seen))
    model(x), torchconv.fuse(model)(x)
    assert len(seen) == 2


def test_a_hook_still_assigns_to_its_scripts_variables():
    scope = {"__name__": "script", "model": with_statistics(stage())}
    exec("def hook(*call):\n global size\n size = len(model)", scope)
    scope["model"].register_forward_hook(scope["hook"])
    torchconv.fuse(scope["model"])(inputs()[0])
    assert scope["size"] == 3


class Decayed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = stage()

    def forward(self, x):
        return self.body(x) + sum(tensor.square().mean() for tensor in self.parameters())


@pytest.mark.parametrize("kind", ["fuse", "quantize"])
def test_a_forward_may_compute_with_its_list_of_parameters(kind):
    def build():
        return nn.Sequential(collections.OrderedDict(head=Decayed(), tail=stage()))

    check(build, kind)


def keep_on_the_scripts_model(module, args, output):
    MODEL.kept = output  # noqa: F821


@pytest.mark.parametrize("again", [pickled, copy.deepcopy, lambda m: pickled(torchconv.fuse(m))])
def test_a_hook_that_knows_the_model_as_a_global_follows_a_further_copy(again, monkeypatch):
    model, x = with_statistics(stage()), inputs()[0]
    monkeypatch.setitem(globals(), "MODEL", model)
    model[2].register_forward_hook(keep_on_the_scripts_model)
    fused = torchconv.fuse(model)
    further = again(fused)
    assert further(x) is further.kept
    assert not hasattr(model, "kept") and not hasattr(fused, "kept")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:.*runs unfused")
def test_a_folded_layer_can_be_scripted_and_the_copy_stays_fused():
    model, x = with_statistics(stage()), inputs()[0]
    fused = torchconv.fuse(model)
    with pytest.raises(ValueError, match="cannot be scripted"):
        torch.jit.script(fused)
    torch.testing.assert_close(torch.jit.script(fused[0])(x), model[0](x))
    torch.testing.assert_close(torch.jit.script(fused[1])(model[0](x)), model[:2](x))
    torch.testing.assert_close(fused(x), model(x))


def test_a_hook_is_removed_from_the_copy_by_the_copys_handle():
    model, x = with_statistics(stage()), inputs()[0]
    plain = model(x)
    model.handles = {"negate": model.register_forward_hook(lambda *call: -call[2])}
    fused = torchconv.fuse(model)
    fused.handles["negate"].remove()
    assert_same((fused(x), model(x)), (plain, -plain))


def test_helpers_that_deepcopy_refuses():
    def build():
        net = Tapped(HOOKS["helper"])
        net.store.lock, net.library = threading.Lock(), torch
        with torch.enable_grad():
            net.store.outputs["last"] = net.tail[0](torch.ones(16, 1, 1))
        return net

    check(build, "fuse")


def test_timms_features_from_hooks():
    with torch.device("meta"):
        model = timm.create_model("xception41", features_only=True, out_indices=(0, 1))
    # The features come from the first two blocks.
    for name in [name for name in model if name.startswith(("blocks_", "head"))][2:]:
        del model[name]
    for layer in model.to_empty(device="cpu").modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    x = torch.randn(1, 3, 16, 16)
    expected = with_statistics(model)(x)
    assert len(expected) == 2
    assert_same(torchconv.fuse(model)(x), expected, 1e-4)
    converted = torchconv.quantized.convert(model, [x], exclude="blocks_*")
    pairs = zip(converted(x), expected, strict=True)
    assert all(0 < error(*pair) < 0.1 for pair in pairs)


@dataclasses.dataclass(slots=True)
class Slotted:
    factor: float = 1.0


class Block(nn.Module):
    shared_factor = 1.0

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(16, 16, 1, bias=False), nn.BatchNorm2d(16)
        self.register_buffer("gain", torch.ones(16, 1, 1))
        self.register_buffer("offset", None)
        self.gamma = nn.Parameter(torch.ones(16, 1, 1))
        self.number, self.numbers, self.table = 1.0, [1.0], {"inner": [1.0]}
        self.helper, self.slotted = types.SimpleNamespace(factor=1.0), Slotted()
        self.array, self.child = np.ones(1), nn.Identity()
        self.child.factor = 1.0
        self.settings = collections.UserDict(layers=collections.ChainMap({"factor": 1.0}))

    def forward(self, x):
        factor = self.number * self.numbers[-1] * self.table["inner"][0] * self.helper.factor
        factor = factor * self.slotted.factor * float(self.array[0]) * self.child.factor
        factor = factor * self.shared_factor * SETTINGS["factor"] * LEVEL
        factor = factor * self.settings["layers"]["factor"]
        extra = vars(self.helper).get("extra", 0)
        y = self.norm(self.conv(x)) * self.gain * self.gamma * factor + extra
        return y if self.offset is None else y + self.offset


class Parent(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.block, self.tail, self.change = Block(), stage(), change
        self.last = nn.Conv2d(16, 16, 1)
        self.alias = self.block.gain.view(-1)

    def forward(self, x):
        self.change(self, 1 + float(x.std()))
        return self.tail(self.last(self.block(x)))


def rebinds_a_buffer(net, value):
    net.block.gain = torch.full((16, 1, 1), value)


def rebinds_a_parameter(net, value):
    net.block.gamma = nn.Parameter(torch.full((16, 1, 1), value))


def rebinds_data(net, value):
    net.block.conv.weight.data = net.block.conv.weight.data.flip(0)


def writes_through_data(net, value):
    net.block.gamma.data.fill_(value)


def writes_to_every_parameter(net, value):
    for parameter in net.parameters():
        parameter.data.neg_()


def writes_an_item(net, value):
    net.block.norm.running_mean[:8] = value


def rebinds_data_to_a_view(net, value):
    net.block.gamma.data = torch.tensor(value).expand(16, 1, 1)


def gives_a_bias(net, value):
    net.block.conv.bias = nn.Parameter(torch.full((16,), value))


def sets_a_global(net, value):
    global LEVEL
    LEVEL = value


def sets(path):
    def change(net, value):
        owner, _, name = f"block.{path}".rpartition(".")
        setattr(operator.attrgetter(owner)(net), name, value)

    return change


CHANGES = {
    f.__name__: f
    for f in (
        rebinds_a_buffer,
        rebinds_a_parameter,
        rebinds_data,
        rebinds_data_to_a_view,
        writes_through_data,
        writes_an_item,
        gives_a_bias,
        sets_a_global,
    )
} | {
    "buffer_in_place": lambda net, value: net.block.gain.mul_(value),
    "weight_in_place": lambda net, value: net.block.conv.weight.mul_(-1.5),
    "bias_in_place": lambda net, value: net.last.bias.add_(value),
    "view_in_place": lambda net, value: net.alias.fill_(value),
    "absent_buffer": lambda net, value: setattr(net.block, "offset", torch.tensor(value)),
    "list": lambda net, value: net.block.numbers.append(value),
    "nested": lambda net, value: net.block.table["inner"].insert(0, value),
    "array": lambda net, value: net.block.array.fill(value),
    "mapping": lambda net, value: net.block.settings["layers"].update(factor=value),
    "initialiser": lambda net, value: nn.init.constant_(net.block.norm.weight, value),
    "class": lambda net, value: setattr(Block, "shared_factor", value),
    "global_container": lambda net, value: SETTINGS.update(factor=value),
    "norm_eps": sets("norm.eps"),
    **{path: sets(path) for path in ("number", "helper.factor", "helper.extra")},
    **{path: sets(path) for path in ("slotted.factor", "child.factor")},
}


@pytest.fixture(autouse=True)
def shared_state(monkeypatch):
    monkeypatch.setattr(Block, "shared_factor", 1.0)
    monkeypatch.setitem(SETTINGS, "factor", 1.0)
    monkeypatch.setitem(globals(), "LEVEL", 1.0)


@pytest.mark.parametrize("kind", ["fuse", "quantize"])
@pytest.mark.parametrize("name", CHANGES)
def test_state_that_a_parent_changes(name, kind):
    check(lambda: Parent(CHANGES[name]), kind)


@pytest.mark.parametrize("kind", ["fuse", "quantize"])
@pytest.mark.parametrize(
    "change", [writes_to_every_parameter, lambda net, _: torch._foreach_neg_([*net.parameters()])]
)
def test_a_parent_that_changes_every_parameter(change, kind):
    (model, twin), batches = twins(lambda: Parent(change)), inputs()
    made = torchconv.fuse(model) if kind == "fuse" else quantize(model, batches)
    for x in batches:
        assert_same(made(x), twin(x))


@pytest.mark.parametrize("name", ["list", "helper.factor", "sets_a_global", "buffer_in_place"])
def test_state_that_a_parent_changes_in_a_copy_of_the_copy(name):
    check(lambda: Parent(CHANGES[name]), "fuse", lambda fused: copy.deepcopy(fused).float())


@pytest.mark.filterwarnings("error:.*runs unfused")
@pytest.mark.parametrize("duplicate", [lambda model: model, pickled])
def test_state_that_nothing_changes_is_folded(duplicate):
    model, x = with_statistics(Block()), inputs()[0]
    fused = duplicate(torchconv.fuse(model))
    fused.helper.unread = 1
    with Operators() as ran:
        result = fused(x)
    assert_same(result, model(x))
    assert ran.names == ["run_pass", "clone"]


@pytest.mark.filterwarnings("error:.*runs unfused")
def test_a_scripts_variables_that_share_names_with_attributes_are_not_state(monkeypatch):
    model, x = with_statistics(Block()), inputs()[0]
    monkeypatch.setitem(globals(), "gain", 1.0)
    monkeypatch.setitem(globals(), "numbers", results := [])
    fused = torchconv.fuse(model)
    monkeypatch.setitem(globals(), "gain", 2.0)
    results.append(fused(x))
    assert_same(fused(x), model(x))


def writes_by_a_computed_name(net, value):
    operator.methodcaller("mul" + "_"[: bool(value)], value)(next(net.block.buffers()))


def test_a_change_that_the_code_does_not_show():
    check(lambda: Parent(writes_by_a_computed_name), "fuse")
    model = with_statistics(Parent(writes_by_a_computed_name))
    with pytest.raises(RuntimeError, match=r"changed `gain` in block.*`exclude`"):
        quantize(model, inputs())


@pytest.mark.parametrize("name", ["rebinds_a_buffer", "number", "list", "writes_through_data"])
def test_a_hook_that_changes_a_later_layer_of_a_sequence(name):
    def build():
        net = nn.Sequential()
        net.first, net.block, net.tail = nn.Conv2d(16, 16, 1), Block(), stage()
        change = CHANGES[name]
        net.first.register_forward_hook(lambda *call: change(net, 1 + float(call[2].std())))
        return net

    check(build, "fuse")


def appends_through_an_alias(net):
    steps = net.helper.steps
    steps.append(0)
    return len(steps)


def adds_to_a_set(net):
    net.helper.kinds.add(len(net.helper.kinds))
    return len(net.helper.kinds)


def fills_an_array(net):
    net.array.fill(net.array[0] + 1)
    return int(net.array[0])


def adds_to_a_buffer(net):
    return net.total.add_(1)


class Stateful(nn.Module):
    def __init__(self, advance):
        super().__init__()
        self.conv, self.tail, self.advance = nn.Conv2d(16, 16, 1), stage(), advance
        self.helper, self.array = types.SimpleNamespace(steps=[], kinds=set()), np.zeros(1)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.tail(self.conv(x) * self.advance(self))


@pytest.mark.parametrize("kind", ["fuse", "quantize"])
@pytest.mark.parametrize(
    "advance", [appends_through_an_alias, adds_to_a_set, fills_an_array, adds_to_a_buffer]
)
def test_state_that_a_module_changes_itself(advance, kind):
    check(lambda: Stateful(advance), kind)


class Counter:
    count = 0

    def step(self):
        self.count += 1


class Stepping(nn.Module):
    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def forward(self, x):
        if x.numel():
            self.counter.step()
        return x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.counter, self.conv, self.tail = Counter(), nn.Conv2d(16, 16, 1), stage()
        self.stepping = Stepping(self.counter)

    def forward(self, x):
        return self.tail(self.conv(self.stepping(x)) * (-1) ** self.counter.count)


@pytest.mark.parametrize("kind", ["fuse", "quantize"])
def test_a_child_that_changes_a_helper_which_its_parent_reads(kind):
    check(Counting, kind)


@pytest.mark.parametrize("kind", ["fuse", "quantize"])
def test_a_parent_that_changes_the_parts_of_a_normalised_weight(kind):
    def build():
        net = Parent(lambda net, value: net.block.conv.weight_g.fill_(value))
        nn.utils.weight_norm(net.block.conv)
        return net

    check(build, kind)


LOCAL, VARIABLE = threading.local(), contextvars.ContextVar("factor", default=1.0)
LOCAL.factor = 1.0


class Setting(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.inner, self.tail = Stateful(read), stage()

    def forward(self, x):
        VARIABLE.set(float(x.std()))
        LOCAL.factor = float(x.std())
        return self.tail(self.inner(x))


@pytest.mark.parametrize("read", [lambda _: LOCAL.factor, lambda _: VARIABLE.get()])
def test_state_that_each_thread_has_to_itself(read):
    check(lambda: Setting(read), "fuse")


class Picking(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.tail = stage(), stage()

    def forward(self, x):
        for layer in self.head if x.numel() else ():
            x = -layer(x) if isinstance(layer, nn.BatchNorm2d) else layer(x)
        return self.tail(x)


class Adapting(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.tail = stage(), stage()

    def forward(self, x):
        self.head[1].train()
        y = self.head(x)
        self.head[1].eval()
        return self.tail(y + self.head(x))


@pytest.mark.parametrize("build", [Picking, Adapting])
def test_a_parent_that_treats_its_norms_apart(build):
    check(build, "fuse")


def test_calibration_leaves_no_state_in_helpers_or_parameters():
    def change(net, value):
        net.block.slotted.factor += 1
        net.block.table["inner"].append(value)
        net.block.array += 1
        net.block.gamma.add_(1)

    block = quantize(with_statistics(Parent(change)), inputs()).block
    assert (block.slotted.factor, block.table, block.array) == (1, {"inner": [1]}, 1)
    assert block.gamma.eq(1).all()


class Collecting(nn.Module):
    """As transformers' models do for their hidden states."""

    def __init__(self):
        super().__init__()
        self.head, self.tail, self.states = stage(), stage(), []

    def keep(self, module, args, output):
        self.states.append(output)

    def forward(self, x):
        if not getattr(self, "has_hooks", False):
            self.head.register_forward_hook(self.keep)
            self.has_hooks = True
        y = self.head(x)
        return self.tail(y + sum(self.states.pop() for _ in range(len(self.states))))


class Briefly(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.tail = stage(), stage()

    def forward(self, x):
        handle = self.head.register_forward_hook(lambda *call: 2 * call[2])
        y = self.head(x)
        handle.remove()
        return self.tail(y)


@pytest.mark.parametrize("kind", ["fuse", "quantize"])
@pytest.mark.parametrize("build", [Collecting, Briefly])
def test_a_hook_that_forward_registers_is_there_only_once(build, kind):
    check(build, kind)
