import pytest
import torch
import torch.nn.functional as F

import torchconv
from tests.reference import Case
from torchconv.problem import DIRECTIONS

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_tf32")]

DENSE = Case((2, 16, 9, 9), (16, 16, 3, 3))
POINTWISE = Case((2, 16, 8, 8), (16, 16, 1, 1))
DEPTHWISE = Case((2, 16, 9, 9), (16, 1, 3, 3), groups=16)


def capture_and_replay(case, directions=DIRECTIONS, between=lambda run: None, **options):
    tensors, epilogue = case.tensors("cuda"), ["bias", "relu"]

    def run():
        return [case.run(torchconv, d, tensors, epilogue, **options) for d in directions]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torchconv.record() as calls:
        results = run()
    between(run)
    for tensor in tensors:
        tensor.normal_()
    graph.replay()
    exact = [case.exact(direction, tensors, epilogue).float() for direction in directions]
    torch.testing.assert_close(results, exact, atol=1e-4, rtol=1e-4)
    return calls


def test_a_tuned_problem_is_captured_with_its_plan():
    with torchconv.record() as warm:
        DENSE.run(torchconv, "forward", DENSE.tensors("cuda"), ["bias", "relu"])
    assert capture_and_replay(DENSE, ["forward"]) == warm


@pytest.mark.parametrize("case", [DENSE, DEPTHWISE], ids=["dense", "depthwise"])
def test_a_new_problem(case):
    assert {call.direction for call in capture_and_replay(case)} == set(DIRECTIONS)


def test_a_graph_outlives_the_search_that_follows_it():
    assert capture_and_replay(DENSE, ["forward"], between=lambda run: run())


def first_cudnn_call():
    return capture_and_replay(DENSE, precision="float32")[0].backend


def first_cublas_call():
    pinned = {"algorithm": "matmul:flat", "layout": "nhwc", "precision": "float32"}
    return capture_and_replay(POINTWISE, ["forward"], **pinned)[0].backend


@pytest.mark.parametrize(
    ("function", "backend"), [(first_cudnn_call, "cudnn"), (first_cublas_call, "matmul")]
)
def test_the_first_convolution_of_a_process(in_fresh_processes, function, backend):
    assert in_fresh_processes(function) == [backend]


def test_reduce_overhead():
    def block(library, x, w):
        return library.conv2d(library.conv2d(x, w), w)

    torch.compiler.reset()
    compiled = torch.compile(block, mode="reduce-overhead", fullgraph=True)
    launched = []
    for _ in range(4):
        leaves = [t.requires_grad_() for t in DENSE.tensors("cuda")[:2]]
        torch.compiler.cudagraph_mark_step_begin()
        with torchconv.record() as calls:
            ours = compiled(torchconv, *leaves)
            ours = ours.detach().clone(), torch.autograd.grad(ours.sum(), leaves)
        theirs = block(F, *leaves)
        theirs = theirs.detach(), torch.autograd.grad(theirs.sum(), leaves)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-4)
        launched.append(len(calls))
    # A replay runs no Python.
    assert (launched[0], launched[-1]) == (6, 0)
