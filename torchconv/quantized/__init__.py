"""Inference in int8 and float8."""

import importlib
from typing import TYPE_CHECKING

from torchconv.quantized.functional import conv

if TYPE_CHECKING:
    from torchconv.model.quantization.convert import convert
    from torchconv.model.quantization.decisions import decisions
else:
    # These are built on `conv`, and load on first use.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"torchconv.model.quantization.{name}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = ["conv", "convert", "decisions"]
