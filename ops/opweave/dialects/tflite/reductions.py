"""TFLite's reductions."""

import operator
from collections.abc import Callable

from opweave.builder.binding import Site
from opweave.builder.op import cast, op
from opweave.dialects.tflite.options import tflite
from opweave.families import arithmetic, sizes
from opweave.graph.ir import Value

_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "SUM": arithmetic.exact_sum,
    "REDUCE_PROD": arithmetic.exact_product,
    "REDUCE_MAX": op.ReduceMax,
    "REDUCE_MIN": op.ReduceMin,
    "REDUCE_ANY": op.ReduceMax,
    "REDUCE_ALL": op.ReduceMin,
}
_WINDOW_FUNCTIONS: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": operator.add,
    "MUL": operator.mul,
    "MINIMUM": op.Min,
    "MAXIMUM": op.Max,
    "ALL": op.And,
    "ANY": op.Or,
}


def _reducing(reduction: Callable[..., Value]) -> Callable[..., Value]:
    def lowering(x: Value, axes: Value, *, keep_dims: bool) -> Value:
        return arithmetic.reduce(reduction, x, axes, keep_dims)

    return lowering


def _finding(best: Callable[..., Value]) -> Callable[..., Value]:
    def lowering(x: Value, axis: Value, *, site: Site) -> Value:
        return cast(arithmetic.index_of(best, x, sizes.single(axis)), site.result.dtype)

    return lowering


tflite.lowerings({name: _reducing(reduction) for name, reduction in _REDUCTIONS.items()})
tflite.lowerings({"ARG_MAX": _finding(op.ArgMax), "ARG_MIN": _finding(op.ArgMin)}, quantized="stored")


@tflite.lowering
def MEAN(x: Value, axes: Value, *, keep_dims: bool) -> Value:
    return arithmetic.mean(x, axes, keep_dims)


@tflite.lowering
def CUMSUM(x: Value, axis: Value, *, exclusive: bool, reverse: bool) -> Value:
    return op.CumSum(x, sizes.reshape(axis, []), exclusive=exclusive, reverse=reverse)


@tflite.lowering
def REDUCE_WINDOW(
    x: Value, initial: Value, window: Value, strides: Value, dilations: Value, *, reduce_function: str
) -> Value:
    size, steps, gaps = (sizes.known(sizes.entries(value)) for value in (window, strides, dilations))
    if size is None or steps is None or gaps is None or reduce_function not in _WINDOW_FUNCTIONS:
        raise ValueError("it needs a function, and a window, strides and dilations that are constant")
    combine = _WINDOW_FUNCTIONS[reduce_function]
    return arithmetic.reduce_windows(combine, x, sizes.reshape(initial, []), size, steps, gaps)
