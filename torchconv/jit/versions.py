"""The software that plans and kernels are made with."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import re
import sys
from pathlib import Path

import torch

from torchconv import _torch


def cudnn() -> int:
    """`torch.backends.cudnn.version()` raises if any GPU in the machine is too old for cuDNN."""
    return _torch.cudnn_version() if torch.backends.cudnn.is_available() else 0


def triton() -> str:
    """From the module, since its package goes by several names. A CPU is spared its import."""
    return getattr(sys.modules.get("triton"), "__version__", None) or _triton_on_disk()


@functools.cache
def _triton_on_disk() -> str:
    origin = getattr(importlib.util.find_spec("triton"), "origin", None)
    found = origin and re.search(rb"__version__ = .([^'\"]+)", Path(origin).read_bytes())
    return found[1].decode() if found else "absent"


@functools.cache
def source(*folders: str) -> str:
    """A digest of these folders of the package. A checkout changes without a new version."""
    paths = (path for name in folders for path in (Path(__file__).parents[1] / name).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(paths)))).hexdigest()[:12]
