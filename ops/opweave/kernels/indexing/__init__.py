"""Kernels that scatter, group, look up and hash."""
