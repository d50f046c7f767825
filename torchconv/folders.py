"""Where torchconv keeps things on disk. Nothing here creates a folder."""

from __future__ import annotations

import os
from pathlib import Path


def root() -> Path:
    if moved := os.environ.get("TORCHCONV_CACHE_DIR"):
        return Path(moved).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("torchconv", appauthor=False)


def kernels() -> Path:
    return root() / "kernels"
