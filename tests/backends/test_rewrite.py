import pytest
import torch

from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.kernels import offline
from tests.reference import Case
from torchconv.backends import aten, rewrite
from torchconv.problem import DIRECTIONS, LAYOUTS, Activation, Operand

pytestmark = pytest.mark.usefixtures("poisoned")

CASES = {
    "pad": Case((2, 19, 7, 9), (70, 19, 3, 2), padding=1, stride=(1, 2)),
    "unstride": Case((2, 2, 7, 28), (24, 2, 3, 12), stride=(2, 4), padding=(1, 4)),
}
EPILOGUE = ("bias", "residual", "relu")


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
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", CASES)
def test_every_candidate_is_right(device, name, direction, layout):
    arithmetic = "float16" if device.type == "cuda" else "float64"
    ran = check(CASES[name], device, direction, arithmetic, layout, EPILOGUE)
    assert f"{name}_cudnn" in ran


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("pad", Case((2, 19, 4, 5), (19, 24, 3, 3), stride=2, output_padding=1)),
        ("unstride", Case((3, 16, 11), (16, 1, 24), stride=8, output_padding=0)),
    ],
)
def test_transposed_with_epilogue(device, name, case):
    assert f"{name}_cudnn" in check(case, device, "forward", "float32", epilogue=("bias", "relu"))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_pads_for_our_kernels(kernel_device, direction, layout):
    assert "pad_grouped" in check(
        CASES["pad"], kernel_device, direction, "float16", layout, EPILOGUE
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", ["forward", "grad_weight"])
def test_views_rows_of_patches_as_channels(kernel_device, direction, layout):
    case = Case((3, 3, 11, 48), (40, 3, 4, 16), stride=(5, 16), padding=(1, 0))
    assert "patch_grouped" in check(case, kernel_device, direction, "float16", layout, EPILOGUE)


@pytest.mark.parametrize("one_sign", [False, True])
def test_pads_for_split_operands(kernel_device, one_sign):
    tensors = CASES["pad"].tensors(kernel_device, torch.float32, "nhwc")
    tensors = [t.abs() for t in tensors] if one_sign else tensors
    ran = conformance.check(rewrite, CASES["pad"], "forward", "float32", tensors, EPILOGUE)
    assert "rewrite:pad_grouped" in ran


def test_refuses_what_it_cannot_improve(device):
    assert not check(Case((1, 128, 4, 4), (128, 128, 3, 3)), device, "forward", "float32")


def compile_resizing():
    from torchconv.kernels.copy import channels

    wide = Operand.packed((8, 72, 56, 56), "nhwc", torch.float16)
    odd = Operand.packed((8, 70, 56, 56), "nchw", torch.float16)
    with offline.collecting() as found:
        channels.prepare(offline.GPU, odd, wide, None, None, Activation())
        channels.prepare(offline.GPU, wide, odd, odd, odd, Activation("relu"))
    offline.compile_all(found)


def test_compiles_for_ampere_and_hopper():
    offline.in_fresh_process(compile_resizing)
