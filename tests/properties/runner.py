"""The property test at any scale: python -m tests.properties --help"""

import argparse
import contextlib
import multiprocessing
import os
import queue
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch

from tests.properties import check, draws, sample
from torchconv.errors import WrongResultWarning

_PROCESSES = multiprocessing.get_context("spawn")
# The sanitizer's sample also takes every candidate of these draws that needs no compiling.
_UNCOMPILED_DRAWS = ["5", "9", "13"]
_MOST_FAILURES = 100


def main():
    parser = argparse.ArgumentParser("python -m tests.properties", description=check.__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--executions", type=int, default=20_000, help="stop once this many candidates have run")
    add("--seconds", type=float, default=float("inf"), help="or once this long has passed")
    add("--workers", type=int, default=min(os.cpu_count(), 16))
    add("--draw", type=int, help="run only this draw")
    add("--only", help="and only this candidate")
    add("--sanitize", action="store_true", help="run every kernel under compute-sanitizer")
    add("--tight", nargs="+", metavar="DRAW=NAME", help="run these with nothing around tensors")
    arguments = parser.parse_args()
    if arguments.sanitize:
        return sanitize(arguments.seed, arguments.workers)

    if arguments.draw is not None:
        draw = draws.draw(arguments.seed, arguments.draw)
        print(draw)
        tally = report(check.check(draw, device(), only=arguments.only))
    elif arguments.tight:
        tally = check.Tally()
        for item in arguments.tight:
            print(item, flush=True)  # So that the sanitizer's findings follow their cause.
            tally.add(report(run_tight(arguments.seed, item)))
    else:
        tally = explore(arguments.seed, arguments.executions, arguments.seconds, arguments.workers)
        if 2 * tally.own < tally.executions.total():
            tally.failures.append("fewer than half of the executions were our own kernels")
    print(tally)
    return bool(tally.failures or not tally.executions)


def device():
    warnings.simplefilter("error", WrongResultWarning)
    torch.set_num_threads(1)
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def report(tally):
    for kind, lines in (("FAILED", tally.failures), ("refused by tuning", tally.caught)):
        for line in lines:
            print(f"{kind}: {line}", flush=True)
    return tally


def explore(seed, executions, seconds, workers):
    tally, deadline = check.Tally(), time.monotonic() + seconds
    tallies, next_block = _PROCESSES.Queue(), _PROCESSES.Value("q", 0)

    def start():
        current = _PROCESSES.Value("q", 0)
        process = _PROCESSES.Process(target=work, args=(seed, next_block, current, tallies))
        process.start()
        return process, current

    running = [start() for _ in range(workers)]
    try:
        while tally.executions.total() < executions and time.monotonic() < deadline:
            if len(tally.failures) >= _MOST_FAILURES:
                break
            with contextlib.suppress(queue.Empty):
                tally.add(report(tallies.get(timeout=1)))
            for place, (process, current) in enumerate(running):
                if not process.is_alive():
                    line = check.reproduction(draws.draw(seed, current.value))
                    tally.add(report(check.Tally(failures=[f"{line}  # it ended its process"])))
                    running[place] = start()
    finally:
        for process, _ in running:
            process.kill()
    return tally


def work(seed, next_block, current, tallies):
    """Ends on the first exception, after which the GPU may be unusable to this process."""
    where, lead = device(), 0  # of our own kernels' executions over the libraries'
    while True:
        with next_block.get_lock():
            block, next_block.value = next_block.value, next_block.value + 1
        for number in range(block * draws.BLOCK, (block + 1) * draws.BLOCK):
            current.value, draw = number, draws.draw(seed, number)
            tuned = number % 4 == 0
            tally = check.check(draw, where, compiles=draw.leads, lead=lead, tuned=tuned)
            lead += 2 * tally.own - tally.executions.total()
            tallies.put(tally)


def run_tight(seed, item):
    if item in sample.OTHERS:
        return sample.OTHERS[item](device())
    number, _, name = item.partition("=")
    draw = draws.draw(seed, int(number))
    return check.check(draw, device(), only=name or None, compiles=bool(name), margin=0)


def sanitize(seed, workers):
    chosen, missed = sample.sample(seed)
    if missed:
        return f"no draw launches {', '.join(sorted(missed))}"
    items = [f"{number}={name}" for number, name in dict.fromkeys(chosen)] + [*sample.OTHERS]
    # Compiles side by side, and leaves the kernels on disk for the run that is watched.
    with ProcessPoolExecutor(workers, _PROCESSES) as pool:
        tallies = pool.map(run_tight, [seed] * len(items), items)
        idle = [item for item, one in zip(items, tallies, strict=True) if not one.executions]
    print(f"{len(items)} runs launch all {len(sample.every_kernel())} kernels", flush=True)

    items += _UNCOMPILED_DRAWS
    memcheck = [
        "--error-exitcode=1",
        "--padding=4096",
        "--report-api-errors=no",
        "--print-limit=20",
    ]
    ourselves = [sys.executable, "-m", "tests.properties", f"--seed={seed}", "--tight", *items]
    # PyTorch's allocator would hide an overrun within one of its large blocks.
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    status = subprocess.call(["compute-sanitizer", *memcheck, *ourselves], env=environment)
    return f"these did not run: {' '.join(idle)}" if idle else status
