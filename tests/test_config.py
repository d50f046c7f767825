import threading

import pytest
import torch

import torchconv
from torchconv import config
from torchconv.spelling import canonical


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("precision", torch.float16, "float16"),
        ("precision", "FP16", "float16"),
        ("precision", "half", "float16"),
        ("precision", "bf16", "bfloat16"),
        ("precision", "TF32", "tf32"),
        ("layout", torch.channels_last, "nhwc"),
        ("layout", torch.channels_last_3d, "nhwc"),
        ("layout", torch.contiguous_format, "nchw"),
        ("layout", "NDHWC", "nhwc"),
        ("search", " Exhaustive", "exhaustive"),
        ("algorithm", "CUDNN_CONVOLUTION_FWD_ALGO_FFT", {"forward": "fft"}),
        ("algorithm", "cudnn:ENG1_k2=-1", {"forward": "cudnn:eng1_k2=-1"}),
        (
            "algorithm",
            {"grad_weight": "CUDNN_CONVOLUTION_BWD_FILTER_ALGO_3", "forward": None},
            {"grad_weight": "algo_3"},
        ),
        ("accumulate", torch.half, {"forward": "float16"}),
        ("tensor_cores", "False", False),
        ("deterministic", 1, True),
        ("workspace_limit", "256MiB", 256 * 2**20),
        ("workspace_limit", "1 GB", 10**9),
        ("workspace_limit", "1.5 gib", 3 * 2**29),
        ("workspace_limit", "4096", 4096),
        ("workspace_limit", 2e9, 2 * 10**9),
        ("workspace_limit", 0, 0),
        ("workspace_limit", float("inf"), "unlimited"),
    ],
)
def test_values_are_taken_as_people_write_them(name, written, meant):
    assert canonical({name: written}) == {name: meant}


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("algorithm", "ftt", "'fft'"),
        ("algorithm", {"backward": "fft"}, "'grad_input'"),
        ("search", "fast", "'quick'"),
        ("layout", "hwcn", "'nhwc'"),
        ("precision", torch.int8, "'bfloat16'"),
        ("accumulate", "bfloat16", "'float16'"),
        ("tensor_cores", "maybe", "True"),
        ("workspace_limit", -1, "256MiB"),
        ("workspace_limit", True, "256MiB"),
        ("workspace_limit", float("nan"), "256MiB"),
        ("workspace_limit", "1 parsec", "256MiB"),
    ],
)
def test_an_unknown_value_is_named_beside_the_valid_ones(name, value, hint):
    with pytest.raises(ValueError, match="is not valid") as raised:
        torchconv.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 1), **{name: value})
    assert f"{name}={value!r}" in str(raised.value)
    assert hint in str(raised.value)


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match=r"algo='fft' is not an option.*algorithm"):
        torchconv.set_options(algo="fft")


def layout_of(call=torchconv.conv2d, **options):
    result = call(torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3), **options)
    return "nchw" if result.is_contiguous() else "nhwc"


def test_a_call_wins_over_the_thread_and_the_thread_over_the_process():
    assert layout_of() == "nchw"
    torchconv.set_options(layout="nhwc")
    assert layout_of() == layout_of(layout=None) == "nhwc"
    with torchconv.options(layout="nchw"), torchconv.options(layout=None, search="heuristic"):
        assert layout_of() == "nchw"
        assert layout_of(layout="nhwc") == "nhwc"
    assert layout_of(layout="auto") == "nchw"
    torchconv.set_options(search="heuristic")
    assert layout_of() == "nhwc"
    torchconv.set_options(layout=None)
    assert layout_of() == "nchw"


def test_directions_inherit_one_by_one():
    with torchconv.options(algorithm={"grad_input": "algo_1", "forward": "gemm"}):
        pins = config.decode(config.inherit(config.encode({"algorithm": "fft"})))["algorithm"]
        freed = config.decode(config.inherit(config.encode({"algorithm": "auto"})))["algorithm"]
    assert pins == {"forward": "fft", "grad_input": "algo_1"}
    assert set(freed.values()) == {"auto"}


def test_options_stay_in_their_thread_and_their_block():
    seen = []
    with pytest.raises(KeyError), torchconv.options(layout="nhwc"):
        thread = threading.Thread(target=lambda: seen.append(layout_of()))
        thread.start()
        thread.join()
        raise KeyError
    assert [*seen, layout_of()] == ["nchw", "nchw"]


def test_bad_options_change_nothing():
    torchconv.set_options(layout="nhwc")
    with pytest.raises(ValueError, match="search"):
        torchconv.set_options(layout="nchw", search="fast")
    assert layout_of() == "nhwc"
