"""Builds a plan on unknown sizes, and so turns the Python that plans it into one short function.

A `Size` stands for a number and notes what is computed from it. Each comparison becomes a guard,
so the function answers only for sizes at which planning would have gone the same way. Whatever else
is done with one, such as hashing it, raises TypeError, so no decision escapes unnoted.
"""

from __future__ import annotations

import contextlib
import math
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any


class _Thread(threading.local):
    script: Script | None = None


thread = _Thread()


class Name:
    """A variable of the function. A tensor is one that nothing can be done with."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


class Size(Name):
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, text: str, example: Any, script: Script) -> None:
        super().__init__(text)
        self.example, self.script = example, script

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self.script.compute(0, "-", self)

    def __round__(self) -> Any:
        return self.script.note(f"round({self})", round(self.example))

    def __ceil__(self) -> Any:
        return self.script.note(f"int(-(-{self} // 1))", math.ceil(self.example))

    def bit_length(self) -> int:
        bits = self.example.bit_length()
        if not 2**bits // 2 <= self < 2**bits:
            raise TypeError(f"{self.example} is no size")
        return bits


_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_FUNCTIONS = {sign: getattr(operator, name) for sign, name in (_ARITHMETIC | _COMPARISONS).items()}
_NEUTRAL = {"+": 0, "-": 0, "*": 1}


def _define(sign: str) -> None:
    if name := _COMPARISONS.get(sign):
        setattr(Size, f"__{name}__", lambda size, other: size.script.guard(size, sign, other))
        return
    name = _ARITHMETIC[sign]
    setattr(Size, f"__{name}__", lambda size, other: size.script.compute(size, sign, other))
    setattr(Size, f"__r{name}__", lambda size, other: size.script.compute(other, sign, size))


for _sign in _FUNCTIONS:
    _define(_sign)


def example(value: Any) -> Any:
    """The number itself, or the one that a size stands for while its script is written."""
    if isinstance(value, Size):
        return value.example
    return value if _is_finite(value) else operator.index(value)


def _is_finite(value: Any) -> bool:
    return type(value) is float and math.isfinite(value)


def _text(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return f"({''.join(f'{_text(part)}, ' for part in value)})"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name!r}: {_text(part)}' for name, part in value.items())}}}"
    if value is None or isinstance(value, (int, Name)) or _is_finite(value):
        return repr(value)
    raise TypeError(f"a {type(value).__name__} can't be noted")


class Script:
    """The source of a function of some sizes, and of the function inside it that runs the plan."""

    def __init__(self, examples: Any) -> None:
        self.sizes = [Size(f"n{at}", size, self) for at, size in enumerate(examples)]
        self._planning: list[str] = []
        self._running: list[str] = []
        self._known: dict[str, Any] = {}
        self._constants: dict[str, Any] = {}

    def compute(self, left: Any, sign: str, right: Any) -> Any:
        value, code = _FUNCTIONS[sign](example(left), example(right)), f"{left} {sign} {right}"
        if type(right) is int and right == _NEUTRAL.get(sign):
            return left
        if type(left) is int and sign in "+*" and left == _NEUTRAL[sign]:
            return right
        return self.note(code, value)

    def note(self, code: str, value: Any) -> Size:
        if code not in self._known:
            self._known[code] = Size(str(self._assign(self._planning, code)), value, self)
        return self._known[code]

    def guard(self, left: Size, sign: str, right: Any) -> bool:
        holds, code = _FUNCTIONS[sign](left.example, example(right)), f"{left} {sign} {right}"
        if code not in self._known and left is not right:
            self._known[code] = holds
            self._planning.append(f"if {'not ' * holds}{code}: return None")
        return holds

    def allocate(self, empty: Callable[..., Any], *sizes: Any) -> Any:
        """Each run calls `empty(*sizes)`."""
        return self._assign(self._running, f"{self._constant(empty)}{_text(sizes)}")

    def bind(self, bind: Callable[..., Any], *sizes: Any) -> Callable[..., None]:
        """A plan calls `bind(*sizes)` once, and each run calls what that gives."""
        step = self._assign(self._planning, f"{self._constant(bind)}{_text(sizes)}")
        return lambda *tensors: self._running.append(f"{step}{_text(tensors)}")

    def finish(self, tensors: Any, result: Name, facts: Any) -> Callable[..., Any]:
        """A function of the sizes. It gives None, or `facts` and a function of the `tensors`."""
        lines = [
            f"def plan({', '.join(map(str, self.sizes))}):",
            *(f" {line}" for line in self._planning),
            f" def run({', '.join(map(str, tensors))}):",
            *(f"  {line}" for line in (*self._running, f"return {result}")),
            f" return {_text(facts)}, run",
        ]
        exec("\n".join(lines), self._constants)
        return self._constants.pop("plan")

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Meanwhile this thread's plans note their launches and allocations, and make none."""
        thread.script = self
        try:
            yield
        finally:
            thread.script = None

    def _assign(self, lines: list[str], code: str) -> Name:
        name = Name(f"v{len(self._planning) + len(self._running)}")
        lines.append(f"{name} = {code}")
        return name

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name
