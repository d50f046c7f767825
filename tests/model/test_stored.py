"""What earlier versions saved still opens, and gives their outputs."""

import functools
import io
import pickletools
import zipfile
import zlib
from pathlib import Path

import pytest
import torch

import torchconv
from tests.data.stored_models import CAPTURING_SAMPLES, SAMPLES, EveryKind
from tests.model.capture.nets import graphs
from tests.model.checks import Operators, assert_same, pickled, with_statistics
from tests.model.quantization.nets import images
from tests.model.quantization.test_capturing import resnet
from tests.model.test_rehearsing import Block

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused", "ignore::FutureWarning")


@functools.cache
def samples():
    folder = Path(__file__).parents[1] / "data"
    return torch.load(folder / "release_0_1_0.pt") | torch.load(folder / "captures_1.pt")


def opened(name, part):
    saved = zlib.decompress(samples()[name][part].numpy().tobytes())
    return torch.load(io.BytesIO(saved), weights_only=part == "state_dict")


@torch.no_grad()
def check(name, model):
    x, expected = samples()[name]["input"], samples()[name]["output"]
    with torchconv.record() as calls:
        result = model(x)
    has_8_bits = name.endswith("8") and not name.startswith("reverted")
    # Before an 8-bit layer, a sum that differs in its last bit can round the other way.
    tolerance = 0.01 if has_8_bits else max(1e-5, 2 * torch.finfo(x.dtype).eps)
    assert_same(result, expected, tolerance)
    assert bool(calls) != name.startswith("reverted")
    assert any("8" in call.precision for call in calls) == has_8_bits


@pytest.mark.parametrize("name", SAMPLES | CAPTURING_SAMPLES)
def test_a_pickled_model(name):
    model = opened(name, "model")
    check(name, model)
    check(name, pickled(model))


@pytest.mark.parametrize("name", SAMPLES | CAPTURING_SAMPLES)
def test_a_state_dict(name):
    build, make = (SAMPLES | CAPTURING_SAMPLES)[name]
    model = make(build().eval())
    model.load_state_dict(opened(name, "state_dict"))
    check(name, model)


@pytest.mark.parametrize("name", ["fused", "fused_with_a_small_scale", "int8"])
def test_a_pickled_copy_is_still_fused_and_takes_its_own_state_dict(name):
    model = opened(name, "model")
    model.load_state_dict(opened(name, "state_dict"))
    check(name, model)
    with Operators() as ran:
        model(samples()[name]["input"])
    assert not any("batch_norm" in operator for operator in ran.names)


@pytest.mark.parametrize("name", ["fused", "fused_subclasses", "fused_float16"])
def test_a_pickled_copy_reverts_and_fuses_again(name):
    check(name, torchconv.fuse(opened(name, "model")))
    reverted = torchconv.revert(opened(name, "model"))
    assert list(reverted.state_dict()) == list(SAMPLES[name][0]().state_dict())


@pytest.mark.parametrize("name", ["capturing", "capturing_with_cuda_graphs"])
def test_a_pickled_copy_still_captures_and_takes_its_own_state_dict(name):
    model = opened(name, "model")
    for _ in range(2):
        check(name, model)
        assert len(graphs(model)) == 1 and "not captured" not in repr(model)
        assert (model._captures.replayer is not None) == name.endswith("cuda_graphs")
        model.load_state_dict(opened(name, "state_dict"))


def names_in(saved):
    """Those of ours that a pickled model needs."""
    archive = zipfile.ZipFile(io.BytesIO(saved))
    steps = pickletools.genops(archive.read(next(n for n in archive.namelist() if "data.pkl" in n)))
    names = (name.replace(" ", ":") for step, name, _ in steps if step.name == "GLOBAL")
    return {name for name in names if name.startswith("torchconv.")}


@torch.no_grad()
def test_a_new_pickle_names_only_what_is_kept():
    """Each name has to stay importable in every later release."""
    kept = {f"torchconv.model.quantization.capturing:Quantized{x}" for x in ("Region", "Captures")}
    kept |= {"torchconv.frontend.norm_layers:InstanceNorm"}
    for sample in samples().values():
        kept |= names_in(zlib.decompress(sample["model"].numpy().tobytes()))
    fused, x = torchconv.fuse(with_statistics(Block())), images()
    fused(torch.randn(2, 8, 6, 5))
    (quantized := torchconv.quantized.convert(resnet(), [x]))(x)
    for model in (fused, quantized):
        torch.save(model, buffer := io.BytesIO())
        assert set() < names_in(buffer.getvalue()) <= kept


def test_layers_that_were_pickled_before_their_first_call():
    model, plain, x = opened("lazy", "model"), EveryKind(), torch.randn(2, 4, 6, 6)
    with torchconv.record() as calls:
        result = model(x)
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(result, plain(x))
    assert len(calls) == 6
