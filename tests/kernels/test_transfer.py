import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.kernels import offline
from tests.reference import ACTIVATIONS, in_layout
from torchconv import activations
from torchconv.errors import Refusal
from torchconv.problem import EIGHT_BIT, LAYOUTS, Activation, Operand

SHAPES = [(2, 3, 5, 7), (3, 72, 9, 8), (1, 5, 17011), (2, 17001, 2), (70, 1, 6), (33, 10, 1, 1)]


def transfer(source, layout, dtype, bias=None, residual=None, activation=None):
    from torchconv.kernels.copy import transfer

    wanted = Operand.packed(source.shape, layout, dtype)
    operands = [None if t is None else Operand.of(t) for t in (bias, residual)]
    run = transfer.prepare(
        source.device, Operand.of(source), wanted, *operands, activations.parse(activation)
    )
    target = wanted.empty(source.device).fill_(float("nan"))
    run(source, bias, residual, target)
    return target


@pytest.mark.parametrize("target_layout", LAYOUTS)
@pytest.mark.parametrize("source_layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_casts_moves_and_adds_exactly(kernel_device, shape, source_layout, target_layout):
    source = in_layout(torch.randn(shape, device=kernel_device).half(), source_layout)
    bias = torch.randn(shape[1], device=kernel_device)
    residual = in_layout(torch.randn(shape, device=kernel_device), target_layout)
    result = transfer(source, target_layout, torch.float32, bias, residual)
    assert torch.equal(result, source + bias.view(-1, *[1] * (len(shape) - 2)) + residual)
    assert torch.equal(transfer(source, target_layout, torch.float16), source)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, nn.GELU("tanh"), nn.LeakyReLU(0.3)], ids=str)
def test_activations_match_pytorch_and_keep_nan(kernel_device, activation):
    source = torch.linspace(-9, 9, 300, device=kernel_device).view(2, 3, 50)
    source[0, 0, 0] = float("nan")
    expected = ACTIVATIONS.get(activation, activation)(source)
    result = transfer(source, "nchw", torch.float32, activation=activation)
    torch.testing.assert_close(result, expected, equal_nan=True, atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("channels", [(5, 5), (5, 16), (16, 5)], ids=["move", "pad", "crop"])
@pytest.mark.parametrize("dtype", EIGHT_BIT, ids=str)
def test_8_bit_values_arrive_unchanged(kernel_device, dtype, channels):
    from torchconv.kernels.copy import channels as resize
    from torchconv.kernels.copy import transfer

    have, want = channels
    every_value = torch.arange(3 * have * 63, device=kernel_device).view(3, have, 7, 9).byte()
    source = every_value.view(dtype).float().nan_to_num().to(dtype)
    wanted = Operand.packed((3, want, 7, 9), "nhwc", dtype)
    target = wanted.empty(kernel_device).fill_(1)
    prepare = transfer.prepare if have == want else resize.prepare
    prepare(kernel_device, Operand.of(source), wanted, None, None, Activation())(
        source, None, None, target
    )
    assert torch.equal(target.float(), F.pad(source.float(), (0, 0, 0, 0, 0, want - have)))


def test_refuses_what_its_indexes_cannot_reach(kernel_device):
    from torchconv.kernels.copy import transfer

    huge = Operand.packed((2, 2**15, 2**15), "nchw", torch.float16)
    with pytest.raises(Refusal, match="32 bits"):
        transfer.prepare(kernel_device, huge, huge, None, None, Activation())


def compile_transfers():
    from torchconv.kernels.copy import channels, transfer

    source = Operand.packed((8, 64, 56, 56), "nhwc", torch.bfloat16)
    bias = Operand.packed((64,), "nchw", torch.float32)
    with offline.collecting() as found:
        for layout in LAYOUTS:
            target = Operand.packed(source.shape, layout, torch.float32)
            transfer.prepare(offline.GPU, source, target, bias, target, Activation("gelu"))
    offline.compile_all(found)
    for dtype, capabilities in zip(EIGHT_BIT, ((80, 90), (89, 90)), strict=True):
        source = Operand.packed((8, 35, 56, 56), "nchw", dtype)
        with offline.collecting() as found:
            for kernel, count in ((transfer, 35), (channels, 48)):
                target = Operand.packed((8, count, 56, 56), "nhwc", dtype)
                kernel.prepare(offline.GPU, source, target, None, None, Activation())
        offline.compile_all(found, capabilities)


def test_compiles_for_ampere_and_hopper():
    offline.in_fresh_process(compile_transfers)
