"""Captures one call, rewrites its graph, and knows for how long that may replace the Python."""

from __future__ import annotations

import contextvars
import functools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn

from torchconv import _torch
from torchconv.frontend import memory_calls
from torchconv.model.fusion import (
    effects,
    epilogues,
    guards,
    holders,
    prologues,
    references,
    region,
    tracing,
)
from torchconv.model.fusion.capture import (
    aliasing,
    calls,
    chains,
    nodes,
    shapes,
    simplifying,
    statistics,
    steps,
    watching,
)
from torchconv.model.fusion.capture.recording import Recorder
from torchconv.model.fusion.capture.watching import Refusal, Watcher
from torchconv.model.fusion.hazards import Untraceable
from torchconv.model.fusion.history import Snapshot
from torchconv.model.fusion.steps import Convolution
from torchconv.runtime import fingerprints

_FREE = {"__getitem__", "chunk", "split", "unbind", "narrow", "permute", "transpose", "movedim"}
_FREE |= {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"}
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_TENSORS = (nn.ParameterList, nn.ParameterDict)
# These never change, and in transformers lead to hundreds of objects that each call would compare.
_CONSTANT = {"__dataclass_fields__", "__module__"}


class _Thread(threading.local):
    capture: Capture | None = None


thread = _Thread()


class Capture:
    """The dry run of a module's Python."""

    def __init__(self, module: nn.Module, scope: tracing.Scope) -> None:
        self.module, self.scope = module, scope
        self.watcher = Watcher(module)
        self.recorder = Recorder(scope, self.watcher)
        self.regions: dict[region.Region, None] = {}  # whose graphs it took in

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
            thread.capture = self
            with holders.lending(), self.recorder.effects, self.recorder, self.watcher.watching():
                result = self.forward(self.module, args, dict(zip(kwargs, values, strict=True)))
            names = effects.names_in(self.watcher.codes) - _CONSTANT
            outcome = calls.Outcome(result, containers, before, {*map(id, held)})
            self.recorder.close(outcome.leaves)
        finally:
            thread.capture = None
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


class Program:
    def __init__(
        self,
        module: nn.Module,
        scope: tracing.Scope,
        call: Any,
        given: calls.Arguments,
        assumes: bool,
    ) -> None:
        """`assumes` is for `simplify`. It raises `Refusal`."""
        capture = Capture(module, scope)
        try:
            self.outcome = contextvars.copy_context().run(capture.run, call, given)
            self.outcome.leaves.clear()
            self._guard(capture)
            graph = capture.recorder.graph
            with _torch.without_torch_function():
                _rewrite(tracing.Trace(graph, [], [], frozenset()), scope, assumes)
            self.summary = [*_summary(graph)]
            self.consume = consume = _compile(graph, self.held, type(module).__name__)
            self.function = lambda *inputs: consume([*inputs])
            self.checks_values = capture.recorder.checks_values
        except Untraceable as error:
            raise Refusal(str(error)) from None
        except Exception as error:
            raise Refusal(f"it raises {type(error).__name__}: {error}".partition("\n")[0]) from None

    def _guard(self, capture: Capture) -> None:
        self.held, self.regions = capture.recorder.held, [*capture.regions]
        called = [*capture.watcher.modules]
        others = {x for x in capture.reached if isinstance(x, nn.Module)} - {*called}
        self._state = region.state_of(called, capture.module)
        known = {*map(id, self._state)}
        children = (x._modules for x in others if x._modules or isinstance(x, _LISTS))
        self._state += [x for x in children if isinstance(x, dict) and id(x) not in known]
        self._contents = [{}, {}, *map(dict, self._state[2:])]
        self._objects = guards.Guard(called, capture.names)
        read = {*map(id, self.held)}
        places: list[Any] = [
            (home, name)
            for module in {*capture.scope.names, *called, *others}
            for home in (module._parameters, module._buffers)
            for name in home
            if id(home[name]) in read
            or (
                home[name] is None
                and module in capture.watcher.modules
                and not isinstance(module, tracing.Layer)
            )
        ]
        self._homes, self._keys = [home for home, _ in places], [name for _, name in places]
        self._tensors = [*map(dict.get, self._homes, self._keys)]
        plain = (x for module in called for x in vars(module).values())
        if read - {*map(id, (*self._tensors, *capture.reached, *plain))}:
            raise Untraceable("it uses a tensor that the model does not hold")
        self._kinds = fingerprints.of(*self.held)
        self._readers = [
            *filter(_needs_no_arguments, capture.watcher.readers.values()),
            *_definitions(capture, called, others),
        ]
        self._readings = [read() for read in self._readers]

    def holds(self) -> bool:
        """Whether all that the Python read, besides its arguments, is as it was."""
        try:
            return (
                region.is_same(self._state, self._contents)
                and all(map(operator.is_, map(dict.get, self._homes, self._keys), self._tensors))
                and fingerprints.of(*self.held) == self._kinds
                and self._objects.holds()
                and all(inner.is_unchanged() for inner in self.regions)
                and [read() for read in self._readers] == self._readings
            )
        except (RuntimeError, ValueError):  # An attribute is now another tensor or array.
            return False


def _definitions(
    capture: Capture, called: list[nn.Module], others: set[nn.Module]
) -> Iterator[Callable[[], Any]]:
    """Readers of what a `Guard` leaves out: classes, functions, and attributes yet to be added."""
    # PyTorch's own layers ask for nothing that they lack.
    own = (x for x in (*called, *others) if references.namespaces(type(x)) or type(x) in _TENSORS)
    tables = [home for module in own for home in (module._parameters, module._buffers)]
    tables += map(vars, others)
    functions = {}
    for value in capture.reached:
        if isinstance(value, CellType) and callable(references.referent(value)):
            yield functools.partial(references.referent, value)
    kinds = (FunctionType, ModuleType, type)
    for home in {x if isinstance(x, kinds) else type(x) for x in capture.reached}:
        if isinstance(home, type) and issubclass(home, nn.Module):
            tables += references.namespaces(home)
        for space in references.namespaces(home):
            for name in references.named(space, references.usable(home, capture.names)):
                if callable(space[name]):
                    functions[name, id(space[name])] = functools.partial(space.get, name)
    yield from functions.values()
    yield lambda: (*map(type, called), *map(len, tables))


def _needs_no_arguments(read: Callable[[], Any]) -> bool:
    try:
        read()
    except TypeError:
        return False
    return True


def _rewrite(trace: tracing.Trace, scope: tracing.Scope, assumes: bool) -> None:
    def origin(node: fx.Node) -> tuple[str, str]:
        caller = node.meta["caller"]
        is_named = not caller._modules and (caller._parameters or "norm" in nodes.name(node))
        is_named = is_named and not isinstance(caller, tracing.Layer)
        return scope.names.get(caller, "") if is_named else "", scope.options.get(caller, "")

    graph = trace.graph
    nodes.remove_unused(graph)
    aliasing.free(graph)
    simplifying.simplify(graph, assumes)
    nodes.remove_unused(graph)
    shapes.hoist(graph)
    prologues.absorb(trace)
    epilogues.absorb(trace)
    chains.absorb(graph, origin, lambda value: value.is_cuda or memory_calls.ON_CPU)
    statistics.absorb(graph)


def _summary(graph: fx.Graph) -> Iterator[str]:
    left: Counter[str] = Counter()
    for node in graph.nodes:
        if isinstance(node.target, (Convolution, steps.Chained)):
            yield f"fused: {node.target}"
        elif isinstance(node.target, steps.Kept):
            left[node.target.label] += 1
        elif nodes.is_tensor(node) and (name := nodes.name(node)) not in ("", *_FREE):
            left[f"{name.strip('_')} ({_reason(node)})"] += 1
    del left[""]
    yield from (f"left: {count} x {label}" for label, count in left.most_common())


def _reason(node: fx.Node) -> str:
    if not (node.meta["val"].is_cuda or memory_calls.ON_CPU):
        return "not on a GPU"
    return "alone, small or in another layout" if chains.knows(node) else "no kernel of ours"


def _compile(graph: fx.Graph, held: Sequence[Tensor], name: str) -> Callable[..., tuple[Any, ...]]:
    """The function empties a list of its inputs, so that each can be freed after its last use."""
    inputs, first = graph.find_nodes(op="placeholder"), next(iter(graph.nodes))
    with graph.inserting_before(first):
        box = graph.placeholder("inputs")
        for node in inputs:
            node.replace_all_uses_with(graph.call_method("pop", (box, 0)))
    for node in inputs:
        graph.erase_node(node)
    objects = SimpleNamespace(**{f"held_{place}": tensor for place, tensor in enumerate(held)})
    for place, node in enumerate([*graph.nodes]):
        if node.op == "call_function":  # fx would write some operators wrongly.
            setattr(objects, f"step_{place}", node.target)
            node.op, node.target = "call_module", f"step_{place}"
    code = graph.python_code("self")
    names: dict[str, Any] = code.globals | {"torch": torch}
    exec(compile(code.src, f"<captured {name}>", "exec"), names)
    return functools.partial(names["forward"], objects)
