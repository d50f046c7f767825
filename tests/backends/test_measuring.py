"""A convolution that also takes the statistics of its result."""

import json
import re
import subprocess
import tempfile
from dataclasses import replace
from unittest import mock

import pytest
import torch

import torchconv
from tests.kernels import offline
from tests.reference import in_layout
from torchconv import tuning
from torchconv.backends import grouped, measuring, thin
from torchconv.backends.protocol import Effort
from torchconv.errors import WrongResultWarning
from torchconv.frontend import measured
from torchconv.policy import WITH_STATISTICS, Policy, TorchFlags
from torchconv.problem import Activation, Geometry, Operand
from torchconv.runtime import native
from torchconv.runtime.passes import Site
from torchconv.tuning import memo, predictor, verify
from torchconv.tuning.survey import Survey

EPS = 1e-5
# The algorithm, the input, the weight, the stride and the norm's groups. No size fills its tiles.
LAYERS = {
    "stem": ("thin:sliding", (3, 1, 5, 9, 15), (32, 1, 3, 3, 3), 1, 32),
    "kept_sums": ("thin:sliding", (2, 32, 4, 9, 9), (24, 32, 3, 3, 3), 1, 4),
    "tail": ("grouped:tiles", (3, 16, 13, 21), (48, 16, 3, 3), 1, 6),
    "folded": ("grouped:folded", (2, 64, 3, 9, 11), (32, 64, 3, 3, 3), 1, 32),
    "transposed": ("grouped:tiles", (2, 32, 9, 15), (32, 16, 3, 3), 2, 1),
}


class Layer:
    def __init__(self, name, device, dtype=torch.float16, offset=1000):
        """Its result has a spread of about 1, around `offset`."""
        self.algorithm, input, weight, stride, self.groups = LAYERS[name]
        transposed = name == "transposed"
        self.spelled = len(input) - 2, stride, 1, 1, 1, 0 if transposed else None
        x, w = torch.randn(input), torch.randn(weight) / torch.Size(weight[1:]).numel() ** 0.5
        self.x, self.w = (in_layout(t.to(device, dtype), "nhwc") for t in (x, w))
        self.bias = (torch.randn(weight[transposed]) + offset).to(device, dtype)

    def __call__(self, x=None, residual=None, activation="none", **options):
        x = self.x if x is None else x
        moments = [torch.full((len(x), self.groups), torch.nan, device=x.device) for _ in range(2)]
        encoded = torchconv.config.encode({"layout": "nhwc"} | options)
        call = self.spelled, Activation(activation), encoded, EPS
        result = measured.convolve(x, self.w, self.bias, residual, *moments, *call)
        return result if result is None else (result, *moments)


def assert_exact(result, mean, rstd):
    """To the rounding of a float32 mean, which at 1000 is 3e-5."""
    grouped = result.double().reshape(*mean.shape, -1)
    variance, exact = torch.var_mean(grouped, 2, correction=0)
    torch.testing.assert_close(mean.double(), exact, rtol=2**-23, atol=2e-6)
    torch.testing.assert_close(rstd.double(), (variance + EPS).rsqrt(), rtol=3e-5, atol=0)


@pytest.fixture
def unchecked_when_interpreted(kernel_device, monkeypatch):
    if kernel_device.type == "cpu":
        monkeypatch.setattr(verify, "check", lambda *_: None)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.usefixtures("poisoned", "unchecked_when_interpreted", "in_python")
def test_an_epilogue_measures_what_it_stores(name, kernel_device):
    layer = Layer(name, kernel_device)
    fused = layer.algorithm + WITH_STATISTICS
    with torchconv.record() as calls:
        found, plain = layer(algorithm=fused), layer(algorithm=layer.algorithm)
    assert [call.algorithm for call in calls] == [fused, layer.algorithm]
    assert torch.equal(found[0], plain[0])
    assert_exact(*found), assert_exact(*plain)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.usefixtures("unchecked_when_interpreted")
def test_one_pin_serves_calls_with_and_without_statistics(order, kernel_device):
    layer = Layer("tail", kernel_device)
    pin = {"algorithm": layer.algorithm + WITH_STATISTICS, "layout": "nhwc"}
    ways = lambda: layer(**pin), lambda: torchconv.conv2d(layer.x, layer.w, **pin)
    with torchconv.record() as calls:
        for call in ways[::order]:
            call()
    assert [call.algorithm for call in calls] == [pin["algorithm"], layer.algorithm][::order]


@pytest.mark.parametrize("name", ["stem", "tail"])
@pytest.mark.usefixtures("poisoned", "unchecked_when_interpreted", "in_python", "no_tf32")
def test_it_sees_the_whole_epilogue_and_keeps_samples_apart(name, kernel_device):
    layer = Layer(name, kernel_device, torch.float32, offset=0)
    layer.x[1, 0, ..., -1, -1] = torch.inf
    residual = in_layout(torch.randn(3, len(layer.w), *layer.x.shape[2:]), "nhwc").to(kernel_device)
    fused = layer.algorithm + WITH_STATISTICS
    with torchconv.record() as calls:
        found = layer(None, residual, "relu", algorithm=fused)
    assert [call.algorithm for call in calls] == [fused]
    assert_exact(*(t[::2] for t in found))
    assert found[2][1].isnan().any()


@pytest.mark.parametrize("blocks", [2, 5, 17])
@pytest.mark.usefixtures("poisoned", "in_python")
def test_blocks_share_strips_in_any_way(blocks, kernel_device, monkeypatch):
    from torchconv.kernels.thin import slide

    def evenly(strips, height, *_):
        """As for a large input, where a block may start anywhere in a strip."""
        return -(-strips * height // blocks), height

    monkeypatch.setattr(slide, "_share", evenly)
    monkeypatch.setattr(verify, "check", lambda *_: None)
    with torchconv.record() as calls:
        assert_exact(*Layer("stem", kernel_device)(algorithm="thin:sliding_statistics"))
    assert calls[0].algorithm == "thin:sliding_statistics"


@pytest.mark.parametrize("fused", [False, True])
def test_it_is_checked_and_then_replayed(fused, kernel_device):
    assert native.load()
    layer = Layer("tail", kernel_device)
    name = layer.algorithm + WITH_STATISTICS if fused else "aten"
    for _ in range(4):
        layer(algorithm=name)
    with mock.patch.object(Site, "run", side_effect=AssertionError("in Python")):
        assert_exact(*layer(layer.x * 3, algorithm=name))


@pytest.mark.parametrize("name", ["aten", "grouped:tiles_statistics"])
def test_wrong_statistics_are_refused(name, kernel_device, monkeypatch):
    norm, layer = measuring._norm, Layer("tail", kernel_device)
    monkeypatch.setattr(measuring, "_norm", lambda problem: norm(replace(problem, eps=1e-2)))
    with (
        pytest.warns(WrongResultWarning, match="statistics"),
        pytest.raises(torchconv.UnsupportedError),
    ):
        layer(algorithm=name, search="heuristic")


def test_without_kernels_pytorch_measures():
    assert_exact(*Layer("tail", torch.device("cpu"), torch.float32, offset=10)())


@pytest.mark.parametrize("options", [{"layout": "nchw"}, {"workspace_limit": 0}])
def test_it_declines_what_statistics_would_hinder(options):
    assert Layer("tail", torch.device("cpu"), torch.float32)(**options) is None


def test_a_file_from_before_statistics_still_serves(tmp_path, monkeypatch):
    layer, path = Layer("tail", torch.device("cpu"), torch.float32, offset=0), tmp_path / "a.json"
    torchconv.conv2d(layer.x, layer.w, layer.bias, padding=1, search="quick", layout="nhwc")
    torchconv.save_tuning(path)
    assert "statistics" not in path.read_text()
    memo.clear_all()
    torchconv.load_tuning(path)
    with mock.patch.object(tuning.choosing, "_search", side_effect=AssertionError("a search")):
        assert_exact(*layer(search="quick"))
    memo.clear_all()
    layer(search="quick")
    torchconv.save_tuning(path)
    assert [e["problem"]["statistics"] for e in json.loads(path.read_text())["entries"]] == [6]


def on_gpu(inputs, outputs, groups=32):
    geometry = Geometry((2, inputs, 128, 128, 128), (outputs, inputs, 3, 3, 3), *[(1, 1, 1)] * 3, 1)
    problem = offline.problem_on_gpu(geometry, "forward", torch.float16, "nhwc")
    moment = Operand.packed((2, groups), "nchw", torch.float32)
    problem = replace(problem, mean=moment, rstd=moment, eps=EPS)
    return problem, Policy.resolve({}, problem, TorchFlags(tf32=True, deterministic=False))


@pytest.mark.parametrize("inputs", [1, 32, 64])
def test_an_epilogue_is_timed_beside_its_kernel_and_never_taken_untimed(inputs, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(predictor, "knows", lambda _: True)
    problem, policy = on_gpu(inputs, 32)

    def names(problem, order):
        offers = Survey(problem, policy).offers(Effort.QUICK, own_kernels=True)
        return [offer.candidate.name for offer in order(problem, policy, offers)]

    with offline.collecting():
        timed, usual = (
            names(one, lambda *given: predictor.shortlist(*given)[0])
            for one in (problem, problem.unmeasured())
        )
        ranked = names(problem.unmeasured(), predictor.ranked)
        assert names(problem, predictor.ranked)[: len(ranked)] == ranked
    added = timed[len(usual) :]
    assert timed[: len(usual)] == usual and added
    assert all(name.removesuffix(WITH_STATISTICS) in usual for name in added)


def resources(kernel):
    """How many blocks fit an H100's multiprocessor, shared bytes, and whether its loop spills."""
    import triton

    compiled = kernel.compile(90)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.kernel), file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = {int(at, 16): text for at, text in re.findall(r"/\*(\w{4})\*/\s+(.*?);", listing)}
    jumps = ((at, re.search(r"BRA.*0x(\w+)", text)) for at, text in code.items())
    loops = (" ".join(map(code.get, range(int(to[1], 16), at, 16))) for at, to in jumps if to)
    inner = min((loop for loop in loops if "HGMMA" in loop), key=len)
    registers = -(-int(re.search(r"REG:(\d+)", listing)[1]) // 8) * 8
    shared = compiled.metadata.shared
    blocks = min(2**16 // (32 * kernel.warps * registers), 228 * 1024 // (shared + 1024))
    return blocks, shared, "LDL" in inner


def compile_for_hopper():
    layers = (thin, 1, "sliding"), (thin, 32, "sliding"), (grouped, 64, "folded")
    for backend, inputs, name in layers:
        problem, _ = on_gpu(inputs, 32)
        found = offline.kernels_of(measuring.Measuring(backend), problem, layout="nhwc")
        found = [kernel for kernel in found if kernel.name.endswith(("._slide", "._multiply"))]
        found = [kernel for kernel in found if dict(kernel.constants).get("FOLD") != 1]
        assert [dict(k.signature)["partials"] for k in found] == ["constexpr", "*fp32"], name
        plain, fused = map(resources, found)
        assert fused[0] >= plain[0] and fused[1] <= plain[1] and not fused[2], (name, plain, fused)
        offline.compile_all(found[1:])


def test_measuring_costs_no_occupancy_and_no_spill_in_the_loop():
    offline.in_fresh_process(compile_for_hopper)
