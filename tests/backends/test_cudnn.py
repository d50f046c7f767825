import contextlib

import pytest
import torch

import torchconv
from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS
from tests.reference import ACTIVATIONS, Case
from torchconv.backends import cudnn
from torchconv.jit import extension
from torchconv.problem import DIRECTIONS, LAYOUTS
from torchconv.spelling import CLASSIC_ALGORITHMS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned")]

CASES = {
    "1d_dilated": Case((3, 16, 41), (24, 16, 5), padding=4, dilation=2),
    "3x3": Case((4, 32, 12, 10), (16, 32, 3, 3), padding=1),
    "1x1": Case((2, 64, 8, 8), (32, 64, 1, 1)),
    "odd_strided": Case((3, 3, 15, 14), (7, 3, 5, 3), stride=(2, 3), padding=(2, 0)),
    "grouped": Case((2, 32, 9, 9), (32, 8, 3, 3), stride=2, padding=1, groups=4),
    "depthwise": Case((2, 16, 11, 11), (16, 1, 3, 3), padding=1, groups=16),
    "3d": Case((2, 8, 5, 6, 7), (16, 8, 3, 3, 3), stride=(1, 1, 2), padding=1),
}


def check(case, direction, arithmetic, layout, epilogue=()):
    tensors = case.tensors("cuda", ARITHMETICS[arithmetic].dtype, layout)
    return conformance.check(cudnn, case, direction, arithmetic, tensors, epilogue, layout=layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arithmetic", ARITHMETICS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
def test_every_supported_candidate_is_right(case, direction, arithmetic, layout):
    ran = check(CASES[case], direction, arithmetic, layout)
    # cuDNN has true half for only some shapes.
    assert ran or (arithmetic == "true_half" and case != "3x3")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_classic_algorithms_run_by_name(direction):
    ran = check(CASES["3x3"], direction, "float32", "nchw")
    # cuDNN names these and has no kernels for them on this shape.
    absent = {"direct", "winograd", *(["fft_tiling"] if direction == "grad_weight" else [])}
    assert set(ran) >= set(CLASSIC_ALGORITHMS[direction]) - absent


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("addends", [("bias",), ("bias", "residual")], ids="+".join)
def test_every_fused_engine_applies_the_epilogue(addends, activation):
    ran = check(CASES["3x3"], "forward", "float16", "nhwc", (*addends, activation))
    assert any("fused" in name for name in ran) == (activation != "hardswish")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("arithmetic", ["float64", "float32", "tf32", "true_half", "bfloat16"])
@pytest.mark.parametrize("case", ["3x3", "depthwise", "3d"])
def test_epilogue_in_every_precision(case, arithmetic, layout):
    ran = check(CASES[case], "forward", arithmetic, layout, ("bias", "residual", "relu"))
    assert ran or (arithmetic == "true_half" and case != "3x3")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_transposed(direction):
    case = Case((2, 16, 6, 5), (16, 8, 3, 4), stride=2, padding=1, output_padding=(1, 0))
    assert check(case, direction, "float16", "nhwc", ("bias", "relu"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_in_the_other_layout_are_copied(layout):
    case = CASES["odd_strided"]
    tensors = case.tensors("cuda", torch.float16, "nchw" if layout == "nhwc" else "nhwc")
    assert conformance.check(cudnn, case, "forward", "float16", tensors, layout=layout)


@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu"])
@pytest.mark.parametrize(("dtype", "layout"), [(torch.float16, "nhwc"), (torch.float32, "nchw")])
def test_fused_activations_keep_nan(dtype, layout, activation):
    case, epilogue = CASES["3x3"], ("bias", activation)
    tensors = case.tensors("cuda", dtype, layout)
    tensors[0][0, 0, 5, 5] = torch.nan
    expected = case.exact("forward", tensors, epilogue).isnan()

    def call(name):
        options = {"algorithm": name, "layout": layout, "search": "heuristic"}
        return case.run(torchconv, "forward", tensors, epilogue, **options)

    offered = conformance.offered(cudnn, "forward", call)
    fused = [one.name for one in offered if "fused_eng" in one.name and not one.loses_precision]
    kept = {}
    for name in {name.split("_k")[0]: name for name in reversed(fused)}.values():
        with conformance.terse_errors(), contextlib.suppress(torchconv.UnsupportedError):
            kept[name] = torch.equal(call(name).isnan(), expected)
    assert kept or activation != "relu"
    assert all(kept.values()), kept


def test_without_the_classic_api_only_its_algorithms_go(monkeypatch):
    module = extension.load()

    def absent(*_):
        raise module.LibraryError("libcudnn has no cudnnCreateFilterDescriptor")

    monkeypatch.setattr(module, "ClassicPlan", absent)
    ran = check(CASES["1x1"], "forward", "float32", "nchw")
    assert ran and all(name.startswith("cudnn:") for name in ran)
    with pytest.raises(torchconv.UnsupportedError, match="has no cudnnCreateFilterDescriptor"):
        case = CASES["1x1"]
        case.run(torchconv, "forward", case.tensors("cuda"), algorithm="implicit_gemm")


def test_a_residual_is_not_fused_on_odd_channel_counts():
    ran = check(CASES["odd_strided"], "forward", "float16", "nhwc", ("bias", "residual", "relu"))
    assert ran and not any("fused_eng" in name for name in ran)


def test_a_deterministic_weight_gradient_is_the_one_that_pytorch_runs():
    """Its engine truncates to TF32."""
    case = Case((32, 512, 32, 32), (64, 512, 3, 3), padding=2, dilation=2)
    tensors = case.tensors("cuda", torch.float32, "nhwc")
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=True):
        with torchconv.record() as calls:
            ours = case.run(torchconv, "grad_weight", tensors)
        theirs = case.run(torch.nn.functional, "grad_weight", tensors)
    assert calls[-1].backend == "cudnn" and torch.equal(ours, theirs)
