"""Registers TensorFlow's ops. A node lists its types, counts and hints as attributes, which few lowerings need."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opweave.builder.binding import ANY_ATTRIBUTE
from opweave.builder.registry import Dialect, Function
from opweave.graph.ir import Runs

dialect = Dialect("tf", ignored=ANY_ATTRIBUTE)
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def tf(*aliases: str, runs: Runs = "onnxruntime") -> Callable[[Function], Function]:
    """Register a lowering under its own name and these."""
    return dialect.lowering(aliases=aliases, runs=runs)


def table(functions: Mapping[str, Callable[..., Any]], runs: Runs = "onnxruntime") -> None:
    """Each key is one or more names, with spaces between them."""
    for names, function in functions.items():
        name, *aliases = names.split()
        dialect.lowering(name=name, aliases=aliases, runs=runs)(function)
