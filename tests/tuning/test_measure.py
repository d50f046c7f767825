from unittest import mock

import pytest
import torch

from torchconv.backends.protocol import Plan
from torchconv.problem import Inputs
from torchconv.tuning import measure
from torchconv.tuning.survey import Choice


@pytest.mark.parametrize(
    ("quantized", "quickest_us", "winner"),
    [(False, 16, "gpu"), (True, 16, "host"), (True, 12, "gpu")],
)
def test_host_time_counts_for_more_in_8_bits(monkeypatch, quantized, quickest_us, winner):
    timings = {"gpu": (quickest_us * 1e-6, 18e-6), "host": (17.5e-6, 8e-6)}
    choices = [Choice(name, name, "nhwc", Plan(name, None), False, "float32") for name in timings]
    monkeypatch.setattr(measure, "time_plan", lambda plan, *_: measure.Timing(*timings[plan.run]))
    survey = mock.MagicMock(problem=mock.Mock(quantized=quantized))
    assert measure.rank(survey, choices, Inputs(torch.ones(1), torch.ones(1)))[0].name == winner
