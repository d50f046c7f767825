"""Times generated kernels beside the PyTorch operations that they replace, in both layouts.

The bytes are those that have to move: each tensor once, and a normalised one twice.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import torchconv
from benchmarks import host, report, timing
from torchconv.chain import Chain, evaluate
from torchconv.frontend import memory_calls
from torchconv.problem import Layout, Operand, Shape

HALF, BFLOAT = torch.float16, torch.bfloat16


class Case(NamedTuple):
    chain: Chain
    eager: Callable[..., Tensor]
    tensors: list[tuple[Shape, Layout]]

    @property
    def operands(self) -> list[Operand]:
        return [Operand.packed(*tensor, self.chain.dtype) for tensor in self.tensors]


def snake(channels: int, length: int, layout: Layout = "nhwc") -> Case:
    ops = ("add", 1, 1e-9), ("reciprocal", 2), ("mul", 1, 0), ("sin", 4), ("pow", 5, 2.0)
    return Case(
        Chain(2, (*ops, ("mul", 3, 6), ("add", 0, 7)), (8,), HALF),
        lambda x, alpha: x + (alpha + 1e-9).reciprocal() * torch.sin(alpha * x) ** 2,
        [((1, channels, length), layout), ((1, channels, 1), "nchw")],
    )


def causal_norm(channels: int, *sides: int, padding: int = 0) -> Case:
    """Of a video VAE, after two cached frames."""
    scale, padded = channels**0.5, ((0, 0), *[(padding, padding)] * 2)

    def eager(x: Tensor, gamma: Tensor, cache: Tensor) -> Tensor:
        whole = torch.cat([cache, F.silu(F.normalize(x, dim=1) * scale * gamma)], 2)
        return F.pad(whole, [padding] * 4) if padding else whole

    norm = ("mul", 0, 0), ("channel_sum", 3), ("sqrt", 4), ("maximum", 5, 1e-12), ("div", 0, 6)
    ops = (*norm, ("mul", 7, scale), ("mul", 8, 1), ("silu", 9))
    x, gamma, cache = (1, channels, 4, *sides), (channels, 1, 1, 1), (1, channels, 2, *sides)
    chain = Chain(3, ops, (2, 10), BFLOAT, 2, padded)
    return Case(chain, eager, [(x, "nhwc"), (gamma, "nchw"), (cache, "nchw")])


def residual_norm(*shape: int) -> Case:
    ops = ("group_norm", 0, 0.0, 1e-5), ("channels", 1), ("channels", 2), ("mul", 4, 5)
    return Case(
        Chain(4, (*ops, ("add", 7, 6), ("add", 8, 3), ("leaky_relu", 9, 0.01)), (10,), HALF),
        lambda x, w, b, skip: F.leaky_relu_(F.instance_norm(x, weight=w, bias=b).add_(skip)),
        [(shape, "nhwc"), (shape[1:2], "nchw"), (shape[1:2], "nchw"), (shape, "nhwc")],
    )


def concatenation(*shape: int) -> Case:
    return Case(Chain(2, (), (0, 1), HALF), lambda *two: torch.cat(two, 1), [(shape, "nhwc")] * 2)


def padded_elu(*shape: int) -> Case:
    chain = Chain(1, (("elu", 0, 1.0),), (1,), HALF, 1, ((6, 0),), "reflect")
    return Case(chain, lambda x: F.pad(F.elu(x), (6, 0), "reflect"), [(shape, "nhwc")])


CASES = {
    "Snake": snake(96, 440_000),
    "Snake, wide": snake(768, 55_040),
    "Snake, widest": snake(1536, 6_881),
    "Snake, channels first": snake(192, 220_000, "nchw"),
    "Norm over 96 channels, SiLU, cached frames": causal_norm(96, 480, 832),
    "The same, padded": causal_norm(96, 480, 832, padding=1),
    "The same over 192": causal_norm(192, 240, 416),
    "The same over 384": causal_norm(384, 120, 208),
    "Instance norm, residual, leaky ReLU": residual_norm(2, 32, 128, 128, 128),
    "Concatenation": concatenation(2, 32, 128, 128, 128),
    "ELU, reflection": padded_elu(8, 32, 240_000),
}


def _line(name: str, case: Case) -> tuple[str, ...]:
    device, chain = torch.device("cuda", 0), case.chain
    # They take turns, so that none sits in L2.
    count = min(2**27 // case.operands[0].nbytes + 1, 16)
    sets = [[t.empty(device).normal_(0.5) for t in case.operands] for _ in range(count)]
    ours = [partial(memory_calls.chain, chain, tensors, "") for tensors in sets]
    ours[0]()
    torchconv.finish_tuning()
    with torchconv.record(everything=True) as calls:
        result = ours[0]()
    assert result is not None and calls[0].backend == "memory", f"{name} ran on {calls}"
    host.check(result, evaluate(chain, sets[0]), 0.005)
    times = [
        timing.gpu_us([partial(case.eager, *map(lay_out, tensors)) for tensors in sets])
        for lay_out in (Tensor.contiguous, Tensor.detach)
    ]
    times.append(timing.gpu_us(ours))
    normalised = [sets[0][op[1]] for op in chain.ops if op[0] == "group_norm"]
    moved = sum(tensor.nbytes for tensor in (*sets[0], *normalised, result))
    shape = "x".join(map(str, case.operands[0].shape))
    return name, shape, *map(report.cell, times), f"{moved / times[-1] / 1e6:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chains", description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the benchmark needs an NVIDIA GPU, and torch sees none")
    lines = [_line(name, case) for name, case in CASES.items()]
    header = "16 bits, GPU µs", "Input", "PyTorch, NCHW", "channels-last", "Ours", "Our TB/s"
    print(torch.cuda.get_device_name(), report.table(header, lines), sep="\n\n")


if __name__ == "__main__":
    main()
