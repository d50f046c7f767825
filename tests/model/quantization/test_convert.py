import copy
import math
from collections import UserDict
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv
from tests.model.checks import assert_same, with_statistics
from tests.model.quantization.nets import BOUNDS, FLOAT8, INT8, Net, error, images, reasons, traffic
from torchconv import tuning
from torchconv.model.quantization import calibration, speed
from torchconv.quantized import convert, decisions
from torchconv.quantized.ops import QuantizedSite
from torchconv.reports import floor

pytestmark = [
    pytest.mark.usefixtures("no_tf32", "no_grad"),
    pytest.mark.filterwarnings("error:.*runs unfused"),
]


class Lambda(nn.Module):
    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        with_statistics(self)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs=16, outputs=16, size=3, **keywords):
    return nn.Conv2d(inputs, outputs, size, **{"padding": size // 2} | keywords)


def check(model, x, expected, dtype=INT8, only_if_faster=False, **options):
    """It takes the expected `traffic`, and the result is the model's but for rounding."""
    converted = convert(model, [x], dtype, only_if_faster=only_if_faster, **options)
    with traffic() as found:
        result = converted(x.clone())
    assert found == expected.split(", ")
    assert 0 < error(result, model(x.clone())) < BOUNDS[dtype]
    assert_same(result, model(x.clone()), tolerance=1)
    return converted


@pytest.mark.parametrize("dtype", [INT8, FLOAT8])
def test_layers_pass_8_bits_through_residuals_and_pools(device, dtype):
    real = torch.float16 if device.type == "cuda" else torch.float32
    model, x = Net().to(device, real), images(device=device, dtype=real)
    bits = 8 * real.itemsize
    expected = f"pool {bits}, 8>8, 8+8>8, pool 8, 8>8, 8>8, 8+8>{bits}"
    converted = check(model, x, expected, dtype, only_if_faster=True, search="heuristic")
    with torchconv.record() as calls:
        converted(x)
    assert [call.precision for call in calls] == [str(t)[6:] for t in (real, *[dtype] * 5)]
    assert not x.is_cuda or "reference" not in {call.backend for call in calls}


def test_the_result_is_what_the_saved_tensors_say():
    model = with_statistics(nn.Sequential(conv(), nn.BatchNorm2d(16), nn.SiLU(), conv(16, 24)))
    x = torch.randn(2, 16, 8, 8) * torch.logspace(-2, 0, 16).view(-1, 1, 1)
    converted = convert(model, [x[:1], x[1:]])
    saved = {k: v.view(-1, 1, 1) if v.dim() == 1 else v for k, v in converted.state_dict().items()}
    ranges = x.abs().amax((0, 2, 3))
    wanted = (ranges.clamp(min=ranges.max() / 8) * ranges.max()).sqrt() / 127
    torch.testing.assert_close(saved["0.quantized.input_scale"].flatten(), wanted)

    def layer(x, name):
        qdata, scale, shift, input_scale = (
            saved[f"{name}.quantized.{key}"] for key in ("qdata", "scale", "shift", "input_scale")
        )
        assert qdata.abs().amax((1, 2, 3)).eq(127).all()
        return F.conv2d((x / input_scale).round(), qdata.float(), padding=1) * scale + shift

    assert_same(converted(x), layer(F.silu(layer(x, 0)), 3))


def test_rounding_the_weight_leaves_the_means_where_they_were():
    layer, x = conv(groups=2, padding=0), torch.rand(3, 16, 1, 1).expand(-1, -1, 3, 3)
    weights = convert(layer, [x[:1], x[1:]], FLOAT8, only_if_faster=False).quantized
    result = F.conv2d(x, weights.dequantized(weights.scale), weights.shift, groups=2)
    assert_same(result.mean(0), layer(x).mean(0))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        # Something else reads it, so it stays as it is.
        (lambda m, x: m.b(y := m.a(x)) * y, "quantize 32, 8>32, quantize 32, 8>32"),
        (lambda m, x: m.b(y := m.a(x)).relu() + y[0], "quantize 32, 8>32, quantize 32, 8>32"),
        (lambda m, x: m.a(x) * m.b(x), "quantize 32, 8>32, 8>32"),
        # It changes between its readers.
        (lambda m, x: m.a(x) * m.b(x.relu_()), "quantize 32, 8>32, quantize 32, 8>32"),
        (lambda m, x: m.a(x) * (x.mul_(2), m.b(x))[1], "quantize 32, 8>32, quantize 32, 8>32"),
        (lambda m, x: x + m.b(F.gelu(m.a(x))), "quantize 32, 8>8, 8+32>32"),
        (lambda m, x: m.b(F.leaky_relu(m.a(x) + x)), "quantize 32, 8+32>8, 8>32"),
        (lambda m, x: m.a(m.a(x).relu()), "quantize 32, 8>8, 8>32"),
        # These residuals are not for an epilogue.
        (lambda m, x: m.a(x) + x.mean((2, 3), True), "quantize 32, 8>32"),
        (lambda m, x: m.a(x) + x.size(1) / 100, "quantize 32, 8>32"),
        (lambda m, x: m.a(x) + x.double(), "quantize 32, 8>32"),
        (
            lambda m, x: (y := m.a(x[:1]), m.b(x) + y + 0, None)[1],
            "quantize 32, 8>32, quantize 32, 8>32",
        ),
        (
            lambda m, x: m.b(F.max_pool2d(m.a(x), (2, 3), None, 1, ceil_mode=True)),
            "quantize 32, 8>8, pool 8, 8>32",
        ),
        (
            lambda m, x: m.b(F.max_pool2d(m.a(x), 2, return_indices=True)[0]),
            "quantize 32, 8>32, quantize 32, 8>32",
        ),
        (lambda m, x: F.max_pool2d(m.a(x), 2).view(2, -1), "quantize 32, 8>32"),
        (lambda m, x: m.b(m.a(x[0]).relu()), "quantize 32, 8>8, 8>32"),
        (lambda m, x: m.b(F.pad(m.a(x), (1, 1))), "quantize 32, 8>32, quantize 32, 8>32"),
        (lambda m, x: m.a(x.to(m.a.weight.dtype)) / m.a.weight.size(2), "quantize 32, 8>32"),
        # Not traced, so that each layer is on its own.
        (lambda m, x: m.b(m.a(x)) if x.sum() else x, "quantize 32, 8>32, quantize 32, 8>32"),
    ],
)
def test_what_crosses_in_8_bits(function, expected):
    check(Lambda(function, a=conv(), b=conv()), torch.randn(2, 16, 9, 9), expected)


def test_an_8_bit_residual_that_broadcasts_only_after_calibration():
    def function(m, x):
        y = m.a(x[:1])
        return m.c(y) * (m.b(x) + y).relu()

    model, x = Lambda(function, a=conv(), b=conv(), c=conv()), torch.randn(2, 16, 9, 9)
    converted = convert(model, [x[:1], x[1:]])
    with traffic() as found:
        assert error(converted(x), model(x)) < BOUNDS[INT8]
    assert found == ["quantize 32", "8>8", "8>32", "quantize 32", "8>32"]


def test_a_residual_is_not_rounded_to_the_range_that_a_pool_leaves():
    def function(m, x):
        y, z = m.a(x), m.c(x)
        return m.b(F.max_pool2d(y, 3, 1, 1)) * (z + y)

    expected = "quantize 32, 8>32, pool 32, 8>32, 8+32>32"
    check(Lambda(function, a=conv(), b=conv(), c=conv()), torch.randn(2, 16, 9, 9), expected)


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (lambda: conv(groups=4), (2, 16, 6, 6), "quantize 32, 8>32"),
        (lambda: conv(16, 32, groups=16), (2, 16, 6, 6), "quantize 32, 8>32"),
        (lambda: conv(size=2, padding="same"), (2, 16, 6, 6), "quantize 32, 8>32"),
        (lambda: conv(padding_mode="reflect"), (2, 16, 6, 6), "quantize 32, 8>32"),
        (lambda: torchconv.Conv2d(16, 8, 1, activation="relu6"), (16, 6, 6), "quantize 32, 8>32"),
        (
            lambda: nn.Sequential(nn.Conv1d(5, 7, 3), nn.BatchNorm1d(7), nn.Conv1d(7, 9, 3, 2)),
            (2, 5, 30),
            "quantize 32, 8>8, 8>32",
        ),
        (
            lambda: nn.Sequential(nn.Conv3d(4, 8, 2), nn.MaxPool3d(2), nn.Conv3d(8, 8, 1)),
            (2, 4, 5, 5, 5),
            "quantize 32, 8>8, pool 8, 8>32",
        ),
        (  # The pool runs along the channels too.
            lambda: nn.Sequential(nn.Conv1d(5, 8, 3), nn.MaxPool2d(3, 1, 1), nn.Conv1d(8, 8, 3)),
            (2, 5, 30),
            "quantize 32, 8>32, quantize 32, 8>32",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_kinds_of_layer(model, shape, expected):
    x = torch.randn(shape)
    check(with_statistics(model()), x * torch.rand(*shape[:2], *[1] * (x.dim() - 2)), expected)


def test_batch_norms_that_negate_and_silence():
    model, x = with_statistics(nn.Sequential(conv(), nn.BatchNorm2d(16))), torch.randn(2, 16, 8, 8)
    model[1].weight[:4] *= torch.tensor([-1, 0, 1e-9, -1e-3])
    converted = check(model, x, "quantize 32, 8>32")
    assert error(converted[0](x), model[0](x)) < BOUNDS[INT8]
    assert torch.equal(convert(model, [x], max_error=0)[0](x), model[0](x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("masks", [False, True])
def test_a_small_change_that_forward_makes_to_the_weight_is_kept(dtype, masks):
    class Changing(nn.Conv2d):
        def forward(self, x):
            weight = self.weight
            return F.conv2d(x, weight * self.mask if masks else weight - weight.mean(1, True))

    model = Changing(1024, 16, 1).eval()
    # The change is within a few roundings of the largest weight, and adds up over a row.
    model.weight.fill_(4 * torch.finfo(dtype).eps)
    model.weight[:, :256], model.weight[:, 256:512] = 1, -1
    model.register_buffer("mask", (model.weight.abs() == 1).float())
    x = torch.rand(2, 1024, 3, 3).to(dtype)
    exact = model(x.float())
    converted = convert(model.to(dtype), [x], max_error=math.inf)
    assert not reasons(converted) and error(converted(x).float(), exact) < BOUNDS[INT8]


@pytest.mark.parametrize("bias", [False, True])
def test_layers_with_a_tied_weight_report_what_they_run_in(bias):
    model, x = nn.Sequential(conv(bias=bias), conv(bias=bias)).eval(), torch.randn(2, 16, 8, 8)
    model[1].weight = model[0].weight
    converted, loaded = convert(model, [x]), convert(model, None)
    loaded.load_state_dict(converted.state_dict())
    for one in (converted, loaded, copy.deepcopy(converted)):
        with torchconv.record() as calls:
            assert error(one(x), model(x)) < BOUNDS[INT8]
        assert [str(layer.dtype)[6:] for layer in decisions(one)] == [c.precision for c in calls]
        assert decisions(one)[0].reason == decisions(one)[1].reason
    assert len(reasons(torchconv.revert(converted))) == 2


@pytest.mark.parametrize("kind", [nn.Conv2d, torchconv.Conv2d])
def test_an_excluded_layer_is_not_quantized_for_others_that_read_its_weight(kind):
    model = Lambda(lambda m, x: F.conv2d(x, m.a.weight, m.a.bias), a=kind(16, 16, 3))
    converted = convert(model, [x := torch.randn(2, 16, 8, 8)], exclude="a")
    assert reasons(converted) == {"a": "it is excluded"}
    assert_same(converted(x), model(x))


def test_calibration_leaves_no_state_in_the_copy():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.frames, self.count = conv(), [], torch.zeros(())
            self.register_buffer("total", torch.zeros(2, 16, 8, 8))
            self.register_buffer("last", None)

        def forward(self, x):
            self.frames.append(y := self.conv(x))
            y = y + getattr(self, "previous", 0) + (0 if self.last is None else self.last)
            self.previous = self.last = x
            return y + self.total.add_(x) + sum(self.frames) + self.count.add_(1)

    model, x = nn.Sequential(conv(), Stream(), nn.BatchNorm2d(16)).eval(), torch.randn(2, 16, 8, 8)
    model[2].train()
    converted = convert(model, [x, -x, x])
    assert not reasons(converted)
    convert(model, None).load_state_dict(converted.state_dict())
    assert torch.equal(converted[2].running_mean, model[2].running_mean)
    for _ in range(2):
        assert error(converted(x), model(x)) < BOUNDS[INT8]


def test_profile_names_the_layers_and_poses_the_problems_of_a_call(monkeypatch):
    monkeypatch.setattr(floor, "floor", lambda *_: None)
    converted, posed = convert(Net(), [x := images()], search="heuristic"), []
    for name in ("start", "choose"):
        real = getattr(tuning, name)
        monkeypatch.setattr(tuning, name, lambda *a, real=real: posed.append(a[0]) or real(*a))
    converted(x)
    by_the_call = {problem for problem in posed if problem.quantized}
    rows = torchconv.profile(converted, x).rows
    assert sorted(row.name for row in rows) == sorted(one.name for one in decisions(converted))
    assert len(by_the_call) == 5 and {p for p in posed if p.quantized} == by_the_call


def test_a_layer_over_the_error_limit_is_kept():
    model, x = nn.Sequential(conv(), conv(size=1), conv()).eval(), torch.randn(2, 16, 8, 8)
    # It takes the small difference of two large channels.
    model[0].weight[1], model[0].bias[1] = model[0].weight[0] * 1.02, model[0].bias[0]
    model[1].weight.zero_()[:, :2] = torch.tensor([1.0, -1.0]).view(2, 1, 1)
    model[1].bias.zero_()
    converted = convert(model, [x])
    assert reasons(converted) == {"1": "its error is over 0.1"}
    with traffic() as found:
        converted(x)
    assert found == ["quantize 32", "8>32"] * 2
    assert not reasons(convert(model, [x], max_error=math.inf))
    alone = convert(model[1], [y := model[0](x)], max_error=math.inf)
    assert decisions(converted)[1].error == pytest.approx(error(alone(y), model[1](y)), rel=1e-3)


def test_every_kept_layer_says_why():
    def function(m, x):
        y = m.norm(m.shared(x)) + m.shared(x) + m.zero(x * 0) + m.back(x) + m.thin(x)
        return m.fine(y) + m.excluded(y) + F.conv2d(x, m.computed.weight * x.std(), padding=1)

    layers = {name: conv() for name in ("shared", "zero", "fine", "excluded", "computed", "unused")}
    layers |= {"back": nn.ConvTranspose2d(16, 16, 1), "thin": conv(groups=16)}
    model, x = Lambda(function, norm=nn.BatchNorm2d(16), **layers), torch.randn(2, 16, 8, 8)
    converted = convert(model, [x], exclude="excluded")
    unreached = "calibration did not reach it in a traced module"
    assert reasons(converted) == {
        "shared": "it runs with several weights, biases or batch norms",
        "zero": "its input was zero throughout calibration",
        "excluded": "it is excluded",
        "computed": unreached,
        "unused": unreached,
        "back": "it is transposed",
        "thin": "it has too few channels to gain (not timed)",
    }
    assert error(converted(x), model(x)) < BOUNDS[INT8]
    lines = [" ".join(line.split()) for line in str(decisions(converted)).splitlines()]
    assert {"back float32 it is transposed", "1 of 8 layers run in 8 bits."} <= set(lines)
    assert "Weights(int8, error 0.0" in repr(converted.fine)
    assert reasons(convert(conv().double(), [x.double()])) == {"": "8 bits cannot give float64"}
    wide = convert(nn.Conv1d(2**17, 1, 1), [torch.randn(1, 2**17, 1)])
    assert reasons(wide) == {"": "its sums could overflow int32"}


def test_a_transposed_layer_with_a_batch_norm_keeps_its_own_weight():
    model = with_statistics(nn.Sequential(nn.ConvTranspose2d(4, 6, 2), nn.BatchNorm2d(6)))
    x, loaded = torch.randn(2, 4, 5, 5), convert(nn.Sequential(*copy.deepcopy(model)), None)
    model[0].weight.mul_(2)
    loaded.load_state_dict(convert(model, [x]).state_dict())
    assert_same(loaded(x), model(x))
    assert torch.equal(loaded[0].weight, model[0].weight)


def test_inner_modules_are_quantized_too_and_hooks_get_real_values():
    model, x = Net(), images()
    converted, y = convert(model, [x]), nn.Sequential(*list(model)[:4])(x)
    with traffic() as found:
        assert error(converted[4](y), model[4](y)) < BOUNDS[INT8]
    assert found == ["quantize 32", "8>8", "8+32>32"]
    seen = []
    converted[4].a.register_forward_hook(lambda *call: seen.append(call[2]))
    with pytest.warns(UserWarning, match="runs unfused"):
        assert error(converted(x), model(x)) < BOUNDS[INT8]
    assert error(seen[0], model[4].a(y)) < BOUNDS[INT8]


def test_forms_of_batches_and_the_original_is_untouched():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = conv()

        def forward(self, x, y):
            return self.conv(x.mul_(2)) + y

    model, x, y = Two(), torch.randn(2, 16, 8, 8), torch.randn(2, 16, 8, 8)
    before = copy.deepcopy((model.state_dict(), x))
    forms = [(x, y)], iter([[x, y]]), [{"y": y, "x": x}]
    first, *others = (convert(model, batches).state_dict() for batches in forms)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    torch.testing.assert_close((model.state_dict(), x), before, rtol=0, atol=0)
    assert model.training and type(model.conv) is nn.Conv2d


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: ([x[:]],), lambda x: x[0]),
        (lambda x: UserDict(x=x), lambda x: x),
        (lambda x: SimpleNamespace(images=x), lambda x: x.images),
        (torch.Tensor.numpy, torch.from_numpy),
    ],
    ids=["tensor", "nested", "mapping", "object", "array"],
)
def test_a_loader_that_fills_the_same_memory_for_each_batch(wrap, unwrap):
    class Unwrapping(nn.Sequential):
        def forward(self, x):
            return self[0](unwrap(x)) if len(unwrap(x)) else x

    model, batches = Unwrapping(conv()).eval(), [size * torch.randn(2, 16, 8, 8) for size in (9, 1)]
    memory = torch.empty_like(batches[0])
    same = wrap(memory)
    streamed = convert(model, (same for x in batches if memory.copy_(x).numel()))
    listed = convert(model, [*map(wrap, batches)])
    assert not reasons(streamed)
    torch.testing.assert_close(streamed.state_dict(), listed.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("timed", [False, True])
def test_a_layer_that_8_bits_are_refused_for_is_kept(monkeypatch, timed):
    def refuse(site, inputs):
        if len(inputs.weight) == 24:
            raise torchconv.UnsupportedError("no plan\ntakes it")
        return run(site, inputs)

    run, x = QuantizedSite.run, torch.randn(2, 16, 8, 8)
    monkeypatch.setattr(QuantizedSite, "run", refuse)
    monkeypatch.setattr(calibration, "_may_be_refused", lambda weights: not timed)
    monkeypatch.setattr(speed, "_may_time", lambda layer: True)
    monkeypatch.setattr(speed, "seconds", lambda step, _: 1e-6 if step.weights.dtype else 1e-5)
    model = nn.Sequential(conv(), conv(16, 24), conv(24), conv()).eval()
    converted = convert(model, [x], only_if_faster=timed)
    assert reasons(converted) == {"1": "it cannot run in 8 bits: no plan takes it"}
    assert error(converted(x), model(x)) < BOUNDS[INT8]


@pytest.mark.gpu
def test_an_option_that_8_bits_cannot_meet():
    model, x = nn.Sequential(conv()).cuda().half().eval(), torch.randn(2, 16, 8, 8).cuda().half()
    with torchconv.options(precision="float16", search="heuristic"):
        converted = convert(model, [x])
        assert reasons(converted)["0"].startswith("it cannot run in 8 bits: ")
        assert error(converted(x), model(x)) < 2e-3


@pytest.mark.parametrize("timed", [False, True])
def test_an_option_that_a_layer_can_meet_only_in_8_bits(monkeypatch, timed):
    def refuse(problem, policy, *others, **keywords):
        if policy.algorithm == "winograd":
            raise torchconv.UnsupportedError("it does not take this shape")
        return start(problem, policy, *others, **keywords)

    start, x = tuning.start, torch.randn(2, 16, 8, 8)
    monkeypatch.setattr(tuning, "start", refuse)
    monkeypatch.setattr(speed, "_may_time", lambda layer: True)
    monkeypatch.setattr(speed, "seconds", lambda step, _: 1e-6 if step.weights.dtype else 1e-5)
    model, overrides = nn.Sequential(conv(), conv()).eval(), {"1": {"algorithm": "winograd"}}
    with pytest.raises(torchconv.UnsupportedError):
        torchconv.fuse(model, overrides=overrides)(x)
    converted = convert(model, [x], only_if_faster=timed, overrides=overrides)
    assert not reasons(converted) and decisions(converted)[1].float_us is None
    assert error(converted(x), model(x)) < BOUNDS[INT8]


@pytest.mark.parametrize("dtype", [INT8, FLOAT8])
def test_casts_and_autocast_leave_the_8_bit_tensors_alone(dtype):
    model, x = Net(), images()
    converted = convert(model, [x], dtype)
    with torch.autocast("cpu", torch.bfloat16):
        assert error(converted(x), model(x)) < BOUNDS[dtype]
    before = dict(converted[4].a.quantized.named_buffers())
    assert error(converted.bfloat16()(x.bfloat16()), model(x).bfloat16()) < BOUNDS[dtype]
    assert all(t is before[name] for name, t in converted[4].a.quantized.named_buffers())
    assert converted[4].a.weight.dtype == torch.bfloat16


def test_revert_gives_pytorchs_layers_with_the_rounded_weights():
    model, x = Net(), images()
    reverted = torchconv.revert(convert(model, [x]))
    assert [*map(type, reverted.modules())] == [*map(type, model.modules())]
    assert list(reverted.state_dict()) == list(model.state_dict())
    assert 0 < error(reverted(x), model(x)) < BOUNDS[INT8]


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"dtype": torch.float16}, ValueError, "must be torch.int8 or"),
        ({"max_error": math.nan}, ValueError, "0 or more"),
        ({"max_error": "1%"}, TypeError, "must be a number"),
        ({"calibration_batches": iter([])}, ValueError, "is empty"),
        ({"calibration_batches": torch.ones(2, 3, 34, 34)}, TypeError, r"such as \[images\]"),
        ({"calibration_batches": [torch.ones(2, 3, 34, 34) / 0]}, ValueError, "input of 0 held"),
        ({"calibration_batches": [[torch.ones(2, 3, 34, 34), 7]]}, TypeError, "are labels, leave"),
        ({"model": print}, TypeError, "must be a torch.nn.Module"),
    ],
)
def test_bad_arguments(arguments, kind, message):
    with pytest.raises(kind, match=message):
        convert(**{"model": Net(), "calibration_batches": [images()]} | arguments)


def test_bad_calls():
    converted = convert(conv(), [x := torch.randn(2, 16, 8, 8)])
    with pytest.raises(RuntimeError, match="16 channels, but was given shape"):
        converted(x[:, :1])
    with pytest.raises(RuntimeError, match="takes floating-point tensors"):
        converted(x.byte())
    with torch.enable_grad(), pytest.raises(RuntimeError, match="for inference only"):
        converted(x.requires_grad_())
    with pytest.raises(RuntimeError, match="for inference"):
        converted.train()


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", INT8), pytest.param("cuda", FLOAT8, marks=pytest.mark.gpu)]
)
def test_compiles_whole_and_follows_a_later_load(device, dtype):
    torch.compiler.reset()
    model = nn.Sequential(Net(), nn.GroupNorm(4, 32), conv(32), nn.Flatten()).eval().to(device)
    x = images(device=device)
    converted = convert(model, None, search="heuristic")
    compiled = torch.compile(converted, fullgraph=True, backend="aot_eager")
    converted[0].compile()  # Like `torch.compile`, it leaves a mark on the module.
    assert_same(compiled(x), model(x), 1e-4)
    converted.load_state_dict(convert(model, [x], dtype, search="heuristic").state_dict())
    for batch in [x] if x.is_cuda else [x, x[:3]]:
        with torchconv.record() as calls:
            result = compiled(batch)
        assert [call.precision for call in calls] == ["float32", *[str(dtype)[6:]] * 6]
        # The two do their arithmetic in another order, which can round a tie the other way.
        assert_same(result, converted(batch), 0.05 if x.is_cuda else 0.005)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_runs_in_8_bits_at_any_batch(strict):
    converted = convert(Net(), [x := images()], search="heuristic")
    shapes = torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(converted, (x,), dynamic_shapes=shapes, strict=strict).module()
    with torchconv.record() as calls:
        result = exported(x[:3])
    assert [call.precision for call in calls] == ["float32", *["int8"] * 5]
    assert_same(result, converted(x[:3]), 0.005)


@pytest.mark.gpu
def test_under_inductor_and_in_a_cuda_graph():
    torch.compiler.reset()
    x = images(device="cuda", dtype=torch.float16)
    converted = convert(nn.Sequential(*list(Net())[:5]).cuda().half(), [x], search="heuristic")
    expected = converted(x)
    with torchconv.record() as calls:
        assert error(torch.compile(converted, fullgraph=True)(x), expected) < 0.01
    assert sum(call.precision == "int8" for call in calls) == 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = converted(x)
    graph.replay()
    assert torch.equal(result, expected)


def decorated(method):
    def wrapper(self, *arguments, **keywords):
        return method(self, *arguments, **keywords)

    return wrapper


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = conv(3), nn.Sequential(conv(), nn.ReLU(), conv())

    def forward(self, x):
        return self.decode(self.encoder(x))

    @decorated
    def decode(self, z, gain=1):
        return {"sample": self.decoder(gain * z)}


def test_calibration_through_a_method():
    model, z = Autoencoder().eval(), torch.randn(2, 16, 8, 8)
    converted = convert(model.decode, [z, {"z": z, "gain": 2}], only_if_faster=False)
    found = {decision.name: decision.reason for decision in decisions(converted)}
    assert "did not reach it" in found.pop("encoder")
    assert list(found) == ["decoder.0", "decoder.2"] and not any(found.values())
    assert 0 < error(converted.decode(z)["sample"], model.decode(z)["sample"]) < BOUNDS[INT8]
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not function"):
        convert(lambda z: model.decode(z), [z])
