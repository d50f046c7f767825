"""Predicts how much slower than the best each candidate is, from a layer's features.

The model is a sum of small decision trees, which `benchmarks/predictor.py` fits. It takes only
comparisons, sums and quotients of Python's floats, so every machine gets the same order.
"""

from __future__ import annotations

import functools
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torchconv import kernels
from torchconv.backends import fft
from torchconv.jit import target, versions
from torchconv.memory_problem import MemoryProblem
from torchconv.policy import WITH_STATISTICS, Policy
from torchconv.problem import DIRECTIONS, LAYOUTS, Layout, Problem
from torchconv.tuning.survey import Offer

FILE = Path(__file__).with_name("predictor.json")
# An H100's, on 16 bits. Only their ratio and their order of magnitude matter.
_FLOPS, _BYTES_PER_SECOND, _LAUNCH_SECONDS = 8e14, 3e12, 3e-6
# How many times the predicted best a candidate may take and still be timed, and how many are.
_OWN_REACH, _MOST_OWN = 1.3, 3
_LIBRARY_REACH, _MOST_FROM_LIBRARIES = 1.6, 12
_MOST_IF_MINOR = 3
_LIBRARIES = ("aten", "cudnn", "matmul")

Name = tuple[str, Layout]


def least_seconds(problem: Problem) -> float:
    return seconds_for(*work(problem))


def work(problem: Problem) -> tuple[int, int]:
    """The bytes to move, and the operations as if on 16 bits."""
    moved = sum(tensor.nbytes for tensor in (*problem.factors, problem.result))
    return moved, problem.flops * problem.dtype.itemsize // 2


def seconds_for(moved: int, flops: int) -> float:
    return _LAUNCH_SECONDS + max(flops / _FLOPS, moved / _BYTES_PER_SECOND)


def knows(device: torch.device) -> bool:
    """Whether the model was fitted on this kind of GPU."""
    gpu = target.of(device)
    return device.type == "cuda" and [gpu.capability, gpu.multiprocessors] == _model()["gpu"]


def ranked(problem: Problem, policy: Policy, offers: Sequence[Offer]) -> list[Offer]:
    """The likely winners first, and last those of a kind that the model has never met."""
    offers, measuring = _apart(offers)
    slowness = _predict(problem, policy, offers)
    return [*(offers[at] for at in _order(problem, policy, offers, slowness)), *measuring.values()]


def _order(
    problem: Problem, policy: Policy, offers: Sequence[Offer], slowness: Sequence[float]
) -> list[int]:
    """Where an FFT is likely to win, which its own model tells, it comes before all else."""
    leader = fft.NAME if fft.leads(problem, policy) else None
    return sorted(range(len(offers)), key=lambda at: (offers[at].backend != leader, slowness[at]))


def _apart(offers: Sequence[Offer]) -> tuple[Sequence[Offer], dict[Name, Offer]]:
    """The usual ones, and those whose epilogue takes statistics, by their usual one's name."""
    named = {(offer.candidate.name, offer.candidate.layout): offer for offer in offers}
    measuring = {
        (n, way): named[n + WITH_STATISTICS, way]
        for n, way in named
        if (n + WITH_STATISTICS, way) in named
    }
    return [offer for offer in offers if offer not in measuring.values()], measuring


def shortlist(
    problem: Problem, policy: Policy, offers: Sequence[Offer], is_minor: bool = False
) -> list[list[Offer]]:
    """Those to time, and then the rest, should all of those fail. A minor pass gets few."""
    offers, measuring = _apart(offers)
    slowness = _predict(problem, policy, offers)
    order = _order(problem, policy, offers, slowness)
    chosen = pick([offer.candidate.name for offer in offers], slowness)
    timed = [place for place in order if place in chosen or not knows(problem.device)]
    if any(offer.backend not in _LIBRARIES for offer in offers):
        timed = [place for place in timed if not offers[place].candidate.stalls]
    if is_minor and knows(problem.device):
        timed[_MOST_IF_MINOR:] = (
            at for at in timed[_MOST_IF_MINOR:] if offers[at].backend == "aten"
        )
    rest = [place for place in order if place not in timed]
    rounds = [[offers[place] for place in places] for places in (timed, rest) if places]
    if measuring and not is_minor:
        names = [(offer.candidate.name, offer.candidate.layout) for offer in rounds[0]]
        rounds[0] += [measuring[name] for name in names if name in measuring]
    return rounds


def pick(names: Sequence[str], slowness: Sequence[float]) -> set[int]:
    """Our kernels have to be compiled, so they get fewer chances than a library's plans."""
    order = sorted(range(len(names)), key=slowness.__getitem__)

    def nearest(from_library: bool, reach: float, most: int) -> list[int]:
        some = (at for at in order if (_backend(names[at]) in _LIBRARIES) == from_library)
        return [at for at in some if slowness[at] <= slowness[order[0]] + math.log(reach)][:most]

    return {
        *nearest(False, _OWN_REACH, _MOST_OWN),
        *nearest(True, _LIBRARY_REACH, _MOST_FROM_LIBRARIES),
        # PyTorch's own is the one to beat.
        *(at for at in order if names[at] == "aten" or slowness[at] == math.inf),
    }


def labels(name: str, direction: str) -> tuple[str, str, str]:
    """A candidate's family, its kind and itself, as the model's table of past results has them."""
    backend, _, rest = name.partition(":")
    fused = "fused_" * rest.startswith("fused_")
    words = re.findall(r"[a-z]+\d*", rest.removeprefix(fused)) or [""]
    family = fused if backend == "cudnn" else words[0]
    kind = fused + words[0] if backend == "cudnn" else re.sub(r"\d+", "", rest)
    return (
        f"{direction} {backend}:{family}",
        f"{direction} {backend}:{kind}~",
        f"{direction} {name}.",
    )


def features(
    problem: Problem, precision: str, names: Sequence[Name], means: Mapping[str, float]
) -> list[list[float]]:
    """A row for each candidate, in the search's order. `means` holds each label's past slowness."""
    shared, places, rows = _of_problem(problem, precision), Counter[Any](), []
    tensors = (*problem.factors, problem.result)
    least = least_seconds(problem) * _BYTES_PER_SECOND
    copied = {way: sum(t.nbytes for t in tensors if way not in t.layouts) for way in LAYOUTS}
    for name, layout in names:
        family, kind, itself = labels(name, problem.direction)
        past = [means.get(family, 0.0)]
        for label in (kind, itself):
            past.append(means.get(label, past[-1]))
        backend = _backend(name)
        traits = [backend == one for one in (*_LIBRARIES, "depthwise", "thin", "grouped")]
        traits += [word in name for word in ("fused_", "direct", "stacked", "banded", "batched")]
        where = [layout == "nhwc", copied[layout] / least, copied[layout] > min(copied.values())]
        rows.append([*past, places[family, layout], *traits, *where, *shared])
        places[family, layout] += 1
    return rows


def _of_problem(problem: Problem, precision: str) -> list[float]:
    """Ratios and alignments, so that no layer can be told from its like."""
    geometry = problem.geometry
    outputs, inputs = geometry.weight[0] // geometry.groups, geometry.weight[1]
    taps, plane = math.prod(geometry.filter), math.prod(geometry.output[2:])
    positions = geometry.input[0] * plane
    moved = sum(tensor.nbytes for tensor in (*problem.factors, problem.result))
    tiles = -(-positions // 128) * -(-outputs // 128) * geometry.groups
    return [
        *(problem.direction == direction for direction in DIRECTIONS),
        *(precision == one for one in ("tf32", "float32")),
        *(geometry.rank, geometry.groups > 1, inputs == 1, problem.transposed),
        *(
            problem.bias is not None,
            problem.residual is not None,
            problem.activation.name != "none",
        ),
        *(
            "nhwc" in problem.source.layouts,
            len(problem.source.layouts),
            len(problem.result.layouts),
        ),
        *(math.prod(geometry.stride), max(geometry.dilation), taps, geometry.filter[-1]),
        *(math.gcd(size, 64) for size in (inputs, outputs, geometry.input[1])),
        *(math.gcd(size, 8) for size in (plane, geometry.input[-1], geometry.output[-1])),
        *map(_coarse, (inputs, outputs, geometry.input[1], inputs * taps, outputs * taps)),
        *map(_coarse, (geometry.input[0], geometry.output[-1], plane, positions, tiles, moved)),
        *map(_coarse, (geometry.flops, geometry.flops / moved, outputs / inputs)),
        _coarse(math.prod(geometry.weight) * problem.dtype.itemsize / moved),
        _coarse(taps / math.prod(geometry.stride)),
    ]


def _coarse(value: float) -> int:
    """Its logarithm, in half octaves."""
    fraction, exponent = math.frexp(value)
    return 2 * exponent + (fraction >= 0.7)


def evaluate(trees: Sequence[Any], row: Sequence[float]) -> float:
    """A tree is a leaf's value, or [feature, threshold, tree up to that, tree above it]."""
    total = 0.0
    for node in trees:
        while type(node) is list:
            node = node[2] if row[node[0]] <= node[1] else node[3]
        total += node
    return total


def without_engines(means: Mapping[str, float]) -> dict[str, float]:
    return {label: mean for label, mean in means.items() if "eng" not in label}


def _backend(name: str) -> str:
    return name.partition(":")[0]


def _predict(problem: Problem, policy: Policy, offers: Sequence[Offer]) -> list[float]:
    """The logarithm of each one's time over the best's, or infinity where none was learnt."""
    usual = policy.dtype in kernels.DTYPES and policy.accumulate == "float32"
    if isinstance(problem, MemoryProblem) or not usual:
        return [math.inf] * len(offers)
    model = _model()
    # An engine's number holds within a minor version of cuDNN.
    numbered = problem.on_gpu and versions.cudnn() // 100 == model["cudnn"] // 100
    means = model["means"] if numbered else model["means without engines"]
    names = [(offer.candidate.name, offer.candidate.layout) for offer in offers]
    rows = features(problem, policy.precision, names, means)
    return [
        evaluate(model["trees"], row) if labels(name, problem.direction)[0] in means else math.inf
        for (name, _), row in zip(names, rows, strict=True)
    ]


@functools.cache
def _model() -> dict[str, Any]:
    model = json.loads(FILE.read_bytes())
    return model | {"means without engines": without_engines(model["means"])}
