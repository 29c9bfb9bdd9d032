"""Hash tables."""

import numpy as np

from opweave.builder.op import cast, op
from opweave.graph.ir import Kernel, Value
from opweave.graph.types import Array
from opweave.kernels.indexing.lookup import Index


def positions(keys: Value, queries: Value) -> Value:
    """Where each query is among the keys, or -1. Constant keys are indexed once."""
    result = [Value(np.dtype(np.int64), queries.shape)]
    if keys.const is not None:
        return keys.builder.call(Kernel(Index(keys.const).find, rows="elementwise"), [queries], {}, result)[0]
    return keys.builder.call(Kernel(_find), [keys, queries], {}, result)[0]


def _find(keys: Array, queries: Array) -> Array:
    return Index(keys).find(queries)


def rows_by_key(queries: Value, keys: Value, values: Value) -> list[Value]:
    """The row of each query, which is blank for a miss, and a uint8 flag for each hit."""
    found = positions(keys, queries)
    blank = np.full((1, *map(values.size, range(1, values.rank))), "" if values.dtype == object else 0, values.dtype)
    return [op.Gather(op.Concat(values, blank, axis=0), found), cast(op.GreaterOrEqual(found, 0), np.uint8)]
