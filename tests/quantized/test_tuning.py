"""Quantized problems in the search, the check, the tuning file and the reports."""

import json
import warnings
from dataclasses import dataclass

import pytest
import torch

import torchconv
from tests.quantized.reference import DTYPES, EVERYTHING, FLOAT8, INT8, assert_right, draw
from tests.reference import Case
from torchconv import rounding
from torchconv.backends import reference, staging
from torchconv.backends.protocol import Candidate, Effort
from torchconv.errors import WrongResultWarning
from torchconv.quantized import conv
from torchconv.reports import floor
from torchconv.tuning import measure, memo, quantized_data, survey

CASE = Case((2, 16, 9, 9), (16, 16, 3, 3), padding=1)


@dataclass
class Spoilt:
    """The reference path on a staged problem, with `spoil` between the two."""

    NAME = "spoilt"
    spoil: object = lambda write, *tensors: write(*tensors)
    multiple: int = 1

    def candidates(self, problem, policy, effort):
        inner = staging.inner_problem(problem, "nhwc", policy.dtype, fused=True)
        inner = staging.padded(inner, self.multiple, self.multiple)
        write = next(reference.candidates(inner, policy, effort)).build().write

        def routine(inputs, outputs):
            assert inputs.source.shape == inner.source.shape
            assert outputs.result.stride() == inner.result.strides
            self.spoil(write, inputs, outputs)

        plan = staging.plan(problem, inner, routine)
        yield Candidate("spoilt:plan", "nhwc", Effort.HEURISTIC, lambda: plan)


@pytest.fixture
def run_with(monkeypatch):
    """The backend that runs a call when `backend` is the likelier."""

    def run(backend, call):
        monkeypatch.setattr(survey, "EIGHT_BIT_BACKENDS", [backend, reference])
        with torchconv.record() as calls:
            assert_right(conv(**call, search="heuristic"), call)
        return calls[0].backend

    return run


def ignoring(name):
    def spoil(write, inputs, outputs):
        first = getattr(inputs, name)[:1]
        write(inputs._replace(**{name: first}), outputs)

    return spoil


def skipping_an_element(write, inputs, outputs):
    held = outputs.result[1, 5, 4, 4].clone()
    write(inputs, outputs)
    outputs.result[1, 5, 4, 4] = held


def casting(cast):
    def spoil(write, *tensors):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rounding, "saturate", cast)
            write(*tensors)

    return spoil


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_padded_channels_change_nothing(dtype, per_channel, layout, run_with):
    case = Case((2, 5, 6, 7), (3, 5, 3, 3))
    call = draw(case, dtype, "cpu", layout, EVERYTHING, dtype, per_channel=per_channel)
    assert run_with(Spoilt(multiple=16), call) == "spoilt"


def test_one_position_is_padded_though_its_strides_would_serve(run_with):
    call = draw(Case((1, 5, 1), (1, 5, 1)), INT8, terms=EVERYTHING)
    assert run_with(Spoilt(multiple=16), call) == "spoilt"


@pytest.mark.parametrize("out_dtype", [torch.float16, INT8, FLOAT8], ids=str)
@pytest.mark.parametrize(
    "spoil",
    [*map(ignoring, ("scale", "bias", "residual_scale", "out_scale")), skipping_an_element],
    ids=["scale", "bias", "residual_scale", "out_scale", "unwritten"],
)
def test_a_wrong_plan_is_dropped(spoil, out_dtype, run_with):
    dtype = FLOAT8 if out_dtype == FLOAT8 else INT8
    with pytest.warns(WrongResultWarning):
        ran = run_with(Spoilt(spoil), draw(CASE, dtype, terms=EVERYTHING, out_dtype=out_dtype))
    assert ran == "reference"


@pytest.mark.parametrize(
    ("dtype", "cast"),
    [
        (INT8, lambda values, dtype: values.clamp(-128, 127).to(dtype)),
        (INT8, lambda values, dtype: values.round().long().to(dtype)),
        (INT8, lambda values, dtype: values.half().clamp(-128, 127).round().to(dtype)),
        (FLOAT8, lambda values, dtype: values.where(values.abs() < 464, torch.nan).to(dtype)),
    ],
    ids=["truncating", "wrapping", "rounding_twice", "overflowing"],
)
def test_a_plan_that_rounds_otherwise_is_dropped(dtype, cast, run_with):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", WrongResultWarning)
        call = draw(CASE, dtype, terms=EVERYTHING, out_dtype=dtype)
        assert run_with(Spoilt(casting(cast)), call) == "reference"


def test_without_memory_for_test_data_the_callers_serves(run_with, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(quantized_data, "operands", no_memory)
    call = draw(CASE, INT8, terms=EVERYTHING, out_dtype=INT8)
    assert run_with(Spoilt(), call) == "spoilt"
    memo.clear_all()
    with pytest.warns(WrongResultWarning):
        assert run_with(Spoilt(ignoring("scale")), call) == "reference"


def test_a_tuning_file_tells_scales_and_results_apart(monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "EIGHT_BIT_BACKENDS", [reference, Spoilt()])
    monkeypatch.setattr(measure, "rank", lambda _, choices, operands: choices[::-1])
    call = draw(CASE, INT8)
    variants = [call, call | {"scale": 0.5}, call | {"out_scale": 2.0}, call | {"out_dtype": INT8}]
    for variant in variants:
        conv(**variant)
    torchconv.save_tuning(tmp_path / "tuning.json")
    assert len(json.loads((tmp_path / "tuning.json").read_text())["entries"]) == len(variants)

    memo.clear_all()
    for variant in variants:
        conv(**variant, search="heuristic")  # A loaded file displaces a warm call's plan.
    torchconv.load_tuning(tmp_path / "tuning.json")
    with torchconv.record() as calls:
        for variant in [*variants, draw(CASE, FLOAT8)]:
            conv(**variant, search="heuristic")
    assert [ran.backend for ran in calls] == ["spoilt"] * len(variants) + ["reference"]


@pytest.mark.gpu
def test_a_search_on_a_gpu_times_our_kernels_against_cudnn(monkeypatch):
    timed, rank = set(), measure.rank

    def noting(survey, choices, operands):
        ranked = rank(survey, choices, operands)
        timed.update(choice.backend for choice in ranked)
        return ranked

    monkeypatch.setattr(measure, "rank", noting)
    call = draw(CASE, INT8, "cuda", terms=("scale", "bias"), out_dtype=INT8)
    assert_right(conv(**call), call)
    assert timed == {"eight_bit", "cudnn"}


def test_a_cpu_passes_over_a_pin():
    call = draw(CASE, INT8)
    assert_right(conv(**call, algorithm="cudnn:fused_eng0", precision="float16"), call)


@pytest.fixture
def small_copy(monkeypatch):
    monkeypatch.setattr(floor, "_bytes_per_second", lambda _: 1e10)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_explain_takes_the_arguments_of_a_call(dtype, small_copy):
    call = draw(CASE, dtype, terms=EVERYTHING, out_dtype=dtype, activation="relu")
    report, name = torchconv.explain(**call), str(dtype).removeprefix("torch.")
    assert report.convolution.epilogue == ("scale", "bias", "residual", "relu", f"to {name}")
    assert report.chosen.name == "reference:float64" and report.chosen.relative_error < 1e-6
    assert report.floor_us > 0 and report.pytorch_time_us is None
    assert "layout" in {advice.topic for advice in report.advice}
    assert f"multiplied in {name}" in str(report)


@pytest.mark.gpu
def test_explain_measures_every_backend_on_a_gpu(monkeypatch):
    likeliest = survey.Survey.offers
    monkeypatch.setattr(
        survey.Survey, "offers", lambda *a: [o for o in likeliest(*a) if o.place == 0]
    )
    report = torchconv.explain(**draw(CASE, FLOAT8, "cuda", out_dtype=FLOAT8), advice=False)
    measured = {c.backend for c in report.candidates if c.supported and c.relative_error < 2e-3}
    assert measured == {backend.NAME for backend in survey.EIGHT_BIT_BACKENDS}
    assert report.chosen.backend != "reference" and report.floor_us > 0


@pytest.mark.parametrize("keywords", [{"direction": "grad_input"}, {"transposed": True}], ids=str)
def test_explain_has_only_the_forward_pass(keywords):
    with pytest.raises(ValueError, match="only the forward pass"):
        torchconv.explain("2x8x9", "8x8x3", dtype="int8", device="cpu", **keywords)


def test_profile_lists_quantized_layers(small_copy):
    class Layer(torch.nn.Module):
        def forward(self, call):
            return conv(**call)

    (row,) = torchconv.profile(Layer(), draw(CASE, INT8, terms=EVERYTHING)).rows
    assert (row.convolution.dtype, row.algorithm) == ("int8", "reference:float64")
