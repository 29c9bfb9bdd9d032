"""The one registry of source ops: lowerings and kernels, ours and users'."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeAlias, TypeVar, overload

import numpy as np
import numpy.typing as npt

from opweave.builder.binding import Site
from opweave.errors import Error, ModelError, one_line
from opweave.graph.ir import Kernel, Quantized, Returns, Runs, Value

Function = TypeVar("Function", bound=Callable[..., Any])
Around: TypeAlias = Callable[[Callable[[Sequence[Value | None]], Any], Sequence[Value | None], Site], Any]
"""Applies a dialect's conventions: `around(lower, inputs, site)` calls `lower(inputs)`, and may convert both ends."""

ENTRY_POINT_GROUP = "opweave.ops"
DIALECT_MODULES = {domain: f"opweave.dialects.{domain}" for domain in ("mir", "nd4j", "ovx", "paddle", "tf", "tflite")}


@dataclass(frozen=True)
class Lowering:
    """An op that is rewritten at load, as the ONNX ops and kernels that its function adds to the graph."""

    function: Callable[..., Any]
    quantized: Quantized = "real"
    runs: Runs = "onnxruntime"
    ignored: Container[str] = ()
    around: Around = lambda lower, inputs, _: lower(inputs)


SourceOp: TypeAlias = Lowering | Kernel
_OPS: dict[tuple[str, str], SourceOp] = {}


def like(argument: str, *, same_shape: bool = False) -> Returns:
    """A result with the dtype and rank of one of the kernel's inputs."""

    def result(arguments: Mapping[str, Any]) -> Value:
        model: Value = arguments[argument]
        return Value(model.dtype, model.shape if same_shape or model.shape is None else (None,) * model.rank)

    return result


def tensor(dtype: npt.DTypeLike, rank: int | None) -> Returns:
    """A result with a fixed dtype and rank."""
    return lambda _: Value(np.dtype(dtype), None if rank is None else (None,) * rank)


class Dialect:
    """The ops of one ONNX domain. An op is named after its function or `name`, and also by each of its `aliases`.

    `ignored` are attributes that any node may carry, although its op's function does not name them.
    """

    def __init__(self, domain: str, *, ignored: Container[str] = ()) -> None:
        self.domain, self._ignored = domain, ignored

    @overload
    def lowering(self, function: Function, /) -> Function: ...
    @overload
    def lowering(
        self,
        /,
        *,
        name: str = "",
        aliases: Sequence[str] = (),
        quantized: Quantized = "real",
        runs: Runs = "onnxruntime",
        around: Around = ...,
    ) -> Callable[[Function], Function]: ...
    def lowering(self, function: Any = None, /, *, name: str = "", aliases: Sequence[str] = (), **options: Any) -> Any:
        """Register a function that says an op in standard ONNX, or around a kernel if `runs` says so."""
        register = self._registrar(name, aliases, partial(Lowering, **options))
        return register(function) if function else register

    def lowerings(self, functions: Mapping[str, Callable[..., Any]], quantized: Quantized = "real") -> None:
        """Register a table of lowerings by name."""
        for name, function in functions.items():
            self.lowering(name=name, quantized=quantized)(function)

    def kernel(
        self,
        *,
        returns: Returns | Sequence[Returns],
        name: str = "",
        aliases: Sequence[str] = (),
        quantized: Quantized = "real",
        runs: Runs = "numpy",
        rows: str | None = None,
        mixes_rows: bool = False,
        pure: bool = True,
    ) -> Callable[[Function], Function]:
        """Register a function that computes an op on arrays.

        `rows` says how it keeps the rows of a batch apart, and `mixes_rows` that it does not. With neither, a model
        only batches if its config says so. An op that is not `pure` runs in every call, even if its inputs are
        constants or nothing reads its result.
        """
        return self._registrar(
            name, aliases, lambda function: Kernel(function, returns, quantized, runs, mixes_rows, pure, rows=rows)
        )

    def _registrar(
        self, name: str, aliases: Sequence[str], define: Callable[[Callable[..., Any]], SourceOp]
    ) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            definition = replace(define(function), ignored=self._ignored)
            for each in (name or function.__name__, *aliases):
                if known := _OPS.get((self.domain, each)):
                    raise Error(f"the op {self.domain}.{each} is already defined, in {known.function.__module__}")
                _OPS[self.domain, each] = definition
            return function

        return register


def find_op(domain: str, name: str) -> SourceOp | None:
    """Look an op up, importing only what could define it."""
    if domain in DIALECT_MODULES:
        import_module(DIALECT_MODULES[domain])
    if (domain, name) not in _OPS:
        _import_entry_points()
    return _OPS.get((domain, name))


def all_ops() -> dict[tuple[str, str], SourceOp]:
    for module in DIALECT_MODULES.values():
        import_module(module)
    _import_entry_points()
    return {key: _OPS[key] for key in sorted(_OPS, key=lambda key: (key[0], key[1].lower()))}


@cache
def _import_entry_points() -> None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise ModelError(f"the installed plugin '{entry.name}' cannot be imported: {one_line(error)}") from error
