"""How the native path is compiled. setup.py runs this file too, so it imports none of ours."""

from __future__ import annotations

import hashlib
import os
import shlex
import sysconfig
from pathlib import Path

import torch

_HERE = Path(__file__).parent


def name() -> str:
    """Of the binary for this source, this torch and this Python. No other is ever loaded."""
    sources = sorted(path for path in _HERE.iterdir() if path.suffix in (".cpp", ".h"))
    software = f"{torch.__version__} {torch.version.git_version}"
    digest = hashlib.sha256(b"".join([software.encode(), *map(Path.read_bytes, sources)]))
    return f"_native_{digest.hexdigest()[:16]}{sysconfig.get_config_var('EXT_SUFFIX')}"


def command(binary: Path) -> list[str]:
    """It needs no CUDA headers. The libraries that it names are loaded once torch is."""
    root = Path(torch.__file__).parent
    headers = (root / "include", root / "include/torch/csrc/api/include")
    standard = 17 if torch.__version__.startswith("2.11.") else 20
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *(f"-std=c++{standard}", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in (*headers, sysconfig.get_path("include"))),
        *(str(_HERE / "module.cpp"), "-o", str(binary)),
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]
