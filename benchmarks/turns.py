"""Lets processes compile side by side, and take turns on the GPU whenever they time something."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from benchmarks import timing
from torchconv.tuning import measure, verify

_lock: Any = contextlib.nullcontext()


def join(lock: Any) -> None:
    """`lock` is reentrant, and all the processes share it."""
    global _lock
    _lock = lock
    measure.rank = turn()(measure.rank)
    verify.check = turn()(verify.check)


@contextlib.contextmanager
def turn() -> Iterator[None]:
    with _lock:
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def include_inductor(compile_threads: int) -> None:
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    config.compile_threads = compile_threads
    timer: Any = benchmarker
    alone = timer.benchmark

    @turn()
    def benchmark(fn: Any, fn_args: Any = None, fn_kwargs: Any = None, **keywords: Any) -> float:
        # Some templates take a second, and one run times those well enough.
        once = timing.once_ms(partial(fn, *fn_args or (), **fn_kwargs or {}))
        return once if once > 3 else alone(fn, fn_args, fn_kwargs, **keywords)

    timer.benchmark = benchmark
