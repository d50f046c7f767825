"""Saving and loading."""

import copy
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import torchconv
from tests.model.checks import assert_same, pickled
from tests.model.quantization.nets import FLOAT8, INT8, Net, images, reasons, traffic
from torchconv import tuning
from torchconv.model.quantization import steps
from torchconv.quantized import convert, decisions
from torchconv.quantized.ops import QuantizedSite

SAMPLE = Path(__file__).parents[2] / "data" / "quantized_1.pt"

pytestmark = pytest.mark.usefixtures("no_grad")


def load_and_run(path):
    state, x = torch.load(path)
    model = convert(Net(), None, search="heuristic")
    model.load_state_dict(state)
    return model(x).tolist(), decisions(model)


def test_a_fresh_process_gets_the_same_decisions_and_results(tmp_path, in_fresh_processes):
    model, x = Net(), images()
    # The stem has to keep its own weight, which one with random weights would not.
    model[1].weight[0] = 0
    errors = sorted(layer.error for layer in decisions(convert(model, [x], FLOAT8))[1:])
    converted = convert(model, [x], FLOAT8, max_error=errors[-2], search="heuristic")
    assert len(reasons(converted)) == 2 and "0.weight" in converted.state_dict()
    torch.save((converted.state_dict(), x), tmp_path / "saved.pt")
    (found,) = in_fresh_processes(functools.partial(load_and_run, tmp_path / "saved.pt"))
    assert found == (converted(x).tolist(), decisions(converted))


@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_the_first_version_still_loads(dtype):
    sample, model = torch.load(SAMPLE), convert(Net(), None)
    model.load_state_dict(sample[dtype]["state_dict"])
    assert list(reasons(model)) == ["0"]
    # The stem's sums may differ in their last bit, and then round the other way.
    assert_same(model(sample["input"]), sample[dtype]["result"], 0.01)


def test_copies_and_other_ways_to_load(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    x = images()
    converted = convert(Net(), [x], search="heuristic")
    safetensors.save_file(converted.state_dict(), tmp_path / "saved")
    state = safetensors.load_file(tmp_path / "saved")
    with torch.device("meta"):
        empty = convert(Net().half(), None, search="heuristic")
    empty.load_state_dict(state, assign=True)
    other = convert(Net(), [x], FLOAT8, only_if_faster=False, search="heuristic")
    other(x)
    nn.ModuleList([other]).load_state_dict({f"0.{key}": value for key, value in state.items()})
    for model in (empty, other, pickled(converted), copy.deepcopy(converted)):
        assert_same(model(x), converted(x), 0)
        assert torch.equal(model[4].a.weight, converted[4].a.weight)
        assert decisions(model) == decisions(converted)


def test_loading_one_block_changes_what_its_neighbours_give_it():
    model, x = Net(), images()
    converted = convert(model, [x])
    converted[4].load_state_dict(convert(model, None)[4].state_dict())
    with traffic() as found:
        converted(x)
    assert found == ["pool 32", "8>8", "8>8", "8+8>32"]


@pytest.mark.parametrize("name", ["qdata", "scale", "shift", "input_scale"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_warm_model_follows_its_tensors(name, in_place):
    warm = convert(Net(), [x := images()])
    cold, before = copy.deepcopy(warm), warm(x)
    for module in (*warm.modules(), *cold.modules()):
        if (tensor := module._buffers.get(name)) is not None:
            changed = tensor // 2 if name == "qdata" else tensor * 1.5
            setattr(module, name, tensor.copy_(changed) if in_place else changed)
    assert not torch.equal(cold(x), before)
    for model in (copy.deepcopy(warm), pickled(warm), warm):
        assert torch.equal(model(x), cold(x))


def test_a_warm_layer_between_8_bit_ones_skips_its_checks(device, monkeypatch):
    converted = convert(Net().to(device), [x := images(device=device)], only_if_faster=False)
    batches, checked, run = (x, x[:2], x[..., :30]), [], steps.Layer.run
    first = [converted(batch) for batch in batches]
    monkeypatch.setattr(steps.Layer, "run", lambda *a: checked.append(a[0]) or run(*a))
    for batch, expected in [*zip(batches, first, strict=True)] * 3:
        assert torch.equal(converted(batch), expected)
    assert len({*checked}) == 2  # the first layer and the last


def test_a_warm_model_follows_options_and_tuning_files(tmp_path):
    converted = convert(Net(), [x := images()])
    converted(x)
    with torchconv.options(layout="nchw"), torchconv.record() as calls:
        converted(x)
    assert {call.layout for call in calls} == {"nchw"}

    torchconv.save_tuning(tmp_path / "tuning.json")
    torchconv.load_tuning(tmp_path / "tuning.json")
    with mock.patch.object(tuning, "start", wraps=tuning.start) as start:
        converted(x)
    assert start.call_count == 6


def test_a_functional_call_neither_uses_nor_leaves_anything():
    x = images()
    converted, other = convert(Net(), [x]), convert(Net(), [x])
    expected = copy.deepcopy(converted)(x)
    for _ in range(2):
        result = torch.func.functional_call(converted, dict(other.named_buffers()), x)
        assert torch.equal(result, other(x))
        assert torch.equal(converted(x), expected)


def test_a_move_to_where_it_is_frees_nothing_that_a_cuda_graph_would_read(monkeypatch, in_python):
    converted, scales, run = convert(Net(), [x := images()]), [], QuantizedSite.run
    monkeypatch.setattr(QuantizedSite, "run", lambda *a: scales.append(a[1].scale) or run(*a))
    converted(x)
    converted.to("cpu", torch.float32)(x)
    assert len(scales) == 10
    assert [*map(id, scales[:5])] == [*map(id, scales[5:])]


def test_loading_in_and_out_of_inference_mode():
    x, model = images(), convert(Net(), None)
    for inference in (True, True, False):
        saved = convert(Net(), [x])
        with torch.inference_mode(inference):
            model.load_state_dict(saved.state_dict())
        assert torch.equal(model(x), saved(x))


def test_a_quantized_layer_takes_a_byte_a_weight():
    layer = nn.Conv2d(64, 64, 3)
    state = convert(layer, [torch.randn(1, 64, 4, 4)]).state_dict()
    assert sum(tensor.nbytes for tensor in state.values()) < 1.05 * layer.weight.numel()


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("qdata", lambda _: None, "lacks `qdata`"),
        ("qdata", lambda t: t[1:], r"`qdata` of shape \(15, 16, 1, 1\)"),
        ("scale", torch.Tensor.half, "`scale` in torch.float16"),
        ("_extra_state", lambda _: None, "Missing key.*4.a.quantized._extra_state"),
        ("_extra_state", (b'"version": 1', b'"version": 2'), "later version"),
        ("_extra_state", (b'folded": 1', b'folded": 0'), "0 layers folded into it"),
        ("surplus", lambda _: torch.ones(1), "Unexpected key.*surplus"),
    ],
)
def test_a_state_dict_that_does_not_fit(key, change, message):
    state, key = torch.load(SAMPLE)["int8"]["state_dict"], f"4.a.quantized.{key}"
    old = state.pop(key, None)
    if isinstance(change, tuple):
        state[key] = torch.tensor(list(bytes(old.tolist()).replace(*change)), dtype=torch.uint8)
    elif (new := change(old)) is not None:
        state[key] = new
    with pytest.raises(RuntimeError, match=message):
        convert(Net(), None).load_state_dict(state)


def test_a_layer_that_refuses_a_state_dict_keeps_its_own_weight():
    model = Net()
    model[1].weight[0] = 0
    converted, state = convert(model, [images()]), convert(Net(), None).state_dict()
    del state["0.quantized.weight"]
    with pytest.raises(RuntimeError, match="lacks `weight`"):
        converted.load_state_dict(state)
    assert torch.equal(converted[0].weight, model[0].weight)


@pytest.mark.gpu
def test_calibrated_on_a_cpu_and_run_on_a_gpu():
    x = images()
    converted = convert(Net(), [x], INT8, search="heuristic")
    expected, loaded = converted(x).half(), convert(Net().cuda().half(), None, search="heuristic")
    loaded.load_state_dict(converted.state_dict())
    result = loaded(x.cuda().half())
    assert_same(result.cpu(), expected, 0.03)
    assert torch.equal(converted.cuda().half()(x.cuda().half()), result)
