"""TensorFlow's three ops that parse `tf.train.Example`. They differ in where the features' keys are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import cast
from opweave.dialects.tf.registration import tf
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.graph.types import DType, Shape
from opweave.kernels.strings.examples import Feature, parse


@dataclass(frozen=True, kw_only=True)
class _Types:
    sparse_types: Sequence[DType] = ()
    dense_shapes: Sequence[Shape] = ()
    ragged_value_types: Sequence[DType] = ()
    ragged_split_types: Sequence[DType] = ()


Types = Annotated[_Types, Group(_Types)]


def _keys(*tensors: Value) -> list[str]:
    arrays = [tensor.const for tensor in tensors if tensor.const is not None]
    if len(arrays) < len(tensors):
        raise ValueError("the keys of its features must be constants")
    return [key for array in arrays for key in array.flat]


def _parse(serialized: Value, rank: int, keys: Sequence[str], defaults: Sequence[Value], types: _Types) -> list[Value]:
    """`keys` are those of the sparse features, then the dense and then the ragged."""
    dtypes = [*types.sparse_types, *(default.dtype for default in defaults), *types.ragged_value_types]
    shapes = [*[()] * len(types.sparse_types), *types.dense_shapes, *[()] * len(types.ragged_value_types)]
    features = [Feature(key, np.dtype(dtype), shape) for key, dtype, shape in zip(keys, dtypes, shapes, strict=True)]
    first, last = len(types.sparse_types), len(types.sparse_types) + len(defaults)
    sparse, dense, ragged = features[:first], features[first:last], features[last:]
    batch = serialized.shape if serialized.shape is not None and serialized.rank == rank else (None,) * rank
    declared = [
        *(typed(np.int64, [None, rank + 1]) for _ in sparse),
        *(typed(feature.dtype, [None]) for feature in sparse),
        *(typed(np.int64, [rank + 1]) for _ in sparse),
        *(typed(feature.dtype, [*batch, *feature.shape]) for feature in dense),
        *(typed(feature.dtype, [None]) for feature in ragged),
        *(typed(np.int64, [None]) for _ in ragged),
    ]
    rows = None if sparse or ragged or any(None in feature.shape for feature in dense) else "n -> n"
    results = call(parse, [serialized, *defaults], *declared, rows=rows, sparse=sparse, dense=dense, ragged=ragged)
    splits = len(results) - len(ragged)
    return [*results[:splits], *map(cast, results[splits:], types.ragged_split_types)]


@tf(runs="numpy")
def ParseExample(serialized: Value, names: Value, *keys_and_defaults: Value, types: Types) -> list[Value]:
    count = len(types.sparse_types) + len(types.dense_shapes)
    return _parse(serialized, 1, _keys(*keys_and_defaults[:count]), keys_and_defaults[count:], types)


@tf(runs="numpy")
def ParseExampleV2(
    serialized: Value, names: Value, sparse: Value, dense: Value, ragged: Value, *defaults: Value, types: Types
) -> list[Value]:
    return _parse(serialized, int(serialized.shape != ()), _keys(sparse, dense, ragged), defaults, types)


@tf(runs="numpy")
def ParseSingleExample(
    serialized: Value, *defaults: Value, sparse_keys: Sequence[str] = (), dense_keys: Sequence[str] = (), types: Types
) -> list[Value]:
    return _parse(serialized, 0, [*sparse_keys, *dense_keys], defaults, types)
