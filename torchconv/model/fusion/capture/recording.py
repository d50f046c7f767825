"""Records what a call does to tensors, as a graph of PyTorch's functions and of convolutions.

The model's Python gets stand-ins, and every question about one is answered from a fake tensor.
What does not depend on the inputs' values is computed for real, as the model may cache it.

A node's meta has its fake tensor or plain value as "val", the module that made it as "caller", the
nodes whose memory it changes as "writes", and those whose memory it may share as "aliases".
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from torchconv import _torch, config
from torchconv.model.fusion import folding, hazards, operations, steps
from torchconv.model.fusion.capture import calls, recurrent, sizes, strides
from torchconv.model.fusion.capture.nodes import INTEGERS
from torchconv.model.fusion.capture.sizes import Number, Shape, each
from torchconv.model.fusion.capture.watching import Watcher
from torchconv.model.fusion.hazards import Untraceable
from torchconv.model.fusion.steps import Convolution
from torchconv.model.fusion.tracing import Layer, Scope
from torchconv.problem import Activation, packed_strides
from torchconv.tuning.memo import Memo

MOST_OPERATIONS = 3000
# These follow from the inputs' kinds.
_FIXED = {"dtype", "device", "layout", "ndim", "dim", "ndimension", "element_size", "itemsize"}
_FIXED |= {"get_device", "is_floating_point", "is_complex", "result_type", "grad_fn", "type"}
_FIXED |= {f"is_{x}" for x in ("cuda", "cpu", "meta", "mps", "sparse", "nested", "quantized")}
_SIZES = {"shape", "size", "numel", "nelement"}
_BEYOND_GRAPHS = {"data_ptr", "__repr__", "__format__", "requires_grad_", "_version", "_base"}
_BEYOND_GRAPHS |= {"__set__", "__delete__", "grad", "backward", "register_hook", "__deepcopy__"}
# Whether these copy depends on strides or sizes.
_MAYBE_VIEWS = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "to", "einsum"}
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16}
# A tensor among their other arguments stands for a number.
_TAKE_NUMBERS = {"pad", "narrow", "view", "reshape"}
_LITERALS = (*operations.LITERALS, torch.layout)
# Fake tensors take up to a millisecond an operation, and a model repeats most of its own.
_inferred: Memo[Any] = Memo()


@dataclass(eq=False)
class _Memory:
    is_given: bool = False  # by the caller or the model
    is_real: bool = True  # whether its contents are known


@dataclass(eq=False)
class _Value:
    tensor: Tensor  # as the model's Python has it
    node: fx.Node
    memory: _Memory


@functools.cache
def _effects() -> Any:
    class Effects(_torch.watcher()):  # type: ignore[misc]
        """Sees the operators beneath a function."""

        written: Any = None  # a list of tensors, and None between functions
        forbidden: frozenset[int] = frozenset()

        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if self.written is None:
                self.refuse(f"compiled code calls {func}")
            if "c10d" in func.namespace:  # Their schemas keep quiet about what they write.
                raise Untraceable("it communicates with other processes")
            given = dict(zip(_names(func), args, strict=False)) | (kwargs or {})
            if torch.Tag.nondeterministic_seeded in func.tags and given.get("dropout_p", 1):
                # Attention's operators have the tag, and mostly leave out their dropout.
                if "dropout_p" in _names(func) and "dropout_p" not in given:
                    return func(*args, **kwargs or {})
                raise Untraceable("it draws random numbers")
            changed: list[Any] = [given.get(name) for name in _written(func)]
            if given.get("training"):  # Batch norm's schema keeps quiet about these.
                changed += [given.get("running_mean"), given.get("running_var")]
            changed = [x for x in _torch.tree_leaves(changed) if x is not None]
            if self.forbidden.intersection(map(_storage, changed)):
                raise Untraceable("it changes its input, a parameter or a buffer in place")
            self.written += changed
            return func(*args, **kwargs or {})

    return Effects


@functools.cache
def _names(operator: Any) -> list[str]:
    return [argument.name for argument in _torch.schema_of(operator).arguments]


@functools.cache
def _written(operator: Any) -> list[str]:
    arguments = _torch.schema_of(operator).arguments
    return [x.name for x in arguments if x.alias_info and x.alias_info.is_write]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class Recorder(TorchFunctionMode):
    def __init__(self, scope: Scope, watcher: Watcher) -> None:
        self.graph = fx.Graph()
        self.held: list[Tensor] = []  # the model's tensors that the graph reads
        self.checks_values = False  # or only sizes
        self.effects = _effects()()
        self.effects.refuse = watcher.refuse
        self._scope, self._watcher = scope, watcher
        self._fakes = _torch.fakes()()
        self._values: dict[int, _Value] = {}
        self._shapes: dict[fx.Node, Shape] = {}
        self._settled: list[Number] = []
        self._operations = 0
        self._casting, self._grad_mode = calls.casting(), torch.is_grad_enabled()

    def stand_in(self, input: Tensor) -> Tensor:
        node = self._add(
            "placeholder", f"input_{len(self._values)}", (), {}, self._like(input, False)
        )
        return self._give(node, _Memory(is_given=True, is_real=False))

    def close(self, leaves: Iterable[Any]) -> None:
        if any(isinstance(leaf, Tensor) and vars(leaf) for leaf in leaves):
            raise Untraceable("it returns a tensor with attributes of its own")
        if torch.is_grad_enabled() != self._grad_mode:
            raise Untraceable("it leaves grad mode changed")
        self.graph.output(each(self._node, tuple(leaves)))

    def forget(self) -> None:
        for number in self._settled:
            sizes.spend(number)
        self._values.clear()

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        return self._watcher.aside(self._compute, function, *operands)

    def settle(self, number: Number) -> None:
        self._settled.append(number)
        self._watcher.aside(self._check, number.origin)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._watcher.aside(self._call, func, args, kwargs or {})

    def convolve(self, step: Convolution, *tensors: Any) -> Tensor:
        """In place of a step of a traced graph, whose epilogue is found again later."""
        result = self.unobserved(self._convolve, step, *tensors[:3], Activation())
        self._value(result).node.meta["had_residual"] = tensors[3] is not None
        if isinstance(step, steps.ScaledConvolution):
            result = result.to(torch.promote_types(result.dtype, tensors[1].dtype))
            result = result[None] if step.constant_rank > result.dim() else result
        return step.finish(result, tensors[3])

    def unobserved(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._watcher.aside(self._quietly, function, *args)

    def _quietly(self, function: Callable[..., Any], *args: Any) -> Any:
        self.effects.written = []
        try:
            with _torch.without_torch_function():
                return function(*args)
        finally:
            self.effects.written = None

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func is _torch.set_grad_mode:
            return func(*args, **kwargs)
        if calls.casting() != self._casting or torch.is_grad_enabled() > self._grad_mode:
            raise Untraceable("it changes autocast, the options or grad mode")
        return self._quietly(self._route, func, args, kwargs)

    def _route(self, func: Any, args: Any, kwargs: Any) -> Any:
        name, op, target = getattr(func, "__name__", ""), "call_function", func
        if not args and "input" in kwargs:  # The rewrites look for it in the first place.
            args, kwargs = (kwargs["input"],), {k: v for k, v in kwargs.items() if k != "input"}
        if name == "__get__":
            name = func.__self__.__name__
            func, target, args = getattr, getattr, (args[0], name)
        elif getattr(Tensor, name, None) is func:
            op, target = "call_method", name
        elif hazards.is_foreign(getattr(func, "__module__", None) or "torch"):
            raise Untraceable(f"it calls {name}, which overrides PyTorch's handling")
        if name in _BEYOND_GRAPHS:
            raise Untraceable(f"it uses a tensor's {name}")
        if name == "new" and any(isinstance(x, torch.Size) for x in args):
            raise Untraceable("it gives `new` a shape, which a graph would take for values")
        if name in _FIXED and (name != "type" or len(args) + len(kwargs) == 1):
            return func(*each(self._fake, args), **each(self._fake, kwargs))
        if name == "requires_grad" and not self._value(args[0]).memory.is_given:
            return False  # No graph serves a call that needs a gradient.
        if name in _SIZES and args:
            shape, axis = self._shape(args[0]), kwargs.get("dim", (*args, None)[1])
            if name in ("numel", "nelement"):
                return shape.numel()
            return shape if name == "shape" or axis is None else shape[axis]
        caller = self._watcher.stack[-1]
        is_excluded = caller in self._scope.names and caller not in self._scope.options
        if operations.passes_through(func, args, kwargs):
            return args[0]
        if op == "call_method" and (dtype := self._cast(name, args, kwargs)):
            if dtype == self._fake(args[0]).dtype:
                return args[0]
            func, name, target, args, kwargs = Tensor.to, "to", "to", (args[0], dtype), {}
        if not is_excluded and self._scope.is_convolution(func):
            step, tensors = self._scope.convolution(caller, func, *each(_settled, (args, kwargs)))
            # One of constants, as when a filter is built, may end up in a cache.
            is_real = all(x is None or self._value(x).memory.is_real for x in tensors)
            if tensors[3] is None and (isinstance(caller, Layer) or not is_real):
                return self._convolve(step, tensors[0], tensors[1], tensors[2], step.activation)
        latest = next(iter(reversed(self.graph.nodes)))
        if func in recurrent.FUNCTIONS:
            return self._recur(recurrent.Recurrence.of(func, args, kwargs), *args[:3])
        if name in _TAKE_NUMBERS and args:
            args = (args[0], *each(self._number, args[1:]))
        elif name == "__getitem__":
            args = (args[0], self._with_numbers(args[1]))
        result = self._operate(func, name, op, target, args, kwargs)
        if is_excluded:
            for node in operations.between(latest):
                node.meta["excluded"] = node.op != "get_attr" and node.target is not sizes.check
        return result

    def _number(self, leaf: Any) -> Any:
        """In place of an integer tensor that PyTorch would read, so that the rewrites see one."""
        if not (isinstance(leaf, Tensor) and (value := self._value(leaf)).memory.is_real):
            return leaf
        if leaf.dim() or leaf.dtype not in INTEGERS:
            return leaf
        self.checks_values = True
        return sizes.number(self._add("call_method", "item", (value.node,), {}, leaf.item()), self)

    def _with_numbers(self, index: Any) -> Any:
        if type(index) is tuple:
            return (*map(self._with_numbers, index),)
        return each(self._number, index) if isinstance(index, slice) else index

    def _recur(self, step: recurrent.Recurrence, input: Any, state: Any, weights: Any) -> Any:
        operands = each(self._node, (input, state, weights))
        if not all(self._value(weight).memory.is_real for weight in weights):
            raise Untraceable("a recurrent layer's weights depend on its input")
        with _torch.without_dispatch_modes():
            descriptions = step.describe(self._fake(input), each(self._fake, state), weights)
        results = tuple(self._empty(*description) for description in descriptions)
        node = self._add("call_function", step, operands, {}, None)
        return self._result(node, results, "", [], False, ())

    def _cast(self, name: str, args: Any, kwargs: Any) -> torch.dtype | None:
        """The dtype, if the method changes nothing else."""
        if name not in ("to", "type", "type_as", *_CASTS) or {*kwargs} - {"dtype", "device"}:
            return None
        own = self._fake(args[0])
        dtype, device = _CASTS.get(name, own.dtype), own.device
        for value in (*args[1:], *kwargs.values()):
            if isinstance(value, Tensor):
                dtype, device = self._fake(value).dtype, self._fake(value).device
            elif isinstance(value, torch.dtype):
                dtype = value
            elif isinstance(value, torch.device):
                device = value
            elif value is not None:
                return None
        return dtype if device == own.device else None

    def _operate(self, func: Any, name: str, op: str, target: Any, args: Any, kwargs: Any) -> Any:
        self._operations += 1
        if self._operations > MOST_OPERATIONS:
            raise Untraceable(f"it has over {MOST_OPERATIONS} operations")
        leaves: list[Any] = []
        each(leaves.append, (args, kwargs))
        operands = [self._value(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        places, keywords = each(self._node, (args, kwargs))
        is_real = all(value.memory.is_real for value in operands)
        if func is folding.unfold and isinstance(self._watcher.stack[-1], Layer):
            is_real = False  # Or the run would hold all those weights twice.
        hints = [x.tensor if is_real else x.node.meta["val"] for x in operands]
        pairs = list(zip(operands, hints, strict=True))
        self.effects.forbidden = frozenset(_storage(h) for x, h in pairs if x.memory.is_given)
        geometry = [(hint.shape, hint.stride()) for hint in hints]
        if is_real:
            result = func(*each(sizes.plain, args), **each(sizes.plain, kwargs))
        else:
            result = self._infer(func, name, each(self._fake, (args, kwargs)), hints)
        self.effects.forbidden = frozenset()
        if geometry != [(hint.shape, hint.stride()) for hint in hints]:
            raise Untraceable(f"it reshapes a tensor in place, with {name}")
        if result is NotImplemented:
            return result
        written = {*map(_storage, self.effects.written)}
        changed = [value for value, hint in pairs if _storage(hint) in written]
        node = self._add(op, target, places, keywords, None)
        node.meta["writes"] = [value.node for value in changed]
        for value in changed:
            value.memory.is_real &= is_real
        return self._result(node, result, name, pairs, is_real, changed)

    def _infer(self, func: Any, name: str, given: Any, fakes: list[Tensor]) -> Any:
        """What the function gives for fake tensors."""
        key = func, self._casting, repr(each(_description, given))
        if known := _inferred.get(key):
            return self._empty(*known)
        with self._fakes:
            try:
                result = func(*given[0], **given[1])
            except (_torch.DataDependent, _torch.DataDependentShape):
                raise Untraceable(f"what {name} gives depends on a tensor's values") from None
        if not isinstance(result, Tensor) or any(result is fake for fake in fakes):
            return result
        with _torch.without_dispatch_modes():
            is_view = _storage(result) in map(_storage, fakes)
            name = given[1].get("mode", name) if name == "pad" else name
            if (real := strides.of_result(name, result, fakes, is_view)) != result.stride():
                result.as_strided_(result.shape, real)
        is_new = not (is_view or {*map(_storage, self.effects.written)} & {*map(_storage, fakes)})
        if is_new and all(fake.dim() for fake in fakes):  # A scalar's value may have had a say.
            _inferred.put(key, _description(result))
        return result

    def _result(
        self, node: fx.Node, result: Any, name: str, pairs: Any, is_real: bool, changed: Any
    ) -> Any:
        if isinstance(result, Tensor):
            shared = [x for x, hint in pairs if _storage(hint) == _storage(result)]
            if name in _MAYBE_VIEWS and not shared and result.dtype == pairs[0][1].dtype:
                shared = [pairs[0][0]]
            node.meta["val"] = self._like(result) if is_real else result
            node.meta["aliases"] += [value.node for value in shared]
            if name.startswith("squeeze"):
                self._check(self._add("call_method", "dim", (node,), {}, result.dim()))
            for value, hint in pairs:
                if hint is result and value in changed:
                    value.node = node
                    return value.tensor
            memory = shared[0].memory if shared else _Memory(is_real=is_real)
            if is_real:  # The operand itself may have come back, and needs its own node.
                return self._give(node, memory, result.detach() if shared else result)
            return self._give(
                node, memory if not memory.is_real else _Memory(memory.is_given, False)
            )
        node.meta["val"] = result
        if isinstance(result, (tuple, list)) and any(isinstance(x, Tensor) for x in result):
            self._check(self._add("call_function", len, (node,), {}, len(result)))
            nodes = (
                self._add("call_function", operator.getitem, (node, at), {}, None)
                for at in range(len(result))
            )
            parts = []
            for part, value in zip(nodes, result, strict=True):
                parts.append(self._result(part, value, name, pairs, is_real, ()))
                node.meta["aliases"] += part.meta["aliases"]
            return type(result)(parts)
        if result is not None:
            each(self._node, result)
            self.checks_values = True
            self._check(node)
        return result

    def _convolve(
        self, original: Convolution, input: Any, weight: Any, bias: Any, activation: Activation
    ) -> Tensor:
        step = Convolution(original.name, original.spelled, activation, original.options, None)
        step.norms, step.folded = original.norms, original.folded
        nodes, fake = [*each(self._node, (input, weight, bias))], self._fake(input)
        if fake.dim() != self._fake(weight).dim():
            raise Untraceable("a convolution's input has no batch dimension")
        filters = self._fake(weight)
        if nodes[1].target is folding.unfold and nodes[1].args[1] is None:
            nodes[1] = nodes[1].args[0]
        elif original.weight_was is not None:
            was = packed_strides(filters.shape, "nhwc" if original.weight_was else "nchw")
            filters = self._empty(filters.shape, was, filters.dtype, filters.device)
        elif not {"layout", "algorithm"} & config.decode(config.inherit(step.options)).keys():
            step.options = config.merge(step.options, config.encode({"layout": "nhwc"}))
        shape, dtype = step.result_shape(fake, filters), steps.result_dtype(fake)
        layout = strides.of_convolution(original, fake, filters)
        result = self._empty(shape, packed_strides(shape, layout), dtype, fake.device)
        node = self._add("call_function", step, (*nodes, None), {}, result)
        return self._give(node, _Memory(is_real=False))

    def _shape(self, tensor: Tensor) -> Any:
        node = self._value(tensor).node
        shape = node.meta["val"].shape
        if node.op == "get_attr":
            return shape
        if node not in self._shapes:
            whole = self._add("call_function", getattr, (node, "shape"), {}, shape)
            parts = (
                self._add("call_function", operator.getitem, (whole, axis), {}, n)
                for axis, n in enumerate(shape)
            )
            self._shapes[node] = Shape(sizes.number(x, self) for x in parts)
        return self._shapes[node]

    def _compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        value = function(*map(sizes.plain, operands))
        node = self._add("call_function", function, each(self._node, operands), {}, value)
        if type(value) in (int, float):
            return sizes.number(node, self)
        self._check(node)
        return value

    def _check(self, node: fx.Node) -> None:
        self._add("call_function", sizes.check, (node, node.meta["val"]), {}, None)

    def _add(self, op: str, target: Any, args: Any, kwargs: Any, value: Any) -> fx.Node:
        node = self.graph.create_node(
            op, target, args, kwargs, target if op == "placeholder" else "v"
        )
        node.meta |= {"val": value, "caller": self._watcher.stack[-1], "writes": [], "aliases": []}
        return node

    def _give(self, node: fx.Node, memory: _Memory, real: Tensor | None = None) -> Tensor:
        fake = node.meta["val"]
        with _torch.without_dispatch_modes():
            tensor = (
                torch.empty(fake.shape, dtype=fake.dtype, device="meta") if real is None else real
            )
        self._values[id(tensor)] = _Value(tensor, node, memory)
        return tensor

    def _value(self, tensor: Tensor) -> _Value:
        if id(tensor) not in self._values:
            if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
                raise Untraceable(f"it uses a {type(tensor).__name__} that is no plain tensor")
            if tensor.is_meta:
                raise Untraceable("it uses a tensor without data")
            node = self._add("get_attr", f"held_{len(self.held)}", (), {}, self._like(tensor))
            node.meta["tensor"] = self._scope.owners.get(id(tensor))
            self.held.append(tensor)
            self._give(node, _Memory(is_given=True), tensor)
        return self._values[id(tensor)]

    def _node(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self._value(leaf).node
        if sizes.is_number(leaf):
            return leaf.origin or leaf.value
        if hasattr(leaf, "item") and getattr(leaf, "shape", None) == ():  # NumPy's scalars
            return leaf.item()
        if not isinstance(leaf, _LITERALS):
            raise Untraceable(f"it passes on a {type(leaf).__name__}, which a graph cannot hold")
        return leaf

    def _fake(self, leaf: Any) -> Any:
        return self._value(leaf).node.meta["val"] if isinstance(leaf, Tensor) else sizes.plain(leaf)

    def _like(self, tensor: Tensor, is_known: bool = True) -> Tensor:
        fake = self._empty(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        if is_known and not tensor.dim():  # It may be passed as a number.
            fake.constant = tensor.detach().clone()  # type: ignore[attr-defined]
        return fake

    def _empty(self, shape: Any, steps: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        with _torch.without_dispatch_modes():
            meta = torch.empty_strided(shape, steps, dtype=dtype, device="meta")
            return _torch.FakeTensor(self._fakes, meta, device)


def _description(leaf: Any) -> Any:
    is_tensor = isinstance(leaf, Tensor)
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if is_tensor else leaf


def _settled(leaf: Any) -> Any:
    return leaf.settled() if sizes.is_number(leaf) else leaf
