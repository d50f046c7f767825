"""Test convolutions, and what PyTorch computes for them."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import torchconv
from torchconv.problem import packed_strides

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "hardswish": F.hardswish,
}


def in_layout(tensor, layout):
    strides = packed_strides(tensor.shape, layout)
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def relative_error(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


def round_to_tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


@dataclass(frozen=True)
class Case:
    input: tuple
    weight: tuple
    stride: int | tuple = 1
    padding: int | tuple = 0
    dilation: int | tuple = 1
    groups: int = 1
    output_padding: int | tuple | None = None  # given for a transposed convolution

    @property
    def transposed(self):
        return self.output_padding is not None

    def convolve(self, library, input, weight, bias=None, **keywords):
        """Calls the function of `library`, which is torchconv or torch.nn.functional."""
        name = f"conv{'_transpose' if self.transposed else ''}{len(self.weight) - 2}d"
        for key in ("stride", "padding", "dilation", "groups", "output_padding"):
            if getattr(self, key) is not None:
                keywords[key] = getattr(self, key)
        return getattr(library, name)(input, weight, bias, **keywords)

    def tensors(self, device, dtype=torch.float32, layout="nchw"):
        """Input, weight, bias, and one in the result's shape. Results spread past relu6's limit."""
        output = self.convolve(
            F, *(torch.zeros(s, device="meta") for s in (self.input, self.weight))
        )
        shapes = (self.input, self.weight, output.shape[1:2], output.shape)
        input, weight, bias, like_output = (torch.randn(shape, device=device) for shape in shapes)
        weight *= 4 / math.sqrt(weight.numel() / len(bias))
        return [in_layout(t.to(dtype), layout) for t in (input, weight, bias, like_output)]

    def run(self, library, direction, tensors, epilogue=(), **options):
        """One pass. `epilogue` holds any of "bias", "residual" and an activation's name."""
        input, weight, bias, like_output = tensors
        if direction != "forward":
            operands = [input.detach(), weight.detach()]
            wanted = operands[direction == "grad_weight"].requires_grad_()
            result = self.convolve(library, *operands, **options)
            return torch.autograd.grad(result, wanted, like_output)[0]
        bias = bias if "bias" in epilogue else None
        residual = like_output if "residual" in epilogue else None
        activation = next((name for name in epilogue if name in ACTIVATIONS), None)
        if library is torchconv:
            options |= {"residual": residual, "activation": activation}
            return self.convolve(library, input, weight, bias, **options)
        result = self.convolve(library, input, weight, bias)
        return ACTIVATIONS[activation](result if residual is None else result + residual)

    def exact(self, direction, tensors, epilogue=()):
        """In float64, and without cuDNN, so that it shares no fault with what it judges."""
        with torch.backends.cudnn.flags(enabled=False):
            return self.run(F, direction, [t.double().contiguous() for t in tensors], epilogue)
