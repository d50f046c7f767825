"""Decides what serves a call of a fused module: a captured graph, a new capture, or its Python."""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from torchconv import _torch
from torchconv.frontend import classes
from torchconv.model.fusion import interception, region, tracing
from torchconv.model.fusion.capture import calls, dry_run, readings
from torchconv.model.fusion.capture.program import Program
from torchconv.model.fusion.capture.sizes import Mismatch
from torchconv.model.fusion.capture.watching import Refusal
from torchconv.model.fusion.hazards import Untraceable
from torchconv.model.fusion.replaying import Replayer
from torchconv.runtime import fingerprints
from torchconv.tuning.memo import Memo

_log = logging.getLogger("torchconv")

MOST_CAPTURES = 16  # of one module, those that fail included
_MOST_TRIES = 3  # of a module that keeps changing its own state
_NOTHING = object()


class _Thread(threading.local):
    waits = False  # whether a module further out expects to be captured at its next call


_thread = _Thread()


@dataclass
class _Kind:
    """Of call: the same arguments and settings, and tensors that differ only in size."""

    programs: list[Program] = field(default_factory=list)
    is_refused: bool = False


class Captures:
    """Those of one module. Pickles name this class, and hold none of its graphs."""

    choices = "_fused_with"  # the attribute that has each module's options

    def __init__(
        self,
        module: nn.Module,
        name: str,
        replayer: Replayer | None,
        constants: tuple[str, ...] = (),
    ) -> None:
        self.module, self.name, self.replayer, self.constants = module, name, replayer, constants
        self._lock = threading.RLock()
        self._running: list[int] = []  # the threads that are in its Python
        self._captures = self._tries = 0
        self.clear()

    def clear(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}
        self._exact: Memo[Program] = Memo(1024)  # for a call, with its tensors' sizes
        if not (self._running or dry_run.thread.run):  # It may move itself at every call.
            self._captures = self._tries = 0
        self._reason = ""
        self.is_covered = False  # by a graph of a module further out
        if self.replayer:
            self.replayer.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("module", "name", "replayer", "constants")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Captures.__init__(self, **state)

    def call(self, module: Any, python: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if run := dry_run.thread.run:
            return run.forward(module, args, kwargs)
        # nn.DataParallel's replicas share this object with the module.
        if module is not self.module or _is_watched():
            return python(module, args, kwargs)
        try:
            given = calls.Arguments(args, kwargs)
        except Untraceable as error:
            self._reason = str(error)
            return python(module, args, kwargs)
        tries, result = self._tries, self._serve(given, args, kwargs)
        if result is not _NOTHING:
            return result
        with self._lock:  # A capture puts back whatever changes while it runs.
            self._running.append(threading.get_ident())
        outer, _thread.waits = _thread.waits, _thread.waits or tries < self._tries < _MOST_TRIES
        try:
            return python(module, args, kwargs)
        finally:
            _thread.waits = outer
            self._running.remove(threading.get_ident())

    def _serve(self, given: calls.Arguments, args: Any, kwargs: Any) -> Any:
        tensors, grad_mode = given.tensors, torch.is_grad_enabled()
        if grad_mode and _torch.any_requires_grad(*tensors):
            return _NOTHING
        settings = given.key, grad_mode, torch.is_inference_mode_enabled(), calls.casting()
        exact = settings, fingerprints.of(*tensors)
        for found in self._programs(exact, given, args, kwargs):
            if grad_mode and _torch.any_requires_grad(*found.held):
                return _NOTHING
            is_proven = self._exact.get(exact) is found
            if is_proven and found.outcome.refills and not (self.replayer or found.checks_values):
                # No check can fail now, so a cache's old tensors need not outlast their use.
                found.outcome.release(given.containers)
                return found.outcome.deliver(found.consume(tensors), given.containers)
            try:
                if self.replayer:
                    results = self.replayer.run(found.function, tensors, found.held)
                else:
                    results = found.function(*tensors)
            except Mismatch:
                continue
            except Exception as error:
                # The Python raises it again if it is the call's fault, and may have a handler.
                self._note(f"its graph raised {type(error).__name__}: {error}".partition("\n")[0])
                return _NOTHING
            if not is_proven:
                self._exact.put(exact, found)
            return found.outcome.deliver(results, given.containers)
        return _NOTHING

    def _programs(self, exact: Any, given: calls.Arguments, *call: Any) -> Iterator[Program]:
        """Those that may serve, the likeliest first. The last is new."""
        if (likeliest := self._exact.get(exact)) and likeliest.holds():
            yield likeliest
        key: Hashable = exact[0], *map(calls.kind_of, given.tensors)
        kind = self._kinds.get(key) or _Kind()
        tried = [*kind.programs]
        for found in tried:
            if not found.holds():
                self._drop(kind, found)
            elif found is not likeliest:
                yield found
        if kind.is_refused or _thread.waits or self._is_spent():
            return
        with self._lock:
            kind = self._kinds.setdefault(key, kind)
            if kind.programs[-1:] in ([], tried[-1:]):  # No other thread got here first.
                self._capture(kind, given, call)
        yield from (found for found in kind.programs[-1:] if found not in tried)

    def _is_spent(self) -> bool:
        return self._captures >= MOST_CAPTURES or self._tries >= _MOST_TRIES

    def _drop(self, kind: _Kind, stale: Program) -> None:
        kind.programs = [found for found in kind.programs if found is not stale]
        if stale.premises.has_written_constant():  # A counter would end a graph at each call.
            self.constants = ()
        self._exact.clear()
        if self.replayer:
            self.replayer.clear()

    def _capture(self, kind: _Kind, given: calls.Arguments, call: Any) -> None:
        # A profiler that is written in C could not be put back.
        if kind.is_refused or self._running or not callable(sys.getprofile() or id):
            return
        if not interception.lock.acquire(blocking=False):  # Another model is being traced.
            return
        self._captures += 1
        try:
            with _torch.without_dispatch_modes(), interception.without_collection():
                found = Program(self.module, self._scope(), call, given, not kind.programs)
        except Refusal as refusal:
            kind.is_refused = not refusal.may_pass or str(refusal) == self._reason
            self._tries += not kind.is_refused
            self._note(str(refusal))
            return
        finally:
            interception.lock.release()
        kind.programs, self._reason = [*kind.programs, found], ""
        if self._captures == MOST_CAPTURES:
            self._note(f"a call of yet another kind, after {MOST_CAPTURES} captures")
        for inner in self.module.modules():
            if inner is not self.module and (captures := vars(inner).get("_captures")):
                captures.is_covered = True

    def _note(self, reason: str) -> None:
        self._reason = reason
        _log.info("fuse does not capture %s: %s", self.name or "the model", reason)

    def _scope(self) -> tracing.Scope:
        choices = {m: vars(m).get(self.choices, (None, None)) for m in self.module.modules()}
        options = {module: text for module, (text, _) in choices.items() if text is not None}
        promised = {module: layout for module, (_, layout) in choices.items()}
        scope = tracing.Scope(self.module, options, promised, self.name)
        scope.constants = self.constants
        return scope

    def describe(self, traced: list[str]) -> list[str]:
        """The lines for printing it. `traced` are those of the graph that `fuse` traced."""
        programs = [found for kind in [*self._kinds.values()] for found in kind.programs]
        lines = [f"not captured: {self._reason}"] if self._reason else []
        if not programs:
            return lines if self.is_covered else lines + traced
        if len(programs) > 1:
            lines.append(f"the latest of {len(programs)} graphs:")
        lines += [self.replayer.describe(programs[-1].function)] if self.replayer else []
        return lines + programs[-1].summary


def install(
    scope: tracing.Scope, replayer: Replayer | None, kind: type[Captures] = Captures
) -> None:
    """Gives each module that has convolutions among its children the means to capture its calls."""
    constants = readings.constant_names(scope)
    for module, name in scope.names.items():
        kinds = (
            tracing.Layer,
            nn.ModuleList,
            nn.ModuleDict,
            torch.jit.ScriptModule,
            fx.GraphModule,
        )
        if module not in scope.options or isinstance(module, kinds):
            continue
        has_forward = type(module).forward is not nn.Module.forward
        if has_forward and any(parameter.dim() > 2 for parameter in module.parameters()):
            vars(module)["_captures"] = kind(module, name, replayer, constants)
            classes.add(module, region.Fused)
    _torch.fakes()()  # The first takes a second to import its parts, which no call should.


def _is_watched() -> bool:
    """By anything but a dispatch mode, which sees a graph's operators as it would any others."""
    return (
        _torch.has_function_mode()
        or _torch.is_tracing()
        or _torch.has_func_transforms()
        or _torch.forward_level() >= 0
    )
