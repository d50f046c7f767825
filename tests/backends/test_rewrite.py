import pytest
import torch

from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.backends.test_grouped import scalar_loops  # noqa: F401
from tests.kernels import offline
from tests.reference import Case
from torchconv import backends
from torchconv.backends import aten, rewrite
from torchconv.problem import DIRECTIONS, LAYOUTS, Activation, Operand

pytestmark = pytest.mark.usefixtures("poisoned")

CASES = {
    "pad": Case((2, 19, 7, 9), (22, 19, 3, 2), padding=1, stride=(1, 2)),
    "fold2": Case((2, 24, 5, 10), (40, 24, 3, 3), padding=(2, 1), dilation=(2, 1)),
    "fold4": Case((1, 24, 3, 4, 8), (32, 24, 2, 1, 5), padding=(1, 0, 2)),
    "patch": Case((3, 3, 11, 48), (24, 3, 4, 16), stride=(5, 16), padding=(1, 0)),
    "undilate": Case((2, 16, 39), (24, 8, 5), padding=3, dilation=3, groups=2),
}


@pytest.fixture(autouse=True)
def registered():
    absent = rewrite not in backends.BACKENDS
    if absent:
        backends.BACKENDS.append(rewrite)
    yield
    if absent:
        backends.BACKENDS.remove(rewrite)


@pytest.fixture(autouse=True)
def aten_stands_in_on_a_cpu(monkeypatch):
    def candidates(problem, *rest):
        return (real if problem.on_gpu else aten.candidates)(problem, *rest)

    real = rewrite.cudnn.candidates
    monkeypatch.setattr(rewrite.cudnn, "candidates", candidates)


def check(case, device, direction, arithmetic, layout="nhwc", epilogue=()):
    tensors = case.tensors(device, ARITHMETICS[arithmetic].dtype, layout)
    ran = conformance.check(rewrite, case, direction, arithmetic, tensors, epilogue)
    return {name.removeprefix("rewrite:") for name in ran}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arithmetic", ["float64", "tf32", "float16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", CASES)
def test_every_candidate_is_right(device, name, direction, arithmetic, layout):
    assert f"{name}_cudnn" in check(CASES[name], device, direction, arithmetic, layout)


@pytest.mark.parametrize("direction", ["forward", "grad_weight"])
def test_folds_strided_columns(device, direction):
    case = Case((2, 24, 5, 13), (24, 24, 3, 4), stride=2, padding=1)
    assert "fold2_cudnn" in check(case, device, direction, "float64")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_epilogue(device, name, layout):
    epilogue = ("bias", "residual", "relu")
    assert f"{name}_cudnn" in check(CASES[name], device, "forward", "float16", layout, epilogue)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("pad", Case((2, 19, 4, 5), (19, 24, 3, 3), stride=2, output_padding=1)),
        ("fold2", Case((2, 24, 4, 6), (24, 32, 3, 3), padding=1, output_padding=0)),
        ("undilate", Case((2, 8, 12), (8, 16, 3), dilation=2, output_padding=0)),
    ],
)
def test_transposed_with_epilogue(device, name, case):
    assert f"{name}_cudnn" in check(case, device, "forward", "float64", epilogue=("bias", "relu"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", ["pad", "patch"])
def test_with_our_kernels(kernel_device, name, direction, layout):
    ran = check(CASES[name], kernel_device, direction, "float16", layout, ("bias", "residual"))
    assert {f"{name}_cudnn", f"{name}_grouped"} <= ran


def test_refuses_what_it_cannot_improve(device):
    assert not check(Case((1, 128, 4, 4), (128, 128, 3, 3)), device, "forward", "float32")


def compile_resizing():
    from torchconv.kernels import channels

    wide = Operand.packed((8, 72, 56, 56), "nhwc", torch.float16)
    odd = Operand.packed((8, 70, 56, 56), "nchw", torch.float16)
    with offline.collecting() as found:
        channels.prepare(offline.GPU, odd, wide, None, None, Activation())
        channels.prepare(offline.GPU, wide, odd, odd, odd, Activation("relu"))
    offline.compile_all(found)


def test_compiles_for_ampere_and_hopper():
    offline.in_fresh_process(compile_resizing)
