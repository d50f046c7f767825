"""Subclasses of torch.nn's convolutions, with the same parameters and `state_dict`.

Each takes its base class's arguments, and as keywords an `activation` and any of the options.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchconv import activations, config
from torchconv.arguments import Sizes
from torchconv.dispatch import convolve
from torchconv.problem import Activation


class _Configured(nn.modules.conv._ConvNd):
    # Pickled models hold these, so they are plain values that later releases must still read.
    # The class-level defaults let `convert` change a layer's class and nothing else.
    _activation: tuple[str, float] = ("none", 0.0)
    _options: str = ""  # in force
    _own_options: str = ""  # from the constructor, which win over `convert`'s

    def __init__(
        self,
        *args: Any,
        device: Any = None,
        activation: str | nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        # Named, since nn.utils.skip_init looks for it in the signature.
        if device is not None:
            kwargs["device"] = device
        options = {
            name: kwargs.pop(name) for name in config.Options.__annotations__ if name in kwargs
        }
        super().__init__(*args, **kwargs)
        name, slope = activations.parse(activation)
        self._activation = (name, slope)
        self._options = self._own_options = config.encode(options)

    def _convolve(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        padding: Sizes | str,
        output_padding: Sizes | None,
    ) -> Tensor:
        rank = len(self.kernel_size)
        spelled = (rank, self.stride, padding, self.dilation, self.groups, output_padding)
        activation = Activation(*self._activation)
        return convolve(input, weight, bias, None, spelled, activation, self._options)

    def extra_repr(self) -> str:
        name, slope = self._activation
        settings = {} if name == "none" else {"activation": f"{name}({slope})" if slope else name}
        settings |= config.decode(self._options)
        return super().extra_repr() + "".join(f", {k}={v!r}" for k, v in settings.items())


class _Conv(_Configured):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode == "zeros":
            return self._convolve(input, weight, bias, self.padding, None)
        padded = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
        return self._convolve(padded, weight, bias, 0, None)


class _ConvTranspose(_Configured, nn.modules.conv._ConvTransposeNd):
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode={self.padding_mode!r}: only 'zeros' can be transposed")
        geometry = (self.stride, self.padding, self.kernel_size, len(self.kernel_size))
        output_padding = self._output_padding(input, output_size, *geometry, self.dilation)
        return self._convolve(input, self.weight, self.bias, self.padding, tuple(output_padding))


class Conv1d(_Conv, nn.Conv1d):
    """`nn.Conv1d` with an optional `activation` and torchconv's options."""


class Conv2d(_Conv, nn.Conv2d):
    """`nn.Conv2d` with an optional `activation` and torchconv's options."""


class Conv3d(_Conv, nn.Conv3d):
    """`nn.Conv3d` with an optional `activation` and torchconv's options."""


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`nn.ConvTranspose1d` with an optional `activation` and torchconv's options."""


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with an optional `activation` and torchconv's options."""


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`nn.ConvTranspose3d` with an optional `activation` and torchconv's options."""
