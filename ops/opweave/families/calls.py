"""Calls a kernel from a lowering."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.graph.ir import Kernel, Runs, Value
from opweave.graph.types import Dim


def typed(dtype: Any, shape: Sequence[Dim | Value] | None) -> Value:
    """The type of a result. A size that is worked out at run time is free."""
    dims = None if shape is None else tuple(size if isinstance(size, int) and size >= 0 else None for size in shape)
    return Value(np.dtype(dtype), dims)


def call(
    function: Callable[..., Any],
    inputs: Sequence[Value | None],
    *results: Value,
    runs: Runs = "numpy",
    mixes_rows: bool = False,
    rows: str | None = None,
    **attributes: Any,
) -> list[Value]:
    """`function(*inputs, **attributes)`, whose results have the types of `results`."""
    builder = next(value for value in inputs if value).builder
    types = [Value(result.dtype, result.shape) for result in results]
    return builder.call(Kernel(function, runs=runs, mixes_rows=mixes_rows, rows=rows), inputs, attributes, types)
