"""Captures one call, and rewrites its graph into the function that runs in the Python's place."""

from __future__ import annotations

import contextvars
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn

from torchconv import _torch
from torchconv.frontend import memory_calls
from torchconv.model.fusion import epilogues, matching, prologues, tracing
from torchconv.model.fusion.capture import (
    aliasing,
    calls,
    chains,
    code,
    nodes,
    readings,
    recurrent,
    shapes,
    simplifying,
    statistics,
    steps,
    trimming,
)
from torchconv.model.fusion.capture.dry_run import DryRun
from torchconv.model.fusion.capture.premises import Premises
from torchconv.model.fusion.capture.watching import Refusal
from torchconv.model.fusion.hazards import Untraceable
from torchconv.model.fusion.steps import Convolution

_FREE = {"__getitem__", "chunk", "split", "unbind", "narrow", "permute", "transpose", "movedim"}
_FREE |= {"reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"}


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
        dry = DryRun(module, scope)
        try:
            self.outcome = contextvars.copy_context().run(dry.run, call, given)
            self.outcome.leaves.clear()
            self.held, graph = dry.recorder.held, dry.recorder.graph
            trace = tracing.Trace(graph, [], [], frozenset())
            with _torch.without_torch_function():
                fixed = simplify(dry, assumes)
                folds = matching.absorb(trace, self.held)
                _rewrite(trace, scope)
                for finish in {inner.finish for inner in dry.regions}:
                    finish(graph)
                statistics.absorb(graph)
            self.premises = Premises(dry, folds, fixed)
            self.holds = self.premises.hold
            self.summary = [*_summary(graph)]
            self.consume = consume = code.generate(graph, self.held, type(module).__name__)
            self.function = lambda *inputs: consume([*inputs])
            self.checks_values = dry.recorder.checks_values
        except Untraceable as error:
            raise Refusal(str(error)) from None
        except Exception as error:
            raise Refusal(f"it raises {type(error).__name__}: {error}".partition("\n")[0]) from None


def simplify(dry: DryRun, assumes: bool) -> list[Tensor]:
    """Gives the tensors whose values its graph now takes as fixed."""
    graph = dry.recorder.graph
    nodes.remove_unused(graph)
    aliasing.free(graph)
    fixed = readings.remember(graph, dry.recorder.held, dry.scope)
    nodes.remove_unused(graph)
    simplifying.simplify(graph, assumes)
    nodes.remove_unused(graph)
    return fixed


def _rewrite(trace: tracing.Trace, scope: tracing.Scope) -> None:
    def origin(node: fx.Node) -> tuple[str, str]:
        caller = node.meta["caller"]
        is_named = not caller._modules and (caller._parameters or "norm" in nodes.name(node))
        is_named = is_named and not isinstance(caller, tracing.Layer)
        return scope.names.get(caller, "") if is_named else "", scope.options.get(caller, "")

    graph = trace.graph
    nodes.remove_unused(graph)
    shapes.hoist(graph)
    prologues.absorb(trace)
    epilogues.absorb(trace)
    chains.absorb(graph, origin, lambda value: value.is_cuda or memory_calls.ON_CPU)
    trimming.trim(graph)


def _summary(graph: fx.Graph) -> Iterator[str]:
    left: Counter[str] = Counter()
    for node in graph.nodes:
        if isinstance(node.target, (Convolution, steps.Chained)) or node.meta.get("is_step"):
            yield f"fused: {node.target}"
        elif isinstance(node.target, steps.Kept):
            left[node.target.label] += 1
        elif isinstance(node.target, recurrent.Recurrence):
            left[f"{node.target.function.__name__} (no kernel of ours)"] += 1
        elif nodes.is_tensor(node) and (name := nodes.name(node)) not in ("", *_FREE):
            left[f"{name.strip('_')} ({_reason(node)})"] += 1
    del left[""]
    yield from (f"left: {count} x {label}" for label, count in left.most_common())


def _reason(node: fx.Node) -> str:
    if not (node.meta["val"].is_cuda or memory_calls.ON_CPU):
        return "not on a GPU"
    return "alone, small or in another layout" if chains.knows(node) else "no kernel of ours"
