import pytest
import torch

import torchconv
from torchconv.backends.protocol import Effort
from torchconv.errors import Refusal, WrongResultWarning

X, W = torch.randn(2, 4, 9, 9), torch.randn(8, 4, 3, 3)


def refuse_where(backend, condition):
    offer = backend.candidates

    def candidates(problem, policy, effort):
        if condition(policy):
            raise Refusal("it is fussy")
        return offer(problem, policy, effort)

    backend.candidates = candidates


def last_line(**options):
    with pytest.raises(torchconv.UnsupportedError, match="fake: it is fussy") as raised:
        torchconv.conv2d(X, W, **options)
    return str(raised.value).splitlines()[-1]


def test_names_only_a_change_that_works(backend):
    refuse_where(backend, lambda policy: policy.deterministic)
    line = last_line(layout="nchw", deterministic=True)
    assert line == "It runs with any one of these changes: deterministic=False."


def test_names_changes_that_work_only_together(backend):
    refuse_where(backend, lambda policy: policy.deterministic or policy.layout)
    line = last_line(layout="nchw", deterministic=True)
    assert line == "It runs with all of these changes: layout='auto', deterministic=False."


def test_a_change_that_gives_a_wrong_result_is_not_named(backend):
    backend.offered.clear()
    backend.add("wrong", Effort.HEURISTIC, 1e-6, lambda y: -y)
    refuse_where(backend, lambda policy: policy.deterministic)
    with pytest.warns(WrongResultWarning):
        assert last_line(deterministic=True) == "No change of options makes it run."
