"""Reads and writes tuning files. docs/tuning.md gives the format."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from torchconv.jit import folders
from torchconv.problem import LAYOUTS
from torchconv.tuning.entries import Entry

__all__ = ["Entry", "NewerFormatError", "read", "write"]

VERSION = 1
MOST_BYTES = 64 * 2**20


class NewerFormatError(ValueError):
    """The file may be whole, but this release can't tell what it means."""


def _is_problem(value: Any) -> bool:
    sizes = value.get("input") if isinstance(value, dict) else None
    return isinstance(sizes, list) and all(type(n) is int and 0 < n < 2**63 for n in sizes)


# What each field of an entry must be. The rest of a problem is only ever compared.
_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "device": ("a string", lambda value: isinstance(value, str)),
    "cudnn": ("an integer or null", lambda value: value is None or type(value) is int),
    "problem": ("an object with a list of positive sizes as its 'input'", _is_problem),
    "options": ("an object", lambda value: isinstance(value, dict)),
    "algorithm": ("a name", lambda value: isinstance(value, str) and value != ""),
    "layout": ("'nchw' or 'nhwc'", lambda value: value in LAYOUTS),
    "search": ("'quick' or 'exhaustive'", lambda value: value in ("quick", "exhaustive")),
    "software": ("a string", lambda value: isinstance(value, str)),
}


def read(path: str | os.PathLike[str]) -> list[Entry]:
    """Raises ValueError, which names the cause, unless the whole file is good."""
    with Path(path).expanduser().open("rb") as file:
        content = file.read(MOST_BYTES + 1)
    if len(content) > MOST_BYTES:
        raise ValueError(f"{path} is over {MOST_BYTES >> 20} MiB, the limit for a tuning file")
    try:
        # Given bytes, json finds the encoding and drops a byte order mark.
        return _entries(json.loads(content))
    except NewerFormatError as error:
        raise NewerFormatError(f"{path} {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is no tuning file: {error}") from None


def _entries(document: Any) -> list[Entry]:
    version = document.get("version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError(f"its 'version' must be a positive integer, and is {version!r:.40}")
    if version > VERSION:
        raise NewerFormatError(
            f"has format version {version}, and this torchconv reads up to {VERSION}. "
            "Upgrade torchconv."
        )
    if not isinstance(document.get("entries"), list):
        raise ValueError("it has no list of 'entries'")
    return [_entry(number, found) for number, found in enumerate(document["entries"], 1)]


def _entry(number: int, found: Any) -> Entry:
    for name, (wanted, accepts) in _FIELDS.items():
        if not isinstance(found, dict) or name not in found:
            raise ValueError(f"entry {number} has no {name!r}")
        if not accepts(found[name]):
            raise ValueError(f"entry {number}'s {name!r} must be {wanted}: {found[name]!r:.80}")
    predicted: dict[str, Any] = {"search": "auto"} if found.get("predicted") is True else {}
    entry = Entry(**{name: found[name] for name in _FIELDS} | predicted)
    hash(entry.key)  # Nesting too deep to compare shows here, and not in a later convolution.
    return entry


def _fields(entry: Entry) -> dict[str, Any]:
    fields = {name: getattr(entry, name) for name in _FIELDS}
    # Earlier releases know only two searches, and pass over a field that they don't know.
    return fields | ({"search": "quick", "predicted": True} if entry.search == "auto" else {})


def write(path: str | os.PathLike[str], entries: Iterable[Entry]) -> None:
    """Replaces the file in one step. Of entries with one key, the last is kept."""
    unique = {entry.key: entry for entry in entries}.values()
    lines = (json.dumps(_fields(entry)) for entry in unique)
    listing = ",".join(f"\n  {line}" for line in lines)
    content = f'{{"version": {VERSION}, "entries": [{listing}\n]}}\n'.encode()
    if len(content) > MOST_BYTES:
        raise ValueError(
            f"{path} would be over {MOST_BYTES >> 20} MiB, the limit for a tuning file"
        )

    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a regular file, so a tuning file can't take its place")
    try:
        folders.replace(target, content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
