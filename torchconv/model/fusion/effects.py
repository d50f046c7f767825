"""Estimates, from the names in their code, what a model's untraced Python and hooks can change.

It errs towards too much, which costs a fold. Guards catch what it misses.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from torchconv.model.fusion import hazards, references

ANY_NAME = "*"  # among the names that are stored, for one that is computed

# Python calls these without their being named.
_IMPLIED = {"__call__", "__getitem__", "__setitem__", "__enter__", "__exit__", "__next__"}
# A child that is called has effects of its own, and a new object's are on itself.
_UNFOLLOWED = {"forward", "__init__"}
# Names are not told apart by class, so that each further call takes in much that never runs.
_DEEPEST_CALL = 4
_SETTERS = {"setattr", "delattr", "register_buffer", "register_parameter", "__dict__", "vars"}
_BY_NAME = {*_SETTERS, *references.REGISTRIES, "getattr", "hasattr", "attrgetter"}
_BY_NAME |= {"get_buffer", "get_parameter", "get_submodule"}
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}
_ITEM_STORES = {"STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_DEREF"}
_FILLERS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault"}
_CLASS_TESTS = {"isinstance", "issubclass", "type", "__class__"}
_METADATA = {"dtype", "device", "shape", "size", "ndim", "dim", "is_cuda", "requires_grad"}
_UNVERSIONED = {"data", "numpy"}  # A write by way of these leaves a tensor's version as it was.
_TENSOR_LISTS = {"parameters", "buffers", "named_parameters", "named_buffers", "state_dict"}
_MODULE_LISTS = {"modules", "children", "named_modules", "named_children", "get_submodule", "apply"}
# Such as `mul_`, `constant_` of nn.init, and `_foreach_lerp_`.
_IN_PLACE = {name for home in (Tensor, torch, nn.init) for name in dir(home) if name.endswith("_")}
_IN_PLACE -= {"requires_grad_", *(name for name in _IN_PLACE if name.endswith("__"))}


@dataclass(frozen=True)
class Code:
    names: frozenset[str]
    stored: frozenset[str]  # attributes and globals that it binds
    globals: frozenset[str]  # the globals among those
    written: frozenset[str]  # attributes whose tensors it may change in place, or lists
    filled: frozenset[str]  # variables and attributes whose containers it adds to
    mutates: bool  # a container, an array or a variable of a closure


@functools.lru_cache(maxsize=4096)
def read(code: CodeType) -> Code:
    steps = list(references.instructions(code))
    constants = (step.argval for step in steps if step.opname in ("LOAD_CONST", "KW_NAMES"))
    parts = (part for value in constants for part in (value if type(value) is tuple else [value]))
    strings = {part for part in parts if isinstance(part, str) and part.isidentifier()}
    loads = [step for step in steps if step.opcode in dis.hasname and step.opname not in _STORES]
    loaded = {step.argval for step in loads}
    stored = {step.argval for step in steps if step.opname in _STORES}
    has_out = "out" in strings
    strings = strings if loaded & _BY_NAME else set()
    stored |= strings if loaded & _SETTERS else set()
    stored |= {ANY_NAME} if "setattr" in loaded and not strings else set()
    in_place = any(
        step.opname in _ITEM_STORES
        or step.opname.startswith("INPLACE_")
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in steps
    )
    written: set[str] = set()
    if in_place or loaded & _IN_PLACE or "data" in stored or has_out:
        pairs = itertools.pairwise(steps)
        used = (a for a, b in pairs if "ATTR" not in b.opname or b.argval not in _METADATA)
        written = {step.argval for step in used if step.opcode in dis.hasname} | strings
    if not (loaded & _IN_PLACE or "data" in stored):
        # Libraries list a model's parts for many other reasons.
        written -= _TENSOR_LISTS | (set() if stored else _MODULE_LISTS)
    if not loaded & {*_METADATA, "numel", "next"}:
        # It may compute with their values, and a copy lists its weights as they are folded.
        written |= loaded & {"parameters", "named_parameters"}
    mutates = in_place or bool(loaded & (hazards.MUTATORS | {"add", "fill", "next"}))
    globals = {step.argval for step in steps if step.opname in _STORES and "GLOBAL" in step.opname}
    sets = (loaded | stored | strings, stored, globals, written, _filled(steps))
    return Code(*map(frozenset, sets), mutates)  # type: ignore[call-arg, arg-type]


def _filled(steps: list[dis.Instruction]) -> Iterator[str]:
    """The `seen` of `seen.append(...)` and of `seen[key] = ...`."""
    for first, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        is_method = second.opname in ("LOAD_ATTR", "LOAD_METHOD") and second.argval in _FILLERS
        if isinstance(first.argval, str) and (is_method or third.opname == "STORE_SUBSCR"):
            yield first.argval


def names_in(codes: Iterable[CodeType]) -> frozenset[str]:
    """All that this code looks up by name, and the names by which it was found itself."""
    return frozenset().union(*(read(code).names | {code.co_name} for code in set(codes)))


def stored_globals(code: CodeType) -> frozenset[str]:
    return read(code).globals


def asks_for(modules: Iterable[nn.Module], word: str) -> bool:
    """Whether a method of theirs, other than a constructor, tests for a class with such a name."""
    classes = {cls for module in modules for cls in type(module).__mro__}
    own = (vars(cls) for cls in classes if hazards.is_foreign(cls.__module__))
    members = (member for space in own for name, member in space.items() if name != "__init__")
    functions = (value for member in members for value in (member, *references.members(member)))
    inner = (inspect.unwrap(value) for value in functions if type(value) is FunctionType)
    return any(_tests_for(f.__code__, word) for f in inner if type(f) is FunctionType)


def _tests_for(code: CodeType, word: str) -> bool:
    texts = (part for part in (*code.co_names, *code.co_consts) if isinstance(part, str))
    if _CLASS_TESTS & {*code.co_names} and any(word in t and t.isidentifier() for t in texts):
        return True
    return any(_tests_for(part, word) for part in code.co_consts if isinstance(part, CodeType))


class Effects:
    """Those of some functions, such as a module's hooks, and of all that they may call."""

    def __init__(self, functions: Iterable[Any], module: nn.Module | None = None) -> None:
        """They are given `module`."""
        self._roots, self.names = [module, *functions], set(_IMPLIED)
        for _ in range(_DEEPEST_CALL + 1):
            size = len(self.names)
            self.reached = references.reached(self._roots, self.names)
            self._codes = {
                value: read(value.__code__)
                for value in self.reached
                if type(value) is FunctionType and references.namespaces(value)
            }
            self.names.update(*(code.names - _UNFOLLOWED for code in self._codes.values()))
            if len(self.names) == size:
                break
        self.stored = frozenset().union(*(code.stored for code in self._codes.values()))
        self.globals = frozenset().union(*(code.globals for code in self._codes.values()))
        self.mutates = any(code.mutates for code in self._codes.values())

    def containers(self) -> Iterator[Any]:
        """Those that the code adds to under their own names."""
        names = frozenset().union(*(code.filled for code in self._codes.values()))
        for value in self.reached:
            for space in (*references.namespaces(value), references.variables(value)):
                found = (space[name] for name in references.named(space, names))
                yield from (part for part in found if isinstance(part, references.MUTABLE))

    def tensors(self, only_unversioned: bool = False) -> Iterator[Tensor]:
        """Those that may be changed in place, or have another put in their place."""
        for function, code in self._codes.items():
            if (code.stored or code.written) and (
                code.names & _UNVERSIONED or not only_unversioned
            ):
                name = function.__name__
                owners = (v for v in self.reached if getattr(type(v), name, None) is function)
                near = references.reached([*self._roots, function, *owners], code.names)
                # If its own names lead to none, it works on what it is handed.
                targets = list(_targets(code, near)) or _targets(code, self.reached)
                yield from (tensor for tensor in targets if tensor is not None)


def _targets(code: Code, holders: list[Any]) -> Iterator[Tensor | None]:
    """None stands for a parameter or buffer that is absent."""
    names, modules = code.stored | code.written, [h for h in holders if isinstance(h, nn.Module)]
    if code.written & (_MODULE_LISTS | _TENSOR_LISTS):
        holders = [*holders, *(inner for module in modules for inner in module.modules())]
    if code.written & _TENSOR_LISTS:
        yield from (t for module in modules for t in (*module.parameters(), *module.buffers()))
    for holder in holders:
        spaces = references.namespaces(holder)
        values = [space[name] for space in spaces for name in references.named(space, names)]
        values += references.members(holder) if code.written else ()
        yield from (value for value in values if isinstance(value, Tensor))
    for module in modules:
        yield from (None for name in code.stored if name in {*module._parameters, *module._buffers})


def of_call(module: nn.Module, traced: bool = False) -> Effects:
    """Of its hooks, and of its own Python unless a graph takes the place of that."""
    methods = ("forward", "_conv_forward")
    own = [space.get(name) for space in references.namespaces(module) for name in methods]
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return Effects([*hooks, *([] if traced else own)], module)


def memory(tensor: Tensor) -> Hashable:
    """The same for all tensors that a write to this one could change."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_plain else id(tensor)
