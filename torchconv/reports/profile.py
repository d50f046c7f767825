"""`profile`: where a model's convolutions spend their time."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from torchconv import functional
from torchconv.reports import floor, interception, timing, wording
from torchconv.reports.interception import Task
from torchconv.reports.results import Convolution, Profile, Row
from torchconv.tuning import measure

_logger = logging.getLogger("torchconv")


def profile(model: nn.Module, /, *inputs: Any, **keywords: Any) -> Profile:
    """Runs `model(*inputs, **keywords)` once, then times each convolution of that forward pass.

    The model need not be converted: a convolution that PyTorch ran is timed as torchconv would run
    it. The model's buffers and the random state are left as they were.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    _logger.info("running the model")
    with (
        torch.no_grad(),
        _uncompiled(),
        _restoring(model),
        _Watcher() as watcher,
        watcher.naming(model),
    ):
        model(*inputs, **keywords)
    if not watcher.seen:
        raise ValueError(f"this {type(model).__name__} ran no convolution on these inputs")

    rows, measured = [], {}
    for done, (name, task, converted) in enumerate(watcher.seen):
        key = (task.problem, task.policy)
        if key not in measured:
            _logger.info("timing %s", name, extra={"progress": (done, len(watcher.seen))})
            measured[key] = _measure(task)
        rows.append(replace(measured[key], name=name, converted=converted))
    total = sum(row.time_us for row in rows)
    devices = dict.fromkeys(wording.device(seen.task.problem.device) for seen in watcher.seen)
    return Profile(
        device=", ".join(devices),
        time_us=total,
        pytorch_time_us=_sum(row.pytorch_time_us for row in rows),
        floor_us=_sum(row.floor_us for row in rows),
        rows=[replace(row, share=row.time_us / total) for row in rows],
    )


@torch.no_grad()
def _measure(task: Task) -> Row:
    problem, policy = task.problem, task.policy
    interception.require_measurable(problem.first.dtype, problem.device)
    sets = measure.rotation(task.operands())
    choice, measured = timing.of_choice(task, sets)
    time_us, pytorch_us = measured.device * 1e6, timing.pytorch_us(task, sets)
    least = floor.floor(problem, policy)
    return Row(
        name="",
        convolution=Convolution.of(problem, policy),
        converted=True,
        algorithm=choice.name,
        layout=choice.layout,
        share=1.0,
        time_us=time_us,
        pytorch_time_us=pytorch_us,
        speedup=pytorch_us and pytorch_us / time_us,
        floor_us=least.time_us if least else None,
        times_floor=time_us / least.time_us if least else None,
    )


def _sum(values: Iterable[float | None]) -> float | None:
    terms = list(values)
    return None if None in terms else sum(filter(None, terms))


def _uncompiled() -> contextlib.AbstractContextManager[None]:
    """Compiled code hides its layers. Without Dynamo loaded there is none, and loading is slow."""
    loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if loaded else contextlib.nullcontext()


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """In training mode a forward pass updates running statistics and draws dropout masks."""
    saved = [(b, b.clone()) for b in model.buffers() if not nn.parameter.is_lazy(b)]
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        for buffer, before in saved:
            # Writing to one that is unchanged would invalidate a graph that has saved it.
            if not buffer.is_meta and buffer.shape == before.shape and not buffer.equal(before):
                buffer.copy_(before)


class _Seen(NamedTuple):
    name: str
    task: Task
    converted: bool


class _Watcher(interception.Interceptor):
    def __init__(self) -> None:
        super().__init__()
        self.seen: list[_Seen] = []
        self._names: list[str] = []

    @contextlib.contextmanager
    def naming(self, model: nn.Module) -> Iterator[None]:
        """Keeps track of which of the model's modules is running."""

        def enter(name: str, *_: object) -> None:
            self._names.append(name)

        def leave(*_: object) -> None:
            self._names.pop()

        self._names = [type(model).__name__]
        with contextlib.ExitStack() as hooks:
            for name, module in model.named_modules():
                if name and not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
                    hooks.enter_context(module.register_forward_hook(leave))
            yield

    def handle(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = operator(*arguments, **keywords)
        aten = torch.ops.aten
        if operator is torch.ops.torchconv.run_pass.default:
            self.seen.append(_Seen(self._names[-1], interception.task_of(arguments), True))
        elif operator in (aten.convolution.default, aten._convolution.default):
            found = interception.passes_of(partial(_as_torchconv, *arguments[:9]))
            self.seen += [_Seen(self._names[-1], task, False) for task, _ in found]
        return result


def _as_torchconv(*arguments: Any) -> None:
    """Makes the call that stands for aten.convolution's arguments."""
    input, weight, bias, stride, padding, dilation, transposed, output_padding, groups = arguments
    function = getattr(functional, f"conv{'_transpose' if transposed else ''}{weight.dim() - 2}d")
    extra = {"output_padding": output_padding} if transposed else {}
    function(input, weight, bias, stride, padding, dilation=dilation, groups=groups, **extra)
