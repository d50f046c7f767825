from dataclasses import replace

import pytest
import torch

import torchconv
from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.kernels import offline
from tests.reference import Case, relative_error
from torchconv.backends import matmul
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, LAYOUTS, Geometry

pytestmark = pytest.mark.usefixtures("poisoned")

CASES = {
    "1x1": Case((3, 32, 6, 8), (24, 32, 1, 1)),
    "1x1_odd": Case((2, 13, 37), (19, 13, 1)),
    "1x1_strided": Case((3, 16, 9, 8), (24, 16, 1, 1), stride=2),
    "full_window": Case((40, 8, 3, 5), (24, 8, 3, 5)),
    "patches": Case((3, 3, 16, 32), (40, 3, 8, 8), stride=8),
    "ragged_3d": Case((2, 3, 5, 9, 11), (10, 3, 2, 2, 3), stride=(2, 4, 3), dilation=(1, 2, 1)),
}
PADDED = {
    "patches": Case((2, 8, 10, 13), (24, 8, 4, 4), stride=4, padding=(1, 2)),
    "rows": Case((2, 3, 3, 7, 16), (24, 3, 2, 3, 4), stride=(2, 3, 4), padding=(1, 1, 0)),
    "odd_window": Case((2, 3, 6, 24), (16, 3, 3, 3), stride=3),
    "overlapping": Case((1, 16, 5, 4), (32, 16, 3, 3), padding=1),
}


def check(case, device, direction, arithmetic, layout, epilogue=(), **options):
    tensors = case.tensors(device, ARITHMETICS[arithmetic].dtype, layout)
    options |= {"layout": layout}
    return conformance.check(matmul, case, direction, arithmetic, tensors, epilogue, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
def test_every_candidate_is_right(device, case, direction, layout):
    assert check(CASES[case], device, direction, "float16", layout)


@pytest.mark.parametrize("arithmetic", ["float64", "float32", "tf32", "bfloat16"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", ["1x1", "patches"])
def test_other_precisions(device, case, direction, arithmetic):
    assert check(CASES[case], device, direction, arithmetic, "nchw")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", [CASES["patches"], CASES["ragged_3d"], *PADDED.values()], ids=str)
def test_the_kernel_moves_patches(kernel_device, case, direction, layout):
    ran = check(case, kernel_device, direction, "float16", layout)
    assert bool(ran) != (case is PADDED["overlapping"] and direction == "grad_input")


@pytest.mark.parametrize(
    ("epilogue", "arithmetic", "layout"),
    [
        (("bias", "residual", "relu"), "float16", "nhwc"),
        (("bias", "gelu"), "tf32", "nhwc"),
        (("bias", "residual", "relu"), "float16", "nchw"),
    ],
    ids=str,
)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("case", ["1x1", "full_window", "patches"])
def test_epilogue(device, case, transposed, epilogue, arithmetic, layout):
    case = CASES[case]
    if transposed:
        case = replace(case, input=case.tensors("meta")[3].shape, output_padding=0)
    assert check(case, device, "forward", arithmetic, layout, epilogue)


def test_relu_keeps_nan(device):
    input, weight, bias, _ = CASES["1x1"].tensors(device, torch.float16, "nhwc")
    input[1, 2, 3, 4] = float("nan")
    result = torchconv.conv2d(input, weight, bias, activation="relu", algorithm="matmul:flat")
    assert result[1, :, 3, 4].isnan().all()
    assert result.isnan().sum() == len(bias)


def test_ignores_the_precision_that_pytorch_gives_matrix_products(device):
    case = Case((64, 256, 8, 8), (128, 256, 1, 1))
    tensors = case.tensors(device, layout="nhwc")
    torch.set_float32_matmul_precision("medium")
    try:
        result = case.run(
            torchconv, "forward", tensors, algorithm="matmul:flat", precision="float32"
        )
    finally:
        torch.set_float32_matmul_precision("highest")
    assert relative_error(result, case.exact("forward", tensors)) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [0, "unlimited"])
def test_a_long_sum_stays_in_float32_with_or_without_workspace(limit):
    case = Case((16, 32, 64, 64), (48, 32, 1, 1))
    assert check(case, "cuda", "grad_weight", "float16", "nhwc", workspace_limit=limit)


@pytest.mark.gpu
@pytest.mark.parametrize(("arithmetic", "wanted"), [("float16", True), ("float32", False)])
def test_tensor_cores_can_be_required_and_forbidden(arithmetic, wanted):
    assert check(CASES["1x1"], "cuda", "forward", arithmetic, "nhwc", tensor_cores=wanted)


@pytest.mark.parametrize(
    "case",
    [Case((2, 8, 6, 6), (8, 4, 1, 1), groups=2), Case((8, 8, 20, 20), (8, 8, 3, 3))],
    ids=["grouped", "overlapping"],
)
def test_refuses_what_is_no_matrix_product(device, case):
    assert not check(case, device, "forward", "float32", "nhwc")


def test_only_a_gathered_matrix_limits_the_rows():
    def offered(side):
        geometry = Geometry(
            (1024, 1, 1024, 1024), (1, 1, side, side), (side,) * 2, (0, 0), (1, 1), 1
        )
        problem = offline.problem_on_gpu(geometry, "grad_weight", torch.float16, "nchw")
        policy = Policy.resolve({}, problem, TorchFlags.read())
        return [one.name for one in matmul.candidates(problem, policy, Effort.QUICK)]

    assert "matmul:flat" in offered(1)
    with pytest.raises(Refusal, match="32 bits"):
        offered(2)


def test_float32_sums_of_float16_patches_have_their_pitch(kernel_device, monkeypatch):
    monkeypatch.setattr(matmul.product, "with_cublas", lambda *_: (print, 0, True))
    geometry = Geometry((2, 3, 6, 24), (16, 3, 3, 3), (3, 3), (0, 0), (1, 1), 1)
    problem = offline.problem_on_gpu(geometry, "grad_weight", torch.float16, "nchw")
    found = offline.kernels_of(matmul, problem, Effort.EXHAUSTIVE, layout="nchw")
    moves = [kernel for kernel in found if kernel.name.endswith("._move")]
    assert {dict(kernel.signature)["patches"] for kernel in moves} == {"*fp16", "*fp32"}
    assert {dict(kernel.constants)["PITCH"] for kernel in moves} == {32}


def compile_patches():
    from torchconv.kernels.copy import patches

    geometry = Geometry((8, 3, 224, 224), (768, 3, 16, 16), (16, 16), (2, 0), (1, 1), 1)
    with offline.collecting() as found:
        for layout, scatter in zip(LAYOUTS, (False, True), strict=True):
            patches.prepare(offline.GPU, geometry, layout, torch.bfloat16, scatter, 776)
    offline.compile_all(found)


def test_compiles_for_ampere_and_hopper():
    offline.in_fresh_process(compile_patches)
