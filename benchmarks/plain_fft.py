"""A convolution as one would write it with `torch.fft`: two transforms, a product and a third."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks import timing
from torchconv.problem import Geometry, Shape


def lengths(geometry: Geometry) -> list[Shape]:
    """The exact ones, the next powers of two, and the next fast ones."""
    exact = tuple(n + k - 1 for n, k in zip(geometry.input[2:], geometry.filter, strict=True))
    powers = tuple(1 << (n - 1).bit_length() for n in exact)
    return [*dict.fromkeys((exact, powers, tuple(map(_next_fast, exact))))]


def _next_fast(length: int) -> int:
    """Even, and with only the factors that cuFFT has kernels for."""
    length += length % 2
    while 210 ** length.bit_length() % length:
        length += 2
    return length


def convolve(x: Tensor, response: Tensor, geometry: Geometry, sizes: Shape) -> Tensor:
    """`response` is the weight, reversed. It takes no stride and no dilation."""
    signal, spectrum = (torch.fft.rfftn(tensor.float(), sizes) for tensor in (x, response))
    if geometry.weight[:2] == (geometry.groups, 1):
        product = signal * spectrum.squeeze(1)
    else:
        product = torch.einsum("nc...,kc...->nk...", signal, spectrum)
    whole = torch.fft.irfftn(product, sizes)
    axes = zip(geometry.filter, geometry.padding, geometry.output[2:], strict=True)
    return whole[(..., *(slice(k - 1 - p, k - 1 - p + n) for k, p, n in axes))].to(x.dtype)


def call(geometry: Geometry, sizes: Shape, mode: str, tensors: Sequence[Tensor]) -> timing.Call:
    """Such code keeps its filter reversed, so reversing is not timed."""
    x, w, _, grad = (tensor.detach() for tensor in tensors)
    response = _reversed(w)
    if mode == "forward":
        return partial(convolve, x, response, geometry, sizes)
    y = convolve(x.requires_grad_(), response.requires_grad_(), geometry, sizes)
    return partial(torch.autograd.grad, y, (x, response), grad, retain_graph=True)


def as_torchs(results: Any) -> Any:
    """What a call returned, with the weight's gradient in PyTorch's order."""
    return (results[0], _reversed(results[1])) if isinstance(results, tuple) else results


def _reversed(filter: Tensor) -> Tensor:
    return filter.flip([*range(2, filter.dim())])
