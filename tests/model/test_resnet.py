import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision

import torchconv
from tests.reference import relative_error

pytestmark = pytest.mark.usefixtures("no_tf32")


def resnet50(device):
    """Fresh residual branches are damped, or rounding alone would swamp the gradients."""
    model = torchvision.models.resnet50(num_classes=10)
    for name, parameter in model.named_parameters():
        if name.endswith("bn3.weight"):
            torch.nn.init.constant_(parameter, 0.1)
    return model.to(device)


def batch(device):
    count, size = (16, 128) if device.type == "cuda" else (4, 64)
    return torch.randn(count, 3, size, size, device=device), torch.arange(count, device=device) % 10


def output_and_gradient(model, images, labels):
    output = model(images)
    gradients = torch.autograd.grad(F.cross_entropy(output, labels), list(model.parameters()))
    return output.detach(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_gives_the_originals_outputs_and_gradients(device, compiled):
    original = resnet50(device)
    converted = torchconv.convert(copy.deepcopy(original))
    if compiled:
        # Inductor's C++ for this model takes minutes on a small CPU, and none of it is ours.
        backend = "inductor" if device.type == "cuda" else "aot_eager"
        converted = torch.compile(converted, fullgraph=True, backend=backend)
    images, labels = batch(device)
    with torchconv.record() as calls:
        output, gradient = output_and_gradient(converted, images, labels)
    # The first layer's input needs no gradient.
    assert len(calls) == 3 * 53 - 1
    assert any(call.backend == "cudnn" for call in calls) == (device.type == "cuda")

    exact = output_and_gradient(copy.deepcopy(original).double(), images.double(), labels)
    assert relative_error(output, exact[0]) < 1e-5
    # A value within rounding of zero can fall on either side of a ReLU, in any float32 run.
    _, theirs = output_and_gradient(original, images, labels)
    assert relative_error(gradient, exact[1]) < max(2 * relative_error(theirs, exact[1]), 5e-3)


@pytest.mark.parametrize("mixed", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_loss_falls_as_the_originals_does(device, mixed):
    original = resnet50(device)
    # On a GPU, the limit keeps `aten` out.
    options = {"workspace_limit": "1GiB", "layout": "nhwc" if mixed else "auto"}
    converted = torchconv.convert(copy.deepcopy(original), **options)
    images, labels = batch(device)

    def losses(model):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.002, momentum=0.9)
        for _ in range(20 if device.type == "cuda" else 6):
            with torch.autocast(device.type, torch.bfloat16, enabled=mixed):
                loss = F.cross_entropy(model(images), labels)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            yield loss.item()

    ours, theirs = list(losses(converted)), list(losses(original))
    assert ours[-1] < ours[0] / 2
    assert ours == pytest.approx(theirs, abs=0.05)
