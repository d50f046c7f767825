"""Counts the Python that a call runs."""

import contextlib
import sys
from pathlib import Path

import torch

import torchconv

_PACKAGE = str(Path(torchconv.__file__).parent)


@contextlib.contextmanager
def ours():
    """Yields a list that gains the name of each of the package's functions that is entered."""
    names = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(_PACKAGE):
            names.append(frame.f_code.co_name)

    # A GPU's backward would run on a thread that the profiler doesn't see.
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            yield names
        finally:
            sys.setprofile(None)


def when_warm(call):
    """The result of its third call, and the functions of ours that that one entered."""
    for _ in range(3):
        with ours() as names:
            result = call()
    return result, names
