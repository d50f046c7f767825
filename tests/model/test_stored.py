"""What release 0.1.0 saved still opens, and gives that release's outputs."""

import functools
import io
import zlib
from pathlib import Path

import pytest
import torch

import torchconv
from tests.data.stored_models import SAMPLES, EveryKind
from tests.model.checks import Operators, assert_same, pickled

pytestmark = pytest.mark.filterwarnings("error:.*runs unfused", "ignore::FutureWarning")


@functools.cache
def samples():
    return torch.load(Path(__file__).parents[1] / "data" / "release_0_1_0.pt")


def opened(name, part):
    saved = zlib.decompress(samples()[name][part].numpy().tobytes())
    return torch.load(io.BytesIO(saved), weights_only=part == "state_dict")


@torch.no_grad()
def check(name, model):
    x, expected = samples()[name]["input"], samples()[name]["output"]
    with torchconv.record() as calls:
        result = model(x)
    # Before an 8-bit layer, a sum that differs in its last bit can round the other way.
    tolerance = 0.01 if name in ("int8", "float8") else max(1e-5, 2 * torch.finfo(x.dtype).eps)
    assert_same(result, expected, tolerance)
    assert bool(calls) != name.startswith("reverted")
    assert any("8" in call.precision for call in calls) == (name in ("int8", "float8"))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_pickled_model(name):
    model = opened(name, "model")
    check(name, model)
    check(name, pickled(model))


@pytest.mark.parametrize("name", SAMPLES)
def test_a_state_dict(name):
    build, make = SAMPLES[name]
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


def test_layers_that_were_pickled_before_their_first_call():
    model, plain, x = opened("lazy", "model"), EveryKind(), torch.randn(2, 4, 6, 6)
    with torchconv.record() as calls:
        result = model(x)
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(result, plain(x))
    assert len(calls) == 6
