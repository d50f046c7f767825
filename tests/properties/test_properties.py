"""A quick share of the property test. `python -m tests.properties` runs it at scale."""

import itertools
from dataclasses import replace

import pytest
import torch

from tests.properties import check, draws
from torchconv.backends import aten
from torchconv.backends.protocol import Plan


@pytest.mark.parametrize("block", range(6))
def test_every_candidate_matches_the_reference(device, block):
    tally = check.Tally()
    for number in range(block * draws.BLOCK + 1, (block + 1) * draws.BLOCK, 2):
        tally.add(check.check(draws.draw(1, number), device, compiles=False))
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.executions["cudnn" if device.type == "cuda" else "aten"]


@pytest.mark.parametrize("kind", ["depthwise", "thin", "grouped"])
def test_our_kernels_match_the_reference(kernel_device, kind):
    """One small float16 draw each, as the interpreter is slow and unreliable in bfloat16."""
    for draw in (draws.draw(1, number) for number in itertools.count(1, 2)):
        if draw.dtype == torch.float16 and draw.geometry.flops < 3e5 and not draw.large:
            names = (name for name in check.offered(draw, kernel_device) if name.startswith(kind))
            if name := next(names, None):
                break
    tally = check.check(draw, kernel_device, only=name)
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.executions[kind]


def test_a_mismatch_is_reported_with_its_reproduction(monkeypatch):
    build = aten._build

    def build_off_by_one(*arguments):
        def run(*operands):
            result = build(*arguments).run(*operands)
            result[(-1,) * result.dim()] += 1
            return result

        return Plan(run, None)

    monkeypatch.setattr(aten, "_build", build_off_by_one)
    draw = replace(draws.draw(7, 3), large=False)
    (line,) = check.check(draw, torch.device("cpu"), only="aten").failures
    assert line.startswith("python -m tests.properties --seed 7 --draw 3 --only aten  #")


def test_the_sanitizers_sample_launches_every_kernel():
    pytest.importorskip("triton")
    from tests.properties import sample

    assert "torchconv.kernels.transfer._transpose" in sample.every_kernel()
    assert not sample.sample(0)[1]
