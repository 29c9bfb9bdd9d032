"""Kernels for object detection."""
