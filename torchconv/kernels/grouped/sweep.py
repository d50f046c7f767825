"""A forward pass and an input gradient, stated alike."""

from __future__ import annotations

import math
from typing import NamedTuple

from torchconv.problem import Direction, Geometry, Shape


class Sweep(NamedTuple):
    """A filter sweeps a source, in three dimensions, and writes a target.

    Along an axis, tap j of position t reads source[(t * stride - padding + j * dilation) / spread]
    where that is a whole number. An input gradient has the convolution's stride as its spread, and
    the mirrored filter.
    """

    batch: int
    bundles: int
    inputs: int  # channels of one bundle
    outputs: int
    source: Shape
    target: Shape
    filter: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    spread: Shape

    @staticmethod
    def of(geometry: Geometry, direction: Direction, bundle: int) -> Sweep:
        """Joins every `bundle` groups. A weight gradient has its forward's sweep."""
        geometry = geometry.lifted(3)
        bundles, ones = geometry.groups // bundle, (1, 1, 1)
        source, target = geometry.input, geometry.output
        stride, padding, spread = geometry.stride, geometry.padding, tuple(ones)
        if direction == "grad_input":
            source, target, stride, spread = target, source, spread, stride
            axes = zip(geometry.filter, geometry.dilation, padding, strict=True)
            padding = tuple(d * (k - 1) - p for k, d, p in axes)
        return Sweep(
            source[0],
            bundles,
            source[1] // bundles,
            target[1] // bundles,
            source[2:],
            target[2:],
            geometry.filter,
            stride,
            padding,
            geometry.dilation,
            spread,
        )

    @property
    def taps(self) -> int:
        return math.prod(self.filter)

    def sizes(self) -> dict[str, int]:
        """The kernels' run-time arguments."""
        names = ("batch", "depth", "height", "width", "out_depth", "out_height", "out_width")
        return dict(zip(names, (self.batch, *self.source, *self.target), strict=True))

    def constants(self) -> dict[str, object]:
        names = ("bundles", "inputs", "outputs", "filter", "padding", "dilation")
        return {name.upper(): getattr(self, name) for name in names}
