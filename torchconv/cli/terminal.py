"""What commands show besides their results: progress, and errors without a traceback."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """The library names the cause of whatever bad input it refuses."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        raise click.ClickException(str(error)) from error


class _ProgressHandler(logging.Handler):
    """Shows the latest message. A record's `progress` is (steps done, steps in all)."""

    def __init__(self, display: Progress) -> None:
        super().__init__(logging.INFO)
        self._display, self._task = display, display.add_task("starting", total=None)

    def emit(self, record: logging.LogRecord) -> None:
        done, total = getattr(record, "progress", (0, None))
        self._display.tasks[0].total = total  # `update` takes None to mean no change.
        self._display.update(self._task, description=record.getMessage(), completed=done)


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Follows the library's log on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield
        return
    display = Progress(
        SpinnerColumn(),
        TimeElapsedColumn(),
        BarColumn(20),
        TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)),
        expand=True,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        # Each refresh takes the interpreter from the thread that is timing.
        refresh_per_second=4,
    )
    logger, handler = logging.getLogger("torchconv"), _ProgressHandler(display)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    try:
        with display:
            yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
