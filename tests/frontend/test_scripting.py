import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchconv

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit", "ignore:Using padding='same'")

LAYERS = {
    "options": lambda: torchconv.Conv2d(4, 4, 3, activation=nn.LeakyReLU(0.1), layout="nhwc"),
    "converted": lambda: torchconv.convert(nn.Conv2d(4, 4, 2, padding="same", bias=False)),
    "reflect": lambda: torchconv.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: torchconv.ConvTranspose2d(4, 4, 3, 2, output_padding=1),
}


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_module_is_scripted_saved_and_trained(layer, how):
    layer, x, file = LAYERS[layer](), torch.randn(2, 4, 7, 7), io.BytesIO()
    torch.jit.save(torch.jit.script(layer) if how == "script" else torch.jit.trace(layer, x), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))
    x, expected = torch.randn(3, 4, 8, 9), []
    for module in (layer, scripted):
        with torchconv.record() as calls:
            result = module(x)
            expected.append((result, torch.autograd.grad(result.sum(), module.weight)))
        assert [call.direction for call in calls] == ["forward", "grad_weight"]
    torch.testing.assert_close(*expected, check_stride=True)


def test_output_size():
    layer, x = LAYERS["transposed"](), torch.randn(2, 4, 4, 4)
    torch.testing.assert_close(torch.jit.script(layer)(x, [10, 9]), layer(x, [10, 9]))


def functions(x, w):
    y = torchconv.conv2d(x, w, padding="same")
    y = torchconv.conv2d(y, w, None, 1, (1, 1), residual=x, activation="relu", layout="nhwc")
    return torchconv.conv_transpose2d(y, w, stride=2, output_padding=[1, 0])


def test_functions():
    x, w = torch.randn(2, 4, 7, 7).double(), torch.randn(4, 4, 3, 3).double()
    with torchconv.record() as calls:
        result = torch.jit.script(functions)(x, w)
    y = (F.conv2d(F.conv2d(x, w, padding=1), w, padding=1) + x).relu()
    torch.testing.assert_close(result, F.conv_transpose2d(y, w, stride=2, output_padding=(1, 0)))
    assert [call.layout for call in calls] == ["nchw", "nhwc", "nhwc"]
