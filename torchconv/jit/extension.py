"""Loads the compiled extension, and says how to get it when that fails."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

import torch

from torchconv.jit import steps, versions
from torchconv.problem import Inputs, Operand, Outputs, Routine

_REBUILD = (
    "Install a C++ compiler and a CUDA build of torch, then install torchconv again from its "
    "checkout: pip install --no-deps --force-reinstall --no-cache-dir ."
)


@functools.cache
def load() -> Any:
    """The module `torchconv._C`, bound to the cuDNN that torch uses."""
    if not torch.backends.cudnn.is_available():
        raise RuntimeError(f"torch {torch.__version__} comes without cuDNN. {_REBUILD}")
    try:
        module = importlib.import_module("torchconv._C")
    except ImportError as error:
        raise RuntimeError(
            f"CUDA tensors need torchconv's compiled extension, which did not load ({error}). "
            + _REBUILD
        ) from error
    wanted = versions.cudnn()
    try:
        found = module.cudnn_version()
    except module.LibraryError as error:
        raise RuntimeError(
            f"torchconv needs a torch that loads cuDNN 9 dynamically, as pip's does: {error}"
        ) from error
    if found != wanted:
        raise RuntimeError(
            f"torch uses cuDNN {wanted}, but this process has also loaded cuDNN {found}. "
            "Take the other cuDNN out of LD_LIBRARY_PATH and LD_PRELOAD."
        )
    module.use_cublas(int(str(torch.version.cuda).partition(".")[0]))
    return module


def cudnn_folders() -> list[str]:
    """Where the parts of cuDNN in this process came from. Only Linux says."""
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    paths = (Path(line.split(maxsplit=5)[-1]) for line in lines)
    return sorted({str(path.parent) for path in paths if path.name.startswith("libcudnn")})


def routine(plan: Any, device: torch.device) -> Routine:
    """One of the extension's plans as a `Routine`, which allocates its workspace in each call."""
    workspace = Operand((plan.workspace_bytes,), (1,), torch.uint8)
    run, allocates = steps.step(*plan.step(device.index)), plan.workspace_bytes > 0

    def positional(inputs: Inputs, outputs: Outputs) -> None:
        # Freed on return. The allocator hands it out again only in this stream's order.
        scratch = workspace.empty(device) if allocates else None
        scales = inputs.scale, inputs.residual_scale, inputs.out_scale
        # The order of `Buffers` in csrc/buffers.h.
        run(*inputs.factors, inputs.bias, inputs.residual, outputs.result, scratch, *scales)

    return positional
