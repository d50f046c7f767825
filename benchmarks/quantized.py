"""Times int8 and float8 inference beside wider types, and writes a table and JSON."""

from __future__ import annotations

import argparse
import json
import math
import multiprocessing
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torchconv
from benchmarks import contenders, report, timing, workloads
from benchmarks.models_zoo import MODELS
from benchmarks.workloads import Workload
from torchconv import quantized, rounding
from torchconv.problem import EIGHT_BIT

Result = dict[str, Any]

WINDOW, MODEL = "full_window_7x7", "resnet50"
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in EIGHT_BIT}
_BASELINE = "baseline"
# An untrained network gives every image nearly the same logits, so what is left of them without the
# batch's mean is checked too. There int8 scores over 0.95, float8 over 0.8 and another image 0.
_LEAST = {"cosine": 0.98, "centred_cosine": 0.7}


def dense() -> list[Workload]:
    """The workloads that tensor cores bound."""
    return [
        workload
        for workload in workloads.read("workloads.json", "main", "dense").values()
        if min(workload.geometry.weight[:2]) >= 128 and workload.geometry.flops > 10e9
    ]


def main() -> int:
    names = [*(workload.name for workload in dense()), WINDOW, MODEL]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--dtypes", nargs="+", choices=_DTYPES, default=list(_DTYPES))
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    torchconv.set_options(search="quick")
    contenders.set_up("torchconv", None)

    machine: dict[str, Any] = {"GPU": torch.cuda.get_device_name(), "torch": torch.__version__}
    machine["cuDNN"] = torch.backends.cudnn.version()
    file, results = arguments.out / "quantized.json", list[Result]()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        for result in _measure(name, arguments.dtypes):
            results.append({"name": name} | result)
            print(json.dumps(results[-1]), file=sys.stderr, flush=True)
            file.write_text(json.dumps({"machine": machine, "results": results}, indent=1))
        file.with_suffix(".md").write_text(f"{machine}\n\n{markdown(results)}\n")
        torch.cuda.empty_cache()
    print(markdown(results))
    return int(any(result["us"] is None for result in results))


def _measure(name: str, dtypes: Sequence[str]) -> Iterator[Result]:
    if name == MODEL:
        yield from _models(dtypes)
        return
    workload = workloads.load()[name]
    yield _baseline(workload) | {"dtype": _BASELINE}
    for dtype in dtypes:
        yield _layer(workload, _DTYPES[dtype]) | {"dtype": dtype}


def _baseline(workload: Workload) -> Result:
    """Best stock in float32 for the one workload, and our own float16 for the dense ones."""
    if workload.name == WINDOW:
        expected, rows = contenders.reference(workload, ["forward"]), []
        for name in contenders.STOCK:
            spawn = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(1, spawn, contenders.set_up, (name, None)) as pool:
                rows += pool.submit(contenders.measure, name, workload, expected).result()
    else:
        half = replace(workload, dtype=torch.float16)
        rows = contenders.measure("torchconv", half, contenders.reference(half, ["forward"]))
    best = min(rows, key=lambda row: row["us"] or math.inf)
    return {key: best[key] for key in ("us", "contender", "layout", "plans")}


def operands(workload: Workload, dtype: torch.dtype, device: str) -> dict[str, Any]:
    """`quantized.conv`'s arguments, channels-last, with a scale for each output channel."""
    geometry, spread = workload.geometry, rounding.limits(dtype)[1] / 4

    def draw(shape: Sequence[int]) -> Tensor:
        values = torch.randn(shape[0], *shape[2:], shape[1], device=device)
        return rounding.saturate(values.mul_(spread), dtype).movedim(-1, 1)

    scale = torch.rand(geometry.weight[0], device=device) + 0.5
    return {
        "input": draw(geometry.input),
        "weight": draw(geometry.weight),
        "scale": scale / (spread * math.sqrt(math.prod(geometry.weight[1:]))),
        **{name: getattr(geometry, name) for name in ("stride", "padding", "dilation", "groups")},
    }


def is_right(result: Tensor, input: Tensor, weight: Tensor, scale: Tensor, **steps: Any) -> bool:
    """Whether its error against full float32 is within 1% of that of rounding alone."""
    rank = weight.dim() - 2
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = getattr(F, f"conv{rank}d")(input.float(), weight.float(), **steps)
    exact = exact.mul_(scale.view(-1, *[1] * rank)).clamp_(*rounding.limits(result.dtype))
    nearest = rounding.saturate(exact, result.dtype)
    return bool(exact.dist(result.float()) <= 1.01 * exact.dist(nearest.float()))


def _layer(workload: Workload, dtype: torch.dtype) -> Result:
    """A wrong result gets no time."""
    torch.manual_seed(0)
    # Each set of tensors has left the L2 cache before its next turn.
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    count = math.ceil(2 * l2_bytes / replace(workload, dtype=dtype).nbytes) + 1
    sets = [operands(workload, dtype, "cuda") for _ in range(count)]
    calls = [partial(quantized.conv, **one, out_dtype=dtype, layout="nhwc") for one in sets]
    with torchconv.record() as ran:
        right = is_right(calls[0](), **sets[0])
    return {"us": timing.gpu_us(calls) if right else None, "plan": ran[0].algorithm}


@torch.no_grad()
def _models(dtypes: Sequence[str]) -> Iterator[Result]:
    """Eager, with float16 images. The weights are random, so the cosine only shows a fault."""
    torch.manual_seed(0)
    model = MODELS[MODEL].model.build().cuda()
    calibration, images = torch.randn(2, *MODELS[MODEL].model.input, device="cuda")
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
            # Otherwise an untrained network is chaotic, and rounding swamps what is checked.
            module.bias.copy_(2 * module.weight)
    model(calibration)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        exact = model.eval()(images)

    half, calibration, images = model.half(), calibration.half(), images.half()
    rivals = {_BASELINE: torchconv.fuse(half)}
    for dtype in dtypes:
        rivals[dtype] = quantized.convert(half, [calibration], _DTYPES[dtype])
        print(quantized.decisions(rivals[dtype]), file=sys.stderr)
    checked = {name: _check(rival, images, exact) for name, rival in rivals.items()}
    calls = {name: partial(rival, images) for name, rival in rivals.items()}
    # The rounds alternate, since a host's speed drifts.
    rounds = [{name: _wall_us(call) for name, call in calls.items()} for _ in range(7)]
    for name, found in checked.items():
        times = {"us": min(one[name] for one in rounds), "gpu_us": timing.gpu_us([calls[name]])}
        right = all(found[measure] >= least for measure, least in _LEAST.items())
        yield found | {"dtype": name} | (times if right else {"us": None})


def _check(model: nn.Module, images: Tensor, exact: Tensor) -> Result:
    with torchconv.record() as ran:
        logits, mean = model(images).float(), exact.mean(0)
    return {
        "cosine": F.cosine_similarity(logits, exact).min().item(),
        "centred_cosine": F.cosine_similarity(logits - mean, exact - mean).min().item(),
        "layers_in_8_bits": sum(one.precision in _DTYPES for one in ran),
    }


def _wall_us(call: timing.Call, count: int = 30) -> float:
    """Host time included."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        call()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count * 1e6


def markdown(results: Sequence[Result]) -> str:
    """Times in microseconds, and the speed-up in the better type. A wrong result leaves none."""
    times: dict[str, dict[str, float]] = {}
    for result in results:
        times.setdefault(result["name"], {})[result["dtype"]] = result["us"] or math.nan
    rivals = {WINDOW: "best stock, float32", MODEL: "our fused float16"}
    lines, ratios = [], {}
    for name, found in times.items():
        best = min(found[dtype] for dtype in _DTYPES if dtype in found)
        right = math.isfinite(sum(found.values()))
        ratios[name] = found[_BASELINE] / best if right else math.nan
        cells = [report.cell(found.get(column), 1) for column in (_BASELINE, *_DTYPES)]
        lines.append([name, rivals.get(name, "our float16"), *cells, report.cell(ratios[name])])
    names = [workload.name for workload in dense()]
    if ratios.keys() >= set(names):
        mean = math.prod(ratios[name] for name in names) ** (1 / len(names))
        lines.append(["**dense, geometric mean**", "our float16", "", "", "", report.cell(mean)])
    return report.table(["Workload", "Against", "Its time", *_DTYPES, "Speed-up"], lines)


if __name__ == "__main__":
    sys.exit(main())
