"""Convolutions for PyTorch with a choice of algorithm, layout and precision."""

import importlib
from typing import TYPE_CHECKING

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"torchconv needs torch 2.11 or later, and this is {torch.__version__}")

from torchconv.config import options, set_options
from torchconv.errors import UnsupportedError
from torchconv.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from torchconv.model.convert import convert
from torchconv.nn import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from torchconv.recording import record
from torchconv.saving import load_tuning, save_tuning

if TYPE_CHECKING:
    from torchconv.reports.explain import explain
    from torchconv.reports.profile import profile
else:

    def __getattr__(name: str) -> object:
        """Reports load on first use, which keeps `import torchconv` light."""
        if name not in ("explain", "profile"):
            raise AttributeError(f"module 'torchconv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"torchconv.reports.{name}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "UnsupportedError",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "explain",
    "load_tuning",
    "options",
    "profile",
    "record",
    "save_tuning",
    "set_options",
]
