import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._prims_common import suggest_memory_format

import torchconv
from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.reference import Case, in_layout
from torchconv import tuning
from torchconv.backends import aten
from torchconv.backends.protocol import Effort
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


@pytest.mark.parametrize(
    "shape", [(2, 3, 4, 5), (2, 1, 4, 5), (2, 3, 1, 1), (1, 3, 1, 2, 1)], ids=str
)
def test_knows_which_strides_pytorch_takes_for_channels_last(shape):
    for order in itertools.permutations(range(len(shape))):
        tensor = torch.empty_permuted(shape, order)
        for view in (tensor, tensor[..., ::2], tensor[:, :1].expand(shape)):
            expected = suggest_memory_format(view) != torch.contiguous_format
            assert aten._is_like_channels_last(view.shape, view.stride()) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layouts", list(itertools.product(LAYOUTS, LAYOUTS)), ids="+".join)
@pytest.mark.parametrize("case", CASES)
def test_what_goes_unchecked_is_the_very_call_that_pytorch_gets(case, layouts, direction):
    case = CASES[case]
    tensors = case.tensors("cuda", torch.float16)
    tensors[:2] = map(in_layout, tensors, layouts)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        with mock.patch.object(tuning, "start", wraps=tuning.start) as start:
            case.run(torchconv, direction, tensors)
        problem, policy, inputs = start.call_args.args
        plans = [one.build() for one in aten.candidates(problem, policy, Effort.EXHAUSTIVE)]
        [unchecked] = [plan for plan in plans if plan.is_pytorchs]
        assert torch.equal(unchecked.run(inputs).result, case.run(F, direction, tensors))


@pytest.mark.gpu
def test_is_not_deterministic_while_pytorch_times_its_kernels():
    case = CASES["1d"]
    with (
        torch.backends.cudnn.flags(enabled=True, benchmark=True, deterministic=True),
        pytest.raises(torchconv.UnsupportedError, match="chooses by timing"),
    ):
        case.run(torchconv, "forward", case.tensors("cuda"), algorithm="aten")
