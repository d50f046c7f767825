"""Where torchconv keeps things on disk, and how a file there is replaced."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from pathlib import Path

# The name of a file that `replace` is writing, or was writing when its process was killed.
DRAFT = r"\.[0-9a-f]{32}\.draft"
# Each byte of this file, which stays empty, is the lock of some kernels.
LOCK = ".lock"


def root() -> Path:
    if moved := os.environ.get("TORCHCONV_CACHE_DIR"):
        return Path(moved).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("torchconv", appauthor=False)


def kernels() -> Path:
    return root() / "kernels"


def native() -> Path:
    return root() / "native"


def replace(path: Path, content: bytes) -> None:
    """In one step, so that no reader sees half a file. One that is there keeps its mode."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        if draft.exists():
            draft.unlink()
