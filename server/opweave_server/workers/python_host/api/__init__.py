"""The two modules of Triton's Python backend, under the names that models import.

This folder is on a model's `sys.path`, so the processes that a model spawns can import them too.
"""
