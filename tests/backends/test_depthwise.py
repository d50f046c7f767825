import pytest
import torch

from tests.backends import conformance
from tests.kernels import offline
from tests.reference import Case
from torchconv.backends import depthwise
from torchconv.errors import Refusal
from torchconv.problem import DIRECTIONS, LAYOUTS, Geometry

EPILOGUE = ("bias", "residual", "relu")


@pytest.fixture(autouse=True)
def fewer_patches(kernel_device, monkeypatch):
    """The interpreter patches the language anew on each call, and these kernels make thousands."""
    from triton.runtime.interpreter import InterpretedFunction

    call = InterpretedFunction.__call__

    def call_ours_directly(self, *args, **kwargs):
        if self.fn.__module__.startswith("torchconv"):
            return self.rewrite()(*args, **kwargs)
        return call(self, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "__call__", call_ours_directly)


def case(input, filter, multiplier=1, **geometry):
    return Case(input, (input[1] * multiplier, 1, *filter), groups=input[1], **geometry)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


CASES = {
    "aligned": case((2, 4, 7, 16), (3, 3), padding=1),
    "strided": case((2, 6, 7, 11), (3, 4), stride=2, padding=(1, 2)),
    "dilated": case((3, 3, 8, 10), (2, 3), dilation=(3, 2), padding=(4, 1)),
    "phases": case((2, 4, 11, 13), (3, 2), dilation=(3, 4), padding=(3, 8)),
    "phases_1d": case((2, 4, 37), (3,), dilation=4, padding=4),
    "multiplied": case((2, 3, 7, 8), (3, 3), multiplier=3, stride=(1, 2), padding=1),
    "multiplied_5x5": case((2, 2, 9, 8), (5, 5), multiplier=2, dilation=(2, 1), padding=(4, 2)),
    "one_tap": case((3, 2, 8, 16), (1, 1)),
    "one_column": case((3, 2, 9, 16), (4, 1), padding=(1, 0)),
    "causal_1d": case((3, 4, 24), (4,), padding=3),
    "long_1d": case((3, 2, 100), (31,), padding=15),
    "upsampling_1d": case((2, 4, 9), (6,), stride=3, padding=2, output_padding=1),
    "3d": case((1, 2, 4, 3, 6), (3, 2, 2), stride=(2, 1, 1), padding=(1, 1, 0)),
    "7x7": case((5, 6, 28, 28), (7, 7), padding=3),
    "narrow": case((3, 2, 9, 14), (13, 13), padding=6),
    "wide": case((2, 1, 7, 88), (8, 11), padding=(2, 3)),
    "31x31": case((9, 3, 40, 56), (31, 31), padding=15),
    "longest_1d": case((3, 2, 301), (129,), padding=20),
}


def check(
    kind,
    name,
    direction,
    device,
    layout="nchw",
    arithmetic="float16",
    epilogue=EPILOGUE,
    one_sign=False,
):
    """Judges the candidates of one kind: the first alone in the interpreter, which is slow."""

    def of_kind(names):
        found = [name for name in names if f":{kind}_" in name]
        return found if device.type == "cuda" else found[:1]

    tensors = CASES[name].tensors(device, conformance.ARITHMETICS[arithmetic].dtype, layout)
    tensors = [t.abs() for t in tensors] if one_sign else tensors
    assert conformance.check(
        depthwise, CASES[name], direction, arithmetic, tensors, epilogue, of_kind, layout=layout
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "name",
    ["aligned", "strided", "dilated", "phases", "phases_1d", "causal_1d", "upsampling_1d", "3d"],
)
def test_direct_is_right(kernel_device, poisoned, name, direction, layout):
    check("direct", name, direction, kernel_device, layout)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("kind", ["direct", "stacked"])
def test_several_filters_on_each_channel(kernel_device, poisoned, kind, direction):
    check(kind, "multiplied" if kind == "direct" else "multiplied_5x5", direction, kernel_device)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", ["strided", "long_1d", "3d", "7x7"])
def test_stacked_is_right(kernel_device, poisoned, name, direction):
    check("stacked", name, direction, kernel_device)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", ["narrow", "wide", "longest_1d", on_gpu("31x31")])
def test_banded_is_right(kernel_device, poisoned, name, direction):
    check("banded", name, direction, kernel_device)


@pytest.mark.parametrize(
    ("kind", "direction"),
    [
        *(("banded", direction) for direction in DIRECTIONS),
        # A stacked weight gradient has no form for a filter this large.
        on_gpu("stacked", "forward"),
        on_gpu("stacked", "grad_input"),
    ],
)
def test_large_filters_reach_tensor_cores_in_nhwc(kernel_device, poisoned, kind, direction):
    check(kind, "narrow", direction, kernel_device, "nhwc")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_quick_search_in_nhwc_tries_them(kernel_device, direction):
    found = kernels_of(square((8, 32, 56, 56), 31), direction, "nhwc", layout="nhwc")
    assert any("banded" in kernel.name or "stacked" in kernel.name for kernel in found)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", ["one_tap", "one_column"])
def test_filters_of_one_column(kernel_device, poisoned, name, direction):
    check("direct", name, direction, kernel_device)


@pytest.mark.parametrize("direction", ["forward", "grad_weight"])
@pytest.mark.parametrize(
    ("kind", "name", "layout", "arithmetic"),
    [
        ("direct", "aligned", "nchw", "float32"),
        ("direct", "aligned", "nhwc", "float32"),
        on_gpu("direct", "aligned", "nhwc", "bfloat16"),
        on_gpu("stacked", "7x7", "nchw", "bfloat16"),
        on_gpu("banded", "wide", "nchw", "bfloat16"),
        on_gpu("banded", "31x31", "nchw", "tf32"),
    ],
)
def test_other_arithmetic(kernel_device, poisoned, kind, name, layout, arithmetic, direction):
    check(kind, name, direction, kernel_device, layout, arithmetic, epilogue=())


@pytest.mark.parametrize("one_sign", [False, True])
@pytest.mark.parametrize(
    ("kind", "name", "direction"),
    [
        *(("banded", "wide", direction) for direction in DIRECTIONS),
        ("banded", "longest_1d", "forward"),
        ("stacked", "wide", "forward"),
        ("stacked", "longest_1d", "grad_input"),
        on_gpu("banded", "31x31", "forward"),
        on_gpu("banded", "31x31", "grad_weight"),
    ],
)
def test_split_operands(kernel_device, poisoned, kind, name, direction, one_sign):
    check(kind, name, direction, kernel_device, "nchw", "float32", epilogue=(), one_sign=one_sign)


@pytest.mark.gpu
def test_stacked_forward_in_tf32(kernel_device, poisoned):
    check("stacked", "wide", "forward", kernel_device, arithmetic="tf32", epilogue=())


def square(input, side, outputs=None):
    weight = (outputs or input[1], 1, side, side)
    return Geometry(input, weight, (1, 1), (side // 2,) * 2, (1, 1), input[1])


def kernels_of(geometry, direction="forward", packed="nchw", **options):
    pytest.importorskip("triton")
    problem = offline.problem_on_gpu(geometry, direction, torch.bfloat16, packed)
    return offline.kernels_of(depthwise, problem, **options)


@pytest.mark.parametrize(
    ("geometry", "options", "reason"),
    [
        (square((2, 1, 9, 9), 3, outputs=16), {}, "one output channel"),
        (square((1, 2, 32800, 32800), 3), {}, "32 bits"),
        (square((2, 8, 9, 9), 3), {"precision": "float64"}, "no float64 form"),
        (square((2, 8, 9, 9), 3), {"accumulate": "float16"}, "accumulates"),
        (square((2, 8, 40, 40), 31), {"tensor_cores": False}, "uses tensor cores"),
        (square((2, 8, 9, 9), 3), {"tensor_cores": True, "layout": "nhwc"}, "does not use"),
    ],
)
def test_refusals_give_their_cause(kernel_device, geometry, options, reason):
    with pytest.raises(Refusal, match=reason):
        kernels_of(geometry, **options)


@pytest.mark.parametrize("direction", ["forward", "grad_input"])
@pytest.mark.parametrize("side", [3, 7, 31])
def test_another_batch_and_size_need_no_new_kernel(kernel_device, side, direction):
    first, second = (square(input, side) for input in [(8, 32, 72, 80), (3, 32, 101, 200)])
    assert kernels_of(first, direction) == kernels_of(second, direction) != []


def compile_one_of_each():
    found = {}
    for side, layout in ((3, "nchw"), (3, "nhwc"), (5, "nchw"), (31, "nchw")):
        for direction in ("forward", "grad_weight"):
            for kernel in kernels_of(square((8, 32, 56, 56), side), direction, layout):
                found.setdefault(kernel.name, kernel)
    assert sum(".depthwise." in name or ".reduce." in name for name in found) == 8
    one_tap = kernels_of(square((8, 32, 56, 56), 1), "grad_weight")[:1]
    offline.compile_all([*found.values(), *one_tap])


def test_compiles_for_ampere_and_hopper():
    offline.in_fresh_process(compile_one_of_each)
