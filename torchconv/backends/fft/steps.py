"""The three steps of a chunk, with our kernels around complex transforms or in PyTorch alone."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchconv import activations
from torchconv.backends.fft.tiling import Chunk
from torchconv.kernels.common.sizes import cdiv, next_power_of_2
from torchconv.kernels.fft.rows import Axis, Rows
from torchconv.problem import Operand, Problem

Spectra = Any  # whatever a kind of steps hands from one to the next
# (spectra, bias, residual, result)
Restore = Callable[[Spectra, Tensor | None, Tensor | None, Tensor], None]


class WithKernels:
    """For a problem that is packed in NCHW. Spectra are real pairs, with their rows' exponents."""

    COPIES = 2  # A transform's input, and cuFFT's work area.

    def __init__(self, problem: Problem, dtype: torch.dtype) -> None:
        self._problem, self._dtype = problem, dtype
        # Otherwise the transform's range holds every product and sum as it is.
        self._scaled = dtype == torch.float32 and problem.dtype != torch.float16

    def transform(self, rows: Rows) -> Callable[[Tensor], Spectra]:
        from torchconv.kernels.fft import blocks

        problem, empty = self._problem, self._allocator(rows)
        gather = blocks.prepare_gather(
            problem.device, rows, problem.dtype, self._dtype, self._scaled
        )

        def run(tensor: Tensor) -> Spectra:
            pairs, exponents = empty()
            gather(tensor, pairs, exponents)
            return _on_pairs(torch.fft.fftn, pairs, "backward"), exponents

        return run

    def multiply(self, chunk: Chunk) -> Callable[[Spectra, Spectra], Spectra]:
        from torchconv.kernels.fft import product

        problem, empty = self._problem, self._allocator(chunk.result)
        # By channels alone, so that a new size compiles nothing. Samples and blocks count as many.
        k, c = problem.geometry.weight[0] // problem.geometry.groups, problem.geometry.weight[1]
        sides = {"forward": (4, k, c), "grad_input": (4, c, k), "grad_weight": (c, k, 4)}
        p, q, r = sides[problem.direction]
        # Scaling takes registers for each sum, so more of them would be slower.
        tile = min(next_power_of_2(p), 4), min(next_power_of_2(q), 2 if self._scaled else 4)
        points, forms = math.prod(chunk.result.lengths) // 2, (self._dtype, self._scaled)
        correlate = product.prepare(problem.device, chunk.product, points, tile, r > 1, *forms)

        def run(signal: Spectra, filter: Spectra) -> Spectra:
            result = empty()
            correlate(*signal, *filter, *result)
            return result

        return run

    def restore(self, rows: Rows) -> Restore:
        from torchconv.kernels.fft import blocks

        scatter = blocks.prepare_scatter(self._problem, rows, self._dtype, self._scaled)
        return lambda spectra, *ends: scatter(
            _on_pairs(torch.fft.ifftn, spectra[0], "forward"), spectra[1], *ends
        )

    def _allocator(self, rows: Rows) -> Callable[[], Spectra]:
        *others, last = rows.folded
        shape = rows.number * rows.radix, *(n for n in others if n > 1), last, 2
        pairs = Operand.packed(shape, "nchw", self._dtype)
        exponents = Operand.packed((rows.number,), "nchw", torch.int32)
        device, scaled = self._problem.device, self._scaled
        return lambda: (pairs.empty(device), exponents.empty(device) if scaled else None)


def _on_pairs(function: Callable[..., Tensor], pairs: Tensor, norm: str) -> Tensor:
    """`norm` names the other direction, so that no pass is spent on dividing."""
    result = function(torch.view_as_complex(pairs), dim=[*range(1, pairs.dim() - 1)], norm=norm)
    return torch.view_as_real(result.contiguous())


class WithOperators:
    """For tensors with any strides. It computes in float64, which needs no scaling."""

    COPIES = 4

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    def transform(self, rows: Rows) -> Callable[[Tensor], Spectra]:
        taken, placed = zip(*map(_overlap, rows.axes), strict=True)
        covered = (len(rows.samples), len(rows.channels), *map(_covered, rows.axes))
        empty = Operand.packed(covered, "nchw", torch.float64).empty
        rank = len(rows.axes)

        def run(tensor: Tensor) -> Spectra:
            tensor, blocks = tensor[_outer(rows)], empty(tensor.device).zero_()
            tensor = tensor.flip([*range(2, 2 + rank)]) if rows.reversed else tensor
            blocks[(..., *placed)].copy_(tensor[(..., *taken)])
            for dim, axis in enumerate(rows.axes, 2):
                blocks = blocks.unfold(dim, axis.extent, axis.hop)
            spectra = torch.fft.rfftn(blocks.movedim(1, 1 + rank), rows.lengths)
            return spectra.contiguous().view(rows.number, -1)

        return run

    def multiply(self, chunk: Chunk) -> Callable[[Spectra, Spectra], Spectra]:
        product = chunk.product
        g, p, q, r = product.sizes

        def viewed(spectra: Tensor, sizes: tuple[int, ...], steps: tuple[int, ...]) -> Tensor:
            points = spectra.shape[1]
            return spectra.as_strided((*sizes, points), (*(step * points for step in steps), 1))

        def run(signal: Tensor, filter: Tensor) -> Spectra:
            x = viewed(signal, (g, p, r), product.signal)
            w = viewed(filter.conj_physical(), (g, q, r), product.filter)
            if 1 in (p, q, r):
                sums = x.unsqueeze(2) * w.unsqueeze(1)
                sums = sums.sum(3) if r > 1 else sums.squeeze(3)
            else:
                sums = (x.permute(0, 3, 1, 2) @ w.permute(0, 3, 2, 1)).permute(0, 2, 3, 1)
            result = signal.new_empty(g * p * q, signal.shape[1])
            viewed(result, (g, p, q), product.result).copy_(sums)
            return result

        return run

    def restore(self, rows: Rows) -> Restore:
        taken, placed = zip(*map(_overlap, rows.axes), strict=True)
        rank, (*lengths, last), where = len(rows.axes), rows.lengths, (*_outer(rows), *taken)
        shape = len(rows.samples), *(axis.blocks for axis in rows.axes), len(rows.channels)
        # Samples, channels, and each axis's blocks before its places.
        order = [0, 1 + rank, *(dim for i in range(rank) for dim in (1 + i, 2 + rank + i))]

        def run(
            spectra: Tensor, bias: Tensor | None, residual: Tensor | None, result: Tensor
        ) -> None:
            blocks = torch.fft.irfftn(spectra.view(*shape, *lengths, last // 2 + 1), rows.lengths)
            blocks = blocks[(..., *(slice(axis.extent) for axis in rows.axes))].permute(order)
            total = blocks.reshape(shape[0], shape[-1], *map(_covered, rows.axes))[(..., *placed)]
            if bias is not None:
                total += bias[where[1]].view(-1, *[1] * rank)
            if residual is not None:
                total += residual[where]
            result[where].copy_(activations.apply(self._problem.activation, total, inplace=True))

        return run


def _outer(rows: Rows) -> tuple[slice, slice]:
    samples, channels = rows.samples, rows.channels
    return slice(samples.start, samples.stop), slice(channels.start, channels.stop)


def _covered(axis: Axis) -> int:
    return (axis.blocks - 1) * axis.hop + axis.extent


def _overlap(axis: Axis) -> tuple[slice, slice]:
    """The tensor's elements that the blocks hold, and their places in what the blocks cover."""
    first = max(cdiv(axis.start, axis.step), 0)
    count = max(min(cdiv(axis.start + _covered(axis), axis.step), axis.size) - first, 0)
    place = first * axis.step - axis.start
    return slice(first, first + count), slice(place, place + count * axis.step, axis.step)
