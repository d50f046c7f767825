"""Kernels that move data: casts, changes of layout, boxes and patches."""
