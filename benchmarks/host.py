"""Times what the host bounds: small layers, eager training, a small compiled model, and `enable`.

The two sides of each ratio share a process and take turns, and each time is a median of rounds.
PyTorch has `cudnn.benchmark` and channels-last tensors unless a row says otherwise.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchconv
from benchmarks import contenders, report, timing, workloads
from torchconv.runtime import native

Row = tuple[str, float, float]  # what was timed, PyTorch's time and ours
NHWC: dict[str, Any] = {"memory_format": torch.channels_last}
MODELS = ("resnet18", "resnet50", "convnext_tiny", "mobilenet_v2")
_ROUNDS = 15


def in_turns(*steps: timing.Call, repeats: int, waits: bool = True) -> list[float]:
    """Seconds for each step. Unless it `waits` for the GPU, they are the host's alone."""
    for step in steps:
        step()
    torchconv.finish_tuning()
    rounds: list[list[float]] = [[] for _ in steps]
    for _ in range(_ROUNDS + 1):
        for step, seconds in zip(steps, rounds, strict=True):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(repeats):
                step()
            if waits:
                torch.cuda.synchronize()
            seconds.append((time.perf_counter() - began) / repeats)
    return [statistics.median(seconds[1:]) for seconds in rounds]


def check(ours: Tensor, theirs: Tensor, bound: float = 0.05) -> None:
    error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
    if not error < bound:
        raise SystemExit(f"Wrong result: it is {error:.1e} from PyTorch's")


def layers(_: argparse.Namespace) -> Iterator[Row]:
    """Host microseconds for one layer's forward and backward, among 20 in a row."""

    def step(model: nn.Module, x: Tensor, autocast: bool, parameters: list[Tensor]) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            y = model(x)
        return torch.autograd.grad(y, parameters, y)[0]

    for autocast in (False, True):
        for label, layout in (("channels-last", NHWC), ("NCHW", {})):
            dtype = torch.float32 if autocast else torch.bfloat16
            theirs = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(20)))
            theirs.to("cuda", dtype, **layout)
            x = torch.randn(2, 64, 14, 14).to("cuda", dtype, **layout)
            steps = [
                partial(step, model, x, autocast, list(model.parameters()))
                for model in (theirs, torchconv.convert(copy.deepcopy(theirs)))
            ]
            check(steps[1](), steps[0]())
            stock, ours = (s * 1e6 / 20 for s in in_turns(*steps, repeats=3, waits=False))
            yield f"A small layer, {label}{', autocast' * autocast}: host µs", stock, ours


def training(arguments: argparse.Namespace) -> Iterator[Row]:
    import torchvision

    def trainer(model: nn.Module, x: Tensor, labels: Tensor) -> Any:
        optimiser = torch.optim.SGD(model.parameters(), lr=0.0, momentum=0.9, fused=True)

        def step() -> Tensor:
            optimiser.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.cross_entropy(model(x), labels)
            loss.backward()
            optimiser.step()
            return loss

        return step

    for name in arguments.models:
        theirs = torchvision.models.get_model(name).to("cuda", **NHWC)
        models = theirs, torchconv.convert(copy.deepcopy(theirs), layout="nhwc")
        for batch in arguments.batches:
            x = torch.randn(batch, 3, 224, 224).to("cuda", **NHWC)
            labels = torch.randint(1000, (batch,), device="cuda")
            steps = [trainer(model, x, labels) for model in models]
            check(steps[1](), steps[0]())
            stock, ours = (s * 1e3 for s in in_turns(*steps, repeats=4))
            yield f"Training {name}, batch {batch}: ms", stock, ours


@torch.no_grad()
def compiled(_: argparse.Namespace) -> Iterator[Row]:
    from ultralytics.nn.tasks import DetectionModel

    model, x = DetectionModel("yolo11n.yaml", verbose=False), torch.rand(1, 3, 640, 640)
    # Without the statistics of real activations, random weights leave nothing but biases to check.
    torch.optim.swa_utils.update_bn([x], model)
    model.eval().fuse(verbose=False).to("cuda", torch.float16, **NHWC)
    x = x.to("cuda", torch.float16, **NHWC)
    expected = model(x)[0]
    steps = [partial(torch.compile(model, backend=name), x) for name in ("inductor", "torchconv")]
    check(steps[1]()[0], expected, 0.005)  # Another image's result is 0.03 away.
    stock, ours = (s * 1e3 for s in in_turns(*steps, repeats=10))
    yield "YOLO11n at batch 1, compiled: ms", stock, ours


def enabled(_: argparse.Namespace) -> Iterator[Row]:
    workload = workloads.load()["convnext_dw7"]
    tensors = workload.tensors("nchw")
    theirs, ours = (
        contenders.call(name, workload, "forward", "nchw", tensors)
        for name in ("default", "torchconv")
    )
    expected, stock = theirs(), timing.gpu_us([theirs])
    ours()
    torchconv.finish_tuning()
    check(ours(), expected)  # type: ignore[arg-type]
    yield "convnext_dw7, torchconv.conv2d: GPU µs", stock, timing.gpu_us([ours])
    with torchconv.enable():
        check(theirs(), expected)  # type: ignore[arg-type]
        yield "convnext_dw7, F.conv2d under enable(): GPU µs", stock, timing.gpu_us([theirs])


PARTS = {part.__name__: part for part in (layers, enabled, training, compiled)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=(8, 64))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    torch.backends.cudnn.benchmark = True
    path = "native" if native.load() else "Python"
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, the {path} path\n")
    print("| | PyTorch | torchconv | Speed-up |\n| --- | --: | --: | --: |")
    for part in arguments.parts:
        for label, stock, ours in PARTS[part](arguments):
            print(f"| {label} |", *(f"{report.cell(n)} |" for n in (stock, ours, stock / ours)))


if __name__ == "__main__":
    main()
