"""cuBLAS drops the last terms of some split sums, and cuDNN and PyTorch can reach those kernels."""

from functools import partial

import pytest
import torch

import torchconv
from tests.reference import Case, relative_error
from torchconv.backends import aten, matmul
from torchconv.tuning import measure, survey

pytestmark = pytest.mark.gpu

# On an H100 with cuBLAS 13.1, its first suggestions are wrong for sums of these lengths.
BATCHES_AND_WIDTHS = [(22, 2048), (29, 3152), (19, 2224), (33, 2608), (33, 3056), (27, 3088)]


def errors(inputs, outputs, dtype, **options):
    for batch, width in BATCHES_AND_WIDTHS:
        case = Case((batch, inputs, 2, width // 2), (outputs, inputs, 1, 1))
        tensors = [t.sign() for t in case.tensors("cuda", dtype, "nhwc")]
        run = partial(case.run, torchconv, "grad_weight", tensors)
        yield relative_error(run(**options), case.exact("grad_weight", tensors))


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 1e-3), (torch.bfloat16, 5e-3)])
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 16), (96, 24)])
@pytest.mark.parametrize(
    "options",
    [{}, {"deterministic": True}, {"algorithm": {"grad_weight": "matmul:flat"}}],
    ids=["default", "deterministic", "cublas"],
)
def test_a_weight_gradient_has_all_its_terms_at_every_size(options, inputs, outputs, dtype, bound):
    assert max(errors(inputs, outputs, dtype, **options)) < bound


@pytest.mark.parametrize("options", [{}, {"deterministic": True}], ids=["interim", "predicted"])
def test_so_has_one_that_is_not_timed(options, in_background):
    assert max(errors(32, 16, torch.float16, **options)) < 1e-3


def test_pytorchs_own_call_is_passed_over_where_it_drops_terms(monkeypatch):
    monkeypatch.setattr(survey, "BACKENDS", [aten, matmul])
    monkeypatch.setattr(measure, "rank", lambda _, choices, __: choices)
    with torchconv.record() as calls:
        assert max(errors(32, 16, torch.float16)) < 1e-3
    assert calls[1].algorithm == "aten"
