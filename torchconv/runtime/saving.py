"""Moves tuned choices between processes and machines."""

from __future__ import annotations

import os

from torchconv import tuning
from torchconv.runtime import sites
from torchconv.tuning import files, store


def save_tuning(path: str | os.PathLike[str]) -> None:
    """Writes, as JSON, the choices that this process has timed, found in the cache or loaded.

    The file is replaced in one step, so it is never left half written.
    """
    files.write(path, store.everything())


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Uses a tuning file's choices from now on, in place of searching.

    Entries for another GPU or cuDNN are kept for `save_tuning`, and not used. Raises ValueError,
    and loads nothing, if the file is damaged, from a newer format or over 64 MiB.
    """
    store.load(files.read(path))
    tuning.reconsider()
    sites.clear()
