"""A pass between convolutions, apart from its tensors, and the site that runs it."""

from __future__ import annotations

import json
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchconv import config, tuning
from torchconv.chain import Chain
from torchconv.memory_problem import (
    ChainInputs,
    ChainProblem,
    MemoryInputs,
    MemoryOutputs,
    MemoryProblem,
    Settings,
)
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import Activation, Layout, Operand
from torchconv.runtime import recording
from torchconv.runtime.passes import Site

# The places among `MemoryInputs` of those that a pass may write to.
STATE = (3, 4, 5)


class MemoryPass(NamedTuple):
    direction: Literal["forward", "grad_input"]
    settings: Settings
    layout: Layout  # of the result
    dtype: str  # of the result
    options: str
    with_parameters: bool = False  # whether a backward pass gives their gradients too

    def text(self) -> str:
        return json.dumps(self, separators=(",", ":"))

    @staticmethod
    def read(text: str) -> MemoryPass:
        direction, (*plain, activation, scales), *rest = json.loads(text)
        fields: Any = (*plain, Activation(*activation), tuple(scales))
        return MemoryPass(direction, Settings(*fields), *rest)

    def problem(self, inputs: MemoryInputs) -> MemoryProblem:
        given = MemoryInputs._make([t if t is None else Operand.of(t) for t in inputs])
        (batch, channels, *spatial), settings = given.source.shape, self.settings
        forward = self.direction == "forward"
        for axis, scale in enumerate(settings.scales):
            spatial[axis] = spatial[axis] * scale if forward else spatial[axis] // scale
        result = Operand.packed(
            (batch, channels, *spatial), self.layout, getattr(torch, self.dtype)
        )
        moments = vector = None
        if forward and settings.measures:
            shape = (1 if settings.spans_batch else batch, settings.groups)
            moments = Operand.packed(shape, "nchw", torch.float32)
        if self.with_parameters:
            vector = Operand.packed((channels,), "nchw", given.weight.dtype)
        outputs = MemoryOutputs(result, moments, moments, vector, vector)
        return MemoryProblem(self.direction, settings, inputs.source.device, given, outputs)


class ChainPass(NamedTuple):
    chain: Chain
    options: str

    def problem(self, inputs: ChainInputs) -> ChainProblem:
        return ChainProblem.of(self.chain, ChainInputs(map(Operand.of, inputs)), inputs[0].device)


class MemorySite(Site):
    __slots__ = ()
    spec: Any

    def compute(self, inputs: Any) -> MemoryOutputs:
        choice = self._final or self._choose(inputs)
        outputs: Any = choice.plan.run(inputs)
        for calls in recording.thread.records:
            if isinstance(calls, recording.Everything):
                calls.append(_describe(self._posed[0], choice, choice is self._final))
        return outputs

    def outputs(self, *tensors: Tensor | None) -> Any:
        """Those that it has, for inputs in their order."""
        return [tensor for tensor in self.compute(MemoryInputs(*tensors)) if tensor is not None]

    def problem(self, inputs: Any) -> Any:
        return self.spec.problem(inputs)

    def _for_trials(self, inputs: Any) -> Any:
        return MemoryInputs._make(with_spare_state(inputs))

    def _pose(self, inputs: Any) -> Any:
        problem, given = self.spec.problem(inputs), config.decode(self.spec.options)
        options = {name: given[name] for name in ("search", "deterministic") if name in given}
        policy = Policy.resolve(options | {"tensor_cores": False}, problem, TorchFlags.read())
        self._posed = problem, policy
        return self._posed


class ChainSite(MemorySite):
    __slots__ = ()

    @property
    def is_generated(self) -> bool:
        """Whether it has settled on kernels of ours. PyTorch's plan is too long for a tape."""
        return self._final is not None and self._final.plan.own_kernels

    def outputs(self, *tensors: Tensor | None) -> Any:
        return self.compute(ChainInputs(tensors))[:1]

    def problem(self, inputs: Any) -> Any:
        return self._pose(inputs)[0]

    def _for_trials(self, inputs: Any) -> Any:
        return inputs

    def _pose(self, inputs: Any) -> Any:
        return self._posed or super()._pose(inputs)


def with_spare_state(tensors: Any) -> list[Any]:
    """With copies of those that a pass may write to."""
    return [t.clone() if at in STATE and t is not None else t for at, t in enumerate(tensors)]


def _describe(problem: Any, choice: tuning.Choice, final: bool) -> recording.Call:
    shapes = problem.sizes, problem.result.shape
    input, output = shapes if problem.direction == "forward" else shapes[::-1]
    return recording.Call(
        direction=problem.direction,
        algorithm=choice.name,
        backend=choice.backend,
        workspace_bytes=choice.plan.workspace_bytes,
        layout=choice.layout,
        precision=str(problem.dtype).removeprefix("torch."),
        accumulate="float32",
        input_shape=input,
        weight_shape=problem.inputs.weight.shape if problem.inputs.weight else (),
        output_shape=output,
        stride=(),
        padding=(),
        dilation=(),
        groups=problem.settings.groups,
        transposed=False,
        final=final,
        operation=problem.settings.operation,
    )
