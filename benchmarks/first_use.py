"""Times what tuning costs: a search, a model's first result, and inputs of ever new lengths.

Each part starts with empty caches. The searches share one process, as a model's layers do.
"""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

_PARTS = ("searches", "lengths", "model")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_use", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--only", nargs="+", metavar="WORKLOAD", help="the searches to time")
    parser.add_argument("--forward", action="store_true", help="leave out the gradients' searches")
    arguments = parser.parse_args()
    # Counting devices does not start CUDA, which a process that forks must not.
    if not torch.cuda.device_count():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")

    jobs: dict[str, list[Callable[[], None]]] = {
        "searches": [partial(searches, arguments.only, not arguments.forward)],
        "model": [
            partial(model, name) for name in ("torchconv, empty", "torchconv, warm", "stock")
        ],
        "lengths": [partial(lengths, name) for name in ("torchconv", "default", "cudnn.benchmark")],
    }
    os.environ.pop("TRITON_CACHE_DIR", None)
    for part in sorted(arguments.parts, key=_PARTS.index):
        if part == "model":
            # Once for its three processes, and last, since it imports Triton too.
            importlib.import_module("torchvision")
        with tempfile.TemporaryDirectory() as folder:
            # CUDA_CACHE_PATH is where the kernels that cuDNN compiles are kept.
            os.environ.update(
                TORCHCONV_CACHE="1", TORCHCONV_CACHE_DIR=folder, CUDA_CACHE_PATH=folder
            )
            for job in jobs[part]:
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    process.submit(job).result()


def _seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def searches(only: Sequence[str] | None, gradients: bool) -> None:
    """The first call of each pass on NCHW tensors, for which both layouts are tried."""
    from benchmarks import contenders, workloads

    known = workloads.read("workloads.json", "main")
    known |= workloads.read("hard_cases.json", "hard", kind="tuning")
    for name in only or known:
        tensors = known[name].tensors("nchw")
        forward = contenders.call("torchconv", known[name], "forward", "nchw", tensors)
        times = {"forward": _seconds(forward)}
        for label, index in (("grad_input", 0), ("grad_weight", 1)) if gradients else ():
            operands = [tensor.detach() for tensor in tensors[:2]]
            operands[index].requires_grad_()
            assert isinstance(forward, partial)
            output = forward.func(*operands, **forward.keywords)
            times[label] = _seconds(partial(output.backward, tensors[3]))
        print(name, *(f"{label} {s:.2f} s" for label, s in times.items()), sep=", ", flush=True)


@torch.inference_mode()
def model(contender: str) -> None:
    """From a ResNet-50 on the GPU to its first result, importing torchconv included."""
    from torchvision.models import resnet50

    network = resnet50().eval().half().cuda()
    images = torch.randn(64, 3, 224, 224, dtype=torch.float16, device="cuda")

    def first_result() -> None:
        if contender != "stock":
            import torchconv

            torchconv.convert(network)
        network(images)

    print(f"ResNet-50's first result, {contender}: {_seconds(first_result):.2f} s", flush=True)


@torch.inference_mode()
def lengths(contender: str) -> None:
    """Conv1d(256, 256, 5) in float16, on batches of 4 with 1,000 to 16,000 steps."""
    import torchconv

    torch.backends.cudnn.benchmark = contender == "cudnn.benchmark"
    kind: Any = torchconv.Conv1d if contender == "torchconv" else torch.nn.Conv1d
    layer = kind(256, 256, 5, padding=2, device="cuda", dtype=torch.float16)
    memory = torch.randn(4 * 256 * 16_000, device="cuda", dtype=torch.float16)
    drawn = random.Random(0).sample(range(1000, 16_001), 10_000)

    def sweep(label: str, start: int, stop: int) -> None:
        inputs = [memory[: 4 * 256 * n].view(4, 256, n) for n in drawn[start:stop]]
        seconds = _seconds(lambda: [layer(x).shape for x in inputs])
        host = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        held = f"host {host >> 20} MiB, GPU {torch.cuda.memory_allocated() >> 20} MiB"
        print(f"{label}, {contender}: {seconds:.2f} s; then {held}", flush=True)

    sweep("1,000 lengths from cold", 0, 1000)
    if contender != "cudnn.benchmark":
        sweep("The same lengths again", 0, 1000)
        sweep("1,000 other lengths", 1000, 2000)
    if contender == "torchconv":
        sweep("Up to 5,000 lengths", 2000, 5000)
        sweep("Up to 10,000 lengths", 5000, 10_000)


if __name__ == "__main__":
    main()
