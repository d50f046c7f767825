import pytest
import torch

import torchconv
from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.reference import Case
from torchconv.backends import aten
from torchconv.problem import DIRECTIONS, LAYOUTS

CASES = {
    "1d": Case((3, 4, 21), (6, 2, 5), padding=4, dilation=2, groups=2),
    "depthwise": Case((2, 8, 9, 11), (8, 1, 3, 3), stride=2, padding=1, groups=8),
    "3d_transposed": Case((2, 4, 3, 4, 5), (4, 6, 2, 3, 3), stride=2, padding=1, output_padding=1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arithmetic", ["float64", "float32", "tf32", "float16", "bfloat16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
def test_is_right(device, case, direction, arithmetic, layout):
    case = CASES[case]
    tensors = case.tensors(device, ARITHMETICS[arithmetic].dtype)
    epilogue = ("bias", "residual", "silu")
    ran = conformance.check(aten, case, direction, arithmetic, tensors, epilogue, layout=layout)
    assert ran == ["aten"]


@pytest.mark.gpu
def test_is_not_deterministic_while_pytorch_times_its_kernels():
    case = CASES["1d"]
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True),
        pytest.raises(torchconv.UnsupportedError, match="chooses by timing"),
    ):
        case.run(torchconv, "forward", case.tensors("cuda"), algorithm="aten")
