"""Copies a model so that its hooks and closures work on the copy.

deepcopy leaves a closure pointing at the original, and copies whatever a bound hook reports to.
Here what the model holds is copied, and a function keeps all that it refers to outside the model.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections import OrderedDict
from collections.abc import Set
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from torchconv.model.convert import Model
from torchconv.model.fusion import references
from torchconv.model.fusion.effects import Effects, stored_globals


class _Rescoped(functools.partial[Any]):
    """Holds a function that was given `_Globals`, which pickle would not find under its name."""

    def __reduce__(self) -> Any:
        scope: Any = self.func.__globals__
        return rescope, (scope.original, scope.modules)


def rescope(original: FunctionType, modules: dict[str, nn.Module]) -> _Rescoped:
    """Pickles refer to this function by name."""
    function = FunctionType(original.__code__, _Globals(original, modules), original.__name__)
    function.__defaults__, function.__kwdefaults__ = original.__defaults__, original.__kwdefaults__
    return _Rescoped(function)


_WRAPPERS = (MethodType, BuiltinMethodType, functools.partial, _Rescoped, tuple, weakref.ref)
_WRAPPERS += weakref.ProxyTypes  # type: ignore[assignment]


def duplicate(model: Model) -> Model:
    tables = [vars(module)[name] for module in model.modules() for name in references.HOOKS]
    memo: dict[int, Any] = {id(table): OrderedDict() for table in tables}
    held = references.reached([model], stop=lambda value: id(value) in memo)
    for value in held:
        if isinstance(value, (*references.SHARED, *weakref.ProxyTypes)):
            memo[id(value)] = value
        # Such as the weight that `nn.utils.weight_norm` leaves behind, which deepcopy refuses.
        elif isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    result = copy.deepcopy(model, memo)
    for table in tables:
        memo[id(table)].update(table)
    copies = {id(v): memo[id(v)] for v in (*held, *tables) if memo.get(id(v), v) is not v}
    _Redirection(model, copies).mend()
    for module in result.modules():
        if isinstance(module, nn.RNNBase):  # deepcopy parts the weights that cuDNN wants as one.
            module.flatten_parameters()
    return result


class _Redirection:
    def __init__(self, model: nn.Module, copies: dict[int, Any]) -> None:
        """`copies` has the copy of each of the model's objects, by the id of the original."""
        self._copies, self._buffers = copies, {id(buffer) for buffer in model.buffers()}
        self._new = {id(value) for value in copies.values()}
        self._rebuilt: dict[int, Any] = {}
        # What hooks report to. Earlier calls may have left the original's modules in there.
        self._records: set[int] = set()

    def mend(self) -> None:
        for value in self._copies.values():
            is_container = isinstance(value, (dict, list))
            for holder in [value] if is_container else references.namespaces(value, False):
                for key in range(len(holder)) if isinstance(holder, list) else list(holder):
                    if (new := self._follow(old := holder[key], None)) is not old:
                        holder[key] = new

    def _follow(self, value: Any, names: Set[str] | None) -> Any:
        """`value` itself, unless the code that uses it leads from it to a part of the original.

        Going by that code's names spares a watcher that merely keeps the model.
        """
        value = self._copies.get(id(value), value)
        if type(value) not in _WRAPPERS and (
            id(value) in self._new
            or id(value) in self._records
            or isinstance(value, (*references.SCALARS, *references.SHARED, Tensor, type))
        ):
            return value
        if id(value) in self._rebuilt:
            return self._rebuilt[id(value)][1]
        if names is None and callable(value):
            effects = Effects([value])
            names = effects.names
            self._records |= set(map(id, effects.containers())) - self._copies.keys()
        if type(value) in _WRAPPERS:
            return self._rewrap(value, names)
        if names is None or not self._leads_back(value, names):
            return value
        if isinstance(value, FunctionType):
            return self._function(value, names)
        return self._holder(value, names)

    def _leads_back(self, value: Any, names: Set[str]) -> bool:
        def stop(part: Any) -> bool:
            is_plain_function = isinstance(part, FunctionType) and not any(references.members(part))
            is_settled = id(part) in self._new or id(part) in self._records
            return is_settled or is_plain_function or isinstance(part, (type, ModuleType))

        if isinstance(value, FunctionType) and self._global_modules(value):
            return True
        for part in references.reached([value], names, stop):
            # A result that both the model and a watcher have kept does not tie the two together.
            is_result = type(part) is Tensor and id(part) not in self._buffers
            if id(part) in self._copies and not is_result:
                return True
            if isinstance(part, CellType) and id(references.referent(part)) in self._copies:
                return True
        return False

    def _global_modules(self, function: FunctionType) -> dict[str, nn.Module]:
        if stored_globals(function.__code__):
            return {}  # Given globals of its own, it would assign to those.
        names = references.global_names(function.__code__)
        named = ((name, function.__globals__.get(name)) for name in names)
        modules = ((name, value) for name, value in named if isinstance(value, nn.Module))
        return {name: self._copies[id(m)] for name, m in modules if id(m) in self._copies}

    def _rewrap(self, value: Any, names: Set[str] | None) -> Any:
        if type(value) is _Rescoped:
            function = self._follow(value.func, names)
            return value if function is value.func else function
        is_partial = type(value) is functools.partial
        old = [value.func, value.args, *value.keywords.values()] if is_partial else None
        old = old or list(references.members(value))
        new = [self._follow(part, names) for part in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if is_partial:
            keywords = dict(zip(value.keywords, new[2:], strict=True))
            result = functools.partial(new[0], *new[1], **keywords)
            vars(result).update(vars(value))
            return result
        if type(value) is BuiltinMethodType:
            return getattr(new[1], value.__name__)
        if type(value) in weakref.ProxyTypes:
            return weakref.proxy(*new)
        return tuple(new) if type(value) is tuple else type(value)(*new)

    def _function(self, old: FunctionType, names: Set[str]) -> Any:
        """A cell that leads nowhere is shared, so that a `nonlocal` still reaches its owner."""
        fresh = [
            (cell, self._keep(cell, CellType()))
            for cell in old.__closure__ or ()
            if id(cell) not in self._rebuilt and self._leads_back(cell, names)
        ]
        cells = tuple(self._rebuilt.get(id(c), (c, c))[1] for c in old.__closure__ or ())
        modules = self._global_modules(old)
        scope = _Globals(old, modules) if modules else old.__globals__
        new = self._keep(old, FunctionType(old.__code__, scope, old.__name__, None, cells))
        for cell, other in fresh:
            other.cell_contents = self._follow(cell.cell_contents, names)
        new.__qualname__, new.__defaults__ = old.__qualname__, self._follow(old.__defaults__, names)
        new.__kwdefaults__ = self._follow(old.__kwdefaults__, names)
        vars(new).update(vars(old))
        return self._keep(old, _Rescoped(new)) if modules and "<" not in new.__qualname__ else new

    def _holder(self, old: Any, names: Set[str]) -> Any:
        """A view or a shallow copy, with only the entries that lead back replaced."""
        if isinstance(old, (tuple, frozenset)):
            return getattr(old, "_make", type(old))(self._follow(part, names) for part in old)
        if cls := _viewable_class(old):
            state = _state(old)
            own = [n for n in references.named(state, names) if self._leads_back(state[n], names)]
            view = self._keep(old, object.__new__(_view_class(cls, *own)))
            object.__setattr__(view, "__dict__", vars(old))
            references.Slots(view).update({name: self._follow(state[name], names) for name in own})
            return view
        new = self._keep(old, copy.copy(old))
        if isinstance(old, dict):
            new.clear()
            new.update({self._follow(k, names): self._follow(v, names) for k, v in old.items()})
        elif isinstance(old, references.MUTABLE):
            references.refill(new, [self._follow(part, names) for part in old])
        else:
            if isinstance(old, nn.Module):
                vars(new).update({k: vars(old)[k].copy() for k in references.REGISTRIES})
            for space in references.namespaces(new, False):
                for name in references.named(space, names):
                    space[name] = self._follow(space[name], names)
        return new

    def _keep(self, old: Any, new: Any) -> Any:
        """Before its parts are followed, as they may lead round to it."""
        self._rebuilt[id(old)] = old, new
        self._new.add(id(new))
        return new


def _viewable_class(value: Any) -> Any:
    """None unless it is an ordinary object, all of whose state is in its `__dict__`."""
    cls = vars(type(value)).get("_viewed", type(value))
    special = ("__new__", "__slots__", "__init_subclass__")
    is_special = any(vars(base).get(name) for base in cls.__mro__[:-1] for name in special)
    return cls if cls.__dictoffset__ and not (is_special or issubclass(cls, nn.Module)) else None


@functools.cache
def _view_class(cls: type, *own: str) -> type:
    """For an object that shares another's `__dict__`, but for these attributes.

    A watcher that refers to the model thus sees the copy, and still reports to its owner.
    """
    members = {"__slots__": own, "__module__": cls.__module__, "_viewed": cls}
    members["__reduce_ex__"] = lambda view, _: (object.__new__, (cls,), _state(view))
    members["__del__"] = lambda view: None  # A watcher's tends to remove the original's hooks.
    return type(cls.__name__, (cls,), members)


def _state(view: Any) -> dict[str, Any]:
    return vars(view) | dict(references.Slots(view))


class _Globals(dict[str, Any]):
    """For a function that knows the model as a global variable, as in a script."""

    def __init__(self, function: FunctionType, modules: dict[str, nn.Module]) -> None:
        others = function.__globals__
        super().__init__(
            {name: others.get(name) for name in ("__name__", "__builtins__")} | modules
        )
        self.original, self.modules = getattr(others, "original", function), modules
        self._others = others

    def __missing__(self, name: str) -> Any:
        return self._others[name]
