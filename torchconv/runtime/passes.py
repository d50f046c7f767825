"""A pass of a convolution, apart from its tensors, and the site that runs it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchconv import config, tuning
from torchconv.policy import Policy, TorchFlags, raw_torch_flags
from torchconv.problem import (
    Activation,
    Direction,
    Geometry,
    Inputs,
    Layout,
    Operand,
    Problem,
    Shape,
    user_direction,
)
from torchconv.runtime import native, recording, sites, tape
from torchconv.tuning.memo import Memo

_policies: Memo[Policy] = Memo()


class Pass(NamedTuple):
    """Its fields are the arguments of torch.ops.torchconv.run_pass that follow the tensors."""

    direction: Direction
    transposed: bool
    result_shape: Shape
    result_layout: Layout
    stride: Shape
    padding: Shape  # If it is uneven, what goes before each axis and then what goes after each.
    dilation: Shape
    groups: int
    activation_name: str
    slope: float
    options: str

    @staticmethod
    def of(fields: Sequence[Any]) -> Pass:
        """The dispatcher hands over lists where a Pass has tuples."""
        return Pass._make([tuple(field) if type(field) is list else field for field in fields])

    @property
    def activation(self) -> Activation:
        return Activation(self.activation_name, self.slope)

    def without_activation(self) -> Pass:
        return self._replace(activation_name="none", slope=0.0)

    def problem(self, inputs: Inputs, eps: float = 0.0) -> Problem:
        device = inputs.factors[0].device
        operands = inputs.map(Operand.of)
        one, other = (operand.shape for operand in operands.factors)
        input, weight = {
            "forward": (one, other),
            "grad_input": (self.result_shape, other),
            "grad_weight": (other, self.result_shape),
        }[self.direction]
        before, after = self.padding[: len(self.stride)], self.padding[len(self.stride) :]
        steps = (self.stride, before, self.dilation, self.groups, () if after == before else after)
        geometry = Geometry(input, weight, *steps)
        result = Operand.packed(self.result_shape, self.result_layout, operands.factors[0].dtype)
        fields = (result, *operands, self.activation, self.transposed, eps)
        problem = Problem(self.direction, geometry, device, *fields)
        # The extension checks no shapes, so this is the last place to catch a direct call of
        # the operator with tensors that don't fit together.
        if (
            (one, other, result.shape) != (*geometry.shapes(self.direction).values(),)
            or (problem.bias and problem.bias.shape != result.shape[1:2])
            or (problem.residual and problem.residual.shape != result.shape)
            or (problem.mean and not _can_measure(problem))
            or {tensor.device for tensor in inputs if tensor is not None} != {device}
            or input[1] != weight[1] * self.groups
        ):
            raise RuntimeError(f"the tensors of {problem} do not fit {self}")
        return problem


def _can_measure(problem: Problem) -> bool:
    (batch, channels, *_), groups = problem.result.shape, problem.mean.shape[-1]
    wanted = Operand.packed((batch, groups), "nchw", torch.float32)
    return problem.mean == problem.rstd == wanted and channels % groups == 0


class Site:
    """A pass on tensors of one description. It keeps its plan, so a warm call decides nothing."""

    __slots__ = ("_final", "_interim", "_layer", "_posed", "derivative", "eps", "key", "spec")

    def __init__(self, spec: Pass, eps: float = 0.0) -> None:
        self.spec = spec
        self.eps = eps  # of its result's statistics, if it takes those
        self.key: Hashable = None  # under which `sites` keeps it
        self.derivative: Any = None  # the frontend's, once a gradient was wanted
        self._final: tuning.Choice | None = None
        self._interim: Any = None  # tuning's, until then
        self._posed: Any = None  # its problem and its policy
        self._layer: Any = None  # tuning's, which serves its other sizes

    @property
    def is_interim(self) -> bool:
        return self._interim is not None

    def resized(self, *tensors: Tensor | None) -> Site | None:
        """The site of the same call at a new size, if tuning has a formula for its plan.

        The tensors have the ranks, dtypes, device and alignment of this one's.
        """
        self._layer = self._layer or (self._posed and tuning.layer_of(*self._posed))
        answer = self._layer and self._layer.at_once(Inputs.of(self.spec.direction, *tensors))
        if not answer:
            return None
        (choice, calls, _), shape = answer
        site = Site(self.spec._replace(result_shape=shape), self.eps)
        site._interim = tuning.Brief(choice, calls, self._layer.problem.on_gpu)
        return site

    def outputs(self, *tensors: Tensor | None) -> tuple[Tensor]:
        """`run`, for tensors in the operator's order."""
        return (self.run(Inputs.of(self.spec.direction, *tensors)),)

    def run(self, inputs: Inputs) -> Tensor:
        choice = self._final or self._choose(inputs)
        try:
            result, failure = choice.plan.run(inputs).result, None
        except torch.OutOfMemoryError as error:
            failure = str(error)
        if failure is not None:
            # Outside the handler, whose traceback holds on to whatever the plan had allocated.
            choice = self._choose_again(choice, failure, inputs)
            result = choice.plan.run(inputs).result
        for calls in recording.thread.records:
            problem, policy = self._posed or self._pose(inputs)
            calls.append(_describe(problem, policy, choice, choice is self._final))
        return result

    def problem(self, inputs: Inputs) -> Problem:
        return self.spec.problem(inputs, self.eps)

    def _choose(self, inputs: Inputs) -> tuning.Choice:
        tape.postpone("its plan is not settled")
        if choice := self._interim and self._interim.serve():
            return choice
        choice, final, self._interim = tuning.start(*self._pose(inputs), self._for_trials(inputs))
        self._final = choice if final else None
        if isinstance(self._interim, tuning.Brief):
            sites.keep_briefly(self.key)
        return choice

    def _choose_again(self, choice: tuning.Choice, failure: str, inputs: Inputs) -> tuning.Choice:
        """The plan was chosen for the memory that was free then, often before a model filled it."""
        tape.postpone("it ran out of memory")
        could_need_less = choice.plan.workspace_bytes != 0
        other = could_need_less and tuning.choose_again(*self._pose(inputs), inputs)
        if not other:
            raise torch.OutOfMemoryError(failure)
        native.forget()
        self._final, self._interim = None if other.unproven else other, None
        return other

    def _for_trials(self, inputs: Inputs) -> Inputs:
        """Those that candidates may be run on."""
        return inputs

    def _pose(self, inputs: Inputs) -> tuple[Problem, Policy]:
        problem = self.problem(inputs)
        options, flags = self.spec.options, raw_torch_flags()
        kind = problem.direction, problem.transposed, problem.mean is None
        key = options, flags, *kind, problem.device, problem.dtype
        policy = _policies.get(key) or _policies.put(
            key, Policy.resolve(config.decode(options), problem, TorchFlags.read())
        )
        self._posed = problem, policy
        return self._posed


def site_of(spec: Pass, *tensors: Tensor | None) -> Site:
    return sites.find(spec, tensors, Site, spec) or Site(spec)


def _describe(
    problem: Problem, policy: Policy, choice: tuning.Choice, final: bool
) -> recording.Call:
    geometry = problem.geometry
    input, output = geometry.input, geometry.output
    return recording.Call(
        direction=user_direction(problem.direction, problem.transposed),
        algorithm=choice.name,
        backend=choice.backend,
        workspace_bytes=choice.plan.workspace_bytes,
        layout=choice.layout,
        precision=choice.precision,
        accumulate=policy.accumulate,
        input_shape=output if problem.transposed else input,
        weight_shape=geometry.weight,
        output_shape=input if problem.transposed else output,
        stride=geometry.stride,
        padding=geometry.spelled_padding,
        dilation=geometry.dilation,
        groups=geometry.groups,
        transposed=problem.transposed,
        final=final,
    )
