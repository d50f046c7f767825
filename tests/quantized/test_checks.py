import math

import pytest
import torch

import torchconv
from tests.kernels.offline import TARGETS
from tests.quantized.reference import EVERYTHING, FLOAT8, INT8, assert_right, draw
from tests.reference import Case
from torchconv.jit import target
from torchconv.quantized import checks, conv

CASE = Case((2, 16, 6, 6), (32, 16, 3, 3))
SCALES = ("scale", "residual_scale", "out_scale")


@pytest.fixture
def call():
    """Already warm, so that no mistake can pass for it."""
    good = draw(CASE, INT8, terms=EVERYTHING)
    conv(**good)
    return good


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": None}, TypeError, "input must be a Tensor"),
        ({"bias": 1.0}, TypeError, "bias must be a Tensor"),
        ({"input": torch.zeros(CASE.input)}, RuntimeError, "must have torch.int8 or torch.float8"),
        ({"weight": torch.zeros(CASE.weight).to(FLOAT8)}, RuntimeError, "must have torch.int8$"),
        ({"weight": torch.zeros(32, 16, dtype=INT8)}, RuntimeError, "3, 4 or 5 dimensions"),
        ({"weight": torch.zeros(32, 8, 3, 3, dtype=INT8)}, RuntimeError, "takes 8 channels"),
        ({"bias": torch.zeros(32, dtype=torch.int32)}, RuntimeError, "bias has dtype torch.int32"),
        ({"bias": torch.zeros(16)}, RuntimeError, "there are 32 output channels"),
        ({"residual": torch.zeros(2, 32, 4, 4).to(FLOAT8)}, RuntimeError, "residual has dtype"),
        ({"residual": torch.zeros(2, 32, 4, 5)}, RuntimeError, "residual has shape"),
        ({"residual": None}, ValueError, "there is no residual"),
        ({"out_dtype": FLOAT8}, ValueError, "not valid for an input of torch.int8"),
        ({"out_dtype": "int8"}, TypeError, "must be a torch.dtype"),
        ({"scale": None}, TypeError, "scale must be a number or a Tensor"),
        ({"stride": 0}, RuntimeError, "non-positive stride"),
        ({"activation": "tanh"}, ValueError, "activation='tanh'"),
        ({"zero_point": 3}, TypeError, "is not an option"),
    ],
)
def test_a_bad_argument_is_named(call, change, error, message):
    with pytest.raises(error, match=message):
        conv(**call | change)


@pytest.mark.parametrize("name", SCALES)
@pytest.mark.parametrize(
    ("scale", "error", "message"),
    [
        *((bad, ValueError, "must be positive") for bad in (0, -1.0, math.nan, 1e39, 1e-46)),
        *((bad, TypeError, "must be a number or a Tensor") for bad in ("1", True, [1.0])),
        (torch.ones(16), RuntimeError, r"has shape \(16,\).*\(32,\)"),
        (torch.ones(32, 1), RuntimeError, "has shape"),
        (torch.ones(32).half(), RuntimeError, "must have torch.float32"),
        (torch.ones(32, device="meta"), RuntimeError, "is on meta"),
        *(
            (torch.tensor([1.0] * 31 + [bad]), ValueError, f"holds {bad}")
            for bad in (-2.0, math.nan, math.inf)
        ),
    ],
)
def test_a_bad_scale_is_named(call, name, scale, error, message):
    with pytest.raises(error, match=f"^{name}.*{message}"):
        conv(**call | {name: scale})


def test_a_channel_may_have_a_scale_of_zero_unless_it_divides(device):
    call = draw(CASE, INT8, device, terms=EVERYTHING)
    zeros = torch.zeros(32, device=device)
    with pytest.raises(ValueError, match=r"out_scale holds 0\.0"):
        conv(**call | {"out_scale": zeros})
    call |= {"scale": zeros, "residual_scale": zeros}
    assert_right(conv(**call, search="heuristic"), call)


@pytest.mark.parametrize("name", ["input", "weight", *EVERYTHING])
def test_a_gradient_is_refused(name):
    call = draw(CASE, FLOAT8, terms=EVERYTHING)
    wanted = conv(**call)
    call[name].requires_grad_()
    with pytest.raises(RuntimeError, match=f"^{name} requires a gradient.*no_grad"):
        conv(**call)
    with torch.no_grad():
        assert torch.equal(conv(**call), wanted)


def test_a_tangent_is_refused(call):
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="inference"):
        conv(**call | {"bias": torch.autograd.forward_ad.make_dual(call["bias"], call["bias"])})


def test_no_input_channels():
    with pytest.raises(RuntimeError, match="no input channels"):
        conv(torch.zeros(1, 0, 4, dtype=INT8), torch.zeros(2, 0, 1, dtype=INT8))


def test_float8_needs_a_gpu_that_has_it(monkeypatch):
    monkeypatch.setattr(target, "of", lambda _: TARGETS[86])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A10")
    checks.require_hardware(INT8, torch.device("cuda", 0))
    with pytest.raises(torchconv.UnsupportedError, match=r"8\.9 or later, and A10 has 8\.6"):
        checks.require_hardware(FLOAT8, torch.device("cuda", 0))


@pytest.mark.gpu
def test_a_call_asks_whether_the_gpu_has_float8(monkeypatch):
    call = draw(CASE, FLOAT8, "cuda")
    monkeypatch.setattr(target, "of", lambda _: TARGETS[80])
    with pytest.raises(torchconv.UnsupportedError, match="Use int8"):
        conv(**call)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ({"precision": "float16"}, "multiplied in int8"),
        ({"accumulate": "float32"}, "accumulated in int32"),
        ({"algorithm": "aten"}, "no int8 form"),
        ({"algorithm": "implicit_gemm"}, "cudnn:fused_eng"),
        ({"tensor_cores": False}, "uses tensor cores"),
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_raises(option, cause):
    remedy = f"{next(iter(option))}='auto'"
    with pytest.raises(torchconv.UnsupportedError, match=f"(?s){cause}.*{remedy}"):
        conv(**draw(CASE, INT8, "cuda"), **option)
