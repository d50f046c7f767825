"""Subclasses of torch.nn's convolutions, with the same parameters and `state_dict`.

Each takes its base class's arguments, and as keywords an `activation` and any of the options.
Unless it is transposed, its `padding` may have `(before, after)` pairs.
"""

# TorchScript reads the classes' annotations, and cannot if they are postponed.
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchconv import activations, config
from torchconv.frontend import arguments, padding_modes, rerouting, scripting
from torchconv.frontend.arguments import Padding, Sizes
from torchconv.frontend.dispatch import routes
from torchconv.problem import Activation, sides


class _Configured(nn.modules.conv._ConvNd):
    # Pickled models hold these, so they are plain values that later releases must still read.
    # The class-level defaults let `convert` change a layer's class and nothing else.
    _activation: tuple[str, float] = ("none", 0.0)
    _options: str = ""  # in force
    _own_options: str = ""  # from the constructor, which win over `convert`'s
    __constants__ = [*nn.modules.conv._ConvNd.__constants__, "_activation", "_options"]  # noqa: RUF012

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
        if arguments.has_pairs(self.padding):
            self._take_pairs()
        name, slope = activations.parse(activation)
        self._activation = (name, slope)
        self._options = self._own_options = config.encode(options)

    def _take_pairs(self) -> None:
        """The base class has taken each for a number."""
        extra = self.output_padding if self.transposed else None
        steps = (self.stride, self.padding, self.dilation, self.groups, extra)
        call = arguments.parse(len(self.kernel_size), *steps, Activation(), "")
        self.padding = call.padding  # type: ignore[assignment]
        self._reversed_padding_repeated_twice = sides(*arguments.ends(self.weight, call))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in rerouting.METHODS:
            rerouting.reroute_if_patched(self)

    def _convolve(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        padding: Padding,
        output_padding: Sizes | None,
    ) -> Tensor:
        rank = len(self.kernel_size)
        spelled = (rank, self.stride, padding, self.dilation, self.groups, output_padding)
        activation = None if self._activation[0] == "none" else Activation(*self._activation)
        route = routes[torch.compiler.is_dynamo_compiling()]
        return route(input, weight, bias, None, spelled, activation, self._options)

    def extra_repr(self) -> str:
        name, slope = self._activation
        settings = {} if name == "none" else {"activation": f"{name}({slope})" if slope else name}
        settings |= config.decode(self._options)
        return super().extra_repr() + "".join(f", {k}={v!r}" for k, v in settings.items())


# TorchScript compiles these methods as far as `is_scripting` lets it, so they keep to its types.
class _Conv(_Configured):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not torch.jit.is_scripting():
            if self.padding_mode == "zeros":
                return self._convolve(input, weight, bias, self.padding, None)
            amounts = self._reversed_padding_repeated_twice
            input = padding_modes.pad(input, amounts, self.padding_mode, self._options)
            return self._convolve(input, weight, bias, 0, None)
        else:
            rest = (self.dilation, self.groups, None, *self._activation, self._options)
            if self.padding_mode != "zeros":
                input = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
                return scripting.layer(input, weight, bias, self.stride, [0], *rest)
            return scripting.layer(input, weight, bias, self.stride, self.padding, *rest)


class _ConvTranspose(_Configured, nn.modules.conv._ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if self.padding_mode != "zeros":
            raise ValueError(f"padding_mode='{self.padding_mode}': only 'zeros' can be transposed")
        geometry = (self.stride, self.padding, self.kernel_size, len(self.kernel_size))
        extra = self._output_padding(input, output_size, *geometry, self.dilation)  # type: ignore[arg-type]
        if not torch.jit.is_scripting():
            return self._convolve(input, self.weight, self.bias, self.padding, tuple(extra))
        else:
            steps = (self.stride, self.padding, self.dilation, self.groups, extra)
            return scripting.layer(
                input, self.weight, self.bias, *steps, *self._activation, self._options
            )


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


# What `convert` makes of lazy layers. Each becomes one of the above at its first call.
class LazyConv1d(_Conv, nn.LazyConv1d):  # type: ignore[misc]
    cls_to_become = Conv1d


class LazyConv2d(_Conv, nn.LazyConv2d):  # type: ignore[misc]
    cls_to_become = Conv2d


class LazyConv3d(_Conv, nn.LazyConv3d):  # type: ignore[misc]
    cls_to_become = Conv3d


class LazyConvTranspose1d(_ConvTranspose, nn.LazyConvTranspose1d):  # type: ignore[misc]
    cls_to_become = ConvTranspose1d


class LazyConvTranspose2d(_ConvTranspose, nn.LazyConvTranspose2d):  # type: ignore[misc]
    cls_to_become = ConvTranspose2d


class LazyConvTranspose3d(_ConvTranspose, nn.LazyConvTranspose3d):  # type: ignore[misc]
    cls_to_become = ConvTranspose3d
