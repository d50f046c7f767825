"""Runs tasks in background processes, the most urgent first. `server.py` is the other side."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any


class Unanswered(Exception):
    """No worker ran the task to its end, so the caller has to run it."""


class _Server:
    def __init__(self) -> None:
        self.futures: dict[int, Future[Any]] = {}
        self.connection, theirs = Pipe()
        script = Path(__file__).with_name("server.py")
        # The package may have been found through a folder that is no longer on the path.
        paths = [*(os.path.abspath(path) for path in sys.path), str(script.parents[2])]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", script, str(theirs.fileno()), str(os.getpid()), *paths],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        self.ended = False
        self.reader = threading.Thread(target=self._read, name="torchconv workers", daemon=True)
        self.reader.start()

    def _read(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, answer = self.connection.recv()
                value, error = pickle.loads(answer) if answer else (None, Unanswered())
                future = self.futures.pop(number)
                future.set_exception(error) if error else future.set_result(value)
        self.ended = True
        self.abandon()

    def abandon(self) -> None:
        with contextlib.suppress(KeyError):
            while True:
                self.futures.popitem()[1].set_exception(Unanswered())


_lock = threading.Lock()
_numbers = itertools.count()
_server: _Server | None = None


def start() -> None:
    """It takes the server seconds to import torch, so call this as soon as tasks are likely."""
    global _server
    with _lock, contextlib.suppress(OSError, RuntimeError):
        if _server is None and sys.platform == "linux" and not getattr(sys, "frozen", False):
            _server = _Server()


def submit(task: Callable[[], Any], priority: float) -> Future[Any]:
    """`task` must pickle, as must what it returns or raises."""
    start()
    future: Future[Any] = Future()
    with _lock:
        if _server is None:
            future.set_exception(Unanswered())
            return future
        number = next(_numbers)
        _server.futures[number] = future
        with contextlib.suppress(OSError):  # The reader finds out too.
            _server.connection.send((priority, number, pickle.dumps(task)))
        if _server.ended:
            _server.abandon()
    return future


@atexit.register
def stop() -> None:
    global _server
    server, _server = _server, None
    if server:
        server.process.terminate()
        server.process.wait()
        server.reader.join()
        with _lock:
            server.connection.close()
            server.abandon()


def _after_fork() -> None:
    global _lock, _server
    if _server:
        _server.connection.close()
        _server.process.returncode = 0  # It is no child of this process.
    _lock, _server = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
