"""A choice as plain data: what was chosen, for which problem, under which options and on what."""

from __future__ import annotations

import functools
import math
import platform
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch

import torchconv
from torchconv.backends import rules, uneven
from torchconv.jit import versions
from torchconv.memory_problem import ChainProblem, MemoryProblem
from torchconv.policy import Policy
from torchconv.problem import Layout, Operand, Problem

# A choice also serves inputs up to this many times larger or smaller. It is under 4, so that the
# levels of a U-Net or a feature pyramid each get a search of their own.
_REACH = 3
_OPERANDS = ("first", "second", "result", "bias", "residual")
_SCALES = ("scale", "residual_scale", "out_scale")


@dataclass(frozen=True)
class Question:
    """All that a choice depends on."""

    device: str
    cudnn: int | None
    problem: dict[str, Any]
    options: dict[str, Any]

    @staticmethod
    def of(problem: Problem, policy: Policy) -> Question:
        described = _describe(problem)
        if rules.is_large(problem, policy):
            # What is right below the limits of 32-bit indexes need not be right above them.
            described["large"] = True
        asked = *_machine(problem.device), described, _demands(policy)
        if "padding_after" in described:
            return Uneven(*asked, Question.of(uneven.evened(problem), policy))
        return Question(*asked)

    @functools.cached_property
    def key(self) -> Hashable:
        return _frozen([self.device, self.cudnn, self.problem, self.options])

    @functools.cached_property
    def layer(self) -> Hashable:
        """The key without what changes from one input to the next."""
        problem = self.problem | {"input": len(self.problem["input"])}
        for name in _OPERANDS:
            if isinstance(operand := problem.get(name), dict) and "strides" in operand:
                problem[name] = operand | {"strides": None}
        return _frozen([self.device, self.cudnn, problem, self.options])

    def unmeasured(self) -> Question:
        """About the same layer without statistics."""
        return replace(self, problem={n: v for n, v in self.problem.items() if n != "statistics"})

    def is_near(self, other: Question) -> bool:
        """For two questions about one layer."""
        pairs = zip(self.problem["input"], other.problem["input"], strict=True)
        ratios = [mine / theirs for mine, theirs in pairs]
        return all(1 / _REACH <= ratio <= _REACH for ratio in (*ratios, math.prod(ratios)))


@dataclass(frozen=True)
class Uneven(Question):
    on_copy: Question  # the same layer with its input padded first

    def unmeasured(self) -> Question:
        return replace(
            self, problem=super().unmeasured().problem, on_copy=self.on_copy.unmeasured()
        )


@dataclass(frozen=True)
class Entry(Question):
    algorithm: str
    layout: Layout
    search: str  # the kind that chose it
    software: str  # what it was checked with


def answer(question: Question, algorithm: str, layout: Layout, search: str) -> Entry:
    asked = question.device, question.cudnn, question.problem, question.options
    return Entry(*asked, algorithm, layout, search, software())


def software() -> str:
    ours = f"torchconv {torchconv.__version__} ({versions.source('backends', 'jit', 'kernels')})"
    return f"{ours}, torch {torch.__version__}, triton {versions.triton()}"


@functools.cache
def _machine(device: torch.device) -> tuple[str, int | None]:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device), versions.cudnn() or None
    if device.type == "cpu":
        return f"cpu {platform.machine()} {torch.backends.cpu.get_cpu_capability()}", None
    return device.type, None


def _describe_memory(problem: MemoryProblem) -> dict[str, Any]:
    settings, names = problem.settings, {"source": "first", "grad": "second"}
    operands = problem.inputs._asdict() | {"result": problem.result}
    return {
        "operation": settings.operation,
        "direction": problem.direction,
        "input": list(problem.sizes),
        "channels": problem.sizes[1],
        "groups": settings.groups,
        "measures": settings.measures,
        "scales": list(settings.scales),
        "activation": settings.activation.name,
        "outputs": sum(map(bool, problem.outputs)),
        **{names.get(n, n): _describe_operand(t) for n, t in operands.items() if t},
    }


def _describe_chain(problem: ChainProblem) -> dict[str, Any]:
    """The name of a chain's plan tells how its tensors lie."""
    return {
        "operation": "chain",
        "direction": problem.direction,
        "input": list(problem.sizes),
        "channels": problem.sizes[1],
        "chain": problem.chain.text,
        "tensors": [str(operand.dtype).removeprefix("torch.") for operand in problem.inputs],
        "first": {"dtype": str(problem.source.dtype).removeprefix("torch.")},
    }


def _describe(problem: Problem) -> dict[str, Any]:
    if isinstance(problem, ChainProblem):
        return _describe_chain(problem)
    if isinstance(problem, MemoryProblem):
        return _describe_memory(problem)
    geometry = problem.geometry
    shapes = ("input", "weight", "stride", "padding", "dilation")
    described = (*problem.factors, problem.result, problem.bias, problem.residual)
    operands = dict(zip(_OPERANDS, described, strict=True))
    scales = {name: getattr(problem, name) for name in _SCALES}
    return {
        "direction": problem.direction,
        "transposed": problem.transposed,
        **{name: list(getattr(geometry, name)) for name in shapes},
        **({"padding_after": list(geometry.uneven)} if geometry.uneven else {}),
        "groups": geometry.groups,
        **{name: _describe_operand(operand) for name, operand in operands.items() if operand},
        **{name: "tensor" if s.numel == 1 else "channel" for name, s in scales.items() if s},
        **({"statistics": problem.mean.shape[1]} if problem.mean else {}),
        "activation": problem.activation.name,
        "slope": problem.activation.slope if math.isfinite(problem.activation.slope) else None,
    }


def _describe_operand(operand: Operand) -> dict[str, Any]:
    dtype = str(operand.dtype).removeprefix("torch.")
    if layouts := operand.layouts:
        return {"dtype": dtype, "layout": layouts[0] if len(layouts) == 1 else "both"}
    return {"dtype": dtype, "strides": list(operand.strides), "aligned": operand.addressable}


def _demands(policy: Policy) -> dict[str, Any]:
    names = ("algorithm", "layout", "precision", "accumulate", "tensor_cores", "workspace_limit")
    values = {name: getattr(policy, name) for name in (*names, "transforms")}
    return {
        name: "unlimited" if value == math.inf else value
        for name, value in values.items()
        if value is not None
    }


def _frozen(value: Any) -> Hashable:
    """Equal however an editor orders the keys or writes the numbers."""
    if isinstance(value, dict):
        return tuple(sorted((name, _frozen(part)) for name, part in value.items()))
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
