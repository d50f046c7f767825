"""What commands show besides their results: progress, and errors without a traceback."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator

import click

from torchconv.text import progress as bars


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """The library names the cause of whatever bad input it refuses."""
    try:
        yield
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        raise click.ClickException(str(error)) from error


class _ProgressHandler(logging.Handler):
    """Shows the latest message. A record's `progress` is (steps done, steps in all)."""

    def __init__(self, update: bars.Update) -> None:
        super().__init__(logging.INFO)
        self._update = update

    def emit(self, record: logging.LogRecord) -> None:
        self._update(record.getMessage(), *getattr(record, "progress", (0, None)))


@contextlib.contextmanager
def progress() -> Iterator[None]:
    """Follows the library's log on standard error, if that is a terminal."""
    with bars.bar() as update, contextlib.ExitStack() as undo:
        if update:
            logger, handler = logging.getLogger("torchconv"), _ProgressHandler(update)
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.addHandler(handler)
            logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        yield
