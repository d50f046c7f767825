"""On a GPU, an explicit option is honoured or it raises. Elsewhere it is passed over."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import torchconv
from tests.reference import Case, relative_error
from torchconv import UnsupportedError
from torchconv.problem import DIRECTIONS
from torchconv.tuning import memo

DENSE = Case((8, 64, 14, 14), (64, 64, 3, 3), padding=1)
FULL_WINDOW_7X7 = Case((9000, 256, 7, 7), (1024, 256, 7, 7))
VIDEO_STEM_3D = Case((1, 3, 32, 224, 224), (32, 3, 3, 3, 3), stride=(1, 2, 2), padding=1)


def run(case, direction, tensors, **options):
    with torchconv.record() as calls:
        return case.run(torchconv, direction, tensors, **options), calls[-1]


def peak_bytes(function):
    """The most bytes asked of the allocator at once, before it rounds them up."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = function()
    return result, torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def test_a_cpu_passes_over_options_for_a_gpu():
    tensors = DENSE.tensors("cpu")
    options = {"precision": "fp16", "accumulate": "fp16", "tensor_cores": True}
    for algorithm in ("fft", "cudnn:eng1_k2=3"):
        result, call = run(
            DENSE, "forward", tensors, algorithm=algorithm, workspace_limit=0, **options
        )
        assert (call.backend, call.precision, call.accumulate) == ("aten", "float32", "float32")
        assert torch.equal(result, DENSE.run(F, "forward", tensors))


def test_an_unknown_backend_is_a_value_error(device):
    with pytest.raises(ValueError, match=r"algorithm='cudn:eng1'.*cudnn"):
        DENSE.run(torchconv, "forward", DENSE.tensors(device), algorithm="cudn:eng1")


@pytest.mark.gpu
def test_no_workspace_allocates_nothing_but_the_result():
    x, w, *_ = FULL_WINDOW_7X7.tensors("cuda")
    torchconv.conv2d(x, w, workspace_limit=0)  # The search has test tensors of its own.
    result, peak = peak_bytes(lambda: torchconv.conv2d(x, w, workspace_limit=0))
    assert peak == result.nbytes
    assert relative_error(result.flatten(1), x.flatten(1).double() @ w.flatten(1).double().T) < 1e-3


@pytest.mark.gpu
def test_fft_over_the_limit_names_its_need_and_an_algorithm_that_fits():
    x, w, *_ = FULL_WINDOW_7X7.tensors("cuda")
    options = {"layout": "nchw", "workspace_limit": "1GiB"}
    with pytest.raises(UnsupportedError, match="21,285,044,224 bytes") as raised:
        torchconv.conv2d(x, w, algorithm="fft", **options)
    advised = re.search(r"changes: algorithm='(\w+)'", str(raised.value))[1]
    with torchconv.record() as calls:
        torchconv.conv2d(x, w, algorithm=advised, **options)
    assert calls[0].algorithm == advised
    assert calls[0].workspace_bytes <= 2**30


@pytest.mark.gpu
def test_true_half_runs_where_every_classic_algorithm_refuses():
    tensors = VIDEO_STEM_3D.tensors("cuda", torch.float16)
    result, call = run(VIDEO_STEM_3D, "forward", tensors, accumulate="float16")
    assert (call.accumulate, call.algorithm[:9]) == ("float16", "cudnn:eng")
    assert relative_error(result, VIDEO_STEM_3D.exact("forward", tensors)) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [2**20, 2**30])
def test_workspace_counts_casts_and_layout_copies(limit):
    tensors = DENSE.tensors("cuda")
    options = {"precision": "float16", "layout": "nhwc", "workspace_limit": limit}
    run(DENSE, "forward", tensors, **options)
    (result, call), peak = peak_bytes(lambda: run(DENSE, "forward", tensors, **options))
    copies = (tensors[0].nbytes + tensors[1].nbytes) // 2
    assert max(peak - result.nbytes, copies) <= call.workspace_bytes <= limit


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("float32", 0, 2e-6), ("tf32", 1e-4, 1e-3), ("float16", 1e-4, 1e-3), ("bfloat16", 1e-3, 8e-3)],
)
def test_precision_is_what_the_operands_are_multiplied_in(direction, precision, least, most):
    tensors = DENSE.tensors("cuda")
    # PyTorch's own setting is the opposite one. TF32 is otherwise only a permission.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=precision != "tf32"):
        tensor_cores = True if precision == "tf32" else None
        result, call = run(
            DENSE, direction, tensors, precision=precision, tensor_cores=tensor_cores
        )
    assert (result.dtype, call.precision) == (torch.float32, precision)
    assert least < relative_error(result, DENSE.exact(direction, tensors)) < most


@pytest.mark.gpu
def test_automatic_precision_follows_pytorchs_tf32_setting():
    tensors = DENSE.tensors("cuda")
    for allowed, precision in [(True, "tf32"), (False, "float32"), (True, "tf32")]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            assert run(DENSE, "forward", tensors)[1].precision == precision


@pytest.mark.gpu
def test_forbidding_tensor_cores_gives_full_float32():
    tensors = DENSE.tensors("cuda")
    result, _ = run(DENSE, "forward", tensors, tensor_cores=False)
    assert relative_error(result, DENSE.exact("forward", tensors)) < 2e-6


@pytest.mark.gpu
def test_accumulate_applies_to_the_forward_pass_alone():
    tensors = DENSE.tensors("cuda", torch.float16, "nhwc")
    with torchconv.record() as calls:
        DENSE.run(torchconv, "grad_input", tensors, accumulate="half")
    assert [call.accumulate for call in calls] == ["float16", "float32"]
    exact = DENSE.exact("forward", tensors)
    half, single = (run(DENSE, "forward", tensors, accumulate=a)[0] for a in ("half", "float"))
    assert relative_error(half, exact) > 2 * relative_error(single, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_deterministic_repeats_bit_for_bit_and_times_nothing(direction, monkeypatch):
    monkeypatch.delattr("torchconv.tuning.measure.time_plan")
    tensors = DENSE.tensors("cuda")
    first, _ = run(DENSE, direction, tensors, deterministic=True)
    for _ in range(5):
        memo.clear_all()
        assert torch.equal(run(DENSE, direction, tensors, deterministic=True)[0], first)


@pytest.mark.gpu
def test_a_recorded_name_can_be_pinned_and_bypasses_aten():
    tensors = DENSE.tensors("cuda", torch.float16)
    result, call = run(DENSE, "forward", tensors, epilogue=["bias"], workspace_limit="1GiB")
    pin = {"algorithm": call.algorithm, "layout": call.layout}
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        again, pinned = run(DENSE, "forward", tensors, epilogue=["bias"], **pin)
    assert pinned.algorithm == call.algorithm
    torch.testing.assert_close(again, result)
    assert not [event.name for event in profiler.events() if "conv" in event.name]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "cause", "remedy"),
    [
        ({"algorithm": "direct"}, "never implemented", {"algorithm": "implicit_precomp_gemm"}),
        ({"algorithm": "algo_3"}, "for this pass are", {"algorithm": "implicit_precomp_gemm"}),
        ({"algorithm": "cudnn:eng9999"}, "cuDNN answers", {"algorithm": "implicit_precomp_gemm"}),
        ({"algorithm": "cudnn:best"}, "names such as", {"algorithm": "implicit_precomp_gemm"}),
        ({"algorithm": "aten", "workspace_limit": 0}, "unknown", {"workspace_limit": "auto"}),
        ({"algorithm": "aten", "precision": "float32"}, "TF32 setting", {"precision": "auto"}),
        ({"accumulate": "float16"}, "cannot accumulate tf32", {"precision": "float16"}),
        (
            {"tensor_cores": True, "precision": "float32", "algorithm": "implicit_precomp_gemm"},
            "full float32",
            {"tensor_cores": "auto"},
        ),
        ({"tensor_cores": False, "precision": "tf32"}, "only on tensor", {"precision": "auto"}),
        ({"precision": "float16", "workspace_limit": 0}, "limit is 0", {"precision": "auto"}),
    ],
)
def test_a_refusal_names_its_cause_and_a_change_that_works(options, cause, remedy):
    tensors = DENSE.tensors("cuda")
    with pytest.raises(UnsupportedError, match=cause) as raised:
        run(DENSE, "forward", tensors, **options)
    [(name, value)] = remedy.items()
    assert f"{name}={value!r}" in str(raised.value).splitlines()[-1]
    result, _ = run(DENSE, "forward", tensors, **options | remedy)
    assert relative_error(result, DENSE.exact("forward", tensors)) < 2e-2


@pytest.mark.gpu
def test_deterministic_refuses_an_algorithm_with_atomics():
    options = {"algorithm": {"grad_weight": "algo_0"}}
    with (
        torch.backends.cudnn.flags(enabled=True, deterministic=True),
        pytest.raises(UnsupportedError, match=r"(?s)not deterministic.*'grad_weight': 'algo_1'"),
    ):
        run(DENSE, "grad_weight", DENSE.tensors("cuda"), **options)
