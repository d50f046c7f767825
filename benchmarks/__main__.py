"""Times torchconv beside stock PyTorch, and writes a table, JSON and a chart."""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks import contenders, report, workloads


def main() -> int:
    known = workloads.load()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known), metavar="WORKLOAD")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    arguments.out.mkdir(parents=True, exist_ok=True)

    machine = {"GPU": torch.cuda.get_device_name(), "torch": torch.__version__}
    results: dict[str, Any] = {"machine": machine | {"cuDNN": torch.backends.cudnn.version()}}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn))
            for name in contenders.CONTENDERS
        }
        for ready in [pool.submit(contenders.set_up, name) for name, pool in processes.items()]:
            ready.result()

        ours = processes["torchconv"]
        results["host"] = ours.submit(contenders.host_times, known["resnet_3x3_7_b1"]).result()
        results["precisions"] = ours.submit(contenders.precisions, known["resnet_3x3_14"]).result()
        rows = results["rows"] = []
        for workload in (known[name] for name in arguments.only):
            expected = contenders.reference(workload)
            for name, pool in processes.items():
                rows += pool.submit(contenders.measure, name, workload, expected).result()
            ratios = (f"{m} {report.speedup(rows, workload.name, m):.2f}" for m in workloads.MODES)
            print(f"{workload.name}: {', '.join(ratios)}", file=sys.stderr, flush=True)
            (arguments.out / "results.json").write_text(json.dumps(results, indent=1))

    (arguments.out / "results.md").write_text(report.markdown(results))
    report.chart(results, arguments.out / "speedup.png")
    print(report.summary(rows), f"The full results are in {arguments.out}.", sep="\n\n")
    wrong = [row for row in rows if row["us"] is None]
    for row in wrong:
        print("Wrong result: {contender}, {workload}, {mode}, {layout}".format(**row))
    return int(any(row["contender"] == "torchconv" for row in wrong))


if __name__ == "__main__":
    sys.exit(main())
