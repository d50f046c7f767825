"""Finds Python that a trace would get wrong without an error.

torch.fx runs `forward` once, on stand-ins, and records only what is done to them. It would freeze
an `isinstance` test or a random number, and drop a `with` block or a store to an attribute. So each
line of the model's code is looked at just before it runs.
"""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import BuiltinMethodType, CodeType, FrameType, MethodType
from typing import Any

from torch import fx, nn
from torch.utils.hooks import RemovableHandle

from torchconv import _torch

_TRUSTED = {"torch", "torchconv", *sys.stdlib_module_names}
_MODULE_CALL = nn.Module._call_impl.__code__
# It runs before any hook is registered.
NEW_HOOK = RemovableHandle.__init__.__code__
_SIMPLE = {"torch.fx.graph_module", "torch.nn.utils.parametrize"} | {
    f"torch.nn.modules.{name}"
    for names in (
        ("module", "container", "conv", "linear", "activation", "batchnorm", "normalization"),
        ("dropout", "pooling", "padding", "upsampling", "flatten"),
    )
    for name in names
}
_DECORATORS = {"contextlib", "torch.amp.autocast_mode", "torch.utils._contextlib"}
# These treat a value according to its type.
_SORTERS = {"copy", "functools", "torch.utils._pytree", "torch.utils._cxx_pytree"}
_HANDLERS = {"PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH"}
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE"}
_STORES |= {"DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR"}
MUTATORS = {"append", "appendleft", "clear", "extend", "insert", "pop", "popleft", "remove"}
MUTATORS |= {"reverse", "setdefault", "update"}
_EFFECTS = {"print", "setattr", "delattr", "register_buffer", "manual_seed", "train"}
_STATE = {"random", "rng", "next", "time", "perf_counter", "environ", "getenv", "get_default_dtype"}
_STATE |= {f"is_{mode}_enabled" for mode in ("grad", "autocast", "inference_mode")}
_STATE |= {"grad", "grad_fn"}
_QUESTIONS = {"isinstance", "type", "hasattr", "getattr", "callable", "id", "str", "repr"}
_TYPE_TESTS = {"isinstance", "is_tensor", "__class__"}
_CONSUMERS = ("CALL", "PRECALL", "KW_NAMES", "IS_OP")


class Untraceable(Exception):
    """Says why."""


@dataclass
class _Line:
    variables: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)  # of globals and attributes
    has_effect: bool = False
    mutates: bool = False  # a container that a variable holds
    indexes: bool = False
    asks_type: bool = False
    asks_identity: bool = False
    asks_none: bool = False


@functools.lru_cache(maxsize=1024)
def _lines(code: CodeType) -> dict[int, _Line] | None:
    """None if it handles exceptions, as every `with` block does."""
    starts, lines = dict(dis.findlinestarts(code)), dict[int, _Line]()
    line, before, skipped, joined = _Line(), None, False, _joined(code)
    for step in dis.get_instructions(code):
        if step.opname in _HANDLERS:
            return None
        if number := starts.get(step.offset):
            line = lines[number] = lines.setdefault(joined.get(number, number), _Line())
        operation, value = step.opname, step.argval
        if operation == "TO_BOOL":
            continue
        # What follows `self.training and` never runs in a module that is traced.
        after_training = (
            before is not None and before.argval == "training" and "ATTR" in before.opname
        )
        skipped = (skipped and not step.is_jump_target) or (
            after_training and "IF_FALSE" in operation
        )
        if "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            line.variables.update(value if isinstance(value, tuple) else [value])
        elif operation in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD"):
            line.names.update([] if skipped else [value])
            line.asks_type |= value in (_QUESTIONS if operation == "LOAD_GLOBAL" else ())
            line.asks_type |= value in _TYPE_TESTS
            line.mutates |= value in MUTATORS
            on_variable = before is not None and "LOAD_FAST" in before.opname
            line.has_effect |= value in _EFFECTS or (value in MUTATORS and not on_variable)
        elif operation == "IS_OP" and before and before.argrepr != "None":
            line.asks_identity = True
        elif operation == "IS_OP" or operation.endswith("_NONE"):
            line.asks_none = True
        line.indexes |= operation == "BINARY_SUBSCR" or step.argrepr == "[]"
        line.asks_type |= operation.startswith("MATCH_")
        line.has_effect |= operation in _STORES
        line.has_effect |= operation == "STORE_DEREF" and value in code.co_freevars
        before = step
    return lines


def _joined(code: CodeType) -> dict[int, int]:
    """The first line of each call or comparison that spans several, by its later lines.

    Python goes back to that line for the operation, once it has the operands.
    """
    starts, first = dict(dis.findlinestarts(code)), dict[int, int]()
    number = furthest = 0
    for step in dis.get_instructions(code):
        number = starts.get(step.offset) or number
        if step.offset in starts and step.opname.startswith(_CONSUMERS):
            first |= dict.fromkeys(range(number + 1, furthest + 1), first.get(number, number))
        furthest = max(furthest, number)
    return first


def is_foreign(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] not in _TRUSTED


def watcher(
    held: set[int], count: Callable[[], int], codes: list[CodeType], outsiders: list[nn.Module]
) -> Callable[..., Any]:
    """A function for `sys.settrace`.

    `held` has the ids of the modules' attributes, and `count` gives the size of the graph. `codes`
    gains the model's code as it runs, and `outsiders` the modules it calls that are not its own.
    """

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        if _home(frame) in _DECORATORS and frame.f_code.co_name.startswith(("decorate", "inner")):
            raise Untraceable("it runs under a context manager")
        if _home(frame) == "random":
            raise Untraceable("it draws a random number")
        if (_home(frame), frame.f_code.co_name) == ("torch._dynamo.eval_frame", "compile_wrapper"):
            raise Untraceable("it calls a compiled function")
        if frame.f_code is NEW_HOOK:
            raise Untraceable("it registers a hook")
        if frame.f_code is _MODULE_CALL:
            outsiders.append(module := frame.f_locals["self"])
            if is_intricate(module) or has_hooks(module):
                raise Untraceable(f"it calls a {type(module).__name__} from outside the model")
        if not is_foreign(_home(frame)):
            caller = frame.f_back
            sorts = _home(frame) in _SORTERS and caller and is_foreign(_home(caller))
            if sorts and _stand_ins(list(frame.f_locals.values())):
                raise Untraceable(f"it hands a tensor to {_home(frame)}")
            return None
        if _lines(frame.f_code) is None:
            raise Untraceable(f"{_place(frame)} has a `with` or `try` block")
        codes.append(frame.f_code)
        return on_line

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        line = (_lines(frame.f_code) or {}).get(frame.f_lineno)
        if event == "line" and line and (hazard := _hazard(line, frame, held)):
            raise Untraceable(f"{_place(frame)} {hazard}")
        if line and (line.asks_identity or line.names & (_TYPE_TESTS | {"type"})):
            return functools.partial(after_question, count())
        return on_line

    def after_question(size: int, frame: FrameType, event: str, value: Any) -> Any:
        """A parameter or a buffer only becomes a stand-in as the line runs."""
        if count() != size and event != "exception":
            raise Untraceable(f"{_place(frame)} follows a question about a tensor")
        return on_line(frame, event, value)

    return on_call


def check_formatting(frame: FrameType) -> None:
    """The text of a stand-in is harmless only as the message of an assertion."""
    line = (_lines(frame.f_code) or {}).get(frame.f_lineno)
    if is_foreign(_home(frame)) and not (line and "_assert" in line.names):
        raise Untraceable(f"{_place(frame)} turns a traced value into text")


def _home(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _place(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _hazard(line: _Line, frame: FrameType, held: set[int]) -> str | None:
    values = [frame.f_locals.get(name) for name in line.variables]
    stand_ins = [value for value in values if isinstance(value, fx.Proxy)]
    if line.has_effect or (line.mutates and any(id(value) in held for value in values)):
        return "has a side effect"
    if state := line.names & _STATE:
        return f"reads {min(state)}, which can change"
    named = _named(line, frame, values)
    if any(map(_is_numpy_generator, named)):
        return "draws a random number"
    if any(isinstance(value, (threading.local, ContextVar)) for value in named):
        return "reads a variable that each thread has to itself"
    hands_on_test = line.names & _TYPE_TESTS and line.names & {"map", "filter"}
    if line.asks_type and (stand_ins or line.indexes or (hands_on_test and _stand_ins(values))):
        return "asks for a value's type"
    if line.asks_identity and (stand_ins or line.names & {"dtype", "device"}):
        return "asks for a value's identity"
    if line.asks_none and any(value.node.meta.get("may_be_none") for value in stand_ins):
        return "asks whether a result is None"
    return None


def _stand_ins(values: list[Any]) -> bool:
    return any(isinstance(leaf, fx.Proxy) for leaf in _torch.tree_leaves(values))


def _named(line: _Line, frame: FrameType, values: list[Any]) -> list[Any]:
    """The variables, globals and attributes of modules that a line may use."""
    homes = [frame.f_globals, *(vars(value) for value in values if isinstance(value, nn.Module))]
    return values + [home[name] for home in homes for name in line.names if name in home]


def _is_numpy_generator(value: Any) -> bool:
    """Its methods are compiled, so no call of them is seen."""
    owner = value.__self__ if isinstance(value, (MethodType, BuiltinMethodType)) else value
    return str(type(owner).__module__).startswith("numpy.random")


def may_have_effects(module: nn.Module) -> bool:
    """Whether calling it could change something that its caller's Python goes on to read."""
    for inner in module.modules():
        if has_hooks(inner):
            return True
        for code in _methods(type(inner), "forward", set()):
            lines = _lines(code)
            if lines is None or any(line.has_effect for line in lines.values()):
                return True
    return False


def is_intricate(module: nn.Module) -> bool:
    """PyTorch's own code is not watched, so only its simple layers may be traced through."""
    homes = {cls.__module__ for cls in type(module).__mro__ if cls.__module__.startswith("torch.")}
    return not homes <= _SIMPLE or isinstance(module, nn.MultiheadAttention)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _methods(cls: type, name: str, seen: set[str]) -> Iterator[CodeType]:
    """The foreign code of a method, and of those that it names."""
    seen.add(name)
    for base in cls.__mro__:
        method = vars(base).get(name)
        if inspect.isfunction(method) and is_foreign(method.__module__):
            code = inspect.unwrap(method).__code__
            yield code
            for other in set(code.co_names) - seen:
                yield from _methods(cls, other, seen)
