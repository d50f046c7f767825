from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.backends import conformance
from tests.backends.conformance import ARITHMETICS, pinned
from tests.kernels import offline
from tests.reference import Case, in_layout
from torchconv.backends import thin
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit import target
from torchconv.problem import DIRECTIONS, Activation, Geometry

pytestmark = pytest.mark.usefixtures("poisoned")

CASES = {
    "stem": (Case((2, 3, 7, 19), (10, 3, 7, 7), stride=2, padding=3), "nhwc"),
    "volume": (Case((2, 1, 4, 3, 8), (24, 1, 3, 2, 3), (2, 1, 1), (1, 0, 1)), "nchw"),
    "waveform": (Case((2, 1, 353), (72, 1, 10), stride=5), "nhwc"),
    "to_rgb": (Case((1, 32, 3, 136), (3, 32, 3, 3), padding=1), "nchw"),
    "dilated": (Case((2, 19, 7, 9), (2, 19, 2, 3), padding=(1, 2), dilation=(2, 3)), "nhwc"),
}
# Too slow for the interpreter.
LARGER_CASES = {
    "stem": (Case((9, 3, 150, 208), (64, 3, 7, 7), stride=2, padding=3), "nchw"),
    "video": (Case((2, 3, 9, 61, 150), (32, 3, 3, 3, 3), (1, 2, 2), 1), "nhwc"),
    "nine_outputs": (Case((50, 80, 19, 19), (9, 80, 3, 3), padding=1), "nhwc"),
}
# One for each way of numbering a slab, and of keeping what windows share.
SLIDING_CASES = {
    "odd": (Case((1, 17, 2, 7), (37, 17, 2, 2), padding=(0, 1)), "nchw"),
    "pairs": (Case((2, 22, 2, 5), (18, 22, 3, 3), padding=(1, 2), dilation=(1, 2)), "nhwc"),
    "depth": (Case((1, 3, 3, 5, 7), (10, 3, 3, 3, 3), (1, 2, 2), (0, 1, 1)), "nchw"),
}
LARGER_SLIDING_CASES = {
    "odd": (Case((9, 35, 61, 56), (70, 35, 3, 3), padding=1), "nchw"),
    "odd_nhwc": (Case((9, 35, 61, 45), (70, 35, 3, 3), padding=1), "nhwc"),
    "vectors": (Case((21, 64, 56, 56), (64, 64, 3, 3), padding=1), "nhwc"),
    "many_strips": (Case((3, 16, 5, 101, 400), (104, 16, 3, 1, 3), padding=(1, 0, 1)), "nhwc"),
}
EPILOGUE = ("bias", "residual", "relu")


def check(device, case, layout, direction, arithmetic="float16", one_sign=False):
    """The names of the candidates that ran. All of them were right."""
    tensors = case.tensors(device, ARITHMETICS[arithmetic].dtype, layout)
    tensors = [t.abs() for t in tensors] if one_sign else tensors
    epilogue = EPILOGUE if direction == "forward" else ()
    ran = conformance.check(thin, case, direction, arithmetic, tensors, epilogue, layout=layout)
    return {name.removeprefix("thin:") for name in ran}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", CASES)
def test_every_candidate_is_right(kernel_device, case, direction):
    assert check(kernel_device, *CASES[case], direction) & {"padded", "strips"}


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", LARGER_CASES)
def test_blocks_that_take_many_tiles(kernel_device, case, direction):
    assert check(kernel_device, *LARGER_CASES[case], direction) & {"padded", "strips"}


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("case", "arithmetic"), [("stem", "tf32"), ("to_rgb", "bfloat16")])
def test_other_precisions(kernel_device, case, arithmetic, direction):
    assert check(kernel_device, *CASES[case], direction, arithmetic) & {"padded", "strips"}


@pytest.mark.parametrize("one_sign", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", ["stem", "to_rgb"])
def test_split_operands(kernel_device, case, direction, one_sign):
    ran = check(kernel_device, *CASES[case], direction, "float32", one_sign)
    assert ran & {"padded", "strips"}


@pytest.mark.parametrize(
    ("case", "kib", "name"),
    [
        (Case((1, 3, 9, 21), (40, 3, 7, 7), stride=2, padding=3), 40, "padded"),
        (Case((1, 32, 3, 9), (40, 32, 3, 3), padding=1), 40, "sliding"),
    ],
)
def test_tilings_that_have_shrunk(kernel_device, monkeypatch, case, kib, name):
    gpu = replace(target.of(kernel_device), shared_bytes=kib * 1024)
    monkeypatch.setattr(target, "of", lambda _: gpu)
    tensors = case.tensors(kernel_device, torch.float16, "nhwc")
    only = [f"thin:{name}"]
    assert conformance.check(thin, case, "forward", "float16", tensors, EPILOGUE, lambda _: only)


@pytest.mark.parametrize(
    ("case", "direction"), [("odd", "forward"), ("pairs", "grad_input"), ("depth", "forward")]
)
def test_sliding_windows(kernel_device, case, direction):
    assert "sliding" in check(kernel_device, *SLIDING_CASES[case], direction)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", ["forward", "grad_input"])
@pytest.mark.parametrize("case", ["odd_nhwc", "vectors"])
def test_blocks_that_slide_down_several_strips(kernel_device, case, direction):
    assert "sliding" in check(kernel_device, *LARGER_SLIDING_CASES[case], direction)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "arithmetic"),
    [("odd", "bfloat16"), ("many_strips", "float16"), ("many_strips", "tf32")],
)
def test_sliding_in_each_precision(kernel_device, case, arithmetic):
    assert "sliding" in check(kernel_device, *LARGER_SLIDING_CASES[case], "forward", arithmetic)


def test_slides_down_a_channels_last_copy(kernel_device):
    case = Case((1, 24, 2, 8), (16, 24, 2, 1))
    tensors = case.tensors(kernel_device, torch.float16, "nchw")
    ran = conformance.check(thin, case, "forward", "float16", tensors, EPILOGUE)
    assert "thin:sliding_copy" in ran


@pytest.mark.parametrize("channels", [2, 3])
def test_nan_above_a_sliding_window_stays_out(kernel_device, channels):
    case = Case((1, channels, 5, 5), (9, channels, 3, 3), stride=2)
    input, weight, *_ = case.tensors(kernel_device, torch.float16, "nhwc")
    input[:, :, 1] = float("nan")
    result = pinned("thin:sliding", input, weight, stride=2)
    assert result[:, :, 0].isnan().all()
    assert result[:, :, 1].isfinite().all()


@pytest.mark.parametrize("direction", ["forward", "grad_weight"])
def test_channels_that_start_between_vectors(kernel_device, direction):
    case = Case((2, 1, 260), (128, 1, 3))
    assert "aligned" in check(kernel_device, case, "nchw", direction)


def test_transposed_with_an_epilogue(kernel_device):
    case = Case((1, 16, 3, 70), (16, 3, 4, 4), stride=2, padding=1, output_padding=(1, 0))
    assert "strips" in check(kernel_device, case, "nhwc", "forward")


@pytest.mark.parametrize("direction", ["grad_input", "grad_weight"])
def test_few_outputs_with_more_padding_than_filter(kernel_device, direction):
    case = Case((1, 9, 4, 5), (1, 9, 2, 3), padding=(3, 1))
    assert check(kernel_device, case, "nchw", direction) >= {"direct", "padded"}


def test_nan_stays_within_the_filters_reach(kernel_device):
    input, weight, *_ = CASES["to_rgb"][0].tensors(kernel_device, torch.float16)
    input = in_layout(input.repeat(1, 1, 3, 1)[..., :8], "nchw")
    input[0, 5, 2, 4] = float("nan")
    result = pinned("thin:strips", input, weight, padding=1)
    expected = F.conv2d(input.double().cpu(), weight.double().cpu(), padding=1)
    assert torch.equal(result.isnan().cpu(), expected.isnan())


@pytest.mark.gpu
def test_the_weight_gradient_repeats_bit_for_bit(kernel_device):
    case, layout = LARGER_CASES["stem"]
    tensors = case.tensors(kernel_device, torch.float16, layout)
    options = {"algorithm": {"grad_weight": "thin:padded"}, "deterministic": True}
    first, *others = (case.run(torchconv, "grad_weight", tensors, **options) for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


def problem(input, weight, direction="forward", stride=1, dtype=torch.float16, layout="nchw"):
    rank, groups = len(input) - 2, input[1] // weight[1]
    geometry = Geometry(input, weight, (stride,) * rank, (1,) * rank, (1,) * rank, groups)
    return offline.problem_on_gpu(geometry, direction, dtype, layout)


@pytest.mark.parametrize(
    ("refused", "options", "reason"),
    [
        (problem((1, 128, 8, 8), (32, 128, 3, 3)), {}, "few inputs or few outputs"),
        (problem((1, 6, 8, 8), (32, 3, 3, 3)), {}, "one group"),
        (problem((1, 32, 8, 8), (3, 32, 3, 3), stride=2), {}, "stride"),
        (problem((1, 1, 99, 99), (1, 1, 51, 51)), {}, "registers"),
        (problem((512, 3, 256, 256), (64, 3, 3, 3)), {}, "32 bits"),
        (problem((1, 3, 8, 8), (32, 3, 3, 3)), {"tensor_cores": False}, "tensor cores"),
    ],
)
def test_refusals(refused, options, reason):
    with pytest.raises(Refusal, match=reason):
        offline.kernels_of(thin, refused, **options)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("weight", [(32, 3, 3, 3), (3, 32, 3, 3)])
def test_operands_are_read_in_the_precision_asked_for(weight, direction):
    wider = problem((1, weight[1], 8, 8), weight, direction, dtype=torch.float32)
    found = offline.kernels_of(thin, wider, Effort.EXHAUSTIVE, precision="float16")
    found = [kernel for kernel in found if kernel.name.startswith("torchconv.kernels.thin")]
    assert {kernel.signature[0][1] for kernel in found if "_add" not in kernel.name} == {"*fp16"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["direct", "sliding"])
def test_float32_tensors_in_half_precision(kernel_device, name):
    input = torch.randint(-3, 4, (2, 3, 8, 8), device=kernel_device).float()
    weight = torch.randint(-3, 4, (16, 3, 3, 3), device=kernel_device).float()
    result = pinned(f"thin:{name}", input, weight, precision="float16")
    assert torch.equal(result.cpu(), F.conv2d(input.cpu(), weight.cpu()))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_batch_and_size_do_not_recompile(direction):
    small, large = (
        offline.kernels_of(thin, problem(input, (64, 3, 3, 3), direction))
        for input in [(1, 3, 16, 24), (37, 3, 200, 640)]
    )
    assert small
    assert set(small) == set(large)


def compile_thin():
    problems = [
        problem((8, 3, 64, 64), (64, 3, 3, 3), direction, dtype=dtype, layout=layout)
        for direction, dtype, layout in [
            ("forward", torch.bfloat16, "nchw"),
            ("grad_input", torch.float32, "nhwc"),
            ("grad_weight", torch.float16, "nhwc"),
        ]
    ]
    found = {k.name: k for each in problems for k in offline.kernels_of(thin, each)}
    kept_sums = problem((8, 32, 64, 64), (32, 32, 3, 3), layout="nhwc")
    kept_sums = replace(kept_sums, residual=kept_sums.result, activation=Activation("relu"))
    offline.compile_all([*found.values(), *offline.kernels_of(thin, kept_sums)])


def test_compiles_for_ampere_and_hopper():
    offline.in_fresh_process(compile_thin)
