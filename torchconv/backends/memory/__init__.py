"""Our kernels for the passes between convolutions. `pytorchs.py` has the ones to beat."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torchconv import kernels
from torchconv.backends import staging
from torchconv.backends.memory import chains
from torchconv.backends.protocol import Candidate, Effort, Plan
from torchconv.errors import Refusal
from torchconv.memory_problem import ChainProblem, MemoryInputs, MemoryOutputs, MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import Activation, Operand

NAME = "memory"

# Gives a routine for a problem whose large tensors are laid out alike, and its scratch bytes.
_Prepare = Callable[[MemoryProblem], tuple[Callable[[MemoryInputs, MemoryOutputs], None], int]]


def candidates(problem: MemoryProblem, policy: Policy, effort: Effort) -> Iterator[Candidate]:
    if isinstance(problem, ChainProblem):
        name, builder = chains.generated(problem)
        yield Candidate(f"{NAME}:{name}", "nhwc", Effort.HEURISTIC, builder)
        return
    small = [t for t in problem.inputs if t and t not in problem.factors]
    if not all(operand.layouts for operand in small):
        raise Refusal("it takes packed and aligned parameters and statistics")
    if any(t.dtype not in kernels.DTYPES for t in (*problem.factors, problem.result)):
        raise Refusal("it takes floats of 16 or 32 bits")
    kernels.require(problem.device)
    settings, layout = problem.settings, problem.result.layouts[-1]
    if settings.operation == "copy":
        name, build = "copy", partial(_plan, problem, problem, _copy)
    elif settings.operation == "upsample":
        name, build = "repeat", partial(_plan, problem, _alike(problem), _upsample)
    else:
        from torchconv.kernels.norm import backward, forward, tiles

        walk = tiles.Walk(problem)
        prepare = partial(
            (forward if problem.direction == "forward" else backward).prepare, walk=walk
        )
        # Each tile is other code, and so needs a check of its own.
        name = f"norm_{walk.tile.rows}x{walk.tile.columns}{'_small' * bool(walk.parts)}"
        build = partial(_plan, problem, _alike(problem), prepare)
    yield Candidate(f"{NAME}:{name}", layout, Effort.HEURISTIC, build)


def _alike(problem: MemoryProblem) -> MemoryProblem:
    result = problem.result

    def packed(operand: Operand) -> Operand:
        shared = [way for way in result.layouts if way in operand.layouts]
        return (
            operand if shared else Operand.packed(operand.shape, result.layouts[-1], operand.dtype)
        )

    return replace(problem, inputs=problem.inputs.with_factors(*map(packed, problem.factors)))


def _plan(problem: MemoryProblem, inner: MemoryProblem, prepare: _Prepare) -> Plan:
    routine, scratch = prepare(inner)
    device, pairs = problem.device, [*zip(problem.factors, inner.factors, strict=True)]
    copies = [None if have == want else staging.copying(device, have, want) for have, want in pairs]
    scratch += sum(want.nbytes for have, want in pairs if have != want)

    def write(inputs: Any, outputs: Any) -> None:
        if any(copies):
            steps = zip(copies, inputs.factors, strict=True)
            inputs = inputs.with_factors(*(copy(t) if copy else t for copy, t in steps))
        routine(inputs, outputs)

    def run(inputs: Any) -> Any:
        outputs = MemoryOutputs._make([t and t.empty(device) for t in problem.outputs])
        write(inputs, outputs)
        return outputs

    return Plan(run, scratch, write, tensor_cores=False, deterministic=True, own_kernels=True)


def _upsample(problem: MemoryProblem) -> Any:
    from torchconv.kernels.copy import upsample

    return upsample.prepare(problem), 0


def _copy(problem: MemoryProblem) -> Any:
    from torchconv.kernels.copy import transfer

    copy = transfer.prepare(
        problem.device, problem.source, problem.result, None, None, Activation()
    )
    return lambda inputs, outputs: copy(inputs.source, None, None, outputs.result), 0
