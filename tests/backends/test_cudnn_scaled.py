from dataclasses import replace
from unittest import mock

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
from tests.reference import Case, in_layout
from torchconv.backends import cudnn
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.jit import extension, target
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Activation, Geometry, Operand
from torchconv.quantized import conv

CASES = {
    "1d_dilated": Case((3, 16, 41), (32, 16, 5), padding=4, dilation=2),
    "3x3": Case((4, 32, 12, 10), (16, 32, 3, 3), padding=1),
    "odd_strided": Case((3, 3, 15, 14), (7, 3, 5, 3), stride=(2, 3), padding=(2, 0)),
    "grouped": Case((2, 64, 9, 9), (64, 32, 3, 3), stride=2, padding=1, groups=2),
    "3d": Case((2, 16, 5, 6, 7), (16, 16, 3, 3, 3), stride=(1, 1, 2), padding=1),
}

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["int8", "float8"])


def results(call, engines=1):
    """From the likeliest plan of each of the likeliest engines, as each takes seconds to build."""

    def run(name):
        return conv(**call, algorithm=name, search="heuristic")

    with conformance.terse_errors():
        offered = conformance.offered(cudnn, "forward", lambda _: run("cudnn:none"))
    names = {}
    for candidate in offered:
        names.setdefault(candidate.name.partition("_k")[0], candidate.name)
    names = list(names.values())[:engines]
    with torchconv.record() as calls:
        found = [run(name) for name in names]
    assert len(names) == engines and [ran.algorithm for ran in calls] == names
    return found


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned")
class TestOnAGpu:
    @pytest.mark.parametrize(
        ("case", "dtype"), [*((case, INT8) for case in CASES), ("odd_strided", FLOAT8)], ids=str
    )
    def test_the_whole_epilogue(self, case, dtype):
        call = draw(CASES[case], dtype, "cuda", "nchw", EVERYTHING, dtype, activation="relu")
        assert_right(*results(call), call)

    @pytest.mark.parametrize(
        ("dtype", "terms", "out_dtype", "residual_dtype", "activation"),
        [
            (INT8, ("scale", "bias", "residual"), torch.float16, torch.float16, "leaky_relu"),
            (INT8, ("scale", "residual", "out_scale"), torch.float32, INT8, "relu6"),
            (INT8, EVERYTHING, INT8, torch.float32, "gelu"),
            (FLOAT8, EVERYTHING, torch.bfloat16, FLOAT8, "silu"),
        ],
        ids=str,
    )
    def test_scales_per_tensor(self, dtype, terms, out_dtype, residual_dtype, activation):
        kinds = (terms, out_dtype, residual_dtype)
        call = draw(CASES["3x3"], dtype, "cuda", "nhwc", *kinds, False, activation)
        assert_right(*results(call), call)

    @pytest.mark.parametrize("per_channel", [True, False])
    @pytest.mark.parametrize("terms", [EVERYTHING[:2], EVERYTHING[:3], EVERYTHING[:4]], ids=str)
    @pytest.mark.parametrize("activation", ["relu", None])
    def test_a_search_on_what_the_classic_fused_call_takes(self, terms, per_channel, activation):
        kinds = (terms, INT8, INT8, per_channel, activation)
        call = draw(Case((4, 16, 16, 16), (16, 16, 1, 1)), INT8, "cuda", "nhwc", *kinds)
        with torchconv.record() as calls:
            assert_right(conv(**call, search="quick"), call)
        assert calls[0].backend in ("cudnn", "eight_bit")

    @every_dtype
    def test_a_long_sum_of_one_sign(self, dtype):
        """Its int8 sum is past float32's integers, and Hopper would truncate its float8 sum."""
        call = draw(Case((2, 2048, 5, 5), (16, 2048, 3, 3)), dtype, "cuda", terms=())
        for name in ("input", "weight"):
            call[name] = in_layout(rounded(call[name].float().abs() + 32, dtype), "nhwc")
        exact = expected(**call)
        assert exact.min() > 2**24
        for result in results(call, engines=2):
            assert_right(result, call)
            assert dtype == FLOAT8 or torch.equal(result, exact.float())

    @every_dtype
    def test_ties_and_limits(self, dtype):
        call = draw(CASES["3x3"], dtype, "cuda", terms=(), out_dtype=dtype)
        bias = torch.tensor([0.5, 1.5, 2.5, 17, 19, 127.5, 480, 1e10], device="cuda")
        bias = torch.cat([bias, -bias])
        (result,) = results(call | {"bias": bias, "scale": bias.new_zeros(())})
        assert (result.float().movedim(1, -1) == rounded(bias, dtype).float()).all()


def offers(geometry, result=INT8, activation="none", compiles=True, **options):
    """The candidates of a cuDNN that suggests five plans, and the weight that it is told of."""
    problem = offline.problem_on_gpu(geometry, "forward", INT8, "nhwc")
    problem = replace(
        problem,
        result=replace(problem.result, dtype=result),
        scale=Operand((1,), (1,), torch.float32),
        activation=Activation(activation),
    )
    module = mock.Mock(LibraryError=OSError, Tensor=lambda shape, _: shape)
    module.Graph().suggest.return_value = [(4, {24: knob}) for knob in range(5)]
    others = ("down_converts", "reduced_precision_reduction", "fft", "winograd", "nondeterministic")
    module.Graph().notes.return_value = mock.Mock(compiles=compiles, **dict.fromkeys(others, False))
    policy = Policy.resolve(options, problem, TorchFlags(tf32=True, deterministic=False))
    module.cudnn_version.return_value, module.cublas_version.return_value = 91900, 130100
    with (
        mock.patch.object(extension, "load", lambda: module),
        mock.patch.object(target, "of", lambda _: mock.Mock(capability=90)),
    ):
        return list(cudnn.candidates(problem, policy, Effort.QUICK)), module.Convolution.call_args[
            0
        ][3]


def square(inputs, outputs, groups=1, batch=2):
    shapes = (batch, inputs, 8, 8), (outputs, inputs // groups, 3, 3)
    return Geometry(*shapes, (1, 1), (1, 1), (1, 1), groups)


@pytest.mark.parametrize(
    ("geometry", "result", "channels"),
    [
        (square(3, 7), INT8, (16, 16)),
        (square(35, 70), torch.float16, (72, 48)),
        (square(8, 8, groups=2), INT8, (8, 4)),
    ],
)
def test_ungrouped_channels_are_padded(geometry, result, channels):
    assert offers(geometry, result)[1][:2] == channels


def test_a_quick_search_compiles_three_plans():
    efforts = [candidate.effort for candidate in offers(square(16, 16))[0]]
    assert efforts == [Effort.QUICK] * 3 + [Effort.EXHAUSTIVE] * 2


def test_precompiled_engines_are_refused():
    candidates = offers(square(16, 16), compiles=False)[0]
    assert len(candidates) == 5
    for candidate in candidates:
        with pytest.raises(Refusal, match="can crash the process"):
            candidate.build()


@pytest.mark.parametrize(
    ("geometry", "keywords", "reason"),
    [
        (square(16, 16), {"layout": "nchw"}, "only in NHWC"),
        (square(16, 16), {"activation": "hardswish"}, "hardswish"),
        (square(16, 16), {"algorithm": "fft"}, "cudnn:fused_eng"),
        (square(16, 16), {"precision": "float16"}, "multiplied in int8"),
        (square(16, 16, groups=16), {}, "no depthwise"),
        (square(2**14, 16), {}, "overflow int32"),
        (square(16, 16, batch=2**19), {"result": torch.float32}, "2 GiB"),
        (square(1, 1, batch=2**21), {}, "2 GiB"),  # once it is padded
    ],
)
def test_refusals(geometry, keywords, reason):
    with pytest.raises(Refusal, match=reason):
        offers(geometry, **keywords)
