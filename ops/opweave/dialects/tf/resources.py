"""TensorFlow's ops that read variables, tables and assets.

The reader has filled them. A variable's handle is then its value, and a table's is a scalar that holds the `Table`.
"""

from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.tf.indexing import GatherV2
from opweave.dialects.tf.registration import INT32, table, tf
from opweave.families import indexing
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.graph.types import Array, DType, text_array
from opweave.kernels.indexing import tables

table(
    {
        "ReadVariableOp": lambda variable: variable,
        "ResourceGatherNd": indexing.gather_nd,
        "VariableShape": lambda variable, *, out_type=INT32: cast(op.Shape(variable), out_type),
        "VarIsInitializedOp IsVariableInitialized": lambda variable: np.array(True),
    }
)


@tf()
def ResourceGather(variable: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    return GatherV2(variable, indices, variable.builder.constant(np.int64(batch_dims)), batch_dims=batch_dims)


@tf("LookupTableFind", runs="numpy")
def LookupTableFindV2(handle: Value, keys: Value, default: Value) -> Value:
    # In the first pass over a loop's body, no argument is a constant yet.
    each = default.shape if handle.const is None else handle.const.item().values.shape[1:]
    result = Value(default.dtype, None if keys.shape is None or each is None else (*keys.shape, *each))
    return call(tables.find, [handle, keys, default], result, rows=None if each else "elementwise")[0]


@tf("LookupTableSize", runs="numpy")
def LookupTableSizeV2(handle: Value) -> Value:
    return call(tables.size, [handle], typed(np.int64, []))[0]


@tf(runs="numpy")
def LookupTableExportV2(handle: Value, *, Tkeys: DType, Tvalues: DType) -> list[Value]:
    each = () if handle.const is None else handle.const.item().values.shape[1:]
    return call(tables.export, [handle], typed(Tkeys, [None]), typed(Tvalues, [None, *each]))


@tf()
def ReadFile(path: Value, *, assets: Any = None) -> Array:
    """The reader gives it `assets`, the content of each of the model's assets by its path."""
    if path.const is None or path.const.item() not in (assets or {}):
        raise ValueError("it reads a file that is not one of the model's assets, which a request may not")
    return text_array([assets[path.const.item()]]).reshape(())
