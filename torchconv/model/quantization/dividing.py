"""Divides a layer's output scale into its other coefficients, which spares the epilogue that."""

from __future__ import annotations

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

from torch import Tensor

from torchconv.model.quantization.weights import Weights
from torchconv.problem import Inputs

_MOST_CALLS = 256
_version = attrgetter("_version")
_formats = attrgetter("formats")


class Divided:
    """The coefficients, and enough to tell that what they came from is still as it was."""

    def __init__(
        self, weights: Weights, readers: list[tuple[Weights, str]], residual_scale: Tensor | None
    ) -> None:
        """All `readers` take the result in one format."""
        self._weights, (self._reader, self._name) = weights, readers[0]
        self._scale, self._shift = weights.scale, weights.shift
        self._residual_scale, self.out_scale = residual_scale, getattr(self._reader, self._name)
        sources = (self._scale, self._shift, residual_scale, self.out_scale)
        self._versioned = [t for t in sources if t is not None and not t.is_inference()]
        self._versions = [*map(_version, self._versioned)]
        self._layers = [weights, *(reader for reader, _ in readers)]
        self._formats = [*map(_formats, self._layers)]

        out_scale = self.out_scale
        self._factor, self._bias = self._scale / out_scale, self._shift / out_scale
        self._of_residual = (1 if residual_scale is None else residual_scale) / out_scale
        self.calls: dict[Hashable, Any] = {}

    def remember(self, description: Hashable, arguments: Any) -> None:
        """A call that these have served, by a description of its tensors."""
        if len(self.calls) >= _MOST_CALLS:
            self.calls = {}
        self.calls[description] = arguments

    def inputs(self, source: Tensor, weight: Tensor, residual: Tensor | None) -> Inputs:
        of_residual = None if residual is None else self._of_residual
        return Inputs(source, weight, None, self._bias, residual, self._factor, of_residual)

    def stands(self, residual_scale: Tensor | None) -> bool:
        own = self._weights._buffers
        return (
            own["scale"] is self._scale
            and own["shift"] is self._shift
            and residual_scale is self._residual_scale
            and self._reader._buffers[self._name] is self.out_scale
            and [*map(_version, self._versioned)] == self._versions
            and [*map(_formats, self._layers)] == self._formats
        )
