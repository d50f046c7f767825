"""Kernels for convolutions between a thin tensor, of a few channels, and a wide one."""
