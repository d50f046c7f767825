"""Compiles, keeps and loads code, and describes the GPU and the software that it is for."""

import os


def interpreted() -> bool:
    """Whether Triton runs kernels on the CPU, which is how they are tested without a GPU."""
    return os.environ.get("TRITON_INTERPRET") == "1"
