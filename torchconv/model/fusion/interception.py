"""Shows a tracer the calls of one model's modules, and the reads of their tensors."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from torchconv import _torch

# Only one thread at a time may wrap functions and put them back, or switch the collector.
lock = threading.RLock()
_MATH = {id(value) for value in vars(math).values() if callable(value)}


@contextlib.contextmanager
def of(
    modules: Iterable[nn.Module], call: Callable[..., Any], read: Callable[..., Any]
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields a function that wraps the functions of `math` among some globals.

    Those and the ones given to `fx.wrap` are wrapped for the whole process, but a wrapper passes
    every call on that has no traced value in it.
    """
    with lock, without_collection(), _torch.Patcher() as patcher, contextlib.ExitStack() as undo:
        wrap_math = functools.partial(_torch.wrap_functions, patcher, function_ids=_MATH)
        _torch.wrap_registered(patcher)
        wrap_math(vars(math))
        for module in modules:
            own = vars(module)
            # nn.Module calls this, if it is set, in place of hooks and `forward`.
            new: dict[str, Any] = {"_compiled_call_impl": functools.partial(call, module)}
            for name in ("_parameters", "_buffers"):
                if isinstance(own[name], dict):
                    new[name] = _Tensors(own[name], module, read)
            undo.callback(own.update, {name: own[name] for name in new if name in own})
            undo.callback(own.pop, "_compiled_call_impl")
            own.update(new)
        yield wrap_math


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """A finaliser would be watched as if the model had called it."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        yield


class _Tensors(dict[str, Any]):
    def __init__(
        self, tensors: dict[str, Any], module: nn.Module, read: Callable[..., Any]
    ) -> None:
        super().__init__(tensors)
        self._module, self._read = module, read

    def __getitem__(self, name: str) -> Any:
        tensor = super().__getitem__(name)
        return None if tensor is None else self._read(tensor, (self._module, name))
