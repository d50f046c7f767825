"""One pass of one convolution, as a frozen value that backends plan for and caches key on."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, final

import torch
from torch import Tensor

from torchconv import _torch, symbols

Direction = Literal["forward", "grad_input", "grad_weight"]
Layout = Literal["nchw", "nhwc"]
Shape = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]  # the padding before and after each axis

DIRECTIONS: tuple[Direction, ...] = ("forward", "grad_input", "grad_weight")
LAYOUTS: tuple[Layout, ...] = ("nchw", "nhwc")
EIGHT_BIT = (torch.int8, torch.float8_e4m3fn)

# cuDNN's engines and our kernels load this many bytes at a time.
ALIGNMENT = 16


@functools.cache  # `device.type` makes a new string each time.
def _cuda_index(device: torch.device) -> int | None:
    return device.index if device.type == "cuda" else None


def packed_strides(shape: Sequence[int], layout: Layout) -> Shape:
    """The strides of a gapless tensor of any rank. Real and fake results both get theirs here."""
    rank = len(shape)
    order = (0, *range(2, rank), 1) if layout == "nhwc" and rank > 2 else range(rank)
    strides, step = [0] * rank, 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * shape[dim]
    return tuple(strides)


def sides(before: Sequence[int], after: Sequence[int]) -> list[int]:
    """Padding as `F.pad` takes it."""
    return [side for pair in zip(before[::-1], after[::-1], strict=True) for side in pair]


def user_direction(direction: Direction, transposed: bool) -> Direction:
    """Inside, a transposed convolution's forward is an input gradient, and the reverse."""
    if not transposed or direction == "grad_weight":
        return direction
    return "grad_input" if direction == "forward" else "forward"


class Activation(NamedTuple):
    name: str = "none"
    slope: float = 0.0  # leaky_relu's


class Inputs(NamedTuple):
    """The tensors that a pass is given, or something about each. None for those that it lacks."""

    source: Any  # what the filter slides over
    weight: Any = None
    grad: Any = None
    bias: Any = None
    residual: Any = None
    scale: Any = None  # A scale of one value has any rank.
    residual_scale: Any = None
    out_scale: Any = None
    # These two it fills. The caller brings them, as a replayed call returns only one tensor.
    mean: Any = None
    rstd: Any = None

    @staticmethod
    def of(
        direction: Direction,
        first: Any,
        second: Any,
        bias: Any = None,
        residual: Any = None,
        mean: Any = None,
        rstd: Any = None,
    ) -> Inputs:
        """From a pass's `factors`."""
        if direction == "grad_weight":
            return Inputs(second, None, first, bias, residual)
        return Inputs(first, second, None, bias, residual, None, None, None, mean, rstd)

    @property
    def factors(self) -> tuple[Any, Any]:
        """The two that are multiplied, in the order of operators, libraries and tuning files."""
        return (self.source, self.weight) if self.grad is None else (self.grad, self.source)

    def with_factors(self, first: Any, second: Any) -> Inputs:
        if self.grad is None:
            return self._replace(source=first, weight=second)
        return self._replace(grad=first, source=second)

    def map(self, function: Callable[..., Any], *others: Inputs) -> Inputs:
        """`function` of each that is there, and of its namesakes in `others`."""
        if not others:
            return Inputs._make([None if field is None else function(field) for field in self])
        fields = zip(self, *others, strict=True)
        return Inputs._make([None if field[0] is None else function(*field) for field in fields])


_read_inputs = operator.attrgetter(*Inputs._fields)


class Outputs(NamedTuple):
    result: Tensor
    partials: Any = None  # of the result's moments, as `kernels/common/moments.py` lays them out


# Writes every element of the outputs, and nothing beside them.
Routine = Callable[[Inputs, Outputs], object]


@final
@dataclass(frozen=True)
class Operand:
    """Everything about a tensor but its values."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    # Whether a kernel may be given its address: it is aligned, and no lazy negation is pending.
    addressable: bool = True

    @staticmethod
    def of(tensor: Tensor) -> Operand:
        in_memory = tensor.is_cuda or tensor.is_cpu
        addressable = in_memory and tensor.data_ptr() % ALIGNMENT == 0 and not tensor.is_neg()
        return _operand(tuple(tensor.shape), tensor.stride(), tensor.dtype, addressable)

    @staticmethod
    def packed(shape: Sequence[int], layout: Layout, dtype: torch.dtype) -> Operand:
        if symbols.thread.script:
            return Operand(tuple(shape), packed_strides(shape, layout), dtype)
        return _packed(tuple(shape), layout, dtype)

    @functools.cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @functools.cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """The layouts that it is packed in: both if it has one channel or one position."""
        packings = ((way, packed_strides(self.shape, way)) for way in LAYOUTS if self.addressable)
        return tuple(way for way, its in packings if _is_same_order(self.shape, self.strides, its))

    @property
    def nearest_layout(self) -> Layout:
        """One that it is packed in, or else the one that suits most kernels."""
        return (self.layouts or ("nhwc",))[0]

    def serves_as(self, wanted: Operand) -> bool:
        """Whether a kernel made for `wanted` reads this one correctly, without a copy."""
        if self is wanted:
            return True
        same_order = _is_same_order(self.shape, self.strides, wanted.strides)
        reachable = self.addressable or not wanted.addressable
        return same_order and reachable and self.dtype == wanted.dtype

    def empty(self, device: torch.device) -> Tensor:
        if script := symbols.thread.script:
            empty = functools.partial(_empty, device, self.dtype)
            return script.allocate(empty, self.shape, self.strides)
        return _empty(device, self.dtype, self.shape, self.strides)


def _empty(device: torch.device, dtype: torch.dtype, shape: Shape, strides: Shape) -> Tensor:
    index = _cuda_index(device)
    if index is not None and index == _torch.current_gpu() and not _torch.count_dispatch_modes():
        # The allocation that Inductor's generated code makes: a third of the host time.
        # A tape would not see it.
        return _torch.empty_on_current_gpu(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


# Layers share operands, and with them all that planning asks: much of what a new size would cost.
_operand = functools.lru_cache(maxsize=256)(Operand)


@functools.lru_cache(maxsize=256)
def _packed(shape: Shape, layout: Layout, dtype: torch.dtype) -> Operand:
    return _operand(shape, packed_strides(shape, layout), dtype, True)


def _is_same_order(shape: Shape, strides: Shape, others: Shape) -> bool:
    if strides == others:
        return True
    axes = zip(shape, strides, others, strict=True)
    return all(size == 1 or mine == theirs for size, mine, theirs in axes)


@dataclass(frozen=True)
class Geometry:
    """The shapes of a forward convolution. Its gradients share them."""

    input: Shape  # batch, channels, *spatial
    weight: Shape  # output channels, input channels of one group, *filter
    stride: Shape
    padding: Shape  # before each axis
    dilation: Shape
    groups: int
    # The padding after each axis, if that differs. `backends/uneven.py` says who gets to see it.
    uneven: Shape = ()

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def filter(self) -> Shape:
        return self.weight[2:]

    @property
    def padding_after(self) -> Shape:
        return self.uneven or self.padding

    @property
    def spelled_padding(self) -> Shape | Pairs:
        return tuple(zip(self.padding, self.uneven, strict=True)) if self.uneven else self.padding

    @property
    def is_depthwise(self) -> bool:
        """Whether it has several groups, each with one input channel."""
        return self.groups > 1 and self.weight[1] == 1

    @property
    def output(self) -> Shape:
        padding = map(operator.add, self.padding, self.uneven or self.padding)
        axes = zip(self.input[2:], self.filter, self.stride, padding, self.dilation, strict=True)
        spatial = [(n + p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        return (self.input[0], self.weight[0], *spatial)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.output) * math.prod(self.weight[1:])

    def lifted(self, rank: int) -> Geometry:
        """The same convolution with leading spatial dimensions of size 1, up to `rank`."""
        extra = max(rank - self.rank, 0)
        ones = (1,) * extra
        return Geometry(
            (*self.input[:2], *ones, *self.input[2:]),
            (*self.weight[:2], *ones, *self.weight[2:]),
            ones + self.stride,
            (0,) * extra + self.padding,
            ones + self.dilation,
            self.groups,
            self.uneven and (0,) * extra + self.uneven,
        )

    def shapes(self, direction: Direction) -> dict[str, Shape]:
        """Of a pass's two factors and its result, in that order and by their names."""
        if direction == "forward":
            return {"source": self.input, "weight": self.weight, "result": self.output}
        if direction == "grad_input":
            return {"source": self.output, "weight": self.weight, "result": self.input}
        return {"grad": self.output, "source": self.input, "result": self.weight}


@dataclass(frozen=True)
class Problem:
    """result = activation(pass(source, weight or grad) + bias + residual)

    ===========  ===========  ======  ===========  ===========
    direction    source       weight  grad         result
    ===========  ===========  ======  ===========  ===========
    forward      input        weight  None         output
    grad_input   grad_output  weight  None         grad_input
    grad_weight  input        None    grad_output  grad_weight
    ===========  ===========  ======  ===========  ===========

    A grad_input has an epilogue when it is a transposed convolution's forward. A grad_weight has at
    most a residual. No tensor is empty, and the result is packed.

    A quantized problem is a forward pass on 8-bit operands, with float32 scales of one element or
    of one per output channel. Its result and its residual each have a dtype of their own:

        result = activation(scale * pass + bias + residual_scale * residual) / out_scale

    With a `mean` and an `rstd`, it also takes a group norm's statistics of the result as that is
    stored. Each is float32, with a row for each sample and a column for each group.
    """

    direction: Direction
    geometry: Geometry
    device: torch.device
    result: Operand
    # The fields of `Inputs`, in its order. `Any` spares a check for None where the direction tells.
    source: Operand
    weight: Operand | Any = None
    grad: Operand | Any = None
    bias: Operand | None = None
    residual: Operand | None = None
    scale: Operand | None = None
    residual_scale: Operand | None = None
    out_scale: Operand | None = None
    mean: Operand | Any = None
    rstd: Operand | Any = None  # 1 / sqrt(variance + eps)
    activation: Activation = Activation()  # noqa: RUF009
    transposed: bool = False
    eps: float = 0.0

    @staticmethod
    def packed(
        direction: Direction,
        geometry: Geometry,
        device: torch.device,
        layout: Layout,
        dtype: torch.dtype,
    ) -> Problem:
        """One without an epilogue, whose tensors all have this layout and dtype."""
        shapes = geometry.shapes(direction).items()
        operands: Any = {name: Operand.packed(shape, layout, dtype) for name, shape in shapes}
        return Problem(direction, geometry, device, **operands)

    @property
    def inputs(self) -> Inputs:
        """The operand of each."""
        return Inputs._make(_read_inputs(self))

    def with_inputs(self, inputs: Inputs, **changes: Any) -> Problem:
        return Problem(**vars(self) | inputs._asdict() | changes)

    @property
    def factors(self) -> tuple[Operand, Operand]:
        return (self.source, self.weight) if self.grad is None else (self.grad, self.source)

    @property
    def dtype(self) -> torch.dtype:
        """That of its factors."""
        return self.factors[0].dtype

    @property
    def sizes(self) -> Shape:
        """What changes from one input of a layer to the next."""
        return self.geometry.input

    @property
    def flops(self) -> int:
        return self.geometry.flops

    @property
    def quantized(self) -> bool:
        return self.scale is not None

    @property
    def on_gpu(self) -> bool:
        """Whether it runs on an NVIDIA GPU. ROCm's devices are called "cuda" too."""
        return self.device.type == "cuda" and torch.version.hip is None

    @property
    def has_epilogue(self) -> bool:
        return self != self.without_epilogue()

    def without_epilogue(self) -> Problem:
        return replace(self.unmeasured(), bias=None, residual=None, activation=Activation())

    def unmeasured(self) -> Problem:
        return replace(self, mean=None, rstd=None, eps=0.0) if self.mean else self

    def __hash__(self) -> int:
        """Of what mostly tells problems apart. All the fields would take ten times as long."""
        layer, source = self.geometry, self.source
        return hash((self.direction, layer.input, layer.weight, layer.dilation, source.strides))

    def __str__(self) -> str:
        first, second = ("x".join(map(str, t.shape)) for t in self.factors)
        dtype = str(self.dtype).removeprefix("torch.")
        direction = user_direction(self.direction, self.transposed)
        return f"the {direction} pass on {dtype} tensors of {first} and {second}"
