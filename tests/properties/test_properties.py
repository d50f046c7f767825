"""A quick share of the property test. `python -m tests.properties` runs it at scale."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.properties import check, draws
from torchconv.backends import aten
from torchconv.backends.protocol import Plan
from torchconv.problem import Outputs


@pytest.mark.parametrize("block", range(6))
def test_every_candidate_matches_the_reference(device, block):
    tally = check.Tally()
    for number in range(32 * block + 1, 32 * (block + 1), 4):
        tally.add(check.check(draws.draw(1, number), device, compiles=False))
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.executions["cudnn" if device.type == "cuda" else "aten"]


@pytest.mark.parametrize("kind", ["depthwise", "thin", "grouped"])
def test_our_kernels_match_the_reference(kernel_device, kind):
    """One small float16 draw each, as the interpreter is slow and unreliable in bfloat16."""
    for draw in (draws.draw(1, number) for number in itertools.count(1, 4)):
        if draw.dtype == torch.float16 and draw.geometry.flops < 3e5 and not draw.large:
            names = (name for name in check.offered(draw, kernel_device) if name.startswith(kind))
            if name := next(names, None):
                break
    tally = check.check(draw, kernel_device, only=name)
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.executions[kind]


@pytest.mark.parametrize("block", range(3))
def test_a_layer_is_right_as_its_sizes_change(device, block):
    layer = [draws.draw(1, block * draws.BLOCK + place) for place in range(0, 16, 2)]
    assert len({draw.geometry.weight for draw in layer}) == 1
    assert len({draw.geometry.input for draw in layer}) > 4
    tally = check.Tally()
    for draw in layer:
        tally.add(check.check(draw, device, compiles=draw.leads, lead=0, tuned=True))
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.tuned == len(layer)
    assert device.type == "cpu" or 2 * tally.own >= tally.executions.total()


def test_a_mismatch_is_reported_with_its_reproduction(monkeypatch):
    build = aten.own_call

    def build_off_by_one(*arguments):
        def run(inputs):
            result = build(*arguments).run(inputs).result
            result[(-1,) * result.dim()] += 1
            return Outputs(result)

        return Plan(run, None)

    monkeypatch.setattr(aten, "own_call", build_off_by_one)
    draw = replace(draws.draw(7, 5), large=False)
    (line,) = check.check(draw, torch.device("cpu"), only="aten").failures
    assert line.startswith("python -m tests.properties --seed 7 --draw 5 --only aten  #")


def test_the_sanitizers_sample_launches_every_kernel():
    pytest.importorskip("triton")
    from tests.properties import sample

    assert "torchconv.kernels.copy.transfer._transpose" in sample.every_kernel()
    assert not sample.sample(0)[1]
