"""Kernels that are generated for a chain of elementwise operations."""
