"""With `precision="auto"`, no pass is less precise than PyTorch's own."""

import copy
import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.kernels.offline import GPU, problem_on_gpu
from tests.reference import Case, in_layout, relative_error, round_to_tf32
from torchconv.backends import aten
from torchconv.backends.protocol import Plan
from torchconv.jit import target
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, LAYOUTS, Geometry, Inputs
from torchconv.tuning import entries, files, memo, precision, store

LAYERS = {
    "ssim_blur": Case((16, 3, 128, 128), (3, 1, 11, 11), groups=3),
    "one_channel_blur": Case((8, 1, 96, 96), (1, 1, 15, 15), padding=7),
    "audio_filter": Case((4, 2, 8000), (2, 1, 129), padding=64, groups=2),
    "filter_bank": Case((4, 1, 8000), (34, 1, 64), stride=16),
    "edges": Case((8, 1, 64, 64), (2, 1, 3, 3), padding=1),
    "stem": Case((8, 3, 64, 64), (32, 3, 3, 3), stride=2, padding=1),
    "to_rgb": Case((2, 32, 64, 64), (3, 32, 3, 3), padding=1),
    "small_groups": Case((8, 32, 28, 28), (32, 4, 3, 3), padding=1, groups=8),
    "pointwise": Case((2, 24, 16, 16), (16, 24, 1, 1)),
    "upsample": Case((2, 16, 200), (16, 8, 4), stride=2, padding=1, output_padding=0),
    "dense": Case((32, 128, 28, 28), (128, 128, 3, 3), padding=1),
}


def run(case, direction, tensors, **options):
    with torchconv.record() as calls:
        return case.run(torchconv, direction, tensors, **options), calls[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("name", "layout"), list(zip(LAYERS, LAYOUTS * 6, strict=False)))
def test_a_search_keeps_within_twice_pytorchs_error(name, layout, direction):
    case = LAYERS[name]
    signs = case.tensors("cuda", layout=layout)
    for tensors in (signs, [t.abs() for t in signs], [signs[0] + 10, *signs[1:]]):
        exact = case.exact(direction, tensors)
        theirs = relative_error(case.run(F, direction, tensors), exact)
        result, call = run(case, direction, tensors)
        assert relative_error(result, exact) <= max(2 * theirs, 1e-6), call


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{"deterministic": True}, {"search": "heuristic"}, {"workspace_limit": "1GiB"}],
    ids=str,
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LAYERS)
def test_other_options_round_only_where_pytorch_does(name, layout, options):
    case = LAYERS[name]
    tensors = case.tensors("cuda", layout=layout)
    for direction in DIRECTIONS:
        exact = case.exact(direction, tensors)
        result, call = run(case, direction, tensors, **{"search": "heuristic"} | options)
        if relative_error(case.run(F, direction, tensors), exact) < 1e-4:
            assert call.precision == "float32" and relative_error(result, exact) < 2e-5
        assert call.precision == "tf32" or name != "dense"


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_depthwise_layer_rounds_only_when_it_is_asked_to(direction, layout):
    case = Case((8, 64, 32, 32), (64, 1, 13, 13), padding=6, groups=64)
    tensors = case.tensors("cuda", layout=layout)
    exact = case.exact(direction, tensors)
    result, call = run(case, direction, tensors)
    assert call.precision == "float32" and relative_error(result, exact) < 5e-6
    result, call = run(case, direction, tensors, precision="tf32", tensor_cores=True)
    assert call.precision == "tf32" and relative_error(result, exact) > 1e-4


@pytest.mark.gpu
def test_local_variances_of_a_bright_image():
    image = 0.8 + 0.02 * torch.randn(16, 3, 128, 128, device="cuda")
    box = torch.full((3, 1, 11, 11), 1 / 121, device="cuda")

    def variance(convolve, x):
        return convolve(x * x, box.to(x), groups=3) - convolve(x, box.to(x), groups=3) ** 2

    exact = variance(F.conv2d, image.double())
    ours, theirs = (variance(library.conv2d, image) for library in (torchconv, F))
    assert relative_error(ours, exact) <= 2 * relative_error(theirs, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["convert", "fuse", "compile"])
@torch.no_grad()
def test_a_model_that_is_moved_to_channels_last_rounds_only_where_the_original_does(way):
    def rounds(layer, x):
        return relative_error(layer(x), copy.deepcopy(layer).double()(x.double())) > 1e-4

    x = torch.randn(2, 64, 14, 14, device="cuda")
    shapes = itertools.product((4, 8, 16, 32, 64), (8, 16, 64), (3, 1))
    layers = (torch.nn.Conv2d(*shape, device="cuda") for shape in shapes)
    inputs = ((layer, x[:, : layer.in_channels].contiguous()) for layer in layers)
    layer, x = next(
        pair for pair in inputs if not rounds(*pair) and rounds(pair[0], in_layout(pair[1], "nhwc"))
    )
    model = torch.nn.Sequential(layer, torch.nn.ReLU(), torch.nn.Upsample(scale_factor=2)).eval()
    exact = copy.deepcopy(model).double()(x.double())
    if way == "compile":
        torch.compiler.reset()
        moved = torch.compile(model, backend="torchconv")
    else:
        moved = torchconv.fuse(model) if way == "fuse" else torchconv.convert(model, layout="nhwc")
    with torchconv.record() as calls:
        assert relative_error(moved(in_layout(x, "nhwc") if way == "convert" else x), exact) < 1e-6
    assert [call.precision for call in calls] == ["float32"]


@pytest.mark.parametrize("way", ["fuse", "compile"])
@torch.no_grad()
def test_what_moves_a_pass_says_so(way):
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 8, 3), torch.nn.ReLU()).eval()
    torch.compiler.reset()
    moved = torchconv.fuse(model) if way == "fuse" else torch.compile(model, backend="torchconv")
    with mock.patch.object(Policy, "resolve", wraps=Policy.resolve) as resolve:
        moved(torch.randn(1, 4, 8, 8))
    options, problem, flags = resolve.call_args.args
    assert Policy.resolve(options, replace(problem, device=GPU), flags).moved


@pytest.mark.gpu
def test_output_padding_that_pytorch_keeps_from_cudnn_does_not_round():
    case = Case((16, 128, 28, 28), (128, 128, 3, 3), dilation=2, output_padding=1)
    tensors = case.tensors("cuda")
    result, _ = run(case, "forward", tensors, search="heuristic")
    assert relative_error(result, case.exact("forward", tensors)) < 2e-6


@pytest.mark.gpu
def test_a_pin_that_can_only_round_still_runs(monkeypatch):
    case = LAYERS["dense"]
    tensors = case.tensors("cuda", layout="nhwc")
    _, rounding = run(case, "forward", tensors, search="heuristic", tensor_cores=True)
    memo.clear_all()
    monkeypatch.setattr(precision, "_pytorch_rounds", lambda *_: False)
    assert run(case, "forward", tensors, search="heuristic")[1].precision == "float32"
    _, pinned = run(case, "forward", tensors, algorithm=rounding.algorithm)
    assert (pinned.algorithm, pinned.precision) == (rounding.algorithm, "tf32")


def pose(weight, groups=1, direction="forward", **options):
    geometry = Geometry((2, weight[1] * groups, 9, 9), weight, (2, 2), (1, 1), (1, 1), groups)
    problem = problem_on_gpu(geometry, direction, torch.float32, "nchw")
    return problem, Policy.resolve(options, problem, TorchFlags(tf32=True, deterministic=False))


@pytest.mark.parametrize(
    ("capability", "pytorch_rounds", "weight", "groups", "asked", "expected"),
    [
        (90, True, (8, 8, 3, 3), 1, "auto", "tf32"),
        (90, False, (8, 8, 3, 3), 1, "auto", "float32"),
        (90, False, (8, 8, 3, 3), 1, "tf32", "tf32"),
        (90, True, (8, 1, 3, 3), 8, "auto", "float32"),
        (90, True, (8, 1, 3, 3), 4, "auto", "float32"),
        (90, True, (1, 1, 3, 3), 1, "auto", "float32"),
        (90, True, (8, 1, 3, 3), 8, "tf32", "tf32"),
        (75, True, (8, 8, 3, 3), 1, "auto", "float32"),
        (75, True, (8, 8, 3, 3), 1, "tf32", "float32"),
    ],
)
def test_when_tf32_stays(monkeypatch, capability, pytorch_rounds, weight, groups, asked, expected):
    monkeypatch.setattr(target, "of", lambda _: target.Target(capability, 40, 2**16))
    monkeypatch.setattr(precision, "_pytorch_rounds", lambda *_: pytorch_rounds)
    problem, policy = pose(weight, groups, precision=asked)
    settled = precision.settle(problem, policy)
    assert settled.precision == expected
    # PyTorch's own stays a candidate, though its flag speaks of TF32.
    assert list(aten.candidates(problem, settled, None))


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("narrow", "rounds"),
    [
        (lambda x: x, False),
        (lambda x: x * (1 + 1e-5), False),
        (round_to_tf32, True),
        (lambda x: (x.view(torch.int32) & ~0x1FFF).view(torch.float32), True),
    ],
    ids=["exact", "transform", "rounded", "truncated"],
)
def test_the_probe_tells_tf32_from_float32(narrow, rounds, direction, expanded):
    problem = replace(pose((8, 4, 3, 3), 2, direction)[0], device=torch.device("cpu"))
    if expanded:
        first, second = problem.factors
        first = replace(first, strides=(0, 0, 0, 0))
        problem = problem.with_inputs(Inputs.of(direction, first, second))
    exact = aten.own_call(problem).run
    plan = Plan(lambda inputs: exact(inputs.map(narrow)), 0)
    assert precision.rounds(problem, plan) == rounds


@pytest.mark.parametrize(("release", "serves"), [("0.1.0", True), ("0.2.0", False)])
def test_a_file_of_0_1_still_serves_a_layer_that_no_longer_rounds(tmp_path, release, serves):
    problem, policy = pose((8, 1, 3, 3), 8)
    problem = replace(problem, device=torch.device("cpu"))
    entry = entries.answer(entries.Question.of(problem, policy), "depthwise:any", "nchw", "quick")
    entry = replace(entry, software=f"torchconv {release}, torch 2.11.0")
    files.write(tmp_path / "tuned.json", [entry])
    torchconv.load_tuning(tmp_path / "tuned.json")
    settled = replace(policy, precision="float32")
    leads = list(store.leads(entries.Question.of(problem, settled), settled))
    assert leads == [store.Lead(entry, checked=False, loaded=True)] * serves
