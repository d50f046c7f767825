"""The search, driven by a fake backend."""

import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.tuning.fake import FakeBackend, chosen
from torchconv.backends import aten
from torchconv.backends.protocol import Effort, Plan
from torchconv.errors import WrongResultWarning
from torchconv.problem import Outputs
from torchconv.tuning import bounds, float_data, measure, survey, verify


@pytest.mark.parametrize(
    ("options", "winner", "timed"),
    [
        ({"search": "heuristic"}, "likely", set()),
        ({}, "fast", {"likely", "fast"}),
        ({"search": "exhaustive"}, "fastest", {"likely", "fast", "fastest"}),
        ({"search": "exhaustive", "deterministic": True}, "likely", set()),
        ({"algorithm": "fake:fastest"}, "fastest", set()),
    ],
)
def test_each_kind_of_search(backend, options, winner, timed):
    assert chosen(**options) == winner
    assert backend.timed == timed


def test_a_search_that_is_out_of_time_still_tries_every_backend(backend, monkeypatch):
    other = FakeBackend(seconds=backend.seconds)
    other.NAME = "other"
    other.add("late", Effort.QUICK, 1e-6)
    other.add("later", Effort.QUICK, 1e-7)
    survey.BACKENDS.append(other)
    monkeypatch.setattr(measure, "_QUICK_SECONDS", 0)
    monkeypatch.setattr(measure, "_TRAILING_SECONDS", 0)
    assert chosen() == "late"
    assert backend.timed == {"likely", "late"}


def test_a_backend_that_trails_is_given_up_sooner(backend):
    backend.add("slow", Effort.QUICK, 0.2)
    backend.add("last", Effort.QUICK, 1e-3)
    assert chosen() == "last"
    other = FakeBackend(seconds=backend.seconds)
    other.NAME = "other"
    other.add("leading", Effort.QUICK, 1.2e-3)
    survey.BACKENDS.append(other)
    assert chosen(outputs=4) == "leading"
    assert chosen(outputs=4, search="exhaustive") in ("last", "fastest")


def test_one_unlucky_run_does_not_rule_a_backend_out(backend, monkeypatch):
    other = FakeBackend(seconds=backend.seconds)
    other.NAME = "other"
    other.add("unlucky", Effort.QUICK, 1.9e-3)
    survey.BACKENDS.append(other)
    sample = measure._sample

    def sample_with_a_hiccup(plan, *rest):
        unlucky = backend.seconds[plan.run][0] == "unlucky"
        return measure.Timing(2.8e-3, 0.0) if unlucky else sample(plan, *rest)

    monkeypatch.setattr(measure, "_sample", sample_with_a_hiccup)
    assert chosen() == "unlucky"


def test_one_slow_launch_does_not_rule_the_fastest_kernel_out(backend, monkeypatch):
    backend.add("unlucky", Effort.QUICK, 1.9e-3)
    sample = measure._sample

    def sample_with_a_slow_launch(plan, *rest):
        timing = sample(plan, *rest)
        return timing._replace(host=0.02) if backend.seconds[plan.run][0] == "unlucky" else timing

    monkeypatch.setattr(measure, "_sample", sample_with_a_slow_launch)
    assert chosen() == "unlucky"


def test_a_choice_is_made_once_per_problem(backend):
    chosen()
    backend.timed.clear()
    chosen()
    chosen(stride=(1, 1), search="QUICK")
    assert not backend.timed
    chosen(batch=30)
    assert backend.timed


@pytest.mark.parametrize("search", ["heuristic", "quick"])
def test_widens_when_the_likely_candidates_refuse(backend, search):
    del backend.offered[:2]
    backend.add("refuses", Effort.HEURISTIC, 1e-6, refusal="no")
    assert chosen(search=search) == "fastest"


def test_a_plan_over_the_limit_never_runs(backend, monkeypatch):
    monkeypatch.setattr(survey.Survey, "workspace_limit", lambda _: 100)
    backend.add("fits", Effort.QUICK, 1e-4, workspace=100)
    backend.add("greedy", Effort.QUICK, 1e-6, workspace=101)
    assert chosen() == "fits"
    assert "greedy" not in backend.timed


def test_a_less_precise_algorithm_runs_only_when_pinned(backend):
    backend.add("fft", Effort.QUICK, 1e-6, loses_precision=True)
    assert chosen(search="exhaustive") == "fastest"
    assert chosen(algorithm="fake:fft") == "fft"


def test_transforms_admit_a_less_precise_algorithm_for_those_who_ask(backend):
    backend.add("fft", Effort.QUICK, 1e-6, loses_precision=True)
    assert chosen(transforms=True) == "fft"
    assert chosen() == chosen(transforms=False) == "fast"


def test_transforms_off_rules_out_even_a_pinned_one(backend):
    backend.add("fft", Effort.QUICK, 1e-6, loses_precision=True)
    # A CPU passes over a pin that it can't honour.
    assert chosen(algorithm="fake:fft", transforms=False) == "fast"


def run_out_of_memory(_):
    raise torch.OutOfMemoryError("made up")


def test_survives_a_plan_that_runs_out_of_memory(backend):
    backend.add("greedy", Effort.QUICK, 1e-6, run_out_of_memory)
    assert chosen() == "fast"
    del backend.offered[:-1]
    with pytest.raises(torch.OutOfMemoryError):
        chosen(batch=30)


def test_moves_on_when_the_chosen_plan_stops_fitting(backend):
    full = []
    backend.add("greedy", Effort.QUICK, 1e-6, lambda y: run_out_of_memory(y) if full else y, 100)
    assert chosen() == chosen(algorithm="fake:greedy") == "greedy"
    full.append(True)
    assert chosen() == "fast"
    with pytest.raises(torch.OutOfMemoryError):
        chosen(algorithm="fake:greedy")


def spoil_last(value, y):
    y[-1, -1, -1, -1] = value
    return y


FAULTS = {
    "far_end": partial(spoil_last, 9.0),
    "border": lambda y: F.pad(y[..., 1:], (1, 0)),
    "one_nan": lambda y: y.flatten().index_fill(0, torch.tensor(333), torch.nan).view_as(y),
}


@pytest.mark.parametrize("search", ["heuristic", "quick"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_plan_is_dropped_with_a_warning(backend, fault, search):
    backend.add("wrong", Effort.HEURISTIC, 1e-6, FAULTS[fault])
    backend.offered.reverse()
    with pytest.warns(WrongResultWarning, match="fake:wrong"):
        assert chosen(search=search) != "wrong"


def test_a_plan_that_leaves_an_element_unwritten_is_dropped(backend):
    def write(inputs, outputs):
        kept = outputs.result[1, 3, 4, 5].clone()
        outputs.result.copy_(F.conv2d(*inputs.factors))[1, 3, 4, 5] = kept

    backend.add("gappy", Effort.QUICK, 1e-6, write=write)
    with pytest.warns(WrongResultWarning, match="fake:gappy.*nan"):
        assert chosen() == "fast"


def test_what_a_failed_trial_allocated_is_free_for_the_next(backend):
    allocated = []

    def run_out(y):
        allocated.append(weakref.ref(y))
        run_out_of_memory(y)

    backend.add("greedy", Effort.QUICK, 1e-6, run_out)
    gc.disable()
    try:
        chosen()
        assert [tensor() for tensor in allocated] == [None]
    finally:
        gc.enable()


def test_a_plan_is_checked_inside_batched_gradients():
    x = torch.randn(1, 2, 4, requires_grad=True)
    w, grads = x.new_ones(2, 2, 1), torch.randn(3, 1, 2, 4).to(x)
    ours = torchconv.conv1d(x, w, algorithm={"grad_input": "matmul:flat"})
    found, expected = (
        torch.autograd.grad(y, x, grads, is_grads_batched=True) for y in (ours, F.conv1d(x, w))
    )
    torch.testing.assert_close(found, expected)


def test_with_no_room_for_test_data_a_plan_is_checked_on_the_callers(backend, monkeypatch):
    monkeypatch.setattr(float_data, "operands", lambda *_: run_out_of_memory(_))
    backend.add("wrong", Effort.QUICK, 1e-6, FAULTS["border"])
    with pytest.warns(WrongResultWarning, match="fake:wrong"):
        assert chosen() == "fast"


def test_zeros_prove_nothing_so_the_next_call_checks_again(backend, monkeypatch):
    monkeypatch.setattr(float_data, "operands", lambda *_: run_out_of_memory(_))
    backend.add("wrong", Effort.QUICK, 1e-6, FAULTS["border"])
    assert not torchconv.conv2d(torch.zeros(2, 4, 9, 9), torch.randn(8, 4, 3, 3)).any()
    with pytest.warns(WrongResultWarning, match="fake:wrong"):
        assert chosen() == "fast"


def test_where_nothing_is_as_precise_as_pytorch_a_direct_sums_error_will_do(backend, monkeypatch):
    monkeypatch.setattr(bounds, "_FLOAT32_NOISE", 0)
    monkeypatch.setattr(aten, "stock", lambda *_: Plan(in_float64, None))
    with mock.patch.object(verify, "BehindPytorch", wraps=verify.BehindPytorch) as behind:
        assert chosen() == "fast"
    assert behind.call_count == len(backend.offered)


def in_float64(inputs):
    return Outputs(F.conv2d(inputs.source.double(), inputs.weight.double()))


def test_an_imprecise_plan_is_passed_over(backend):
    backend.add("sloppy", Effort.QUICK, 1e-6, lambda y: y * (1 + 2e-6))
    assert chosen() == "fast"


def test_the_error_names_each_cause(backend):
    backend.offered.clear()
    backend.add("a", Effort.QUICK, 0, refusal="it needs stride 2")
    with pytest.raises(torchconv.UnsupportedError, match="fake:a in nchw: it needs stride 2"):
        chosen()


def test_leaves_the_operands_and_the_random_state_alone(device):
    x, w = torch.randn(2, 8, 9, 9, device=device), torch.randn(8, 8, 1, 1, device=device)
    generator = torch.get_device_module(device) if device.type == "cuda" else torch
    before = x.clone(), w.clone(), torch.get_rng_state(), generator.get_rng_state()
    torchconv.conv2d(x, w, workspace_limit="1GiB", search="exhaustive")
    after = x, w, torch.get_rng_state(), generator.get_rng_state()
    assert all(map(torch.equal, before, after))
