"""Ops that make a tensor from sizes and numbers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import cast, op
from opweave.dialects.paddle.schema import Values, dtype_of, listed, operator
from opweave.families import sizes
from opweave.families.sizes import Size
from opweave.graph.ir import Kernel, Value
from opweave.graph.types import Array, DType
from opweave.kernels.limits import allowed_shape
from opweave.kernels.sequential.lod import SEQUENCE_COUNT_AT


def scalar(x: Value) -> Value:
    return op.Squeeze(op.Reshape(x, [1]), [0])


def _number(value: Any, text: str, dtype: DType) -> Array:
    """The text is exact, where the float has lost the low digits of an int64."""
    if text:
        value = {"True": 1, "False": 0}.get(text, int(text) if text.lstrip("-").isdigit() else None)
        value = float(text) if value is None else value
    return np.array(value).astype(dtype)


def _filled(filler: Value, shape: Sequence[Size]) -> Value:
    return sizes.expand(filler, shape) if shape else filler


@operator()
def fill_constant(
    ValueTensor: Value | None = None,
    ShapeTensor: Value | None = None,
    ShapeTensorList: Values = (),
    *,
    shape: Sequence[int] = (),
    value: Any = 0,
    str_value: str = "",
    dtype: int = 5,
    site: Site,
) -> Value:
    filler = scalar(ValueTensor) if ValueTensor else site.builder.constant(_number(value, str_value, dtype_of(dtype)))
    return _filled(cast(filler, dtype_of(dtype)), sizes.bounded(listed(shape, ShapeTensor, ShapeTensorList)))


@operator()
def fill_constant_batch_size_like(
    Input: Value,
    Input_lod: Value | None = None,
    *,
    shape: Sequence[int],
    value: float = 0,
    str_value: str = "",
    dtype: int = 5,
    input_dim_idx: int = 0,
    output_dim_idx: int = 0,
) -> Value:
    """The batch of a tensor with an LoD is its number of sequences."""
    result: list[Size] = list(shape)
    result[output_dim_idx] = batch = sizes.extent(Input, input_dim_idx)
    if Input_lod and input_dim_idx == 0:
        counts = op.Concat(Input_lod, sizes.vector(Input, [batch]), axis=0)
        result[output_dim_idx] = op.Gather(counts, np.int64(SEQUENCE_COUNT_AT))
    return _filled(Input.builder.constant(_number(value, str_value, dtype_of(dtype))), result)


@operator("fill_any_like", "fill_zeros_like", shares="X")
def fill_any_like(X: Value, ValueTensor: Value | None = None, *, value: Any = 0, dtype: int = -1) -> Value:
    filler = scalar(ValueTensor) if ValueTensor else X.builder.constant(np.array(value))
    return _filled(cast(filler, X.dtype if dtype < 0 else dtype_of(dtype)), sizes.extents(X))


@operator()
def assign_value(*, shape: Sequence[int], dtype: int, **attributes: Any) -> Array:
    values: Any = next((listed for name, listed in attributes.items() if name.endswith("values") and listed), [])
    return np.array(values, dtype_of(dtype)).reshape(shape)


@operator("range")
def range_(Start: Value, End: Value, Step: Value, *, dtype: int = -1) -> Value:
    start, end, step = (scalar(x if dtype < 0 else cast(x, dtype_of(dtype))) for x in (Start, End, Step))
    step = sizes.require(step, op.Equal(step, 0), "its step is 0")
    count = op.Max(op.Ceil((cast(end, np.float64) - cast(start, np.float64)) / cast(step, np.float64)), 0)
    return op.Range(start, end, sizes.within_limit(step, count))


@operator()
def linspace(Start: Value, Stop: Value, Num: Value, *, dtype: int = 5) -> Value:
    start, stop = (cast(cast(scalar(x), dtype_of(dtype)), np.float64) for x in (Start, Stop))
    (count,) = sizes.bounded([sizes.single(Num)])
    step = (stop - start) / cast(sizes.scalar(Num, sizes.larger(count - 1, 1)), np.float64)
    return cast(start + cast(sizes.count_to(Num, count), np.float64) * step, dtype_of(dtype))


@operator()
def eye(*, num_rows: int, num_columns: int = -1, dtype: int = 5) -> Array:
    rows, columns = allowed_shape([num_rows, num_rows if num_columns < 0 else num_columns])
    return np.eye(rows, columns, dtype=dtype_of(dtype))


def _uniform(
    shape: Array, *, low: float, high: float, seed: int, dtype: DType, diagonal: tuple[int, int, float]
) -> Array:
    allowed_shape(shape.tolist())
    allowed_shape([diagonal[0]])
    numbers = np.random.default_rng(seed % 2**32 or None).uniform(low, high, shape).astype(dtype)
    count, step, value = diagonal
    numbers.flat[np.arange(count) * (step + 1)] = value
    return numbers


@operator(runs="numpy")
def uniform_random(
    ShapeTensor: Value | None = None,
    ShapeTensorList: Values = (),
    *,
    shape: Sequence[int] = (),
    min: float = -1,
    max: float = 1,
    seed: int = 0,
    dtype: int = 5,
    diag_num: int = 0,
    diag_step: int = 0,
    diag_val: float = 1,
    site: Site,
) -> Values:
    """The numbers are NumPy's, not Paddle's. A seed other than 0 gives the same ones in every run."""
    size = listed(shape, ShapeTensor, ShapeTensorList)
    result = Value(dtype_of(dtype), tuple(n if isinstance(n, int) else None for n in size))
    options = {
        "low": min,
        "high": max,
        "seed": seed,
        "dtype": result.dtype,
        "diagonal": (diag_num, diag_step, diag_val),
    }
    kernel = Kernel(_uniform, mixes_rows=True, pure=False)
    return site.builder.call(kernel, [sizes.vector(site.builder.constant(0), size)], options, [result])
