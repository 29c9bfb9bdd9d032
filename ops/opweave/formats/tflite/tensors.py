"""A TFLite tensor as a value: its type, its quantisation, and its dense, packed, sparse or text data."""

import itertools
import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from opweave.errors import ModelError
from opweave.formats.flatbuffer import DamageError, Table, span
from opweave.formats.tflite.schema import TYPE_NAMES
from opweave.graph.ir import Value
from opweave.graph.limits import Claims
from opweave.graph.types import Array, DType, Quantization, Shape, text_array

_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}
_HELD_AS = {"int4": "int8", "int2": "int8", "uint4": "uint8", "string": "object"}
# Stands in for the scale 0 of a channel whose weights are all zero. The product of two still fits float32.
_NEGLIGIBLE_SCALE = 1e-15


def buffer_content(buffer: Table, file: memoryview) -> Array:
    # Models over 2 GB keep their data after the FlatBuffer. An offset of 0 or 1 means that this one does not.
    offset = buffer.number(1, "Q")
    return np.frombuffer(span(file, offset, buffer.number(2, "Q")), np.uint8) if offset > 1 else buffer.array(0, "B")


def is_variable(tensor: Table) -> bool:
    return bool(tensor.number(5, "?"))


def has_rank(tensor: Table) -> bool:
    return bool(tensor.number(8, "?"))


def stored_shape(tensor: Table) -> tuple[int, ...]:
    shape = tuple(tensor.integers(0))
    if min(shape, default=0) < 0:
        raise DamageError(f"the tensor '{tensor.text(3)}' has the shape {list(shape)}")
    return shape


def input_shape(tensor: Table) -> Shape:
    return tuple(None if size < 0 else size for size in tensor.integers(7) or tensor.integers(0))


def described(tensor: Table, name: str, in_blocks: bool = False) -> Value:
    """The tensor without its data. Without a shape signature only its rank is believed: sizes may be placeholders."""
    kind = TYPE_NAMES.get(tensor.number(1, "b"))
    if kind is None:
        raise ModelError(f"the tensor '{name}' has the type {tensor.number(1, 'b')}, which opweave does not read")
    if kind in ("resource", "variant"):
        return Value(name=name)
    dtype = np.dtype(getattr(ml_dtypes, kind) if "float8" in kind or kind == "bfloat16" else _HELD_AS.get(kind, kind))
    shape = input_shape(tensor) if tensor.integers(7) else (None,) * len(tensor.integers(0))
    return Value(
        dtype, shape or None, quantization=None if in_blocks else _quantization(tensor, dtype, name), name=name
    )


def constant(
    tensor: Table, name: str, buffers: Sequence[Array], claims: Claims, in_blocks: bool = False
) -> Value | None:
    """The tensor as the file stores it, or None if it gets its value at run time."""
    if tensor.number(10, "B"):
        raise ModelError(f"the tensor '{name}' is compressed or kept in another file; export with plain weights")
    index, value = tensor.number(2, "I"), described(tensor, name, in_blocks)
    if index >= max(len(buffers), 1):
        raise DamageError(f"the tensor '{name}' is in buffer {index}, and there are {len(buffers)}")
    content = buffers[index] if buffers else np.empty(0, np.uint8)
    shape, sparsity = stored_shape(tensor), tensor.table(6)
    if value.dtype is None or not (content.size or sparsity or is_variable(tensor) or 0 in shape):
        return None
    if (sparsity or not content.size) and 0 not in shape:
        claims.unstored(name, shape)
    if sparsity:
        positions = _sparse_positions(sparsity, shape, name, content.size)
        value.const = np.zeros(shape, value.dtype)
        value.const.put(positions, _elements(tensor, value, content, len(positions)))
    elif content.size:
        value.const = _elements(tensor, value, content, math.prod(shape)).reshape(shape)
    else:
        value.const = np.full(shape, value.quantization.zero_point if value.quantization else 0, value.dtype)
    value.shape = shape
    return value


def blocks_of(tensor: Table, circle: bool) -> Table | None:
    """A tensor's BlockwiseQuantization. The two schemas number that member of the union differently."""
    table = tensor.table(4)
    return table.table(5) if table and table.number(4, "B") == (3 if circle else 2) else None


def dequantized_blocks(stored: Value, scales: Array | None, zero_points: Array | None, size: int) -> Value:
    """Weights with a scale for each block, as float32. Blocks run along the last axis, whichever the file names."""
    assert stored.const is not None
    if scales is None or size < 1 or stored.size(-1) % size or scales.size * size != stored.const.size:
        raise DamageError(f"the scales of '{stored.name}' do not fit its blocks of {size}")
    real = stored.const.reshape(-1, size).astype(np.float32)
    if zero_points is not None:
        real -= zero_points.reshape(-1, 1).astype(np.float32)
    real *= scales.reshape(-1, 1).astype(np.float32)
    return Value(real.dtype, stored.shape, real.reshape(stored.const.shape), name=stored.name)


def _elements(tensor: Table, value: Value, content: Array, count: int) -> Array:
    assert value.dtype is not None
    if value.dtype.kind == "O":
        return _strings(content, count, value.name)
    bits = _PACKED_BITS.get(TYPE_NAMES[tensor.number(1, "b")], 8 * value.dtype.itemsize)
    if content.size != (size := (count * bits + 7) // 8):
        raise DamageError(f"the tensor '{value.name}' needs {size} bytes, and its buffer has {content.size}")
    if bits >= 8:
        return content != 0 if value.dtype.kind == "b" else content.view(value.dtype)
    # The first element is in the lowest bits. Shifting it to the top and back extends its sign.
    at_top = content[:, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    unpacked: Array = at_top.view(value.dtype).ravel()[:count] >> (8 - bits)
    return unpacked


def _strings(content: Array, count: int, name: str) -> Array:
    """The elements of a string tensor, whose buffer is their count, one more offset than that, and the bytes."""
    header = np.frombuffer(span(content.data, 0, 4 * (count + 2)), "<i4").tolist()
    if header[0] != count or header[1:] != sorted(header[1:]):
        raise DamageError(f"the tensor '{name}' does not hold {count} strings")
    return text_array([bytes(span(content.data, start, end - start)) for start, end in itertools.pairwise(header[1:])])


def _quantization(tensor: Table, dtype: DType, name: str) -> Quantization | None:
    table = tensor.table(4)
    if table is None or dtype.kind not in "iu":
        return None
    if table.number(4, "B"):
        raise ModelError(
            f"the tensor '{name}' has a quantisation that opweave does not read; export it per tensor or channel"
        )
    scale, zero_point = table.array(2, np.float32), table.array(3, np.int64)
    if not scale.any():
        return None
    sizes = tensor.integers(0)
    # Some exporters give a bias the axis of its kernel.
    axis = table.number(6, "i") if len(sizes) > 1 else 0
    if scale.size > 1 and not (0 <= axis < len(sizes) and sizes[axis] == scale.size):
        raise DamageError(f"the tensor '{name}' of shape {sizes} has {scale.size} scales along axis {axis}")
    shape = [-1 if index == axis else 1 for index in range(len(sizes))] if scale.size > 1 else []
    try:
        zeros = zero_point.reshape(shape) if zero_point.size else 0
        return Quantization.of(np.where(scale == 0, _NEGLIGIBLE_SCALE, scale).reshape(shape), zeros, dtype)
    except ValueError as error:
        raise DamageError(f"in the tensor '{name}', {error}") from error


def _sparse_positions(sparsity: Table, shape: tuple[int, ...], name: str, stored_bytes: int) -> Array:
    """Where each stored element goes in the flat dense tensor.

    The elements are the leaves of a tree with one level for each axis, then one for each axis of a block. A level is
    dense, or lists the children of each parent as compressed rows.
    """
    order, blocked, levels = sparsity.integers(0), sparsity.integers(1), sparsity.tables(2)
    damage = DamageError(f"the sparse tensor '{name}' does not fit its shape {list(shape)}")
    rank = len(shape)
    if sorted(order) != list(range(rank + len(blocked))) or len(levels) != len(order):
        raise damage
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for index, axis in enumerate(blocked):
        block = levels[order.index(rank + index)].number(1, "i")
        if not 0 <= axis < rank or block < 1 or sizes[axis] % block:
            raise damage
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis] //= block
        strides[axis] *= block
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if level.number(0, "B") == 0:
            # Each position needs a stored element, or else an index on a later level.
            if len(positions) * sizes[axis] > 4 * (stored_bytes + sparsity.file_size):
                raise damage
            positions = (positions[:, None] + np.arange(sizes[axis]) * strides[axis]).ravel()
            continue
        counts, children = np.diff(_index_vector(level, 2)), _index_vector(level, 4)
        in_range = (counts >= 0).all() and (counts <= sizes[axis]).all() and (children >= 0).all()
        if len(counts) != len(positions) or counts.sum() != len(children) or not in_range:
            raise damage
        if (children >= sizes[axis]).any():
            raise damage
        positions = np.repeat(positions, counts) + children * strides[axis]
    return positions


def _index_vector(level: Table, field: int) -> Array:
    dtype, table = {1: "i", 2: "H", 3: "B"}.get(level.number(field, "B")), level.table(field + 1)
    if dtype is None or table is None:
        raise DamageError("a sparse tensor has no indices")
    return table.array(0, dtype).astype(np.int64)
