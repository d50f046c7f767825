"""Random problems, each fixed by a seed and a number.

Compiling takes far longer than running, so draws come in blocks. A block's first draw is a layer,
and may compile what it needs. Three in four of the others are that layer at another size, and so
reuse its kernels. The rest are unrelated, and run what needs no compiling.
"""

import math
import random
from dataclasses import dataclass, replace

import torch

from torchconv.problem import DIRECTIONS, LAYOUTS, Activation, Geometry

BLOCK = 64
KINDS = ("depthwise", "thin_input", "grouped", "dense", "thin_output", "patches")
ODD_STORAGE = ("sliced", "misaligned", "expanded", "reversed")
ACTIVATIONS = (
    *[Activation()] * 3,
    *[Activation("relu")] * 3,
    Activation("leaky_relu", 0.25),
    *map(Activation, ("relu6", "gelu", "gelu_tanh", "silu", "hardswish")),
)
_MOST_FLOPS = 1e8


@dataclass(frozen=True)
class Draw:
    seed: int
    number: int
    geometry: Geometry
    direction: str
    dtype: torch.dtype
    storage: tuple  # of both factors and the residual: a layout, or one of ODD_STORAGE
    result_layout: str
    bias: bool
    residual: bool
    activation: Activation
    transposed: bool
    options: dict
    large: bool  # whether the threshold for splitting is lowered to its size

    @property
    def leads(self):
        return self.number % BLOCK == 0


def draw(seed, number):
    rng = random.Random(f"{seed} {number}")
    block, place = divmod(number, BLOCK)
    if place and number % 4 != 1:
        leader = draw(seed, block * BLOCK)
        return replace(leader, number=number, geometry=_resized(rng, leader.geometry))

    kind = rng.choice(KINDS) if place else KINDS[block % len(KINDS)]
    direction = rng.choice(DIRECTIONS) if place else DIRECTIONS[block // len(KINDS) % 3]
    dtypes = [torch.float16, torch.float16, torch.bfloat16, torch.float32, torch.float32]
    dtype = rng.choice([*dtypes, torch.float64] if place else dtypes)
    layout = rng.choice(LAYOUTS)
    storage = [layout if rng.random() < 0.8 else rng.choice(LAYOUTS + ODD_STORAGE) for _ in "123"]
    options = _options(rng, dtype) if place or rng.random() < 0.3 else {}
    transposed = direction == "grad_input" and rng.random() < 0.5
    epilogue = (direction == "forward" or transposed) and rng.random() < 0.6
    large = rng.random() < 0.12
    if number % 8 == 5:
        options["transforms"] = True  # Otherwise these filters are too short to be offered an FFT.
    if large:
        options.setdefault("workspace_limit", "unlimited")
    return Draw(
        seed,
        number,
        _geometry(rng, kind),
        direction,
        dtype,
        tuple(storage),
        options.get("layout", layout),
        epilogue and rng.random() < 0.8,
        epilogue and rng.random() < 0.4,
        rng.choice(ACTIVATIONS) if epilogue else Activation(),
        transposed,
        options,
        large,
    )


def _options(rng, dtype):
    choices = {
        "layout": LAYOUTS,
        "deterministic": [True],
        "tensor_cores": [True, False],
        "workspace_limit": [0, 1 << 17, 1 << 30],
    }
    if dtype == torch.float32:
        choices["precision"] = ["float32", "float32", "float16", "bfloat16"]
    if dtype == torch.float16:
        choices["accumulate"] = ["float16"]
    odds = {"precision": 0.5, "layout": 0.25}
    return {k: rng.choice(v) for k, v in choices.items() if rng.random() < odds.get(k, 0.12)}


def _geometry(rng, kind):
    while True:
        rank = rng.choice([1, 2, 2, 2, 3])
        groups, inputs, outputs = _channels(rng, kind)
        sizes = [1, 2, 3, 3, 3, 3, 4, 5, 7] if rank < 3 else [1, 2, 3, 3]
        if kind == "depthwise" and rank < 3:
            sizes = [2, 3, 3, 4, 5, 7, 7, 9, 13, 31 if rank == 1 else 15]

        def per_axis(values, rank=rank):
            same = rng.random() < 0.7
            return (rng.choice(values),) * rank if same else tuple(rng.choices(values, k=rank))

        taps, stride = per_axis(sizes), per_axis([1, 1, 1, 1, 2, 2, 3])
        dilation = per_axis([1] * 8 + [2, 3])
        same = tuple(d * (k - 1) // 2 for k, d in zip(taps, dilation, strict=True))
        padding = same if rng.random() < 0.6 else per_axis([0, 0, 1, 2, 5])
        if rng.random() < 0.25:
            # The commonest layers have kernels of their own.
            taps, stride, padding, dilation = ((n,) * rank for n in (3, 1, 1, 1))
            outputs = inputs if groups > 1 else outputs
        if kind == "patches":
            taps = stride = per_axis([1, 1, 2, 4, 8] if rank < 3 else [1, 2])
            padding, dilation = (0,) * rank, (1,) * rank
        longest = (300, 36, 10)[rank - 1]
        spatial = [rng.randint(1, longest) for _ in range(rank)]
        if rng.random() < 0.5:
            spatial[-1] += -spatial[-1] % 8
        input = (rng.randint(1, 5), groups * inputs, *spatial)
        weight = (groups * outputs, inputs, *taps)
        geometry = Geometry(input, weight, stride, padding, dilation, groups)
        if _is_fit(geometry):
            return geometry


def _channels(rng, kind):
    """Groups, and the inputs and outputs of one."""
    few, many = rng.choice([1, 1, 2, 3, 3, 4, 6, 8]), rng.choice([9, 16, 24, 32, 64, 64, 96])
    if kind == "depthwise":
        return rng.choice([2, 3, 8, 12, 16, 17, 32, 40]), 1, rng.choice([1] * 7 + [2])
    if kind == "grouped":
        sides = [2, 3, 4, 4, 8, 8, 16, 24]
        return rng.choice([2, 3, 4, 8, 8, 16]), rng.choice(sides), rng.choice(sides)
    if kind == "thin_output":
        return 1, many, few
    if kind == "thin_input" or (kind == "patches" and rng.random() < 0.4):
        return 1, few, many
    return 1, *rng.choices([8, 16, 16, 17, 24, 32, 32, 35, 64, 64, 136], k=2)


def _resized(rng, geometry):
    """The last axis keeps its remainder, by which kernels choose their vectors."""
    while True:
        _, channels, *outer, last = geometry.input
        outer = [max(size + rng.randint(-6, 6), 1) for size in outer]
        last += 16 * geometry.stride[-1] * rng.randint(-1, 2)
        resized = replace(geometry, input=(rng.randint(1, 5), channels, *outer, last))
        if _is_fit(resized):
            return resized


def _is_fit(geometry):
    nonempty = min(*geometry.input, *geometry.output) > 0
    return nonempty and geometry.flops <= _MOST_FLOPS and math.prod(geometry.input) <= 1 << 19
