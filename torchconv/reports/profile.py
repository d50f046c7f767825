"""`profile`: where a model spends its time."""

from __future__ import annotations

import contextlib
import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchconv import tuning
from torchconv.frontend import calls
from torchconv.model import entries
from torchconv.model.quantization.weights import Weights
from torchconv.reports import floor, interception, step, timing
from torchconv.reports.interception import Task
from torchconv.reports.results import Convolution, Profile, Row
from torchconv.text import wording
from torchconv.tuning import measure

_logger = logging.getLogger("torchconv")


@tuning.waiting()
def profile(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Profile:
    """Times `model(*inputs, **keywords)` as a whole, and each convolution of its forward pass.

    `model` is a module, a method such as `vae.decode`, or a function that refers to a module.
    Backward is timed too if grad mode is on, and the module is in training mode or an input
    requires a gradient.

    The model need not be converted: a convolution that PyTorch ran is also timed as torchconv would
    run it. The model's buffers and gradients and the random state are left as they were.
    """
    entry, model = model, entries.model_of(model, (*inputs, *keywords.values()))
    _logger.info("running the model")
    given = step.copied((inputs, keywords))
    with torch.no_grad(), _uncompiled(), _restoring(model), _Watcher(model) as watcher:
        entry(*given[0], **given[1])
    del given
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
    devices = dict.fromkeys(seen.task.problem.device for seen in watcher.seen)
    gpus = [device for device in devices if device.type == "cuda"]
    _logger.info("timing the whole step")
    with _uncompiled(), _restoring(model):
        whole, notes = step.Stepper(entry, model, (inputs, keywords), gpus).measure(rows)
    return Profile(
        device=", ".join(dict.fromkeys(map(wording.device, devices))),
        time_us=total,
        pytorch_time_us=_sum(row.pytorch_time_us for row in rows),
        floor_us=_sum(row.floor_us for row in rows),
        rows=[replace(row, share=row.time_us / total) for row in rows],
        step=whole,
        notes=notes,
    )


@torch.no_grad()
def _measure(task: Task) -> Row:
    problem, policy = task.problem, task.policy
    interception.require_measurable(problem.dtype, problem.device)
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
    """A forward pass may update running statistics and caches, and draw dropout masks."""
    gpus = {p.device.index for p in model.parameters() if p.is_cuda}
    copies = {id(b): b.clone() for b in model.buffers() if not nn.parameter.is_lazy(b)}
    with contextlib.ExitStack() as undo, torch.random.fork_rng(gpus):
        for module in model.modules():
            # Attributes too, as one often says what a buffer holds. A lazy layer keeps its sizes.
            if not isinstance(module, nn.modules.lazy.LazyModuleMixin):
                undo.callback(vars(module).update, dict(vars(module)))
            for name, buffer in list(module._buffers.items()):
                undo.callback(module._buffers.__setitem__, name, buffer)
                module._buffers[name] = copies.get(id(buffer), buffer)
        yield


class _Seen(NamedTuple):
    name: str
    task: Task
    converted: bool


class _Watcher(interception.Interceptor):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.seen: list[_Seen] = []
        self._model = type(model).__name__
        self._names = {id(module): name for name, module in model.named_modules()}
        self._owners = {
            id(tensor): name.rpartition(".")[0]
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        for name, module in model.named_modules():
            if isinstance(module, Weights):  # It holds the tensors of its parent, a layer.
                self._owners |= {id(tensor): name.rpartition(".")[0] for tensor in module.buffers()}

    def _layer(self, weight: Tensor) -> str:
        """The innermost module on Python's stack. Hooks would make a fused model run unfused."""
        frame = inspect.currentframe()
        while frame and id(frame.f_locals.get("self")) not in self._names:
            frame = frame.f_back
        running = self._names[id(frame.f_locals["self"])] if frame else ""
        # A fused or scripted module runs its layers inline, and only their weights tell them apart.
        owner = self._owners.get(id(weight), "")
        return (owner if not running or owner.startswith(f"{running}.") else running) or self._model

    def handle(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        result = operator(*arguments, **keywords)
        aten = torch.ops.aten
        if operator in interception.PASS_OPERATORS:
            task, _ = interception.task_of(operator, arguments)
            self.seen.append(_Seen(self._layer(arguments[1]), task, True))
        elif operator in (aten.convolution.default, aten._convolution.default):
            found = interception.passes_of(partial(calls.general, *arguments[:9]))
            self.seen += [_Seen(self._layer(arguments[1]), task, False) for task, _ in found]
        return result
