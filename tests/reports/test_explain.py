import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.kernels.offline import problem_on_gpu
from tests.reference import Case, relative_error
from tests.tuning.fake import FakeBackend
from torchconv.backends import aten, cudnn
from torchconv.backends.protocol import Effort, Excerpt, Plan
from torchconv.errors import WrongResultWarning
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, Geometry
from torchconv.reports import candidates, explain, interception, timing
from torchconv.tuning import measure, survey

pytestmark = pytest.mark.usefixtures("fixed_rates")

CASES = {
    "1x1": Case((2, 8, 6, 5), (16, 8, 1, 1)),
    "1d_strided": Case((2, 4, 21), (6, 4, 3), stride=3, padding=1),
    "3d_grouped": Case((1, 4, 4, 5, 6), (4, 2, 2, 3, 3), dilation=(1, 1, 2), groups=2),
    "transposed": Case((2, 4, 5, 5), (4, 6, 2, 2), stride=2, output_padding=1),
}


def explain_case(case, tensors, **keywords):
    names = ("stride", "padding", "dilation", "groups")
    keywords |= {name: getattr(case, name) for name in names}
    if case.transposed:
        keywords |= {"transposed": True, "output_padding": case.output_padding}
    return torchconv.explain(*tensors, **keywords)


def by_name(report, layout="nchw"):
    return {c.name: c for c in report.candidates if c.layout == layout}


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", CASES)
def test_the_chosen_plan_is_what_a_call_runs_and_every_name_can_be_pinned(name, direction):
    case = CASES[name]
    tensors = case.tensors("cpu")
    report = explain_case(case, tensors[:2], direction=direction, advice=False)
    with torchconv.record() as calls:
        case.run(torchconv, direction, tensors)
    assert (calls[-1].algorithm, calls[-1].layout) == (report.chosen.name, report.chosen.layout)
    assert report.chosen in report.candidates
    described = report.convolution
    assert (described.direction, described.input_shape) == (direction, case.input)
    assert described.output_shape == tensors[3].shape

    supported = [c for c in report.candidates if c.supported]
    assert report.candidates[: len(supported)] == sorted(supported, key=lambda c: c.time_us)
    assert all(c.reason for c in report.candidates[len(supported) :])
    for c in supported:
        assert 0 < c.relative_error < 1e-6
        with torchconv.record() as calls:
            result = case.run(
                torchconv, direction, tensors, algorithm={direction: c.name}, layout=c.layout
            )
        assert calls[-1].algorithm == c.name
        assert relative_error(result, case.exact(direction, tensors)) < 1e-6


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", CASES)
def test_pytorchs_time_is_of_the_same_computation(name, direction):
    case, epilogue = CASES[name], ("bias", "residual", "gelu")
    tensors = case.tensors("cpu")
    task, inputs = interception.passes_of(
        lambda: case.run(torchconv, direction, tensors, epilogue)
    )[-1]
    with torch.no_grad():
        result = aten.stock(task.problem).run(inputs).result
    torch.testing.assert_close(result, case.run(F, direction, tensors, epilogue))


@pytest.mark.parametrize("shape", ["2x8x6x5", "2, 8, 6, 5", [2, 8, 6, 5], torch.Size((2, 8, 6, 5))])
def test_takes_shapes(shape):
    keywords = {"residual": True, "activation": "relu", "layout": "channels_last"}
    report = torchconv.explain(
        shape, (4, 8, 3, 3), True, dtype="bf16", device="cpu", search="heuristic", **keywords
    )
    found = report.convolution
    assert (found.input_shape, found.output_shape) == ((2, 8, 6, 5), (2, 4, 4, 3))
    assert (found.dtype, found.layout) == ("bfloat16", "nhwc")
    assert found.epilogue == ("bias", "residual", "relu")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_follows_autocast_and_inference_mode_on_an_unbatched_input(direction):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        x = torch.randn(4, 9)
        report = torchconv.explain(
            x, (4, 4, 3), True, residual=True, direction=direction, search="heuristic"
        )
    assert (report.convolution.dtype, report.convolution.input_shape) == ("bfloat16", (1, 4, 9))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_leaves_no_trace(direction, capsys):
    x, w = torch.randn(2, 6, 5, 5, requires_grad=True), torch.randn(6, 6, 1, 1, requires_grad=True)
    before = x.clone(), w.clone(), torch.get_rng_state()
    with torchconv.record() as calls:
        torchconv.explain(x, w, True, direction=direction)
    assert all(map(torch.equal, before, (x, w, torch.get_rng_state())))
    assert (x.grad, w.grad, calls, capsys.readouterr()) == (None, None, [], ("", ""))


def test_a_heuristic_report_times_nothing(device, monkeypatch):
    monkeypatch.delattr(measure, "time_plan")
    report = torchconv.explain("2x8x6x6", "8x8x1x1", device=device, search="heuristic")
    assert report.chosen is report.candidates[0]
    assert {c.time_us for c in report.candidates} == {None}
    assert report.chosen.name in str(report)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (("2x3xbig", "4x3x1"), {}, ValueError, "2x3xbig"),
        (((2, 0, 5), "4x3x1"), {}, ValueError, r"input=\(2, 0, 5\)"),
        ((5, "4x3x1"), {}, TypeError, "input=5 must be a Tensor or a shape"),
        (("2x3x5", "4x3"), {}, ValueError, "3, 4 or 5 dimensions"),
        (("2x3x5", "4x2x1"), {}, RuntimeError, "takes 2 channels"),
        (("2x3x5", "4x3x1"), {"direction": "back"}, ValueError, "grad_weight"),
        (("2x3x5", "4x3x1"), {"output_padding": 1}, ValueError, "transposed=True"),
        (("2x3x5", "4x3x1"), {"dtype": "tf32"}, ValueError, "dtype='tf32'"),
        (("2x3x5", "4x3x1"), {"device": "meta"}, ValueError, "not meta"),
        (("2x3x5", "4x3x1"), {"strides": 2}, TypeError, "strides=2 is not an option"),
        ((torch.ones(0, 3, 5), "4x3x1"), {}, ValueError, "empty"),
        ((torch.ones(2, 3, 5), "4x3x1"), {"dtype": "half"}, ValueError, "are for shapes"),
        ((torch.ones(2, 3, 5, dtype=torch.cfloat), "4x3x1"), {}, ValueError, "complex64"),
    ],
)
def test_bad_input(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        torchconv.explain(*arguments, **keywords)


def run_out_of_memory(_):
    raise torch.OutOfMemoryError("made up")


@pytest.fixture
def fake(monkeypatch):
    backend = FakeBackend()
    backend.add("likely", Effort.HEURISTIC, 3e-3)
    backend.add("fast", Effort.QUICK, 2e-3, workspace=3 << 20)
    backend.add("fastest", Effort.EXHAUSTIVE, 1e-3)
    backend.add("fft", Effort.EXHAUSTIVE, 1e-4, loses_precision=True)
    backend.add("wrong", Effort.EXHAUSTIVE, 1e-5, lambda y: -y)
    backend.add("greedy", Effort.EXHAUSTIVE, 1e-5, workspace=2**31)
    backend.add("hungry", Effort.EXHAUSTIVE, 1e-5, run_out_of_memory)
    backend.add("picky", Effort.QUICK, 1e-5, refusal="it needs [stride] 2 <b>")
    monkeypatch.setattr(survey, "BACKENDS", [backend])
    monkeypatch.setattr(survey.Survey, "workspace_limit", lambda _: 2**30)
    monkeypatch.setattr(measure, "time_plan", backend.time_plan)
    monkeypatch.setattr(timing, "pytorch_us", lambda *_: 5000.0)
    return backend


def explain_fake(**keywords):
    return torchconv.explain("2x8x9x9", "8x8x3x3", device="cpu", **{"advice": False} | keywords)


def test_each_kind_of_outcome(fake):
    report = explain_fake()
    found = by_name(report)
    assert [(c.name, c.time_us) for c in report.candidates if c.supported] == [
        ("fake:fft", 100),
        ("fake:fastest", 1000),
        ("fake:fast", 2000),
        ("fake:likely", 3000),
    ]
    assert report.chosen is found["fake:fast"]
    assert "wrong result" in found["fake:wrong"].reason
    assert found["fake:hungry"].reason == "it ran out of memory"
    assert "2.0 GiB" in found["fake:greedy"].reason
    assert found["fake:greedy"].workspace_bytes == 2**31
    assert "greedy" not in fake.timed


def test_a_pin_is_chosen_and_the_rest_are_still_listed(fake):
    report = explain_fake(algorithm="fake:likely")
    assert report.chosen.name == "fake:likely"
    assert len(report.candidates) == len(fake.offered)


def test_reports_what_a_call_would_raise(fake):
    fake.offered[:] = fake.offered[-1:]
    report = explain_fake(advice=True)
    assert report.chosen is None
    assert report.advice[0].text.startswith("Cannot run the forward pass")
    assert "a call would raise" in str(report)


def test_a_slow_plan_runs_once(fake):
    runs = []
    fake.add("slow", Effort.EXHAUSTIVE, 5.0, lambda y: runs.append(1) or y)
    slow = by_name(explain_fake())["fake:slow"]
    assert (slow.time_us, slow.relative_error, len(runs)) == (5e6, None, 1)


def test_a_plan_whose_excerpt_is_slow_does_not_run(fake):
    fake.add("part", Effort.EXHAUSTIVE, 0.1)
    fake.add("whole", Effort.EXHAUSTIVE, 100.0)
    whole, part = fake.offered.pop(), fake.offered.pop()
    plan = replace(whole.build(), excerpt=Excerpt(part.build().run, share=0.001))
    fake.offered.append(replace(whole, build=lambda: plan))
    row = by_name(explain_fake())["fake:whole"]
    assert (row.supported, row.time_us, "whole" in fake.timed) == (True, None, False)


def test_pytorch_is_not_run_for_comparison_where_it_may_fault(monkeypatch):
    monkeypatch.setattr(timing, "pytorch_may_fault", lambda *_: True)
    report = torchconv.explain(
        "2x8x4x4", "8x8x1x1", device="cpu", algorithm="matmul:batched", advice=False
    )
    assert (report.pytorch_time_us, by_name(report)["aten"].time_us) == (None, None)


def test_only_an_exhaustive_report_has_no_time_limit(fake, monkeypatch):
    monkeypatch.setattr(candidates, "_SECONDS", 0)
    report = explain_fake()
    assert [c.name for c in report.candidates if c.time_us] == ["fake:fast"]
    assert "search='exhaustive' times all" in str(report)
    with pytest.warns(WrongResultWarning):  # from the search itself
        report = explain_fake(search="exhaustive")
    assert all(c.time_us for c in report.candidates if c.supported)


def test_text_html_and_json(fake):
    report = explain_fake()
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert any(line.startswith("* fake:fast nchw 2.00 ms 3.00 MiB") for line in lines)
    assert "fake:picky it needs [stride] 2 <b>" in lines
    assert "PyTorch 5.00 ms, 2.50 times as long" in lines
    assert "fake:fast " in report.text(top=1, width=20)
    assert "fake:likely" not in report.text(top=1)
    assert "[stride] 2 &lt;b&gt;" in report._repr_html_()
    data = json.loads(report.to_json())
    assert data == report.to_dict()
    assert (data["chosen"]["name"], data["chosen"]["time_us"]) == ("fake:fast", 2000)
    assert len(data["candidates"]) == len(fake.offered)


def test_plot(fake):
    [axes] = explain_fake().plot().axes
    assert [3, 2000] in axes.collections[0].get_offsets().tolist()
    assert "fake:fast" in [text.get_text() for text in axes.texts]
    with pytest.raises(ValueError, match="no candidate was timed"):
        explain_fake(search="heuristic").plot()


@pytest.mark.parametrize(
    ("precision", "stated", "error", "reported"),
    [
        ("tf32", False, 2.9e-4, True),
        ("tf32", None, 2e-6, False),
        ("tf32", False, None, None),
        ("float16", False, 2.1e-4, False),
        ("float16", None, 2.1e-4, None),
        ("float32", None, None, False),
    ],
)
def test_tensor_cores_are_reported_only_where_known(precision, stated, error, reported):
    geometry = Geometry((1, 1, 4), (1, 1, 2), (1,), (0,), (1,), 1)
    problem = problem_on_gpu(geometry, "forward", torch.float32, "nchw")
    policy = Policy.resolve({"precision": precision}, problem, TorchFlags.read())
    plan = Plan(print, 0, tensor_cores=stated)
    choice = survey.Choice("any", "any:plan", "nchw", plan, False, precision)
    assert candidates.uses_tensor_cores(problem, policy, choice, error) is reported


def test_is_exported():
    assert torchconv.explain is explain.explain
    assert "profile" in dir(torchconv)
    assert not hasattr(torchconv, "explains")


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_on_a_gpu(direction, monkeypatch):
    monkeypatch.setattr(survey, "BACKENDS", [cudnn, aten])  # Others take seconds to compile.
    case = Case((4, 32, 12, 10), (16, 32, 3, 3), padding=1)
    tensors = case.tensors("cuda", torch.float16)
    options = {"layout": "nchw", "workspace_limit": "1GiB"}
    report = explain_case(case, tensors[:2], direction=direction, advice=False, **options)
    found = by_name(report)
    assert "unknown" in found["aten"].reason
    assert found["winograd_nonfused"].pinned_only
    assert report.pytorch_time_us > 0
    if direction == "grad_weight":
        assert (found["algo_3"].deterministic, found["algo_1"].deterministic) == (False, True)
    supported = [c for c in report.candidates if c.supported]
    assert {c.tensor_cores for c in supported if c.name.startswith("cudnn:")} == {True, False}
    # The first of each backend, and every classic one.
    pins = {c.backend if ":" in c.name else c.name: c for c in reversed(supported)}
    for c in pins.values():
        with torchconv.record() as calls:
            result = case.run(
                torchconv, direction, tensors, algorithm={direction: c.name}, **options
            )
        assert (calls[-1].algorithm, calls[-1].workspace_bytes) == (c.name, c.workspace_bytes)
        assert relative_error(result, case.exact(direction, tensors)) < 1e-2
