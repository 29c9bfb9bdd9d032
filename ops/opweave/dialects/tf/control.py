"""TensorFlow's control flow, checks and lists. The flow of a tensor array is the list, and its handle a token."""

from typing import Any

import numpy as np

from opweave.builder.control import Body, branch, loop
from opweave.builder.op import cast, op
from opweave.builder.registry import like
from opweave.dialects.tf.registration import dialect, table, tf
from opweave.families import flow, sizes
from opweave.graph.ir import Value
from opweave.graph.types import Array, DType, Shape, refined_shape, shapes_agree
from opweave.kernels import checks


def _length(items: Value) -> Value:
    return cast(op.SequenceLength(items), np.int32)


def _joined(items: Value) -> list[Value]:
    """The items along their first axis, and the length of each."""

    def turn(step: Value, going: Value) -> list[Value]:
        return [going, sizes.reshape(sizes.size_of(op.SequenceAt(items, step), 0), [])]

    return [op.ConcatFromSequence(items, axis=0), *loop(items.builder, op.SequenceLength(items), None, [], turn)]


table(
    {
        "If StatelessIf": flow.choose,
        "While StatelessWhile": flow.repeat,
        "Identity RefIdentity StopGradient PreventGradient Snapshot PlaceholderWithDefault": lambda x: x,
        "IdentityN": lambda *values: values,
        "NoOp": list,
        # A branch that was traced for training also hands out its inner values, which only gradients read.
        "OptionalFromValue OptionalNone": lambda *values: np.array(bool(values)),
        "Print": lambda x, *shown: x,
        "TensorArrayConcatV3": lambda handle, items: _joined(items),
        "TensorArraySplitV3": lambda handle, x, lengths, items: flow.split(x, lengths),
        "TensorListConcatV2": lambda items, item_shape, lengths: _joined(items),
        "TensorListSplit": lambda x, item_shape, lengths: flow.split(x, lengths),
        "TensorListGather": lambda items, indices, item_shape: flow.gather(items, indices),
        "TensorListScatterIntoExistingList": lambda items, rows, indices: flow.scatter(items, indices, rows, grow=True),
        "TensorListPushBack": lambda items, item: flow.write(items, _length(items), item, grow=True),
        "TensorListPopBack": lambda items, item_shape: [op.SequenceErase(items), flow.read(items, _length(items) - 1)],
        "TensorListFromTensor": lambda x, item_shape: flow.from_tensor(x),
        "TensorListLength": _length,
        "TensorArraySizeV3": lambda handle, items: _length(items),
        "TensorArrayReadV3": lambda handle, index, items: flow.read(items, index),
        "TensorArrayWriteV3": lambda handle, index, item, items: flow.write(items, index, item, grow=True),
        "TensorArrayScatterV3": lambda handle, indices, rows, items: flow.scatter(items, indices, rows, grow=True),
    }
)


@tf("StatefulPartitionedCall", "BatchFunction")
def PartitionedCall(*arguments: Value, f: Body) -> list[Value]:
    return list(f(*arguments))


@dialect.lowering(name="StatelessCase")
@dialect.lowering
def Case(index: Value, *arguments: Value, **attributes: Any) -> list[Value]:
    """The branches are the attributes `branches_0`, `branches_1`... An index that is out of range takes the last."""
    count = sum(name.startswith("branches_") for name in attributes)
    index = sizes.reshape(index, [])
    index = op.Where(op.Less(index, 0), count, index)

    def among(first: int, end: int) -> list[Value]:
        if end - first < 2:
            return list(attributes[f"branches_{first}"](*arguments))
        middle = (first + end) // 2
        return branch(op.Less(index, middle), lambda: among(first, middle), lambda: among(middle, end))

    return among(0, count)


@dialect.kernel(returns=[], pure=False, rows="assertion")
def Assert(condition: Array, *details: Array, **_: Any) -> list[Array]:
    checks.assert_true(condition, *details)
    return []


@dialect.kernel(returns=like("x", same_shape=True), name="CheckNumericsV2", pure=False, rows="elementwise")
@dialect.kernel(returns=like("x", same_shape=True), pure=False, rows="elementwise")
def CheckNumerics(x: Array, *, message: str = "", **_: Any) -> Array:
    return checks.check_finite(x, np.array(message))


@tf()
def EnsureShape(x: Value, *, shape: Shape | None = None) -> Value:
    if shape is None:
        return x
    if x.shape is not None and not shapes_agree(x.shape, shape):
        raise ValueError(f"its input is {x}, not {Value(x.dtype, shape)}")
    if refined_shape(x.shape, shape) == x.shape:
        return x
    actual = op.Reshape(op.Shape(x), [len(shape)])
    wanted = np.array([size if isinstance(size, int) else -1 for size in shape], np.int64)
    differs = op.And(op.Not(op.Equal(actual, wanted)), wanted >= 0)
    y = op.Reshape(x, sizes.require(actual, differs, f"its input is not {Value(x.dtype, shape)}"), allowzero=1)
    y.shape = refined_shape(x.shape, shape)
    return y


def _known_shape(item_shape: Value) -> Shape | None:
    """-1 stands for a free size, and as a scalar for a free rank."""
    lengths = None if item_shape.shape == () else sizes.listed(item_shape)
    return None if lengths is None else tuple(None if size == -1 else size for size in lengths)


def _told(x: Value, shape: Shape | None, stacked: bool) -> Value:
    x.shape = refined_shape(x.shape, (None, *shape) if stacked and shape is not None else shape)
    return x


@tf()
def TensorListReserve(item_shape: Value, count: Value, *, element_dtype: DType) -> Value:
    return flow.reserve(sizes.single(count), item_shape, element_dtype)


@tf()
def EmptyTensorList(item_shape: Value, most: Value, *, element_dtype: DType) -> Value:
    return flow.reserve(0, item_shape, element_dtype)


@tf()
def TensorListScatterV2(rows: Value, indices: Value, item_shape: Value, count: Value) -> Value:
    items = flow.reserve(sizes.larger(sizes.single(count), 0), op.Shape(rows, start=1), rows.dtype)
    return flow.scatter(items, indices, rows, grow=True)


@tf()
def TensorListGetItem(items: Value, index: Value, item_shape: Value) -> Value:
    return _told(flow.read(items, index), _known_shape(item_shape), stacked=False)


@tf()
def TensorListSetItem(items: Value, index: Value, item: Value, *, resize_if_index_out_of_bounds: bool = False) -> Value:
    return flow.write(items, index, item, grow=resize_if_index_out_of_bounds)


@tf()
def TensorListStack(items: Value, item_shape: Value) -> Value:
    return _told(flow.stack(items), _known_shape(item_shape), stacked=True)


@tf()
def TensorArrayV3(size: Value, *, dtype: DType, element_shape: Shape | None = None) -> list[Value]:
    lengths = [0] if element_shape is None else [length or 0 for length in element_shape]
    item_shape = size.builder.constant(np.array(lengths, np.int64))
    return [size.builder.constant(True), flow.reserve(sizes.single(size), item_shape, dtype)]


@tf()
def TensorArrayGatherV3(handle: Value, indices: Value, items: Value, *, element_shape: Shape | None = None) -> Value:
    rows = flow.gather(items, indices)
    lengths = [length for length in element_shape or () if isinstance(length, int)]
    if lengths and tuple(lengths) == element_shape:
        # A loop that never turns does not know the shape of its rows.
        rows = sizes.reshape(rows, [op.Size(indices), *lengths])
    return _told(rows, element_shape, stacked=True)
