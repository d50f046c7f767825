"""`torchconv run`."""

from __future__ import annotations

import runpy
import sys
from collections.abc import Sequence
from multiprocessing import spawn
from pathlib import Path
from typing import Any

import click

import torchconv
from torchconv.cli import parameters


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
@parameters.options
def run(script: str, arguments: Sequence[str], **options: Any) -> None:
    """Run a Python program with every convolution routed to torchconv.

    Options go before SCRIPT. Whatever follows it is the program's own.
    """
    _enable_with_children(options)
    sys.argv[:] = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    runpy.run_path(script, run_name="__main__")


def _enable_with_children(options: dict[str, Any]) -> None:
    """A process that multiprocessing spawns unpickles its parent's settings before anything."""

    class Inherited:
        def __reduce__(self) -> tuple[Any, ...]:
            return _enable_with_children, (options,)

    settings = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: settings(name) | {"torchconv": Inherited()}
    torchconv.enable(**options)
