"""A warm call runs no Python, and whatever would change Python's decision ends that."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchconv
from tests.backends import conformance
from tests.reference import ACTIVATIONS, Case
from tests.runtime import frames
from tests.test_memory import room_for
from torchconv.backends import depthwise, thin
from torchconv.problem import DIRECTIONS
from torchconv.runtime import native
from torchconv.tuning import memo


@pytest.fixture(autouse=True)
def loaded():
    assert native.load(), native.binary.why_not()
    torchconv.set_options(search="heuristic")


def integers(*shape, device):
    return torch.randint(-2, 3, shape, device=device).float().requires_grad_()


@pytest.fixture
def tensors(device):
    return [integers(*shape, device=device) for shape in ((2, 8, 6, 6), (8, 8, 3, 3), (8,))]


def with_gradients(function, tensors):
    result = function(*tensors)
    return result, *torch.autograd.grad(result, tensors, torch.ones_like(result))


def warm(function, tensors):
    for _ in range(3):
        with_gradients(function, tensors)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("activation", [None, "relu", "silu"])
def test_a_training_step_runs_only_the_users_function(tensors, activation, autocast):
    def step(conv):
        with torch.autocast(tensors[0].device.type, torch.bfloat16, enabled=autocast):
            result = conv(*tensors)
        return result, *torch.autograd.grad(result, tensors, torch.ones_like(result))

    def ours(x, w, b):
        return torchconv.conv2d(x, w, b, padding=[1, 1], activation=activation, layout="nhwc")

    cold = step(ours)
    found, names = frames.when_warm(lambda: step(ours))
    assert names == ["conv2d"]
    assert_same(found, cold)
    if activation != "silu":
        assert_same(found, step(lambda *t: ACTIVATIONS[activation](F.conv2d(*t, padding=1))))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_module_in_inference(device, mode):
    layer, x = nn.ConvTranspose1d(4, 6, 3, stride=2).to(device), integers(2, 4, 9, device=device)
    ours = torchconv.convert(copy.deepcopy(layer))
    with mode():
        found, names = frames.when_warm(lambda: ours(x))
        torch.testing.assert_close(found, layer(x), atol=1e-2, rtol=0)
    assert names == ["forward", "_convolve"]


def test_the_operator_in_a_compiled_graph(tensors):
    compiled = torch.compile(lambda *t: torchconv.conv2d(*t).relu(), backend="aot_eager")
    with_gradients(compiled, tensors)  # PyTorch watches a graph's first call.
    found, names = frames.when_warm(lambda: with_gradients(compiled, tensors))
    assert not names
    assert_same(found, with_gradients(lambda *t: F.conv2d(*t).relu(), tensors))


@pytest.mark.gpu
def test_a_quantized_call():
    x, w = (torch.randint(-3, 4, (n, 32, s, s), device="cuda") for n, s in ((2, 8), (32, 3)))
    operands, scale = (x.to(torch.int8), w.to(torch.int8)), torch.ones(1, device="cuda")
    eager = lambda: torchconv.quantized.conv(*operands, scale=scale)  # noqa: E731
    for call in (eager, torch.compile(eager, backend="aot_eager")):
        call()
        found, names = frames.when_warm(call)
        assert "run" not in names
        assert_same(found, F.conv2d(x.double(), w.double()).float())


def test_values_that_python_checks_are_checked_at_every_call():
    x, w = torch.ones(1, 4, 5, 5, dtype=torch.int8), torch.ones(4, 4, 3, 3, dtype=torch.int8)
    scale = torch.ones(1)
    frames.when_warm(lambda: torchconv.quantized.conv(x, w, scale=scale))
    with pytest.raises(ValueError, match="scale holds -1"):
        torchconv.quantized.conv(x, w, scale=-scale)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        (thin, Case((2, 1, 4, 3, 8), (24, 1, 3, 2, 3), (2, 1, 1), (1, 0, 1))),
        (depthwise, Case((3, 4, 24), (4, 1, 4), padding=3, groups=4)),
    ],
)
def test_our_kernels_are_replayed(kernel_device, poisoned, backend, case, direction):
    tensors, first = case.tensors(kernel_device, torch.float16, "nchw"), lambda names: names[:1]
    assert conformance.check(
        backend, case, direction, "float16", tensors, (), first, True, layout="nchw"
    )


CHANGES = {
    "strides": lambda x, w, b: (x.mT, w, b),
    "offset": lambda x, w, b: (torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape), w, b),
    "negation": lambda x, w, b: (x._neg_view(), w, b),
    "dtype": lambda *t: [u.double() for u in t],
    "batch": lambda x, w, b: (x[:1], w, b),
    "no bias": lambda x, w, b: (x, w),
}


@pytest.mark.parametrize("change", CHANGES)
def test_other_tensors_are_not_mistaken_for_the_known_ones(tensors, change):
    warm(torchconv.conv2d, tensors)
    changed = CHANGES[change](*tensors)
    for _ in range(3):
        assert_same(with_gradients(torchconv.conv2d, changed), with_gradients(F.conv2d, changed))


def test_a_tensor_that_was_given_twice(device):
    x, other, w = (integers(*s, device=device) for s in ((2, 4, 5, 5), (2, 4, 5, 5), (4, 4, 1, 1)))
    warm(lambda x, w: torchconv.conv2d(x, w, residual=x), (x, w))
    ours = with_gradients(lambda x, w, r: torchconv.conv2d(x, w, residual=r), (x, w, other))
    assert_same(ours, with_gradients(lambda x, w, r: F.conv2d(x, w) + r, (x, w, other)))


def test_options_and_flags_are_read_at_every_call(tensors):
    warm(torchconv.conv2d, tensors)
    with torchconv.options(layout="nhwc"):
        assert torchconv.conv2d(*tensors).stride(1) == 1
    for flags in ({"deterministic": True, "allow_tf32": True}, {"allow_tf32": False}):
        with torch.backends.cudnn.flags(enabled=True, **flags), frames.ours() as names:
            torchconv.conv2d(*tensors)
        assert "choose" in names
    torchconv.set_options(layout="nhwc")
    assert torchconv.conv2d(*tensors).stride(1) == 1


def test_a_bad_option_that_equals_a_known_one_is_refused():
    x, w = torch.ones(1, 1, 4, 4), torch.ones(1, 1, 3, 3)
    frames.when_warm(lambda: torchconv.conv2d(x, w, workspace_limit=1))
    with pytest.raises(ValueError, match="workspace_limit"):
        torchconv.conv2d(x, w, workspace_limit=True)


def test_whoever_watches_sees_a_warm_call(tensors):
    x, w, b = tensors
    warm(torchconv.conv2d, tensors)
    with torchconv.record() as calls:
        result = torchconv.conv2d(*tensors)
    result.sum().backward()
    assert [call.direction for call in calls] == list(DIRECTIONS)
    with FlopCounterMode(display=False) as counter:
        torchconv.conv2d(*tensors)
    assert counter.get_total_flops() == 2 * result.numel() * w[0].numel()
    assert "torchconv" in str(torch.jit.trace(lambda *t: torchconv.conv2d(*t), (x, w, b)).graph)
    with forward_ad.dual_level():
        dual = torchconv.conv2d(forward_ad.make_dual(x, x), w, b)
        assert_same(forward_ad.unpack_dual(dual).tangent, F.conv2d(x, w))
    assert_same(*(func.grad(lambda x: c(x, w, b).sum())(x) for c in (torchconv.conv2d, F.conv2d)))  # noqa: B023


def test_a_node_outlives_what_was_learned(tensors):
    warm(torchconv.conv2d, tensors)
    result = torchconv.conv2d(*tensors)
    memo.clear_all()
    found = torch.autograd.grad(result, tensors, torch.ones_like(result))
    assert_same(found, with_gradients(F.conv2d, tensors)[1:])


def penalty(conv):
    def function(x, w):
        with torch.autocast(x.device.type, torch.bfloat16):
            result = conv(x, w, padding=1)
        return torch.autograd.grad(result.float().sum(), x, create_graph=True)[0] * x

    return function


def hooked(conv):
    def function(x, w):
        with torch.autograd.graph.save_on_cpu():
            return conv(x, w)

    return function


USES = {
    "double backward": penalty,
    "saved-tensor hooks": hooked,
    "checkpoint": lambda c: lambda *t: checkpoint(c, *t, use_reentrant=False),
    "result changed in place": lambda c: lambda *t: c(*t).mul_(2),
}


@pytest.mark.parametrize("use", USES)
def test_autograd(tensors, path, use):
    expected = with_gradients(USES[use](F.conv2d), tensors[:2])
    for _ in range(4):
        assert_same(with_gradients(USES[use](torchconv.conv2d), tensors[:2]), expected)


def test_autograds_own_errors(tensors, path):
    x, w, _ = tensors
    warm(torchconv.conv2d, (x, w))
    result = torchconv.conv2d(x, w).sum()
    result.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        result.backward()
    result = torchconv.conv2d(x, w).sum()
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        result.backward()


def test_no_gradient_in_gives_none_out(tensors, path):
    class Stop(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    for _ in range(4):
        Stop.apply(torchconv.conv2d(*tensors)).sum().backward()
        assert [tensor.grad for tensor in tensors] == [None] * 3


def test_inference_mode_wins_over_grad_mode(tensors, path):
    with torch.inference_mode(), torch.enable_grad():
        for _ in range(4):
            assert_same(torchconv.conv2d(*tensors), F.conv2d(*tensors))


def test_a_spent_graph_lets_a_parameter_be_swapped(tensors, path):
    for _ in range(4):
        with torch.autocast(tensors[0].device.type):
            loss = torchconv.conv2d(*tensors).sum()
        loss.backward()
    zeros = torch.zeros_like(tensors[1], requires_grad=True)
    torch.utils.swap_tensors(tensors[1], zeros)
    assert not tensors[1].any()


def test_a_replay_follows_the_precision_of_matrix_products():
    x, w = torch.randn(2, 512, 4, 4), torch.randn(8, 512, 1, 1)
    call = lambda: torchconv.conv2d(x, w, algorithm="matmul:batched")  # noqa: E731
    frames.when_warm(call)
    products = torch.backends.mkldnn.matmul
    before, products.fp32_precision = products.fp32_precision, "bf16"
    try:
        replayed = call()
        memo.clear_all()
        assert_same(replayed, call())
    finally:
        products.fp32_precision = before


def test_only_the_gradients_asked_for_are_computed(tensors):
    warm(torchconv.conv2d, tensors)
    result = torchconv.conv2d(*tensors).sum()
    with torch.autograd.set_multithreading_enabled(False), torchconv.record() as calls:
        torch.autograd.grad(result, tensors[0])
    assert [call.direction for call in calls] == ["grad_input"]


def test_compiled_autograd_traces_the_node(tensors):
    warm(torchconv.conv2d, tensors)
    result = torchconv.conv2d(*tensors).sum()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(compiler):
        result.backward()
    assert_same([t.grad for t in tensors], list(with_gradients(F.conv2d, tensors)[1:]))


def test_threads_with_options_of_their_own(tensors, path):
    expected, start = with_gradients(F.conv2d, tensors), threading.Barrier(4)

    def work(layout):
        start.wait()
        with torchconv.options(layout=layout):
            for count in range(40):
                if count % 13 == 12:
                    native.forget()
                found = with_gradients(torchconv.conv2d, tensors)
                assert_same(found, expected)
                assert (found[0].stride(1) == 1) == (layout == "nhwc")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, ["nchw", "nhwc"] * 2))


@pytest.mark.gpu
@pytest.mark.parametrize("groups", [1, 8])
@pytest.mark.parametrize("rehearsals", [1, 3])
def test_a_cuda_graph(path, groups, rehearsals):
    tensors = [integers(*s, device="cuda") for s in ((2, 8, 6, 6), (8, 8 // groups, 3, 3), (8,))]
    ours, theirs = (lambda *t, c=c: c(*t, groups=groups) for c in (torchconv.conv2d, F.conv2d))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(rehearsals):
            with_gradients(ours, tensors)
    with torch.cuda.graph(graph, stream=stream):
        found = with_gradients(ours, tensors)
    memo.clear_all()
    tensors[0].detach().neg_()
    graph.replay()
    assert_same(found, with_gradients(theirs, [t.detach().requires_grad_() for t in tensors]))


@pytest.mark.gpu
def test_running_out_of_memory(path):
    x, w = (integers(*s, device="cuda").detach() for s in ((64, 32, 128, 128), (32, 32, 3, 3)))
    expected = [torchconv.conv2d(x, w) for _ in range(3)][-1]
    with room_for(expected.nbytes // 2), pytest.raises(torch.OutOfMemoryError):
        # The first few may fit in the gaps of memory that is reserved already.
        [torchconv.conv2d(x, w) for _ in range(100)]
    assert torch.equal(torchconv.conv2d(x, w), expected)
