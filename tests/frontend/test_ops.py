import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint

import torchconv
from tests.reference import Case
from torchconv.problem import DIRECTIONS, LAYOUTS, Geometry
from torchconv.runtime.passes import Pass

pytestmark = pytest.mark.usefixtures("no_tf32")

PLAIN = Case((2, 4, 6, 5), (4, 2, 3, 2), stride=(2, 1), padding=1, groups=2)
TRANSPOSED = Case((2, 2, 4), (2, 3, 3), stride=2, padding=1, output_padding=1)


@pytest.mark.parametrize("activation", ["leaky_relu", "silu"])
@pytest.mark.parametrize("case", [PLAIN, TRANSPOSED], ids=["plain", "transposed"])
def test_derivatives_match_finite_differences(device, path, case, activation):
    def function(*tensors):
        epilogue = ["bias", "residual", activation]
        return case.run(torchconv, "forward", tensors, epilogue, deterministic=True)

    tensors = [t.requires_grad_() for t in case.tensors(device, torch.float64)]
    assert gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize(
    ("index", "passes"), [(0, ["grad_input"]), (1, ["grad_weight"]), (2, []), (3, [])]
)
@pytest.mark.parametrize("case", [PLAIN, TRANSPOSED], ids=["plain", "transposed"])
def test_computes_only_the_gradients_needed(device, case, index, passes):
    tensors = case.tensors(device)
    tensors[index].requires_grad_()
    with torchconv.record() as calls:
        case.run(torchconv, "forward", tensors, ["bias", "residual"]).sum().backward()
    assert [call.direction for call in calls] == ["forward", *passes]


def test_asking_for_one_gradient_skips_the_other(device):
    x, w, *_ = (t.requires_grad_() for t in PLAIN.tensors(device))
    with torchconv.record() as calls:
        torch.autograd.grad(PLAIN.convolve(torchconv, x, w).sum(), x)
    assert [call.direction for call in calls] == ["forward", "grad_input"]


def test_a_frozen_layer_does_not_keep_its_input(device, both_paths):
    x, w, *_ = PLAIN.tensors(device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        PLAIN.convolve(torchconv, x.requires_grad_(), w)
    assert saved == [w.shape]


@pytest.mark.parametrize("weight_layout", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_weights_gradient_has_its_strides(device, both_paths, layout, weight_layout):
    tensors = PLAIN.tensors(device, layout=weight_layout)
    grad = PLAIN.run(torchconv, "grad_weight", tensors, layout=layout)
    assert grad.stride() == tensors[1].stride()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_result_can_be_changed_in_place(device, both_paths, layout):
    x, w, *_ = (t.requires_grad_() for t in TRANSPOSED.tensors(device))
    ours = TRANSPOSED.convolve(torchconv, x, w, layout=layout).relu_()
    theirs = TRANSPOSED.convolve(F, x, w).relu_()
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (ours, theirs)))


def test_per_sample_gradients(device):
    x, w, b, _ = PLAIN.tensors(device)

    def per_sample(library):
        def loss(w, sample):
            return PLAIN.convolve(library, sample, w, b).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(w, x)

    torch.testing.assert_close(per_sample(torchconv), per_sample(F), atol=1e-3, rtol=1e-4)


def test_checkpointing_recomputes_with_a_modules_options(device):
    layer = torchconv.Conv2d(4, 4, 3, layout="nhwc", activation="relu", device=device)
    with torchconv.record() as calls:
        x = torch.randn(2, 4, 6, 6, device=device)
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    assert {call.layout for call in calls} == {"nhwc"}


def pass_and_operands(device, direction, layout):
    geometry = Geometry((2, 4, 6, 5), (6, 4, 3, 1), (2, 1), (1, 0), (1, 1), 1)
    *shapes, result = geometry.shapes(direction).values()
    steps = (geometry.stride, geometry.padding, geometry.dilation)
    spec = Pass(direction, False, result, layout, *steps, 1, "none", 0.0, "")
    return spec, [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_opcheck_of_a_pass(device, direction, layout):
    spec, operands = pass_and_operands(device, direction, layout)
    torch.library.opcheck(torch.ops.torchconv.run_pass.default, (*operands, None, None, *spec))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_opcheck_of_a_convolution(device, layout, activation):
    tensors = [t.requires_grad_() for t in PLAIN.tensors(device, layout=layout)]
    arguments = ((2, 1), (1, 1), (1, 1), 2, None, activation, 0.0, "")
    torch.library.opcheck(torch.ops.torchconv.convolution.default, (*tensors, *arguments))


def test_the_operator_refuses_tensors_that_do_not_fit(device):
    spec, operands = pass_and_operands(device, "forward", "nchw")
    with pytest.raises(RuntimeError, match="do not fit"):
        torch.ops.torchconv.run_pass(
            *operands, None, None, *spec._replace(result_shape=(1, 1, 1, 1))
        )
