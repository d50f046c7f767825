"""Options: where they are set, and which setting wins.

A set of options is held as a JSON string, "" when empty. A string is cheap to hash, can be an
operator's argument, and is something that torch.compile guards on.
"""

from __future__ import annotations

import contextlib
import functools
import json
import sys
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from torchconv import _torch
from torchconv.spelling import canonical

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Options(TypedDict, total=False):
    """The keywords that calls, modules, `convert`, `options` and `set_options` share."""

    algorithm: str | Mapping[str, str | None] | None
    search: str | None
    layout: str | torch.memory_format | None
    precision: str | torch.dtype | None
    accumulate: str | torch.dtype | Mapping[str, str | torch.dtype | None] | None
    tensor_cores: str | bool | None
    workspace_limit: str | int | float | None
    deterministic: str | bool | None
    transforms: str | bool | None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.options = ""


thread = _Thread()
process_options = ""

# Where a call finds the options that it inherits.
INHERITED = ((thread, "options"), (sys.modules[__name__], "process_options"))


def decode(text: str) -> dict[str, Any]:
    return json.loads(text) if text else {}


def _dump(values: Mapping[str, Any]) -> str:
    return json.dumps(values, sort_keys=True) if values else ""


# Typed, so that a refused True is not answered from the entry of an accepted 1.
@functools.lru_cache(maxsize=1024, typed=True)
def _encode_hashable(**given: object) -> str:
    return _dump(canonical(given))


@_torch.assume_constant
def _encode(given: Mapping[str, Any]) -> str:
    try:
        return _encode_hashable(**given)
    except TypeError:
        return _dump(canonical(given))


def encode(given: Mapping[str, Any]) -> str:
    """Checks the options and writes them as a string."""
    if not given:
        return ""
    if torch.compiler.is_compiling():
        given = {name: _specialise(value) for name, value in given.items()}
    return _encode(given)


def _specialise(value: object) -> object:
    """Has Dynamo guard on all that `_encode` will read: a dict's keys, and a number's value."""
    if isinstance(value, Mapping):
        return {key: part for key, part in value.items()}  # noqa: C416
    if isinstance(value, (int, float)) and not isinstance(value, bool):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    return value


@_torch.assume_constant
def merge(weaker: str, stronger: str) -> str:
    if not (weaker and stronger):
        return weaker or stronger
    merged = decode(weaker)
    for name, value in decode(stronger).items():
        merged[name] = {**merged.get(name, {}), **value} if isinstance(value, dict) else value
    return _dump(merged)


@_torch.assume_constant
def moved(text: str) -> str:
    """Notes beside the options that a pass may have lost the layout that its model gave it."""
    return _moved(text)


@functools.lru_cache(maxsize=1024)
def _moved(text: str) -> str:
    return merge(text, _dump({"moved": True}))


def inherit(text: str) -> str:
    """Fills what `text` leaves open from this thread's options, then from the process's."""
    return merge(merge(process_options, thread.options), text)


@contextlib.contextmanager
def options(**options: Unpack[Options]) -> Iterator[None]:
    """Sets options for the convolutions that this thread calls inside the `with` block.

    A backward pass uses its forward's options, wherever it runs.
    """
    outer = thread.options
    thread.options = merge(outer, encode(options))
    try:
        yield
    finally:
        thread.options = outer


def set_options(**options: Unpack[Options]) -> None:
    """Sets options for the whole process. None returns an option to its default."""
    global process_options
    given = encode(options)
    kept = {name: value for name, value in decode(process_options).items() if name not in options}
    process_options = merge(_dump(kept), given)
