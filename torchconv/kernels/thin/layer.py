"""A convolution with few inputs or few outputs, in the one form that the thin kernels know."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from torchconv.jit import target
from torchconv.kernels.common.products import Form
from torchconv.problem import Operand, Problem, Shape


@dataclass(frozen=True)
class Filter:
    """The part of a layer that kernels are compiled for. Spatial tuples have three entries."""

    thin: int  # channels
    wide: int
    size: Shape
    stride: Shape
    dilation: Shape
    weight_start: int
    weight_strides: Shape  # wide channel, thin channel, *spatial
    channels_last: bool  # the wide tensor's layout

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def extent(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))


@dataclass(frozen=True)
class Layer:
    """wide[n, k, o] meets thin[n, c, o * stride + t * dilation - padding] at weight[k, c, t].

    A convolution with few inputs is that as it stands. One with few outputs and no stride is too,
    once its filter is mirrored. The padding may then be negative.
    """

    filter: Filter
    device: torch.device
    dtype: torch.dtype  # the operands', which the result's need not be
    form: Form
    batch: int
    padding: Shape
    thin_size: Shape
    thin_strides: Shape  # sample, channel, *spatial
    wide_size: Shape

    @staticmethod
    def of(
        problem: Problem,
        thin: Operand,
        weight: Operand,
        wide: Operand,
        *,
        mirrored: bool,
        precision: str,
    ) -> Layer:
        geometry = problem.geometry.lifted(3)
        extra = 3 - problem.geometry.rank
        padding, start = geometry.padding, 0
        outer, inner, *steps = *weight.strides[:2], *(0,) * extra, *weight.strides[2:]
        if mirrored:
            axes = zip(geometry.filter, geometry.dilation, padding, strict=True)
            padding = tuple(d * (k - 1) - p for k, d, p in axes)
            start = sum((k - 1) * step for k, step in zip(geometry.filter, steps, strict=True))
            outer, inner, steps = inner, outer, [-step for step in steps]
        filter = Filter(
            thin=thin.shape[1],
            wide=wide.shape[1],
            size=geometry.filter,
            stride=geometry.stride,
            dilation=geometry.dilation,
            weight_start=start,
            weight_strides=(outer, inner, *steps),
            channels_last="nhwc" in wide.layouts,
        )
        return Layer(
            filter=filter,
            device=problem.device,
            dtype=problem.dtype,
            form=replace(Form.of(problem, precision), clears=False),
            batch=wide.shape[0],
            padding=padding,
            thin_size=(1,) * extra + thin.shape[2:],
            thin_strides=thin.strides[:2] + (0,) * extra + thin.strides[2:],
            wide_size=(1,) * extra + wide.shape[2:],
        )

    @property
    def gpu(self) -> target.Target:
        return target.of(self.device)

    @property
    def positions(self) -> int:
        """In one sample of the wide tensor."""
        return math.prod(self.wide_size)
