"""How quantities are written."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= 0.9995 * scale:
            return f"{_figures(microseconds / scale)} {unit}"
    return f"{_figures(microseconds)} us"


def size(count: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if count >> shift:
            return f"{_figures(count / (1 << shift))} {unit}"
    return f"{count} B" if count else "0"


def _figures(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def shape(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def dtype(value: torch.dtype) -> str:
    return str(value).removeprefix("torch.")


def device(value: torch.device) -> str:
    return torch.cuda.get_device_name(value) if value.type == "cuda" else "CPU"


def version(cudnn: int) -> str:
    """From the number that cuDNN 9 gives, such as 91900."""
    return f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}"
