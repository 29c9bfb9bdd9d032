"""Ops that pick or set cells by index."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.paddle.schema import Values, dtype_of, listed, operator
from opweave.families import indexing, shapes, sizes
from opweave.families.calls import call, typed
from opweave.families.sizes import extent, extents
from opweave.graph.ir import Value
from opweave.kernels.indexing import segments


@operator(shares="Ids")
def lookup_table_v2(W: Value, Ids: Value, *, padding_idx: int = -1) -> Value:
    if padding_idx == -1:
        return indexing.gather(W, Ids, 0)
    padding = op.Equal(Ids, padding_idx)
    return op.Where(op.Unsqueeze(padding, [-1]), 0, indexing.gather(W, op.Where(padding, 0, Ids), 0))


@operator(shares="Ids")
def lookup_table(W: Value, Ids: Value, *, padding_idx: int = -1) -> Value:
    return lookup_table_v2(W, op.Squeeze(Ids, [-1]), padding_idx=padding_idx)


@operator()
def gather(X: Value, Index: Value, Axis: Value | None = None, *, axis: int = 0, saved_by: int = 0) -> Value:
    """Since Paddle 3, a negative index counts from the end."""
    index = op.Squeeze(Index, [1]) if Index.rank == 2 else Index

    def along(x: Value, axis: int) -> Values:
        return [op.Gather(x, index, axis=axis) if saved_by >= 3000000 else indexing.gather(x, index, axis)]

    return shapes.for_axis(X, listed([axis], Axis)[0], along)[0]


@operator()
def index_select(X: Value, Index: Value, *, dim: int = 0) -> Value:
    return op.Gather(X, Index, axis=dim)


@operator()
def gather_nd(X: Value, Index: Value) -> Value:
    return op.GatherND(X, cast(Index, np.int64))


@operator()
def index_sample(X: Value, Index: Value) -> Value:
    return op.GatherElements(X, Index, axis=1)


@operator(gives="Result")
def take_along_axis(Input: Value, Index: Value, *, Axis: int) -> Value:
    return op.GatherElements(Input, Index, axis=Axis)


_REDUCTIONS = {
    "assign": "none",
    "add": "add",
    "mean": "add",
    "mul": "mul",
    "multiply": "mul",
    "amax": "max",
    "amin": "min",
}


@operator(gives="Result")
def put_along_axis(
    Input: Value, Index: Value, Value: Value, *, Axis: int, Reduce: str = "assign", Include_self: bool = True
) -> Value:
    """Without `Include_self`, a cell that is written to combines only its updates."""
    if Reduce not in _REDUCTIONS:
        raise ValueError(f"its reduction is {Reduce!r}, not one of {', '.join(_REDUCTIONS)}")
    reduction, shape = _REDUCTIONS[Reduce], op.Shape(Index)
    updates = op.Slice(cast(Value, Input.dtype), [0] * Index.rank, shape)
    put = partial(op.ScatterElements, axis=Axis)
    start = Input
    if reduction == "add" and not Include_self:
        start = put(Input, Index, op.Expand(np.zeros((), Input.dtype), shape))
    elif reduction == "mul" and not Include_self:
        start = put(Input, Index, op.Expand(np.ones((), Input.dtype), shape))
    elif not Include_self:
        start = put(Input, Index, updates)
    y = put(start, Index, updates, reduction=reduction)
    if Reduce != "mean":
        return y
    counted = op.Expand(np.array(Include_self, Input.dtype), op.Shape(Input))
    return y / op.Max(put(counted, Index, op.Expand(np.ones((), Input.dtype), shape), reduction="add"), 1)


@operator(gives="out")
def index_put(x: Value, indices: Values, value: Value, *, accumulate: bool = False) -> Value:
    """`x[indices] = value`, or `+=`. The indices broadcast against each other, and a mask stands for its true cells."""
    coordinates: list[Value] = []
    for index in indices:
        is_mask = index.dtype == bool
        coordinates += shapes.unstack(op.NonZero(index), index.rank, 0) if is_mask else [cast(index, np.int64)]
    shape = op.Shape(reduce(op.Add, coordinates))
    stacked = op.Concat(*(op.Unsqueeze(op.Expand(each, shape), [-1]) for each in coordinates), axis=-1)
    return _assigned(x, op.GatherND(_cell_numbers(x), stacked), value, "add" if accumulate else "none")


def _cell_numbers(x: Value) -> Value:
    return sizes.reshape(sizes.count_to(x, sizes.product(extents(x))), extents(x))


def _assigned(x: Value, places: Value, value: Value, reduction: str = "none") -> Value:
    """`x` with `value` broadcast into the cells of these numbers."""
    updates = op.Reshape(op.Expand(cast(value, x.dtype), op.Shape(places)), [-1])
    flat = op.ScatterElements(op.Reshape(x, [-1]), op.Reshape(places, [-1]), updates, reduction=reduction)
    return sizes.reshape(flat, extents(x))


@operator()
def repeat_interleave(X: Value, RepeatsTensor: Value | None = None, *, Repeats: int = 1, dim: int = 0) -> Value:
    axis, shape = X.axis(dim), extents(X)
    if RepeatsTensor:
        result = typed(X.dtype, [*shape[:axis], None, *shape[axis + 1 :]])
        return call(segments.repeat, [X, RepeatsTensor], result, rows="n -> n" if axis else None, axis=axis)[0]
    copies = sizes.bounded([*shape[: axis + 1], Repeats, *shape[axis + 1 :]])
    shape[axis] *= Repeats
    return sizes.reshape(sizes.expand(op.Unsqueeze(X, [axis + 1]), copies), shape)


@operator()
def scatter(X: Value, Ids: Value, Updates: Value, *, overwrite: bool = True) -> Value:
    """Without `overwrite`, a row becomes the sum of its updates."""
    rows = sizes.expand(op.Reshape(Ids, [-1, *[1] * (X.rank - 1)]), extents(Updates))
    if overwrite:
        return op.ScatterElements(X, rows, Updates)
    cleared = op.ScatterElements(X, rows, op.Expand(np.zeros((), X.dtype), op.Shape(Updates)))
    return op.ScatterElements(cleared, rows, Updates, reduction="add")


@operator()
def scatter_nd_add(X: Value, Index: Value, Updates: Value) -> Value:
    return X + indexing.scatter_nd(Index, Updates, extents(X), 0, "add")


@operator()
def where_index(Condition: Value) -> Value:
    return op.Transpose(op.NonZero(Condition), perm=[1, 0])


@operator(gives="Y")
def masked_select(X: Value, Mask: Value) -> Value:
    return op.Compress(op.Reshape(X, [-1]), op.Reshape(op.Expand(Mask, op.Shape(X)), [-1]), axis=0)


@operator(shares="X")
def one_hot_v2(X: Value, depth_tensor: Value | None = None, *, depth: int = -1, dtype: int = 5) -> Value:
    on, off = (X.builder.constant(np.array(n, dtype_of(dtype))) for n in (1, 0))
    return indexing.one_hot(X, listed([depth], depth_tensor)[0], on, off, -1)


@operator()
def tril_triu(X: Value, *, diagonal: int = 0, lower: bool = True) -> Value:
    return op.Trilu(X, np.int64(diagonal), upper=int(not lower))


@operator()
def set_value(
    Input: Value,
    ValueTensor: Value | None = None,
    StartsTensorList: Values = (),
    EndsTensorList: Values = (),
    StepsTensorList: Values = (),
    *,
    axes: Sequence[int],
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    steps: Sequence[int] = (),
    decrease_axes: Sequence[int] = (),
    shape: Sequence[int] = (),
    **attributes: Any,
) -> Value:
    """`Input[ranges] = value`."""
    if ValueTensor is None:
        values = next(listed for name, listed in attributes.items() if name.endswith("values") and listed)
        ValueTensor = Input.builder.constant(np.array(values).reshape(shape))
    bounds = listed(starts, StartsTensorList), listed(ends, EndsTensorList), listed(steps, StepsTensorList)
    ranges = {
        axis: (start, extent(Input, axis) if axis in decrease_axes and start == -1 else end, step)
        for axis, start, end, step in zip(axes, *bounds, strict=True)
    }
    places = shapes.slice_axes(_cell_numbers(Input), ranges)
    return _assigned(Input, op.Squeeze(places, list(decrease_axes)) if decrease_axes else places, ValueTensor)
