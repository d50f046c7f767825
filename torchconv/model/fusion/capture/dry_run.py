"""Runs a module's Python once on stand-ins, and puts back whatever that changed."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from typing import Any

from torch import nn

from torchconv import _torch
from torchconv.model.fusion import effects, holders, references, region, tracing
from torchconv.model.fusion.capture import calls, watching
from torchconv.model.fusion.capture.recording import Recorder
from torchconv.model.fusion.capture.watching import Refusal, Watcher
from torchconv.model.fusion.history import Snapshot

# These never change, and in transformers lead to hundreds of objects that each call would compare.
_CONSTANT = {"__dataclass_fields__", "__module__"}


class _Thread(threading.local):
    run: DryRun | None = None


thread = _Thread()


def _is_outside(_: logging.LogRecord) -> bool:
    return thread.run is None


class DryRun:
    def __init__(self, module: nn.Module, scope: tracing.Scope) -> None:
        self.module, self.scope = module, scope
        self.watcher = Watcher(module)
        self.recorder = Recorder(scope, self.watcher)
        self.regions: dict[region.Region, None] = {}  # whose graphs it took in
        # Fake tensors log a traceback for sizes that don't fit, as a rehearsal's may not.
        logging.getLogger(_torch.FakeTensor.__module__).addFilter(_is_outside)

    def run(self, call: Any, given: calls.Arguments) -> calls.Outcome:
        args, kwargs = call
        held = tracing.held_by(self.module)
        if stateful := [x for x in held if isinstance(x, Iterator)]:
            raise Refusal(f"it holds a {type(stateful[0]).__name__}")
        if {*map(id, held)} & {*map(id, given.containers)}:
            raise Refusal("it is given a container that it holds")
        copies: dict[int, Any] = {id(x): self.recorder.stand_in(x) for x in given.tensors}
        args, values = calls.with_stand_ins((args, (*kwargs.values(),)), copies)
        containers = [copies[id(container)] for container in given.containers]
        before, snapshot = [x.copy() for x in containers], Snapshot(held)
        try:
            thread.run = self
            with holders.lending(), self.recorder.effects, self.recorder, self.watcher.watching():
                result = self.forward(self.module, args, dict(zip(kwargs, values, strict=True)))
            names = effects.names_in(self.watcher.codes) - _CONSTANT
            outcome = calls.Outcome(result, containers, before, {*map(id, held)})
            self.recorder.close(outcome.leaves)
        finally:
            thread.run = None
            self.recorder.forget()
            changed = [*self.watcher.restore(), *snapshot.restore()]
        self.names, self.reached = names, references.reached(self.watcher.modules, names)
        spaces = (space for x in self.reached for space in references.namespaces(x, False))
        old = {*map(id, (*held, *self.reached, *spaces))}
        if any(id(value) in old for value in changed):
            raise Refusal("it changes a container or an object that outlasts the call", True)
        if stateful := [x for x in self.reached if watching.is_stateful(x)]:
            raise Refusal(f"it uses a {type(stateful[0]).__name__}")
        return outcome

    def forward(self, module: Any, args: Any, kwargs: Any) -> Any:
        """Where `fuse` has traced the module, that graph has the folded weights."""
        own = module._region
        operands = own and self.recorder.unobserved(own.operands, module, args, kwargs)
        if operands is None:
            return super(region.Fused, module).forward(*args, **kwargs)  # type: ignore[misc]
        self.regions[own] = None
        return self.watcher.aside(own.unrewritten, self.recorder.convolve)(*operands)
