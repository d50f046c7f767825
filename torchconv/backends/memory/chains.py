"""The plans for a chain: generated kernels, and PyTorch's operators until those are compiled."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchconv import _torch, kernels
from torchconv.backends import staging
from torchconv.backends.protocol import Plan
from torchconv.chain import value_of
from torchconv.kernels.chain import launches
from torchconv.kernels.common.sizes import cdiv
from torchconv.memory_problem import ChainProblem, MemoryInputs, MemoryOutputs, MemoryProblem

# PyTorch's plan computes in float32, and so takes a large tensor in slabs, to need no more memory
# than the model's own operations on 16 bits.
_SLABS, _LEAST_SLAB = 8, 2**21


def generated(problem: ChainProblem) -> tuple[str, Callable[[], Plan]]:
    """A name, which tells its code from other code that would need a check, and its builder."""
    launches.require(problem)
    kernels.require(problem.device)
    from torchconv.kernels.chain.piece import Piece
    from torchconv.kernels.norm.tiles import Walk

    pieces = [Piece(problem, launch) for launch in launches.of(problem)]
    norms, given = problem.norms, problem.chain.measured
    walks = {value: Walk(norm) for value, norm in norms.items() if value not in given}
    code = [piece.digest for piece in pieces], [(w.tile, w.divisors) for w in walks.values()]
    return f"chain_{zlib.crc32(str(code).encode()):08x}", partial(_plan, problem, pieces, walks)


def _plan(problem: ChainProblem, pieces: Sequence[Any], walks: Mapping[int, Any]) -> Plan:
    measures = {value: _measuring(problem.norms[value], walk) for value, walk in walks.items()}
    steps = [(piece.prepare(), piece.tensors, piece.norms) for piece in pieces]
    sources = {value: problem.chain.op(value)[1] for value in measures}

    def write(inputs: Any, outputs: Any) -> None:
        found = {value: problem.given(value, inputs) for value in problem.chain.measured}
        for value, (measure, _) in measures.items():
            found[value] = measure(inputs[sources[value]])
        for launch, tensors, norms in steps:
            statistics = (tensor for value in norms for tensor in found[value])
            launch(*(inputs[at] for at in tensors), *statistics, outputs.result)

    def run(inputs: Any) -> Any:
        outputs = MemoryOutputs(problem.result.empty(problem.device))
        write(inputs, outputs)
        return outputs

    scratch = sum(nbytes for _, nbytes in measures.values())
    return Plan(run, scratch, write, tensor_cores=False, deterministic=True, own_kernels=True)


def _measuring(norm: MemoryProblem, walk: Any) -> tuple[Callable[[Tensor], Any], int]:
    """A function that gives a tensor's mean and rstd, and the bytes that it allocates."""
    from torchconv.kernels.norm import forward

    copy = None if norm.source.layouts else staging.copying(norm.device, norm.source, norm.result)
    routine, scratch = forward.measuring(replace(norm, inputs=MemoryInputs(norm.result)), walk)

    def measure(source: Tensor) -> Any:
        found = [norm.outputs.mean.empty(norm.device) for _ in range(2)]
        routine(MemoryInputs(copy(source) if copy else source), MemoryOutputs(None, *found))
        return found

    return measure, scratch + 2 * norm.outputs.mean.nbytes + (norm.result.nbytes if copy else 0)


class Parts:
    """Computes any part of a chain's pieces with PyTorch's operators, in `dtype`."""

    def __init__(
        self, problem: ChainProblem, tensors: Sequence[Tensor], dtype: torch.dtype
    ) -> None:
        self._chain, self._dtype = problem.chain, dtype
        self._tensors = [
            t.view(its.shape) for t, its in zip(tensors, problem.operands, strict=False)
        ]
        self._moments = {}  # by sample and channel
        for value, norm in problem.norms.items():
            source = tensors[self._chain.op(value)[1]]
            pair = problem.given(value, tensors) or moments(norm, source, dtype)
            shape = *source.shape[:2], *[1] * (source.dim() - 2)
            self._moments[value] = [
                t.to(dtype)[..., None].expand(-1, -1, norm.group).reshape(shape) for t in pair
            ]

    def of(self, piece: int, cut: Callable[[Tensor], Tensor]) -> Tensor:
        """`cut` takes the part from a tensor of the result's rank, and leaves all its channels."""
        chain, values = self._chain, self._chain.needed(piece)
        known = {value: cut(self._tensors[value]) for value in values if value < chain.count}
        known |= {value: known[chain.op(value)[1]] for value in chain.named(["channels"], values)}
        for value in chain.named(["group_norm"], values):
            mean, rstd = map(cut, self._moments[value])
            known[value] = (known[chain.op(value)[1]] - mean).mul_(rstd)
        return value_of(chain, piece, known, self._tensors[0].dim(), self._dtype)


def moments(norm: MemoryProblem, source: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mean and rstd, by sample and group."""
    grouped, axes = source.unflatten(1, (norm.settings.groups, -1)), [*range(2, source.dim() + 1)]
    found = [
        torch.var_mean(slab.to(dtype), axes, correction=0)
        for slab in grouped.chunk(_slabs(source.numel()), 1)
    ]
    variance, mean = (torch.cat(slabs, 1) for slabs in zip(*found, strict=True))
    return mean, (variance + norm.settings.eps).rsqrt()


def _slabs(elements: int) -> int:
    return min(cdiv(elements, _LEAST_SLAB), _SLABS)


def pytorchs(problem: ChainProblem) -> Plan:
    chain = problem.chain

    def run(inputs: Any) -> Any:
        with _torch.without_autocast():
            parts, offset = Parts(problem, inputs, torch.float32), 0
            inner = result = problem.result.empty(problem.device)
            for axis, (before, after) in enumerate(chain.padding, 2):
                inner = inner.narrow(axis, before, inner.shape[axis] - before - after)
            for piece in chain.pieces:
                size = problem.shapes[piece][chain.axis]
                _fill(inner.narrow(chain.axis, offset, size), partial(parts.of, piece))
                offset += size
            for axis, sides in enumerate(chain.padding, 2):
                _pad(result, axis, *sides, chain.mode)
        return MemoryOutputs(result)

    return Plan(run, None, is_pytorchs=True)


def _fill(target: Tensor, part: Callable[..., Tensor]) -> None:
    axis = max((0, *range(2, target.dim())), key=target.size)
    step = cdiv(target.shape[axis], _slabs(target.numel()))
    for start in range(0, target.shape[axis], step):
        cut = partial(_slab, axis, start, min(step, target.shape[axis] - start))
        cut(target).copy_(part(cut))


def _slab(axis: int, start: int, length: int, tensor: Tensor) -> Tensor:
    return tensor.narrow(axis, start, length) if tensor.shape[axis] > 1 else tensor


def _pad(result: Tensor, axis: int, before: int, after: int, mode: str) -> None:
    """Fills both ends of one axis from what lies between them."""
    end = result.shape[axis] - after
    for start, length, sources in (
        (0, before, {"replicate": before, "reflect": before + 1, "circular": end - before}),
        (end, after, {"replicate": end - 1, "reflect": end - 1 - after, "circular": before}),
    ):
        if length and mode == "constant":
            result.narrow(axis, start, length).zero_()
        elif length:
            source = result.narrow(axis, sources[mode], 1 if mode == "replicate" else length)
            source = source.flip(axis) if mode == "reflect" else source.clone()
            result.narrow(axis, start, length).copy_(source)
