"""Waits for tuned choices, and moves them between processes and machines."""

from __future__ import annotations

import os

from torchconv import tuning
from torchconv.runtime import sites
from torchconv.tuning import files, store


def finish_tuning() -> None:
    """Waits until every convolution that has run so far has its final plan.

    Call it after a first step, before you time a model or capture it in a CUDA graph. On a terminal
    it shows a progress bar. It warns if there is too little free memory to finish.
    """
    tuning.finish()


def save_tuning(path: str | os.PathLike[str]) -> None:
    """Writes, as JSON, the choices that this process has timed, found in the cache or loaded.

    It first finishes tuning. The file is replaced in one step, so it is never left half written.
    """
    tuning.finish()
    files.write(path, store.everything())


def load_tuning(path: str | os.PathLike[str]) -> None:
    """Uses a tuning file's choices from now on, in place of searching.

    Entries for another GPU or cuDNN are kept for `save_tuning`, and not used. Raises ValueError,
    and loads nothing, if the file is damaged, from a newer format or over 64 MiB.
    """
    store.load(files.read(path))
    tuning.reconsider()
    sites.clear()
