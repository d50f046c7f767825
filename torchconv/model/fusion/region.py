"""Runs a module's fused graph in place of its `forward`, whenever the graph applies."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as all_modules

from torchconv import _torch
from torchconv.frontend import classes
from torchconv.model.fusion import interception, operations, sources, steps
from torchconv.model.fusion.guards import Guard
from torchconv.model.fusion.tracing import Trace

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class Region:
    """Holds source code and not a GraphModule, which would be traced again when it is unpickled."""

    # Whether torch.compile is given the graph. Otherwise it does its own fusing on the Python.
    compiles = False
    # A region that 0.1.0 pickled has none of these.
    fragile: Sequence[Any] = ()  # the steps whose folded weights float16 would not hold
    _guard: Guard | None = None
    _check: sources.Check | None = None

    def __init__(self, module: nn.Module, trace: Trace, outermost: bool) -> None:
        self.fragile = [node.target for node in trace.graph.nodes if node.meta.get("fragile")]
        self.summary = [str(node.target) for node in trace.convolutions] if outermost else []
        self._module, self._inputs = module, trace.inputs
        self._inlined = trace.modules
        self._parents = _all_parents(self._inlined)
        self._objects = SimpleNamespace()
        for node in list(trace.graph.nodes):
            name = f"object_{len(vars(self._objects))}"
            # It would have the source register a name with every later tracer.
            node.meta.pop("is_wrapped", None)
            if node.op == "get_attr":
                owner, attribute = node.meta["tensor"]
                setattr(self._objects, name, owner)
                node.target = f"{name}.{attribute}"
                if not self.compiles and attribute in vars(owner).get("_fused_names", ()):
                    # A module's attributes take a microsecond each.
                    setattr(self._objects, name, owner._parameters)
                    node.op, node.target = "call_function", operator.getitem
                    with trace.graph.inserting_before(node):
                        node.args = (trace.graph.create_node("get_attr", name), attribute)
            elif node.op == "call_function" and (
                # fx would write `x += y`, which for a number changes what `x` means further down.
                node.target in operations.AUGMENTED
                # And `-2 ** x` for `(-2) ** x`.
                or (node.target is operator.pow and not isinstance(node.args[0], fx.Node))
                or not (inspect.isroutine(node.target) or "torch._ops" in str(type(node.target)))
            ):
                setattr(self._objects, name, node.target)
                node.op, node.target = "call_module", name
        code = trace.graph.python_code("self")
        self._source = code.src
        self._imports = {
            k: v.__name__ for k, v in code.globals.items() if isinstance(v, ModuleType)
        }
        self._globals = {k: v for k, v in code.globals.items() if k not in self._imports}

    def remember(self, trace: Trace) -> None:
        """Notes the state that the graph was traced in."""
        self._guard = Guard(self._inlined, trace.names)
        if not self.compiles:
            self._check = sources.Check({owner for owner, _ in trace.sources}, set(self._inlined))
        self._remembered = [{}, {}, *map(dict, self._state[2:])]

    @functools.cached_property
    def _state(self) -> list[dict[Any, Any]]:
        return state_of(self._inlined, self._module, self._parents)

    @functools.cached_property
    def _split_state(self) -> tuple[list[Any], list[Any], list[Any]]:
        """Most are tables of hooks, and it is quicker to see that those are still empty."""
        pairs = list(zip(self._state, self._remembered, strict=True))
        filled = [now for now, then in pairs if then]
        return [now for now, then in pairs if not then], filled, [*filter(None, self._remembered)]

    @functools.cached_property
    def _run(self) -> Any:
        return self._function(self._globals, self._objects)

    def _function(self, globals: dict[str, Any], objects: SimpleNamespace) -> Any:
        names: dict[str, Any] = {k: importlib.import_module(v) for k, v in self._imports.items()}
        names |= globals
        exec(compile(self._source, f"<fused {type(self._module).__name__}>", "exec"), names)
        return functools.partial(names["forward"], objects)

    def unrewritten(self, convolve: Callable[..., Tensor]) -> Any:
        """The graph with its folded weights and without its layouts, for a capture to take in."""
        objects, globals = (
            {name: self.plain(value, convolve) for name, value in space.items()}
            for space in (vars(self._objects), self._globals)
        )
        return self._function(globals, SimpleNamespace(**objects))

    def plain(self, value: Any, convolve: Callable[..., Tensor]) -> Any:
        """What a capture gets in place of one of the graph's steps."""
        if isinstance(value, steps.Convolution):
            return functools.partial(convolve, value)
        if isinstance(value, steps.GroupNorm):
            return value.plainly
        if value is steps.restore:
            return lambda tensor, _: tensor
        layouts = (steps.is_channels_last, steps.combine, steps.join, steps.after_group_norm)
        return (lambda *_: False) if any(value is other for other in layouts) else value

    @staticmethod
    def finish(graph: fx.Graph) -> None:
        """The last rewrite of a captured graph that has taken in regions of this class."""

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_state", "_split_state", "_run")}

    def operands(self, module: nn.Module, args: Any, kwargs: Any) -> Sequence[Tensor] | None:
        """The graph's arguments, or None if the call is not the one that was traced."""
        if kwargs or len(args) != len(self._inputs):
            signature = inspect.signature(module.forward)
            given = signature.bind(*args, **kwargs).arguments
            args = [given.pop(name, None) for name in self._inputs]
            if any(value is not signature.parameters[k].default for k, value in given.items()):
                return None
        # nn.DataParallel's replicas share this object with the module.
        if module is not self._module or not all(isinstance(value, Tensor) for value in args):
            return None
        if self.fragile and _autocasts_to_half(args) and any(s.is_floating for s in self.fragile):
            return None
        return args if self._is_ready() else None

    @_torch.assume_constant
    def _is_ready(self) -> bool:
        """Dynamo runs this and does not trace it, so the graph's function is made here too."""
        if not (unchanged := self.is_unchanged()):
            message = "runs unfused: a hook, attribute, tensor or layer has changed since `fuse`"
            warnings.warn(f"{type(self._module).__name__} {message}", stacklevel=3)
        return unchanged and self._run is not None

    def is_unchanged(self) -> bool:
        try:
            empty, filled, contents = self._split_state
            same = (not any(empty) and filled == contents) or is_same(self._state, self._remembered)
            same = same and (self._guard is None or self._guard.holds())
            return same and (self._check is None or self._check.holds())
        except (RuntimeError, ValueError):  # An attribute is now another tensor or array.
            return False


def state_of(
    modules: Sequence[nn.Module], outermost: nn.Module, parents: Sequence[nn.Module] | None = None
) -> list[dict[Any, Any]]:
    """The tables that decide what calling the modules does. The first two hold global hooks."""
    state: list[Any] = [all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks]
    for module in modules:
        state += [vars(module)]
        if module is not outermost:
            state += [module._forward_hooks, module._forward_pre_hooks]
    return state + [module._modules for module in parents or _all_parents(modules)]


def is_same(state: list[dict[Any, Any]], remembered: list[dict[Any, Any]]) -> bool:
    return state == remembered or all(
        now == then or _unmarked(now) == _unmarked(then)
        for now, then in zip(state, remembered, strict=True)
    )


def _autocasts_to_half(inputs: Sequence[Tensor]) -> bool:
    kinds = [input.device.type for input in inputs] if _torch.has_autocast() else []
    kinds = ["cuda", "cpu"] if "meta" in kinds else kinds  # as a capture's stand-ins are
    casting = (kind for kind in kinds if torch.is_autocast_enabled(kind))
    return any(torch.get_autocast_dtype(kind) == torch.float16 for kind in casting)


def _unmarked(attributes: dict[Any, Any]) -> dict[Any, Any]:
    """Without those that torch.compile gives a module."""
    marks = ("_is_torch_compile", "_compiled_call_impl")
    return {name: value for name, value in attributes.items() if name not in marks}


def _all_parents(modules: Sequence[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(parent for module in modules for parent in _parents(module)))


def _parents(module: nn.Module) -> Iterator[nn.Module]:
    """Those whose children its `forward` may reach: itself, and containers that it loops over."""
    is_builtin = type(module).__module__.startswith(("torch.nn.", "torchconv."))
    if module._modules or isinstance(module, _CONTAINERS) or not is_builtin:
        yield module
    for child in module.children():
        if isinstance(child, _CONTAINERS):
            yield from _parents(child)


class Fused:
    _region: Region | None = None  # A slice of an nn.Sequential has this class, and no region.
    _captures: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if original := classes.unmixed(cls):  # type: ignore[arg-type]
            # Libraries read the signature of `forward` to decide what to pass.
            cls.forward = functools.wraps(original.forward)(  # type: ignore[method-assign]
                lambda self, *args, **kwargs: Fused.forward(self, *args, **kwargs)
            )

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._captures and not torch.compiler.is_compiling():
            return self._captures.call(self, Fused._uncaptured, args, kwargs)
        return Fused._uncaptured(self, args, kwargs)

    def _uncaptured(self: Any, args: Any, kwargs: Any) -> Any:
        if (region := self._region) and (region.compiles or not torch.compiler.is_compiling()):
            operands = region.operands(self, args, kwargs)
            if operands is not None:
                return region._run(*operands)
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def _apply(self: Any, fn: Any, recurse: bool = True) -> Any:
        if self._region and self._region._check:
            self._region._check.forget()
        if self._captures:
            self._captures.clear()
        return super()._apply(fn, recurse)  # type: ignore[misc]

    def train(self, mode: bool = True) -> Any:
        if mode and self._region:
            raise RuntimeError(
                "a fused model is for inference: train the original, then fuse again"
            )
        return super().train(mode)  # type: ignore[misc]

    def __prepare_scriptable__(self: Any) -> Any:
        """Raises before TorchScript replaces any of its layers."""
        if any(vars(module).get("_region") for module in self.modules()):
            raise ValueError(
                "a fused model cannot be scripted: script the original, converted or not"
            )
        plain = copy.deepcopy(self)
        for module in plain.modules():
            remove(module)
        return plain

    def extra_repr(self) -> str:
        lines = [f"fused: {line}" for line in self._region.summary] if self._region else []
        lines = self._captures.describe(lines) if self._captures else lines
        return "\n".join(filter(None, [super().extra_repr(), *lines]))  # type: ignore[misc]


def install(found: Sequence[tuple[nn.Module, Trace, bool]], kind: type[Region] = Region) -> None:
    regions = [kind(*entry) for entry in found]
    for (module, _, _), region in zip(found, regions, strict=True):
        vars(module)["_region"] = region
        if not isinstance(module, Fused):
            classes.add(module, Fused)
    # While another thread traces, a function that a guard would follow may be a wrapper.
    with interception.lock:
        for (_, trace, _), region in zip(found, regions, strict=True):
            region.remember(trace)


def remove(module: Any) -> None:
    if isinstance(module, Fused):
        vars(module).pop("_region", None)
        vars(module).pop("_captures", None)
        classes.remove(module, Fused)  # type: ignore[arg-type]
