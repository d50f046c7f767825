"""A pass that lies between convolutions and that memory bounds: a norm, a chain, a copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import torch

from torchconv.chain import Chain, shapes_of
from torchconv.problem import Activation, Operand, Shape

Operation = Literal["batch_norm", "instance_norm", "group_norm", "upsample", "copy", "chain"]


class Settings(NamedTuple):
    operation: Operation
    groups: int = 0  # of the channels, in a norm. Only a group norm has fewer than channels.
    measures: bool = False  # whether a norm's statistics are its input's, and not the running ones
    momentum: float = 0.0
    eps: float = 0.0
    activation: Activation = Activation()  # follows a norm
    scales: Shape = ()  # of an upsampling, for each spatial axis

    @property
    def is_norm(self) -> bool:
        return self.groups > 0

    @property
    def spans_batch(self) -> bool:
        """Whether all samples share their statistics."""
        return self.operation == "batch_norm" or not self.measures


class MemoryInputs(NamedTuple):
    """The tensors that a pass reads, or something about each. None for those that it lacks."""

    source: Any  # A backward pass of an upsampling has the gradient here.
    weight: Any = None
    bias: Any = None
    # A forward pass that measures updates these three. An instance norm's have a row per sample.
    running_mean: Any = None
    running_var: Any = None
    batches: Any = None  # how many it has seen
    # A norm's backward pass has these, the last two if it measured, and for an activation the bias.
    grad: Any = None
    mean: Any = None
    rstd: Any = None
    residual: Any = None  # is added to a norm's result, before the activation

    @property
    def factors(self) -> tuple[Any, ...]:
        """The large ones."""
        return tuple(t for t in (self.source, self.grad, self.residual) if t is not None)

    def with_factors(self, source: Any, other: Any = None) -> MemoryInputs:
        if self.residual is None:
            return self._replace(source=source, grad=other)
        return self._replace(source=source, residual=other)


class MemoryOutputs(NamedTuple):
    result: Any
    # Of each group, in float32, with a row for each sample unless the norm spans the batch.
    mean: Any = None
    rstd: Any = None  # 1 / sqrt(variance + eps)
    grad_weight: Any = None
    grad_bias: Any = None


@dataclass(frozen=True)
class MemoryProblem:
    """Tuning treats it as it does a `Problem`, with which it shares the names below.

    No tensor is empty, and the result is packed. The backward pass is called `grad_input`.
    """

    direction: Literal["forward", "grad_input"]
    settings: Settings
    device: torch.device
    inputs: MemoryInputs
    outputs: MemoryOutputs
    transposed: ClassVar[bool] = False
    quantized: ClassVar[bool] = False
    flops: ClassVar[int] = 0

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda" and torch.version.hip is None

    @property
    def source(self) -> Operand:
        return self.inputs.source

    @property
    def result(self) -> Operand:
        return self.outputs.result

    @property
    def factors(self) -> tuple[Operand, ...]:
        return self.inputs.factors

    @property
    def dtype(self) -> torch.dtype:
        return self.source.dtype

    @property
    def sizes(self) -> Shape:
        return self.source.shape

    @property
    def updates(self) -> bool:
        """Whether it writes to the running statistics."""
        return self.settings.measures and self.inputs.running_mean is not None

    @property
    def group(self) -> int:
        """How many channels are computed together."""
        return self.sizes[1] // self.settings.groups if self.settings.is_norm else 1

    @property
    def population(self) -> int:
        """How many elements one mean is taken over."""
        samples = self.sizes[0] if self.settings.spans_batch else 1
        return samples * self.group * math.prod(self.sizes[2:])

    def __str__(self) -> str:
        way = "forward" if self.direction == "forward" else "backward"
        dtype, shape = str(self.dtype).removeprefix("torch."), "x".join(map(str, self.sizes))
        return f"the {way} pass of {self.settings.operation} on a {dtype} tensor of {shape}"


class ChainInputs(tuple[Any, ...]):
    """A chain's tensors, or something about each, under the names that tuning asks for."""

    weight = None

    @property
    def source(self) -> Any:
        return self[0]

    @property
    def factors(self) -> tuple[Any, ...]:
        return self

    def with_factors(self, *tensors: Any) -> ChainInputs:
        return ChainInputs(tensors)


@dataclass(frozen=True)
class ChainProblem(MemoryProblem):
    """Its sizes and its dtype are those of its result, which is packed channels-last."""

    inputs: Any  # `ChainInputs`
    chain: Chain
    shapes: list[Shape] = field(compare=False)  # of each value, in the result's rank

    @staticmethod
    def of(chain: Chain, operands: ChainInputs, device: torch.device) -> ChainProblem:
        """Raises ValueError if their shapes do not fit it."""
        shapes, shape = shapes_of(chain, [operand.shape for operand in operands[: chain.count]])
        outputs = MemoryOutputs(Operand.packed(shape, "nhwc", chain.dtype))
        found = ChainProblem("forward", Settings("chain"), device, operands, outputs, chain, shapes)
        for value in chain.measured:
            if found.given(value, operands) != found.norms[value].outputs[1:3]:
                raise ValueError("the statistics do not fit their norm")
        return found

    def given(self, value: int, inputs: Sequence[Any]) -> Sequence[Any]:
        """The mean and rstd of a group norm, if they are among the inputs."""
        if value not in self.chain.measured:
            return ()
        at = self.chain.count + 2 * self.chain.measured.index(value)
        return inputs[at : at + 2]

    @property
    def dtype(self) -> torch.dtype:
        return self.result.dtype

    @property
    def sizes(self) -> Shape:
        return self.result.shape

    @cached_property
    def operands(self) -> list[Operand]:
        """The inputs in the result's rank. Only the strides of axes that are longer than 1 hold."""
        return [
            replace(t, shape=shape, strides=(t.strides * len(shape))[-len(shape) :] or shape)
            for t, shape in zip(self.inputs[: self.chain.count], self.shapes, strict=False)
        ]

    @cached_property
    def norms(self) -> dict[int, MemoryProblem]:
        """For each value that is a group norm, that norm on its own."""
        found = {}
        for value in self.chain.named(["group_norm"], self.chain.needed(*self.chain.pieces)):
            _, at, groups, eps = self.chain.op(value)
            source = self.inputs[at]
            settings = Settings("group_norm", int(groups) or source.shape[1], True, eps=eps)
            moments = Operand.packed((source.shape[0], settings.groups), "nchw", torch.float32)
            packed = Operand.packed(source.shape, source.nearest_layout, source.dtype)
            tensors = MemoryInputs(source), MemoryOutputs(packed, moments, moments)
            found[value] = MemoryProblem("forward", settings, self.device, *tensors)
        return found

    def __str__(self) -> str:
        dtype, shape = str(self.dtype).removeprefix("torch."), "x".join(map(str, self.sizes))
        names = ", ".join(op[0] for op in self.chain.ops) or "copies"
        return f"a chain of {names} that gives a {dtype} tensor of {shape}"
