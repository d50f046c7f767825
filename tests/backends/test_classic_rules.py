from dataclasses import replace

import pytest
import torch

import torchconv
from tests.kernels.offline import problem_on_gpu
from torchconv.backends.cudnn import classic_rules
from torchconv.errors import cudnn_refusal
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Geometry

PLAIN = Geometry((2, 8, 12, 12), (8, 8, 3, 3), (1, 1), (1, 1), (1, 1), 1)
VOLUME = Geometry((2, 8, 6, 6, 6), (8, 8, 3, 3, 3), (1, 1, 1), (1, 1, 1), (1, 1, 1), 1)
TRUE_HALF = {"precision": "float16", "accumulate": "float16"}

REFUSALS = [
    ("direct", PLAIN, {}, "never implemented"),
    ("fft", VOLUME, {}, "it has no 3D form"),
    ("fft", replace(PLAIN, stride=(1, 2)), {}, "it needs stride 1"),
    ("fft", replace(PLAIN, dilation=(2, 2)), {}, "it needs dilation 1"),
    ("fft", replace(PLAIN, input=(1, 8, 300, 12)), {}, "at most 256 a side"),
    ("fft", replace(PLAIN, padding=(3, 0)), {}, "less padding than the filter's size"),
    ("fft", PLAIN, {"layout": "nhwc"}, "it needs NCHW"),
    ("fft", PLAIN, {"precision": "bfloat16"}, "it has no bfloat16 form"),
    ("fft_tiling", replace(PLAIN, input=(1, 8, 40, 40), weight=(8, 8, 33, 3)), {}, "at most 32"),
    ("winograd_nonfused", replace(PLAIN, weight=(8, 8, 7, 7)), {}, "a 3x3 or 5x5 filter"),
    ("gemm", PLAIN, TRUE_HALF, "it cannot accumulate in float16"),
    ("implicit_precomp_gemm", VOLUME, TRUE_HALF, "it cannot accumulate in float16 in 3D"),
]


def broken(name, geometry, options):
    problem = problem_on_gpu(geometry, "forward", torch.float32, "nchw")
    policy = Policy.resolve(options, problem, TorchFlags(tf32=True, deterministic=False))
    return classic_rules.broken(problem, policy, options.get("layout", "nchw"), name)


@pytest.mark.parametrize(("name", "geometry", "options", "cause"), REFUSALS)
def test_names_only_the_rule_that_is_broken(name, geometry, options, cause):
    [found] = broken(name, geometry, options)
    assert cause in found


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "geometry", "options", "cause"), REFUSALS)
def test_the_error_carries_the_cause(name, geometry, options, cause):
    x, w = (torch.randn(shape, device="cuda") for shape in (geometry.input, geometry.weight))
    steps = geometry.stride, geometry.padding, geometry.dilation
    convolve = getattr(torchconv, f"conv{geometry.rank}d")
    with pytest.raises(torchconv.UnsupportedError, match=cause):
        convolve(x, w, None, *steps, algorithm=name, **{"layout": "nchw"} | options)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (
            "CUDNN_STATUS_NOT_SUPPORTED_ARCH_MISMATCH",
            "it has no kernel for this generation of GPU "
            "(cuDNN answers NOT_SUPPORTED_ARCH_MISMATCH)",
        ),
        ("CUDNN_STATUS_NEW: a\n  reason", "it failed (cuDNN answers NEW: a reason)"),
        ("it takes 32-bit sizes", "it takes 32-bit sizes"),
    ],
)
def test_a_status_is_put_into_words(message, cause):
    assert str(cudnn_refusal(RuntimeError(message))) == cause
