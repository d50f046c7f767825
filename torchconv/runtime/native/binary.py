"""Finds the native path's binary for this torch, or has it built in the background."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from torchconv.jit import folders
from torchconv.runtime.native import recipe

# A program that makes fewer calls than this would end before the compiler, and gain nothing.
_CALLS_BETWEEN_LOOKS = 256
_calls = itertools.count()
_name = functools.cache(recipe.name)
_builder: subprocess.Popen[bytes] | None = None
_failure: str | None = None


def find() -> Any:
    """The loaded module, or None. It is asked at every call until then, and seldom looks."""
    global _failure
    calls = next(_calls)
    if calls % _CALLS_BETWEEN_LOOKS or _failure or not _is_wanted():
        return None
    try:
        if path := _built():
            return _load(path)
        if calls and _builder is None:
            _start()
    except (OSError, ImportError, RuntimeError) as error:
        _failure = str(error)
    return None


def why_not() -> str:
    """For a process in which `find` has found nothing."""
    if not _is_wanted():
        return "TORCHCONV_NATIVE switches the native one off"
    if _failure:
        return f"the native one did not load: {_failure}"
    log = _cached().with_suffix(".log")
    if log.exists() and log.stat().st_size:
        return f"the native one did not compile; see {log}"
    return "the native one for this torch will be built in the background, during a longer run"


def _is_wanted() -> bool:
    return os.environ.get("TORCHCONV_NATIVE") != "0"


def _cached() -> Path:
    return folders.native() / _name()


def _built() -> Path | None:
    installed = Path(__file__).parents[2] / _name()
    return installed if installed.exists() else _cached() if _cached().exists() else None


def _load(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location("torchconv._native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    global _builder
    if sys.platform != "linux" or getattr(sys, "frozen", False):
        raise RuntimeError("it is built in the background only by a Python on Linux")
    binary = _cached()
    binary.parent.mkdir(parents=True, exist_ok=True)
    script, draft = Path(__file__).with_name("builder.py"), binary.with_suffix(".draft")
    _builder = subprocess.Popen(
        [sys.executable, "-I", script, binary, draft, *recipe.command(draft)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    atexit.register(_stop, _builder, os.getpid())


def _stop(builder: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(subprocess.TimeoutExpired):
            builder.communicate(b"stop", timeout=1)
