"""Records a module's `forward` as a graph of functions, or says why that would be unsafe."""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from torchconv import _torch, config
from torchconv.frontend import calls
from torchconv.frontend.arguments import Arguments, hashable
from torchconv.model.fusion import hazards, interception, operations, padding, references
from torchconv.model.fusion.effects import names_in
from torchconv.model.fusion.hazards import Untraceable
from torchconv.model.fusion.history import Snapshot
from torchconv.model.fusion.steps import Convolution
from torchconv.nn import _Configured as Layer
from torchconv.problem import Activation

__all__ = ["Layer", "Scope", "Trace", "trace_each"]

NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "_compiled_call_impl"}


class Scope:
    """The model that is being fused."""

    def __init__(
        self,
        model: nn.Module,
        options: Mapping[nn.Module, str],
        promised: Mapping[nn.Module, Any],
        prefix: str = "",
    ) -> None:
        self.options = options  # of each module that is not excluded
        self.promised = promised  # the layout that a layer was told to return, before `fuse`
        self.changing: set[Hashable] = set()  # the memory of tensors that a call may change
        self.constants: tuple[str, ...] = ()  # the names of those whose numbers a graph may keep
        self.held = {id(value) for module in model.modules() for value in vars(module).values()}
        self.names = {module: name for name, module in model.named_modules(prefix=prefix)}
        self.owners = {
            id(tensor): (module, name)
            for module in self.names
            for name, tensor in (*module._parameters.items(), *module._buffers.items())
        }

    @staticmethod
    def is_convolution(target: Any) -> bool:
        return target in calls.CONVOLUTIONS or target is torch.ops.torchconv.convolution

    def convolution(
        self, caller: nn.Module, target: Any, args: Any, kwargs: Any
    ) -> tuple[Convolution, Any]:
        """The step for a call of one, and its input, weight, bias and residual."""
        if target in calls.CONVOLUTIONS:
            input, weight, bias, spelled = calls.read(target, args, kwargs)
            tensors, activation = (input, weight, bias, None), Activation()
            options, promised = self.options.get(caller, ""), None
        else:
            tensors, call = args[:4], Arguments(*args[4:])
            sides = "same" if call.padding is None else call.padding
            spelled = (call.rank, call.stride, sides, *call[2:5])
            activation = Activation(call.activation_name, call.slope)
            if isinstance(caller, Layer):
                # Those of the call have inherited what happens to be set around it.
                options, promised = caller._options, self.promised.get(caller)
            else:
                options = config.merge(self.options.get(caller, ""), call.options)
                promised = config.decode(call.options).get("layout")
        name = self.names.get(caller) or "convolution"
        return Convolution(name, hashable(spelled), activation, options, promised), tensors


@dataclass
class Trace:
    """A `get_attr` node's meta has the "tensor": its module and name. Modules are call targets."""

    graph: fx.Graph
    inputs: list[str]  # the parameters of `forward` that are the graph's. The rest had defaults.
    modules: list[nn.Module]  # whose Python the graph replaces
    names: frozenset[str]  # that this Python uses
    sources: set[tuple[nn.Module, str]] = field(default_factory=set)  # of what was folded into it

    @property
    def convolutions(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if isinstance(node.target, Convolution)]


def trace_each(modules: Sequence[nn.Module], scope: Scope) -> dict[nn.Module, Trace | Untraceable]:
    """It leaves nn.Module alone, which torch.fx would patch under every other thread's feet."""
    tracer = _Tracer(scope)
    results: dict[nn.Module, Trace | Untraceable] = {}
    with interception.of(scope.names, tracer.call, tracer.read) as tracer.wrap_math:
        for module in modules:
            try:
                results[module] = tracer.run(module)
            except Exception as error:
                results[module] = Untraceable(str(error).partition("\n")[0])
    return results


def inputs_of(module: nn.Module) -> list[str]:
    """The parameters of its `forward` that are taken for tensors."""
    parameters = [
        parameter
        for parameter in inspect.signature(module.forward).parameters.values()
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    ]
    return [p.name for i, p in enumerate(parameters) if i == 0 or p.default is p.empty]


def held_by(module: nn.Module) -> list[Any]:
    """For a snapshot, as not every change shows in the code that makes it. Tensors are left out."""
    attributes = (item for inner in module.modules() for item in vars(inner).items())
    held = (value for name, value in attributes if name not in _MODULE_ATTRIBUTES)
    return references.reached(held, stop=lambda value: isinstance(value, (nn.Module, Tensor)))


class _NoRealTensors(TorchFunctionMode):
    """What is computed while tracing would be a constant, even a random number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not any(isinstance(leaf, fx.Proxy) for leaf in _torch.tree_leaves((args, kwargs))):
            raise Untraceable(f"it calls {func.__name__} on something other than its inputs")
        return func(*args, **kwargs or {})


class _Proxy(fx.Proxy):
    """fx's own would turn `x += y` into `x + y`, and be absent from every set and dict."""

    def __getattr__(self, name: str) -> Any:
        if inspect.isdatadescriptor(getattr(Tensor, name, None)):
            # Read now, since the tensor may be reshaped in place before the value is used.
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return _Attribute(self, name)

    def __format__(self, _: str = "") -> str:
        hazards.check_formatting(sys._getframe(1))
        return "?"

    __str__ = __format__

    def __hash__(self) -> int:
        raise Untraceable("it looks up a traced value in a set or a dict")


class _Attribute(_Proxy, fx.proxy.Attribute):
    @property
    def node(self) -> fx.Node:  # type: ignore[override]
        # Made anew for each use, since a failed attempt at a child takes its nodes with it.
        return self.tracer.create_proxy("call_function", getattr, (self.root, self.attr), {}).node


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: operands[0].tracer.create_proxy(
        "call_function", function, operands, {}
    )


for _function in operations.AUGMENTED:
    setattr(_Proxy, f"__{_function.__name__}__", _in_place(_function))


def _is_undisturbed(node: fx.Node) -> bool:
    """Whether nothing recorded since it can have changed a tensor."""
    return all(map(operations.is_pure, operations.between(node)))


class _Tracer(fx.Tracer):
    wrap_math: Callable[[dict[str, Any]], None]

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope = scope
        self._inlined: list[nn.Module] = []
        self._stack: list[nn.Module] = []
        self._codes: list[CodeType] = []
        self._watcher = hazards.watcher(
            scope.held, lambda: len(self.graph.nodes), self._codes, self._inlined
        )

    def run(self, module: nn.Module) -> Trace:
        if module.training or "forward" in vars(module):
            raise Untraceable("it is in training mode, or its `forward` has been replaced")
        inputs = inputs_of(module)
        graph = self.graph = fx.Graph()
        self._stack[:] = [module]
        del self._inlined[:], self._codes[:]
        outer, snapshot = sys.gettrace(), Snapshot(held_by(module))
        try:
            with _NoRealTensors():
                names = (f"input_{i}" for i in range(len(inputs)))
                tensors = [self.create_proxy("placeholder", name, (), {}) for name in names]
                graph.output(self.create_arg(self.inline(module, tensors, {})))
        finally:
            sys.settrace(outer)
            changed = snapshot.restore()
        if changed:
            raise Untraceable("it changes a container or an object that a module holds")
        for node in reversed(graph.find_nodes(op="call_function", target=getattr)):
            if not node.users:
                graph.erase_node(node)
        return Trace(graph, inputs, list(dict.fromkeys(self._inlined)), names_in(self._codes))

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def create_arg(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) in self._scope.owners:
            return self.read(value).node
        if isinstance(value, (fx.Proxy, *operations.LITERALS)) or type(value) in (
            tuple,
            list,
            dict,
        ):
            return fx.proxy.TracerBase.create_arg(self, value)
        raise Untraceable(f"it passes on a {type(value).__name__}, which a graph cannot hold")

    def read(self, tensor: Tensor, place: tuple[nn.Module, str] | None = None) -> fx.Proxy:
        proxy = self.create_proxy("get_attr", "tensor", (), {})
        owner = self._scope.owners[id(tensor)]
        proxy.node.meta |= {"tensor": owner, "read_from": place or owner}
        return proxy

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        watcher = sys.gettrace()
        sys.settrace(None)
        try:
            return self._record(kind, target, args, kwargs)
        finally:
            sys.settrace(watcher)

    def _record(self, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
        if operations.passes_through(target, args, kwargs):
            return args[0]
        args, kwargs = self.create_arg(tuple(args)), self.create_arg(kwargs)
        asks_rank = target == "dim" or (target is getattr and args[1] == "ndim")
        if asks_rank and isinstance(args[0].target, Convolution) and _is_undisturbed(args[0]):
            # The input has the same, and a second user of the result would keep a norm unfolded.
            args = (args[0].args[0], *args[1:])
        if kind == "call_function" and self._scope.is_convolution(target):
            step, tensors = self._scope.convolution(self._stack[-1], target, args, kwargs)
            if not any(isinstance(leaf, fx.Node) for leaf in _torch.tree_leaves(step.spelled)):
                target, args, kwargs = step, tensors, {}
        name = None if isinstance(target, str) or inspect.isroutine(target) else "step"
        node = self.graph.create_node(kind, target, args, kwargs, name)
        node.meta["caller"] = self._stack[-1]
        if target in (operator.getitem, getattr):
            node.meta["may_be_none"] = target is getattr or args[0].meta.get("may_be_none")
        return self.proxy(node)

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        watcher, size = sys.gettrace(), len(self.graph.nodes)
        modules, codes = len(self._inlined), len(self._codes)
        lists = any(isinstance(value, (list, dict)) for value in (*args, *kwargs.values()))
        try:
            if module.training:
                raise Untraceable("a module in it is in training mode")
            if module not in self._scope.options or hazards.has_hooks(module):
                raise Untraceable("a module in it is excluded, or has hooks")
            return self.inline(module, args, kwargs)
        except Exception:
            sys.settrace(None)
            # Around a call that stays a call, only nn.Sequential's Python is known not to care.
            in_sequence = all(type(outer).forward is nn.Sequential.forward for outer in self._stack)
            if lists or (not in_sequence and hazards.may_have_effects(module)):
                raise
            for node in reversed(list(self.graph.nodes)[size:]):
                self.graph.erase_node(node)
            del self._inlined[modules:], self._codes[codes:]
            result = self._record("call_function", module, args, kwargs)
            result.node.meta["may_be_none"] = not isinstance(module, Layer)
            return result
        finally:
            sys.settrace(watcher)

    def inline(self, module: Any, args: Any, kwargs: Any) -> Any:
        if hazards.is_intricate(module):
            raise Untraceable(f"it is a {type(module).__name__}")
        self._inlined.append(module)
        self._stack.append(module)
        self.wrap_math(getattr(module.forward, "__globals__", {}))
        watcher = sys.gettrace()
        sys.settrace(self._watcher)
        try:
            if type(module) in NORMS and module.running_mean is not None and len(args) == 1:
                # Its own `forward` branches on the input's rank.
                tensors = (module.running_mean, module.running_var, module.weight, module.bias)
                return F.batch_norm(args[0], *tensors, training=False, eps=module.eps)
            with padding.recorded(module):
                result = module.forward(*args, **kwargs)
            if sys.gettrace() is not self._watcher:
                # Python drops a trace function that raises, and something swallowed the error.
                raise Untraceable("part of it ran unwatched")
            return result
        finally:
            sys.settrace(watcher)
            self._stack.pop()
