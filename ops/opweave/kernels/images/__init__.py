"""Kernels for colours and camera frames."""
