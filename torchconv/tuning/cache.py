"""The automatic cache: a folder for each layer, and in it a tuning file for each choice.

No file is ever edited, so processes share the cache without locks and none can undo another's work.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path

from torchconv.jit import folders
from torchconv.tuning import files
from torchconv.tuning.entries import Entry, Question, software

_logger = logging.getLogger("torchconv")


def directory() -> Path:
    return folders.root()


def enabled() -> bool:
    return os.environ.get("TORCHCONV_CACHE", "").strip().lower() not in ("0", "false", "no", "off")


def entries() -> list[Entry]:
    return _read(_choices(), "*/*.json")


def for_layer(question: Question, exact: bool) -> list[Entry]:
    """Oldest first. Choices that other software made are left out, as it had other kernels."""
    pattern = f"{_digest(question.key) if exact else '*'}.json"
    try:
        found = _read(_folder(question, software()), pattern) if enabled() else []
    except RuntimeError:  # There is no home folder.
        return []
    return [entry for entry in found if entry.layer == question.layer]


def add(entries: Iterable[Entry]) -> None:
    for entry in entries:
        folder = _folder(entry, entry.software)
        folder.mkdir(parents=True, exist_ok=True)
        files.write(folder / f"{_digest(entry.key)}.json", [entry])


def offer(entry: Entry) -> None:
    """Adds an entry if the cache is on and can be written."""
    try:
        add([entry] if enabled() else [])
    except (OSError, RuntimeError) as error:
        _logger.info("a choice was not cached: %s", error)


def clear() -> None:
    """Removes only what torchconv wrote, since the folder may be one of the user's own."""
    for folder in (_choices(), folders.kernels(), folders.native()):
        for path in folder.glob("*"):
            if _is_ours(path):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            folder.rmdir()


def _is_ours(path: Path) -> bool:
    if re.fullmatch(r"tmp\w{8}", path.name) and path.is_dir():
        # Release 0.1 wrote a kernel in such a folder, which stayed if the process was killed.
        return all(map(_is_ours, path.iterdir()))
    names = ("[0-9a-f]{20}", "[0-9a-f]{32}", r"_native_[0-9a-f]{16}\..+", folders.DRAFT)
    return path.name == folders.LOCK or bool(re.fullmatch("|".join(names), path.name))


def _choices() -> Path:
    return directory() / "choices"


def _folder(question: Question, made_with: str) -> Path:
    return _choices() / _digest((made_with, question.layer))


def _digest(key: object) -> str:
    return hashlib.sha256(repr(key).encode()).hexdigest()[:20]


def _read(folder: Path, pattern: str) -> list[Entry]:
    try:
        paths = sorted(folder.glob(pattern), key=lambda path: (path.stat().st_mtime_ns, path))
    except OSError as error:
        _logger.info("the cache was not read: %s", error)
        return []
    found = []
    for path in paths:
        try:
            found += files.read(path)
        except (OSError, files.NewerFormatError) as error:
            _logger.info("a cached choice was not read: %s", error)
        except ValueError as error:
            warnings.warn(f"{error}. {_set_aside(path)}", RuntimeWarning, stacklevel=2)
    return found


def _set_aside(path: Path) -> str:
    try:
        return f"It was set aside as {path.replace(path.with_suffix('.damaged')).name}."
    except OSError:
        return "It is ignored."
