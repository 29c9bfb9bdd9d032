"""Kernels for assertions: they pass their input on, or fail the request."""

import numpy as np

from opweave.graph.types import Array

_SHOWN_ELEMENTS = 8


def _text(array: Array) -> str:
    return " ".join(map(str, array.flat[:_SHOWN_ELEMENTS])) + " ..." * (array.size > _SHOWN_ELEMENTS)


def assert_true(condition: Array, *details: Array) -> Array:
    if not condition.all():
        raise ValueError(" ".join(["the assertion failed" + ":" * bool(details), *map(_text, details)]))
    return np.array(True)


def check_finite(x: Array, message: Array | None) -> Array:
    if not np.isfinite(x).all():
        found = f"its input holds {'NaN' if np.isnan(x).any() else 'infinity'}"
        raise ValueError(found if message is None else f"{found}: {_text(message)}")
    return x
