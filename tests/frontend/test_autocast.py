"""A parameter is cast once per autocast block, and its copy never goes stale."""

import contextlib
import copy
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchconv
from torchconv import tuning
from torchconv.tuning import memo

pytestmark = pytest.mark.usefixtures("both_paths")


@pytest.fixture
def operands(device):
    torchconv.set_options(search="heuristic")
    x = torch.randint(-2, 3, (2, 8, 6, 6), device=device).float().requires_grad_()
    return x, torch.randint(-2, 3, (8, 8, 3, 3), device=device).float().requires_grad_()


def autocast(tensor, dtype=torch.bfloat16, **settings):
    return torch.autocast(tensor.device.type, dtype, **settings)


@contextlib.contextmanager
def saved_weights():
    """Yields a list that gains the storage of each filter that is saved for backward."""
    storages = []

    def pack(tensor):
        if tensor.shape[:2] == (8, 8):
            storages.append(tensor.untyped_storage())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield storages


@pytest.mark.parametrize("cache_enabled", [True, False])
def test_calls_in_a_block_share_one_copy(operands, cache_enabled):
    x, w = operands
    for _ in range(2):  # Each path has copies of its own.
        with autocast(x, cache_enabled=cache_enabled), saved_weights() as saved:
            first, second = torchconv.conv2d(x, w), torchconv.conv2d(x, w)
    assert (saved[0].data_ptr() == saved[1].data_ptr()) == cache_enabled
    ours = torch.autograd.grad((first + second).sum(), w)
    torch.testing.assert_close(ours, torch.autograd.grad(2 * F.conv2d(x, w).sum(), w))


def test_the_copy_goes_with_the_block(operands):
    x, w = operands
    with autocast(x):
        with saved_weights() as saved:
            result = torchconv.conv2d(x, w)
        copy = weakref.ref(saved.pop())
        result.sum().backward()
        assert copy() is not None
    assert copy() is None


def test_a_changed_weight_is_seen(operands):
    x, w = operands
    with autocast(x):
        before = torchconv.conv2d(x, w)
        w.detach().mul_(2)
        assert torch.equal(torchconv.conv2d(x, w), 2 * before)
    w.data.mul_(2)
    with autocast(x):
        assert torch.equal(torchconv.conv2d(x, w), 4 * before)
        w.data = w.data / 4
        assert torch.equal(torchconv.conv2d(x, w), before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_made_without_gradients_is_not_trained_through(operands, mode):
    x, w = operands
    w.grad = None
    with autocast(x):
        with mode():
            torchconv.conv2d(x, w)
        torchconv.conv2d(x, w).sum().backward()
    assert torch.equal(w.grad, torch.autograd.grad(F.conv2d(x, w).sum(), w)[0])


def test_an_inner_block_may_change_the_dtype(operands):
    x, w = operands
    with autocast(x):
        outer = torchconv.conv2d(x, w)
        with autocast(x, torch.float16):
            inner = torchconv.conv2d(x, w)
    assert (outer.dtype, inner.dtype) == (torch.bfloat16, torch.float16)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointing(operands, use_reentrant):
    x, w = operands
    w.grad = None
    with autocast(x):
        result = torchconv.conv2d(x, w)
        result = result + checkpoint(torchconv.conv2d, x, w, use_reentrant=use_reentrant)
    result.sum().backward()
    torch.testing.assert_close(w.grad, torch.autograd.grad(2 * F.conv2d(x, w).sum(), w)[0])


def test_a_parameter_made_in_inference_mode(operands):
    x, w = operands
    with torch.inference_mode():
        made = torch.nn.Parameter(w.clone())
    with autocast(x), torch.no_grad():
        assert torch.equal(torchconv.conv2d(x, made), torchconv.conv2d(x, w))


LAYERS = {
    "plain": lambda: nn.Conv2d(8, 8, 3, padding=1),
    "pointwise": lambda: nn.Conv2d(8, 8, 1, bias=False),
    "depthwise": lambda: nn.Conv2d(8, 8, 3, groups=8, bias=False),
    "transposed": lambda: nn.ConvTranspose2d(8, 4, 2, stride=2),
    "uneven": lambda: nn.Conv2d(8, 8, 2, padding="same"),
}


def layers(name, device, layout=torch.contiguous_format):
    """PyTorch's and ours, with the same small integers."""
    theirs = LAYERS[name]().to(device, memory_format=layout)
    for parameter in theirs.parameters():
        parameter.data.copy_(torch.randint(-1, 2, parameter.shape))
    return theirs, torchconv.convert(copy.deepcopy(theirs))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_as_pytorchs_does(operands, name, layout):
    x = operands[0]

    def gradients(layer):
        with autocast(x):
            result = layer(x)
        return result, *torch.autograd.grad(result.sum(), [x, *layer.parameters()])

    theirs, ours = layers(name, x.device, layout)
    for _ in range(2):  # cold, then warm
        with torchconv.record() as calls:
            torch.testing.assert_close(
                gradients(ours), gradients(theirs), rtol=0, atol=0, check_stride=name != "pointwise"
            )
        assert [call.direction for call in calls] == ["forward", "grad_input", "grad_weight"]


def test_a_layer_is_one_node_and_its_calls_share_one_copy(operands):
    x, layer = operands[0], layers("pointwise", operands[0].device)[1]
    for _ in range(2):
        with autocast(x), saved_weights() as saved:
            first, _ = layer(x), layer(x)
    assert first.grad_fn.next_functions[1][0].variable is layer.weight
    assert saved[0].data_ptr() == saved[1].data_ptr()


def test_a_gradient_penalty_reaches_the_weight_as_it_was_in_the_forward_pass(operands):
    x = operands[0]

    def gradient(layer):
        with autocast(x):
            result = layer(x)
        with torch.no_grad():
            layer.weight.mul_(3)
        (slope,) = torch.autograd.grad(result.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), layer.weight)

    theirs, ours = layers("pointwise", x.device)
    with torchconv.record() as calls:
        torch.testing.assert_close(gradient(ours), gradient(theirs))
    assert [call.direction for call in calls] == ["forward", "grad_input", "grad_weight"]


def test_a_warm_backward_sees_saved_tensors_change_their_strides(operands):
    x, (theirs, ours) = operands[0], layers("plain", operands[0].device)

    def gradients(layer, unpack):
        with autocast(x), torch.autograd.graph.saved_tensors_hooks(lambda t: t, unpack):
            result = layer(x)
        with mock.patch.object(tuning, "start", wraps=tuning.start) as start:
            found = torch.autograd.grad(result.sum(), [x, layer.weight])
        return found, start.call_count

    def transposed(tensor):
        return tensor.mT.contiguous().mT

    memo.clear_all()
    for unpack, searches in ((torch.clone, 2), *[(torch.clone, 0)] * 3, (transposed, 2)):
        found, count = gradients(ours, unpack)
        torch.testing.assert_close(found, gradients(theirs, unpack)[0], rtol=0, atol=0)
        assert count == searches
