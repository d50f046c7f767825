"""python builder.py BINARY DRAFT COMMAND...: compiles, unless another process is at it.

It stops as soon as its standard input has something to read or ends, and so with its parent.
"""

import fcntl
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path


def build(binary: Path, draft: Path, command: list[str]) -> None:
    with binary.with_suffix(".log").open("a") as log, tempfile.TemporaryDirectory() as scratch:
        while not _lock(log.fileno()):
            if _is_told_to_stop():
                return
        if binary.exists():
            return
        log.truncate(0)
        os.nice(10)
        try:
            environment = os.environ | {"TMPDIR": scratch}
            compiler = subprocess.Popen(
                command, stderr=log, env=environment, start_new_session=True
            )
        except OSError as error:
            log.write(f"{error}\n")
            return
        while compiler.poll() is None:
            if _is_told_to_stop():
                os.killpg(compiler.pid, signal.SIGKILL)
                compiler.wait()
        if compiler.returncode == 0:
            draft.replace(binary)
        draft.unlink(missing_ok=True)


def _lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_told_to_stop() -> bool:
    return bool(select.select([sys.stdin], [], [], 0.2)[0])


if __name__ == "__main__":
    build(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
