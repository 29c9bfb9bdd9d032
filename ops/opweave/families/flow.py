"""If, While and tensor lists, as TensorFlow and SameDiff have them. A list is an ONNX sequence."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.builder import control
from opweave.builder.op import cast, op
from opweave.families import generators, shapes, sizes
from opweave.families.sizes import Size
from opweave.graph.ir import Container, Value

MOST_ITEMS = 1 << 20


def choose(condition: Value, *arguments: Value, then_branch: control.Body, else_branch: control.Body) -> list[Value]:
    return control.branch(_truth(condition), lambda: then_branch(*arguments), lambda: else_branch(*arguments))


def _truth(x: Value) -> Value:
    """TensorFlow's truth value: a scalar is true unless it is zero, and any other tensor unless it is empty."""
    return op.Greater(op.Size(x), 0) if x.shape and x.dtype != bool else cast(x, bool)


def repeat(first: Value, *others: Value, cond: control.Body, body: control.Body) -> list[Value]:
    """A while loop. Variables that the body leaves unchanged stay outside it, so their values and shapes stay known."""
    initial = [first, *others]
    with first.builder.body(initial) as trial:
        changes = [after is not before for before, after in zip(trial.inputs, body(*trial.inputs), strict=True)]

    def everything(changing: Sequence[Value]) -> list[Value]:
        given = iter(changing)
        return [next(given) if changed else value for value, changed in zip(initial, changes, strict=True)]

    def changing(values: Sequence[Value]) -> list[Value]:
        return [value for value, changed in zip(values, changes, strict=True) if changed]

    if not any(changes):
        raise ValueError("its body changes no variable")
    results = control.while_loop(
        first.builder,
        [_retyped(x, None) if x.container else x for x in changing(initial)],
        lambda *values: list(map(_truth, cond(*everything(values)))),
        lambda *values: changing(body(*everything(values))),
    )
    return everything(results)


def item_type(items: Value) -> Value:
    if items.container is None:
        raise TypeError(f"it is given {items} where it needs a list")
    return items.container.item


def _retyped(items: Value, shape: Any) -> Value:
    result = items.builder.alias(items)
    result.container = Container("sequence", Value(item_type(items).dtype, shape))
    return result


def _item_count(count: Size) -> Size:
    outside = sizes.less(sizes.smaller(count, MOST_ITEMS - count), 0)
    return sizes.checked(count, outside, f"a list holds 0 to {MOST_ITEMS} items")


def from_tensor(x: Value) -> Value:
    return _retyped(op.SplitToSequence(x, keepdims=0), x.shape and x.shape[1:])


def reserve(count: Size, item_shape: Value, dtype: Any) -> Value:
    """A list of zeros. Where the shape leaves a size or the rank free, they are empty until they are written."""
    lengths = op.Max(sizes.longs(item_shape), 0)
    shape = op.Concat(sizes.vector(item_shape, [_item_count(count)]), lengths, axis=0)
    return _retyped(from_tensor(generators.fill(shape, item_shape.builder.constant(np.zeros((), dtype)))), None)


def _position(index: Value) -> Value:
    index = sizes.reshape(cast(index, np.int64), [])
    return sizes.require(index, op.Less(index, 0), "an index is negative")


def read(items: Value, index: Value) -> Value:
    return op.SequenceAt(items, _position(index))


def write(items: Value, index: Value, item: Value, grow: bool) -> Value:
    at, item = _position(index), cast(item, item_type(items).dtype)
    if grow:
        missing = op.Max(sizes.scalar(at, _item_count(at + 1)) - op.SequenceLength(items), 0)
        zeros = generators.zeros_like(item)
        (items,) = control.loop(
            item.builder, missing, None, [items], lambda _, going, shorter: [going, op.SequenceInsert(shorter, zeros)]
        )
    return _retyped(op.SequenceInsert(op.SequenceErase(items, at), item, at), None)


def stack(items: Value) -> Value:
    return op.ConcatFromSequence(items, axis=0, new_axis=1)


def gather(items: Value, indices: Value) -> Value:
    def turn(step: Value, going: Value) -> list[Value]:
        return [going, read(items, op.Gather(sizes.longs(indices), step))]

    return control.loop(indices.builder, op.Size(indices), None, [], turn)[0]


def scatter(items: Value, indices: Value, rows: Value, grow: bool) -> Value:
    """Write rows into a tensor list at these indices. Every item is assumed to have the shape of the rows."""

    def turn(step: Value, going: Value, before: Value) -> list[Value]:
        return [going, write(before, op.Gather(sizes.longs(indices), step), op.Gather(rows, step), grow)]

    (items,) = control.loop(rows.builder, op.Size(indices), None, [_retyped(items, None)], turn)
    return _retyped(items, rows.shape and rows.shape[1:])


def split(x: Value, lengths: Value) -> Value:
    return op.SplitToSequence(shapes.at_least_1d(x), sizes.longs(lengths))
