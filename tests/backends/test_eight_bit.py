from dataclasses import replace

import pytest
import torch

import torchconv
from tests.backends import conformance
from tests.kernels import offline
from tests.quantized.reference import (
    DTYPES,
    EVERYTHING,
    FLOAT8,
    INT8,
    assert_right,
    draw,
    expected,
    rounded,
)
from tests.reference import ACTIVATIONS, Case, in_layout
from torchconv import kernels
from torchconv.backends import eight_bit
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit.target import Target
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Activation, Geometry, Operand
from torchconv.quantized import conv
from torchconv.tuning import verify

pytestmark = pytest.mark.usefixtures("poisoned", "interpreter")

CASES = {
    "dense": Case((3, 128, 9, 5), (144, 128, 3, 1), padding=(1, 0)),
    "strided": Case((2, 48, 11, 12), (32, 48, 3, 2), stride=(2, 3), padding=(0, 2)),
    "dilated": Case((5, 32, 11, 13), (16, 32, 3, 3), padding=(8, 3), dilation=(8, 3)),
    "only_padding": Case((9, 16, 2, 9), (16, 16, 2, 1), stride=(2, 1), padding=(7, 0)),
    "1d": Case((3, 64, 70), (24, 64, 5), stride=2, padding=6, dilation=3),
    "3d": Case((2, 16, 4, 5, 6), (16, 16, 3, 2, 3), (2, 1, 1), (2, 0, 1), (2, 1, 1)),
    "pointwise": Case((4, 64, 13, 11), (144, 64, 1, 1)),
    "pointwise_uneven": Case((2, 24, 5, 6, 7), (40, 24, 1, 1, 1)),
    "pointwise_strided": Case((2, 32, 9, 9), (64, 32, 1, 1), stride=2),
    "one_window": Case((70, 20, 4, 3), (48, 20, 4, 3), stride=2),
    "stem": Case((2, 3, 17, 15), (16, 3, 5, 5), stride=2, padding=2),
    "odd": Case((2, 21, 8, 7), (35, 21, 3, 3), padding=1),
    "one_channel": Case((2, 1, 90), (1, 1, 7), padding=3),
    "groups": Case((2, 96, 7, 6), (80, 48, 3, 3), padding=1, groups=2),
    "small_groups": Case((2, 64, 7, 6), (32, 4, 3, 3), padding=1, groups=16),
    "odd_groups": Case((2, 15, 30), (21, 5, 4), groups=3),
    "depthwise": Case((2, 48, 9, 8), (48, 1, 3, 3), stride=2, padding=1, groups=48),
}
# One for each kernel.
SMALL = {
    "tiles": Case((2, 16, 7, 6), (48, 16, 3, 3), padding=1),
    "stream": Case((2, 32, 7, 6), (48, 32, 1, 1)),
}

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["int8", "float8"])
every_kernel = pytest.mark.parametrize("kernel", SMALL)


@pytest.fixture
def interpreter(kernel_device, monkeypatch):
    """Gives it the hardware's float8 and bfloat16 casts, and spares it the tuner's own runs."""
    if not kernels.interpreted():
        return
    from triton.runtime import interpreter

    dtypes = {"fp32": torch.float32, "fp16": torch.half, "bf16": torch.bfloat16, "fp8e4nv": FLOAT8}
    bits = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32}

    def convert(values, source, target, rounding):
        result = rounded(
            torch.tensor(values).view(dtypes[source.name]).float(), dtypes[target.name]
        )
        return result.view(bits[result.itemsize]).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(verify, "check", lambda *_: None)


def results(call, kind=None):
    """The result of every candidate, or of the likeliest of one kind."""

    def run(name):
        return conv(**call, algorithm=name, search="heuristic")

    with conformance.terse_errors():
        offered = conformance.offered(eight_bit, "forward", lambda _: run("eight_bit:none"))
    names, found = [one.name for one in offered], {}
    for name in names if kind is None else [name for name in names if kind in name][:1]:
        with torchconv.record() as calls:
            found[name] = run(name)
        assert [ran.algorithm for ran in calls] == [name]
    assert found
    return found


def check(call, kind=None):
    found = results(call, kind)
    for result in found.values():
        assert_right(result, call)
    return found


@pytest.mark.parametrize("name", CASES)
def test_int8_sums_are_exact(kernel_device, name):
    call = draw(CASES[name], INT8, kernel_device, terms=())
    exact = expected(**call).float()
    for algorithm, result in results(call).items():
        assert torch.equal(result, exact), algorithm


@pytest.mark.parametrize("name", ["dense", "odd", "small_groups"])
@every_dtype
def test_the_whole_epilogue_in_eight_bits(kernel_device, name, dtype):
    check(draw(CASES[name], dtype, kernel_device, "nhwc", EVERYTHING, dtype, activation="relu"))


@every_kernel
@pytest.mark.parametrize(
    ("dtype", "terms", "out_dtype", "residual_dtype", "per_channel"),
    [
        (INT8, EVERYTHING, INT8, torch.float16, False),
        (INT8, ("scale", "residual"), torch.float16, INT8, True),
        (INT8, ("scale", "bias", "residual"), torch.bfloat16, torch.float32, False),
        (FLOAT8, ("scale", "out_scale"), FLOAT8, None, True),
        (FLOAT8, EVERYTHING, torch.float32, torch.bfloat16, False),
    ],
)
def test_parts_of_the_epilogue(
    kernel_device, kernel, dtype, terms, out_dtype, residual_dtype, per_channel
):
    arguments = (terms, out_dtype, residual_dtype, per_channel)
    check(draw(SMALL[kernel], dtype, kernel_device, "nhwc", *arguments), kernel)


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_activations(kernel_device, activation):
    terms = ("scale", "bias", "out_scale")
    check(draw(SMALL["stream"], INT8, kernel_device, terms=terms, activation=activation), "stream")


@pytest.mark.parametrize("name", ["strided", "one_window", "small_groups", "stem"])
def test_channels_first_tensors(kernel_device, name):
    found = check(draw(CASES[name], INT8, kernel_device, "nchw", EVERYTHING, INT8), "tiles")
    assert all(result.is_contiguous() for result in found.values())


@every_kernel
@every_dtype
def test_ties_limits_and_nan(kernel_device, kernel, dtype):
    call = draw(SMALL[kernel], dtype, kernel_device, terms=(), out_dtype=dtype)
    values = [0.5, 1.5, 2.5, 17.0, 19.0, 127.5, 128.5, 460.0, 480.0, 1e10, torch.inf, torch.nan]
    bias = torch.tensor(values, device=kernel_device)
    bias = torch.cat([bias, -bias] * 2)
    call |= {"bias": bias, "scale": bias.new_zeros(())}
    for activation in (None, "relu"):
        exact = ACTIVATIONS[activation](bias)
        exact = rounded(exact.nan_to_num() if dtype == INT8 else exact, dtype).float()
        for result in results(call | {"activation": activation}, kernel).values():
            found = result.float().movedim(1, -1)
            torch.testing.assert_close(
                found, exact.expand_as(found), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.parametrize("kernel", SMALL)
def test_float8_where_triton_does_not_stage_the_sums(kernel_device, monkeypatch, kernel):
    monkeypatch.setattr(Target, "stages_float8_sums", False)
    size = 3 if kernel == "tiles" else 1
    check(draw(Case((2, 256, 4, 5), (16, 256, size, size)), FLOAT8, kernel_device, "nhwc"), kernel)


@every_dtype
def test_a_long_sum_of_one_sign(kernel_device, dtype):
    """Its int8 sum is past float32's integers, and Hopper would truncate its float8 sum."""
    call = draw(Case((1, 1024, 4, 4), (16, 1024, 3, 3)), dtype, kernel_device, terms=())
    for name in ("input", "weight"):
        call[name] = in_layout(rounded(call[name].float().abs() + 32, dtype), "nhwc")
    found, exact = check(call, "tiles"), expected(**call)
    assert exact.min() > 2**24
    assert dtype == FLOAT8 or all(torch.equal(result, exact.float()) for result in found.values())


@pytest.mark.gpu
@every_dtype
@pytest.mark.parametrize(
    "case",
    [
        Case((32, 256, 14, 14), (256, 256, 3, 3), padding=1),
        Case((16, 64, 56, 56), (64, 64, 1, 1)),
        Case((32, 256, 14, 14), (1024, 256, 1, 1)),
    ],
)
def test_many_blocks_repeat_bit_for_bit(kernel_device, case, dtype):
    call = draw(case, dtype, kernel_device, "nhwc", EVERYTHING, dtype, activation="relu")
    for first, again in zip(check(call).values(), results(call).values(), strict=True):
        assert torch.equal(first.view(INT8), again.view(INT8))


def problem_on_gpu(geometry, dtype):
    problem = offline.problem_on_gpu(geometry, "forward", dtype, "nhwc")
    vector = Operand.packed(geometry.weight[:1], "nchw", torch.float32)
    epilogue = {"bias": vector, "residual": problem.result, "activation": Activation("relu")}
    return replace(problem, scale=vector, residual_scale=vector, **epilogue)


def square(batch, channels, side, outputs, size):
    shapes = (batch, channels, side, side), (outputs, channels, size, size)
    return Geometry(*shapes, (1, 1), (size // 2, size // 2), (1, 1), 1)


@pytest.mark.parametrize(
    ("geometry", "options", "reason"),
    [
        (square(1, 16, 8, 16, 3), {"layout": "nchw"}, "only in nhwc"),
        (square(1, 16, 8, 16, 3), {"tensor_cores": False}, "tensor cores"),
        (square(1, 2**17, 8, 16, 1), {}, "overflow"),
        (square(128, 16, 1024, 16, 3), {}, "32 bits"),
        (square(600, 3, 1024, 3, 3), {}, "32 bits"),  # once it is padded
    ],
)
def test_refusals(geometry, options, reason):
    problem = problem_on_gpu(geometry, INT8)
    policy = Policy.resolve(options, problem, TorchFlags(tf32=True, deterministic=False))
    with offline.collecting(), pytest.raises(Refusal, match=reason):
        next(eight_bit.candidates(problem, policy, Effort.QUICK)).build()


def test_a_search_tries_tiles_that_fill_the_gpu():
    def first(batch):
        problem = problem_on_gpu(square(batch, 512, 7, 512, 3), INT8)
        found = offline.kernels_of(eight_bit, replace(problem, residual=None, residual_scale=None))
        return [dict(found[0].constants)[side] for side in ("ROWS", "COLUMNS")]

    assert [first(batch) for batch in (1, 64, 256)] == [[64, 64], [64, 128], [128, 128]]


def test_new_sizes_need_no_new_kernels():
    def found(batch, side):
        problem = problem_on_gpu(square(batch, 128, side, 256, 3), INT8)
        return set(offline.kernels_of(eight_bit, problem, Effort.EXHAUSTIVE))

    assert found(64, 28) == found(3, 17) != set()


def one_of_each(dtype, capability):
    problems = (problem_on_gpu(square(64, 256, 28, 256, size), dtype) for size in (1, 3))
    found = [offline.kernels_of(eight_bit, one, capability=capability)[0] for one in problems]
    assert len({kernel.name for kernel in found}) == 2
    return found


def compile_kernels():
    for capability in (80, 90):
        offline.compile_all(one_of_each(INT8, capability), [capability])


def test_compiles_for_ampere_and_hopper():
    offline.in_fresh_process(compile_kernels)
