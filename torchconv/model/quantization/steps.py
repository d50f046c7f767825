"""What a quantized graph calls as it runs. Pickles refer to these by name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchconv import activations, config, kernels, ops, rounding
from torchconv.errors import Refusal
from torchconv.memo import Memo
from torchconv.model.fusion.steps import Convolution
from torchconv.model.quantization.weights import Weights
from torchconv.passes import fingerprint
from torchconv.problem import Operand
from torchconv.quantized.functional import conv

# The others name an algorithm or an arithmetic, and so are meant for layers that are not quantized.
_OPTIONS = ("search", "layout", "workspace_limit", "deterministic")
_kernels: Memo[Any] = Memo()  # False where the kernel has refused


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


@dataclass(eq=False)
class Readers:
    """All the layers that read a value, directly or after max pools. None if anything else does."""

    inputs: list[Weights] = field(default_factory=list)
    residuals: list[Weights] = field(default_factory=list)

    def format(self, channels: int) -> tuple[Tensor, torch.dtype] | None:
        """The scale and the dtype that all of them take it in, if there are such."""
        if not (self.inputs or self.residuals):
            return None
        first = (self.inputs or self.residuals)[0]
        scale = first.input_scale if self.inputs else first.residual_scale
        if first.dtype is None or scale is None or scale.shape[0] != channels:
            return None
        for reader in self.inputs:
            if reader.input_format != first.input_format:
                return None
        for reader in self.residuals:
            if reader.dtype != first.dtype:
                return None
        return scale, first.dtype


class Step:
    # Calibration and timing stand in for `run` here, with a function of the step and its operands.
    watcher: Callable[..., Any] | None = None

    def __init__(self, rank: int, readers: Readers) -> None:
        self.rank, self.readers = rank, readers

    def __call__(self, *operands: Any) -> Any:
        return self.run(*operands) if self.watcher is None else self.watcher(self, *operands)

    def run(self, *operands: Any) -> Any:
        raise NotImplementedError


class Layer(Step):
    """A fused convolution. In 8 bits, it takes each operand and gives its result in either form."""

    def __init__(self, convolution: Convolution, weights: Weights, readers: Readers) -> None:
        super().__init__(convolution.spelled[0], readers)
        self.convolution, self.weights = convolution, weights
        given = config.decode(convolution.options)
        self._options = {name: given[name] for name in _OPTIONS if name in given}

    def run(self, input: Any, residual: Any) -> Any:  # type: ignore[override]
        step, weights = self.convolution, self.weights
        if weights.dtype is None:
            return step(input, weights.weight, weights.bias, residual)
        if not isinstance(input, Quantized):
            self._check(input)
            input = quantize(input, weights.input_scale, weights.dtype, self.rank)
        if step.add is None and residual is None:
            return self._convolve(input, None, None)
        data, scale, dtype = residual if isinstance(residual, Quantized) else (residual, None, None)
        if self.fits(input.data, data) and (dtype or data.dtype) == input.dtype:
            return self._convolve(input, data, scale)
        # It broadcasts or promotes, which an epilogue does not.
        residual = residual if scale is None else residual.dequantize(self.rank)
        result = self._call(input, out_dtype=input.dtype)
        result = (
            residual + result if step.residual_first else (step.add or torch.add)(result, residual)
        )
        return activations.apply(step.activation, result)

    def fits(self, input: Tensor, residual: Any) -> bool:
        if not isinstance(residual, Tensor):
            return False
        return residual.shape == self.convolution.result_shape(input, self.weights.stored)

    def _check(self, input: Tensor) -> None:
        rank, channels = self.rank, self.weights.input_scale.shape[0]
        dims = (rank + 2,) if self.convolution.norms else (rank + 1, rank + 2)
        if input.dim() not in dims or input.shape[-rank - 1] != channels:
            raise RuntimeError(
                f"{self.convolution.name} takes a batch of {rank}D inputs with {channels} "
                f"channels, but was given shape {tuple(input.shape)}"
            )

    def _convolve(self, input: Quantized, residual: Any, residual_scale: Any) -> Any:
        wanted = self.readers.format(self.weights.qdata.shape[0])
        if wanted is None or wanted[1] != input.data.dtype:
            wanted = None, input.dtype  # type: ignore[assignment]
        scale, dtype = wanted  # type: ignore[misc]
        result = self._call(
            input,
            out_dtype=dtype,
            out_scale=scale,
            residual=residual,
            residual_scale=residual_scale,
            activation=self.convolution.activation,
        )
        return result if scale is None else Quantized(result, scale, input.dtype)

    def _call(self, input: Quantized, **epilogue: Any) -> Tensor:
        tensors, geometry = self.weights._buffers, self.convolution.spelled[1:5]
        operands: Any = (input.data, tensors["qdata"], tensors["shift"], *geometry)
        return conv(*operands, scale=tensors["scale"], **epilogue, **self._options)


class Entry(Step):
    """Quantizes a value once for several layers."""

    def run(self, input: Any) -> Any:  # type: ignore[override]
        if isinstance(input, Quantized) or input.dim() != self.rank + 2:
            return input
        wanted = self.readers.format(input.shape[1])
        return input if wanted is None else quantize(input, *wanted, self.rank)


class MaxPool(Step):
    """Rounding keeps values in order, so it makes no difference which side of this it is on."""

    def __init__(self, window: Window, readers: Readers) -> None:
        super().__init__(len(window.size), readers)
        self.window = window

    def run(self, input: Any) -> Any:  # type: ignore[override]
        if isinstance(input, Quantized):
            pooled = _round(input.data, None, input.data.dtype, self.rank, self.window)
            return Quantized(pooled, input.scale, input.dtype)
        wanted = self.readers.format(input.shape[1]) if input.dim() == self.rank + 2 else None
        if wanted is None:
            return self.window.pool(input)
        return quantize(input, *wanted, self.rank, self.window)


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


def _round(
    input: Tensor, scale: Tensor | None, dtype: torch.dtype, rank: int, window: Window | None
) -> Tensor:
    """`input`, pooled and divided by `scale`, in `dtype`. Inductor makes one kernel of it too."""
    if not torch.compiler.is_compiling() and ops.is_plain(input, input, scale, None):
        key = (fingerprint(input), fingerprint(scale), dtype, rank, window)
        run = _kernels.get(key)
        if run is None:
            run = _kernels.put(key, _prepare(input, scale, dtype, rank, window))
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
        from torchconv.kernels import quantize

        shape = input.shape if window is None else window.pool(input.to("meta", torch.float)).shape
        target = Operand.packed(shape, "nhwc", dtype)
        geometry = window and window[:4]
        return quantize.prepare(
            input.device, Operand.of(input), target, scale is not None, geometry
        )
    except Refusal:
        return False
