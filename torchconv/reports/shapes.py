"""Reads shapes and dtypes as people write them."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence

import torch

from torchconv.problem import Shape
from torchconv.spelling import canonical


def parse_sizes(text: str) -> Shape:
    """From "8x3x224x224", "8,3,224,224" or "(8, 3, 224, 224)"."""
    parts = re.split(r"\s*[x\N{MULTIPLICATION SIGN},]\s*", text.lower().strip("()[], "))
    if not all(re.fullmatch(r"[0-9]+", part) for part in parts):
        raise ValueError(f"{text!r} is not whole numbers joined by 'x' or commas, as in 8x3x32x32")
    return tuple(map(int, parts))


def parse_shape(name: str, given: str | Sequence[int]) -> Shape:
    try:
        shape = parse_sizes(given) if isinstance(given, str) else tuple(map(operator.index, given))
    except TypeError:
        raise TypeError(f"{name}={given!r} must be a Tensor or a shape") from None
    if not shape or min(shape) < 1:
        raise ValueError(f"{name}={given!r} must be a shape whose sizes are at least 1")
    return shape


def parse_dtype(given: str | torch.dtype) -> torch.dtype:
    word = str(given).strip().lower().removeprefix("torch.")
    if word in ("float64", "double", "fp64", "f64"):
        return torch.float64
    if word == "int8":
        return torch.int8
    if word in ("float8_e4m3fn", "float8", "fp8"):
        return torch.float8_e4m3fn
    try:
        return getattr(torch, canonical({"precision": word})["precision"])
    except (ValueError, AttributeError):
        valid = "'float64', 'float32', 'float16', 'bfloat16', 'int8', 'float8_e4m3fn'"
        raise ValueError(f"dtype={given!r} is not valid. Use one of {valid}.") from None
