"""Kernels of norm layers."""
