"""Each kind of test data shows a fault that random signs hide."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.offline import problem_on_gpu
from torchconv.backends import aten
from torchconv.backends.protocol import Plan
from torchconv.errors import BehindPytorch, Refusal, WrongResultWarning
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, Geometry, Inputs, Outputs
from torchconv.tuning import float_data, verify
from torchconv.tuning.survey import Choice

DENSE = Geometry((2, 64, 12, 12), (16, 64, 3, 3), (1, 1), (0, 0), (1, 1), 1)
SMALL = Geometry((2, 6, 12, 12), (8, 3, 3, 3), (1, 2), (1, 1), (1, 1), 2)
POINTWISE = Geometry((8, 2, 1024), (4, 2, 1), (1,), (0,), (1,), 1)
LONG_SUM = Geometry((64, 2, 4096), (4, 2, 1), (1,), (0,), (1,), 1)


def pose(geometry, dtype, direction="forward"):
    problem = problem_on_gpu(geometry, direction, dtype, "nchw")
    return replace(problem, device=torch.device("cpu"))


def judge(check, problem, convolve, **options):
    policy = Policy.resolve(options, problem, TorchFlags.read())
    plan = Plan(lambda inputs: Outputs(convolve(*inputs.factors).to(problem.result.dtype)), 0)
    return check(problem, policy, Choice("fake", "fake:plan", "nchw", plan, False, "any"))


def exactly(x, w):
    return F.conv2d(x.double(), w.double())


def truncating_sums(x, w):
    """As tensor cores do, it drops the low bits of each product that it adds to a larger sum."""
    products = F.unfold(x.double(), 3)[:, None] * w.double().flatten(1)[..., None]
    return ((products * 2**17).trunc() / 2**17).sum(2).view(DENSE.output)


def rounding_partial_sums(x, w):
    """The middle row of the filter goes through memory in float16."""
    middle = torch.zeros_like(w)
    middle[:, :, 1] = w[:, :, 1]
    return exactly(x, middle).half() + exactly(x, w - middle)


def saturating(x, w):
    return exactly(x.clamp(-50, 50), w)


@pytest.mark.filterwarnings("ignore::torchconv.errors.WrongResultWarning")
@pytest.mark.parametrize(
    ("convolve", "cause"),
    [
        (truncating_sums, "one sign"),
        (rounding_partial_sums, "a large mean"),
        (saturating, "outliers"),
    ],
)
def test_a_fault_that_random_signs_hide(convolve, cause):
    problem = pose(DENSE, torch.float16)
    judge(verify.spot_check, problem, convolve)
    with pytest.raises(Refusal, match=cause):
        judge(verify.check, problem, convolve)


@pytest.mark.parametrize("storage", ["packed", "expanded", "scalar", "misaligned"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("geometry", [SMALL, POINTWISE], ids=["3x3", "1x1"])
def test_an_exact_plan_passes(geometry, direction, dtype, storage):
    problem = pose(geometry, dtype, direction)
    given, other = problem.factors
    steps = given.strides
    changes = {
        "expanded": {"strides": (0, *steps[1:])},
        "scalar": {"strides": (0,) * len(steps)},
        "misaligned": {"addressable": False},
    }
    given = replace(given, **changes.get(storage, {}))
    problem = problem.with_inputs(Inputs.of(direction, given, other))
    in_float64 = aten.own_call(pose(geometry, torch.float64, direction)).run

    def convolve(first, second):
        assert (first.stride(), first.dtype) == (given.strides, dtype)
        assert (first.data_ptr() % 16 == 0) == given.addressable
        return in_float64(Inputs.of(direction, first.double().contiguous(), second.double())).result

    judge(verify.check, problem, convolve)


def weight_gradient(dropped, grad, input):
    grad, input = (t.double().transpose(0, 1).flatten(1) for t in (grad, input))
    kept = grad.shape[1] - dropped
    return (grad[:, :kept] @ input[:, :kept].T)[..., None]


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_spot_check_sees_16_terms_dropped_from_262_144(dtype, expanded):
    problem = pose(LONG_SUM, dtype, "grad_weight")
    if expanded:
        problem = replace(problem, grad=replace(problem.grad, strides=(0, 0, 0)))
    judge(verify.spot_check, problem, partial(weight_gradient, 0))
    with pytest.raises((Refusal, WrongResultWarning), match="relative error"):
        judge(verify.spot_check, problem, partial(weight_gradient, 16))


def test_a_plan_is_held_to_pytorchs_own_error_where_that_is_the_smaller(monkeypatch):
    geometry = replace(POINTWISE, input=(32, 2, 1024), weight=(32, 2, 1))
    problem, exact = pose(geometry, torch.float32, "grad_weight"), partial(weight_gradient, 0)

    def off_by(share):
        return lambda grad, input: (exact(grad, input) * (1 + share)).float()

    stock = Plan(lambda inputs: Outputs(off_by(2e-6)(*inputs.factors)), 0)
    monkeypatch.setattr(aten, "stock", lambda *_: stock)
    judge(verify.check, problem, off_by(3.5e-6))
    with pytest.raises(BehindPytorch, match=r"is 4.5e-06, and PyTorch's is 2.0e-06"):
        judge(verify.check, problem, off_by(4.5e-6))
    # PyTorch's error can differ from run to run, so it has no say in a reproducible choice.
    judge(verify.check, problem, off_by(4.5e-6), deterministic=True)


@pytest.mark.parametrize("kind", float_data.Kind)
def test_data_for_a_narrower_precision_needs_no_rounding(kind):
    for tensor in float_data.operands(pose(DENSE, torch.float32), torch.bfloat16, kind, 0)[:2]:
        assert tensor.dtype == torch.float32 and torch.equal(tensor.bfloat16().float(), tensor)
