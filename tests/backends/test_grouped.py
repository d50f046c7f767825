from dataclasses import replace

import pytest
import torch

from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.kernels import offline
from tests.reference import Case
from torchconv.backends import grouped
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, LAYOUTS, Geometry

pytestmark = pytest.mark.usefixtures("poisoned")

CASES = {
    "small_groups": Case((2, 64, 5, 12), (64, 4, 3, 3), padding=1, groups=16),
    "long_1d": Case((2, 96, 45), (96, 48, 7), padding=4, groups=2),
    "strided": Case((3, 128, 7, 10), (48, 64, 3, 3), stride=2, padding=1, groups=2),
    "odd_3d": Case(
        (2, 18, 5, 6, 11),
        (30, 3, 2, 1, 4),
        stride=(1, 2, 3),
        padding=(2, 0, 1),
        dilation=(2, 1, 1),
        groups=6,
    ),
    "multiplied": Case((2, 16, 5, 6), (32, 1, 3, 3), padding=1, groups=16),
    "dense_3d": Case((1, 24, 3, 5, 9), (20, 24, 2, 3, 2), padding=(1, 0, 3), dilation=(1, 1, 2)),
    "dilated": Case((2, 16, 9, 7), (136, 16, 3, 1), padding=(5, 0), dilation=5),
}


def check(case, device, direction, arithmetic="float16", layout="nhwc", epilogue=(), **options):
    tensors = case.tensors(device, ARITHMETICS[arithmetic].dtype, layout)
    ran = conformance.check(grouped, case, direction, arithmetic, tensors, epilogue, **options)
    return {name.removeprefix("grouped:") for name in ran}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
def test_every_candidate_is_right(kernel_device, case, direction):
    assert "tiles" in check(CASES[case], kernel_device, direction)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_channels_first_operands_are_copied(kernel_device, direction):
    assert "tiles" in check(CASES["strided"], kernel_device, direction, layout="nchw")


SLABS = {
    "ragged": Case((2, 40, 5, 7), (40, 8, 3, 3), padding=1, groups=5),
    "wide": Case((1, 32, 3, 33), (32, 16, 2, 3), padding=(2, 0), groups=2),
    "sevens": Case((3, 64, 20, 35), (64, 4, 3, 3), padding=1, groups=16),
    "strided": Case((2, 32, 7, 6), (32, 2, 3, 3), stride=2, padding=1, groups=16),
}


@pytest.mark.parametrize(
    ("case", "direction", "layout", "arithmetic"),
    [
        *(("ragged", direction, "nhwc", "float16") for direction in DIRECTIONS),
        *(("wide", direction, "nchw", "float16") for direction in DIRECTIONS),
        ("strided", "grad_input", "nhwc", "float16"),
        *(pytest.param("sevens", d, "nhwc", "float16", marks=pytest.mark.gpu) for d in DIRECTIONS),
        *(pytest.param("wide", d, "nhwc", "bfloat16", marks=pytest.mark.gpu) for d in DIRECTIONS),
    ],
)
def test_slabs_are_right(kernel_device, case, direction, layout, arithmetic):
    def slabs(names):
        return [name for name in names if ":slabs" in name]

    epilogue = ("bias", "residual", "relu")
    assert check(SLABS[case], kernel_device, direction, arithmetic, layout, epilogue, only=slabs)


@pytest.mark.parametrize("direction", ["forward", "grad_input"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_window_of_one_step(kernel_device, layout, direction):
    sides = (24, 144) if direction == "forward" else (144, 24)
    case = Case((2, sides[0], 5, 8), (sides[1], sides[0], 1, 1))
    assert "tiles" in check(case, kernel_device, direction, layout=layout, epilogue=("bias",))


@pytest.mark.parametrize("direction", ["forward", "grad_input"])
@pytest.mark.parametrize("case", ["small_groups", "dense_3d"])
def test_rows_compute_in_channels_first(kernel_device, case, direction):
    case = CASES[case]
    tensors = case.tensors(kernel_device, torch.float16)
    epilogue = ("bias", "residual", "relu")
    ran = conformance.check(grouped, case, direction, "float16", tensors, epilogue, layout="nchw")
    assert "grouped:rows" in ran


@pytest.mark.parametrize("direction", ["forward", "grad_input"])
@pytest.mark.parametrize("width", [8, 9])
def test_1x1_computes_in_channels_first(kernel_device, width, direction):
    case = Case((3, 80, 7, width), (96, 40, 1, 1), groups=2)
    tensors = case.tensors(kernel_device, torch.float16)
    epilogue = ("bias", "residual", "relu")
    assert conformance.check(grouped, case, direction, "float16", tensors, epilogue, layout="nchw")


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("case", "arithmetic"),
    [("long_1d", "tf32"), ("small_groups", "tf32"), ("small_groups", "bfloat16")],
)
def test_other_precisions(kernel_device, case, arithmetic, direction):
    assert {"folded", "rows"} & check(CASES[case], kernel_device, direction, arithmetic)


@pytest.mark.parametrize("one_sign", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", ["small_groups", "long_1d"])
def test_split_operands(kernel_device, case, direction, one_sign):
    tensors = CASES[case].tensors(kernel_device, torch.float32, "nhwc")
    tensors = [t.abs() for t in tensors] if one_sign else tensors
    ran = conformance.check(grouped, CASES[case], direction, "float32", tensors, ("bias",))
    assert {"grouped:folded", "grouped:rows"} & {*ran}


@pytest.mark.parametrize(
    ("case", "direction", "name", "kib"),
    [
        ("dense_3d", "forward", "rows", 24),
        ("dilated", "forward", "wide", 33),  # Its results alone take 32.
        ("long_1d", "grad_weight", "folded", 24),
    ],
)
def test_tilings_that_have_shrunk(kernel_device, monkeypatch, case, direction, name, kib):
    gpu = replace(target.of(kernel_device), shared_bytes=kib * 1024)
    monkeypatch.setattr(target, "of", lambda _: gpu)
    assert name in check(CASES[case], kernel_device, direction, only=lambda _: [f"grouped:{name}"])


@pytest.mark.parametrize(("case", "name"), [("small_groups", "rows"), ("long_1d", "folded")])
def test_epilogue(kernel_device, case, name):
    epilogue = ("bias", "residual", "silu")
    assert name in check(CASES[case], kernel_device, "forward", epilogue=epilogue)


def test_transposed_with_epilogue(kernel_device):
    case = Case((2, 32, 6, 5), (32, 8, 3, 4), stride=2, padding=1, output_padding=(1, 0), groups=4)
    assert check(case, kernel_device, "forward", epilogue=("bias", "relu"))


def set_multiprocessors(monkeypatch, device, count):
    gpu = replace(target.of(device), multiprocessors=count)
    monkeypatch.setattr(target, "of", lambda _: gpu)


@pytest.mark.parametrize("direction", ["forward", "grad_input"])
def test_a_split_skips_rows_of_padding(kernel_device, monkeypatch, direction):
    set_multiprocessors(monkeypatch, kernel_device, 24)
    case = Case((3, 64, 6, 17), (64, 64, 3, 3), padding=(4, 1), dilation=(4, 1))
    assert "split" in check(case, kernel_device, direction, epilogue=("bias", "residual", "relu"))


@pytest.mark.parametrize(
    "case",
    [
        Case((4, 128, 7, 6), (16, 128, 2, 2), padding=(5, 2), dilation=(9, 3)),
        Case((15, 128, 3, 4), (16, 128, 3, 1), stride=2, padding=(1, 0)),
    ],
    ids=["dilated", "strided"],
)
def test_a_weight_gradient_skips_padding(kernel_device, monkeypatch, case):
    set_multiprocessors(monkeypatch, kernel_device, 24)
    assert "tiles" in check(case, kernel_device, "grad_weight")


@pytest.mark.parametrize(
    ("case", "direction"),
    [
        (Case((1, 8, 9), (8, 1, 3), groups=8), "forward"),
        (Case((1, 3, 9), (64, 3, 3)), "forward"),
        (Case((1, 8, 19), (8, 4, 3), stride=2, dilation=3, groups=2), "grad_input"),
        (Case((1, 35, 9), (70, 35, 3)), "forward"),
    ],
    ids=["depthwise", "thin", "strided_and_dilated", "odd"],
)
def test_refusals(kernel_device, case, direction):
    assert not check(case, kernel_device, direction)


def test_refuses_more_partial_sums_than_it_can_index(kernel_device):
    geometry = Geometry((240000, 1024, 1, 1), (1024, 16, 3, 3), (1, 1), (1, 1), (1, 1), 64)
    problem = offline.problem_on_gpu(geometry, "grad_weight", torch.float16, "nhwc")
    policy = Policy.resolve({}, problem, TorchFlags(tf32=True, deterministic=False))
    with offline.collecting():
        slabs = next(grouped.candidates(problem, policy, Effort.QUICK))
        with pytest.raises(Refusal, match="partial sums"):
            slabs.build()


def test_lengths_fall_into_two_classes(kernel_device):
    found = set()
    for length in range(4000, 4016):
        geometry = Geometry((8, 256, length), (256, 256, 5), (1,), (2,), (1,), 1)
        problem = offline.problem_on_gpu(geometry, "forward", torch.float16, "nchw")
        found |= {*offline.kernels_of(grouped, problem)}
    assert sum(dict(kernel.constants).get("COLUMNS") == 256 for kernel in found) == 2


def compile_kernels():
    geometry = Geometry((8, 128, 28, 28), (128, 4, 3, 3), (1, 1), (1, 1), (1, 1), 32)
    found = {}
    for direction, dtype, layout in (
        ("grad_input", torch.float16, "nchw"),
        ("grad_weight", torch.float32, "nhwc"),
        ("grad_weight", torch.float16, "nhwc"),
    ):
        problem = offline.problem_on_gpu(geometry, direction, dtype, layout)
        for kernel in offline.kernels_of(grouped, problem):
            found.setdefault(kernel.name, kernel)
    ours = [kernel for name, kernel in found.items() if ".grouped." in name or ".reduce." in name]
    assert len(ours) == 7
    offline.compile_all(ours)


def test_compiles_for_ampere_and_hopper():
    offline.in_fresh_process(compile_kernels)
