"""torch.func, forward mode, checkpointing and dispatch modes, each against PyTorch's result."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchconv
from tests.reference import Case

PLAIN = Case((2, 4, 6, 5), (6, 2, 3, 2), stride=(2, 1), padding=1, groups=2)
TRANSPOSED = Case((2, 4, 4), (4, 3, 3), stride=2, padding=1, groups=2, output_padding=1)
both_kinds = pytest.mark.parametrize("case", [PLAIN, TRANSPOSED], ids=["plain", "transposed"])


@pytest.fixture(autouse=True)
def untimed():
    """These tests are about what surrounds a plan. On a GPU the limit keeps `aten` out."""
    torchconv.set_options(search="heuristic", workspace_limit="1GiB")


def layer(case, library, activation, *tensors):
    return case.run(library, "forward", tensors, ["bias", "residual", activation])


def compare(transform, case, activation, *tensors):
    """On the Python path, and then warm. Returns the directions of the passes that ran."""
    ours = partial(layer, case, torchconv, activation)
    expected = transform(partial(layer, case, F, activation))(*tensors)
    with torchconv.record() as calls:
        torch.testing.assert_close(transform(ours)(*tensors), expected)
    assert calls
    for _ in range(3):
        torch.testing.assert_close(transform(ours)(*tensors), expected)
    return sorted(call.direction for call in calls)


def loss(function):
    return lambda *tensors: function(*tensors).sin().sum()


def stacked(tensors, dims):
    return [
        t if dim is None else torch.stack([t, torch.randn_like(t), -2 * t], dim)
        for t, dim in zip(tensors, dims, strict=True)
    ]


@both_kinds
def test_vmap_is_one_pass_whatever_is_mapped(device, case):
    tensors = case.tensors(device, torch.float64)
    for dims in itertools.product((0, 2, None), (1, None), (1, None), (-1, None)):
        if dims != (None,) * 4:
            mapped = partial(torch.vmap, in_dims=dims)
            assert compare(mapped, case, "relu", *stacked(tensors, dims)) == ["forward"]


@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)])
@both_kinds
def test_vmap_of_gradients_is_one_pass_each(device, case, dims):
    x, w, b, r = case.tensors(device, torch.float64)

    def pulled_back(function):
        def gradients(x, w, grad):
            return func.vjp(lambda x, w: function(x, w, b, r), x, w)[1](grad)

        return torch.vmap(gradients, dims)

    passes = compare(pulled_back, case, None, *stacked((x, w, r), dims))
    assert passes == ["forward", "grad_input", "grad_weight"]


def forward_mode(function):
    def tangent(*tensors):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(t, t.cos()) for t in tensors]
            return forward_ad.unpack_dual(function(*duals)).tangent

    return tangent


def backward_through(outer):
    def transform(function):
        def gradients(*tensors):
            leaves = [t.detach().requires_grad_() for t in tensors]
            return torch.autograd.grad(outer(function, leaves).sin().sum(), leaves)

        return gradients

    return transform


def penalty(function, leaves):
    (grad,) = torch.autograd.grad(loss(function)(*leaves), leaves[0], create_graph=True)
    return grad.square()


def batched_gradients(function):
    def gradients(x, w, b, r):
        leaves = [t.detach().requires_grad_() for t in (x, w)]
        grads = torch.stack([r, r.cos()])
        return torch.autograd.grad(function(*leaves, b, r), leaves, grads, is_grads_batched=True)

    return gradients


def keeping_passes():
    return create_selective_checkpoint_contexts([torch.ops.torchconv.run_pass.default])


ALL = (0, 1, 2, 3)
TRANSFORMS = {
    "grad": lambda f: func.grad(loss(f), ALL),
    "grad_of_grad": lambda f: func.grad(loss(func.grad(loss(f))), ALL),
    "grad_of_vmap": lambda f: func.grad(loss(lambda *t: torch.vmap(f)(*(u[None] for u in t))), ALL),
    "per_sample": lambda f: torch.vmap(func.grad(loss(f), (1, 2)), (0, None, None, 0)),
    "jvp": lambda f: lambda *t: func.jvp(f, t, tuple(u.cos() for u in t)),
    "jacrev": lambda f: func.jacrev(f, 1),
    "jacfwd_of_bias": lambda f: func.jacfwd(f, 2),
    "jacfwd_of_residual": lambda f: func.jacfwd(f, 3),
    "jacfwd_of_jacfwd": lambda f: func.jacfwd(func.jacfwd(loss(f), 0), 1),
    "hessian": lambda f: func.hessian(loss(f), 1),
    "functionalize": func.functionalize,
    "functionalize_grad": lambda f: func.functionalize(func.grad(loss(f), ALL)),
    "forward_mode": forward_mode,
    "batched_gradients": batched_gradients,
    "gradient_penalty": backward_through(penalty),
    "lazy_zero_gradient": backward_through(lambda f, t: f(*t).sgn()),
    "checkpoint": backward_through(lambda f, t: checkpoint(f, *t, use_reentrant=False)),
    "selective_checkpoint": backward_through(
        lambda f, t: checkpoint(f, *t, use_reentrant=False, context_fn=keeping_passes).clone()
    ),
    "inference_mode": torch.inference_mode(),
}


@pytest.mark.parametrize("activation", [None, "leaky_relu", "gelu"])
@pytest.mark.parametrize("transform", TRANSFORMS)
@both_kinds
def test_matches_pytorch(device, case, transform, activation):
    compare(TRANSFORMS[transform], case, activation, *case.tensors(device, torch.float64))


@pytest.mark.parametrize(
    ("transform", "backend"),
    [(name, "aot_eager") for name in ("grad", "per_sample", "jvp", "forward_mode")]
    + [("forward_mode", "eager")],
)
def test_transforms_compile_into_one_graph(device, transform, backend):
    def compiled(function):
        torch.compiler.reset()
        return torch.compile(TRANSFORMS[transform](function), backend=backend, fullgraph=True)

    x, w, b, r = PLAIN.tensors(device, torch.float64)
    with torchconv.record() as calls:
        ours = compiled(
            lambda x, w, b, r: torchconv.conv2d(
                x, w, b, (2, 1), 1, groups=2, residual=r, activation="gelu"
            )
        )(x, w, b, r)
    assert len(calls) == (2 if transform == "per_sample" else 3)
    torch.testing.assert_close(
        ours, TRANSFORMS[transform](partial(layer, PLAIN, F, "gelu"))(x, w, b, r)
    )


def test_compiled_autograd_follows_an_eager_forward(device):
    x, w, *_ = (t.requires_grad_() for t in PLAIN.tensors(device, torch.float64))
    torch.compiler.reset()
    with torchconv.record() as calls:
        total = PLAIN.convolve(torchconv, x, w).sin().sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
            total.backward()
    assert len(calls) == 3
    expected = torch.autograd.grad(PLAIN.convolve(F, x, w).sin().sum(), (x, w))
    torch.testing.assert_close((x.grad, w.grad), expected)


def test_a_weight_that_intercepts_pytorchs_function():
    layer, x = torchconv.Conv2d(4, 4, 3), torch.randn(2, 4, 6, 6)
    torchconv.set_options(workspace_limit=None)
    call_for_per_sample_grads(layer)(x).sum().backward()
    expected = torch.vmap(func.grad(lambda w, x: F.conv2d(x, w).sum()), (None, 0))(layer.weight, x)
    torch.testing.assert_close(layer.weight.grad_sample, expected)


def test_a_plan_is_checked_inside_batched_gradients():
    x, w = torch.randn(2, 8, 4, 4, requires_grad=True), torch.randn(8, 8, 1, 1)
    with torchconv.record() as calls:
        ours = torchconv.conv2d(x, w, layout="nhwc", algorithm={"grad_input": "matmul:flat"})
    grads = torch.randn(3, *ours.shape)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, x, grads, is_grads_batched=True) for y in (ours, F.conv2d(x, w)))
    )
    assert calls[-1].backend == "matmul"


def test_a_lazy_zero_is_not_taken_for_memory(device):
    x, w, b, _ = PLAIN.tensors(device)
    PLAIN.convolve(torchconv, x, w, b)
    zeros = torch._efficientzerotensor(x.shape, device=device)
    torch.testing.assert_close(
        PLAIN.convolve(torchconv, zeros, w, b), PLAIN.convolve(F, 0 * x, w, b)
    )


def test_reentrant_checkpointing(device):
    ours, theirs = (
        [t.detach().clone().requires_grad_() for t in tensors]
        for tensors in [PLAIN.tensors(device, torch.float64)] * 2
    )
    with torchconv.record() as calls:
        result = checkpoint(partial(layer, PLAIN, torchconv, "silu"), *ours, use_reentrant=True)
    result.sum().backward()
    layer(PLAIN, F, "silu", *theirs).sum().backward()
    assert calls
    torch.testing.assert_close([t.grad for t in ours], [t.grad for t in theirs])


def test_a_checkpoint_recomputes_with_the_options_of_its_context(device):
    def contexts():
        return torchconv.options(layout="nhwc"), torchconv.options(layout="nhwc")

    def block(x, w):
        result = PLAIN.convolve(torchconv, x, w)
        seen.append(result.is_contiguous(memory_format=torch.channels_last))
        return result.sin()

    x, w, *_ = (t.requires_grad_() for t in PLAIN.tensors(device, torch.float64))
    seen = []
    checkpoint(block, x, w, use_reentrant=False, context_fn=contexts).sum().backward()
    assert seen == [True, True]


def flops(function, mode=torch.enable_grad):
    with mode(), FlopCounterMode(display=False) as counter:
        result = function()
        if result.requires_grad:
            result.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "case", [Case((2, 4, 6, 5), (6, 4, 3, 2), 2), Case((2, 4, 4), (4, 3, 3), 2, output_padding=1)]
)
def test_flop_counter(device, case, mode, monkeypatch):
    # The first counter of a process is open before torchconv learns of it.
    registry = torch.utils.flop_counter.flop_registry
    monkeypatch.delitem(registry, torch.ops.torchconv.run_pass, raising=False)
    x, w, b, _ = (t.requires_grad_() for t in case.tensors(device))
    theirs = flops(partial(case.convolve, F, x, w, b), mode)
    with torchconv.record() as calls:
        assert flops(partial(case.convolve, torchconv, x, w, b), mode) == theirs > 0
    assert calls


def test_each_pass_of_a_grouped_convolution_counts_the_same():
    x, w, *_ = (t.requires_grad_() for t in PLAIN.tensors("cpu"))
    forward = flops(partial(PLAIN.convolve, F, x, w), torch.no_grad)
    assert flops(partial(PLAIN.convolve, torchconv, x, w)) == 3 * forward
