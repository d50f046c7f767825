from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.backends import conformance, expected
from tests.kernels import offline
from tests.reference import Case
from torchconv.backends import BACKENDS, cudnn, eight_bit, matmul, rules, thin
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import EIGHT_BIT, Geometry, Operand

pytest.importorskip("triton")

FAMILIES = {backend.NAME: backend for backend in (*BACKENDS, eight_bit)}
STEM = Case((2, 3, 7, 19), (10, 3, 7, 7), stride=2, padding=3)


def built_on_hopper(entry):
    """The kernels of each of our candidates for an entry's problem. None may be refused."""
    family, direction, precision, layout, asked, *shapes = entry.split()
    input, weight, *steps = (tuple(map(int, shape.split("x"))) for shape in shapes)
    large = steps.pop()[0] if family == "split" else rules.LARGE_BYTES["cuda"]
    dtype = getattr(torch, "float32" if precision == "tf32" else precision)
    geometry = Geometry(input, weight, *steps, input[1] // weight[1])
    problem = offline.problem_on_gpu(geometry, direction, dtype, layout)
    if dtype in EIGHT_BIT:
        problem = replace(problem, scale=Operand.packed((1,), "nchw", torch.float32))
    options = {"precision": precision, "layout": asked, "transforms": family == "fft" or "auto"}
    policy = Policy.resolve(options, problem, TorchFlags(tf32=True, deterministic=False))
    found = {}
    with (
        mock.patch.dict(rules.LARGE_BYTES, cuda=large),
        mock.patch.object(cudnn, "candidates", lambda *_: iter(())),
        mock.patch.object(matmul, "candidates", lambda *_: iter(())),
        offline.collecting() as kernels,
    ):
        try:
            offered = list(FAMILIES[family].candidates(problem, policy, Effort.EXHAUSTIVE))
        except Refusal:
            return found
        for candidate in offered:
            if expected.is_ours(candidate.name):
                kernels.clear()
                candidate.build()
                found.setdefault(candidate.name, []).extend(kernels)
    return found


def test_hopper_offers_and_builds_what_is_expected():
    missing = {
        entry: expected.missing(entry, built_on_hopper(entry)) for entry in expected.CANDIDATES
    }
    assert missing
    assert not {entry: names for entry, names in missing.items() if names}


def check_stem(device, candidates):
    backend = SimpleNamespace(NAME=thin.NAME, candidates=candidates)
    tensors = STEM.tensors(device, torch.float16, "nhwc")
    conformance.check(backend, STEM, "grad_input", "float16", tensors, layout="nhwc")


def test_a_missing_candidate_fails(kernel_device):
    with pytest.raises(AssertionError, match=r"thin:broad_strips.* not offered"):
        check_stem(kernel_device, lambda *arguments: [next(thin.candidates(*arguments))])


def test_a_refused_candidate_fails(kernel_device, monkeypatch):
    monkeypatch.setattr(thin, "_build", mock.Mock(side_effect=Refusal("it did not compile")))
    with pytest.raises(AssertionError, match=r"refused.*thin:strips"):
        check_stem(kernel_device, thin.candidates)


def test_a_library_whose_candidates_are_all_refused_fails(device, monkeypatch):
    def refused(*arguments):
        build = mock.Mock(side_effect=Refusal("it is not supported"))
        return [replace(one, build=build) for one in candidates(*arguments)]

    candidates, case = matmul.candidates, Case((2, 16, 4, 4), (8, 16, 1, 1))
    monkeypatch.setattr(matmul, "candidates", refused)
    with pytest.raises(AssertionError, match=r"none of .* ran"):
        conformance.check(matmul, case, "forward", "float32", case.tensors(device))
