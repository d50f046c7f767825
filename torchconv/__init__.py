"""Convolutions for PyTorch with a choice of algorithm, layout and precision."""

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
    "options",
    "record",
    "set_options",
]
