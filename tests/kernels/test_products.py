"""Split operands, through a kernel of each family, on tensor cores or a simulation of them."""

import math

import pytest
import torch

from tests.backends import conformance
from tests.kernels import offline
from tests.reference import Case
from torchconv.backends import depthwise, grouped, thin
from torchconv.errors import Refusal
from torchconv.problem import Geometry

LARGEST = torch.finfo(torch.float32).max
CASES = {
    "thin:direct": Case((1, 2, 1, 64), (16, 2, 1, 1)),
    "grouped:tiles": Case((1, 16, 1, 64), (16, 16, 1, 1)),
}


@pytest.fixture(params=CASES)
def multiply(request, kernel_device):
    """The products of all pairs, as a 1x1 convolution whose other channels are zeros."""

    def multiply(values, factors):
        case = CASES[request.param]
        input, weight = torch.zeros(case.input), torch.zeros(case.weight)
        input[0, 0, 0, : len(values)], weight[: len(factors), 0, 0, 0] = values, factors
        with conformance.interpreting():
            operands = input.to(kernel_device), weight.to(kernel_device)
            result = conformance.pinned(request.param, *operands, precision="float32")
        return result[0, : len(factors), 0, : len(values)].cpu()

    return multiply


def test_infinities_and_nan_come_out_as_from_a_direct_product(multiply):
    # Low parts of each sign and of none, and NaNs that rounding would carry out of.
    finite = torch.tensor([0, 1, -1, 1 + 2**-20, 1 - 2**-20, -3e4 - 0.01, 1e-20])
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).view(torch.float32)
    values = torch.cat([finite, torch.tensor([math.inf, -math.inf]), nans])
    exact = values[:, None] * values
    torch.testing.assert_close(
        multiply(values, values), exact, rtol=3e-7, atol=1e-39, equal_nan=True
    )


def test_the_largest_values_stay_finite(multiply):
    large = LARGEST * torch.tensor([1, -1, 1 - 2**-12, 1 - 2**-11, 1 - 2**-10], dtype=torch.float64)
    large, small = large.float(), torch.tensor([1, -1, 0.3, 0])
    exact = small[:, None] * large
    torch.testing.assert_close(multiply(large, small), exact, rtol=5e-7, atol=0)
    torch.testing.assert_close(multiply(small, large), exact.T, rtol=5e-7, atol=0)


def test_products_are_rounded_rather_than_truncated(multiply):
    values, factors = torch.rand(64) + 1, torch.rand(16) + 1
    errors = multiply(values, factors) / (factors.double()[:, None] * values) - 1
    # The tensor cores' last addition alone leaves -4e-8, and truncated parts would leave -3e-7.
    assert errors.mean().abs() < 8e-8
    assert errors.abs().max() < 5e-7


@pytest.mark.parametrize(
    ("family", "weight", "groups"),
    [(thin, (32, 3, 3, 3), 1), (grouped, (64, 8, 3, 3), 8), (depthwise, (8, 1, 31, 31), 8)],
)
def test_they_need_tensor_cores(family, weight, groups):
    pytest.importorskip("triton")
    geometry = Geometry((2, weight[1] * groups, 40, 40), weight, (1, 1), (1, 1), (1, 1), groups)
    problem = offline.problem_on_gpu(geometry, "forward", torch.float32, "nchw")
    found = offline.kernels_of(family, problem, precision="float32", tensor_cores=True)
    forms = [form for kernel in found if (form := dict(kernel.constants).get("FORM"))]
    assert forms and all(form.split for form in forms)
    with pytest.raises(Refusal, match="uses tensor cores"):
        offline.kernels_of(family, problem, precision="float32", tensor_cores=False)
