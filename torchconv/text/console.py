"""Renders tables with `rich`, for a terminal, plain text or a notebook."""

from __future__ import annotations

import io
import shutil
from typing import Any

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.table import Column, Table


def _console(file: Any = None, width: int | None = None, **settings: Any) -> Console:
    width = width or shutil.get_terminal_size((100, 24)).columns
    settings |= {"markup": False, "emoji": False, "highlight": False, "force_jupyter": False}
    return Console(file=file, width=width, **settings)


def show(renderable: RenderableType) -> None:
    _console().print(renderable, crop=False)


def as_text(renderable: RenderableType, width: int | None) -> str:
    file = io.StringIO()
    _console(file, width, color_system=None).print(renderable, crop=False)
    return "\n".join(line.rstrip() for line in file.getvalue().splitlines())


def as_html(renderable: RenderableType) -> str:
    recorder = _console(io.StringIO(), 120, record=True)
    recorder.print(renderable, crop=False)
    page = '<pre style="white-space: pre; overflow-x: auto">{code}</pre>'
    return recorder.export_html(inline_styles=True, code_format=page)


class _UnfoldedTable(Table):
    """As wide as it needs to be, since a folded name could not be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return super().__rich_console__(console, options.update_width(10_000))


def table(*headers: str) -> Table:
    """A header that starts with ">" is aligned to the right."""
    columns = [
        Column(header.removeprefix(">"), justify="right" if header.startswith(">") else "left")
        for header in headers
    ]
    return _UnfoldedTable(*columns, box=None, pad_edge=False)
