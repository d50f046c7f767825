"""Published architectures give the same results with us. `--sweep` runs all, and not a sample."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import torchconv
from tests.model.capture.nets import graphs
from tests.model.checks import Operators, assert_same
from tests.model.sweep import weights
from tests.model.sweep.architectures import ARCHITECTURES, SAMPLE

TOLERANCE = 1e-4  # as a share of a tensor's largest value

pytestmark = pytest.mark.usefixtures("with_norms")


def pytest_generate_tests(metafunc):
    if "name" in metafunc.fixturenames:
        metafunc.parametrize("name", ARCHITECTURES if metafunc.config.option.sweep else SAMPLE)


def plain(output):
    """In lists and dicts, with the libraries' own classes spelled out."""
    if isinstance(output, (list, tuple)):
        return [type(output), *map(plain, output)]
    if isinstance(output, dict):
        return [type(output), {key: plain(value) for key, value in output.items()}]
    if hasattr(output, "__dict__") and not isinstance(output, torch.Tensor):
        return [type(output), plain(vars(output))]
    return output


def floats(output):
    return [x for x in tree_leaves(output) if torch.is_tensor(x) and x.is_floating_point()]


def run(model, use, shape, seed):
    """The input, which a model may change or differentiate, and the output."""
    torch.manual_seed(seed)
    x = torch.randn(shape).requires_grad_(torch.is_grad_enabled())
    return x, plain(use.call(model, x))


def build(name):
    make, uses = ARCHITECTURES[name]
    model = make().eval()
    weights.randomise(model)
    weights.balance(model, lambda: [run(model, use, use.shape, 0) for use in uses])
    return model, uses


@torch.no_grad()
def layer_calls(model, use, kind):
    """Each call of a layer of that kind, with its result."""
    calls = []
    layers = [layer for layer in model.modules() if isinstance(layer, kind)]
    hooks = [layer.register_forward_hook(lambda m, _, y: calls.append((m, y))) for layer in layers]
    run(model, use, use.shape, 1)
    for hook in hooks:
        hook.remove()
    return calls


def test_the_sweep_is_broad():
    libraries = Counter(name.partition("_")[0] for name in ARCHITECTURES)
    assert len(libraries) == 5 and min(libraries.values()) >= 12 and libraries.total() >= 100
    assert {name.partition("_")[0] for name in SAMPLE} == set(libraries)


@torch.no_grad()
def test_fuse(name):
    model, uses = build(name)
    fused = torchconv.fuse(model)
    for use in uses:
        shapes = use.shape, use.shape, use.other, use.other
        expected = [run(model, use, shape, seed) for seed, shape in enumerate(shapes, 1)]
        # An error in the first layers can show only if the input reaches the output.
        pairs = zip(floats(expected[0][1]), floats(expected[1][1]), strict=True)
        assert any((a - b).abs().max() > 100 * TOLERANCE * a.abs().max() for a, b in pairs)

        # All are compared at the end, as a later call must leave an earlier result alone.
        found = [run(fused, use, shape, seed) for seed, shape in enumerate(shapes, 1)]
        with torchconv.record() as calls:
            found.append(run(fused, use, use.shape, 1))
        for index, (ours, theirs) in enumerate(zip(found, [*expected, expected[0]], strict=True)):
            print(f"Call {index} with an input of {tuple(theirs[0].shape)}")
            assert_same(ours, theirs, TOLERANCE)
        with Operators() as ran:
            run(fused, use, use.shape, 1)
        assert calls and "convolution" not in ran.names
    # Each of Magvit's convolutions keeps its last frames in an attribute.
    captured = any(graphs(module) for module in fused.modules() if "_captures" in vars(module))
    assert captured != (name == "diffusers_magvit")
    assert "its graph raised" not in repr(fused)


def step(model, use, seed):
    """The output, and the gradients of the input and of the parameters."""
    model.zero_grad()
    x, output = run(model, use, use.shape, seed)
    ends = [y for y in floats(output) if y.requires_grad]
    torch.autograd.backward(ends, [torch.randn(y.shape) for y in ends])
    tensors = [("input", x), *model.named_parameters()]
    return output, {name: tensor.grad for name, tensor in tensors if tensor.grad is not None}


def contiguous(output):
    return tree_map_only(torch.Tensor, torch.Tensor.contiguous, output)


def wrong_gradients(found, expected):
    assert found.keys() == expected.keys()
    # Some are nothing but rounding, such as that of a bias before a norm.
    floor = 1e-3 * max(grad.norm() for grad in expected.values())
    errors = {n: (found[n] - grad).norm() / (grad.norm() + floor) for n, grad in expected.items()}
    return {name: error.item() for name, error in errors.items() if not error < 10 * TOLERANCE}


def test_convert(name):
    model, uses = build(name)
    for use in uses:
        for norm, y in layer_calls(model, use, nn.modules.batchnorm._BatchNorm):
            # The statistics of fewer values would magnify rounding.
            norm.train(y[:, 0].numel() >= 256)
    converted = torchconv.convert(copy.deepcopy(model), layout="nhwc")
    for use in uses:
        # Rounding may put a value on the other side of a ReLU's kink, but not with every input.
        for seed in range(1, 6):
            expected, gradients = step(model, use, seed)
            with torchconv.record() as calls:
                output, found = step(converted, use, seed)
            assert_same(contiguous(output), contiguous(expected), TOLERANCE)
            if not (wrong := wrong_gradients(found, gradients)):
                break
        assert not wrong
        assert {call.direction for call in calls} == {"forward", "grad_input", "grad_weight"}
