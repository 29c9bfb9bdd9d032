"""Kernels on tensors of strings. An element is `str` or `bytes`, and text stands for its UTF-8 bytes."""
