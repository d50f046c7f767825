"""Advice, on a device whose times are made up."""

import pytest
import torch

import torchconv
from torchconv.reports import candidates, floor, timing
from torchconv.tuning.measure import Timing

pytestmark = pytest.mark.usefixtures("fixed_rates")


@pytest.fixture
def advise(monkeypatch):
    def advise(microseconds, input="2x16x8x8", weight="16x16x3x3", host=0.0, **keywords):
        """`microseconds` takes whether a problem is in 16 bits, in NHWC, and in multiples of 8."""

        def steady(plan, sets):
            x, w, *_ = sets[0]
            traits = x.itemsize == 2, x.stride(1) == 1, x.shape[1] % 8 == w.shape[0] % 8 == 0
            return Timing(microseconds(*traits) * 1e-6, host)

        monkeypatch.setattr(timing, "steady", steady)
        report = torchconv.explain(input, weight, True, device="cpu", **keywords)
        return {advice.topic: advice for advice in report.advice}

    return advise


def test_measures_layout_padding_and_float16(advise):
    def microseconds(half, nhwc, round):
        return 1200 / (1 + half) / (1 + 2 * nhwc) / (1 + 3 * round)

    advice = advise(microseconds, "2x30x8x8", "60x30x3x3")
    times = {topic: found.time_us for topic, found in advice.items()}
    assert times == pytest.approx({"layout": 400, "channels": 300, "precision": 600})
    assert "in NHWC it takes 400 us, 3.0 times as fast" in advice["layout"].text
    assert "60 to 64 and 30 to 32" in advice["channels"].text
    assert advice["precision"].text == "With float16 tensors it takes 600 us, 2.0 times as fast."


def test_says_so_where_a_change_loses(advise):
    advice = advise(lambda half, nhwc, round: 100 if nhwc else 300, layout="nhwc")
    assert advice["layout"].text == "With its tensors in NCHW it takes 300 us, 3.0 times as long."
    assert "channels" not in advice


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("microseconds", "host", "cause"),
    [
        (lambda half, nhwc, round: 50 if half and nhwc else 900, 0, "layout holds it back"),
        (lambda half, nhwc, round: 50 if half and round else 900, 0, "multiples of 8"),
        (lambda half, nhwc, round: 4 if half else 8, 20e-6, "host takes longer"),
        (lambda *_: 900, 0, "times its floor"),
        (lambda *_: 10, 0, "so small"),
    ],
)
def test_explains_a_float16_that_is_no_faster(advise, dtype, microseconds, host, cause):
    advice = advise(microseconds, "2x6x8x8", "6x6x3x3", host, dtype=dtype)
    assert cause in advice["precision"].text.partition("gains little or nothing, because")[2]
    assert ("launch" in advice) == (host > 0)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_device_with_slow_float16(advise, monkeypatch, dtype):
    monkeypatch.setattr(floor, "_product_rate", lambda _, p: 1e9 * p.dtype.itemsize**2)
    text = advise(lambda *_: 900, dtype=dtype)["precision"].text
    assert "multiplies float16 matrices at 0.25 times its float32 rate" in text


@pytest.mark.parametrize(
    ("input", "weight", "microseconds", "bound"),
    [
        ("8x1x50x50", "1x1x1x1", 17, "memory"),  # 160,000 bytes
        ("8x1x50x50", "1x1x1x1", 50, None),
        ("8x1x50x50", "1x1x1x1", 5, None),
        ("8x64x12x12", "64x64x3x3", 600, "arithmetic"),  # 59 million operations
    ],
)
def test_says_when_nothing_will_gain(advise, input, weight, microseconds, bound):
    advice = advise(lambda *_: microseconds, input, weight)
    assert advice.keys() & {"memory", "arithmetic"} == {bound} - {None}


def test_names_a_faster_algorithm_as_it_is_pinned(monkeypatch):
    measure = candidates.Census._measure

    def measure_then_favour_matmul(self, choice, row, is_chosen):
        seconds = 1e-3 if choice.name == "matmul:batched" else 4e-3
        monkeypatch.setattr(timing, "steady", lambda *_: Timing(seconds, 0.0))
        return measure(self, choice, row, is_chosen)

    monkeypatch.setattr(candidates.Census, "_measure", measure_then_favour_matmul)
    pin = {"direction": "grad_input", "algorithm": {"grad_input": "aten"}}
    advice = torchconv.explain(torch.randn(2, 8, 4, 4), "8x8x1x1", **pin).advice[0]
    assert advice.text == (
        "With algorithm={'grad_input': 'matmul:batched'} it takes 1.00 ms, 4.0 times as fast."
    )
