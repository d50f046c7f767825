"""A progress bar on standard error, if that is a terminal."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

# Takes a description, the steps that are done, and the steps in all if that is known.
Update = Callable[[str, int, int | None], None]

_shown = threading.Lock()


@contextlib.contextmanager
def bar() -> Iterator[Update | None]:
    """Yields None where there is no terminal, or another bar is on it."""
    if not (sys.stderr and sys.stderr.isatty() and _shown.acquire(blocking=False)):
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
    from rich.table import Column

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
    task = display.add_task("starting", total=None)

    def update(description: str, done: int, total: int | None) -> None:
        display.tasks[0].total = total  # `update` takes None to mean no change.
        display.update(task, description=description, completed=done)

    try:
        with display:
            yield update
    finally:
        _shown.release()
