"""A launch or a library's call as a Python function, which a tape can write down instead."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class _Thread(threading.local):
    tape: Any = None  # runtime/tape.py's, while it listens


thread = _Thread()


def step(run: Callable[..., object], work: object) -> Callable[..., None]:
    """`run` takes tensors or Nones. `work` is the same for the native path."""

    def launch(*tensors: Any) -> None:
        if thread.tape is None:
            run(*tensors)
        else:
            thread.tape.launch(work, tensors)

    return launch
