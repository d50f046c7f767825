"""Kernels for convolutions in which every channel has one filter of its own."""
