import contextlib
import itertools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torchconv
from benchmarks import workloads
from tests.backends import conformance
from tests.kernels import offline
from tests.properties import check, draws
from tests.reference import Case, relative_error
from torchconv.backends import aten, fft
from torchconv.backends.fft import tiling
from torchconv.backends.protocol import Effort
from torchconv.jit import needs
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, Activation, Geometry, Inputs, Operand, Problem, sides
from torchconv.tuning import any_size, predictor, survey, trials, verify
from torchconv.tuning.survey import Survey

FLAGS = TorchFlags(tf32=True, deterministic=False)
NAMES = ("fft:float32", "fft:float64", "fft:torch")


def layer(input, weight, before, after=None, stride=1, dilation=1):
    """Its padding is the same along every axis."""
    rank = len(input) - 2
    steps = [(n,) * rank for n in (stride, before, dilation)]
    uneven = () if after in (None, before) else (after,) * rank
    return Geometry(input, weight, *steps, input[1] // weight[1], uneven)


DEPTHWISE = layer((2, 2, 90), (2, 1, 40), 39, 0)
DENSE = layer((2, 2, 60), (2, 2, 21), 10)
REVERB = layer((8, 2, 480_000), (2, 1, 96_000), 95_999, 0)


def operands(geometry, direction):
    *shapes, _ = geometry.shapes(direction).values()
    return [torch.randn(shape) for shape in shapes]


def direct(geometry, direction, first, second):
    """In the factors' dtype, with PyTorch's sums."""
    x, w = (first.new_zeros(s, requires_grad=True) for s in (geometry.input, geometry.weight))
    x, w = {"forward": (first, second), "grad_input": (x, second)}.get(direction, (second, w))
    padded = F.pad(x, sides(geometry.padding, geometry.padding_after))
    steps = geometry.stride, 0, geometry.dilation, geometry.groups
    y = getattr(F, f"conv{geometry.rank}d")(padded, w, None, *steps)
    if direction == "forward":
        return y
    return torch.autograd.grad(y, x if direction == "grad_input" else w, first)[0]


def exact(geometry, direction, first, second):
    return direct(geometry, direction, first.double(), second.double())


def built(name, geometry, direction, device, dtype=torch.float32, limit=None):
    problem = Problem.packed(direction, geometry, device, "nchw", dtype)
    policy = Policy.resolve({"algorithm": name}, problem, FLAGS._replace(tf32=False))
    trial = Survey(problem, replace(policy, workspace_limit=limit))
    (offer,) = trial.offers(Effort.EXHAUSTIVE)
    return trial, trial.build(offer)


def run(name, geometry, direction, device, first, second, limit=None):
    plan = built(name, geometry, direction, device, first.dtype, limit)[1].plan
    assert plan.workspace_bytes <= (limit or math.inf)
    return plan.run(Inputs.of(direction, first.to(device), second.to(device))).result.cpu()


CASES = {
    "depthwise": ("float32", "nchw", Case((2, 2, 300), (2, 1, 70), padding=69, groups=2)),
    "dense": ("float16", "nhwc", Case((2, 2, 50), (3, 2, 12), stride=2, padding=25, dilation=2)),
    "transposed": (
        "float16",
        "nchw",
        Case((1, 2, 5, 6), (2, 1, 6, 5), stride=(1, 2), padding=2, output_padding=(0, 1)),
    ),
    "volume": ("float16", "nchw", Case((1, 1, 7, 3, 9), (1, 1, 5, 1, 4), padding=(2, 0, 1))),
}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", CASES)
def test_conformance(kernel_device, poisoned, name, direction):
    arithmetic, layout, case = CASES[name]
    tensors = case.tensors(kernel_device, conformance.ARITHMETICS[arithmetic].dtype, layout)
    wanted = NAMES if arithmetic == "float32" else ("fft:float32_pow2", "fft:float64", "fft:torch")
    ran = conformance.check(
        fft,
        case,
        direction,
        arithmetic,
        tensors,
        ("bias", "residual", "relu6"),
        only=lambda names: [name for name in names if name in wanted],
        replays=kernel_device.type == "cuda" or name == "dense",
        layout=layout,
        transforms=True,
    )
    assert {*ran} == {*wanted}


@pytest.mark.parametrize("name", ["fft:torch", "fft:float32", "fft:float64_pow2"])
def test_random_layers(kernel_device, name):
    """Odd strides, every epilogue and every option. Each draw compiles, so kernels get few."""
    wanted, tally = 60 if name == "fft:torch" else 2, check.Tally()
    for draw in (draws.draw(2, number) for number in range(5, 4000, 8)):
        is_small = (
            math.prod(draw.geometry.weight[:2]) <= 8
            and draw.geometry.flops < 2e4
            and draw.dtype != torch.bfloat16
        )
        if tally.executions["fft"] < wanted and (is_small or name == "fft:torch"):
            tally.add(check.check(draw, kernel_device, only=name))
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.executions["fft"] == wanted


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("padding", [(0, 0), (5, 6), (11, 0), (0, 11), (11, 11), (30, 2)])
def test_every_length_of_block_is_right(monkeypatch, direction, padding):
    """One block lets the filter wrap around into padding, which must be wide enough."""
    geometry = layer((1, 1, 31), (1, 1, 12), *padding)
    factors = operands(geometry, direction)
    expected = exact(geometry, direction, *factors)
    for length in range(12, 80, 2):
        one = tiling.Tiling(direction, geometry, (length,), 8, False, 1)
        monkeypatch.setattr(tiling, "ranked", lambda *_, one=one: [one])
        found = run("fft:torch", geometry, direction, torch.device("cpu"), *factors)
        assert relative_error(found, expected) < 1e-7


@pytest.mark.parametrize("radix", [radix for _, radix in tiling._RADIXES])
@pytest.mark.parametrize(
    ("name", "direction", "geometry", "bound"),
    [
        ("fft:float32", "forward", layer((1, 1, 300), (1, 1, 130), 129, 0), 1e-6),
        ("fft:float64", "grad_input", layer((1, 1, 900), (1, 1, 70), 5, stride=2), 4e-8),
        ("fft:float64", "grad_weight", layer((1, 1, 4, 200), (1, 1, 3, 50), 2), 4e-8),
    ],
)
def test_every_radix_is_right(monkeypatch, kernel_device, radix, name, direction, geometry, bound):
    monkeypatch.setattr(tiling, "radix_of", lambda _: radix)
    factors = operands(geometry, direction)
    found = run(name, geometry, direction, kernel_device, *factors)
    assert relative_error(found, exact(geometry, direction, *factors)) < bound


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", ["fft:float32", "fft:torch"])
def test_a_workspace_limit_is_kept_by_chunks(kernel_device, poisoned, name, direction):
    geometry, chunks = layer((2, 2, 1300), (2, 1, 20), 19, 0), []
    limit = built(name, geometry, direction, kernel_device)[1].plan.workspace_bytes // 4
    factors, chunk = operands(geometry, direction), tiling.Tiling._chunk
    with mock.patch.object(tiling.Tiling, "_chunk", lambda *a: chunks.append(a) or chunk(*a)):
        found = run(name, geometry, direction, kernel_device, *factors, limit)
    assert relative_error(found, exact(geometry, direction, *factors)) < 1e-6
    assert all(len({parts[place] for parts in chunks}) > 1 for place in (1, 2, 3))


def test_memory_is_bounded_without_a_limit():
    hour = layer((4, 2, 48_000 * 3600), (2, 1, 96_000), 95_999, 0)
    volume = layer((1, 1, 800, 800, 800), (1, 1, 31, 31, 31), 15)
    for geometry, direction, itemsize in itertools.product((hour, volume), DIRECTIONS, (4, 8)):
        form = itemsize, False, tiling.radix_of(geometry)
        chosen, counts = tiling.fastest(direction, geometry, *form, math.inf, 2)
        assert chosen.workspace_bytes(counts, 2) <= 2**29


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", NAMES)
def test_samples_and_channels_of_other_sizes_do_not_show(kernel_device, name, direction):
    first, second = operands(DEPTHWISE, direction)
    first *= torch.tensor([[1e6, 1e-6], [1e-6, 1e-18]])[..., None]
    found = run(name, DEPTHWISE, direction, kernel_device, first, second)
    expected = exact(DEPTHWISE, direction, first, second)
    assert ((found - expected).norm(dim=2) / expected.norm(dim=2)).max() < 1e-6


@pytest.mark.parametrize(
    "scales",
    [
        ((3e37, 3e37), (1e-3, 1e-3)),  # The transform of either would overflow,
        ((1e-3, 1e-3), (3e37, 3e37)),
        ((1e18, 1e18), (1e18, 1e18)),  # or their product.
        ((1e-40, 1e-40), (1e30, 1e30)),
        ((1e-18, 1e-18), (1e-19, 1e-19)),
        ((1e30, 1e-30), (1e-30, 1e30)),  # No one scale suits both terms.
        ((1e30, 1e-10), (0, 1e-10)),
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_the_ends_of_the_range_do_not_show(kernel_device, name, scales):
    pairs = zip(operands(DENSE, "forward"), scales, strict=True)
    factors = [(t.abs() * torch.tensor(scale)[:, None]) for t, scale in pairs]
    found = run(name, DENSE, "forward", kernel_device, *factors)
    assert relative_error(found, exact(DENSE, "forward", *factors)) < 1e-6


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_value_stays_in_its_blocks(kernel_device, name, value):
    geometry = layer((2, 2, 1300), (2, 1, 20), 19, 0)
    x, w = operands(geometry, "forward")
    x[1, 0, 100], x[0, 0] = value, 0
    found = run(name, geometry, "forward", kernel_device, x, w)
    expected = exact(geometry, "forward", x, w)
    assert not (found.isfinite() > expected.isfinite()).any()
    assert not found[0, 0].any()
    assert relative_error(found[:, 1], expected[:, 1]) < 1e-6
    assert relative_error(found[1, 0, -300:], expected[1, 0, -300:]) < 1e-6


@pytest.mark.parametrize(
    ("name", "dtype", "outlier", "bound"),
    [
        ("fft:float64", torch.float32, 1e8, 1e-7),
        ("fft:torch", torch.float32, 1e8, 1e-7),
        ("fft:float32", torch.float16, 6e3, 4e-4),
    ],
)
@pytest.mark.parametrize("geometry", [DEPTHWISE, layer((1, 1, 2500), (1, 1, 2048), 2047, 0)])
def test_spare_bits_hide_an_outlier_from_what_it_does_not_reach(
    kernel_device, geometry, name, dtype, outlier, bound
):
    x, w = (factor.to(dtype) for factor in operands(geometry, "forward"))
    x[..., -1] = outlier
    found = run(name, geometry, "forward", kernel_device, x, w)
    assert relative_error(found[..., :-1], exact(geometry, "forward", x, w)[..., :-1]) < bound


def offered(geometry, dtype=torch.float32, direction="forward", **options):
    """What a quick search on a GPU would take from this backend and from one of direct sums."""
    problem = offline.problem_on_gpu(geometry, direction, dtype, "nchw")
    policy = Policy.resolve(options, problem, FLAGS._replace(tf32=False))
    with (
        offline.collecting(),
        mock.patch.object(survey, "BACKENDS", [fft, aten]),
        mock.patch.object(survey, "UNEVEN_BACKENDS", []),
    ):
        offers = next(Survey(problem, policy).rounds(Effort.QUICK))
        return [*dict.fromkeys(o.candidate.name for o in predictor.ranked(problem, policy, offers))]


def test_what_is_offered():
    pytest.importorskip("triton")
    single, double = (["fft:float" + bits, f"fft:float{bits}_pow2"] for bits in ("32", "64"))
    middling = layer((16, 1, 160_000), (1, 1, 2500), 0)
    assert offered(REVERB) == offered(REVERB, deterministic=True) == double
    assert offered(REVERB, transforms=True) == single + double
    assert offered(REVERB, precision="tf32") == double
    assert offered(REVERB, torch.bfloat16) == offered(REVERB, torch.float16) == double
    assert offered(middling) == [*double, "aten"]
    assert offered(replace(middling, weight=(1, 1, 4000))) == double
    assert offered(middling, transforms=True)[:4] == single + double
    assert offered(REVERB, torch.float64) == ["aten"]
    assert offered(REVERB, torch.float64, transforms=True) == ["fft:torch"]
    assert offered(REVERB, transforms=False) == offered(REVERB, tensor_cores=True) == []
    # A short-time Fourier transform's stride leaves a direct sum little to do.
    assert offered(layer((16, 1, 160_000), (1026, 1, 1024), 512, stride=256)) == ["aten"]


def test_the_benchmarks_long_filters_get_it_and_their_ordinary_layers_do_not():
    pytest.importorskip("triton")
    for one, direction in itertools.product(
        (workloads.load() | workloads.dense()).values(), DIRECTIONS
    ):
        names = offered(one.geometry, one.dtype, direction)
        if one.has_long_filter:
            assert all(name.startswith("fft:") for name in names) and names, one.name
        else:
            assert names[0] == "aten" or one.name == "blur_51", one.name
            assert "aten" in names


def test_a_new_size_compiles_nothing():
    pytest.importorskip("triton")
    sizes = [(8, 2, 480_000), (1, 2, 77_777), (3, 2, 5_000_001)]
    for direction in DIRECTIONS:
        problems = (
            offline.problem_on_gpu(replace(REVERB, input=size), direction, torch.float32, "nchw")
            for size in sizes
        )
        first, *others = ({*offline.kernels_of(fft, problem)} for problem in problems)
        # Once there are several chunks, a weight gradient adds to what it has.
        assert all(
            {k.name.rpartition(".")[2] for k in kernels - first} <= {"_scatter"}
            for kernels in others
        )
        assert direction == "grad_weight" or all(kernels == first for kernels in others)


def compile_kernels():
    volume = layer((2, 6, 9, 9, 9), (6, 3, 3, 3, 3), 1, stride=2)
    problem = offline.problem_on_gpu(volume, "grad_input", torch.bfloat16, "nchw")
    bias, activation = Operand.packed((6,), "nchw", torch.bfloat16), Activation("gelu")
    problem = replace(problem, bias=bias, residual=problem.result, activation=activation)
    kernels = offline.kernels_of(fft, problem, Effort.EXHAUSTIVE, transforms=True)
    assert len({kernel.name for kernel in kernels}) == 4
    offline.compile_all(kernels, [90])
    reverb = offline.problem_on_gpu(REVERB, "forward", torch.float32, "nchw")
    for kernel in offline.kernels_of(fft, reverb, transforms=True):
        # Threads exchange nothing but a peak.
        assert kernel.compile(90).metadata.shared <= 16


def test_the_kernels_compile():
    offline.in_fresh_process(compile_kernels)


def test_the_bare_name_stays_cudnns():
    assert survey.backend_of("fft").NAME == "cudnn"
    assert survey.backend_of("fft:float32") is fft


@pytest.fixture
def no_direct_sums(monkeypatch):
    monkeypatch.setattr(verify, "_THOROUGH", (16, 2**20))  # A CPU takes seconds for the usual.

    def fail(*_):
        raise AssertionError("it planned a direct convolution")

    monkeypatch.setattr(aten, "_pass", fail)
    monkeypatch.setattr(any_size, "_learn", fail)
    build = Survey.build
    monkeypatch.setattr(
        Survey, "build", lambda *a: build(*a) if a[1].backend == fft.NAME else fail()
    )


def by_fft(x, w):
    size = x.shape[-1] + w.shape[-1]
    spectra = torch.fft.rfft(x.double(), size) * torch.fft.rfft(w.double().flip(2)[:, 0], size)
    return torch.fft.irfft(spectra, size)[..., : x.shape[-1]]


@pytest.mark.parametrize(
    "options", [{}, {"search": "heuristic"}, {"deterministic": True}], ids=lambda o: "".join(o)
)
def test_no_step_waits_for_a_direct_sum(device, in_background, no_direct_sums, options):
    w = torch.randn(2, 1, 96_000, device=device, requires_grad=True)
    for length in (100_000, 120_001)[: 1 + (not options)]:
        x = torch.randn(1, 2, length, device=device, requires_grad=True)
        grad, expected = torch.randn_like(x), by_fft(x, w)
        with torchconv.record() as calls:
            y = torchconv.conv1d(x, w, padding=((95_999, 0),), groups=2, **options)
            found = y, *torch.autograd.grad(y, (x, w), grad)
        assert [call.backend for call in calls] == ["fft"] * 3
        expected = expected, *torch.autograd.grad(expected, (x, w), grad)
        assert max(map(relative_error, found, expected)) < 2e-6  # A direct sum's is 5e-6.
        torchconv.finish_tuning()
    with torchconv.record() as calls:
        torchconv.conv1d(x, w, padding=((95_999, 0),), groups=2, **options)
    assert calls[0].final
    assert calls[0].algorithm.startswith("fft:float" if x.is_cuda else "fft:torch")


@pytest.mark.parametrize(
    ("hard", "dtype", "bound"),
    [
        ("outlier", torch.float32, 1e-7),
        ("outlier", torch.bfloat16, 2e-3),
        ("mean", torch.float32, 1e-7),
    ],
)
def test_by_default_a_blocks_size_does_not_show(device, no_direct_sums, hard, dtype, bound):
    """A direct sum sees neither, and a float32 transform would leave an error of 1e-3 or more."""
    x, w = (torch.randn(s, device=device).to(dtype) for s in ((1, 2, 100_000), (2, 1, 96_000)))
    if hard == "outlier":
        x[..., -1] = 1e8
    else:
        x += 1e4
        w.zero_()[..., -2:] = torch.tensor([-1, 1])
    y = torchconv.conv1d(x, w, padding=((95_999, 0),), groups=2)
    assert relative_error(y[..., 1:-1], by_fft(x, w)[..., 1:-1]) < bound


def test_pytorch_is_not_asked_whether_it_rounds_where_that_would_take_long():
    dense = layer((32, 30, 16_000), (30, 30, 16_000), 15_999, 0)
    for geometry, is_asked in ((dense, False), (DENSE, True)):
        problem = offline.problem_on_gpu(geometry, "forward", torch.float32, "nchw")
        policy = Policy.resolve({}, problem, FLAGS)
        assert trials.may_call_pytorch(problem, policy) == is_asked


@pytest.mark.parametrize(
    ("dtype", "direction"),
    [(torch.float32, "forward"), (torch.float32, "grad_weight"), (torch.float16, "grad_input")],
)
def test_the_defaults_pass_the_whole_check(kernel_device, dtype, direction):
    geometry = layer((1, 1, 64_000), (1, 1, 4000), 3999, 0)
    with contextlib.ExitStack() as stack:
        if kernel_device.type == "cpu":  # The interpreter takes as long for any size of tile.
            stack.enter_context(mock.patch("torchconv.kernels.fft.blocks._TILE", 2**16))
            stack.enter_context(mock.patch("torchconv.kernels.fft.product._FREQUENCIES", 2**14))
        trial, choice = built("fft:float64", geometry, direction, kernel_device, dtype)
    assert not choice.loses_precision
    # PyTorch's error on a CPU says nothing of that on a GPU.
    with mock.patch.object(trials, "may_call_pytorch", lambda *_: False):
        verify.check(trial.problem, replace(trial.policy, algorithm=None), choice)


@pytest.mark.gpu
def test_a_first_call_is_captured_in_a_graph(predicting):
    """And one that needs no check, so that cuFFT makes its plans during the capture."""
    x, w = torch.zeros(1, 2, 150_000, device="cuda"), torch.randn(2, 1, 96_000, device="cuda")
    for is_final in (False, True):
        torch.backends.cuda.cufft_plan_cache.clear()
        graph = torch.cuda.CUDAGraph()
        with torchconv.record() as calls, torch.cuda.graph(graph):
            y = torchconv.conv1d(x, w, padding=((95_999, 0),), groups=2)
        x.normal_()
        graph.replay()
        assert (calls[0].backend, calls[0].final) == ("fft", is_final)
        assert relative_error(y, by_fft(x, w)) < 2e-6
        torchconv.conv1d(x, w, padding=((95_999, 0),), groups=2)
        torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_it_takes_no_more_memory_than_it_says(name):
    device, geometry = torch.device("cuda", 0), replace(REVERB, input=(4, 2, 480_000))
    for direction, limit in itertools.product(DIRECTIONS, (None, 2**25)):
        with needs.no_kernels() if name == "fft:torch" else contextlib.nullcontext():
            plan = built(name, geometry, direction, device, limit=limit)[1].plan
        inputs = Inputs.of(direction, *(t.to(device) for t in operands(geometry, direction)))
        torch.cuda.reset_peak_memory_stats()
        result = plan.run(inputs).result
        stats = torch.cuda.memory_stats()
        scratch = stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]
        assert scratch <= plan.workspace_bytes <= (limit or math.inf)
        del result
