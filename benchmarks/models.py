"""Times whole models with torchconv beside stock PyTorch, and writes tables and JSON."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks import models_contenders as contenders
from benchmarks.models_contenders import KINDS, OURS, PLAIN, ROWS, Job
from benchmarks.models_report import Result, identity, markdown
from benchmarks.models_zoo import GROUPS, MODELS

_LEAST_ROUNDS, _MOST_ROUNDS = 7, 30
_STEADY = 1.03  # the median round over the best
_BEGAN = time.monotonic()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*GROUPS, *MODELS, *KINDS, *ROWS], default=[])
    parser.add_argument("--contenders", choices=["stock", OURS], help="time only that side")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument(
        "--parallel",
        type=int,
        default=min(10, os.cpu_count() or 1),
        help="how many rows are prepared at once",
    )
    parser.add_argument("--mode", choices=["default", "max-autotune"], default="default")
    parser.add_argument(
        "--update", action="store_true", help="keep the results in OUT that this run doesn't repeat"
    )
    parser.add_argument("--dry-run", action="store_true", help="tiny inputs, on the CPU")
    arguments = parser.parse_args()
    if not (arguments.dry_run or torch.cuda.is_available()):
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none. Try --dry-run.")
    if arguments.parallel < 1:
        parser.error(f"--parallel must be at least 1, not {arguments.parallel}")
    if not (rows := selected(arguments.only)):
        parser.error(f"no row is left by --only {' '.join(arguments.only)}")

    gpu = "none (a dry run)" if arguments.dry_run else torch.cuda.get_device_name()
    versions = {"torch": torch.__version__, "cuDNN": torch.backends.cudnn.version()}
    machine = {"GPU": gpu, **versions, "compile mode": arguments.mode}
    file, results = arguments.out / "models.json", list[Result]()
    if arguments.update and file.exists():
        earlier = json.loads(file.read_text())
        if earlier["machine"] != machine:
            parser.error(f"{file} is from {earlier['machine']}, and this is {machine}")
        results = earlier["results"]
    arguments.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        jobs = [
            Job(model, row, contender, Path(folder), arguments.dry_run, arguments.mode)
            for model, row in rows
            for contender in ROWS[row]
            if arguments.contenders in (None, OURS if contender == OURS else "stock")
        ]
        for result in run(jobs, arguments.parallel):
            _log(json.dumps(result))
            results = [*(r for r in results if identity(r) != identity(result)), result]
            file.write_text(json.dumps({"machine": machine, "results": results}, indent=1))
            file.with_suffix(".md").write_text(f"{machine}\n\n{markdown(results)}\n")
    print(markdown(results))
    return int(any(result["ms"] is None for result in results if result["contender"] == OURS))


def selected(only: Collection[str]) -> list[tuple[str, str]]:
    """Models with rows. `only` names models or groups, and rows or kinds. Naming none takes all."""
    sets: dict[str, Collection[str]] = {**GROUPS, **KINDS}
    names = {member for name in only for member in sets.get(name, [name])}
    models, rows = ([name for name in every if name in names] or every for every in (MODELS, ROWS))
    return [(model, row) for model in models for row in MODELS[model].rows if row in rows]


def _log(text: str) -> None:
    print(f"{time.monotonic() - _BEGAN:4.0f} s  {text}", file=sys.stderr, flush=True)


@dataclass
class Contender:
    """A job and its process, in which nothing more is called once something has failed."""

    job: Job
    pool: Executor
    failure: str = ""

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return None if self.failure else self.pool.submit(function, *args).result()
        except Exception as error:
            self.failure = repr(error)
            _log(f"{self.job} failed: {traceback.format_exc()}")

    def result(self) -> Result:
        names = {"model": self.job.model, "row": self.job.row, "contender": self.job.contender}
        return names | (self.call(contenders.end) or {"ms": None, "failure": self.failure})


def run(jobs: Sequence[Job], parallel: int) -> Iterator[Result]:
    """Yields results as they come."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([contenders.__name__])
    gpu = context.RLock()

    @contextlib.contextmanager
    def start(job: Job) -> Iterator[Contender]:
        # PyTorch's plan cache ignores `cudnn.benchmark`, so contenders never share a process.
        with ProcessPoolExecutor(1, context, contenders.set_up, (job, gpu)) as pool:
            yield Contender(job, pool)

    for compiles, tune in ((False, tune_eager), (True, partial(tune_compiled, start=start))):
        some = (job for job in jobs if job.compiles == compiles)
        rows = [list(row) for _, row in itertools.groupby(some, lambda job: (job.model, job.row))]
        for first in range(0, len(rows), parallel):
            with contextlib.ExitStack() as stack:
                chosen = rows[first : first + parallel]
                started = [[stack.enter_context(start(job)) for job in row] for row in chosen]
                tune(started)
                for row in started:
                    yield from race(row)
                for one in itertools.chain(*started):
                    one.pool.shutdown(wait=False)


def tune_eager(rows: Sequence[Sequence[Contender]]) -> None:
    """Processes load and compile side by side. All that times anything has the GPU to itself."""
    everyone = [one for row in rows for one in row]

    def load(one: Contender) -> None:
        if any(one is row[0] for row in rows):
            one.call(contenders.prepare, one.job)
        one.call(contenders.load, one.job)

    with ThreadPoolExecutor(len(everyone)) as threads:
        list(threads.map(load, everyone))
    _log(f"{len(everyone)} contenders have loaded")
    # Ours go first, so that their kernels compile while `cudnn.benchmark` searches.
    for one in sorted(everyone, key=lambda one: one.job.contender != OURS):
        one.call(contenders.warm_up)
        _log(f"{one.job} has warmed up")
    for one in everyone:
        if one.job.contender == OURS:
            one.call(contenders.tune)
            _log(f"{one.job} has tuned")


def tune_compiled(rows: Sequence[Sequence[Contender]], start: Callable[[Job], Any]) -> None:
    """They compile side by side, and take turns on the GPU to time anything."""

    def prepare(job: Job) -> None:
        # PyTorch would keep the plans that it finds here without `cudnn.benchmark`.
        with start(replace(job, row=job.eager_row, contender=PLAIN)) as one:
            one.call(contenders.prepare, one.job)

    def tune(one: Contender) -> None:
        one.call(contenders.load, one.job)
        one.call(contenders.warm_up)
        one.call(contenders.tune)
        _log(f"{one.job} has compiled")

    tasks = [partial(tune, one) for row in rows for one in row]
    tasks += [partial(prepare, row[0].job) for row in rows if not row[0].job.reference.exists()]
    with ThreadPoolExecutor(len(tasks)) as threads:
        list(threads.map(lambda task: task(), tasks))


def race(rivals: Sequence[Contender]) -> list[Result]:
    """Their rounds alternate, since a host's speed drifts by more than they differ.

    While it does, the best of a few rounds is a matter of luck, and all get more.
    """
    for one in rivals:
        one.call(contenders.check)
    for done in range(1, _MOST_ROUNDS + 1):
        rounds = [*filter(None, (one.call(contenders.time_a_round) for one in rivals))]
        if done >= _LEAST_ROUNDS and all(median(own) <= _STEADY * min(own) for own in rounds):
            break
    return [one.result() for one in rivals]


if __name__ == "__main__":
    sys.exit(main())
