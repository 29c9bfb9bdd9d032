"""Stops a run from another thread."""

import threading

import onnxruntime as ort

from opweave.errors import InputError


class _Current(threading.local):
    options: ort.RunOptions | None = None


current = _Current()
"""What this thread's runs hand to onnxruntime, which looks at it before each node."""


class Cancellation:
    """Runs inside its `with` block fail soon after any thread calls `cancel`."""

    def __init__(self) -> None:
        self._options = ort.RunOptions()

    def cancel(self) -> None:
        self._options.terminate = True

    def __enter__(self) -> None:
        current.options = self._options

    def __exit__(self, *_: object) -> None:
        current.options = None


def check() -> None:
    """Raise if this thread's run was cancelled. A loop that runs outside onnxruntime calls this on each turn."""
    if current.options and current.options.terminate:
        raise InputError("the run was cancelled")
