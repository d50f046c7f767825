"""Traces a model's modules, folds what nothing will change, and gives the modules their graphs."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchconv.model.fusion import (
    constants,
    derived,
    effects,
    epilogues,
    guards,
    holders,
    layouts,
    region,
    rehearsing,
    tracing,
)
from torchconv.model.fusion.capture import entry
from torchconv.model.fusion.constants import Place
from torchconv.model.fusion.folding import Folder
from torchconv.model.fusion.hazards import Untraceable
from torchconv.model.fusion.replaying import Replayer
from torchconv.model.fusion.tracing import Scope, Trace

_log = logging.getLogger("torchconv")

Found = list[tuple[nn.Module, Trace, bool]]  # and whether no other graph takes the module in


def build(
    model: nn.Module,
    options: Mapping[nn.Module, str],
    promised: Mapping[nn.Module, Any],
    spare: Mapping[Place, Tensor] | None = None,
    replayer: Replayer | None = None,
) -> None:
    """`spare` has earlier folded tensors, whose memory is used again."""
    derivations = evaluate_weights(model, options)
    folder, scope = Folder(model, spare=spare), Scope(model, options, promised)
    found = graphs(scope, folder, lone_layers=False)
    entry.install(scope, replayer)
    rehearsing.fold(scope, folder, {inner for _, trace, _ in found for inner in trace.modules})
    folder.release_originals()
    for layer, derivation in derivations.items():
        folder.sources[layer].update(derivation.names)
        vars(layer)["_fused_derivation"] = derivation
    for module, names in folder.sources.items():
        holders.hold(module, names)
    folder.note_recipes()
    region.install(found)


def evaluate_weights(
    model: nn.Module, selected: Mapping[nn.Module, str]
) -> dict[nn.Module, derived.Derivation]:
    """Those of layers with weight norm and the like, unless the model's code handles its parts."""
    layers = (m for m in selected if isinstance(m, nn.modules.conv._ConvNd) and not m.training)
    parts = {layer: ids for layer in layers if (ids := set(map(id, derived.ingredients(layer))))}
    if not parts:
        return {}
    inner = set().union(*parts.values())
    calls = (effects.of_call(module) for module in model.modules() if id(module) not in inner)
    handled = {id(value) for call in calls for value in call.reached}
    return {layer: derived.evaluate(layer) for layer, ids in parts.items() if not ids & handled}


def graphs(scope: Scope, folder: Folder, lone_layers: bool) -> Found:
    """Outer modules go first, as they see the most. Inner ones serve calls that bypass them."""
    traces = _trace(scope, lone_layers)
    scope.changing = _changing(scope, traces)
    found: Found = []
    inlined: set[nn.Module] = set()
    for module, trace in traces.items():
        outermost = module not in inlined
        if trace.convolutions and folder.fold(trace, scope.changing, may_add_weights=outermost):
            epilogues.absorb(trace)
            layouts.restore_where_seen(trace.graph)
            found.append((module, trace, outermost))
            inlined |= set(trace.modules)
    return found


def _trace(scope: Scope, lone_layers: bool) -> dict[nn.Module, Trace]:
    modules = [
        module
        for module in scope.names
        if module in scope.options and (lone_layers or not isinstance(module, tracing.Layer))
        if not isinstance(module, (nn.ModuleList, nn.ModuleDict, torch.jit.ScriptModule))
        if any(parameter.dim() > 2 for parameter in module.parameters())
    ]
    traces, of_call = {}, functools.cache(effects.of_call)
    for module, result in tracing.trace_each(modules, scope).items():
        if isinstance(result, Trace) and _is_disturbed(result, of_call):
            result = Untraceable("a child that stays a call may change what the rest of it reads")
        if isinstance(result, Trace):
            traces[module] = result
        else:
            _log.info("fuse cannot trace %s: %s", scope.names[module] or "the model", result)
    return traces


def _is_disturbed(trace: Trace, of_call: Callable[[nn.Module], effects.Effects]) -> bool:
    called = (node.target for node in trace.graph.nodes if isinstance(node.target, nn.Module))
    inner = (module for child in called for module in child.modules())
    return any(guards.disturbs(of_call(module), trace.modules, trace.names) for module in inner)


def _changing(scope: Scope, traces: Mapping[nn.Module, Trace]) -> set[Hashable]:
    """The memory of the tensors that a call of the model may change."""
    traced = {module for trace in traces.values() for module in trace.modules}
    tensors = [getattr(*place) for t in traces.values() for place in constants.busy(t.graph)]
    for module, name in scope.names.items():
        if found := list(effects.of_call(module, module in traced).tensors()):
            _log.info("fuse does not fold the tensors that %s may change", name or "the model")
            tensors += found
    return set(map(effects.memory, tensors))
