"""Times torchconv beside stock PyTorch, and writes a table, JSON and a chart."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, dense, report, workloads
from benchmarks.contenders import COMPILED, CONTENDERS
from benchmarks.workloads import DENSE_KINDS, MODES, SUITES, Workload

_MOST_COMPILERS = 15


def main() -> int:
    known = workloads.load() | workloads.dense()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=["main"])
    parser.add_argument(
        "--only",
        nargs="+",
        choices=[*known, *DENSE_KINDS],
        metavar="WORKLOAD",
        help=f"workloads, or kinds of the dense suite: {', '.join(DENSE_KINDS)}",
    )
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    parser.add_argument(
        "--update", action="store_true", help="keep the results in OUT that this run doesn't repeat"
    )
    parser.add_argument(
        "--thorough",
        action="store_true",
        help="in the dense suite, search in both layouts, and let cudnn.benchmark try every plan",
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    if arguments.only:
        chosen = [one for one in known.values() if {one.name, one.kind} & {*arguments.only}]
    else:
        chosen = [one for one in known.values() if one.suite in arguments.suite]

    machine: dict[str, Any] = {"GPU": torch.cuda.get_device_name(), "torch": torch.__version__}
    machine["cuDNN"] = torch.backends.cudnn.version()
    results: dict[str, Any] = {"machine": machine, "rows": []}
    file = arguments.out / "results.json"
    if arguments.update and file.exists():
        results = json.loads(file.read_text())
        if results["machine"] != machine:
            parser.error(f"{file} is from {results['machine']}, and this is {machine}")
    arguments.out.mkdir(parents=True, exist_ok=True)

    asked = arguments.contenders, arguments.modes
    for found in itertools.chain(
        run([one for one in chosen if one.suite != "dense"], *asked),
        dense.run([one for one in chosen if one.suite == "dense"], *asked, arguments.thorough),
    ):
        rows = {_identity(row): row for row in (*results["rows"], *found.get("rows", ()))}
        ordered = sorted(rows.values(), key=lambda row: list(known).index(row["workload"]))
        results |= found | {"rows": ordered}
        file.write_text(json.dumps(results, indent=1))

    if not results["rows"]:
        parser.error("none of these contenders runs these workloads in these modes")
    (arguments.out / "results.md").write_text(report.markdown(results))
    report.chart(results, arguments.out / "speedup.png")
    print(report.summaries(results["rows"]), f"See {arguments.out} for the rest.", sep="\n\n")
    wrong = [row for row in results["rows"] if row["us"] is None]
    for row in wrong:
        print("Wrong result: {contender}, {workload}, {mode}, {layout}".format(**row))
    return int(any(row["contender"] == "torchconv" for row in wrong))


def _identity(row: dict[str, Any]) -> tuple[str, ...]:
    return row["workload"], row["contender"], row["layout"], row["mode"]


def run(
    chosen: Sequence[Workload], names: Sequence[str], modes: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yields results as they come. While one process times, the others wait."""
    names = [name for name in names if name != COMPILED or "bias_relu" in modes]
    names = [name for name in names if any(contenders.takes(name, one) for one in chosen)]
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        gpu = spawn.RLock()

        def start(name: str) -> ProcessPoolExecutor:
            pool = ProcessPoolExecutor(1, spawn, contenders.set_up, (name, gpu))
            return stack.enter_context(pool)

        compilers = min(len(chosen), os.cpu_count() or 1, _MOST_COMPILERS)
        pools = {n: [start(n) for _ in range(compilers if n == COMPILED else 1)] for n in names}

        def process(name: str, index: int) -> ProcessPoolExecutor:
            return pools[name][index % len(pools[name])]

        started: list[Any] = [process(name, 0).submit(int) for name in names]
        for index, workload in enumerate(chosen if COMPILED in names else ()):
            started.append(process(COMPILED, index).submit(contenders.compile_ahead, workload))
        for job in started:
            job.result()

        for index, workload in enumerate(chosen):
            expected = contenders.reference(workload, modes)
            for name in (name for name in names if contenders.takes(name, workload)):
                own = {"bias_relu": expected["bias_relu"]} if name == COMPILED else expected
                began, pool = time.perf_counter(), process(name, index)
                yield {"rows": pool.submit(contenders.measure, name, workload, own).result()}
                seconds = time.perf_counter() - began
                print(f"{workload.name}, {name}: {seconds:.1f} s", file=sys.stderr, flush=True)
                if name == "torchconv" and workload.name in contenders.EXTRAS:
                    key, measure = contenders.EXTRAS[workload.name]
                    yield {key: pool.submit(measure, workload).result()}


if __name__ == "__main__":
    sys.exit(main())
