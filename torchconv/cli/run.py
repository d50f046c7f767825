"""`torchconv run`."""

from __future__ import annotations

import sys
import types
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
    # Unlike runpy's, this module stays for the threads and exit handlers that outlast its body.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path = str(Path(script).absolute())
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except (Exception, KeyboardInterrupt) as error:
        # Click would take some of these for its own, and print no traceback.
        trace = error.__traceback__ and error.__traceback__.tb_next
        sys.excepthook(type(error), error.with_traceback(trace), trace)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)


def _enable_with_children(options: dict[str, Any]) -> None:
    """A process that multiprocessing spawns unpickles its parent's settings before anything."""

    class Inherited:
        def __reduce__(self) -> tuple[Any, ...]:
            return _enable_with_children, (options,)

    settings = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: settings(name) | {"torchconv": Inherited()}
    torchconv.enable(**options)
