import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import torchconv
from benchmarks import large, workloads
from tests.backends import conformance
from tests.reference import Case, in_layout
from torchconv.backends import BACKENDS, rules
from torchconv.backends.protocol import Effort
from torchconv.backends.split import sizing
from torchconv.backends.split.cuts import Cut
from torchconv.errors import Refusal
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import DIRECTIONS, LAYOUTS, Geometry, Operand, Problem

pytestmark = pytest.mark.usefixtures("poisoned")

SPLIT = BACKENDS[-1]
EPILOGUE = ("bias", "residual", "relu")
PLANE = Case((3, 4, 21, 16), (6, 2, 3, 2), stride=(2, 1), padding=(1, 2), groups=2)
CUTS = {
    "n1": PLANE,
    "n2": PLANE,
    "g1": PLANE,
    "h4": PLANE,
    "w5": PLANE,
    "n1_g1_h3_w8": PLANE,
    "g2": Case((1, 5, 8, 8), (10, 1, 3, 3), padding=1, groups=5),
    "w16": Case((1, 8, 90), (8, 8, 5), padding=4, dilation=2),
    "d2_h3": Case((1, 2, 7, 8, 5), (1, 2, 3, 3, 3), padding=1),
    "n1_h2": Case((2, 4, 5, 6), (4, 3, 4, 3), stride=(3, 2), padding=1, output_padding=(2, 0)),
}


def integers(case, device, dtype=torch.float32, layout="nchw"):
    return [t.random_(-2, 3) for t in case.tensors(device, dtype, layout)]


def run(case, direction, tensors, epilogue=(), **options):
    with torchconv.record() as calls:
        result = case.run(torchconv, direction, tensors, epilogue, **options)
    return result, calls[-1]


def problem_of(geometry, direction, dtype, layout="nchw", device="cpu"):
    return Problem.packed(direction, geometry, torch.device(device), layout, dtype)


def policy_of(problem, **changes):
    return replace(Policy.resolve({}, problem, TorchFlags(True, False)), **changes)


@pytest.fixture
def small_is_large(monkeypatch, device):
    monkeypatch.setitem(rules.LARGE_BYTES, device.type, 2**14)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("cut", CUTS)
def test_a_pinned_cut_is_exact(device, cut, direction, layout):
    case, name = CUTS[cut], f"split:{cut}:aten"
    tensors = integers(case, device, layout=layout)
    result, call = run(case, direction, tensors, EPILOGUE, algorithm={direction: name})
    assert (call.backend, call.algorithm) == ("split", name)
    assert torch.equal(result.double(), case.exact(direction, tensors, EPILOGUE))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_halos_are_right_for_every_small_filter(direction):
    settings = itertools.product((1, 2, 3), (1, 2, 3), (0, 1, 5), (1, 2))
    for taps, stride, padding, dilation in settings:
        case = Case((1, 1, 14), (1, 1, taps), stride, padding, dilation)
        tensors, name = integers(case, "cpu"), "split:w3:aten"
        result, call = run(case, direction, tensors, algorithm={direction: name}, layout="nchw")
        assert call.algorithm == name
        assert torch.equal(result.double(), case.exact(direction, tensors)), case


@pytest.mark.parametrize("search", ["heuristic", "quick"])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", [(9, 8, 12, 12), (1, 8, 60, 20)], ids=["batch", "one_sample"])
def test_a_large_problem_is_split_unasked(device, small_is_large, shape, direction, search):
    case = Case(shape, (8, 8, 3, 3), padding=1)
    # Our own kernels, which take larger tensors than cuDNN, have no float64.
    tensors = integers(case, device, torch.float64)
    result, call = run(case, direction, tensors, EPILOGUE, search=search)
    assert call.backend == "split"
    assert (call.algorithm.split(":")[1][0] == "n") == (shape[0] > 1)
    assert torch.equal(result, case.exact(direction, tensors, EPILOGUE))

    pins = {"algorithm": {direction: call.algorithm}, "layout": call.layout}
    again, pinned = run(case, direction, tensors, EPILOGUE, **pins)
    assert pinned.algorithm == call.algorithm
    assert torch.equal(again, result)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", [(7, 32, 12, 12), (1, 32, 50, 20)], ids=["batch", "one_sample"])
def test_each_backend_is_right_on_pieces(monkeypatch, shape, direction, layout):
    monkeypatch.setitem(rules.LARGE_BYTES, "cuda", 60_000)
    case = Case(shape, (32, 32, 1, 3), padding=(0, 1))
    tensors = case.tensors("cuda", torch.float16, layout)

    def likeliest_of_each(problem, policy, _):
        found = list(SPLIT.candidates(problem, policy, Effort.QUICK))
        return {one.name.split(":")[2]: one for one in reversed(found)}.values()

    heads = SimpleNamespace(NAME=SPLIT.NAME, candidates=likeliest_of_each)
    ran = conformance.check(heads, case, direction, "float16", tensors, layout=layout)
    assert any(":cudnn:" in name for name in ran)


@pytest.mark.gpu
def test_a_pinned_algorithm_is_never_split(monkeypatch):
    monkeypatch.setitem(rules.LARGE_BYTES, "cuda", 2**14)
    x, w = torch.randn(9, 8, 12, 12, device="cuda"), torch.randn(8, 8, 3, 3, device="cuda")
    with pytest.raises(torchconv.UnsupportedError, match=r"(?s)2 GiB or more.*algorithm='auto'"):
        torchconv.conv2d(x, w, algorithm="implicit_gemm")


@pytest.mark.gpu
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("batch", [16, 1])
def test_splits_to_keep_casts_within_a_limit(batch, direction):
    case, limit = Case((batch, 64, 2048 // batch, 64), (64, 64, 3, 3), padding=1), 8 << 20
    tensors = integers(case, "cuda")
    options = {"precision": "float16", "workspace_limit": limit}
    if direction == "grad_weight":
        tensors[0] *= torch.rand_like(tensors[0]) < 0.01  # Keeps the sums exact in float16.
    result, ran = run(case, direction, tensors, **options)
    assert (ran.direction, ran.backend) == (direction, "split")
    assert torch.equal(result.double(), case.exact(direction, tensors))

    input, weight, _, grad = tensors
    call = partial(case.convolve, torchconv, input, weight, **options)
    if direction != "forward":
        wanted = (input, weight)[direction == "grad_weight"].requires_grad_()
        output = call()
        call = lambda: torch.autograd.grad(output, wanted, grad)[0]  # noqa: E731
    assert 0 < large.scratch_bytes(call) <= ran.workspace_bytes <= limit


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("batch", [1, 12])
def test_a_plan_allocates_no_more_than_it_reports(monkeypatch, batch, direction, layout):
    geometry = Geometry((batch, 16, 360 // batch, 8), (24, 16, 1, 1), (1, 1), (0, 0), (1, 1), 1)
    problem = problem_of(geometry, direction, torch.float32, layout)
    policy = policy_of(problem, workspace_limit=100_000, layout="nhwc")
    inputs = problem.inputs.map(lambda operand: in_layout(torch.randn(operand.shape), layout))
    found = SPLIT.candidates(problem, policy, Effort.EXHAUSTIVE)
    plan = next(one for one in found if ":matmul:" in one.name).build()

    allocated, empty = [], Operand.empty
    monkeypatch.setattr(Operand, "empty", lambda *a: allocated.append(a[0].nbytes) or empty(*a))
    plan.excerpt.run(inputs)
    assert sum(allocated) - problem.result.nbytes <= plan.workspace_bytes <= 100_000


def test_weight_gradients_are_summed_in_float32(device):
    """In bfloat16, 256 + 1 is 256."""
    case = Case((300, 1, 8), (1, 1, 8))
    tensors = [t.fill_(1) for t in case.tensors(device, torch.bfloat16)]
    result, call = run(case, "grad_weight", tensors, algorithm={"grad_weight": "split:n1:aten"})
    assert call.backend == "split"
    assert result.flatten().tolist() == [300] * 8


def test_takes_sliced_expanded_and_misaligned_operands(device):
    x = torch.randint(-2, 3, (9, 4, 12, 25), device=device).float()[1::2, :, :, 1::2]
    w = torch.ones(1, device=device).expand(4, 2, 3, 3)
    with torchconv.record() as calls:
        result = torchconv.conv2d(x, w, padding=1, groups=2, algorithm="split:n3_g1_h5:aten")
    assert calls[0].backend == "split"
    assert torch.equal(result.cpu(), F.conv2d(x.cpu(), w.cpu(), padding=1, groups=2))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("split:n2", "a cut and another backend's plan"),
        ("split:n2:split:n1:aten", "a cut and another backend's plan"),
        ("split:n0:aten", "a piece's size"),
        ("split:d2:aten", "some of 'nghw'"),
        ("split:n1_h1_w1:aten", "4,096 are allowed"),
        ("split:n2:matmul:nothing", "matmul has no matmul:nothing"),
    ],
)
def test_a_bad_name_is_refused_with_its_fault(name, cause):
    geometry = Geometry((4, 2, 40, 40), (2, 2, 1, 1), (1, 1), (0, 0), (1, 1), 1)
    problem = problem_of(geometry, "forward", torch.float32)
    with pytest.raises(Refusal, match=cause):
        list(SPLIT.candidates(problem, policy_of(problem, algorithm=name), Effort.EXHAUSTIVE))


def test_stays_out_of_an_ordinary_search():
    geometry = Geometry((64, 64, 56, 56), (64, 64, 3, 3), (1, 1), (1, 1), (1, 1), 1)
    problem = problem_of(geometry, "forward", torch.float16, device="cuda")
    for limit in (None, 2**30):
        with pytest.raises(Refusal, match="small enough"):
            list(SPLIT.candidates(problem, policy_of(problem, workspace_limit=limit), Effort.QUICK))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_large_hard_cases_get_few_pieces_and_little_waste(direction, layout):
    for case in workloads.read("hard_cases.json", "hard", kind="large").values():
        geometry, dtype = case.geometry, case.dtype
        problem = problem_of(geometry, direction, dtype, layout)
        cut = sizing.within(problem, dtype, 3 << 29)
        assert sizing.footprint(cut, dtype) <= 3 << 29
        assert cut.count <= 64
        assert cut.count * sizing.footprint(cut, dtype) < 1.1 * sizing.footprint(
            Cut(problem, {}), dtype
        )
        if geometry.input[0] > 1:
            assert sizing.is_in_place(cut)
