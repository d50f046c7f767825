"""Lets processes compile side by side, and take turns on the GPU whenever they time something."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from functools import partialmethod
from pathlib import Path
from typing import Any

import torch

import torchconv
from benchmarks import timing
from torchconv.tuning import measure, precision, verify
from torchconv.tuning.survey import Survey

_lock: Any = contextlib.nullcontext()


def share(lock: Any) -> None:
    """All the processes share `lock`. For `join` it has to be reentrant."""
    global _lock
    _lock = lock


def join(lock: Any) -> None:
    """Shares `lock`, and has torchconv's searches take turns too."""
    share(lock)
    torchconv.set_options(search="quick")  # Trials in the background would take no turns.
    measure.rank = turn()(measure.rank)
    verify.check, verify.spot_check = turn()(verify.check), turn()(verify.spot_check)
    precision.rounds = turn()(precision.rounds)


def leave_while_planning() -> None:
    """For a process that calls torchconv only in its turn, under a lock that is not reentrant.

    The others then have the GPU while it lists and compiles candidates.
    """

    def without_turn(survey: Survey, method: Any, *args: Any, **keywords: Any) -> Any:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        _lock.release()
        try:
            return method(survey, *args, **keywords)
        finally:
            _lock.acquire()

    for name in ("offers", "build_all"):
        setattr(Survey, name, partialmethod(without_turn, getattr(Survey, name)))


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
    alone = timer.benchmark_gpu

    @turn()
    def benchmark_gpu(call: timing.Call, **keywords: Any) -> float:
        # Some templates take a second, and one run times those well enough.
        once = timing.once_ms(call)
        return once if once > 3 else alone(call, **keywords)

    timer.benchmark_gpu = benchmark_gpu


def share_kernel_times(folder: Path) -> None:
    """Has Inductor time each configuration of a kernel once, whichever processes generate it.

    Rivals then also settle on the same configuration for each kernel that they have in common.
    """
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    config.triton.unique_kernel_names = False
    tuner: Any = CachingAutotuner
    # To save memory it would restore a kernel's in-place operands from the CPU, inside the timing.
    tuner.copy_args_to_cpu_if_needed = lambda *_, **__: {}
    alone = tuner.bench
    folder.mkdir(exist_ok=True)

    def bench(self: Any, launcher: Any, *args: Any, **keywords: Any) -> float:
        file = folder / "_".join([launcher.cache_hash, *(str(n) for n in args if type(n) is int)])
        with contextlib.suppress(OSError, ValueError):  # It is missing, or still empty.
            return float(file.read_text())
        file.write_text(str(time := alone(self, launcher, *args, **keywords)))
        return time

    tuner.bench = bench
