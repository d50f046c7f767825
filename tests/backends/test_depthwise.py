import pytest
import torch

from tests.backends import conformance
from tests.backends.test_grouped import scalar_loops  # noqa: F401
from tests.reference import Case
from torchconv import backends
from torchconv.backends import depthwise
from torchconv.problem import DIRECTIONS, LAYOUTS


@pytest.fixture(autouse=True)
def registered():
    absent = depthwise not in backends.BACKENDS
    if absent:
        backends.BACKENDS.append(depthwise)
    yield
    if absent:
        backends.BACKENDS.remove(depthwise)


def case(input, filter, **geometry):
    return Case(input, (input[1], 1, *filter), groups=input[1], **geometry)


DIRECT = {
    "3x3": case((2, 8, 9, 16), (3, 3), padding=1),
    "strided": case((2, 6, 9, 11), (3, 4), stride=2, padding=(1, 2)),
    "1d": case((3, 4, 24), (4,), padding=3),
    "3d": case((1, 2, 4, 3, 6), (3, 2, 2), stride=(2, 1, 1), padding=(1, 1, 0)),
}


def check(case, direction, arithmetic, device, layout, epilogue=()):
    tensors = case.tensors(device, conformance.ARITHMETICS[arithmetic].dtype, layout)
    return conformance.check(
        depthwise, case, direction, arithmetic, tensors, epilogue, layout=layout
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", DIRECT)
def test_direct(kernel_device, poisoned, name, direction, layout):
    assert check(
        DIRECT[name], direction, "float16", kernel_device, layout, ("bias", "residual", "relu")
    )


BANDED = {
    "narrow": case((3, 2, 9, 14), (13, 13), padding=6),
    "wide": case((2, 2, 7, 88), (12, 11), padding=(4, 3)),
    "1d": case((3, 2, 301), (129,), padding=20),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", BANDED)
def test_banded(kernel_device, poisoned, name, direction):
    assert check(
        BANDED[name], direction, "float16", kernel_device, "nchw", ("bias", "residual", "relu")
    )


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("arithmetic", ["tf32", "bfloat16"])
def test_banded_in_other_arithmetic(kernel_device, poisoned, arithmetic, direction):
    assert check(BANDED["narrow"], direction, arithmetic, kernel_device, "nchw")


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", ["forward", "grad_weight"])
def test_direct_in_float32(kernel_device, poisoned, direction, layout):
    assert check(
        case((8, 8, 28, 28), (3, 3), padding=1), direction, "float32", kernel_device, layout
    )
