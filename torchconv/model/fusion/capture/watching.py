"""Follows a model's Python during a capture, for what it does besides computing with tensors.

It sees every call, of Python or of C, just before it is made. One with an effect outside the
program is refused. What a function could change is noted when it starts, and put back at the end.
"""

from __future__ import annotations

import contextlib
import contextvars
import dis
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from torchconv.model.fusion import effects, hazards, references
from torchconv.model.fusion.capture.sizes import Shape, is_number
from torchconv.model.fusion.history import Snapshot

_CALL = nn.Module._call_impl.__code__
_SETTERS = {
    getattr(nn.Module, name).__code__
    for name in ("__setattr__", "__delattr__", "register_buffer", "register_parameter")
}
_ENCODER = nn.TransformerEncoder.forward.__code__
_VARIABLE = type(os.environ).__getitem__.__code__
_OUTWARD = {"logging", "random", "threading", "warnings", "queue", "concurrent", "asyncio"}
# Where the compiled functions come from that only compute, or change what they are given.
_INWARD = {"builtins", "math", "itertools", "collections", "re", "numpy", "torch", "torchconv"}
_INWARD |= {"operator", "functools", "sre", "abc", "weakref", "bisect", "heapq", "typing", "thread"}
_LOUD = {"print", "input", "breakpoint"}
_STATEFUL = (threading.local, torch.Generator)


class Refusal(BaseException):
    """It gets past the model's own `except Exception`."""

    def __init__(self, reason: str, may_pass: bool = False) -> None:
        """`may_pass` is for what the model might do only once, such as filling a cache."""
        super().__init__(reason)
        self.may_pass = may_pass


class Watcher:
    def __init__(self, module: nn.Module) -> None:
        self.stack = [module]  # of the modules that are being called
        self.modules = {module: None}  # all that have been
        self.codes: set[CodeType] = set()
        self.readers: dict[Any, Callable[[], Any]] = {}  # of the process's state that was read
        self.refusal: Refusal | None = None
        self._snapshots: list[Snapshot] = []
        self._new: set[nn.Module] = set()
        self._absent: list[tuple[Any, str]] = []  # attributes that no snapshot would take back

    def refuse(self, reason: str, may_pass: bool = False) -> NoReturn:
        sys.setprofile(None)
        self.refusal = self.refusal or Refusal(reason + _place(), may_pass)
        raise self.refusal

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Enter it in a copy of the context."""
        outer, variables = sys.getprofile(), dict(contextvars.copy_context())
        try:
            sys.setprofile(self._on_event)
            yield
        finally:
            sys.setprofile(outer)
            for home, name in self._absent:
                if name in vars(home):
                    delattr(home, name)
                    self.refusal = Refusal(f"it sets the attribute {name}", is_leaf(home))
        if self.refusal:
            raise self.refusal
        if _identities(variables) != _identities(contextvars.copy_context()):
            raise Refusal("it sets a context variable")

    def restore(self) -> list[Any]:
        """Gives what had changed."""
        return [value for snapshot in reversed(self._snapshots) for value in snapshot.restore()]

    def aside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Runs code of our own, unwatched. Any error of it ends the capture."""
        watch = sys.getprofile()
        sys.setprofile(None)
        try:
            if self.refusal:
                raise self.refusal
            return function(*args)
        except Exception as error:
            self.refuse(str(error).partition("\n")[0] or type(error).__name__)
        finally:
            sys.setprofile(watch)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._on_call(frame, frame.f_code)
        elif event == "c_call":
            self._on_compiled_call(frame, argument)
        elif event == "return" and frame.f_code is _CALL:
            self.stack.pop()
        elif event == "return" and (caller := frame.f_back) and caller.f_code in self.codes:
            self._note(caller, [argument])

    def _on_call(self, frame: FrameType, code: CodeType) -> None:
        home = _home(frame)
        if code.co_name == "forward" and isinstance(frame.f_locals.get("self"), nn.Module):
            self.modules[frame.f_locals["self"]] = None  # It may have been called directly.
        if hazards.is_foreign(home):
            self.codes.add(code)
            if _rebinds(code):
                self.refuse("it assigns to a variable outside the function")
            names = references.global_names(code) & frame.f_globals.keys()
            self._note(frame, [*frame.f_locals.values(), *map(frame.f_globals.get, names)])
            outer = [*map(frame.f_locals.get, code.co_freevars), *map(frame.f_globals.get, names)]
            reached = references.reached(outer, effects.read(code).names, is_leaf)
            if any(isinstance(value, Iterator) for value in reached):
                self.refuse("it may advance an iterator")
        elif code is _CALL:
            module = frame.f_locals["self"]
            if module._forward_hooks or module._forward_pre_hooks:
                self.refuse(f"it calls a {type(module).__name__} that has hooks")
            if isinstance(module, torch.jit.ScriptModule):
                self.refuse(f"it calls a {type(module).__name__}")
            self.stack.append(module)
            self.modules[module] = None
        elif code is _ENCODER and frame.f_locals["src_key_padding_mask"] is not None:
            # Its fast path gives zeros where the mask is set, and is not taken under a mode.
            if getattr(frame.f_locals["self"], "use_nested_tensor", True):
                self.refuse("it gives a TransformerEncoder a padding mask")
        elif code is nn.Module.__init__.__code__:
            self._new.add(frame.f_locals["self"])
        elif code in _SETTERS:
            module, name = frame.f_locals["self"], frame.f_locals["name"]
            value = frame.f_locals.get("value")
            stays = code.co_name == "__setattr__" and vars(module).get(name, self) is value
            if module not in self._new and not stays:
                self.refuse(f"it sets the attribute {name}", may_pass=True)
        elif code is hazards.NEW_HOOK:
            self.refuse("it registers a hook", may_pass=True)
        elif code is _VARIABLE:
            name = frame.f_locals["key"]
            self.readers[name] = functools.partial(os.environ.get, name)
        elif home.partition(".")[0] in _OUTWARD:
            self.refuse(f"it uses {home}", may_pass=home in ("logging", "warnings"))
        elif code.co_name == "_find_and_load":
            self.refuse("it imports a module", may_pass=True)
        elif (home, code.co_name) == ("torch._dynamo.eval_frame", "compile_wrapper"):
            self.refuse("it calls a compiled function")

    def _note(self, frame: FrameType, roots: list[Any]) -> None:
        """Of the values that a function of the model's has been given."""
        names, stored = effects.read(frame.f_code).names, _stored_on_others(frame.f_code)
        reached = references.reached(roots, names, None if stored else is_leaf)
        self._absent += [(x, n) for x in filter(is_leaf, reached) for n in stored - vars(x).keys()]
        reached = [*itertools.filterfalse(is_leaf, reached)]
        for value in reached:
            if is_stateful(value):
                self.refuse(f"it uses a {type(value).__name__}")
            kinds = type(value).__mro__ if names & {"type", "__class__"} else ()
            for home in (value, *kinds) if stored else ():
                if isinstance(home, (type, ModuleType, FunctionType)):
                    if any(hasattr(home, name) for name in stored):
                        self.refuse(f"it may set an attribute of {home.__name__}")
                    self._absent += [(home, name) for name in stored]
        if names >= {"type", "int"} and (names & {"shape", "size"} or any(map(_is_size, roots))):
            self.refuse("it may ask for a size's type")
        self._snapshots.append(Snapshot(reached))

    def _on_compiled_call(self, frame: FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        home = str(getattr(function, "__module__", None) or _defining(owner, name).__module__)
        package = home.partition(".")[0].lstrip("_")
        if package == "torch":
            self._on_torch(frame, function, owner, name)
        elif isinstance(owner, contextvars.ContextVar):
            self.readers[owner] = functools.partial(owner.get, None)
        elif package not in _INWARD or name in _LOUD or home.startswith("numpy.random"):
            is_harmless = home == "sys" and name.lstrip("_").startswith(("get", "intern"))
            if not (is_harmless or _home(frame).startswith("torchconv")):
                self.refuse(f"it calls {name}", may_pass=name == "warn")

    def _on_torch(self, frame: FrameType, function: Any, owner: Any, name: str) -> None:
        if isinstance(owner, Tensor) or "autocast" in name or "grad_enabled" in name:
            return  # The recorder sees to these.
        if isinstance(owner, torch.Generator) or name.lstrip("_").startswith(("set_", "cuda_set")):
            self.refuse(f"it calls {name}")
        is_setting = _home(frame).startswith("torch.backends") or _home(frame) == "torch"
        if is_setting and name.startswith("_get_"):
            self.readers[function] = function


def is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor)


def _identities(variables: Mapping[Any, Any]) -> dict[Any, int]:
    return {variable: id(value) for variable, value in variables.items()}


def _is_size(value: Any) -> bool:
    return is_number(value) or type(value) is Shape


def is_stateful(value: Any) -> bool:
    """Whether using it reads or changes what neither a guard nor a snapshot can see."""
    return isinstance(value, _STATEFUL) or str(type(value).__module__).startswith("numpy.random")


@functools.lru_cache(maxsize=4096)
def _rebinds(code: CodeType) -> bool:
    steps = dis.get_instructions(code)
    outer = any(step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps)
    return outer or bool(effects.read(code).globals)


@functools.lru_cache(maxsize=4096)
def _stored_on_others(code: CodeType) -> frozenset[str]:
    """The attributes that it sets on anything but `self`."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return frozenset(b.argval for a, b in pairs if b.opname == "STORE_ATTR" and a.argval != "self")


def _defining(owner: Any, name: str) -> type:
    """The class whose compiled method it is."""
    bases = (*owner.__mro__, type) if isinstance(owner, type) else type(owner).__mro__
    compiled = (b for b in bases if name in vars(b) and not hasattr(vars(b)[name], "__code__"))
    return next(compiled, type(owner))


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _place() -> str:
    """The line of the model's code that is running."""
    frame: FrameType | None = sys._getframe()
    while frame and not (_home(frame) and hazards.is_foreign(_home(frame))):
        if frame.f_code.co_name == "capture":
            return ""
        frame = frame.f_back
    return f" ({os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno})" if frame else ""
