"""Runs a plan for one piece on all the pieces of a cut, in a fixed order."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchconv import kernels
from torchconv.backends.protocol import Excerpt, Plan
from torchconv.backends.split.cuts import Cut, Window
from torchconv.errors import Refusal
from torchconv.problem import Inputs, Layout, Operand, Outputs, Shape

Box = tuple[slice, ...]
Copy = Callable[[Tensor, Tensor], object]  # (source, target)


class _Pane:
    """One piece's window on one tensor."""

    def __init__(self, window: Window, corner: Shape, piece: Operand, device: torch.device) -> None:
        self._whole, self._piece, self._device = window.whole, piece, device
        self._offset = sum(at * step for at, step in zip(corner, window.whole.strides, strict=True))
        usable = all(window.is_usable(dim, corner[dim]) for dim in window.spans)
        self.in_place = usable and bool(window.layouts)
        # The part of the window that is within the tensor, in the terms of each.
        self.in_whole = _overlap(corner, piece.shape, window.whole.shape)
        self.in_piece = _overlap([-at for at in corner], window.whole.shape, piece.shape)

    def view(self, whole: Tensor) -> Tensor:
        # Relative to the tensor's own start, as a tape needs it.
        start = whole.as_strided((self._offset + 1,), (1,))[self._offset]
        return start.as_strided(self._piece.shape, self._piece.strides)

    def reader(self) -> Callable[[Tensor], Tensor]:
        if self.in_place:
            return self.view
        copy = _copy(self._device, self._whole, self.in_whole, self._piece, self.in_piece)
        margins = [
            (*[slice(None)] * dim, margin)
            for dim, (inside, size) in enumerate(zip(self.in_piece, self._piece.shape, strict=True))
            for margin in (slice(0, inside.start), slice(inside.stop, size))
            if margin.start < margin.stop
        ]

        def read(whole: Tensor) -> Tensor:
            piece = self._piece.empty(self._device)
            for margin in margins:
                piece[margin].zero_()
            copy(whole, piece)
            return piece

        return read

    def writer(self) -> Copy:
        return _copy(self._device, self._piece, self.in_piece, self._whole, self.in_whole)


class _Step(NamedTuple):
    readers: Inputs  # for each, the function that gives its piece
    result: _Pane
    write: Copy | None  # None where the result is used in place, or summed


class Pieces:
    """A cut whose pieces are packed in `layout`, except where they already lie packed."""

    def __init__(self, cut: Cut, layout: Layout) -> None:
        def packed(window: Window) -> Operand:
            if not window.spans:
                return window.whole
            return Operand.packed(window.shape, (*window.layouts, layout)[0], window.whole.dtype)

        whole = cut.problem
        self._cut = cut
        self.problem = whole.with_inputs(
            cut.inputs.map(packed), geometry=cut.geometry, result=packed(cut.result)
        )
        self._sum = replace(
            whole.result, dtype=torch.promote_types(whole.result.dtype, torch.float32)
        )

    def scratch_bytes(self, writes_in_place: bool = True) -> int:
        """What it takes beside the inner plan's own."""
        cut = self._cut
        total = sum(
            piece.nbytes
            for window, piece in zip(cut.inputs, self.problem.inputs, strict=True)
            if window and window.copied_share(cut.counts)
        )
        if cut.sums or cut.result.copied_share(cut.counts) or not writes_in_place:
            total += self.problem.result.nbytes
        return total + (self._sum.nbytes if cut.sums and self._sum != cut.problem.result else 0)

    def plan(self, inner: Plan) -> Plan:
        steps, scratch = self._steps, inner.workspace_bytes
        if scratch is not None:
            scratch += self.scratch_bytes(writes_in_place=inner.write is not None)
        excerpt = Excerpt(partial(self._run, inner, [steps[len(steps) // 2]]), 1 / len(steps))
        run = partial(self._run, inner, steps)
        return replace(
            inner, run=run, workspace_bytes=scratch, write=None, excerpt=excerpt, is_pytorchs=False
        )

    def _run(self, inner: Plan, steps: Sequence[_Step], inputs: Inputs) -> Outputs:
        whole, sums = self._cut.problem, self._cut.sums
        total = self._sum.empty(whole.device).zero_() if sums else whole.result.empty(whole.device)
        for step in steps:
            self._run_one(inner, step, inputs, total)
        if total.dtype == whole.result.dtype:
            return Outputs(total)
        return Outputs(whole.result.empty(whole.device).copy_(total))

    def _run_one(self, inner: Plan, step: _Step, inputs: Inputs, total: Tensor) -> None:
        """A call of its own, so that a piece's copies are freed before the next one's are made."""
        pane, piece = step.result, step.readers.map(lambda read, tensor: read(tensor), inputs)
        if self._cut.sums:
            total[pane.in_whole].add_(inner.run(piece).result[pane.in_piece])
        elif step.write:
            step.write(inner.run(piece).result, total)
        elif inner.write:
            inner.write(piece, Outputs(pane.view(total)))
        else:
            pane.view(total).copy_(inner.run(piece).result)

    @cached_property
    def _steps(self) -> list[_Step]:
        return [*map(self._step, self._cut.pieces())]

    def _step(self, numbers: dict[int, int]) -> _Step:
        def pane(window: Window, piece: Operand) -> _Pane:
            return _Pane(window, window.corner(numbers), piece, self.problem.device)

        def reader(window: Window, piece: Operand) -> Callable[[Tensor], Tensor]:
            return pane(window, piece).reader() if window.spans else lambda whole: whole

        cut = self._cut
        readers = cut.inputs.map(reader, self.problem.inputs)
        result = pane(cut.result, self.problem.result)
        return _Step(readers, result, None if cut.sums or result.in_place else result.writer())


def _overlap(corner: Sequence[int], shape: Shape, bounds: Shape) -> Box:
    """The part of a box that lies within `bounds`. It is empty for a box wholly in the padding."""
    return tuple(
        slice(min(max(at, 0), bound), min(max(at + size, 0), bound))
        for at, size, bound in zip(corner, shape, bounds, strict=True)
    )


def _copy(device: torch.device, source: Operand, read: Box, target: Operand, written: Box) -> Copy:
    """On a GPU, PyTorch's strided copy is several times slower than ours when it changes layout."""
    if device.type == "cuda":
        with contextlib.suppress(Refusal):
            kernels.require(device)
            from torchconv.kernels.copy import boxes

            return boxes.prepare(device, source, read, target, written)
    return lambda source, target: target[written].copy_(source[read])
