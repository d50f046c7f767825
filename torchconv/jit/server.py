"""python server.py SOCKET PARENT PATH...: runs its parent's tasks in forked workers.

A request is (priority, number, task), where the task is a pickled function. The answer is its
number with the pickled (value, exception), or with None if the worker died. The server imports
nothing of its parent's program, and ends with it, however that ends.
"""

import contextlib
import heapq
import importlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any

_MOST_WORKERS = 16
_SECONDS_BETWEEN_LOOKS = 0.1


def workers() -> int:
    cores = len(os.sched_getaffinity(0))
    # A container that overdraws its quota is throttled as a whole, whatever the priorities.
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, max(quota // period - 1, 1))
    return min(cores, _MOST_WORKERS)


def serve(parent: Connection) -> None:
    # Every worker would import it otherwise.
    importlib.import_module("torchconv.jit.launch")
    most = workers()
    queue: list[tuple[float, int, bytes]] = []
    idle: list[Connection] = []
    busy: dict[Any, int] = {}
    while True:
        for ready in wait([parent, *busy]):
            if ready is parent:
                priority, number, task = parent.recv()
                heapq.heappush(queue, (-priority, number, task))
                continue
            answer = None
            with contextlib.suppress(EOFError):
                answer = ready.recv_bytes()  # type: ignore[union-attr]
                idle.append(ready)  # type: ignore[arg-type]
            parent.send((busy.pop(ready), answer))
        while queue and (idle or len(busy) < most) and not parent.poll():
            worker = idle.pop() if idle else _fork(parent)
            _, busy[worker], task = heapq.heappop(queue)
            worker.send_bytes(task)


def _fork(parent: Connection) -> Any:
    ours, theirs = Pipe()
    if os.fork():
        theirs.close()
        return ours
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        parent.close()
        ours.close()
        while True:
            task = theirs.recv_bytes()
            try:
                theirs.send((pickle.loads(task)(), None))
            except Exception as error:
                theirs.send((None, error))
    finally:
        os._exit(0)


def main(socket: int, parent: int) -> None:
    os.setpgid(0, 0)  # Ctrl-C is for the program, which may well go on.
    scratch = tempfile.tempdir = os.environ["TMPDIR"] = tempfile.mkdtemp(prefix="torchconv-")

    def end(*_: object) -> None:
        """Takes the workers and their assemblers along."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    def look(*_: object) -> None:
        """A killed parent says nothing, and its socket may live on in a process that it forked."""
        if os.getppid() != parent:
            end()

    signal.signal(signal.SIGTERM, end)
    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS)
    os.nice(10)
    try:
        serve(Connection(socket))
    finally:
        end()


if __name__ == "__main__":
    sys.path[:] = sys.argv[3:]
    main(*map(int, sys.argv[1:3]))
