import contextlib
from unittest import mock

import torch
from torch import nn

import torchconv
from tests.model.checks import with_statistics
from torchconv import quantized
from torchconv.model.quantization import steps
from torchconv.quantized.ops import QuantizedSite

INT8, FLOAT8 = torch.int8, torch.float8_e4m3fn
# Of a whole small model. A layer rounds two operands, to about 1% each in int8 and 2.6% in float8.
BOUNDS = {INT8: 0.03, FLOAT8: 0.1}


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.a, self.a_norm = nn.Conv2d(inputs, 16, 1, bias=False), nn.BatchNorm2d(16)
        self.b, self.b_norm = nn.Conv2d(16, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.b_norm(self.b(self.a_norm(self.a(x)).relu()))
        y += self.skip(x)
        return y.relu()


class Net(nn.Sequential):
    """A ResNet in small. Its layers are 0, 4.a, 4.b, 6.a, 6.b and 6.skip."""

    def __init__(self):
        stem = nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        super().__init__(*stem, Block(16, 16, 1), nn.MaxPool2d(2), Block(16, 32, 2))
        with_statistics(self)


def images(size=34, device="cpu", dtype=torch.float32):
    return torch.randn(4, 3, size, size).to(device, dtype)


def error(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    return ((found.double() - wanted.double()).norm() / wanted.double().norm()).item()


def reasons(model):
    """By the names of the layers that are not in 8 bits."""
    kept = [layer for layer in quantized.decisions(model) if layer.dtype.itemsize > 1]
    return {layer.name: layer.reason for layer in kept}


@contextlib.contextmanager
def traffic():
    """Yields a list that gains "input[+residual]>result" in bits for each 8-bit convolution, and
    "quantize" or "pool" with the bits that it reads for each pass between them."""
    found, run, round_ = [], QuantizedSite.run, steps._round

    def bits(*tensors):
        return "+".join(str(8 * t.itemsize) for t in tensors if t is not None)

    def watch_conv(site, inputs):
        result = run(site, inputs)
        found.append(f"{bits(inputs.source, inputs.residual)}>{bits(result)}")
        return result

    def watch_round(input, scale, dtype, rank, window):
        found.append(f"{'pool' if window else 'quantize'} {bits(input)}")
        return round_(input, scale, dtype, rank, window)

    with (
        torchconv.record(),  # It keeps every call in Python.
        mock.patch.object(QuantizedSite, "run", watch_conv),
        mock.patch.object(steps, "_round", watch_round),
    ):
        yield found
