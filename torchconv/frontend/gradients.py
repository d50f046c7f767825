"""A pass's gradients. It is linear in each factor, so they are the other two passes."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchconv import _torch, activations
from torchconv.problem import Direction, Layout
from torchconv.runtime.passes import Pass

# For each direction, how to get the gradients of its first and second factors: the pass to run,
# and the factors of that pass.
_FIRST, _SECOND, _GRAD = range(3)
_FORMULAS: dict[Direction, tuple[tuple[Direction, int, int], ...]] = {
    "forward": (("grad_input", _GRAD, _SECOND), ("grad_weight", _GRAD, _FIRST)),
    "grad_input": (("forward", _GRAD, _SECOND), ("grad_weight", _FIRST, _GRAD)),
    "grad_weight": (("forward", _SECOND, _GRAD), ("grad_input", _FIRST, _GRAD)),
}


class Derivative(NamedTuple):
    """All that a pass's backward needs, but for tensors."""

    spec: Pass
    of_first: Pass
    of_second: Pass
    keeps_both: bool = False  # factors, even where the backward reads only one

    @staticmethod
    def of(spec: Pass, first: Tensor, second: Tensor, layout: Layout | None = None) -> Derivative:
        """A weight's gradient is in `layout`, or else in the weight's, as optimisers want it."""

        def gradient(factor: Tensor, direction: Direction) -> Pass:
            own = layout or layout_of(factor) if direction == "grad_weight" else spec.result_layout
            return spec.without_activation()._replace(
                direction=direction, result_shape=tuple(factor.shape), result_layout=own
            )

        (one, *_), (other, *_) = _FORMULAS[spec.direction]
        return Derivative(spec, gradient(first, one), gradient(second, other))

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def read(text: str) -> Derivative:
        return Derivative._make([*map(Pass.of, json.loads(text)), False])

    def text(self) -> str:
        return json.dumps(self[:3], separators=(",", ":"))

    def keeps(self, first: Tensor, second: Tensor) -> tuple[bool, bool, bool]:
        """Whether the first factor, the second and the result are saved for backward."""
        both, activated = self.keeps_both, self.spec.activation_name != "none"
        return both or second.requires_grad, both or first.requires_grad, activated

    def gradients(
        self,
        run: Callable[[Pass, Tensor, Tensor], Tensor],
        needed: Sequence[bool],
        first: Any,
        second: Any,
        result: Tensor | None,
        grad: Tensor,
    ) -> tuple[Tensor | None, ...]:
        """Those of the first factor, the second, the bias and the residual."""
        if result is not None:
            grad = activations.chain(self.spec.activation, grad, result)
        factors, ((_, a, b), (_, c, d)) = (first, second, grad), _FORMULAS[self.spec.direction]
        return (
            run(self.of_first, factors[a], factors[b]) if needed[0] else None,
            run(self.of_second, factors[c], factors[d]) if needed[1] else None,
            grad.sum([0, *range(2, grad.dim())]) if needed[2] else None,
            grad if needed[3] else None,
        )


def layout_of(tensor: Tensor) -> Layout:
    lifted = tensor.unsqueeze(2) if tensor.dim() == 3 else tensor
    return "nchw" if _torch.suggest_memory_format(lifted) == torch.contiguous_format else "nhwc"
