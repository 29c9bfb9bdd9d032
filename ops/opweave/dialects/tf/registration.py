"""Registers TensorFlow's ops. A node lists its types, counts and hints as attributes, which few lowerings need."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opweave.builder.registry import Dialect, Function, Runs

dialect = Dialect("tf")
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def _tolerant(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, taking and dropping the attributes that it does not name."""
    parameters = inspect.signature(function).parameters.values()
    inputs = [p.replace(kind=p.POSITIONAL_ONLY) if p.kind is p.POSITIONAL_OR_KEYWORD else p for p in parameters]
    named = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}

    def lowering(*values: Any, **attributes: Any) -> Any:
        return function(*values, **{name: value for name, value in attributes.items() if name in named})

    rest = inspect.Parameter("unread", inspect.Parameter.VAR_KEYWORD)
    vars(lowering)["__signature__"] = inspect.Signature([*inputs, rest])
    return lowering


def tf(*aliases: str, runs: Runs = "onnxruntime") -> Callable[[Function], Function]:
    """Register a lowering under its own name and these."""

    def register(function: Function) -> Function:
        table({" ".join([function.__name__, *aliases]): function}, runs)
        return function

    return register


def table(functions: Mapping[str, Callable[..., Any]], runs: Runs = "onnxruntime") -> None:
    """Each key is one or more names, with spaces between them."""
    for names, function in functions.items():
        for name in names.split():
            dialect.lowering(name=name, runs=runs)(_tolerant(function))
