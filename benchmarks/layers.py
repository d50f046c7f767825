"""Lists the convolutions of published models in layers.json, and draws passes of them to measure.

Running it needs torchvision, timm, transformers, diffusers and MONAI, and no GPU. The models that
the predictor is judged on are left out, as is the main suite, with every layer that they share.
"""

from __future__ import annotations

import itertools
import json
import math
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import published, workloads
from torchconv.problem import (
    DIRECTIONS,
    LAYOUTS,
    Activation,
    Direction,
    Geometry,
    Layout,
    Operand,
    Problem,
)

_FILE = Path(__file__).with_name("layers.json")
_MOST_ELEMENTS, _MOST_FLOPS = 2**26, 3e11  # Larger layers only repeat the same tiles for longer.


class Layer(NamedTuple):
    model: str
    geometry: Geometry  # of a transposed convolution: its output is this one's input
    transposed: bool

    @property
    def identity(self) -> tuple[Any, ...]:
        """What it keeps at any batch and size."""
        return self.geometry.weight, self.geometry.stride, self.geometry.dilation, self.transposed


class Case(NamedTuple):
    """A pass of a layer, as plain data."""

    model: str
    geometry: Geometry
    transposed: bool
    direction: Direction
    layout: Layout
    dtype: str
    epilogue: str = ""  # "bias", "relu" with a bias, or "residual" with both

    def problem(self, device: torch.device) -> Problem:
        dtype = getattr(torch, self.dtype)
        bare = Problem.packed(self.direction, self.geometry, device, self.layout, dtype)
        if dtype == torch.int8:
            scale = Operand.packed((1,), "nchw", torch.float32)
            return replace(bare, scale=scale, out_scale=scale)
        bias = Operand.packed(bare.result.shape[1:2], "nchw", dtype)
        return replace(
            bare,
            transposed=self.transposed,
            bias=bias if self.epilogue else None,
            residual=bare.result if self.epilogue == "residual" else None,
            activation=Activation("relu" if self.epilogue in ("relu", "residual") else "none"),
        )


def to_json(value: Layer | Case) -> list[Any]:
    return [value.model, astuple(value.geometry), *value[2:]]


def from_json(kind: Any, fields: list[Any]) -> Any:
    model, geometry, *rest = fields
    return kind(model, _geometry(*geometry), *rest)


def _geometry(*fields: Any) -> Geometry:
    shapes: Any = [*map(tuple, fields[:-1]), fields[-1]]
    return Geometry(*shapes)


def read() -> list[Layer]:
    return [from_json(Layer, fields) for fields in json.loads(_FILE.read_text())]


def draw(count: int, seed: int = 0) -> Iterator[Case]:
    """Each kind of layer gets a share by the root of its number, so that rare ones are learnt."""
    kinds, chance = defaultdict(list), random.Random(seed)
    for layer in read():
        kinds[_kind(layer.geometry)].append(layer)
    groups = list(kinds.values())
    for group in chance.choices(groups, [math.sqrt(len(group)) for group in groups], k=count):
        layer = chance.choice(group)
        geometry, first = layer.geometry, "grad_input" if layer.transposed else "forward"
        most = max(math.prod(geometry.input), math.prod(geometry.output))
        room = min(_MOST_ELEMENTS / most, _MOST_FLOPS / geometry.flops)
        factor = chance.choice([n for n in (1, 4, 16, 32, 64, 128) if n <= max(room, 1)][-4:])
        if chance.random() > 0.12:  # The rest serve one sample.
            geometry = replace(geometry, input=(factor * geometry.input[0], *geometry.input[1:]))
        direction: Any = chance.choice([first, *DIRECTIONS])
        yield Case(
            layer.model,
            geometry,
            layer.transposed,
            direction,
            chance.choice(LAYOUTS),
            chance.choices(["bfloat16", "float16", "float32"], [6, 1, 2])[0],
            chance.choice(["", "bias", "bias", "relu", "residual"]) if direction == first else "",
        )


def of_suites() -> Iterator[Case]:
    """Every workload's three passes in both layouts, and its forward pass in int8."""
    for one in workloads.load().values():
        case = partial(Case, one.name, one.geometry, one.transposed)
        for direction, layout in itertools.product(DIRECTIONS, LAYOUTS):
            yield case(direction, layout, str(one.dtype).removeprefix("torch."))
        if one.geometry.groups == 1 and one.suite == "main":
            yield case("forward", "nhwc", "int8")


def _kind(geometry: Geometry) -> tuple[Any, ...]:
    outputs, inputs = geometry.weight[:2]
    taps = math.prod(geometry.filter)
    return (
        geometry.rank,
        geometry.groups > 1,
        inputs == 1 if geometry.groups > 1 else min(inputs, outputs) <= 16,
        geometry.groups == 1 and bool(inputs % 8 or outputs % 8),
        sum(taps > most for most in (1, 9, 49)),
        max(geometry.stride) > 1,
        max(geometry.dilation) > 1,
    )


class _Listener(TorchDispatchMode):
    def __init__(self, model: str) -> None:
        super().__init__()
        self.model = model
        self.layers: list[Layer] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if op is torch.ops.aten.convolution.default:
            input, weight, _, *steps, transposed, _, groups = args
            rank = weight.dim() - 2
            shapes = (result if transposed else input).shape, weight.shape
            steps = [step * (rank // len(step)) for step in steps]
            self.layers.append(Layer(self.model, _geometry(*shapes, *steps, groups), transposed))
        return result


@torch.no_grad()
def layers_of(name: str, model: published.Model) -> list[Layer]:
    device = "cpu" if name.startswith("encodec") else "meta"  # Its padding reads a tensor.
    call = getattr(model.build().eval().to(device), model.method)
    with _Listener(name) as listener, torch.device(device):
        call(torch.empty(1, *model.input[1:]))
    return listener.layers


def main() -> None:
    judged = [layer for item in published.JUDGED.items() for layer in layers_of(*item)]
    found = [layer for item in published.fitted().items() for layer in layers_of(*item)]
    for one in workloads.load().values():
        (judged if one.suite == "main" else found).append(
            Layer(one.name, one.geometry, one.transposed)
        )
    unseen = {layer.identity for layer in judged}
    kept = {layer[1:]: layer for layer in found if layer.identity not in unseen}.values()
    lines = (json.dumps(to_json(layer), separators=(",", ":")) for layer in kept)
    _FILE.write_text("[\n" + ",\n".join(lines) + "\n]\n")
    print(f"{len(kept)} layers of {len({layer.model for layer in kept})} models")


if __name__ == "__main__":
    main()
