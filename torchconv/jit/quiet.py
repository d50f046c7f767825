"""Keeps Triton from printing a kernel that it fails to compile. A search just passes over that one.

Triton prints the assembler's failures from Python, and MLIR writes its own to descriptor 2.
"""

from __future__ import annotations

import contextlib
import io
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

from triton.backends.nvidia import compiler
from triton.compiler import code_generator

_logger = logging.getLogger("torchconv")
_lock = threading.Lock()
_compiling: set[int] = set()  # threads
_failures: list[int] = []
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Other threads' Python output passes as ever. At DEBUG, so does Triton's."""
    thread = threading.get_ident()
    with _lock:
        if not _compiling and not _logger.isEnabledFor(logging.DEBUG):
            _undo.enter_context(_prints_dropped())
            with contextlib.suppress(OSError):  # There is no standard error.
                _undo.enter_context(_descriptor_held_back())
        _compiling.add(thread)
    try:
        yield
    except Exception:
        _failures.append(thread)
        raise
    finally:
        with _lock:
            _compiling.remove(thread)
            if not _compiling:
                _undo.close()
                _failures.clear()


@contextlib.contextmanager
def _prints_dropped() -> Iterator[None]:
    def print_for_others(*values: Any, **keywords: Any) -> None:
        if threading.get_ident() not in _compiling:
            print(*values, **keywords)

    for module in (compiler, code_generator):
        vars(module)["print"] = print_for_others
    yield
    for module in (compiler, code_generator):
        del vars(module)["print"]


@contextlib.contextmanager
def _descriptor_held_back() -> Iterator[None]:
    """What native code writes meanwhile comes out at the end, unless a kernel has failed."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(2), "wb") as real:
        _point_python_at(real.fileno())
        os.dup2(held.fileno(), 2)
        yield
        os.dup2(real.fileno(), 2)
        _point_python_at(2)
        held.seek(0)
        real.write(b"" if _failures else held.read())


def _point_python_at(descriptor: int) -> None:
    """In place, since log handlers and progress bars hold on to the stream."""
    buffer = getattr(sys.__stderr__, "buffer", None)
    file = getattr(buffer, "raw", buffer)
    if isinstance(file, io.FileIO) and not file.closefd:
        name = file.name
        io.FileIO.__init__(file, descriptor, "w", closefd=False)
        file.name = name
