"""Kernels over sequences that lie end to end, with no padding."""
