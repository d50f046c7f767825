"""Convolutions for PyTorch with a choice of algorithm, layout and precision."""

import importlib
from typing import TYPE_CHECKING

import torch

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 11):
    raise ImportError(f"torchconv needs torch 2.11 or later, and this is {torch.__version__}")

from torchconv.config import options, set_options
from torchconv.errors import UnsupportedError
from torchconv.frontend.everywhere import disable, enable
from torchconv.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from torchconv.model import registration as _registration
from torchconv.model.convert import convert
from torchconv.nn import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from torchconv.runtime.recording import record
from torchconv.runtime.saving import finish_tuning, load_tuning, save_tuning

_registration.register()

# These load on first use, which keeps `import torchconv` light.
_LAZY = {
    "explain": "reports.explain",
    "fuse": "model.fusion.fuse",
    "profile": "reports.profile",
    "revert": "model.revert",
}

if TYPE_CHECKING:
    from torchconv import quantized
    from torchconv.model.fusion.fuse import fuse
    from torchconv.model.revert import revert
    from torchconv.reports.explain import explain
    from torchconv.reports.profile import profile
else:

    def __getattr__(name: str) -> object:
        if name == "quantized":
            return importlib.import_module("torchconv.quantized")
        if name not in _LAZY:
            raise AttributeError(f"module 'torchconv' has no attribute {name!r}")
        return getattr(importlib.import_module(f"torchconv.{_LAZY[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"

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
    "disable",
    "enable",
    "explain",
    "finish_tuning",
    "fuse",
    "load_tuning",
    "options",
    "profile",
    "quantized",
    "record",
    "revert",
    "save_tuning",
    "set_options",
]
