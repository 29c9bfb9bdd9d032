"""Models that are a `model.py`, as Triton's Python backend has them."""
