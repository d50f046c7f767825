"""Finds the passes that some code runs, by watching the dispatcher.

A report thus describes the very problem that the call poses, after autocast, padding and all else.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchconv import _torch, config, rounding
from torchconv.policy import Policy, TorchFlags
from torchconv.problem import EIGHT_BIT, Inputs, Operand, Problem
from torchconv.quantized import ops as quantized
from torchconv.runtime.passes import Pass
from torchconv.tuning import precision, quantized_data

_RUN_QUANTIZED_PASS = torch.ops.torchconv.run_quantized_pass.default
PASS_OPERATORS = (torch.ops.torchconv.run_pass.default, _RUN_QUANTIZED_PASS)


class Task(NamedTuple):
    """A problem, and the options that it came with."""

    problem: Problem
    options: dict[str, Any]

    @property
    def policy(self) -> Policy:
        policy = Policy.resolve(self.options, self.problem, TorchFlags.read())
        return precision.settle(self.problem, policy)

    def operands(self) -> Inputs:
        """Test data for it."""
        problem, device = self.problem, self.problem.device
        if problem.quantized:
            return quantized_data.operands(problem, seed=0)
        return problem.inputs.map(lambda operand: generate(operand, device))


def generate(operand: Operand, device: torch.device) -> Tensor:
    """Random values, as zeros draw less power and so run faster. The global generator is spared."""
    span = 1 + sum((n - 1) * s for n, s in zip(operand.shape, operand.strides, strict=True))
    dtype, spread = operand.dtype, 0.1
    if dtype in EIGHT_BIT:
        dtype, spread = torch.float16, quantized_data.spread(dtype)
    memory = torch.empty(span if operand.numel else 0, dtype=dtype, device=device)
    memory.normal_(0, spread, generator=torch.Generator(device).manual_seed(span))
    return rounding.saturate(memory, operand.dtype).as_strided(operand.shape, operand.strides)


def require_measurable(dtype: torch.dtype, device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"torchconv can time a CPU or a CUDA device, and not {device}")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError(f"device is {device}, but torch {torch.__version__} finds no GPU")
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("nothing can be timed while a CUDA graph is being captured")
    if dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16, *EIGHT_BIT):
        valid = "float64, float32, float16, bfloat16, int8 or float8_e4m3fn"
        raise ValueError(f"reports need {valid}, and not {dtype}")


class Interceptor(_torch.watcher()):  # type: ignore[misc]
    """Hands each operator to `handle`, with composite ones already expanded."""

    def handle(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # They arrive whole where autograd is bypassed, as in inference mode.
        if "conv" in func.name():
            with self:
                result = func.decompose(*args, **(kwargs or {}))
            if result is not NotImplemented:
                return result
        return self.handle(func, args, kwargs or {})


def task_of(operator: Any, arguments: tuple[Any, ...]) -> tuple[Task, Inputs]:
    """From a call of one of `PASS_OPERATORS`."""
    if operator is _RUN_QUANTIZED_PASS:
        site, inputs = quantized.site_of(arguments), quantized.inputs_of(*arguments[:7])
        return Task(site.problem(inputs), config.decode(site.spec.options)), inputs
    spec = Pass.of(arguments[4:])
    inputs = Inputs.of(spec.direction, *arguments[:4])
    return Task(spec.problem(inputs), config.decode(spec.options)), inputs


class _DryRun(Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[tuple[Task, Inputs]] = []

    def handle(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if operator not in PASS_OPERATORS:
            return operator(*arguments, **keywords)
        task, inputs = task_of(operator, arguments)
        self.found.append((task, inputs))
        return task.problem.result.empty(task.problem.device)


def passes_of(call: Callable[[], object]) -> list[tuple[Task, Inputs]]:
    """The passes that `call` asks for. None of them runs, so their results hold garbage."""
    with _DryRun() as dry_run:
        call()
    return dry_run.found
