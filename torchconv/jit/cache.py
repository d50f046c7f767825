"""Keeps machine code on disk, one file for each kernel.

Triton's own cache has one folder for the whole process, keeps every stage of a compilation, and
hashes all of Triton before its first look-up. So while one of our kernels compiles, that thread
gets an empty temporary folder, and so needs no key, unless the user has named a folder.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton import knobs
from triton.compiler import compiler
from triton.runtime.cache import FileCacheManager, triton_key

from torchconv.jit import folders, quiet, versions

# Past this, the files that have gone unused the longest are removed.
MOST_BYTES = 256 * 2**20

_lock = threading.Lock()
_scratch: dict[int, str] = {}  # a folder for each thread that is compiling for us
_undo = contextlib.ExitStack()


class Binary(NamedTuple):
    code: bytes
    name: str
    threads: int
    shared_bytes: int


def fetch(description: str, compile: Callable[[], Binary]) -> Binary:
    """The kept kernel of this description, or else a new one. Without a disk it still works."""
    key = _key(description)
    # Python raises RuntimeError where it finds no home.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        return _read(_folder() / key)
    with _apart(), quiet.compiling():
        binary = compile()
    with contextlib.suppress(OSError, RuntimeError):
        _write(_folder() / key, binary)
        _prune(_folder())
    return binary


def holds(description: str) -> bool:
    try:
        return (_folder() / _key(description)).exists()
    except (OSError, RuntimeError):
        return False


@contextlib.contextmanager
def claiming(description: str) -> Iterator[None]:
    """Waits while another process compiles this kernel, as the ranks of one job all want to."""
    import fcntl

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, RuntimeError):
            _folder().mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((_folder() / folders.LOCK).open("ab"))
            fcntl.lockf(file, fcntl.LOCK_EX, 1, int(_key(description)[:7], 16))
        yield


def environment() -> dict[str, str]:
    """The variables that bear on how a kernel is compiled, and on where it is kept."""
    prefixes = ("TRITON_", "TORCHCONV_", "TORCHINDUCTOR_CACHE_DIR")
    return {name: value for name, value in os.environ.copy().items() if name.startswith(prefixes)}


def _key(description: str) -> str:
    settings = sorted(
        (name, value)
        for name, value in environment().items()
        if name.startswith("TRITON_") and name != "TRITON_CACHE_DIR"
    )
    source = versions.source("jit", "kernels")
    return _digest(f"{triton.__version__} {settings} {source} {description}".encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _read(path: Path) -> Binary:
    digest, content = path.read_bytes().split(b"\n", 1)
    if digest != _digest(content).encode():
        raise ValueError(f"{path} is damaged")
    with contextlib.suppress(OSError):
        os.utime(path)
    header, code = content.split(b"\n", 1)
    return Binary(code, *json.loads(header))


def _write(path: Path, binary: Binary) -> None:
    content = json.dumps(binary[1:]).encode() + b"\n" + binary.code
    path.parent.mkdir(parents=True, exist_ok=True)
    folders.replace(path, _digest(content).encode() + b"\n" + content)


def _prune(folder: Path) -> None:
    files = []
    for path in folder.iterdir():
        if re.fullmatch(f"[0-9a-f]{{32}}|{folders.DRAFT}", path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process is pruning too.
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
    room = MOST_BYTES
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)


def _folder() -> Path:
    named = _named_by_user()
    return Path(named, "torchconv") if named else folders.kernels()


def _named_by_user() -> str | None:
    """torch.compile also sets the variable, to a folder within its own."""
    named, inductor = map(os.environ.get, ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"))
    if named and inductor and Path(named).parent == Path(inductor, "triton"):
        return None
    return named


class _Switch:
    """Stands in for something that Triton calls, and tells the callers apart by thread."""

    def __init__(self, ours: Callable[..., Any], others: Any) -> None:
        self.ours, self.others = ours, others

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mine = threading.get_ident() in _scratch and not {"dump", "override"} & {*kwargs}
        return (self.ours if mine else self.others)(*args, **kwargs)


class _InFolder(FileCacheManager):
    def __init__(self, key: str) -> None:
        self.key, self.cache_dir = key, os.path.join(_scratch[threading.get_ident()], key)
        self.lock_path = os.path.join(self.cache_dir, "lock")
        os.makedirs(self.cache_dir, exist_ok=True)


def _switch_on() -> None:
    settings: Any = knobs.cache
    manager = settings.manager_class
    settings.manager_class = _Switch(_InFolder, manager or FileCacheManager)
    _undo.callback(setattr, settings, "manager_class", manager or knobs.env)
    if make_key := getattr(compiler, "get_cache_key", None):
        compiler.get_cache_key = _Switch(lambda *_, **__: "", make_key)
        _undo.callback(setattr, compiler, "get_cache_key", make_key)


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    if _named_by_user():
        with _lock:
            triton_key()  # Otherwise every thread of a search would hash Triton at once.
        yield
        return
    with tempfile.TemporaryDirectory(prefix="torchconv-") as folder:
        with _lock:
            if not _scratch:
                _switch_on()
            _scratch[threading.get_ident()] = folder
        try:
            yield
        finally:
            with _lock:
                del _scratch[threading.get_ident()]
                if not _scratch:
                    _undo.close()
