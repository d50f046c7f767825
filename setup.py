"""Builds torchconv._C. That takes a C++17 compiler and headers from pip, but no GPU or toolkit.

If it can, it also builds the native path, which serves only the torch that it was built with.
"""

import os
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from torch.utils.cpp_extension import CUDA_HOME, BuildExtension, CppExtension, include_paths

NATIVE = Path("torchconv/runtime/native")
HEADERS = ("cudnn.h", "cublasLt.h", "cuda.h", "cuda_runtime_api.h", "crt/host_defines.h")


def header_folders() -> list[Path]:
    """Where headers may lie: NVIDIA's pip packages first, then a toolkit or the system."""
    folders = [path for root in sys.path for path in sorted(Path(root).glob("nvidia/*/include"))]
    roots = (os.environ.get("CUDNN_HOME"), CUDA_HOME, sys.prefix, "/usr/local/cuda", "/usr")
    return [*folders, *(Path(root, "include") for root in roots if root)]


def extensions() -> list[Extension]:
    folders = header_folders()
    found = {name: next((f for f in folders if (f / name).exists()), None) for name in HEADERS}
    if missing := [name for name, folder in found.items() if folder is None]:
        warnings.warn(
            f"{', '.join(missing)} not found, so torchconv is built for the CPU only. For a GPU, "
            "install nvidia-cudnn-cu13, nvidia-cublas, nvidia-cuda-runtime and nvidia-cuda-crt "
            "and build again.",
            stacklevel=1,
        )
        return []

    # cuDNN has deprecated its classic API. Without it, only those algorithms are refused.
    headers = (path.read_text(errors="ignore") for path in found["cudnn.h"].glob("cudnn*.h"))
    classic = any("cudnnConvolutionForward(" in header for header in headers)
    sources = [path for path in Path("csrc").rglob("*.cpp") if classic or path.stem != "classic"]

    # Unless it is told a standard, torch asks for the one that its own headers need.
    flags = ["-std=c++17", "-O2", "-g0", "-Wno-deprecated-declarations", "-fvisibility=hidden"]
    extension = CppExtension(
        "torchconv._C",
        sources=sorted(path.as_posix() for path in sources),
        define_macros=[("TORCHCONV_CLASSIC", None)] if classic else [],
        depends=sorted(path.as_posix() for path in (*Path("csrc").rglob("*.h"), NATIVE / "step.h")),
        extra_compile_args=["/std:c++17", "/O2"] if os.name == "nt" else flags,
    )
    # Nothing of the build's torch may reach the binary, which has to load under any other.
    extension.include_dirs = [
        str(Path("csrc").resolve()),
        str(NATIVE.resolve()),  # for step.h
        pybind11.get_include(),
        *dict.fromkeys(str(folder) for folder in found.values()),
        # For ATen/dlpack.h alone, which declares a versioned C interface.
        include_paths()[0],
    ]
    extension.library_dirs = []
    extension.libraries = [] if os.name == "nt" else ["dl"]
    return [extension]


class Build(BuildExtension):
    def run(self) -> None:
        recipe = runpy.run_path(str(NATIVE / "recipe.py"))
        binary = Path("." if self.inplace else self.build_lib, "torchconv", recipe["name"]())
        super().run()
        if sys.platform != "linux" or binary.exists():
            return
        try:
            subprocess.run(recipe["command"](binary), check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            warnings.warn(f"the native path was not built: {error}", stacklevel=1)


setup(ext_modules=extensions(), cmdclass={"build_ext": Build})
