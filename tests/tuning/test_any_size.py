"""Layers whose sizes keep changing, on real kernels."""

import collections
import copy
import gc

import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.reference import relative_error
from torchconv.backends import aten, grouped, transfer
from torchconv.backends.protocol import Plan
from torchconv.errors import Refusal
from torchconv.frontend import lowering, measured
from torchconv.problem import Problem
from torchconv.runtime import sites
from torchconv.runtime.passes import Site
from torchconv.tuning import any_size, background, interim, measure, memo, survey, verify


@pytest.fixture
def call(kernel_device, in_background, monkeypatch):
    """Runs a layer on a size. PyTorch's plan is the fastest, and ours loses nothing to it."""
    monkeypatch.setattr(survey, "BACKENDS", [aten, grouped])
    monkeypatch.setattr(measure, "rank", lambda _, found, __: sorted(found, key=lambda c: c.name))
    monkeypatch.setattr(measure, "time_plan", lambda *_: measure.Timing(0.0, 0.0))
    monkeypatch.setattr(background, "take_turn", lambda: None)
    monkeypatch.setattr(transfer, "_WITH_KERNELS", ("cuda", "cpu"))

    def call(*size, transposed=False, dtype=torch.float16):
        name = f"conv{'_transpose' * transposed}{len(size)}d"
        shapes = (1, 16, *size), (16, 16, *[4] * len(size)), (16,)
        tensors = [torch.randn(shape, device=kernel_device, dtype=dtype) for shape in shapes]
        with torchconv.record() as calls:
            found = getattr(torchconv, name)(*tensors, stride=1 + transposed)
        exact = getattr(F, name)(*(t.double() for t in tensors), stride=1 + transposed)
        assert relative_error(found, exact) < (1e-3 if dtype.itemsize == 2 else 2e-6)
        return calls[0].backend, calls[0].final

    return call


@pytest.mark.parametrize("transposed", [False, True])
def test_a_new_length_runs_on_checked_kernels_and_starts_nothing(call, transposed, monkeypatch):
    call(35, transposed=transposed)
    torchconv.finish_tuning()
    monkeypatch.delattr(verify, "_check")
    for length in (18, 21, 34, 36, 67, 160):
        assert call(length, transposed=transposed) == ("grouped", False)
    assert not background.jobs()


def test_a_layer_with_statistics_has_a_formula_too(call, kernel_device, monkeypatch):
    weight = torch.randn(16, 16, 4, device=kernel_device).half()

    def measuring(length):
        x = torch.randn(2, length, 16, device=kernel_device).half().mT
        mean, rstd = (torch.empty(2, 4, device=kernel_device) for _ in range(2))
        rest = (1, 1, 0, 1, 1, None), None, '{"layout": "nhwc"}', 0.5
        with torchconv.record() as calls:
            y = measured.convolve(x, weight, None, None, mean, rstd, *rest)
        variance, exact = torch.var_mean(y.float().reshape(2, 4, -1), 2, correction=0)
        torch.testing.assert_close((mean, rstd), (exact, (variance + 0.5).rsqrt()))
        return calls[0].backend, calls[0].final

    measuring(35)
    torchconv.finish_tuning()
    monkeypatch.delattr(verify, "_check")
    monkeypatch.delattr(any_size, "_build")
    assert [measuring(36), measuring(41)] == [("grouped", False)] * 2


def test_float32_keeps_all_its_bits_where_pytorch_is_not_asked(call, kernel_device):
    shapes = (1, 16, 35), (16, 16, 4), (16,)
    torchconv.conv1d(*(torch.randn(shape, device=kernel_device) for shape in shapes))
    torchconv.finish_tuning()
    assert call(50, dtype=torch.float32) == ("grouped", False)


def test_a_length_that_keeps_coming_gets_the_best_plan(call, monkeypatch):
    monkeypatch.setattr(any_size, "PLANNING_SECONDS", 3.5 * any_size._HOST_SECONDS)
    call(35)
    torchconv.finish_tuning()
    assert [call(40) for _ in range(4)] == [("grouped", False)] * 3 + [("aten", True)]
    assert call(41) == ("grouped", False)
    torchconv.finish_tuning()
    assert call(41) == ("aten", True)


def test_where_our_kernel_would_lose_more_than_a_plan_costs_it_is_not_used(call, monkeypatch):
    monkeypatch.setattr(measure, "time_plan", lambda *_: measure.Timing(1.0, 0.0))
    call(35)
    torchconv.finish_tuning()
    assert call(40) == ("aten", True)


def test_kernels_that_fail_the_check_serve_no_size(call, monkeypatch):
    def check(problem, policy, choice):
        if choice.backend == "grouped":
            raise Refusal("made up")

    monkeypatch.setattr(verify, "check", check)
    call(35)
    torchconv.finish_tuning()
    assert call(40) == ("aten", True)


def test_images_get_such_kernels_once_their_sizes_have_changed(call, monkeypatch):
    monkeypatch.setattr(any_size, "_SIZES_THAT_SHOW_CHANGE", {2: 3})
    for width in (8, 9, 10):
        assert call(5, width)[0] == "aten"
        torchconv.finish_tuning()
    assert call(6, 12) == ("grouped", False)


def test_a_loaded_choice_comes_first(call, tmp_path):
    call(35)
    call(300)
    torchconv.save_tuning(tmp_path / "tuning.json")
    torchconv.load_tuning(tmp_path / "tuning.json")
    assert call(300) == ("aten", True)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_new_length_is_neither_posed_nor_planned(call, transposed, monkeypatch):
    call(35, transposed=transposed)
    torchconv.finish_tuning()
    monkeypatch.delattr(lowering, "single_pass")
    monkeypatch.delattr(any_size, "_build")
    for length in (21, 34, 36, 40, 67, 160):
        assert call(length, transposed=transposed) == ("grouped", False)


def test_a_call_that_no_formula_describes_is_checked_and_planned(call, kernel_device):
    def run(length, channels=16, residual=32, view=lambda x: x):
        shapes = (1, channels, length), (16, 16, 4), (16,), (1, 16, residual)
        x, *rest, skip = (torch.randn(shape, device=kernel_device).half() for shape in shapes)
        found = torchconv.conv1d(view(x), *rest, residual=skip)
        exact = F.conv1d(*(t.double() for t in (view(x), *rest))) + skip
        assert relative_error(found, exact) < 1e-3

    run(35)
    torchconv.finish_tuning()
    run(41, residual=38)
    with pytest.raises(RuntimeError, match="residual has shape"):
        run(42, residual=38)
    with pytest.raises(RuntimeError, match="takes 16 channels"):
        run(43, channels=32, residual=40)
    with pytest.raises(RuntimeError, match="too small"):
        run(3, residual=1)
    run(88, residual=41, view=lambda x: x[..., ::2])
    run(46, residual=42, view=lambda x: x[..., 1:])
    run(47, residual=44, view=torch._neg_view)


def test_each_output_padding_has_its_own_formula(call, kernel_device):
    stock = torch.nn.ConvTranspose1d(16, 16, 3, 2, 1, device=kernel_device)
    ours = torchconv.convert(copy.deepcopy(stock).half())
    for size in (70, 43, 44, 47, 50, 51, 53, 56):
        x = torch.randn(1, 16, (size + 1) // 2, device=kernel_device).half()
        found, expected = ours(x, [size]), stock(x.float(), [size])
        assert found.shape == expected.shape and relative_error(found, expected) < 2e-3
        if size in (70, 47):
            torchconv.finish_tuning()


def test_finishing_settles_new_lengths_of_a_sliced_input(call, kernel_device):
    def is_final(length):
        with torchconv.record() as calls:
            torchconv.conv1d(buffer[..., :length], weight)
        return calls[0].final

    buffer, weight = (torch.randn(n, 16, 64 // n, device=kernel_device).half() for n in (1, 16))
    for lengths in ([35], [40, 41, 42]):
        assert not any(map(is_final, lengths))
        torchconv.finish_tuning()
        assert all(map(is_final, lengths))


def test_a_new_size_has_pytorchs_layout(call, kernel_device, monkeypatch):
    monkeypatch.setattr(any_size, "_SIZES_THAT_SHOW_CHANGE", {2: 1})
    weight = torch.randn(16, 16, 3, 3, device=kernel_device).half()
    # PyTorch reads the stride of a batch of one.
    loaded = torch.randn(6, 8, 16, device=kernel_device).half().permute(2, 0, 1)[None]
    torchconv.conv2d(loaded, weight)
    torchconv.finish_tuning()
    x = torch.randn(1, 6, 10, 16, device=kernel_device).half().permute(0, 3, 1, 2)
    assert torchconv.conv2d(x, weight).stride() == F.conv2d(x, weight).stride()


def test_training_on_new_lengths(call, kernel_device):
    layer = torchconv.Conv1d(16, 16, 4, device=kernel_device, dtype=torch.half)
    for length in (35, 41, 42):
        x = torch.randn(2, 16, length, device=kernel_device, dtype=torch.half, requires_grad=True)
        tensors = x, layer.weight, layer.bias
        exact = torch.autograd.grad(
            F.conv1d(*(t.double() for t in tensors)).square().sum(), tensors
        )
        found = torch.autograd.grad(layer(x).float().square().sum(), tensors)
        assert max(map(relative_error, found, exact)) < 3e-3
        torchconv.finish_tuning()


def test_finishing_settles_the_sizes_whose_plans_were_dropped(call, monkeypatch):
    monkeypatch.setattr(sites, "_MOST_BRIEF", 2)
    monkeypatch.setattr(sites, "_brief", collections.deque())
    call(35)
    torchconv.finish_tuning()
    assert {call(length) for length in (8, 9, 10, 8, 11, 12)} == {("grouped", False)}
    torchconv.finish_tuning()
    assert {call(length) for length in range(8, 13)} == {("aten", True)}


def test_sizes_that_never_come_again_leave_the_garbage_collector_nothing(call, monkeypatch):
    def objects():
        gc.collect()
        kinds = (Site, Problem, interim.Interim, Plan)
        return sum(type(one) in kinds for one in gc.get_objects())

    monkeypatch.setattr(sites, "_MOST_BRIEF", 2)
    monkeypatch.setattr(sites, "_brief", collections.deque())
    call(35)
    torchconv.finish_tuning()
    assert {call(length) for length in range(20, 23)} == {("grouped", False)}
    before = objects()
    assert {call(length) for length in range(23, 28)} == {("grouped", False)}
    assert objects() == before


def test_a_cached_choice_comes_first(call, cache_folder):
    for _ in range(2):
        memo.clear_all()
        call(35)
        torchconv.finish_tuning()
        found = call(300)
        torchconv.finish_tuning()
    assert found == ("aten", True)
