"""Times what a new user meets: a model's first steps, and inputs of ever new lengths.

Each measurement has a process of its own, and starts with empty caches.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import itertools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import torchconv
from benchmarks import host, published, report, turns
from torchconv.tuning import deferred

_DTYPES = {"sdxl_vae": torch.bfloat16}  # The others infer in float16.
_NEAR, _WINDOW_SECONDS = 1.1, 1.0
_FRAMES_PER_SECOND = 62.5  # of the vocoder's spectrogram


class Row(NamedTuple):
    model: str
    use: str  # "converted", "fused" or "training"

    def __str__(self) -> str:
        return f"{self.model}:{self.use}"


ROWS = [Row(model, use) for model in published.JUDGED for use in ("converted", "fused")]
ROWS += [Row("resnet50", "training"), Row("efficientnet_b0", "training")]


def _load(row: Row) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    build, shape, _ = published.JUDGED[row.model]
    with torch.device("cuda"):
        model = build()
    dtype = torch.float32 if row.use == "training" else _DTYPES.get(row.model, torch.float16)
    nn.Module.to(model, dtype).train(row.use == "training")
    return model, torch.randn(shape, device="cuda", dtype=dtype)


def _step(row: Row, model: nn.Module, x: Tensor, ours: bool, **options: Any) -> Any:
    module = copy.deepcopy(model)
    if ours:
        adopt: Any = torchconv.fuse if row.use == "fused" else torchconv.convert
        module = adopt(module, **options | ({"layout": "nhwc"} if row.use == "training" else {}))
    call = getattr(module, published.JUDGED[row.model].method)

    @torch.inference_mode()
    def infer(x: Tensor = x) -> Tensor:
        result = call(x)
        return getattr(result, "sample", result)

    def train() -> Tensor:
        module.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = call(x).float().square().mean()
        loss.backward()
        return loss

    return train if row.use == "training" else infer


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - began


@contextlib.contextmanager
def _caches(folder: str | None = None) -> Iterator[None]:
    """Empty ones, unless a `folder` of torchconv's is given."""
    outer = os.environ.copy()
    with tempfile.TemporaryDirectory() as empty:
        # CUDA_CACHE_PATH is where the kernels that cuDNN compiles are kept.
        os.environ.update(TORCHCONV_CACHE="1", TORCHCONV_CACHE_DIR=folder or empty)
        os.environ.update(CUDA_CACHE_PATH=folder or empty)
        if not folder:
            os.environ.pop("TRITON_CACHE_DIR", None)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(outer)


def search_quickly(row: Row, folder: str) -> None:
    with _caches(folder):
        _step(row, *_load(row), ours=True, search="quick")()


def stocks_first(row: Row) -> float:
    with _caches():
        return _seconds(_step(row, *_load(row), ours=False))


def settling(row: Row, patience: float, quick: str | None) -> dict[str, float]:
    """Takes steps until tuning is done. Then, against `quick`'s choices, the two take turns."""
    model, x = _load(row)
    with _caches():
        step = _step(row, model, x, ours=True)
        times = [_seconds(step)]
        while deferred.is_searching() and sum(times) < patience:
            times.append(_seconds(step))
        done = not deferred.is_searching()
        # The calls that follow are taught to the native path.
        times += [_seconds(step) for _ in range(12)]
        torchconv.finish_tuning()
        final = statistics.median(_seconds(step) for _ in range(25))
    host.check(step(), _step(row, model, x, ours=False)())
    found = {"first": times[0], "longest": max(times), "near": _until_near(times, final)}
    found |= {"done": sum(times) if done else float("inf"), "final": final}
    if quick:
        with _caches(quick):
            rival = _step(row, model, x, ours=True, search="quick")
            ours, theirs = host.in_turns(step, rival, repeats=1 if final > 0.05 else 4)
        found["over quick"] = theirs / ours
    return found


def _until_near(times: Sequence[float], final: float) -> float:
    """The seconds until the first whole second, trials included, that is near the final speed."""
    ends = [0.0, *itertools.accumulate(times)]
    for start, began in enumerate(ends):
        for stop in range(start + 1, len(ends)):
            if (seconds := ends[stop] - began) >= _WINDOW_SECONDS:
                if seconds / (stop - start) <= _NEAR * final:
                    return began
                break
    return ends[-1]


def finishing(row: Row, folder: str) -> tuple[float, float]:
    """The first step, and `finish_tuning` after it."""
    with _caches(folder):
        os.environ.pop("TRITON_CACHE_DIR", None)
        step = _step(row, *_load(row), ours=True)
        return _seconds(step), _seconds(torchconv.finish_tuning)


def clips(use: str | None) -> list[float]:
    """The seconds for each of 100 clips of 0.5 to 20 s, after one of 8 s that is fully tuned."""
    row = Row("hifigan", use or "converted")
    model, x = _load(row)
    frames = range(int(0.5 * _FRAMES_PER_SECOND), int(20 * _FRAMES_PER_SECOND))
    lengths = random.Random(0).sample([n for n in frames if n != x.shape[1]], 100)
    inputs = [torch.randn(1, n, x.shape[2], device="cuda", dtype=x.dtype) for n in lengths]
    with _caches():
        step = _step(row, model, x[:1], ours=bool(use))
        step()
        torchconv.finish_tuning()
        times = [_seconds(partial(step, input)) for input in inputs]
    host.check(step(inputs[-1]), _step(row, model, x, ours=False)(inputs[-1]))
    return times


def _alone(call: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(call, *arguments).result()


def _models(arguments: argparse.Namespace) -> None:
    rows = [row for row in ROWS if str(row) in arguments.rows]
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.quick:
            with ProcessPoolExecutor(len(rows), spawn, turns.join, (spawn.RLock(),)) as pool:
                list(pool.map(search_quickly, rows, [folder] * len(rows)))
        columns = "PyTorch's first, s", "Our first", "Our longest", "Within 10%", "All final"
        print(report.table(("", *columns, "Final step, ms", "Speed over quick"), []))
        firsts: dict[object, float] = {}
        for row in rows:
            kind = row.model, row.use == "training"
            firsts[kind] = firsts.get(kind) or _alone(stocks_first, row)
            found = _alone(settling, row, arguments.patience, folder if arguments.quick else None)
            found["final"] *= 1e3
            cells = (f"{value:.2f} |" for value in (firsts[kind], *found.values()))
            print(f"| {row} |", *cells, flush=True)


def _finish(_: argparse.Namespace) -> None:
    for row in (row for row in ROWS if row.model == "resnet50" and row.use != "training"):
        with tempfile.TemporaryDirectory() as folder:
            for caches in ("empty", "filled"):
                first, rest = _alone(finishing, row, folder)
                print(f"{row}, {caches} caches: first step {first:.2f} s, finishing {rest:.2f} s")


def _clips(_: argparse.Namespace) -> None:
    for use in (None, "converted", "fused"):
        times = _alone(clips, use)
        summary = f"{sum(times):.2f} s in all, the slowest {max(times) * 1e3:.0f} ms"
        print(f"100 clips, {use or 'PyTorch'}: {summary}", flush=True)


PARTS = {"finish": _finish, "clips": _clips, "models": _models}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_use", description=__doc__)
    names = [*map(str, ROWS)]
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rows", nargs="+", choices=names, default=names)
    parser.add_argument("--patience", type=float, default=60, help="seconds of steps, at most")
    parser.add_argument("--quick", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
