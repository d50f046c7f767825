"""Adds entries to a tuning file that other commands may be adding to."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from torchconv.tuning import files


def add(path: Path, entries: Sequence[files.Entry]) -> list[files.Entry]:
    """Returns all that the file then holds."""
    path = path.resolve()
    with FileLock(path.with_name(f".{path.name}.lock")):
        files.write(path, [*(files.read(path) if path.exists() else []), *entries])
        return files.read(path)
