"""Looking keys up in a table."""

from typing import Any

import numpy as np

from opweave.graph.types import Array


class Index:
    """Finds the position of each query's first match among the keys, or -1. Text matches its UTF-8 bytes."""

    def __init__(self, keys: Array) -> None:
        self._positions = {_as_key(key): at for at, key in reversed(list(enumerate(keys.ravel().tolist())))}

    def __len__(self) -> int:
        return len(self._positions)

    def find(self, queries: Array) -> Array:
        found = [self._positions.get(_as_key(query), -1) for query in queries.ravel().tolist()]
        return np.array(found, np.int64).reshape(queries.shape)


def _as_key(key: Any) -> Any:
    return key.encode() if isinstance(key, str) else key
