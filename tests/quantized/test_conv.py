import itertools
from unittest import mock

import pytest
import torch

import torchconv
from tests.quantized.reference import (
    DTYPES,
    EVERYTHING,
    FLOAT8,
    INT8,
    LIMITS,
    assert_right,
    draw,
    expected,
    rounded,
)
from tests.reference import ACTIVATIONS, Case, in_layout
from torchconv.backends import reference
from torchconv.problem import LAYOUTS, packed_strides
from torchconv.quantized import conv, ops

CASES = {
    "1d_dilated": Case((3, 16, 41), (32, 16, 5), padding=4, dilation=2),
    "3x3": Case((4, 32, 12, 10), (16, 32, 3, 3), padding=1),
    "odd_strided": Case((3, 3, 15, 14), (7, 3, 5, 3), stride=(2, 3), padding=(2, 0)),
    "grouped": Case((2, 32, 9, 9), (32, 16, 3, 3), stride=2, padding=1, groups=2),
    "depthwise": Case((2, 16, 11, 11), (16, 1, 3, 3), padding=1, groups=16),
    "3d": Case((2, 16, 5, 6, 7), (16, 16, 3, 3, 3), stride=(1, 1, 2), padding=1),
}
DENSE = CASES["3x3"]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["int8", "float8"])


@pytest.fixture(autouse=True)
def untimed():
    """A search on a GPU compiles every likely plan. Each backend's own tests run them all."""
    torchconv.set_options(search="heuristic")


def check(call, **options):
    with torchconv.record() as calls:
        result = conv(**call, **options)
    assert_right(result, call)
    (ran,) = calls
    assert ran.precision == str(call["input"].dtype).removeprefix("torch.")
    assert (ran.backend == reference.NAME) != result.is_cuda
    return result


@every_dtype
@pytest.mark.parametrize("case", CASES)
def test_any_geometry_with_the_whole_epilogue(case, dtype):
    call = draw(CASES[case], dtype, "cpu", "nhwc", EVERYTHING, dtype, activation="relu")
    assert check(call).double().max() == LIMITS[dtype][1]


@pytest.mark.parametrize("case", CASES)
def test_int8_sums_are_exact(case):
    call = draw(CASES[case], INT8, terms=())
    assert torch.equal(check(call), expected(**call).float())


def test_int8_sums_too_long_for_float32_are_rounded_once(device):
    x = torch.randint(100, 128, (2, 1024, 6, 6), dtype=INT8, device=device)
    w = torch.randint(100, 128, (16, 1024, 3, 3), dtype=INT8, device=device)
    exact = expected(x, w)
    assert not torch.equal(exact, exact.float().double())
    assert torch.equal(check({"input": x, "weight": w}), exact.float())


def test_int8_sums_too_long_for_int32_are_exact(device):
    x = torch.full((1, 2**14, 8), -128, dtype=INT8, device=device)
    assert conv(x, x).item() == 2**31


@every_dtype
@pytest.mark.parametrize("out_dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_wide_results_and_residuals(out_dtype, dtype):
    terms = ("scale", "bias", "residual")
    call = draw(DENSE, dtype, "cpu", "nhwc", terms, out_dtype, out_dtype, per_channel=False)
    check(call | {"bias": call["bias"].to(out_dtype)})


@every_dtype
def test_each_term_is_optional(dtype):
    for present in itertools.product((False, True), repeat=len(EVERYTHING)):
        terms = list(itertools.compress(EVERYTHING, present))
        if "residual" in terms or "residual_scale" not in terms:
            check(draw(DENSE, dtype, terms=terms, out_dtype=dtype))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_activation_sees_real_values(activation):
    check(draw(DENSE, INT8, "cpu", "nhwc", EVERYTHING, INT8, activation=activation))


def test_an_activation_may_be_a_module():
    call = draw(DENSE, INT8)
    sloped = conv(**call | {"activation": torch.nn.LeakyReLU(0.25)})
    assert torch.equal(sloped, torch.nn.functional.leaky_relu(conv(**call), 0.25))


@pytest.mark.parametrize(
    ("dtype", "values", "nearest"),
    [
        (INT8, [0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 1e9, -1e9], [0, 2, 2, 0, -2, 127, 127, -128]),
        (FLOAT8, [17, 19, -17, 1, 449, 480, 1e9, -1e9], [16, 20, -16, 1, 448, 448, 448, -448]),
    ],
    ids=["int8", "float8"],
)
def test_8_bit_results_round_to_even_and_saturate(dtype, values, nearest, device):
    x = torch.zeros(1, 16, 4, device=device).to(dtype)
    w = torch.zeros(16, 16, 1, device=device).to(dtype)
    result = conv(x, w, torch.tensor(values * 2, device=device), out_dtype=dtype)
    assert result[0, :, 0].float().tolist() == nearest * 2


def test_a_scale_may_be_a_number_or_any_tensor_of_one_value(device):
    call = draw(DENSE, INT8, device, terms=EVERYTHING, per_channel=False)
    names = ("scale", "residual_scale", "out_scale")
    wanted = check(call)
    forms = (
        lambda scale: scale.item(),
        lambda scale: scale.view(1, 1, 1, 1),
        lambda scale: scale.repeat(2)[1:].view(1, 1),  # not aligned
    )
    for form in forms:
        assert torch.equal(conv(**call | {name: form(call[name]) for name in names}), wanted)


def test_strided_tensors(device):
    call = draw(DENSE, INT8, device, terms=EVERYTHING, out_dtype=INT8)
    tensors = {name: value for name, value in call.items() if torch.is_tensor(value)}
    check(call | {name: torch.stack([t, t * 0], -1)[..., 0] for name, t in tensors.items()})


@every_dtype
@pytest.mark.parametrize("case", ["1d_dilated", "3x3", "3d"])
def test_the_result_is_channels_last_if_an_operand_is(case, dtype):
    call = draw(CASES[case], dtype)
    for of_input, of_weight, option in itertools.product(LAYOUTS, LAYOUTS, ("auto", *LAYOUTS)):
        x, w = in_layout(call["input"], of_input), in_layout(call["weight"], of_weight)
        result = check(call | {"input": x, "weight": w}, layout=option)
        layout = max(of_input, of_weight) if option == "auto" else option
        assert result.stride() == packed_strides(result.shape, layout)


@every_dtype
def test_channels_first_tensors(dtype, device):
    assert check(draw(DENSE, dtype, device, "nchw", EVERYTHING, dtype)).is_contiguous()


@every_dtype
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_without_a_batch(dtype, device):
    call = draw(
        Case((1, 16, 7, 8), (16, 16, 2, 3), padding="same"), dtype, device, terms=EVERYTHING
    )
    check(call | {"input": call["input"][0], "residual": call["residual"][0]})


def test_sizes_may_be_lists(monkeypatch):
    call = draw(DENSE, INT8) | {"stride": [2, 1], "padding": [0, 1]}
    check(call)
    monkeypatch.delattr(ops, "single_pass")
    check(call)


def test_an_empty_batch_and_meta_tensors():
    call = draw(DENSE, FLOAT8, out_dtype=FLOAT8)
    empty = conv(**call | {"input": call["input"][:0]})
    assert (empty.shape, empty.dtype) == ((0, 16, 12, 10), FLOAT8)
    meta = conv(**{k: v.to("meta") if torch.is_tensor(v) else v for k, v in call.items()})
    assert (meta.shape, meta.dtype, meta.is_meta) == ((4, 16, 12, 10), FLOAT8, True)


def test_the_reference_takes_a_large_batch_in_parts(monkeypatch):
    monkeypatch.setattr(reference, "_ELEMENTS", 3 * 48 * 120)
    check(draw(DENSE, INT8, terms=EVERYTHING))


def test_autocast_changes_nothing(device):
    call = draw(DENSE, INT8, device, terms=EVERYTHING)
    with torch.autocast(device.type):
        result = conv(**call)
    assert_right(result, call)


def test_a_warm_call_reads_new_values_and_decides_nothing(monkeypatch, device):
    check(draw(DENSE, INT8, device, terms=EVERYTHING))
    monkeypatch.delattr(ops, "single_pass")
    monkeypatch.delattr(torchconv.tuning, "start")
    check(draw(DENSE, INT8, device, terms=EVERYTHING))


def test_a_warm_call_tells_tensors_of_one_shape_apart():
    call = draw(DENSE, INT8, terms=EVERYTHING)
    changes = [
        {},
        {"input": call["input"].contiguous()},
        {"bias": call["bias"].half()},
        {"bias": torch._neg_view(call["bias"])},
        {"scale": call["scale"].repeat(2)[1:17]},  # not aligned
        {"residual": call["residual"].float()},
        {"scale": call["scale"][:1]},
        {"residual_scale": None},
        {"out_scale": None},
        {"out_scale": None, "residual_scale": call["scale"], "bias": None},  # one tensor twice
    ]
    with mock.patch.object(torchconv.tuning, "start", wraps=torchconv.tuning.start) as start:
        for change in changes * 2:
            conv(**call | change)
    assert len({made.args[0] for made in start.call_args_list}) == start.call_count == len(changes)


@pytest.mark.gpu
@every_dtype
def test_the_reference_runs_on_a_gpu(dtype):
    call = draw(CASES["grouped"], dtype, "cuda", "nhwc", EVERYTHING, dtype, activation="silu")
    assert_right(conv(**call, algorithm="reference:float64"), call)


@pytest.mark.gpu
@pytest.mark.parametrize("warm", [False, True])
def test_a_cuda_graph_reads_its_scales_at_each_replay(warm):
    call = draw(DENSE, INT8, "cuda", terms=EVERYTHING) | {"out_scale": 0.5}
    if warm:
        conv(**call)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = conv(**call)
    call["scale"].mul_(2)
    call["input"].copy_(rounded(torch.randn(DENSE.input) * 40, INT8))
    graph.replay()
    assert_right(result, call)


@pytest.mark.gpu
def test_a_warm_call_does_not_wait_for_the_gpu():
    call = draw(DENSE, INT8, "cuda", terms=EVERYTHING) | {"out_scale": 0.5}
    conv(**call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = conv(**call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(result, call)
