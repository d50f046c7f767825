"""The arguments that several commands share."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import torch

from torchconv import config
from torchconv.reports import shapes


class _Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except (ValueError, RuntimeError) as error:
            self.fail(str(error), param, ctx)


def _output(text: str) -> Path:
    """Checked now, and not after minutes of work."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise ValueError(f"{path} is a folder")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"{path.parent} is not a folder that you can write to")
    return path


def _padding(text: str) -> Any:
    return text if text in ("same", "valid") else shapes.parse_sizes(text)


SHAPE = _Parsed("shape", lambda text: shapes.parse_shape("shape", text))
SIZES = _Parsed("sizes", shapes.parse_sizes)
PADDING = _Parsed("sizes", _padding)
OUTPUT = _Parsed("file", _output)
DTYPE = _Parsed("dtype", shapes.parse_dtype)
_DEVICE = _Parsed("device", torch.device)

_OPTIONS = {
    "algorithm": "Pin an algorithm by name.",
    "search": "auto (the default), quick, heuristic or exhaustive.",
    "layout": "nchw or nhwc, for the tensors too. Otherwise they are NCHW and either may be used.",
    "precision": "What to multiply in: float32, tf32, float16 or bfloat16.",
    "accumulate": "What to add in: float32 or float16.",
    "tensor_cores": "true requires them, and false forbids them.",
    "workspace_limit": "A size such as 256MiB, or unlimited.",
    "deterministic": "true or false.",
    "transforms": "true allows FFT and Winograd where they are less precise, false nowhere.",
}


def _check(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    try:
        config.encode({str(parameter.name): value})
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return value


def options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds torchconv's options."""
    for name, text in reversed(_OPTIONS.items()):
        # A switch may be given bare, as --deterministic.
        switch: dict[str, Any] = {}
        if name in ("tensor_cores", "deterministic", "transforms"):
            switch = {"is_flag": False, "flag_value": "true"}
        flag = f"--{name.replace('_', '-')}"
        command = click.option(flag, callback=_check, help=text, **switch)(command)
    return command


def common(command: Callable[..., None]) -> Callable[..., None]:
    """Adds --dtype, --device and torchconv's options."""
    device = click.option(
        "--device",
        type=_DEVICE,
        default=lambda: "cuda" if torch.cuda.is_available() else "cpu",
        help="The GPU by default, if there is one.",
    )
    dtype = click.option("--dtype", type=DTYPE, default="float32", show_default=True)
    return dtype(device(options(command)))
