"""Uneven zero padding, in the backends that take it as it is and in those that get a copy."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.backends import conformance
from tests.reference import Case, in_layout
from tests.runtime import frames
from torchconv.backends import aten, depthwise, grouped, matmul, thin, uneven
from torchconv.backends.cudnn import uneven_graph
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, Geometry, Problem
from torchconv.runtime import native
from torchconv.tuning import background, entries, measure, survey


class Uneven(Case):
    def convolve(self, library, input, weight, bias=None, **keywords):
        if library is torchconv:
            return super().convolve(library, input, weight, bias, **keywords)
        padded = F.pad(input, [side for pair in reversed(self.padding) for side in pair])
        return Case.convolve(replace(self, padding=0), library, padded, weight, bias)

    def signs(self, device, layout):
        """Their sums are exact in float16."""
        tensors = self.tensors(device, torch.float16)
        return [
            in_layout(tensor.mul(0.7 / tensor.std()).round().sign(), layout) for tensor in tensors
        ]


CAUSAL_1D = Uneven((2, 16, 21), (16, 16, 7), padding=((12, 0),), dilation=2)
CAUSAL_3D = Uneven((1, 32, 3, 5, 6), (32, 32, 3, 3, 3), padding=((2, 0), (1, 1), (1, 1)))
DOWNSAMPLING = Uneven((2, 32, 8, 10), (32, 32, 3, 3), stride=2, padding=((0, 1), (0, 1)))
DEPTHWISE_1D = Uneven((2, 4, 24), (4, 1, 4), padding=((3, 0),), groups=4)
DEPTHWISE_2D = Uneven((2, 4, 8, 8), (4, 1, 3, 3), stride=2, padding=((0, 1), (0, 3)), groups=4)
THIN = Uneven((2, 2, 20), (16, 2, 3), padding=((0, 2),))
EPILOGUE = ("bias", "residual", "relu")


@pytest.fixture
def copies(monkeypatch):
    """The problem of each plan that is built around a padded copy."""
    found, around = [], uneven.around
    monkeypatch.setattr(uneven, "around", lambda *call: found.append(call[0]) or around(*call))
    return found


def problem_of(case, direction, device, layout="nhwc"):
    ones, (before, after) = (1,) * len(case.padding), zip(*case.padding, strict=True)
    steps = tuple(case.stride * n for n in ones), before, tuple(case.dilation * n for n in ones)
    geometry = Geometry(case.input, case.weight, *steps, case.groups, after)
    problem = Problem.packed(direction, geometry, device, layout, torch.float16)
    return problem, Policy.resolve({}, problem, TorchFlags.read())


def names(backend, *posed):
    offers = survey.Survey(*problem_of(*posed)).offers(survey.Effort.QUICK)
    return [*dict.fromkeys(o.candidate.name for o in offers if o.backend == backend.NAME)]


def assert_right(case, direction, tensors, name, epilogue=EPILOGUE):
    with torchconv.record() as calls:
        options = {"algorithm": {direction: name}, "search": "heuristic"}
        result = case.run(torchconv, direction, tensors, epilogue, **options)
    ran = calls[-1]
    assert (ran.algorithm, ran.input_shape, ran.padding) == (name, case.input, case.padding)
    assert torch.equal(result.double(), case.exact(direction, tensors, epilogue))


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("backend", "case", "layout"),
    [
        (grouped, CAUSAL_1D, "nhwc"),
        (grouped, DOWNSAMPLING, "nhwc"),
        (depthwise, DEPTHWISE_1D, "nchw"),
        (depthwise, DEPTHWISE_2D, "nhwc"),
    ],
)
def test_our_kernels_need_no_copy(backend, case, layout, direction, kernel_device):
    (name, *_), tensors = (
        names(backend, case, direction, kernel_device, layout),
        case.signs(kernel_device, layout),
    )
    adapted = uneven.adapted(backend, problem_of(case, direction, kernel_device)[0])
    assert adapted is backend
    with conformance.interpreting():
        assert_right(case, direction, tensors, name)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        (thin, THIN),
        (matmul, Uneven((2, 16, 4, 5), (16, 16, 1, 1), padding=((0, 1), (2, 0)))),
        (grouped, Uneven((2, 16, 4, 5), (16, 16, 1, 3), padding=((0, 1), (1, 1)))),
    ],
)
def test_the_others_get_a_copy(backend, case, direction, kernel_device, copies, poisoned):
    name = names(backend, case, direction, kernel_device)[0]
    with conformance.interpreting():
        assert_right(case, direction, case.signs(kernel_device, "nhwc"), name)
    assert direction in {problem.direction for problem in copies}


def test_a_backend_that_says_nothing_sees_even_padding(monkeypatch):
    class Newcomer:
        NAME = "aten"

        def candidates(self, problem, *rest):
            seen.append(problem.geometry)
            return aten.candidates(problem, *rest)

    seen = []
    monkeypatch.setattr(survey, "BACKENDS", [Newcomer()])
    torchconv.conv1d(torch.ones(1, 2, 5), torch.ones(2, 2, 3), padding=((3, 1),))
    assert set(seen) == {Geometry((1, 2, 7), (2, 2, 3), (1,), (1,), (1,), 1)}


def test_a_warm_training_step_is_replayed(device):
    assert native.load()
    *tensors, grad = CAUSAL_3D.signs(device, "nhwc")
    tensors = [tensor.double().requires_grad_() for tensor in tensors]

    def step(library, **options):
        result = CAUSAL_3D.convolve(library, *tensors, **options)
        return result, *torch.autograd.grad(result, tensors, grad.double())

    found, entered = frames.when_warm(lambda: step(torchconv, search="heuristic"))
    assert entered == ["conv3d"]
    torch.testing.assert_close(found, step(F))


def test_only_an_uneven_problem_has_a_new_key():
    problem, policy = problem_of(DOWNSAMPLING, "forward", torch.device("cpu"))
    asked, even = (entries.Question.of(one, policy) for one in (problem, uneven.evened(problem)))
    assert asked.problem.keys() - even.problem.keys() == {"padding_after"}
    other = replace(problem, geometry=replace(problem.geometry, uneven=(2, 1)))
    assert other.geometry.output == problem.geometry.output
    assert entries.Question.of(other, policy).layer != asked.layer


def test_under_a_workspace_limit_the_copy_comes_first():
    with torchconv.record() as calls:
        torchconv.conv1d(
            torch.ones(1, 2, 5), torch.ones(2, 2, 2), padding="same", workspace_limit=0
        )
    assert [(call.input_shape, call.padding) for call in calls] == [((1, 2, 6), (0,))]


@pytest.mark.parametrize(("backend", "case"), [(grouped, CAUSAL_1D), (thin, THIN)])
def test_a_new_length_runs_on_checked_kernels(
    backend, case, in_background, monkeypatch, kernel_device
):
    monkeypatch.setattr(survey, "BACKENDS", [aten, backend])
    monkeypatch.setattr(survey, "UNEVEN_BACKENDS", [])
    monkeypatch.setattr(measure, "rank", lambda _, found, __: sorted(found, key=lambda c: c.name))
    monkeypatch.setattr(measure, "time_plan", lambda *_: measure.Timing(0.0, 0.0))
    monkeypatch.setattr(background, "take_turn", lambda: None)
    for length in (21, 23, 37):
        sized = replace(case, input=(*case.input[:2], length))
        tensors = sized.signs(kernel_device, "nhwc")
        with torchconv.record() as calls:
            result = sized.run(torchconv, "forward", tensors)
        assert torch.equal(result.double(), sized.exact("forward", tensors))
        assert calls[0].backend == ("aten" if length == 21 else backend.NAME)
        if length == 21:
            torchconv.finish_tuning()


def test_explain_names_both_ends():
    report = torchconv.explain((1, 2, 5), (2, 2, 3), padding=((2, 0),), device="cpu")
    assert "padding ((2, 0),)" in str(report)


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", [CAUSAL_3D, DOWNSAMPLING])
def test_cudnn_needs_no_copy(case, direction):
    device, ran = torch.device("cuda", 0), []
    tensors = case.signs(device, "nhwc")
    for name in names(uneven_graph, case, direction, device):
        try:
            with conformance.terse_errors():
                assert_right(case, direction, tensors, name, epilogue=())
        except torchconv.UnsupportedError:
            continue
        ran.append(name)
    assert ran


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_search_and_a_classic_pin(dtype):
    tensors = [t.to(dtype) for t in DOWNSAMPLING.signs(torch.device("cuda", 0), "nhwc")]
    result = DOWNSAMPLING.run(torchconv, "forward", tensors, EPILOGUE, search="quick")
    assert torch.equal(result.double(), DOWNSAMPLING.exact("forward", tensors, EPILOGUE))
    assert_right(DOWNSAMPLING, "forward", tensors, "implicit_gemm")
