"""Inference in int8 and float8."""

from torchconv.quantized.functional import conv

__all__ = ["conv"]
