"""A parameter is cast once per autocast block, and its copy never goes stale."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import torchconv


@pytest.fixture
def operands(device):
    torchconv.set_options(search="heuristic")
    x = torch.randint(-2, 3, (2, 8, 6, 6), device=device).float().requires_grad_()
    return x, torch.randint(-2, 3, (8, 8, 3, 3), device=device).float().requires_grad_()


def autocast(tensor, dtype=torch.bfloat16, **settings):
    return torch.autocast(tensor.device.type, dtype, **settings)


def saved_weight(result):
    return result.grad_fn.saved_tensors[1]


@pytest.mark.parametrize("cache_enabled", [True, False])
def test_calls_in_a_block_share_one_copy(operands, cache_enabled):
    x, w = operands
    with autocast(x, cache_enabled=cache_enabled):
        first, second = torchconv.conv2d(x, w), torchconv.conv2d(x, w)
    assert (saved_weight(first).data_ptr() == saved_weight(second).data_ptr()) == cache_enabled
    ours = torch.autograd.grad((first + second).sum(), w)
    torch.testing.assert_close(ours, torch.autograd.grad(2 * F.conv2d(x, w).sum(), w))


def test_the_copy_goes_with_the_block(operands):
    x, w = operands
    with autocast(x):
        result = torchconv.conv2d(x, w)
        copy = weakref.ref(saved_weight(result).untyped_storage())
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


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_made_without_gradients_is_not_trained_through(operands, mode):
    x, w = operands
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
