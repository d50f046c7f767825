"""GPU time and host time, each without the other."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]


def gpu_us(calls: Sequence[Call]) -> float:
    """The mean GPU time of a call, in the best of five rounds. The calls take turns."""
    seconds, host = _round(calls, len(calls), 200e-6)
    count = max(len(calls), min(math.ceil(2e-3 / seconds), 32))
    return min(_round(calls, count, host)[0] for _ in range(5)) * 1e6


def once_ms(call: Call) -> float:
    """The GPU time of a first call, less the host time that loading its kernel may have taken."""
    seconds, host = _round([call], 1, 0)
    return (seconds - host) * 1e3


def _round(calls: Sequence[Call], count: int, host: float) -> tuple[float, float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # The GPU spins while the host queues every call, so that it never waits for a launch.
    torch.cuda._sleep(int((count * host + 100e-6) * 3e9))
    start.record()
    began = time.perf_counter()
    for i in range(count):
        calls[i % len(calls)]()
    host = (time.perf_counter() - began) / count
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e-3 / count, host


def host_us(*calls: Call) -> list[float]:
    """Each call's host time, in the best of 30 alternating rounds too short to fill the queue."""
    best = [math.inf] * len(calls)
    for _ in range(30):
        for i, call in enumerate(calls):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(100):
                call()
            best[i] = min(best[i], (time.perf_counter() - began) / 100 * 1e6)
    return best
