"""What a quantized graph calls as it runs. Pickles refer to these by name."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv import config, kernels, rounding
from torchconv.errors import Refusal
from torchconv.frontend import eager
from torchconv.model.fusion.steps import Convolution
from torchconv.model.quantization.dividing import Divided
from torchconv.model.quantization.weights import Weights
from torchconv.problem import Inputs, Operand
from torchconv.quantized.dispatch import convolve
from torchconv.runtime import sites
from torchconv.text import wording

# The others name an algorithm or an arithmetic, and so are meant for layers that are not quantized.
_OPTIONS = ("search", "layout", "workspace_limit", "deterministic")
# activation(x) / scale = activation(x / scale)
_HOMOGENEOUS = ("none", "relu", "leaky_relu")


class Quantized(NamedTuple):
    """An activation on its way from one step to others. Nothing else sees one."""

    data: Tensor
    scale: Tensor  # per channel
    dtype: torch.dtype  # what it stands for

    def dequantize(self, rank: int) -> Tensor:
        return (self.data.float() * self.scale.view(-1, *[1] * rank)).to(self.dtype)


class Window(NamedTuple):
    """A max pool's arguments, in PyTorch's order."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    ceil_mode: bool

    def pool(self, input: Tensor) -> Tensor:
        return (F.max_pool2d if len(self.size) == 2 else F.max_pool3d)(input, *self)


# The layers that read a value, directly or after max pools, each with the name of the scale that it
# has for the value. It is empty if anything else reads the value too.
Readers = list[tuple[Weights, str]]


class Step:
    # Calibration and timing stand in for `run` here, with a function of the step and its operands.
    watcher: Callable[..., Any] | None = None

    def __init__(self, rank: int, readers: Readers) -> None:
        self.rank, self.readers = rank, readers

    def __call__(self, *operands: Any) -> Any:
        return self.run(*operands) if self.watcher is None else self.watcher(self, *operands)

    def run(self, *operands: Any) -> Any:
        raise NotImplementedError

    def wanted(self, channels: int) -> tuple[Any, Any]:
        """The scale and the 8-bit dtype that all readers take its result in, or else two Nones."""
        if not self.readers:
            return None, None
        first, name = self.readers[0]
        digest = first.formats.get(name, "")
        for reader, its_name in self.readers:
            if reader.formats.get(its_name) != digest:
                return None, None
        scale: Any = first._buffers[name]
        return (scale, first.dtype) if scale.numel() == channels else (None, None)


class Layer(Step):
    """A fused convolution. In 8 bits, it takes each operand and gives its result in either form.

    It reads tensors from `_buffers`, as a module's attributes take a microsecond each.
    """

    _kept: Divided | None = None

    def __init__(self, convolution: Convolution, weights: Weights, readers: Readers) -> None:
        super().__init__(convolution.spelled[0], readers)
        self.convolution, self.weights = convolution, weights
        given = config.decode(convolution.options)
        self._options = {name: given[name] for name in _OPTIONS if name in given}

    @property
    def is_floating(self) -> bool:
        return self.weights.dtype is None

    def __str__(self) -> str:
        return f"{self.convolution}, in {wording.dtype(self.weights.stored.dtype)}"

    def __getstate__(self) -> dict[str, Any]:
        """A copy's tensors count their versions anew."""
        return vars(self) | {"_kept": None}

    def __call__(self, input: Any, residual: Any) -> Any:  # type: ignore[override]
        """From 8 bits to 8 bits, a warm call skips the checks.

        Such a layer often takes the GPU less time than `run` would take the host.
        """
        if self.watcher is not None:
            return self.watcher(self, input, residual)
        if type(input) is not Quantized or torch.compiler.is_compiling() or self._kept is None:
            return self.run(input, residual)
        kept, (data, _, real) = self._kept, input
        if residual is None:
            other, scale = None, None
        elif type(residual) is Quantized and residual.dtype is real:
            other, scale = residual.data, residual.scale
        else:
            return self.run(input, residual)
        weight: Any = self.weights._buffers["qdata"]
        known = kept.calls.get(_description(data, other))
        if known and kept.stands(scale) and eager.is_plain(data, weight, other):
            result = convolve(kept.inputs(data, weight, other), data.dtype, known)
            return Quantized(result, kept.out_scale, real)
        return self.run(input, residual)

    def run(self, input: Any, residual: Any) -> Any:  # type: ignore[override]
        step, dtype = self.convolution, self.weights.dtype
        tensors: Any = self.weights._buffers
        if dtype is None:
            return step(input, tensors["weight"], tensors["bias"], residual)
        if not isinstance(input, Quantized):
            self._check(input)
            input = quantize(input, tensors["input_scale"], dtype, self.rank)
        if step.add is None and residual is None:
            return self._convolve(input, None, None)
        data, scale, real = residual if isinstance(residual, Quantized) else (residual, None, None)
        if self.fits(input.data, data) and (real or data.dtype) == input.dtype:
            return self._convolve(input, data, scale)
        # It broadcasts or promotes, which an epilogue does not.
        residual = residual if scale is None else residual.dequantize(self.rank)
        inputs = Inputs(
            input.data, tensors["qdata"], None, tensors["shift"], None, tensors["scale"]
        )
        spelled = (*step.spelled[1:5], None, config.encode(self._options))
        return step.finish(convolve(inputs, input.dtype, spelled), residual)

    def fits(self, input: Tensor, residual: Any) -> bool:
        if not isinstance(residual, Tensor):
            return False
        return residual.shape == self.convolution.result_shape(input, self.weights.stored)

    def _check(self, input: Tensor) -> None:
        rank, channels = self.rank, self.weights.input_scale.shape[0]
        dims = (rank + 2,) if self.weights.folded else (rank + 1, rank + 2)
        if input.dim() not in dims or input.shape[-rank - 1] != channels:
            raise RuntimeError(
                f"{self.convolution.name} takes a batch of {rank}D inputs with {channels} "
                f"channels, but was given shape {tuple(input.shape)}"
            )

    def _convolve(self, input: Quantized, residual: Any, residual_scale: Any) -> Any:
        step, (data, _, real) = self.convolution, input
        tensors: Any = self.weights._buffers
        scale, shift = tensors["scale"], tensors["shift"]
        wanted, dtype = self.wanted(scale.numel())
        if dtype != data.dtype:
            wanted, dtype = None, real
        weight = tensors["qdata"]
        inputs = Inputs(data, weight, None, shift, residual, scale, residual_scale, wanted)
        divides = wanted is not None and step.activation.name in _HOMOGENEOUS
        spelled = (*step.spelled[1:5], step.activation, config.encode(self._options))
        # A compiled graph would divide again at each call.
        if divides and not torch.compiler.is_compiling():
            divided = self._divided(data, residual_scale, eager.is_plain(data, weight, residual))
            inputs = divided.inputs(data, weight, residual)
            if divided is self._kept:
                divided.remember(_description(data, residual), spelled)
        result = convolve(inputs, dtype, spelled)
        return result if wanted is None else Quantized(result, wanted, real)

    def _divided(self, input: Tensor, residual_scale: Tensor | None, plain: bool) -> Divided:
        if plain and self._kept and self._kept.stands(residual_scale):
            return self._kept
        divided = Divided(self.weights, self.readers, residual_scale)
        # A capture works nothing out until it is replayed.
        if plain and not (input.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._kept = divided
        return divided


def _description(input: Tensor, residual: Tensor | None) -> Hashable:
    """All that `Layer.run` looks at in them."""
    return input.shape, input.dtype, None if residual is None else residual.shape


class Entry(Step):
    """Quantizes a value once for several layers."""

    def run(self, input: Any) -> Any:  # type: ignore[override]
        if isinstance(input, Quantized) or input.dim() != self.rank + 2:
            return input
        scale, dtype = self.wanted(input.shape[1])
        return input if scale is None else quantize(input, scale, dtype, self.rank)


class MaxPool(Step):
    """Rounding keeps values in order, so it makes no difference which side of this it is on."""

    def __init__(self, window: Window, readers: Readers) -> None:
        super().__init__(len(window.size), readers)
        self.window = window

    def run(self, input: Any) -> Any:  # type: ignore[override]
        if isinstance(input, Quantized):
            pooled = _round(input.data, None, input.data.dtype, self.rank, self.window)
            return Quantized(pooled, input.scale, input.dtype)
        scale, dtype = self.wanted(input.shape[-self.rank - 1])
        if scale is None:
            return self.window.pool(input)
        return quantize(input, scale, dtype, self.rank, self.window)


def quantize(
    input: Tensor, scale: Tensor, dtype: torch.dtype, rank: int, window: Window | None = None
) -> Quantized:
    if input.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            "a quantized layer's input requires a gradient, but the model is for inference only. "
            "Call it under torch.no_grad()."
        )
    if input.device != scale.device or not input.is_floating_point():
        raise RuntimeError(
            f"a quantized layer takes floating-point tensors on {scale.device}, but was given "
            f"{input.dtype} on {input.device}"
        )
    kind = input.device.type
    casts = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    real = torch.get_autocast_dtype(kind) if casts else input.dtype
    return Quantized(_round(input, scale, dtype, rank, window), scale, real)


def _is_eager(input: Tensor) -> bool:
    return not torch.compiler.is_compiling() and eager.is_plain(input)


def _round(
    input: Tensor, scale: Tensor | None, dtype: torch.dtype, rank: int, window: Window | None
) -> Tensor:
    """`input`, pooled and divided by `scale`, in `dtype`. Inductor makes one kernel of it too."""
    if _is_eager(input):
        facts = dtype, rank, window
        run = sites.find(facts, (input, scale), _prepare, input, scale, *facts)
        if run:
            return run(input, scale)
    values = input.float() if window is None else window.pool(input.float())
    if scale is not None:
        values = values * scale.reciprocal().view(-1, *[1] * rank)
    return rounding.saturate(values, dtype)


def _prepare(
    input: Tensor, scale: Tensor | None, dtype: torch.dtype, rank: int, window: Window | None
) -> Any:
    if input.dim() != rank + 2 or (scale is not None and not Operand.of(scale).addressable):
        return False
    try:
        kernels.require(input.device)
        from torchconv.kernels.eight_bit import quantize

        shape = input.shape if window is None else window.pool(input.to("meta", torch.float)).shape
        target = Operand.packed(shape, "nhwc", dtype)
        geometry = window and window[:4]
        return quantize.prepare(
            input.device, Operand.of(input), target, scale is not None, geometry
        )
    except Refusal:
        return False
